//! A policy's rules, compiled as far as they are the same for every pod.

use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, PeerPort, Peers, Rule};
use fairlead_model::pod::Pod;
use fairlead_model::policy::Origin;
use fairlead_model::ports::{PortName, PortSet, Ports, Protocol};

use super::peers::PeerSets;
use super::set_query::SetQuery;

#[derive(Debug)]
pub(super) enum Template {
    Fixed {
        rule: Arc<Rule>,
        queries: Vec<Arc<SetQuery>>,
    },
    /// Ingress named ports, which the pod itself resolves. The names are sorted.
    OwnPorts {
        action: Action,
        names: Vec<PortName>,
        peers: Peers,
        queries: Vec<Arc<SetQuery>>,
        origin: Origin,
    },
    /// Egress named ports of one protocol, which each peer resolves.
    PeerPorts {
        action: Action,
        query: Arc<SetQuery>,
        origin: Origin,
    },
}

impl Template {
    /// `queries` are those behind the sets of `peers`. Returns `None` if there are no ports.
    pub fn fixed(
        action: Action,
        peers: Peers,
        queries: &[Arc<SetQuery>],
        ports: Ports,
        origin: &Origin,
    ) -> Option<Self> {
        Some(Self::Fixed {
            rule: plan_rule(action, peers, ports, origin)?,
            queries: queries.into(),
        })
    }

    /// The queries behind the rules that `pod` gets, or that any pod may get.
    pub fn queries(&self, pod: Option<&Pod>) -> &[Arc<SetQuery>] {
        match self {
            Self::OwnPorts { names, .. } if pod.is_some_and(|pod| own_ports(pod, names).is_empty()) => &[],
            Self::Fixed { queries, .. } | Self::OwnPorts { queries, .. } => queries,
            Self::PeerPorts { query, .. } => std::slice::from_ref(query),
        }
    }

    pub fn rules(&self, pod: &Pod, sets: &PeerSets) -> Vec<Arc<Rule>> {
        if let [query] = self.queries(None)
            && query.membership.is_only_of_doubts()
            && sets.ports(query).next().is_none()
        {
            return Vec::new();
        }
        match self {
            Self::Fixed { rule, .. } => vec![rule.clone()],
            Self::OwnPorts {
                action,
                names,
                peers,
                origin,
                ..
            } => Vec::from_iter(plan_rule(*action, peers.clone(), own_ports(pod, names), origin)),
            Self::PeerPorts {
                action,
                query,
                origin,
            } => (sets.ports(query))
                .filter_map(|port| {
                    let range = match port {
                        PeerPort::Number(number) => number..=number,
                        PeerPort::Unknown | PeerPort::Irrelevant => PortSet::EVERY_PORT,
                    };
                    let peers = Peers::Only {
                        cidrs: AddressSet::default(),
                        sets: [query.set_name(port)].into(),
                    };
                    let ports = Ports::one(query.ports.first()?.protocol, range);
                    plan_rule(*action, peers, ports, origin)
                })
                .collect(),
        }
    }
}

/// Returns the peers of a rule whose sets do not depend on ports.
pub(super) fn listed_peers(cidrs: AddressSet, queries: &[Arc<SetQuery>]) -> Peers {
    let sets = queries.iter().map(|query| query.set_name(PeerPort::Irrelevant));
    Peers::Only {
        cidrs,
        sets: sets.collect(),
    }
}

/// Returns every port that a name could stand for.
pub(super) fn every_numbered_port() -> Ports {
    let mut ports = Ports::NONE;
    for protocol in Protocol::ALL {
        ports.insert(protocol, PortSet::EVERY_PORT);
    }
    ports
}

fn own_ports(pod: &Pod, names: &[PortName]) -> Ports {
    // Its ports are not known, and the only rules that it gets deny.
    if pod.is_unreadable {
        return every_numbered_port();
    }
    let mut ports = Ports::NONE;
    for (name, number) in pod.named_ports.iter() {
        if names.binary_search(name).is_ok() {
            ports.insert(name.protocol, *number..=*number);
        }
    }
    ports
}

/// Returns `None` for a rule with no ports, which matches nothing.
fn plan_rule(action: Action, peers: Peers, ports: Ports, origin: &Origin) -> Option<Arc<Rule>> {
    (!ports.is_empty()).then(|| {
        Arc::new(Rule {
            action,
            peers,
            ports,
            origin: origin.clone(),
        })
    })
}
