//! An edit is written only if it changes a verdict.

use fairlead_model::plan::Rule;

use super::node::*;

const A: &str = "198.18.2.7";
const B: &str = "198.18.2.9";

fn node_with(rules: &[Rule]) -> (Node, uuid::Uuid) {
    let (mut node, web) = Node::with_web(rules);
    for (selector, members) in [("a", &[A][..]), ("b", &[B]), ("both", &[A, B]), ("nobody", &[])] {
        node.members(selector, members);
    }
    node.run(2.0);
    assert_eq!(node.writes.len(), 1);
    (node, web)
}

#[test]
fn policies_that_say_the_same_in_other_words_cause_no_write() {
    let block = |ports| from_cidr("192.0.2.0/24", ports);
    let (mut node, _) = node_with(&[from_pods("both", "80-90"), block("443,8443")]);
    for rules in [
        vec![
            from_pods("a", "80-90"),
            from_pods("b", "80-90"),
            block("443"),
            block("8443"),
        ],
        vec![
            from_pods("both", "80-85"),
            from_pods("a", "84-90"),
            from_pods("b", "86-90"),
            block("443,8443"),
        ],
        vec![
            from_pods("both", "80-90"),
            from_pods("a", "81"),
            from_pods("nobody", "all"),
            block("443,8443"),
        ],
        vec![
            from_pods("both", "80-90"),
            block("443,8443"),
            from_cidr("192.0.2.128/25", "443"),
        ],
        vec![
            from_pods("a", "80-90"),
            from_cidr("198.18.2.9/32", "80-90"),
            block("443,8443"),
        ],
    ] {
        node.pod("web", WEB, Some(&rules));
        node.run(10.0);
        assert_eq!(node.writes.len(), 1, "{rules:?}");
        assert_eq!(node.fault("web"), None);
    }
}

#[test]
fn one_port_of_one_peer_is_enough_for_a_write() {
    let whole = [from_pods("both", "80-90")];
    let (mut node, web) = node_with(&whole);
    node.pod(
        "web",
        WEB,
        Some(&[from_pods("a", "80-90"), from_pods("b", "80-84,86-90")]),
    );
    node.run(2.0);
    assert!(node.admits(web, A, 85) && node.admits(web, B, 86) && !node.admits(web, B, 85));
    node.pod("web", WEB, Some(&whole));
    node.run(2.0);
    assert!(node.admits(web, B, 85));
    assert_eq!(node.writes.len(), 3);
}

#[test]
fn a_peer_that_another_rule_admits_comes_and_goes_with_no_write() {
    let rules = [
        from_pods("both", "80,443"),
        from_pods("a", "80"),
        from_cidr("198.18.3.0/24", "1-1000"),
    ];
    let (mut node, web) = node_with(&rules);
    node.members("a", &[B, "198.18.3.5"]);
    node.run(10.0);
    assert_eq!(node.writes.len(), 1);
    node.members("a", &["198.18.4.5"]);
    node.run(10.0);
    assert!(node.admits(web, "198.18.4.5", 80) && !node.admits(web, "198.18.4.5", 443));
}

/// Version 0.1.0 wrote an ACL for each selector, with a digest of the selector in its `Id`.
#[test]
fn the_acls_of_the_released_version_stay() {
    let (mut node, web) = node_with(&[from_pods("a", "80"), from_pods("both", "80")]);
    let policies = node.policies(web);
    let index = policies
        .iter()
        .position(|acl| acl["Settings"]["Priority"] == 2920)
        .unwrap();
    let mut of_a = policies[index].clone();
    policies[index]["Settings"]["Id"] = "azure-acl.fairlead-in-pods.0a1b2c3d4e5f60718293-1".into();
    of_a["Settings"]["Id"] = "azure-acl.fairlead-in-pods.93827160f5e4d3c2b1a0-1".into();
    of_a["Settings"]["RemoteAddresses"] = format!("{A}/32").into();
    policies.push(of_a);

    let mut upgraded = Node::restarted(Some(node.reconciler.plan().clone()));
    upgraded.apply(&node.reconciler.plan().as_update());
    upgraded.endpoints = node.endpoints;
    upgraded.run(10.0);
    assert_eq!((upgraded.writes.len(), upgraded.fault("web")), (0, None));
}
