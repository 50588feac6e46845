//! The reference evaluator: it decides one connection straight from the policies, without the index.
//!
//! Where Kubernetes leaves the choice, `hostNetwork` pods are neither subjects nor selector peers, an `ipBlock`
//! matches pods by their address, and a pod's own node can always reach it. Named ports are looked up on the
//! destination pod.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::labels::Labels;
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::{Direction, NetworkPolicy, Origin, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{ObjectName, dns};

use crate::{DnsServers, Limit};

/// What a verdict depends on, apart from its two ends.
#[derive(Clone, Debug)]
pub struct Cluster<'a> {
    namespaces: BTreeMap<&'a str, &'a Namespace>,
    policies: BTreeMap<&'a str, Vec<&'a NetworkPolicy>>,
    allow_to_node: Ports,
    dns_servers: DnsServers,
    refused: BTreeMap<ObjectName, Limit>,
}

impl<'a> Cluster<'a> {
    pub fn new(
        namespaces: impl IntoIterator<Item = &'a Namespace>,
        policies: impl IntoIterator<Item = &'a NetworkPolicy>,
    ) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for policy in policies {
            by_namespace
                .entry(&*policy.name.namespace)
                .or_default()
                .push(policy);
        }
        let namespaces = namespaces
            .into_iter()
            .map(|namespace| (&*namespace.name, namespace))
            .collect();
        Self {
            namespaces,
            policies: by_namespace,
            allow_to_node: Ports::NONE,
            dns_servers: DnsServers::default(),
            refused: BTreeMap::new(),
        }
    }

    /// Exempts these ports of a pod's own node from its egress policy.
    pub fn allowing_to_node(self, allow_to_node: Ports) -> Self {
        Self {
            allow_to_node,
            ..self
        }
    }

    /// Takes the cluster's DNS pods from among these.
    pub fn with_dns_pods<'p>(mut self, pods: impl IntoIterator<Item = &'p Pod>) -> Self {
        self.dns_servers.update(pods);
        self
    }

    /// These policies isolate their pods and allow nothing.
    pub fn refusing(self, refused: BTreeMap<ObjectName, Limit>) -> Self {
        Self { refused, ..self }
    }

    pub fn refused(&self) -> &BTreeMap<ObjectName, Limit> {
        &self.refused
    }

    pub fn allow_to_node(&self) -> &Ports {
        &self.allow_to_node
    }

    /// The policies that isolate `pod` in `direction`, with their rules for it. A refused policy has none.
    pub fn isolating(
        &self,
        pod: &Pod,
        direction: Direction,
    ) -> impl Iterator<Item = (&'a NetworkPolicy, &'a [PolicyRule])> {
        (self.policies.get(&*pod.name.namespace).into_iter().flatten())
            .filter(move |policy| pod.is_on_pod_network() && policy.selects(pod))
            .filter_map(move |policy| {
                let rules = policy.rules[direction].as_deref()?;
                let is_refused = self.refused.contains_key(&policy.name);
                Some((*policy, if is_refused { &[] } else { rules }))
            })
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&'a Labels> {
        self.namespaces.get(name).map(|namespace| &namespace.labels)
    }

    pub fn is_selected(&self, query: &PodQuery, pod: &Pod) -> bool {
        let namespace = &*pod.name.namespace;
        query.pods.matches(&pod.labels)
            && query.matches_namespace(namespace, self.namespace_labels(namespace))
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub enum TrafficPeer<'a> {
    /// A pod without an address, as in a manifest, lies only in blocks that leave no address out.
    Pod(&'a Pod, Option<IpAddr>),
    Node(&'a str, IpAddr),
    /// A local address of the other end's node, which its Node object does not report.
    NodeLocal(IpAddr),
    Outside(IpAddr),
}

impl<'a> TrafficPeer<'a> {
    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::Pod(_, address) => address,
            Self::Node(_, address) | Self::NodeLocal(address) | Self::Outside(address) => Some(address),
        }
    }

    pub fn selectable_pod(self) -> Option<&'a Pod> {
        match self {
            Self::Pod(pod, _) => pod.is_on_pod_network().then_some(pod),
            Self::Node(..) | Self::NodeLocal(_) | Self::Outside(_) => None,
        }
    }

    fn is_node_of(self, pod: &Pod) -> bool {
        let node = match self {
            Self::Pod(other, _) if other.host_network => other.node.as_deref(),
            Self::Node(name, _) => Some(name),
            Self::NodeLocal(_) => return true,
            Self::Pod(..) | Self::Outside(_) => None,
        };
        node.is_some() && node == pod.node.as_deref()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub from: TrafficPeer<'a>,
    pub to: TrafficPeer<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub egress: Reason,
    pub ingress: Reason,
}

impl Verdict {
    pub fn allowed(&self) -> bool {
        self.egress.allows() && self.ingress.allows()
    }
}

/// Why one end lets a connection pass, or does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A node, an outside address, or a pod that is finished or on the host's network.
    NotSubject,
    NotIsolated,
    SamePod,
    OwnNode,
    /// Every rule that matches.
    Allowed(Vec<Origin>),
    /// No rule matches this query to a node-local DNS cache, but these allow it to the cluster's DNS pods.
    NodeLocalDns(Vec<Origin>),
    /// The policies that isolate the pod. None of their rules matches.
    Denied(Vec<ObjectName>),
}

impl Reason {
    pub fn allows(&self) -> bool {
        !matches!(self, Self::Denied(_))
    }
}

pub fn evaluate(cluster: &Cluster<'_>, connection: &Connection<'_>) -> Verdict {
    Verdict {
        egress: evaluate_direction(cluster, connection, Direction::Egress),
        ingress: evaluate_direction(cluster, connection, Direction::Ingress),
    }
}

fn evaluate_direction(cluster: &Cluster<'_>, connection: &Connection<'_>, direction: Direction) -> Reason {
    let (subject, peer) = match direction {
        Direction::Ingress => (connection.to, connection.from),
        Direction::Egress => (connection.from, connection.to),
    };
    let Some(pod) = subject.selectable_pod() else {
        return Reason::NotSubject;
    };
    let isolating: Vec<_> = cluster
        .isolating(pod, direction)
        .map(|(policy, rules)| (&policy.name, rules))
        .collect();
    if isolating.is_empty() {
        return Reason::NotIsolated;
    }
    if peer.selectable_pod().is_some_and(|other| other.uid == pod.uid) {
        return Reason::SamePod;
    }
    let exempt = direction == Direction::Ingress
        || cluster
            .allow_to_node
            .contains(connection.protocol, connection.port);
    if exempt && peer.is_node_of(pod) {
        return Reason::OwnNode;
    }
    let rules_that = |matches: &dyn Fn(&PolicyRule) -> bool| -> Vec<_> {
        (isolating.iter())
            .flat_map(|(policy, rules)| rules.iter().map(move |rule| (*policy, rule)))
            .filter(|(_, rule)| matches(rule))
            .map(|(policy, rule)| Origin {
                policy: Arc::new(policy.clone()),
                rule: rule.index,
            })
            .collect()
    };
    let matching = rules_that(&|rule| has_port(rule, connection) && has_peer(cluster, rule, peer));
    if !matching.is_empty() {
        return Reason::Allowed(matching);
    }
    if matches!(connection.to, TrafficPeer::NodeLocal(_)) && connection.port == dns::PORT {
        let servers = &cluster.dns_servers;
        let to_dns = rules_that(&|rule| servers.are_allowed_by(rule, connection.protocol, cluster));
        if !to_dns.is_empty() {
            return Reason::NodeLocalDns(to_dns);
        }
    }
    Reason::Denied(isolating.into_iter().map(|(policy, _)| policy.clone()).collect())
}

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
