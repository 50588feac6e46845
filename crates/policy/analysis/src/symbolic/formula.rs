//! Boolean formulas over the unknowns of a connection: labels, IP addresses and the port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::address::AddressSet;
use fairlead_model::domain::DomainPattern;
use fairlead_model::labels::Requirement;
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortName, PortSet, Protocol};

use crate::PortTable;
use crate::tiers::Traffic;

/// An end of the connection is named by the direction that governs it: the source by `Egress`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Variable<'s> {
    PodLabel(Direction, &'s str),
    /// A namespace and a key.
    NamespaceLabel(&'s str, &'s str),
    Address(Direction),
    IsIpv6,
    /// It is absent for a protocol without ports.
    Port,
    /// The destination gives the connection's port this name.
    Names(&'s PortName),
    /// The destination is a node that the input lacks.
    IsNewNode,
    NodeLabel(&'s str),
    /// The name that the source looked up to get the destination's address.
    DomainName,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Absent,
    Set,
    Text(String),
    Address(IpAddr),
    Port(Protocol, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Test<'s> {
    IsSet,
    Label(&'s Requirement),
    Addresses(&'s AddressSet),
    Domain(&'s DomainPattern),
    Ports(&'s PortTable),
    /// The first and last port of a range.
    PortRange(Protocol, u16, u16),
}

impl Test<'_> {
    fn holds(self, value: &Value) -> bool {
        match (self, value) {
            (Self::IsSet, value) => *value != Value::Absent,
            (Self::Label(required), Value::Text(text)) => required.matches(Some(text)),
            (Self::Label(required), _) => required.matches(None),
            (Self::Addresses(set), Value::Address(address)) => set.contains(*address),
            (Self::Ports(table), Value::Port(protocol, port)) => table.contains(*protocol, *port),
            (Self::Ports(table), _) => table.has_other_protocols(),
            (Self::PortRange(ours, first, last), Value::Port(protocol, port)) => {
                ours == *protocol && (first..=last).contains(port)
            }
            (Self::Domain(pattern), Value::Text(name)) => pattern.matches(name),
            (Self::Addresses(_) | Self::Domain(_) | Self::PortRange(..), _) => false,
        }
    }

    /// Returns `None` if it is no test of the port.
    pub fn ports(self) -> Option<PortTable> {
        match self {
            Self::Ports(table) => Some(table.clone()),
            Self::PortRange(protocol, first, last) => Some(PortTable::from_iter([(
                protocol,
                PortSet::from_iter([first..=last]),
            )])),
            Self::IsSet | Self::Label(_) | Self::Addresses(_) | Self::Domain(_) => None,
        }
    }
}

/// Values for the variables. One that is not listed is absent.
#[derive(Debug, Default)]
pub(crate) struct Model<'s>(pub BTreeMap<Variable<'s>, Value>);

impl<'s> Model<'s> {
    pub fn get(&self, variable: Variable<'s>) -> &Value {
        self.0.get(&variable).unwrap_or(&Value::Absent)
    }

    pub fn port_names(&self) -> BTreeSet<&'s PortName> {
        let name = |(variable, value): (&Variable<'s>, &Value)| match (variable, value) {
            (Variable::Names(name), Value::Set) => Some(*name),
            _ => None,
        };
        self.0.iter().filter_map(name).collect()
    }
}

/// The constructors fold constants, so a constant is never part of a larger formula.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Formula<'s> {
    Constant(bool),
    Atom(Variable<'s>, Test<'s>),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

impl<'s> Formula<'s> {
    pub const TRUE: Self = Self::Constant(true);
    pub const FALSE: Self = Self::Constant(false);

    pub fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, true)
    }

    pub fn any(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, false)
    }

    /// Builds `other` only if it can matter.
    pub fn and(self, other: impl FnOnce() -> Self) -> Self {
        if self == Self::FALSE {
            self
        } else {
            Self::all([self, other()])
        }
    }

    pub fn negated(self) -> Self {
        match self {
            Self::Constant(value) => Self::Constant(!value),
            Self::Not(inner) => *inner,
            other => Self::Not(Box::new(other)),
        }
    }

    fn join(parts: impl IntoIterator<Item = Self>, is_all: bool) -> Self {
        let mut kept = Vec::new();
        for part in parts {
            match part {
                Self::Constant(value) if value == is_all => {}
                Self::Constant(_) => return part,
                Self::All(inner) if is_all => kept.extend(inner),
                Self::Any(inner) if !is_all => kept.extend(inner),
                part => kept.push(part),
            }
        }
        match kept.len() {
            0 => Self::Constant(is_all),
            1 => kept.remove(0),
            _ if is_all => Self::All(kept),
            _ => Self::Any(kept),
        }
    }

    /// Returns the atoms, from left to right.
    pub fn atoms(&self) -> Vec<(Variable<'s>, Test<'s>)> {
        let mut atoms = Vec::new();
        let mut pending = vec![self];
        while let Some(formula) = pending.pop() {
            match formula {
                Self::Constant(_) => {}
                Self::Atom(variable, test) => atoms.push((*variable, *test)),
                Self::Not(inner) => pending.push(inner),
                Self::All(parts) | Self::Any(parts) => pending.extend(parts.iter().rev()),
            }
        }
        atoms
    }

    /// Returns what remains once `variable` has `value`, and counts the atoms that it looks at.
    pub fn given(&self, variable: Variable<'s>, value: &Value, steps: &mut usize) -> Self {
        match self {
            Self::Atom(own, test) => {
                *steps += 1;
                if *own == variable {
                    Self::Constant(test.holds(value))
                } else {
                    self.clone()
                }
            }
            Self::Constant(_) => self.clone(),
            Self::Not(inner) => inner.given(variable, value, steps).negated(),
            Self::All(parts) | Self::Any(parts) => {
                let parts = parts.iter().map(|part| part.given(variable, value, steps));
                Self::join(parts, matches!(self, Self::All(_)))
            }
        }
    }

    pub fn holds(&self, model: &Model<'s>) -> bool {
        match self {
            Self::Constant(value) => *value,
            Self::Atom(variable, test) => test.holds(model.get(*variable)),
            Self::Not(inner) => !inner.holds(model),
            Self::All(parts) => parts.iter().all(|part| part.holds(model)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(model)),
        }
    }

    /// Returns every port for which it holds, with the other variables as `model` has them.
    pub fn ports(&self, model: &Model<'s>) -> PortTable {
        match self {
            Self::Atom(Variable::Port, test) => test.ports().unwrap_or_default(),
            Self::Constant(_) | Self::Atom(..) if self.holds(model) => PortTable::all(),
            Self::Constant(_) | Self::Atom(..) => PortTable::default(),
            Self::Not(inner) => PortTable::all().minus(inner.ports(model)),
            Self::Any(parts) => PortTable::union(parts.iter().map(|part| part.ports(model))),
            Self::All(parts) => {
                let parts = parts.iter().map(|part| part.ports(model));
                parts.fold(PortTable::all(), |shared, part| shared.intersection(&part))
            }
        }
    }
}

impl Traffic for Formula<'_> {
    fn everything() -> Self {
        Self::TRUE
    }

    fn union(parts: impl Iterator<Item = Self>) -> Self {
        Self::any(parts)
    }

    fn is_nothing(&self) -> bool {
        *self == Self::FALSE
    }

    fn minus(self, other: Self) -> Self {
        Self::all([self, other.negated()])
    }
}
