//! Whose rules an endpoint gets.

use super::node::*;

#[test]
fn a_saved_plan_waits_briefly_for_the_live_one() {
    let saved = Node::with_web(&[]).0.reconciler.plan().clone();
    for source_answers in [true, false] {
        let mut node = Node::restarted(Some(saved.clone()));
        let id = node.attach(WEB, 0);
        node.run(1.5);
        if source_answers {
            node.pod("successor", WEB, None);
        }
        node.run(1.0);
        assert_eq!(
            (node.is_isolated(id), node.writes.is_empty()),
            (!source_answers, source_answers)
        );
    }
}

#[test]
fn an_endpoint_that_has_gone_is_forgotten_with_the_next_listing() {
    let (mut node, web) = Node::with_web(&[]);
    node.run(0.005);
    node.endpoints.remove(&web);
    node.run(1.0);
    assert!(
        node.fault("web")
            .unwrap()
            .1
            .contains("lists no attached endpoint")
    );
    assert!(node.reconciler.states.is_empty());
}

#[test]
fn a_secondary_nic_with_another_pods_address_keeps_to_its_own_sandbox() {
    let mut node = Node::new();
    node.pod("web", WEB, Some(&[from_cidr("192.0.2.0/24", "80")]));
    node.pod("db", DB, None);
    let nics = [
        node.attach(WEB, 1),
        node.attach(DB, 1),
        node.attach("198.18.9.6", 1),
    ];

    // Until `db` has an endpoint of its own, the sandbox could be either pod's.
    node.run(2.0);
    for nic in nics {
        assert!(node.is_isolated(nic) && node.admits(nic, NODE, 1) && !node.admits(nic, "192.0.2.1", 80));
    }
    assert!(node.fault("web").unwrap().1.contains("sandbox"));

    let db = node.attach(DB, 2);
    node.run(6.0);
    assert!(
        nics.iter()
            .all(|nic| node.is_isolated(*nic) && node.admits(*nic, "192.0.2.1", 80))
    );
    assert!(!node.is_isolated(db));
    assert_eq!((node.fault("web"), node.fault("db")), (None, None));
}
