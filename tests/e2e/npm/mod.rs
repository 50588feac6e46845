//! The removal of Azure NPM's leftovers, from real iptables and ipsets. NPM itself is a stand-in.

mod detector;
pub mod stand_in;

use std::fs::{self, File};
use std::time::Duration;

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{
    Agent, AgentSpec, ApiServer, Netns, TIMEOUT, holds_for, require, wait_until, write_then_rename,
};
use serde_json::json;

use self::stand_in::{CHAINS, JUMPS, Node, PODS, SETS, npm_pod};

/// This is many times longer than a removal takes.
const QUIET_PERIOD: Duration = Duration::from_secs(2);

#[test]
fn leftovers_go_only_once_we_enforce_and_npm_is_gone() {
    let node = require!(Node::new(&Iptables::BACKENDS));
    let api = require!(ApiServer::start(&node.netns));
    let others = node.snapshot();
    node.write_npm_rules();
    let with_npm = node.snapshot();
    let untouched = |why| holds_for(why, QUIET_PERIOD, || node.snapshot() == with_npm);
    api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}));
    // None of these is NPM on this node.
    api.apply(&npm_pod("elsewhere", "n2"));
    api.patch_status(&api.apply(&npm_pod("evicted", "n1")), &json!({"phase": "Failed"}));
    api.create_pod(
        "default/impostor",
        "n1",
        &[("k8s-app", "azure-npm")],
        &["198.18.0.9"],
    );

    let may_read = |resources: &[&str]| {
        let rule = json!({"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "watch"]});
        api.kubeconfig_for("fairlead", json!([rule]))
    };
    let agent = spec(&node.netns)
        .kubeconfig(may_read(&["pods", "nodes", "namespaces"]))
        .start();
    wait_until("all but the policies to be read", TIMEOUT, || {
        agent
            .get("/readyz")
            .body
            .contains("waiting for the network policies\n")
    });
    untouched("nothing goes before we enforce");

    let npm = api.apply(&npm_pod("azure-npm-1", "n1"));
    wait_for_metric(&agent, "fairlead_npm_present", 1);
    may_read(&["*"]);
    agent.wait_ready();
    untouched("nothing goes while NPM's pod is there");

    api.delete(&npm);
    wait_for_metric(&agent, "fairlead_npm_clean", 1);
    assert_eq!(node.snapshot(), others);
    for (kind, count) in [
        ("jump", 2 * JUMPS),
        ("chain", 2 * CHAINS.len()),
        ("ipset", SETS.len()),
    ] {
        wait_for_metric(
            &agent,
            &format!("fairlead_npm_removed_total{{kind=\"{kind}\"}}"),
            count,
        );
    }

    let npm = api.apply(&npm_pod("azure-npm-2", "n1"));
    wait_for_metric(&agent, "fairlead_npm_clean", 0);
    node.write_npm_rules();
    api.patch_status(&npm, &json!({"phase": "Succeeded"}));
    wait_for_metric(&agent, "fairlead_npm_clean", 1);
    assert_eq!(node.snapshot(), others);
    assert_eq!(agent.metric("fairlead_npm_failures_total"), Some(0.0));
}

#[test]
fn no_table_is_created_in_a_back_end_that_has_none() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(&[backend]));
        let tables = || {
            let listed = node
                .netns
                .run("cat /proc/net/ip_tables_names 2>/dev/null || true; nft list tables ip");
            listed.lines().map(str::to_owned).collect::<Vec<_>>()
        };
        let before = (node.snapshot(), tables());
        node.write_npm_rules();
        wait_for_metric(&offline(&node.netns).start(), "fairlead_npm_clean", 1);
        assert_eq!((node.snapshot(), tables()), before, "with NPM on {backend}");
    }
}

#[test]
fn a_set_that_another_rule_uses_stays_whole_until_it_is_free() {
    let node = require!(Node::new(&["nft"]));
    let others = node.snapshot();
    node.write_npm_rules();
    let foreign_rule = format!("INPUT -m set --match-set {PODS} src -j ACCEPT");
    node.commit(&[&format!("-A {foreign_rule}")]);

    let agent = offline(&node.netns).start();
    agent.wait_for_log(&["cannot remove", PODS]);
    assert!(agent.is_ready() && agent.metric("fairlead_npm_failures_total") >= Some(1.0));
    assert_eq!(agent.metric("fairlead_npm_clean"), Some(0.0));
    let sets = node.netns.run("ipset save");
    assert!(sets.contains(&format!("add {PODS} 198.18.0.5")), "{sets}");
    assert_eq!(
        SETS.iter().filter(|set| sets.contains(**set)).count(),
        1,
        "{sets}"
    );

    node.commit(&[&format!("-D {foreign_rule}")]);
    wait_for_metric(&agent, "fairlead_npm_clean", 1);
    assert_eq!(node.snapshot(), others);
}

#[test]
fn a_held_xtables_lock_delays_only_the_legacy_back_end_and_the_sets() {
    let node = require!(Node::new(&Iptables::BACKENDS));
    let others = node.snapshot();
    node.write_npm_rules();
    let sets = node.netns.run("ipset save");
    let lock = File::create(node.netns.xtables_lock()).unwrap();
    lock.lock().unwrap();

    let agent = offline(&node.netns).start();
    agent.wait_ready();
    agent.wait_for_log(&["cannot remove", "xtables lock"]);
    assert!(agent.is_ready());
    assert!(!node.netns.run("iptables-nft -S").contains("-N AZURE-NPM"));
    assert_eq!(node.netns.run("ipset save"), sets);

    lock.unlock().unwrap();
    wait_for_metric(&agent, "fairlead_npm_clean", 1);
    assert_eq!(node.snapshot(), others);
}

#[test]
fn a_host_without_iptables_or_with_a_native_filter_table_is_clean() {
    let netns = require!(Netns::new("npm"));
    netns.run(
        "nft 'table ip filter { chain FORWARD { type filter hook forward priority 0; ct state vmap { new : accept }; }; }'",
    );
    assert!(
        !netns
            .command("iptables-nft")
            .arg("-S")
            .output()
            .unwrap()
            .status
            .success()
    );
    let no_programs = netns.dir().join("empty");
    fs::create_dir(&no_programs).unwrap();
    for spec in [offline(&netns), offline(&netns).env("PATH", no_programs)] {
        let agent = spec.start();
        wait_for_metric(&agent, "fairlead_npm_clean", 1);
        assert_eq!(agent.metric("fairlead_npm_failures_total"), Some(0.0));
    }
}

fn spec(netns: &Netns) -> AgentSpec {
    AgentSpec::new(netns, env!("CARGO_BIN_EXE_fairlead")).roles("policy")
}

/// An agent whose manifests show a node with no pods.
fn offline(netns: &Netns) -> AgentSpec {
    let manifest = netns.dir().join("node.yaml");
    write_then_rename(&manifest, "{apiVersion: v1, kind: Node, metadata: {name: n1}}");
    spec(netns).manifests(manifest)
}

#[track_caller]
fn wait_for_metric(agent: &Agent, metric: &str, value: usize) {
    wait_until(&format!("{metric} to be {value}"), TIMEOUT, || {
        agent.metric(metric) == Some(value as f64)
    });
}

#[test]
fn neither_audit_nor_off_touches_npms_rules() {
    let node = require!(Node::new(&["nft"]));
    node.write_npm_rules();
    let with_npm = node.snapshot();
    for mode in ["audit", "off"] {
        let agent = offline(&node.netns).flag("--mode", mode).start();
        agent.wait_ready();
        holds_for(mode, QUIET_PERIOD, || node.snapshot() == with_npm);
    }
    wait_for_metric(&offline(&node.netns).start(), "fairlead_npm_clean", 1);
}
