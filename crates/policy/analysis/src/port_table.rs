//! A set of ports for each protocol. Unlike `Ports`, it has no wildcard, so it supports set operations.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fairlead_model::pod::Pod;
use fairlead_model::policy::PolicyRule;
use fairlead_model::ports::{PortSet, Ports, Protocol};

/// No protocol has an empty set, so equal tables are equal values.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortTable(BTreeMap<Protocol, PortSet>);

impl PortTable {
    pub fn all() -> Self {
        Self(Protocol::ALL.map(|protocol| (protocol, PortSet::all())).into())
    }

    /// Returns what `rule` opens on a destination, whose pod gives the named ports their numbers.
    pub(crate) fn of(rule: &PolicyRule, destination: Option<&Pod>) -> Self {
        let Ports::Only(listed) = &rule.ports else {
            return Self::all();
        };
        let mut table = Self::from_iter(BTreeMap::from(listed.clone()));
        if let Some(pod) = destination.filter(|_| !rule.named_ports.is_empty()) {
            let names = BTreeSet::from_iter(&rule.named_ports);
            for (name, port) in pod.named_ports.iter().filter(|(name, _)| names.contains(name)) {
                table.0.entry(name.protocol).or_default().extend([*port..=*port]);
            }
        }
        table
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        self.0.get(&protocol).is_some_and(|ports| ports.contains(port))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Protocol, &PortSet)> {
        self.0.iter().map(|(protocol, ports)| (*protocol, ports))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (protocol, ports) in other.iter() {
            self.0.entry(protocol).or_default().extend(ports.ranges());
        }
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        self.iter()
            .filter_map(|(protocol, ports)| Some((protocol, ports.intersection(other.0.get(&protocol)?))))
            .collect()
    }

    pub(crate) fn difference(&self, other: &Self) -> Self {
        let rest = |protocol, ports: &PortSet| {
            other
                .0
                .get(&protocol)
                .map_or_else(|| ports.clone(), |o| ports.difference(o))
        };
        self.iter()
            .map(|(protocol, ports)| (protocol, rest(protocol, ports)))
            .collect()
    }
}

impl FromIterator<(Protocol, PortSet)> for PortTable {
    fn from_iter<I: IntoIterator<Item = (Protocol, PortSet)>>(entries: I) -> Self {
        Self(
            entries
                .into_iter()
                .filter(|(_, ports)| !ports.is_empty())
                .collect(),
        )
    }
}

impl fmt::Display for PortTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::all() {
            return f.write_str("all ports");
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
