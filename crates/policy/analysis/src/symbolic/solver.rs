//! Finds values that satisfy a formula, by backtracking. The problem is NP-complete, so the work is bounded.

use std::cell::Cell;
use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::labels::Operator;
use fairlead_model::ports::Protocol;

use super::formula::{Formula, Model, Test, Value, Variable};
use crate::outside::successor;

/// The atoms that one search may keep. This bounds memory, at about 200 MiB.
const MAX_KEPT_ATOMS: usize = 2_000_000;
/// The atoms that all of a command's searches may look at. This bounds time.
const MAX_STEPS: usize = 500_000_000;
/// Building a formula takes time even if it folds to a constant.
const STEPS_PER_SEARCH: usize = 20;
/// An example reads best with these, where they will do.
const USUAL_PORT: (Protocol, u16) = (Protocol::Tcp, 80);
const USUAL_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
    IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

#[derive(Debug, thiserror::Error)]
#[error("the selectors combine in too many ways to check every pod that could exist")]
pub struct TooComplex;

#[derive(Default)]
pub(crate) struct Solver {
    steps: Cell<usize>,
}

struct Choice<'s> {
    formula: Formula<'s>,
    variable: Variable<'s>,
    value: Value,
    untried: std::vec::IntoIter<Value>,
}

impl Solver {
    /// Variables are chosen from left to right, so the most restrictive part of a formula should come first.
    pub fn solve<'s>(&self, formula: &Formula<'s>) -> Result<Option<Model<'s>>, TooComplex> {
        let mut choices = Vec::<Choice<'s>>::new();
        // Choices that do not bear on a conflict leave the same remainder, which is then searched only once.
        let mut unsatisfiable = HashSet::new();
        let mut kept_atoms = 0;
        let mut steps = STEPS_PER_SEARCH;
        let mut rest = formula.clone();
        loop {
            self.steps.set(self.steps.get() + std::mem::take(&mut steps));
            if kept_atoms > MAX_KEPT_ATOMS || self.steps.get() > MAX_STEPS {
                return Err(TooComplex);
            }
            if rest == Formula::TRUE {
                let values = choices.into_iter().map(|choice| (choice.variable, choice.value));
                return Ok(Some(Model(values.collect())));
            }
            let atoms = rest.atoms();
            if let Some(&(variable, _)) = atoms.first()
                && !unsatisfiable.contains(&rest)
            {
                kept_atoms += atoms.len();
                let tests = atoms.into_iter().filter(|(other, _)| *other == variable);
                let untried = values(variable, tests.map(|(_, test)| test)).into_iter();
                choices.push(Choice {
                    formula: rest,
                    variable,
                    value: Value::Absent,
                    untried,
                });
            }
            rest = loop {
                let Some(choice) = choices.last_mut() else {
                    return Ok(None);
                };
                if let Some(value) = choice.untried.next() {
                    choice.value = value;
                    break choice.formula.given(choice.variable, &choice.value, &mut steps);
                }
                unsatisfiable.extend(choices.pop().map(|choice| choice.formula));
            };
        }
    }
}

/// Returns enough values that any other passes the same tests as one of them.
fn values<'s>(variable: Variable<'s>, tests: impl Iterator<Item = Test<'s>>) -> Vec<Value> {
    match variable {
        Variable::IsIpv6 | Variable::IsNewNode | Variable::Names(_) => vec![Value::Absent, Value::Set],
        Variable::PodLabel(..) | Variable::NamespaceLabel(..) | Variable::NodeLabel(_) => {
            let mut named = BTreeSet::new();
            for test in tests {
                if let Test::Label(required) = test
                    && let Operator::In(values) | Operator::NotIn(values) = &required.operator
                {
                    named.extend(values.iter().map(String::as_str));
                }
            }
            let other = unused_names(&named).next();
            let texts = named.iter().map(|text| (*text).to_owned()).chain(other);
            [Value::Absent]
                .into_iter()
                .chain(texts.map(Value::Text))
                .collect()
        }
        Variable::DomainName => {
            let patterns = BTreeSet::from_iter(tests.filter_map(|test| match test {
                Test::Domain(pattern) => Some(pattern.as_str()),
                _ => None,
            }));
            let labels = patterns.iter().flat_map(|pattern| pattern.split('.')).collect();
            let other = unused_names(&labels).next().unwrap_or_default();
            let names = patterns
                .iter()
                .map(|pattern| Value::Text(pattern.replace('*', &other)));
            [Value::Absent].into_iter().chain(names).collect()
        }
        Variable::Address(_) => {
            let mut edges = BTreeSet::from([Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]);
            for test in tests {
                let Test::Addresses(set) = test else { continue };
                for range in set.ranges() {
                    edges.insert(*range.start());
                    edges.extend(successor(*range.end()));
                }
            }
            let addresses = USUAL_ADDRESSES.into_iter().chain(edges);
            addresses.map(Value::Address).chain([Value::Absent]).collect()
        }
        Variable::Port => {
            let mut edges = BTreeSet::from(Protocol::ALL.map(|protocol| (protocol, 1)));
            for table in tests.filter_map(Test::ports) {
                for (protocol, ports) in table.iter() {
                    for range in ports.ranges() {
                        edges.extend(
                            [*range.start(), range.end().saturating_add(1)].map(|port| (protocol, port)),
                        );
                    }
                }
            }
            let ports = [USUAL_PORT].into_iter().chain(edges);
            ports
                .map(|(protocol, port)| Value::Port(protocol, port))
                .chain([Value::Absent])
                .collect()
        }
    }
}

/// Returns label values or namespace names that are not among `taken`.
pub(super) fn unused_names(taken: &BTreeSet<&str>) -> impl Iterator<Item = String> {
    let names = ["other".to_owned()]
        .into_iter()
        .chain((2..).map(|number| format!("other-{number}")));
    names.filter(|name| !taken.contains(name.as_str()))
}
