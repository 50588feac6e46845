//! Whether one rule matches one connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::address::AddressSet;
use fairlead_model::cluster_policy::{ClusterPeer, ClusterRule};
use fairlead_model::pod::{PeerNode, Pod};
use fairlead_model::policy::{Direction, Peer, PolicyRule};

use super::{Cluster, Connection, Lookup, TrafficPeer};
use crate::certainty::Certainty;

/// Whether one of the rule's peers matches the other end of a connection.
pub fn has_peer(cluster: &Cluster<'_>, rule: &PolicyRule, other: TrafficPeer<'_>) -> bool {
    let Some(peers) = &rule.peers else {
        return true;
    };
    // Adding up the blocks is costly, and few rules have even the first address of both families.
    let has_address = |address: IpAddr| {
        let has_it = |peer: &Peer| matches!(peer, Peer::Block(block) if block.contains(address));
        peers.iter().any(has_it)
    };
    if other.address().is_none()
        && has_address(Ipv4Addr::UNSPECIFIED.into())
        && has_address(Ipv6Addr::UNSPECIFIED.into())
        && blocks_of(rule) == AddressSet::all()
    {
        return true;
    }
    peers.iter().any(|peer| match peer {
        Peer::Block(addresses) => other.address().is_some_and(|address| addresses.contains(address)),
        Peer::Pods(query) => other
            .selectable_pod()
            .is_some_and(|pod| cluster.is_selected(query, pod)),
    })
}

/// The addresses of all of a rule's `ipBlock` peers.
pub fn blocks_of(rule: &PolicyRule) -> AddressSet {
    let mut addresses = AddressSet::default();
    for peer in rule.peers.iter().flatten() {
        let Peer::Block(block) = peer else { continue };
        addresses.insert_all(block);
    }
    addresses
}

/// Whether one of the rule's ports, numbered or named, matches the connection.
pub fn has_port(rule: &PolicyRule, connection: &Connection<'_>) -> bool {
    let declares_it = |pod: &Pod| {
        pod.named_ports.iter().any(|(name, number)| {
            *number == connection.port
                && name.protocol == connection.protocol
                && rule.named_ports.contains(name)
        })
    };
    rule.ports.contains(connection.protocol, connection.port)
        || connection.to.selectable_pod().is_some_and(declares_it)
}

/// Whether a rule of a cluster policy has both the peer and the port of a connection.
pub(super) fn cluster_rule_matches(
    cluster: &Cluster<'_>,
    rule: &ClusterRule,
    direction: Direction,
    connection: &Connection<'_>,
    lookup: Lookup<'_>,
) -> Certainty {
    let by_number = Certainty::from(rule.ports.contains(connection.protocol, connection.port));
    let by_name = has_named_port(rule, connection);
    let by_either = by_number.max(by_name);
    if by_either == Certainty::No || rule.peers.is_none() {
        return by_either;
    }
    let (_, other) = connection.ends(direction);
    if other.address().is_none() && networks_of(rule) == AddressSet::all() {
        return by_either;
    }
    Certainty::any(rule.listed_peers().map(|peer| {
        match peer {
            ClusterPeer::Pods(query) => by_either.min(Certainty::any(
                other.selectable_pod().map(|pod| cluster.selects(query, pod)),
            )),
            ClusterPeer::Networks(networks) => by_either.min(
                other
                    .address()
                    .is_some_and(|address| networks.contains(address))
                    .into(),
            ),
            ClusterPeer::Nodes(selector) => {
                let nodes = cluster.nodes().iter().filter(|node| is_node(other, node));
                by_number.min(Certainty::any(
                    nodes.map(|node| Certainty::of_node(selector, node)),
                ))
            }
            ClusterPeer::Domains(patterns) => {
                let is_listed = |name| patterns.iter().any(|pattern| pattern.matches(name));
                by_number.min(lookup.domain_name.is_some_and(is_listed).into())
            }
        }
    }))
}

/// The addresses of all of a rule's `networks` peers.
pub fn networks_of(rule: &ClusterRule) -> AddressSet {
    let mut addresses = AddressSet::default();
    for peer in rule.listed_peers() {
        if let ClusterPeer::Networks(networks) = peer {
            addresses.insert_all(networks);
        }
    }
    addresses
}

fn has_named_port(rule: &ClusterRule, connection: &Connection<'_>) -> Certainty {
    let declares_it = |pod: &Pod| {
        pod.named_ports.iter().any(|(port, number)| {
            *number == connection.port
                && port.protocol == connection.protocol
                && rule.named_ports.contains(&port.name)
        })
    };
    match connection.to.selectable_pod() {
        Some(pod) if pod.is_unreadable && !rule.named_ports.is_empty() => Certainty::Maybe,
        pod => pod.is_some_and(declares_it).into(),
    }
}

fn is_node(peer: TrafficPeer<'_>, node: &PeerNode) -> bool {
    match peer {
        TrafficPeer::Pod(pod, None) => pod.host_network && pod.node.as_ref() == Some(&node.name),
        _ => peer
            .address()
            .is_some_and(|address| node.addresses.contains(&address)),
    }
}
