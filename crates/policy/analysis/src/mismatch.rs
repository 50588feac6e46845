//! Finds the rule that came closest to allowing a denied connection, and says why it did not match.

use std::fmt;
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::labels::{Labels, Requirement, Selector};
use fairlead_model::policy::{Direction, Origin, Peer};
use fairlead_model::ports::PortName;
use fairlead_policy_engine::{Cluster, Connection, TrafficPeer};
use fairlead_policy_engine::{has_peer, has_port};

use crate::{PortTable, text};

/// A closer mismatch sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    /// The peer matches, but the rule opens only these ports, and names that the destination lacks.
    Port {
        open: PortTable,
        undeclared: Vec<PortName>,
    },
    /// The port matches, but the peer does not.
    Peer(PeerMismatch),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerMismatch {
    /// The pod or its namespace fails these requirements. Fewer failures sort first.
    Labels {
        failures: usize,
        namespace: Vec<Requirement>,
        pod: Vec<Requirement>,
    },
    /// The pod has no IP address yet, so it lies in no block.
    NoAddress(AddressSet),
    OutsideBlock(AddressSet),
    /// A selector matches only pods on the pod network.
    NotSelectable,
}

/// Searches the rules that apply in `direction`. A rule with both the wrong peer and the wrong port
/// does not count.
pub fn closest_rule(
    cluster: &Cluster<'_>,
    connection: &Connection<'_>,
    direction: Direction,
) -> Option<(Mismatch, Origin)> {
    let (subject, peer) = match direction {
        Direction::Ingress => (connection.to, connection.from),
        Direction::Egress => (connection.from, connection.to),
    };
    let destination = connection.to.selectable_pod();
    let rules = cluster
        .isolating(subject.selectable_pod()?, direction)
        .flat_map(|(policy, rules)| rules.iter().map(move |rule| (policy, rule)));
    let mismatches = rules.filter_map(|(policy, rule)| {
        let mismatch = if has_peer(cluster, rule, peer) {
            let is_undeclared =
                |name: &&PortName| destination.is_none_or(|pod| pod.port_numbers(name).next().is_none());
            let undeclared = rule.named_ports.iter().filter(is_undeclared).cloned().collect();
            Mismatch::Port {
                open: PortTable::of(rule, destination),
                undeclared,
            }
        } else {
            let peers = rule.peers.iter().flatten().filter(|_| has_port(rule, connection));
            Mismatch::Peer(peers.map(|wanted| peer_mismatch(cluster, wanted, peer)).min()?)
        };
        Some((
            mismatch,
            Origin {
                policy: Arc::new(policy.name.clone()),
                rule: rule.index,
            },
        ))
    });
    mismatches.min()
}

fn peer_mismatch(cluster: &Cluster<'_>, wanted: &Peer, peer: TrafficPeer<'_>) -> PeerMismatch {
    match (wanted, peer.selectable_pod()) {
        (Peer::Block(block), _) if peer.address().is_none() => PeerMismatch::NoAddress(block.clone()),
        (Peer::Block(block), _) => PeerMismatch::OutsideBlock(block.clone()),
        (Peer::Pods(_), None) => PeerMismatch::NotSelectable,
        (Peer::Pods(query), Some(pod)) => {
            let namespace = failures(
                &query.namespaces,
                &cluster
                    .namespace_labels(&pod.name.namespace)
                    .cloned()
                    .unwrap_or_default(),
            );
            let pod = failures(&query.pods, &pod.labels);
            PeerMismatch::Labels {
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
        .filter(|requirement| !requirement.matches(labels.get(&requirement.key)))
        .cloned()
        .collect()
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, undeclared) = match self {
            Self::Peer(mismatch) => return write!(f, "right port, but {mismatch}"),
            Self::Port { open, undeclared } => (open, undeclared),
        };
        let mut ports = Vec::new();
        if !open.is_empty() {
            ports.push(open.to_string());
        }
        if !undeclared.is_empty() {
            let names = text::some_of(
                undeclared
                    .iter()
                    .map(|port| format!("{} ({})", port.name, port.protocol)),
            );
            ports.push(format!(
                "the port named {names}, which the destination does not declare"
            ));
        }
        if ports.is_empty() {
            f.write_str("right peer, but no valid port")
        } else {
            write!(f, "right peer, but only {}", ports.join(", and "))
        }
    }
}

impl fmt::Display for PeerMismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Labels { namespace, pod, .. } => {
                let needs: Vec<_> = [("the peer pod", pod), ("the peer's namespace", namespace)]
                    .into_iter()
                    .filter(|(_, failed)| !failed.is_empty())
                    .map(|(subject, failed)| format!("{subject} must match {}", text::requirements(failed)))
                    .collect();
                f.write_str(&needs.join(", and "))
            }
            Self::OutsideBlock(block) => write!(f, "the peer must be in {}", text::addresses(block)),
            Self::NoAddress(block) => write!(
                f,
                "the peer has no address yet; it will pass if it gets one in {}",
                text::addresses(block)
            ),
            Self::NotSelectable => f.write_str("a selector matches only pods on the pod network"),
        }
    }
}
