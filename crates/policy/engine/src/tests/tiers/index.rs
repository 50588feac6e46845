//! What the index tells its controller, and what cluster policies cost it.

use fairlead_model::plan::Action::{Accept, Deny, Pass};

use super::*;
use crate::tests::objects;
use crate::{Index, Pending, preview};

#[test]
fn a_namespace_is_guarded_while_a_rule_that_can_deny_may_select_it() {
    for (action, expected) in [(Accept, [false; 2]), (Deny, [true; 2]), (Pass, [true; 2])] {
        let policy = ClusterNetworkPolicy {
            subject: of_team("red"),
            ..admin("a", 0, [rule(action, all_pods(), "all")])
        };
        let mut node = Fixture::new([policy]).node(|_| true);
        assert_eq!(
            ["shop", "unseen"].map(|name| node.index.is_guarded(name)),
            expected
        );
        node.step(Change::Namespaces(Delta::Put(shop("blue"))));
        assert!(!node.index.is_guarded("shop") && !node.endpoint(&client()).profile.is_isolated());
    }
}

#[test]
fn a_namespace_past_its_limits_keeps_its_guardrails() {
    let mut oversized = objects::egress("large", []);
    oversized.is_oversized = true;
    let node = Fixture::new([admin("a", 0, [rule(Accept, all_pods(), "1")])])
        .with(Change::Policies(Delta::Put(oversized)))
        .node(|_| true);
    assert_eq!(node.index.refusals().count(), 1);
    assert_eq!(
        [1, 2].map(|port| node.allows(&client(), &server(), port)),
        [true, false]
    );
}

#[test]
fn saved_resolvers_stand_in_until_the_dns_service_is_known() {
    let addresses = |texts: &[&str]| BTreeSet::from_iter(texts.iter().map(|text| address(text)));
    let saved = NodePlan {
        resolvers: addresses(&["192.0.2.10"]),
        ..NodePlan::default()
    };
    let index = Index::default().with_resolvers(addresses(&["192.0.2.53"]));
    let mut node = TestNode::new(index.with_saved_plan(Some(&saved)), &[], &[client()]);
    assert!(!node.index.wants_dns_service());
    let names = ClusterPeer::Domains(vec!["a.test".parse().unwrap()]);
    node.step(Change::ClusterPolicies(Delta::Put(admin(
        "a",
        0,
        [rule(Accept, names, "all")],
    ))));
    assert!(node.index.wants_dns_service() && node.index.pending().contains(&Pending::DnsService));
    assert_eq!(node.plan.resolvers, addresses(&["192.0.2.10", "192.0.2.53"]));
    node.step(Change::DnsService(addresses(&["192.0.2.11"])));
    assert_eq!(node.plan.resolvers, addresses(&["192.0.2.11", "192.0.2.53"]));
}

#[test]
fn a_hundred_policies_of_25_rules_cost_one_rule_and_one_set_each_whatever_their_peers_and_pods() {
    let policies = (0..100).map(|number| {
        let rules = (0..25).map(|position| {
            let app =
                |peer| PodQuery::in_namespace("shop", label("app", &format!("{number}-{position}-{peer}")));
            ClusterRule {
                peers: Some((0..3).map(app).map(ClusterPeer::Pods).collect()),
                ..rule([Accept, Deny, Pass][position % 3], all_pods(), "80")
            }
        });
        admin(&format!("p{number}"), number, rules)
    });
    let local = (0..50).map(|number| pod(&format!("local-{number}"), 100 + number));
    let mut node = Fixture::new(policies)
        .with(Change::LocalPods(Delta::Replace(local.collect())))
        .node(|_| true);
    let profiles = Vec::from_iter(node.plan.endpoints.values().map(|pod| &pod.profile));
    assert!(
        profiles
            .iter()
            .all(|profile| std::sync::Arc::ptr_eq(profile, profiles[0]))
    );
    assert_eq!(
        (profiles[0].egress.rules().count(), node.plan.peer_sets.len()),
        (2500, 2500)
    );

    node.index.apply(Change::RemotePods(Delta::Put(pod("7-1-2", 9))));
    let update = node.index.flush().unwrap();
    assert!(update.is_only_of_peers() && update.peer_sets.len() == 1);
}

#[test]
fn a_preview_keeps_policies_of_one_name_apart() {
    let guardrail = ClusterNetworkPolicy {
        subject: of_team("red"),
        ..admin("same", 0, [rule(Deny, network("192.0.2.0/24"), "all")])
    };
    let plan = preview(
        &[objects::egress("same", [])],
        &[guardrail],
        None,
        &[],
        &BTreeSet::new(),
    )
    .unwrap();
    assert_eq!(plan.endpoints.len(), 2);
    for endpoint in plan.endpoints.values() {
        let policies = endpoint
            .profile
            .egress
            .tiers
            .iter()
            .flat_map(|tier| &tier.policies);
        assert!(policies.map(|name| &**name).eq([&endpoint.pod]));
    }
}
