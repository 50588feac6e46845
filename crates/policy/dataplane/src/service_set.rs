//! Sets of protocols and ports, and those on which a filter can deny a peer that is not fully known.

use fairlead_model::plan::{Action, DefaultAction, Filter, Rule};
use fairlead_model::ports::{PortSet, Ports, Protocol};

use crate::Service;

/// A set of protocols and destination ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceSet {
    /// These are in the order of [`Protocol::ALL`].
    pub ports: [PortSet; 3],
    /// The set has every protocol other than TCP, UDP and SCTP.
    pub other_protocols: bool,
}

impl From<&Ports> for ServiceSet {
    fn from(ports: &Ports) -> Self {
        let Ports::Only(protocols) = ports else {
            return Self::all();
        };
        Self {
            ports: Protocol::ALL.map(|protocol| protocols.get(protocol).cloned().unwrap_or_default()),
            other_protocols: false,
        }
    }
}

impl ServiceSet {
    pub fn all() -> Self {
        Self {
            ports: Protocol::ALL.map(|_| PortSet::all()),
            other_protocols: true,
        }
    }

    /// Returns the services on which `filter` can deny a peer. `has_peer` says whether a rule's peers include
    /// it, and gives `None` if that is unknown.
    ///
    /// The Deny that follows a Pass from the same origin is only for pods that could not be read, so it counts
    /// only if it surely has the peer.
    pub fn denied_by(filter: &Filter, has_peer: impl Fn(&Rule) -> Option<bool>) -> Self {
        let mut denied = Self::default();
        let mut undecided = Self::all();
        for tier in &filter.tiers {
            let mut passed = Self::default();
            let mut last_pass = None;
            for rule in &tier.rules {
                let is_for_unreadable = rule.action == Action::Deny && last_pass == Some(&rule.origin);
                if rule.action == Action::Pass {
                    last_pass = Some(&rule.origin);
                }
                let has_peer = has_peer(rule);
                if !has_peer.unwrap_or(!is_for_unreadable) {
                    continue;
                }
                let matched = undecided.intersection(&Self::from(&rule.ports));
                match rule.action {
                    Action::Accept => {}
                    Action::Deny => denied.insert_all(&matched),
                    Action::Pass => passed.insert_all(&matched),
                }
                if has_peer.is_some() && !matched.is_empty() {
                    undecided = undecided.difference(&matched);
                }
            }
            undecided.insert_all(&passed);
        }
        if filter.otherwise == DefaultAction::Deny {
            denied.insert_all(&undecided);
        }
        denied
    }

    pub fn is_empty(&self) -> bool {
        !self.other_protocols && self.ports.iter().all(PortSet::is_empty)
    }

    pub fn difference(&self, other: &Self) -> Self {
        Self {
            ports: std::array::from_fn(|index| self.ports[index].difference(&other.ports[index])),
            other_protocols: self.other_protocols && !other.other_protocols,
        }
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self {
            ports: std::array::from_fn(|index| self.ports[index].intersection(&other.ports[index])),
            other_protocols: self.other_protocols && other.other_protocols,
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        for (ports, more) in self.ports.iter_mut().zip(&other.ports) {
            ports.extend(more.ranges());
        }
        self.other_protocols |= other.other_protocols;
    }

    /// Returns the TCP, UDP and SCTP services of the set.
    pub fn with_ports(&self) -> Vec<Service> {
        Protocol::ALL
            .into_iter()
            .zip(self.ports.clone())
            .filter(|(_, ports)| !ports.is_empty())
            .map(Some)
            .collect()
    }
}
