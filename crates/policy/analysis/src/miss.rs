//! The rule that came closest to allowing a connection.

use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::labels::{Labels, Requirement, Selector};
use fairlead_model::policy::{Direction, Origin, Peer};
use fairlead_model::ports::PortName;

use super::PortTable;
use fairlead_policy_engine::{Cluster, Connection, TrafficPeer};
use fairlead_policy_engine::{has_peer, has_port};

/// The nearest comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// The right peer, but only on these ports, and on names that the destination does not declare.
    Port {
        open: PortTable,
        undeclared: Vec<PortName>,
    },
    /// The right port, but not this peer.
    Peer(PeerMiss),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerMiss {
    /// The requirements that the pod, and its namespace, fail; with their number.
    Labels {
        failures: usize,
        namespace: Vec<Requirement>,
        pod: Vec<Requirement>,
    },
    /// It has no address yet, so it lies in no block.
    NoAddress(AddressSet),
    OutsideBlock(AddressSet),
    /// A selector matches only pods on the pod network.
    NotSelectable,
}

/// For the end of a refused connection that judges `direction`. A rule with both the wrong peer and
/// the wrong port is no near miss.
pub fn nearest_miss(
    cluster: &Cluster<'_>,
    connection: &Connection<'_>,
    direction: Direction,
) -> Option<(Miss, Origin)> {
    let (subject, peer) = match direction {
        Direction::Ingress => (connection.to, connection.from),
        Direction::Egress => (connection.from, connection.to),
    };
    let destination = connection.to.selectable_pod();
    let rules = cluster
        .isolating(subject.selectable_pod()?, direction)
        .flat_map(|(policy, rules)| rules.iter().map(move |rule| (policy, rule)));
    let misses = rules.filter_map(|(policy, rule)| {
        let miss = if has_peer(cluster, rule, peer) {
            let is_undeclared =
                |name: &&PortName| destination.is_none_or(|pod| pod.port_numbers(name).next().is_none());
            let undeclared = rule.named_ports.iter().filter(is_undeclared).cloned().collect();
            Miss::Port {
                open: PortTable::of(rule, destination),
                undeclared,
            }
        } else {
            let peers = rule.peers.iter().flatten().filter(|_| has_port(rule, connection));
            Miss::Peer(peers.map(|wanted| peer_miss(cluster, wanted, peer)).min()?)
        };
        Some((
            miss,
            Origin {
                policy: Arc::new(policy.name.clone()),
                rule: rule.index,
            },
        ))
    });
    misses.min()
}

fn peer_miss(cluster: &Cluster<'_>, wanted: &Peer, party: TrafficPeer<'_>) -> PeerMiss {
    match (wanted, party.selectable_pod()) {
        (Peer::Block(block), _) if party.address().is_none() => PeerMiss::NoAddress(block.clone()),
        (Peer::Block(block), _) => PeerMiss::OutsideBlock(block.clone()),
        (Peer::Pods(_), None) => PeerMiss::NotSelectable,
        (Peer::Pods(query), Some(pod)) => {
            let namespace = failures(
                &query.namespaces,
                &cluster
                    .namespace_labels(&pod.name.namespace)
                    .cloned()
                    .unwrap_or_default(),
            );
            let pod = failures(&query.pods, &pod.labels);
            PeerMiss::Labels {
                failures: namespace.len() + pod.len(),
                namespace,
                pod,
            }
        }
    }
}

fn failures(selector: &Selector, labels: &Labels) -> Vec<Requirement> {
    selector
        .requirements()
        .filter(|requirement| !requirement.admits(labels.get(&requirement.key)))
        .cloned()
        .collect()
}
