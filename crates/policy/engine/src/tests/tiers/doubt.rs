//! What is not known never counts as empty for a Deny or a Pass.

use fairlead_model::plan::Action::{Accept, Deny, Pass};

use super::*;
use crate::{Pending, Unenforceable, fail_closed};

fn unreadable(pod: Pod) -> Pod {
    Pod {
        is_unreadable: true,
        labels: Labels::default(),
        ..pod
    }
}

/// Returns whether an Accept before a Deny, a Deny, and a Pass each let the connection through.
fn by_action(allows: impl Fn(Action) -> bool) -> [bool; 3] {
    [Accept, Deny, Pass].map(allows)
}

fn with_rule(subject: PodQuery, rule: ClusterRule) -> Fixture {
    let rest = super::rule(Deny, network("0.0.0.0/0"), "all");
    let rest = (rule.action == Accept).then(|| admin("rest", 1, [rest]));
    let policy = ClusterNetworkPolicy {
        subject,
        ..admin("a", 0, [rule])
    };
    Fixture::new(rest.into_iter().chain([policy]))
}

#[test]
fn a_pod_that_might_match_is_denied_by_a_deny_or_pass_and_not_accepted() {
    let unseen = Change::Namespaces(Delta::Delete("shop".into()));
    let as_peer = |action| {
        with_rule(
            PodQuery::default(),
            rule(action, ClusterPeer::Pods(of_team("red")), "all"),
        )
    };
    let as_subject = |action| with_rule(of_team("red"), rule(action, all_pods(), "all"));
    let cases: [(&dyn Fn(Action) -> Fixture, _); 2] = [
        (&as_peer, Change::RemotePods(Delta::Put(unreadable(server())))),
        (&as_subject, Change::LocalPods(Delta::Put(unreadable(client())))),
    ];
    for (fixture, unreadable) in cases {
        let after =
            |change: &Change| by_action(|action| fixture(action).with(change.clone()).reaches_server(80));
        assert_eq!(
            after(&Change::Namespaces(Delta::Put(shop("red")))),
            [true, false, true]
        );
        assert_eq!(
            after(&Change::Namespaces(Delta::Put(shop("blue")))),
            [false, true, true]
        );
        assert_eq!(after(&unseen), [false; 3]);
        assert_eq!(after(&unreadable), [false; 3]);
    }
}

#[test]
fn an_unreadable_pod_may_have_a_named_port_at_any_number() {
    let fixture = |action| with_rule(PodQuery::default(), rule(action, all_pods(), "web"));
    assert_eq!(
        by_action(|action| fixture(action).reaches_server(80)),
        [false, true, true]
    );
    let change = Change::RemotePods(Delta::Put(unreadable(server())));
    assert_eq!(
        by_action(|action| fixture(action).with(change.clone()).reaches_server(80)),
        [false; 3]
    );
}

#[test]
fn an_unreadable_node_is_denied_by_a_deny_or_pass_and_not_accepted() {
    let fixture = |action| {
        with_rule(
            PodQuery::default(),
            rule(action, ClusterPeer::Nodes(label("a", "b")), "all"),
        )
    };
    assert_eq!(
        by_action(|action| fixture(action).reaches(NODE_ADDRESS)),
        [false, true, true]
    );
    let change = Change::Nodes(Delta::Put(PeerNode {
        is_unreadable: true,
        ..worker()
    }));
    assert_eq!(
        by_action(|action| fixture(action).with(change.clone()).reaches(NODE_ADDRESS)),
        [false; 3]
    );
}

#[test]
fn nodes_are_wanted_only_for_a_local_pod_and_are_not_empty_until_listed() {
    let to_nodes = rule(Deny, ClusterPeer::Nodes(Selector::default()), "80");
    let mut node = with_rule(of_team("red"), to_nodes).node(|change| !matches!(change, Change::Nodes(_)));
    assert!(node.index.wants_nodes() && !node.index.wants_remote_pods());
    assert_eq!(node.index.pending(), [Pending::Nodes]);
    let is_denied = |node: &TestNode, to: &str| {
        let plan = &node.plan;
        let installed = fail_closed(&node.endpoint(&client()).profile.egress, |rule| {
            let is_unsynced = rule.peers.sets().any(|name| !plan.peer_sets[name].synced);
            is_unsynced.then_some(Unenforceable::MissingPeers)
        });
        plan.evaluate(&installed, address(to), Some((Protocol::Tcp, 80)))
            .is_denied()
    };
    assert!(is_denied(&node, NODE_ADDRESS));
    node.step(Change::Nodes(Delta::Replace(vec![worker()])));
    assert!(is_denied(&node, NODE_ADDRESS) && !is_denied(&node, "203.0.113.9"));
    node.step(Change::NodesUnwatched);
    assert!(is_denied(&node, NODE_ADDRESS));
    node.step(Change::Namespaces(Delta::Put(shop("blue"))));
    assert!(!node.index.wants_nodes() && !is_denied(&node, NODE_ADDRESS));
}

#[test]
fn the_first_plan_waits_for_namespaces_only_if_a_cluster_policy_reads_their_labels() {
    let without_namespaces = |change: &Change| !matches!(change, Change::Namespaces(_));
    let by_name = PodQuery::in_namespace("shop", Selector::default());
    let node = with_rule(by_name, rule(Deny, all_pods(), "1")).node(without_namespaces);
    assert!(!node.allows(&client(), &server(), 1));

    let mut node = with_rule(of_team("blue"), rule(Deny, all_pods(), "1")).node(without_namespaces);
    assert_eq!(
        (node.plan.revision, node.index.pending()),
        (0, vec![Pending::NamespaceLabels])
    );
    node.step(Change::Namespaces(Delta::Replace(vec![shop("red")])));
    assert!(node.allows(&client(), &server(), 1));
}
