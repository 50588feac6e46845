//! `--remove-taint`, against a real API server.

use std::fs;
use std::time::Duration;

use fairlead_testkit::{
    AgentSpec, ApiServer, Netns, TIMEOUT, holds_for, require, wait_until, write_then_rename,
};
use serde_json::{Value, json};

const KEY: &str = "fairlead/not-ready";
const SETTLE_TIME: Duration = Duration::from_secs(1);

fn spec(netns: &Netns) -> AgentSpec {
    AgentSpec::new(netns, env!("CARGO_BIN_EXE_fairlead")).flag("--remove-taint", KEY)
}

fn taint(key: &str, effect: &str) -> Value {
    json!({"key": key, "effect": effect})
}

#[test]
fn the_taint_goes_once_pods_would_be_protected_and_no_other_goes_with_it() {
    let netns = require!(Netns::new("taint"));
    let api = require!(ApiServer::start(&netns));
    let node = api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}));
    let set = |taints: &[&Value]| _ = api.patch(&node, &json!({"spec": {"taints": taints}}));
    let are = |taints: &[&Value]| api.get(&node).unwrap()["spec"]["taints"] == json!(taints);
    let grant = |reads: &[&str], on_nodes: &[&str]| {
        let rule = |resources, verbs| json!({"apiGroups": ["*"], "resources": resources, "verbs": verbs});
        api.kubeconfig_for(
            "fairlead",
            json!([rule(reads, &["list", "watch"][..]), rule(&["nodes"], on_nodes)]),
        )
    };
    let ours = taint(KEY, "NoSchedule");
    let evicting = taint(KEY, "NoExecute");
    let theirs = taint("gpu", "NoSchedule");
    let later = taint("later", "NoSchedule");

    set(&[&ours, &theirs]);
    let plain = spec(&netns).kubeconfig(grant(&["pods", "namespaces"], &["list", "watch", "patch"]));
    let agent = plain.start();
    wait_until("all but the policies to be read", TIMEOUT, || {
        agent
            .get("/readyz")
            .body
            .contains("waiting for the network policies\n")
    });
    holds_for("the taint stays until we enforce", SETTLE_TIME, || {
        are(&[&ours, &theirs])
    });
    agent.kill();

    grant(&["*"], &["list"]);
    let agent = plain.start();
    agent.wait_for_log(&["the taint stays", "needs the right to patch nodes"]);
    wait_until("the reason", TIMEOUT, || {
        agent
            .get("/readyz")
            .body
            .contains("taint: cannot remove the taint")
    });
    assert!(!agent.is_ready());
    grant(&["*"], &["patch"]);
    agent.wait_ready();
    assert!(are(&[&theirs]));
    set(&[&evicting, &theirs, &ours]);
    wait_until("the taint to go again", TIMEOUT, || are(&[&theirs]));
    agent.kill();

    // The agent sees the Node, and has to wait. What it saw is out of date by the time that it may write.
    set(&[&ours, &theirs]);
    let bin = netns.dir().join("bin");
    let conf = netns.dir().join("net.d");
    let with_plugin = plain
        .switch("--install-cni")
        .flag("--cni-bin-dir", &bin)
        .flag("--cni-conf-dir", &conf);
    let agent = with_plugin.flag("--mode", "off").start();
    wait_until("only the plugin to be missing", TIMEOUT, || {
        agent.get("/readyz").body.contains("no network configuration")
    });
    holds_for("the taint stays until the plugin is in", SETTLE_TIME, || {
        are(&[&ours, &theirs])
    });
    set(&[&later, &ours]);
    fs::write(bin.join("ptp"), "")
        .and_then(|()| fs::create_dir(&conf))
        .unwrap();
    let real = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp"}]});
    write_then_rename(conf.join("10-real.conflist"), real.to_string());
    agent.wait_for_log(&["removed the taint"]);
    assert!(are(&[&later]));
    assert_eq!(agent.metric("fairlead_taint_removals_total"), Some(1.0));
}

#[test]
fn a_taint_that_could_not_or_should_not_go_is_refused() {
    let netns = require!(Netns::new("taint"));
    for (spec, words) in [
        (spec(&netns).flag("--remove-taint", "a=b:NoSchedule"), "key alone"),
        (
            spec(&netns).flag("--remove-taint", "node.kubernetes.io/unschedulable"),
            "Kubernetes' own",
        ),
        (spec(&netns).roles("snat"), "needs the policy role"),
        (spec(&netns).manifests(netns.dir()), "cannot be used with"),
    ] {
        assert!(spec.startup_error().contains(words), "{words}");
    }
}
