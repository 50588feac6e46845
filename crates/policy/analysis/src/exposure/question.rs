//! What a search is asked, and what it finds.

use std::collections::BTreeSet;

use fairlead_model::address::AddressSet;
use fairlead_model::domain::DomainPattern;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Selector;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::PortName;

use crate::symbolic::{Formula, Test, Variable};
use crate::tiers::{Rule, Traffic};
use crate::{Cause, Example, PortTable};

/// Pods of the input that are alike, and were alike before.
pub(super) struct Known<'a> {
    pub pod: &'a Pod,
    /// What they are compared with. It is empty for a new workload.
    pub before: Vec<&'a Pod>,
    pub workloads: BTreeSet<&'a WorkloadName>,
    /// An unknown pod is the same on both sides, so it can stand for a known one only if that has not changed.
    pub is_changed: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Candidate<'s, 'a> {
    Known(&'s Known<'a>),
    Pods(&'s PodQuery),
    /// Unknown pods that an `ipBlock` matches.
    PodsAt(&'s AddressSet),
    Outside(&'s AddressSet),
    /// Nodes that the input lacks, at these addresses.
    Nodes(&'s Selector, &'s AddressSet),
    Domains(&'s DomainPattern),
}

/// Connections that the subject's end allows through one grant.
#[derive(Clone, Copy)]
pub(super) struct Question<'s, 'a> {
    pub direction: Direction,
    pub rule: Option<&'s Rule<'a>>,
    pub subject: Candidate<'s, 'a>,
    pub peer: Candidate<'s, 'a>,
    pub ports: &'s PortTable,
    pub with_named_ports: bool,
}

pub(super) struct Found<'a> {
    pub ports: PortTable,
    pub named_ports: BTreeSet<PortName>,
    pub example: Example,
    /// Those of the example, if there are cluster policies.
    pub causes: Vec<Cause<'a>>,
}

/// The ports of a question that have not been found open yet.
pub(super) struct Rest {
    ports: PortTable,
    found_names: BTreeSet<PortName>,
}

impl Rest {
    pub fn of(ports: &PortTable, found: Option<&Found<'_>>) -> Self {
        Self {
            ports: found.map_or_else(|| ports.clone(), |found| ports.difference(&found.ports)),
            found_names: found.map(|found| found.named_ports.clone()).unwrap_or_default(),
        }
    }

    pub fn formula(&self) -> Formula<'_> {
        let named = self
            .found_names
            .iter()
            .map(|name| Formula::Atom(Variable::Names(name), Test::IsSet));
        Formula::Atom(Variable::Port, Test::Ports(&self.ports)).minus(Formula::any(named))
    }
}
