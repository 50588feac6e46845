//! Audit and off, and the way back to enforcing.

use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::PlanUpdate;
use fairlead_model::report::PodFault;
use serde_json::{Value, json};

use super::node::*;
use crate::acl::Purpose;

const NOT_ENFORCING: [Mode; 2] = [Mode::Audit, Mode::Off];

fn label(node: &mut Node, mode: Mode) {
    switch(
        node,
        Modes {
            label: Some(mode),
            ..Modes::default()
        },
    );
}

fn audit_only(node: &mut Node, namespace: &str) {
    switch(
        node,
        Modes {
            flag: Mode::Audit,
            audit_namespaces: [namespace.into()].into(),
            ..Modes::default()
        },
    );
}

fn switch(node: &mut Node, modes: Modes) {
    node.apply(&PlanUpdate {
        modes: Some(modes),
        ..PlanUpdate::default()
    });
}

fn npm_acls() -> [Value; 2] {
    let named = |id: &str, mut acl: Value| {
        acl["Settings"]["Id"] = json!(id);
        acl
    };
    [
        named("azure-acl-default-old", acl("Block", "In", 3000)),
        named("azure-acl-baseallowinswitch", acl("Allow", "In", 65499)),
    ]
}

#[test]
fn a_change_of_mode_is_one_write_at_once_even_right_after_another() {
    for mode in NOT_ENFORCING {
        let (mut node, web) = Node::with_web(&[from_cidr("192.0.2.0/24", "80")]);
        let before = node.policies(web).clone();
        node.run(0.05);
        assert!(node.is_isolated(web));

        label(&mut node, mode);
        node.run(0.02);
        assert_eq!(*node.policies(web), before);
        node.pod("web", WEB, Some(&[]));
        node.pod("db", DB, Some(&[]));
        node.run(30.0);
        assert_eq!(
            (node.writes.len(), node.fault("web"), node.fault("db")),
            (2, None, None)
        );
        assert_eq!(node.audited.is_empty(), mode == Mode::Off);

        label(&mut node, Mode::Enforce);
        node.run(0.02);
        assert!(node.is_isolated(web) && !node.admits(web, "192.0.2.1", 80));
        assert_eq!(node.fault("db").unwrap().0, PodFault::Unenforced);
    }
}

#[test]
fn an_endpoint_with_no_other_acl_keeps_the_fallback_and_a_new_one_gets_none() {
    let (mut node, web) = Node::with_web(&[]);
    node.policies(web).clear();
    node.run(1.0);
    label(&mut node, Mode::Off);
    node.pod("db", DB, Some(&[]));
    let db = node.attach(DB, 0);
    node.policies(db).clear();
    node.run(30.0);
    let purposes: Vec<_> = node.held(web).ours.into_iter().map(|acl| acl.purpose).collect();
    assert_eq!(
        purposes,
        [
            Purpose::Fallback,
            Purpose::HostFallback,
            Purpose::Fallback,
            Purpose::HostFallback
        ]
    );
    assert_eq!((node.writes.len(), node.fault("web")), (2, None));
}

#[test]
fn npms_acls_and_sets_stay_until_the_node_enforces() {
    for mode in NOT_ENFORCING {
        let (mut node, web) = Node::with_web(&[]);
        label(&mut node, mode);
        node.run(6.0);
        node.policies(web).extend(npm_acls());
        let before = node.policies(web).clone();
        node.run(30.0);
        assert_eq!((node.writes.len(), node.npm_set_removals), (0, 0));

        node.policies(web).push(acl("Block", "In", 2999));
        node.run(30.0);
        assert_eq!(*node.policies(web), before);
        assert_eq!((node.writes.len(), node.npm_set_removals), (1, 0));

        label(&mut node, Mode::Enforce);
        node.run(1.0);
        assert!(node.is_isolated(web) && node.held(web).npm.is_empty());
        assert_eq!((node.writes.len(), node.npm_set_removals), (2, 1));
    }
}

#[test]
fn npms_acls_that_a_failed_removal_took_away_are_put_back_unless_the_node_enforces_by_then() {
    for mode in [Mode::Off, Mode::Enforce] {
        let (mut node, web) = Node::with_web(&[]);
        label(&mut node, Mode::Off);
        node.policies(web).extend(npm_acls());
        let before = node.policies(web).clone();
        node.policies(web).push(acl("Block", "In", 2999));
        let mut codes = [UNSPECIFIED].into_iter();
        node.rejection = Box::new(move |_| codes.next());
        node.after_failure = Box::new(Vec::clear);
        node.run(0.02);
        assert!(node.policies(web).is_empty());

        label(&mut node, mode);
        node.run(30.0);
        assert_eq!(*node.policies(web) == before, mode == Mode::Off);
        assert_eq!(
            (node.held(web).npm.is_empty(), node.writes.len()),
            (mode == Mode::Enforce, 2)
        );
    }
}

#[test]
fn an_audit_of_one_namespace_leaves_other_pods_and_unclaimed_endpoints_enforced() {
    let (mut node, web) = Node::with_web(&[]);
    node.pod("trial/db", DB, Some(&[]));
    let [db, unclaimed] = [DB, "198.18.1.8"].map(|address| node.attach(address, 0));
    for id in [db, unclaimed] {
        node.policies(id).push(acl("Block", "In", 2999));
    }
    audit_only(&mut node, "trial");
    node.run(30.0);
    assert_eq!(
        [web, db, unclaimed].map(|id| node.is_isolated(id)),
        [true, false, true]
    );
    assert_eq!(
        node.audited
            .iter()
            .map(|line| line.pod.to_string())
            .collect::<Vec<_>>(),
        ["trial/db"]
    );
    assert_eq!(node.npm_set_removals, 0);

    label(&mut node, Mode::Off);
    node.run(0.02);
    assert_eq!([web, db, unclaimed].map(|id| node.is_isolated(id)), [false; 3]);
}

#[test]
fn a_sandbox_that_may_be_an_enforced_pods_stays_closed() {
    let mut node = Node::new();
    audit_only(&mut node, "trial");
    node.pod("web", WEB, Some(&[]));
    node.pod("trial/db", DB, Some(&[]));
    let nics = [node.attach(WEB, 1), node.attach(DB, 1)];
    node.run(2.0);
    assert_eq!(nics.map(|nic| node.is_isolated(nic)), [true; 2]);
    assert_eq!(node.fault("db").unwrap().0, PodFault::Stale);
}

#[test]
fn a_saved_plan_that_is_not_enforced_removes_our_acls_at_once_and_restores_none() {
    for mode in NOT_ENFORCING {
        let (mut first, web) = Node::with_web(&[]);
        first.pod("db", DB, Some(&[]));
        first.run(1.0);
        assert!(first.is_isolated(web));
        let mut saved = first.reconciler.plan().clone();
        saved.modes.flag = mode;

        let mut node = Node::restarted(Some(saved));
        node.endpoints = first.endpoints;
        let db = node.attach(DB, 0);
        node.run(0.02);
        assert!(!node.held(web).has_ours());
        node.run(30.0);
        assert_eq!((node.is_isolated(db), node.writes.len()), (false, 1));
    }
}

#[test]
fn a_pod_whose_acls_cannot_be_removed_is_stale() {
    for code in [INVALID_POLICY, UNSPECIFIED] {
        let (mut node, web) = Node::with_web(&[from_cidr("192.0.2.0/24", "80")]);
        node.run(1.0);
        node.rejection = Box::new(move |_| Some(code));
        label(&mut node, Mode::Off);
        node.run(60.0);
        let (fault, message) = node.fault("web").unwrap();
        assert!(
            fault == PodFault::Stale && message.contains("cannot be removed"),
            "{message}"
        );
        assert!(node.failed_writes() < 30, "{}", node.failed_writes());

        node.rejection = Box::new(|_| None);
        node.run(9.0);
        assert_eq!((node.held(web).has_ours(), node.fault("web")), (false, None));
    }
}

#[test]
fn an_audit_logs_each_change_once_at_the_pace_of_writes() {
    let (mut node, _) = Node::with_web(&[from_pods("clients", "80")]);
    node.members("clients", &[]);
    node.pod("db", DB, None);
    node.attach(DB, 0);
    label(&mut node, Mode::Audit);
    node.run(30.0);
    assert_eq!(node.audited.len(), 1);
    assert!(node.audited[0].acls.ends_with("; Block In"), "{:?}", node.audited);

    for members in [&["198.18.2.2"][..], &["198.18.2.2", "198.18.2.4"]] {
        node.members("clients", members);
        node.run(0.4);
        assert_eq!(node.audited.len(), 1);
    }
    node.run(0.3);
    assert_eq!(node.audited.len(), 2);
    assert!(
        node.audited[1]
            .acls
            .contains("ports 80 peers 198.18.2.2/32,198.18.2.4/32"),
        "{:?}",
        node.audited
    );

    for port in 1..=5 {
        node.pod("web", WEB, Some(&[from_cidr("192.0.2.0/24", &port.to_string())]));
        node.run(0.15);
    }
    node.run(30.0);
    assert_eq!(node.audited.len(), 3);

    node.pod("web", WEB, None);
    node.run(30.0);
    assert_eq!(
        (node.audited.len(), node.audited[3].count, node.writes.len()),
        (4, 0, 0)
    );
}

#[test]
fn an_audit_of_a_large_policy_is_truncated() {
    let peer = |n: usize| format!("198.19.{}.{}", n / 128, n % 128 * 2);
    let own_acl = |n: usize| from_cidr(&format!("{}/32", peer(n)), &(2000 + n).to_string());
    let members: Vec<_> = (0..3000).map(peer).collect();
    for (rules, mark) in [
        ((0..500).map(own_acl).collect(), "and 483 more"),
        (vec![from_pods("all", "80")], "...;"),
    ] {
        let (mut node, _) = Node::with_web(&rules);
        node.members("all", &members.iter().map(String::as_str).collect::<Vec<_>>());
        label(&mut node, Mode::Audit);
        node.run(1.0);
        let acls = &node.audited[0].acls;
        assert!(acls.len() < 2000 && acls.contains(mark), "{acls}");
    }
}
