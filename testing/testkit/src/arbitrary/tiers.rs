//! Random clusters that have ClusterNetworkPolicies too.
//!
//! Where two pods report one address, each rule matches it if it matches either pod, so with tiers no single pod
//! gives the verdict. Compare a plan with the evaluator only at addresses that have at most one pod.

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule, ClusterTier};
use fairlead_model::plan::Action;
use fairlead_model::pod::PeerNode;
use fairlead_model::policy::{ByDirection, Direction, PodQuery};
use fairlead_model::ports::Ports;
use fairlead_model::{Change, Delta, ObjectName, Uid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::{
    NODE, NODE_ADDRESSES, OUTSIDE_ADDRESSES, World, address, delta, ip_block, labels, pod_query, port_name,
    port_range, selector,
};

/// Each pattern that a rule can have matches one or two of these names, and none matches the last.
pub const DOMAIN_NAMES: [&str; 4] = ["example.test", "a.example.test", "b.example.test", "other.test"];
const DOMAIN_PATTERNS: [&str; 3] = ["example.test", "a.example.test", "*.example.test"];

/// A populated cluster in which every list is synced. The other nodes have some of [`OUTSIDE_ADDRESSES`].
pub fn world() -> impl Strategy<Value = World> {
    let lists = (vec(cluster_policy(), 1..5), vec(node(), 0..4));
    (super::world(), 0..3_usize, lists).prop_map(|(mut world, kept, (policies, nodes))| {
        // A pod that a NetworkPolicy isolates never reaches the Baseline tier, so there are few of those.
        world.policies = world.policies.into_iter().take(kept).collect();
        world.apply(Change::ClusterPolicies(Delta::Replace(policies)));
        world.apply(Change::Nodes(Delta::Replace(nodes)));
        world
    })
}

pub fn change() -> impl Strategy<Value = Change> {
    prop_oneof![
        20 => super::change(),
        7 => delta(cluster_policy(), |policy| policy.name).prop_map(Change::ClusterPolicies),
        4 => delta(node(), |node| node.name).prop_map(Change::Nodes),
        1 => Just(Change::NodesUnwatched),
    ]
}

fn node() -> impl Strategy<Value = PeerNode> {
    let nodes = vec![
        (NODE, NODE_ADDRESSES.to_vec()),
        ("n2", vec![OUTSIDE_ADDRESSES[1], OUTSIDE_ADDRESSES[3]]),
        // Nodes behind one NAT address share it.
        ("n3", vec![OUTSIDE_ADDRESSES[0], OUTSIDE_ADDRESSES[1]]),
    ];
    (select(nodes), labels()).prop_map(|((name, addresses), labels)| PeerNode {
        name: name.into(),
        labels,
        addresses: addresses.into_iter().map(address).collect(),
        is_unreadable: false,
    })
}

fn cluster_policy() -> impl Strategy<Value = ClusterNetworkPolicy> {
    (
        select(&["c", "d", "e", "f"][..]),
        select(&[ClusterTier::Admin, ClusterTier::Baseline][..]),
        0..3_u16,
        wide_pod_query(),
        rules(Direction::Ingress),
        rules(Direction::Egress),
    )
        .prop_map(
            |(name, tier, priority, subject, ingress, egress)| ClusterNetworkPolicy {
                name: ObjectName::cluster_scoped(name),
                uid: Uid::new(name),
                tier,
                priority: Some(priority),
                subject,
                rules: ByDirection { ingress, egress },
                faults: Vec::new(),
            },
        )
}

fn wide_pod_query() -> impl Strategy<Value = PodQuery> {
    prop_oneof![1 => Just(PodQuery::default()), 2 => pod_query()]
}

fn peer(direction: Direction) -> BoxedStrategy<ClusterPeer> {
    let pods = wide_pod_query().prop_map(ClusterPeer::Pods);
    if direction == Direction::Ingress {
        return pods.boxed();
    }
    let domains = subsequence(&DOMAIN_PATTERNS[..], 1..=2)
        .prop_map(|texts| ClusterPeer::Domains(texts.into_iter().flat_map(str::parse).collect()));
    prop_oneof![
        4 => pods,
        3 => ip_block().prop_map(ClusterPeer::Networks),
        2 => selector(&["x", "y"]).prop_map(ClusterPeer::Nodes),
        1 => domains,
    ]
    .boxed()
}

fn rules(direction: Direction) -> impl Strategy<Value = Vec<ClusterRule>> {
    let action = select(&[Action::Accept, Action::Deny, Action::Pass][..]);
    let protocols = (vec(port_range(), 0..3), vec(port_name(), 0..2));
    let rule = (
        action,
        vec(peer(direction), 1..3),
        protocols,
        prop::bool::weighted(0.03),
    );
    vec(rule, 0..4).prop_map(|rules| {
        let mut built = Vec::new();
        for (action, mut peers, (ranges, names), is_unreadable) in rules {
            peers.retain(|peer| action == Action::Accept || !matches!(peer, ClusterPeer::Domains(_)));
            let mut rule = ClusterRule {
                index: built.len(),
                name: None,
                action: Action::Deny,
                peers: None,
                ports: Ports::Any,
                named_ports: Vec::new(),
            };
            if !is_unreadable {
                rule.action = action;
                rule.peers = Some(peers);
                if !(ranges.is_empty() && names.is_empty()) {
                    rule.ports = Ports::NONE;
                }
                for (protocol, range) in ranges {
                    rule.ports.insert(protocol, range);
                }
                rule.named_ports.extend(names.into_iter().map(|port| port.name));
            }
            built.push(rule);
        }
        built
    })
}
