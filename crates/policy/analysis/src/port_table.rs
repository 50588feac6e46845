//! A set of ports for each protocol. Unlike `Ports`, it has no wildcard, so it supports set operations.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fairlead_model::pod::Pod;
use fairlead_model::policy::PolicyRule;
use fairlead_model::ports::{PortName, PortSet, Ports, Protocol};
use fairlead_policy_flows::FlowPort;

use crate::tiers::Traffic;

/// No protocol has an empty set, so equal tables are equal values.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortTable {
    ports: BTreeMap<Protocol, PortSet>,
    /// Only a rule with no `ports` allows ICMP and the other protocols that a policy cannot name.
    other_protocols: bool,
}

impl PortTable {
    pub fn all() -> Self {
        Self {
            ports: Protocol::ALL.map(|protocol| (protocol, PortSet::all())).into(),
            other_protocols: true,
        }
    }

    /// Returns what `rule` opens on a destination, whose pod gives the named ports their numbers.
    pub(crate) fn of(rule: &PolicyRule, destination: Option<&Pod>) -> Self {
        Self::from(&rule.ports).with_names(&rule.named_ports, destination)
    }

    /// Policies cannot tell the protocols without ports apart, so one stands for all.
    pub(crate) fn of_flow(port: FlowPort) -> Self {
        let numbered = port.port().into_iter();
        Self {
            other_protocols: port.port().is_none(),
            ..(numbered.map(|(protocol, number)| (protocol, PortSet::from_iter([number..=number])))).collect()
        }
    }

    pub(crate) fn with_names(self, names: &[PortName], destination: Option<&Pod>) -> Self {
        let mut table = self;
        if let Some(pod) = destination.filter(|_| !names.is_empty()) {
            let names = BTreeSet::from_iter(names);
            for (name, port) in pod.named_ports.iter().filter(|(name, _)| names.contains(name)) {
                table
                    .ports
                    .entry(name.protocol)
                    .or_default()
                    .extend([*port..=*port]);
            }
        }
        table
    }

    pub(crate) fn sum<'t>(tables: impl IntoIterator<Item = &'t Self>) -> Self {
        let mut sum = Self::default();
        for table in tables {
            sum.add(table);
        }
        sum
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty() && !self.other_protocols
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        self.ports
            .get(&protocol)
            .is_some_and(|ports| ports.contains(port))
    }

    pub fn has_other_protocols(&self) -> bool {
        self.other_protocols
    }

    pub fn has_all_of(&self, protocol: Protocol) -> bool {
        self.ports.get(&protocol).is_some_and(PortSet::is_all)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Protocol, &PortSet)> {
        self.ports.iter().map(|(protocol, ports)| (*protocol, ports))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (protocol, ports) in other.iter() {
            self.ports.entry(protocol).or_default().extend(ports.ranges());
        }
        self.other_protocols |= other.other_protocols;
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        let shared = |(protocol, ports): (_, &PortSet)| {
            Some((protocol, ports.intersection(other.ports.get(&protocol)?)))
        };
        Self {
            other_protocols: self.other_protocols && other.other_protocols,
            ..self.iter().filter_map(shared).collect()
        }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        !self.intersection(other).is_empty()
    }

    pub(crate) fn difference(&self, other: &Self) -> Self {
        let rest = |(protocol, ports): (_, &PortSet)| match other.ports.get(&protocol) {
            Some(theirs) => (protocol, ports.difference(theirs)),
            None => (protocol, ports.clone()),
        };
        Self {
            other_protocols: self.other_protocols && !other.other_protocols,
            ..self.iter().map(rest).collect()
        }
    }
}

impl Traffic for PortTable {
    fn everything() -> Self {
        Self::all()
    }

    fn union(parts: impl Iterator<Item = Self>) -> Self {
        let add = |mut sum: Self, part| {
            sum.add(&part);
            sum
        };
        parts.reduce(add).unwrap_or_default()
    }

    fn is_nothing(&self) -> bool {
        self.is_empty()
    }

    fn minus(self, other: Self) -> Self {
        if other.is_empty() {
            self
        } else {
            self.difference(&other)
        }
    }
}

impl From<&Ports> for PortTable {
    fn from(ports: &Ports) -> Self {
        match ports {
            Ports::Any => Self::all(),
            Ports::Only(listed) => listed
                .iter()
                .map(|(protocol, ports)| (*protocol, ports.clone()))
                .collect(),
        }
    }
}

impl FromIterator<(Protocol, PortSet)> for PortTable {
    fn from_iter<I: IntoIterator<Item = (Protocol, PortSet)>>(entries: I) -> Self {
        Self {
            ports: entries
                .into_iter()
                .filter(|(_, ports)| !ports.is_empty())
                .collect(),
            other_protocols: false,
        }
    }
}

impl fmt::Display for PortTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.other_protocols {
            return match Self::all().difference(self) {
                missing if missing.is_empty() => f.write_str("all ports"),
                _ if self.ports.is_empty() => f.write_str("ICMP and other protocols without ports"),
                missing => write!(f, "all ports except {missing}"),
            };
        }
        let part = |(protocol, ports): (_, &PortSet)| {
            if ports.is_all() {
                format!("all {protocol}")
            } else {
                format!("{protocol} {ports}")
            }
        };
        f.write_str(&self.iter().map(part).collect::<Vec<_>>().join("; "))
    }
}
