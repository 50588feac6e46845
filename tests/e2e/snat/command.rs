//! `fairlead snat`: its output, exit codes and errors.

use std::fs;

use fairlead_testkit::iptables::{NODE_IP, snat_rules};
use fairlead_testkit::{Netns, Wine, require};
use serde_json::{Value, json};

use super::fixture::{
    CHAIN, JUMP, Node, Outcome, chain_of, container, container_in, network_config, seed, wanted,
};

fn write_documents(node: &Node, objects: &[Value]) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    fs::write(node.manifest(), list.to_string()).unwrap();
}

#[test]
fn plan_shows_what_apply_then_commits() {
    let node = require!(Node::new("nft"));
    seed(&node.other, &[JUMP]);
    let lines = [chain_of(CHAIN, &wanted()), vec![format!("-A POSTROUTING {JUMP}")]].concat();
    let expected = json!({
        "backend": "nft", "reason": "it holds the chain KUBE-IPTABLES-HINT", "changed": true, "shadows": [],
        "transactions": [
            {"backend": "nft", "lines": lines},
            {"backend": "legacy", "lines": [format!("-D POSTROUTING {JUMP}")]},
        ],
    });
    assert_eq!(node.snat("plan -o json").expect(1).json(), expected);
    let text = node.snat("plan").expect(1).stdout;
    assert!(lines.iter().all(|line| text.contains(line)), "{text}");
    assert_eq!(node.writes(), [""; 0]);

    assert_eq!(node.snat("apply -o json").expect(0).json(), expected);
    assert_eq!(node.snat("plan -o json").expect(0).json()["changed"], false);
}

#[test]
fn remove_cleans_both_back_ends_and_leaves_swift() {
    let node = require!(Node::new("nft"));
    for iptables in [&node.active, &node.other] {
        seed(iptables, &[JUMP, "-j SWIFT", JUMP, "-j MASQUERADE"]);
    }
    let remove = || {
        Outcome::of(&mut node.snat_without_file("remove -o json"))
            .expect(0)
            .json()
    };
    assert_eq!(remove()["changed"], true);
    for iptables in [&node.active, &node.other] {
        assert_eq!(iptables.rules("POSTROUTING"), ["-j SWIFT", "-j MASQUERADE"]);
        assert_eq!(iptables.rules("SWIFT").len(), 3);
        assert!(!iptables.has_chain(CHAIN));
    }
    assert_eq!(remove()["changed"], false);
}

#[test]
fn remove_reports_a_chain_that_is_still_in_use_and_carries_on() {
    let node = require!(Node::new("nft"));
    seed(&node.active, &[JUMP]);
    seed(&node.other, &[JUMP]);
    node.active.nat(&format!("-A SWIFT {JUMP}"));
    node.snat("remove").expect_error(&["iptables-nft-restore"]);
    assert_eq!(
        (
            node.active.rules("POSTROUTING").len(),
            node.active.rules(CHAIN).len()
        ),
        (1, 3)
    );
    assert!(!node.other.has_chain(CHAIN));
}

#[test]
fn a_bad_address_is_named_and_changes_nothing() {
    let node = require!(Node::new("nft"));
    node.apply();
    for (field, value, cause) in [
        ("nodeIP", "", "is not an IP address"),
        ("nodeIP", "198.51.100.4 -j ACCEPT", "is not an IP address"),
        ("nodeIP", "2001:db8::4", "is IPv6"),
        ("subnetAddressSpace", "198.19.0.0/40", "prefix length"),
    ] {
        let mut bad = container_in("198.19.0.0/24", "198.19.0.7");
        bad[field] = value.into();
        node.describe(&[container(), bad]);
        let field = format!("status.networkContainers[1].{field}");
        node.snat("apply")
            .expect_error(&["nnc.json", "kube-system/n1", &field, cause]);
    }
    assert_eq!(node.writes().len(), 1);
}

#[test]
fn input_that_does_not_describe_the_node_changes_nothing() {
    let node = require!(Node::new("nft"));
    let changed = |pointer: &str, key: &str, value: Value| {
        let mut config = network_config(&[container()]);
        config.pointer_mut(pointer).unwrap()[key] = value;
        config
    };
    let this_node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1", "uid": "new"}});
    let foreign = changed(
        "/metadata",
        "ownerReferences",
        json!([{"uid": "old", "controller": true}]),
    );
    let deleting = changed("/metadata", "deletionTimestamp", "2026-01-01T00:00:00Z".into());
    for (objects, message) in [
        (vec![this_node.clone()], "no NodeNetworkConfig"),
        (vec![changed("", "status", Value::Null)], "not filled in yet"),
        (vec![deleting], "being deleted"),
        (vec![this_node, foreign], "its owner has UID old"),
    ] {
        write_documents(&node, &objects);
        node.snat("apply").expect_error(&[message]);
    }
    assert_eq!(node.calls(), [""; 0]);
}

#[test]
fn node_chooses_among_several_configs() {
    let node = require!(Node::new("nft"));
    let mut second = network_config(&[container_in("198.19.0.0/24", "198.19.0.7")]);
    second["metadata"]["name"] = "n2".into();
    write_documents(&node, &[network_config(&[container()]), second]);
    node.snat("apply").expect_error(&["--node", "n1", "n2"]);
    node.snat("apply --node n3").expect_error(&["n3"]);
    node.snat("apply --node n2").expect(0);
    assert_eq!(node.active.rules(CHAIN), snat_rules("198.19.0.0/24", NODE_IP));
}

#[test]
fn on_windows_the_command_and_the_role_say_that_they_need_linux() {
    let wine = require!(Wine::new(&require!(Netns::new("windows"))));
    Outcome::of(wine.fairlead().args(["snat", "remove"])).expect_error(&["only Linux has"]);
    Outcome::of(wine.fairlead().args(["agent", "--node", "n1", "--roles", "snat"]))
        .expect_error(&["runs only on Linux"]);
}

#[test]
fn uninstall_removes_the_chain_only_where_the_agent_kept_it() {
    let node = require!(Node::new("nft"));
    let uninstall = |flags: &[&str]| {
        let mut command = node.netns.command(env!("CARGO_BIN_EXE_fairlead"));
        Outcome::of(command.args(node.agent().uninstall_arguments()).args(flags)).expect(0);
    };
    // As Azure CNS would leave it.
    node.apply();
    uninstall(&[]);
    assert!(node.is_programmed());
    for (flags, stays) in [(&["--keep-snat"][..], true), (&[], false)] {
        assert!(node.ready_agent().terminate().success());
        uninstall(flags);
        assert_eq!(
            (node.is_programmed(), node.active.has_chain("SWIFT-POSTROUTING")),
            (stays, stays)
        );
        assert!(!node.agent().state_dir().exists());
    }
    // The role was dropped, and CNS may have taken the chain over.
    assert!(node.ready_agent().terminate().success());
    let without_snat = node.agent().roles("policy").start();
    let status = node.agent().state_dir().join("agent.status");
    fairlead_testkit::wait_until("its status to be written", fairlead_testkit::TIMEOUT, || {
        std::fs::read_to_string(&status).is_ok_and(|status| !status.contains("snat"))
    });
    without_snat.kill();
    uninstall(&[]);
    assert!(node.is_programmed());
}
