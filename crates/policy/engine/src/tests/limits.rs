//! What large policies cost, in sets and rules, and which of them are refused.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::sync::Arc;

use fairlead_model::address::{AddressSet, parse_cidr};
use fairlead_model::labels::{Operator, Requirement, Selector};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{NetworkPolicy, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::Protocol::Tcp;
use fairlead_model::{Change, Delta, ObjectName};

use super::objects::*;
use crate::{Index, Limit, refused_policies};

/// The node gets the other pods only if it asks for them.
fn node_with(policies: &[NetworkPolicy], local: &[Pod], remote: &[Pod]) -> TestNode {
    let mut node = TestNode::new(Index::default(), policies, local);
    if node.index.wants_remote_pods() {
        node.step(Change::RemotePods(Delta::Replace(remote.into())));
    }
    node
}

fn refused(node: &TestNode) -> BTreeSet<(ObjectName, Limit)> {
    let refusals = node.index.refusals();
    refusals.map(|refusal| (refusal.policy, refusal.limit)).collect()
}

/// Checks the answer of a node that has the first pod, and the offline one. Returns that node.
#[track_caller]
fn assert_refused(policies: &[NetworkPolicy], pods: &[Pod], expected: &[(&str, Limit)]) -> TestNode {
    let expected = expected
        .iter()
        .map(|(name, limit)| (ObjectName::new("shop", name), *limit));
    let expected: BTreeSet<_> = expected.collect();
    assert_eq!(
        BTreeSet::from_iter(refused_policies(&[], policies, pods.iter())),
        expected
    );
    let node = node_with(policies, &pods[..1], &pods[1..]);
    assert_eq!(refused(&node), expected);
    node
}

fn on_ports(count: u16) -> impl Iterator<Item = PolicyRule> {
    (1..=count).map(|port| rule([], &port.to_string()))
}

fn serving(name: &str, number: u32, port_name: &str, port: u16) -> Pod {
    Pod {
        named_ports: [(named(port_name, Tcp), port)].into(),
        ..pod(name, number)
    }
}

#[test]
fn selectors_times_named_ports_cost_one_set_for_each_number_in_use() {
    let large = PolicyRule {
        named_ports: (0..2500).map(|n| named(&format!("port-{n}"), Tcp)).collect(),
        ..rule((0..2500).map(|n| app(&format!("app-{n}"))), "443")
    };
    let web = pod("web", 1);
    let mut node = TestNode::new(
        Index::default(),
        &[egress("large", [large])],
        std::slice::from_ref(&web),
    );
    assert_eq!(node.plan.peer_sets.len(), 2);
    assert!(node.plan.peer_sets.keys().all(|name| name.selector.len() < 100));

    let first = serving("app-0", 2, "port-2499", 8080);
    let last = serving("app-2499", 3, "port-0", 9090);
    let other_name = serving("app-7", 4, "admin", 8080);
    let other_app = serving("db", 5, "port-0", 8080);
    let remote = [&first, &last, &other_name, &other_app];
    node.step(Change::RemotePods(Delta::Replace(remote.map(Pod::clone).into())));
    let open_ports = |to| {
        Vec::from_iter(
            [443, 8080, 9090]
                .into_iter()
                .filter(|port| node.allows(&web, to, *port)),
        )
    };
    assert_eq!(
        remote.map(open_ports),
        [vec![443, 8080], vec![443, 9090], vec![443], vec![]]
    );
    assert_eq!(node.plan.peer_sets.len(), 3);
    assert_eq!(node.endpoint(&web).profile.egress.rules().count(), 3);
}

/// Each selector is different, and matches every pod.
fn every_pod(variant: usize) -> Peer {
    let absent = Requirement {
        key: format!("absent-{variant}"),
        operator: Operator::DoesNotExist,
    };
    Peer::Pods(PodQuery::in_namespace("shop", Selector::from_iter([absent])))
}

#[test]
fn a_pod_stays_in_a_merged_set_while_any_selector_matches_it() {
    let peers = (0..100).map(|n| app(&format!("app-{n}"))).chain([every_pod(0)]);
    let [web, peer] = [pod("web", 1), pod("app-3", 2)];
    let policies = [egress("p", [rule(peers, "80")])];
    let mut node = node_with(&policies, std::slice::from_ref(&web), std::slice::from_ref(&peer));
    assert_eq!(node.plan.peer_sets.len(), 1);
    node.step(Change::RemotePods(Delta::Put(Pod {
        labels: web.labels.clone(),
        ..peer.clone()
    })));
    assert!(node.allows(&web, &peer, 80));
    node.step(Change::RemotePods(Delta::Delete(peer.uid.clone())));
    assert!(!node.allows(&web, &peer, 80));
}

#[test]
fn pods_that_the_same_policies_select_share_one_profile() {
    let pods: Vec<_> = (0..250).map(|n| pod(&format!("app-{n}"), n)).collect();
    let node = node_with(&[egress("p", on_ports(5000))], &pods, &[]);
    let first = &node.endpoint(&pods[0]).profile;
    assert_eq!(first.egress.rules().count(), 5000);
    assert!(
        pods.iter()
            .all(|pod| Arc::ptr_eq(&node.endpoint(pod).profile, first))
    );
}

#[test]
fn the_largest_policy_is_refused_and_isolates_until_the_others_make_room() {
    let pods = [pod("web", 1), pod("db", 2)];
    let [web, db] = &pods;
    let small = egress("z-small", [rule([], "9000")]);
    assert_refused(&[egress("a-large", on_ports(4999)), small.clone()], &pods, &[]);
    let policies = [egress("a-large", on_ports(5000)), small];
    let mut node = assert_refused(&policies, &pods, &[("a-large", Limit::Rules)]);
    assert!(node.allows(web, db, 9000) && !node.allows(web, db, 80));
    assert_eq!(node.index.pods_with_refused_policy().count(), 1);

    node.step(Change::Policies(Delta::Delete(policies[1].name.clone())));
    assert!(node.allows(web, db, 80) && refused(&node).is_empty());
    assert_eq!(node.index.pods_with_refused_policy().count(), 0);

    node.step(Change::Policies(Delta::Put(egress("a-large", on_ports(5001)))));
    assert!(!node.allows(web, db, 80));
    assert_eq!(node.endpoint(web).profile.egress.rules().count(), 0);
    assert!(!node.endpoint(web).profile.ingress.can_deny());
    let unread = NetworkPolicy {
        is_oversized: true,
        ..egress("unread", [])
    };
    assert_refused(&[unread], &pods, &[("unread", Limit::Entries)]);
    node.step(Change::LocalPods(Delta::Replace(Vec::new())));
    assert_eq!(
        refused(&node).len(),
        1,
        "a node with none of its pods reports it too"
    );
}

#[test]
fn of_equal_policies_the_last_by_name_is_refused_and_other_namespaces_have_their_own_limits() {
    let elsewhere = NetworkPolicy {
        name: ObjectName::new("other", "a"),
        ..egress("", on_ports(3000))
    };
    let policies = [
        egress("b", on_ports(3000)),
        elsewhere,
        egress("a", on_ports(3000)),
    ];
    assert_refused(&policies, &[pod("web", 1)], &[("b", Limit::Rules)]);
}

fn with_excepts(count: u128) -> PolicyRule {
    let mut block = AddressSet::from_iter(parse_cidr("2001:db8::/32"));
    for n in 0..count {
        let except = Ipv6Addr::from_bits((0x2001_0db8 << 96) + (n << 80));
        block.remove(std::net::IpAddr::from(except).into());
    }
    rule([Peer::Block(block)], "443")
}

#[test]
fn excepts_count_by_the_cidrs_that_they_leave() {
    let pods = [pod("web", 1)];
    assert_refused(&[egress("p", [with_excepts(9_000)])], &pods, &[]);
    assert_refused(
        &[egress("p", [with_excepts(11_000)])],
        &pods,
        &[("p", Limit::Entries)],
    );
}

#[test]
fn rules_count_once_for_each_distinct_pod_wherever_it_runs() {
    let own = |n| NetworkPolicy {
        pod_selector: label("app", &format!("app-{n}")),
        ..egress(&format!("own-{n}"), [rule([], "9000")])
    };
    let pods: Vec<_> = (0..500).map(|n| pod(&format!("app-{}", n % 50), n)).collect();
    let with = |shared| Vec::from_iter((0..50).map(own).chain([egress("shared", shared)]));
    assert_refused(&with(Vec::from_iter(on_ports(999))), &pods, &[]);
    assert_refused(
        &with(vec![with_excepts(9_000)]),
        &pods,
        &[("shared", Limit::EntriesOfAllPods)],
    );
    let policies = with(on_ports(1000).collect());
    let mut node = assert_refused(&policies, &pods, &[("shared", Limit::RulesOfAllPods)]);
    assert!(node.allows(&pods[0], &pods[1], 9000) && !node.allows(&pods[0], &pods[1], 80));

    for replica in pods.iter().filter(|pod| &*pod.name.name == "app-7") {
        assert!(!node.allows(&pods[0], &pods[1], 80));
        node.step(Change::RemotePods(Delta::Delete(replica.uid.clone())));
    }
    assert!(node.allows(&pods[0], &pods[1], 80));
}

#[test]
fn selectors_that_each_match_many_pods_are_refused_before_their_sets_are_filled() {
    let wide = egress("wide", (0..1000).map(|n| rule([every_pod(n)], "80")));
    let by_cidr = egress(
        "larger",
        on_ports(3000).map(|rule| PolicyRule {
            ports: "9000".parse().unwrap(),
            ..rule
        }),
    );
    let policies = [wide, egress("narrow", [rule([app("db")], "5432")]), by_cidr];
    let pods: Vec<_> = (0..2100)
        .map(|n| pod(if n == 1 { "db" } else { "web" }, n))
        .collect();
    let mut node = assert_refused(&policies, &pods, &[("wide", Limit::Peers)]);
    assert_eq!(node.plan.peer_sets.len(), 1);
    assert_eq!(
        [80, 5432, 9000].map(|port| node.allows(&pods[0], &pods[1], port)),
        [false, true, true]
    );

    // Without the other pods, the node would admit the policy again.
    node.step(Change::Policies(Delta::Delete(policies[1].name.clone())));
    assert!(node.plan.peer_sets.is_empty() && node.index.wants_remote_pods());
    node.step(Change::RemotePods(Delta::Replace(pods[1..1001].into())));
    assert_eq!(refused(&node).len(), 1);
    node.step(Change::RemotePods(Delta::Replace(pods[1..10].into())));
    assert!(refused(&node).is_empty() && node.allows(&pods[0], &pods[1], 80));
}

#[test]
fn policies_that_share_a_selector_pay_for_it_once() {
    let policies = (0..1000).map(|n| egress(&format!("p{n}"), [rule([every_pod(0)], "80")]));
    let pods: Vec<_> = (0..1100).map(|n| pod("web", n)).collect();
    assert_refused(&Vec::from_iter(policies), &pods, &[]);
}

#[test]
fn a_named_port_with_very_many_numbers_is_refused() {
    let by_name = PolicyRule {
        named_ports: vec![named("http", Tcp)],
        ..rule([], "")
    };
    let policies = [egress("p", [by_name])];
    let pods = |numbers: u16| {
        Vec::from_iter((0..5000_u16).map(|n| serving("web", n.into(), "http", 1 + n % numbers)))
    };
    assert_refused(&policies, &pods(100), &[]);
    assert_refused(&policies, &pods(5000), &[("p", Limit::Peers)]);
}
