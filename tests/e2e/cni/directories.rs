//! The plugin is on by default, and directories that are not the runtime's stop no pod.

use std::fs;

use fairlead_testkit::pods::Topology;
use fairlead_testkit::{Agent, ApiServer, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{BINARY, Fixture, metric, node, pending_pod, serving, wait_metric};
use crate::linux::objects::with;

const OURS: &str = "00-policy.fairlead.conflist";

#[track_caller]
fn wait_for_warning(fixture: &Fixture, agent: &Agent, words: &str) {
    agent.wait_for_log(&["WARN", words]);
    fixture.wait_for_status(0, &["cni install: warning", words]);
    assert_eq!((agent.is_ready(), metric(agent, "installed")), (true, 0));
}

#[test]
fn an_agent_that_follows_a_cluster_installs_the_plugin_where_it_can_until_it_is_turned_off() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let netns = fixture.network.node.netns();
    let api = require!(ApiServer::start(netns));
    let taints = json!([{"key": "fairlead/not-ready", "effect": "NoSchedule"}]);
    let node = api.apply(&with(node(), "spec/taints", taints));
    let spec = fixture.spec.clone().kubeconfig(api.kubeconfig());
    let agent = spec.clone().flag("--remove-taint", "fairlead/not-ready").start();

    wait_for_warning(&fixture, &agent, "set --cni-conf-dir");
    // The node's own network plugin may be waiting for this.
    wait_until("the taint to go", TIMEOUT, || {
        !api.get(&node).unwrap()["spec"]
            .to_string()
            .contains("fairlead/not-ready")
    });
    let mut doctor = netns.command(BINARY);
    doctor
        .env("KUBECONFIG", api.kubeconfig())
        .args(["doctor", "-o", "json", "--state-dir"]);
    let report: Value =
        serde_json::from_slice(&doctor.arg(spec.state_dir()).output().unwrap().stdout).unwrap();
    let is_ours =
        |check: &Value| check["status"] == "warning" && check.to_string().contains("--cni-conf-dir");
    assert!(
        report["checks"].as_array().unwrap().iter().any(is_ours),
        "{report}"
    );
    assert!(!fixture.dir().join("cni").exists());

    let dirs = fixture.write_network("ptp");
    wait_for_warning(&fixture, &agent, "bin/ptp: --cni-bin-dir");
    let installed = || [dirs.conf.join(OURS), dirs.bin.join("fairlead")].map(|path| path.exists());
    assert_eq!(installed(), [false; 2]);
    fs::write(dirs.bin.join("ptp"), "").unwrap();
    wait_metric(&agent, "installed", 1);
    fixture.wait_for_status(0, &["cni install: ready"]);
    let ours: Value = serde_json::from_slice(&fs::read(dirs.conf.join(OURS)).unwrap()).unwrap();
    assert_eq!(ours["plugins"][1]["exemptNamespaces"], json!(["kube-system"]));
    fixture.wait_until_listed("default");
    api.create_namespace("later", &[]);
    fixture.wait_until_listed("later");
    assert!(agent.terminate().success());

    let turned_off = [
        spec.clone().switch("--install-cni=false"),
        spec.env("FAIRLEAD_INSTALL_CNI", "false").roles("snat"),
    ];
    for spec in turned_off {
        fs::write(dirs.conf.join(OURS), ours.to_string()).unwrap();
        spec.start().wait_for_log(&["removed the CNI plugin's conflist"]);
        assert_eq!(installed(), [false, true]);
    }
}

#[test]
fn our_conflist_goes_if_a_new_sandbox_hangs_and_returns_if_the_plugin_is_called_after_all() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let dirs = fixture.write_network("ptp");
    // The distribution's package has put the same plugins where the runtime does not look.
    fs::write(dirs.bin.join("ptp"), "").unwrap();
    let spec = fixture.spec.clone().manifests(fixture.write_manifests(&[]));
    let agent = serving(spec.switch("--install-cni").start());
    assert!(dirs.conf.join(OURS).exists());

    let early = fixture.network.pod(9);
    let address = json!(early.addresses()[0]);
    let bypassing = with(pending_pod("bypassing", "other"), "status/podIP", address);
    fixture.write_objects([bypassing.clone()]);
    wait_for_warning(&fixture, &agent, "shop/bypassing started without the plugin");

    fixture.write_objects([bypassing, pending_pod("web-0", "web")]);
    let (web, call) = fixture.sandbox("c1", "web-0", 1);
    fixture.wait_for_status(1, &["our conflist is removed; set --cni-bin-dir"]);
    assert!(!dirs.conf.join(OURS).exists());

    // An ADD that fails in an earlier plugin brings us only its DEL.
    fixture.network.unplug(&web);
    call.succeeds("DEL");
    wait_metric(&agent, "installed", 1);
    assert!(dirs.conf.join(OURS).exists());
}
