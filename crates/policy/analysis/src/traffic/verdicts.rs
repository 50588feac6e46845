//! Puts a link to the reference evaluator, once for each class of pods at its ends.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, NetworkPolicy, Peer};
use fairlead_model::ports::Protocol;
use fairlead_model::{ObjectName, Uid, dns};
use fairlead_policy_engine::{Cluster, Connection, Lookup, Reason, TrafficPeer, blocks_of, evaluate_after};

use super::{Host, Link, Place, Resolver};
use crate::cluster_view::address_pairs;

/// No rule lists this port, so only a rule for all protocols matches it, as for ICMP.
const NO_PORT: (Protocol, u16) = (Protocol::Sctp, 0);
/// A reserved address. It shows what a Deny of `0.0.0.0/0` does to a pod that has no address yet.
const SOME_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(240, 0, 0, 1));

/// A policy that denies a connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Denial {
    pub policy: ObjectName,
    pub direction: Direction,
    /// The position of a Deny rule. With `None`, the policy isolates the pod and does not allow the connection.
    pub rule: Option<usize>,
}

/// The verdict between two classes of pods. An end that is an address has no pods.
pub(super) struct Outcome<'a> {
    /// The client's class, and the server's.
    pub ends: [Class<'a>; 2],
    pub denials: Vec<Denial>,
}

/// Pods of one workload that the policies cannot tell apart.
pub(super) type Class<'a> = Rc<[&'a Pod]>;

pub(super) struct Verdicts<'a> {
    pub resolver: &'a Resolver<'a>,
    cluster: Cluster<'a>,
    /// The policies' blocks that hold a pod. Most are of outside addresses, and tell no pods apart.
    blocks: BTreeSet<&'a AddressSet>,
    classes: RefCell<BTreeMap<WorkloadName, Vec<Class<'a>>>>,
}

impl<'a> Verdicts<'a> {
    /// `policies` are those of [`with_merged_blocks`].
    pub fn new(resolver: &'a Resolver<'a>, policies: &'a [NetworkPolicy]) -> Self {
        let original = &resolver.view.cluster;
        let cluster = Cluster::new(resolver.view.namespaces, policies)
            .with_cluster_policies(original.cluster_policies().iter().copied())
            .with_nodes(original.nodes().iter().copied())
            .with_dns_pods(resolver.view.pods())
            .allowing_to_node(original.allow_to_node().clone())
            .refusing(original.refused().clone());
        let has_pod = |addresses| resolver.pods_by_address.range(addresses).next().is_some();
        let blocks = resolver.view.blocks.iter().copied();
        Self {
            resolver,
            cluster,
            blocks: blocks.filter(|block| block.ranges().any(has_pod)).collect(),
            classes: RefCell::default(),
        }
    }

    pub fn outcomes(&self, link: &Link) -> Vec<Outcome<'a>> {
        let destinations = self.classes(&link.to);
        let mut outcomes = Vec::new();
        for from in self.classes(&link.from) {
            outcomes.extend(destinations.iter().map(|to| Outcome {
                denials: self.between(link, from.first().copied(), to.first().copied()),
                ends: [from.clone(), to.clone()],
            }));
        }
        outcomes
    }

    /// Returns the policies that deny the link to any of its pods.
    pub fn denials(&self, link: &Link) -> Vec<Denial> {
        let outcomes = self.outcomes(link).into_iter();
        let mut denials: Vec<_> = outcomes.flat_map(|outcome| outcome.denials).collect();
        denials.sort();
        denials.dedup();
        denials
    }

    fn classes(&self, host: &Host) -> Vec<Class<'a>> {
        let Host::Workload(name) = host else {
            return vec![Class::default()];
        };
        let split = || {
            let classes = self
                .resolver
                .view
                .classes_by_blocks(self.resolver.pods(name), &self.blocks);
            classes.into_iter().map(Class::from).collect()
        };
        self.classes
            .borrow_mut()
            .entry(name.clone())
            .or_insert_with(split)
            .clone()
    }

    fn between(&self, link: &Link, from: Option<&Pod>, to: Option<&Pod>) -> Vec<Denial> {
        // A pod can always reach itself, but the flow may be between two replicas.
        let is_same = |to: &&Pod| from.is_some_and(|from| from.uid == to.uid);
        let replica = to.filter(is_same).map(|pod| Pod {
            uid: Uid::new("another replica"),
            ..pod.clone()
        });
        let to = replica.as_ref().or(to);
        let (protocol, port) = link.port.port().unwrap_or(NO_PORT);
        let lookup = Lookup {
            domain_name: match &link.to {
                Host::Address(_, Place::Outside(name)) => name.as_deref(),
                _ => None,
            },
            ..Lookup::default()
        };
        let evaluate = |source, destination| {
            let connection = Connection {
                from: peer(&link.from, from, source),
                to: peer(&link.to, to, destination),
                protocol,
                port,
            };
            let verdict = evaluate_after(&self.cluster, &connection, lookup);
            let mut denials = denials_in(&verdict.egress, Direction::Egress);
            denials.extend(denials_in(&verdict.ingress, Direction::Ingress));
            denials
        };
        let is_by_rule = |denial: &Denial| denial.rule.is_some();
        let mut denials = Vec::new();
        let mut pairs = address_pairs(addresses(&link.from, from), addresses(&link.to, to));
        // The flow shows that its ends share a family, even if the input does not.
        if pairs.is_empty() {
            pairs.push((None, None));
        }
        for (source, destination) in pairs {
            denials.extend(evaluate(source, destination));
            if destination.is_none() && !self.cluster.cluster_policies().is_empty() {
                denials.extend(
                    evaluate(source, Some(SOME_ADDRESS))
                        .into_iter()
                        .filter(is_by_rule),
                );
            }
        }
        // `--allow-to-node` let this through, and the input may not show that flag.
        if matches!(link.to, Host::Address(_, Place::OwnNode)) && port != dns::PORT {
            denials.retain(is_by_rule);
        }
        denials
    }
}

/// Returns the same policies with one block a rule. The evaluator tries a rule's peers in turn, and a rule may have
/// as many as the record has flows.
pub(super) fn with_merged_blocks(resolver: &Resolver<'_>) -> Vec<NetworkPolicy> {
    let mut policies = resolver.view.policies.to_vec();
    for policy in &mut policies {
        for direction in Direction::BOTH {
            for rule in policy.rules[direction].iter_mut().flatten() {
                let blocks = blocks_of(rule);
                if let Some(peers) = rule.peers.as_mut().filter(|_| !blocks.is_empty()) {
                    peers.retain(|peer| matches!(peer, Peer::Pods(_)));
                    peers.insert(0, Peer::Block(blocks));
                }
            }
        }
    }
    policies
}

fn addresses<'a>(host: &'a Host, pod: Option<&'a Pod>) -> &'a [IpAddr] {
    match (host, pod) {
        (Host::Address(address, _), _) => std::slice::from_ref(address),
        (Host::Workload(_), pod) => pod.map_or(&[], |pod| &pod.addresses),
    }
}

/// Another node counts as any address, since the pod may be anywhere.
fn peer<'a>(host: &Host, pod: Option<&'a Pod>, address: Option<IpAddr>) -> TrafficPeer<'a> {
    match (host, pod) {
        (Host::Address(address, Place::OwnNode), _) => TrafficPeer::NodeLocal(*address),
        (Host::Address(address, _), _) => TrafficPeer::Outside(*address),
        (Host::Workload(_), Some(pod)) => TrafficPeer::Pod(pod, address),
        (Host::Workload(_), None) => TrafficPeer::Outside(SOME_ADDRESS),
    }
}

fn denials_in(reason: &Reason, direction: Direction) -> Vec<Denial> {
    let denial = |policy: &ObjectName, rule| Denial {
        policy: policy.clone(),
        direction,
        rule,
    };
    match reason {
        Reason::Denied(policies) => policies.iter().map(|policy| denial(policy, None)).collect(),
        Reason::Cluster(found) if !reason.allows() => {
            vec![denial(&found.origin.policy, Some(found.origin.rule))]
        }
        _ => Vec::new(),
    }
}
