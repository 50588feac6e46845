//! Telling a change that needs a write from one that does not.

use serde_json::{Value, json};

use super::node::*;

fn npm_allow() -> Value {
    let mut allow = acl("Allow", "In", 222);
    allow["Settings"]["Id"] = "azure-acl-default-old".into();
    allow
}

fn drop_priority(policies: &mut Vec<Value>, priority: u16) {
    policies.retain(|policy| policy["Settings"]["Priority"] != priority);
}

/// Rewrites the Allows in a form that we cannot parse.
fn reformat(policies: &mut [Value]) {
    let allows = policies
        .iter_mut()
        .filter(|policy| policy["Settings"]["Priority"] == 2910);
    for allow in allows {
        allow["Settings"]["RemoteAddresses"] = json!("192.0.2.0/255.255.255.0");
    }
}

#[test]
fn what_a_conflicting_agent_did_is_repaired_once_it_has_stopped() {
    let conflicts: [fn(&mut Vec<Value>); 2] =
        [|held| held.push(npm_allow()), |held| drop_priority(held, 2910)];
    for conflict in conflicts {
        let (mut node, web) = Node::with_web(&[from_cidr("192.0.2.0/24", "80")]);
        for _ in 0..600 {
            node.run(1.0);
            conflict(node.policies(web));
        }
        assert!(
            node.writes.len() < 25,
            "{} writes are no backing off",
            node.writes.len()
        );
        node.run(66.0);
        assert!(node.held(web).npm.is_empty() && node.admits(web, "192.0.2.1", 80));
        assert_eq!(node.fault("web"), None);
    }
}

#[test]
fn npms_allow_is_never_taken_for_a_reformatting_even_on_a_read_back() {
    let (mut node, web) = Node::with_web(&[]);
    node.after_success = Box::new(|held| held.push(npm_allow()));
    node.run(120.0);
    node.after_success = Box::new(|_| ());
    node.run(66.0);
    assert!(node.held(web).npm.is_empty());
}

#[test]
fn a_block_that_a_conflicting_agent_keeps_removing_is_back_at_every_check() {
    let (mut node, web) = Node::with_web(&[]);
    for round in 0..30 {
        node.run(5.03);
        assert!(node.is_isolated(web), "in round {round}");
        drop_priority(node.policies(web), 2999);
    }
}

#[test]
fn a_reformatted_payload_is_capped_for_good_but_drift_from_it_is_repaired() {
    let (mut node, web) = Node::with_web(&[from_cidr("192.0.2.0/24", "80")]);
    node.after_success = Box::new(|held| reformat(held));
    node.run(3600.0);
    assert_eq!(
        (
            node.writes.len(),
            node.reconciler.report(node.now).capped_endpoints
        ),
        (3, 1)
    );

    drop_priority(node.policies(web), 2900);
    node.run(3600.0);
    assert!(node.admits(web, NODE, 1));
    assert_eq!(node.writes.len(), 4);
}

#[test]
fn peers_that_a_cidr_already_admits_cost_no_write() {
    let rules = [
        from_cidr("198.19.0.0/16", "1-1000"),
        from_pods("all", "80"),
        from_pods("all", "53/udp"),
    ];
    let (mut node, web) = Node::with_web(&rules[..2]);
    for n in 0..5 {
        node.members("all", &["198.18.2.7", &format!("198.19.0.{n}")]);
        node.run(2.0);
    }
    assert!(node.admits(web, "198.18.2.7", 80) && node.admits(web, "198.19.0.4", 80));
    assert_eq!(node.writes.len(), 1);

    // The CIDR says nothing of UDP.
    node.pod("web", WEB, Some(&rules));
    node.run(2.0);
    assert!(node.held(web).ours.iter().any(|acl| {
        acl.to_string()
            .contains("17 ports 53 peers 198.18.2.7/32,198.19.0.4")
    }));
}
