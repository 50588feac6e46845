//! Exposure is what policies allow to and from pods that the input does not contain.

mod changed;
mod grants;
mod listed;
mod question;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fairlead_model::address::AddressSet;
use fairlead_model::domain::DomainPattern;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{Operator, Selector};
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::{PortName, Protocol};

pub(crate) use self::changed::changed;
pub(crate) use self::listed::listed;
use crate::classes::Side;
use crate::tiers::oriented;
use crate::{Cause, Example, PortTable, text};

#[derive(Clone, Debug)]
pub struct Exposure<'a> {
    pub direction: Direction,
    /// The end whose policies allow this.
    pub subject: Party<'a>,
    pub peers: Vec<Party<'a>>,
    /// In a matrix, it may have no ports at all, for peers that a Deny excepts from a wider entry.
    pub ports: PortTable,
    /// The destination is unknown, so these have no number.
    pub named_ports: BTreeSet<PortName>,
    /// It is empty for a subject that no policy isolates.
    pub causes: Vec<Cause<'a>>,
    /// In a diff, one connection that the change opens or closes.
    pub example: Option<Example>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party<'a> {
    Workloads(Vec<&'a WorkloadName>),
    Pods(PodQuery),
    Outside(AddressSet),
    Nodes(Selector),
    /// Whatever such a name resolves to.
    Domains(DomainPattern),
}

impl<'a> Exposure<'a> {
    /// Returns the sources and the destinations.
    pub fn ends(&self) -> (&[Party<'a>], &[Party<'a>]) {
        oriented(self.direction, std::slice::from_ref(&self.subject), &self.peers)
    }

    pub fn ports_text(&self) -> String {
        let numbers = (!self.ports.is_empty()).then(|| self.ports.to_string());
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for port in &self.named_ports {
            by_name.entry(&port.name).or_default().push(port.protocol);
        }
        let mut parts = Vec::from_iter(numbers);
        for (name, protocols) in by_name {
            if protocols.len() == Protocol::ALL.len() {
                parts.push(format!("the port named {name}"));
            } else {
                parts.extend(protocols.iter().map(|protocol| format!("{protocol} {name}")));
            }
        }
        if parts.is_empty() {
            "none (denied)".into()
        } else {
            parts.join("; ")
        }
    }
}

impl fmt::Display for Party<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match self {
            Self::Workloads(names) => text::some_of(names.iter().map(|name| text::workload(name))),
            Self::Pods(query) => text::pods(query),
            Self::Outside(addresses) => text::addresses(addresses),
            Self::Nodes(selector) if *selector == Selector::default() => "any node".into(),
            Self::Nodes(selector) => format!(
                "any node labelled {}",
                text::requirements(selector.requirements())
            ),
            Self::Domains(pattern) => pattern.to_string(),
        })
    }
}

/// Whether a selector just names a workload of the input by its labels. Its connections then say all there is.
fn names_a_workload(query: &PodQuery, side: &Side<'_>) -> bool {
    let is_exact = |selector: &Selector| {
        let mut operators = selector.requirements().map(|required| &required.operator);
        *selector != Selector::default()
            && operators.all(|operator| matches!(operator, Operator::In(values) if values.len() == 1))
    };
    is_exact(&query.namespaces) && is_exact(&query.pods) && !side.matched_by(query).is_empty()
}
