//! Pods under `ptp` that get their addresses from the Node's pod CIDR, with no chained plugin.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Instant;

use fairlead_cni::DEFAULT_SOCKET;
use fairlead_cni::missed::MissedDels;
use fairlead_testkit::kubelet::{Boot, NODE_IP, NODE_NAME, is_ready, pod};
use fairlead_testkit::{TIMEOUT, require, wait_for, wait_until, write_then_rename};
use serde_json::{Value, json};

use super::workloads::{NAMESPACE, REPLICAS, Workloads, sandboxes};
use super::{Fixture, VERSION, names_in};
use crate::chart::{FAIRLEAD, items};

/// The pool holds five pods, so that a leaked address is soon missed.
const POOL: &str = "198.18.0.0/29";
const CONFLIST: &str = "05-leased.conflist";
const AGENT_LABEL: &str = "example.com/agent";

/// Each pod's IP address, by the pod's name.
type PodIps = BTreeMap<String, Ipv4Addr>;

#[test]
fn pods_get_addresses_and_rules_from_the_agent_through_outages_and_a_reboot() {
    let mut fixture = require!(Fixture::start());
    let start = Instant::now();
    let passed = |step: &str| println!("{step}: passed after {:.0?}", start.elapsed());
    install(&fixture);
    let workloads = require!(Workloads::start(&fixture));
    workloads.expect_no_leak_during(&fixture, || {});
    assert_eq!(
        names_in(&fixture.node.cni_conf_dir()),
        [CONFLIST, "10-pods.conflist"]
    );
    let options = "--roles policy,ipam --ipam-pool pod-cidrs";
    fixture.assert_doctor_passes(options, &["capability", "kernel", "rbac", "pool", "survey"]);
    passed("first packets");

    _ = ["early", "late"].map(|name| add_pod(&fixture, name));
    let full = leases(&fixture, REPLICAS + 2);
    delete_pod(&fixture, "early");
    let heir = add_pod(&fixture, "heir");
    let mut before = leases(&fixture, REPLICAS + 2);
    assert_eq!(before["default/heir"], full["default/early"]);
    passed("deletion");

    set_agent(&fixture, false);
    delete_pod(&fixture, "late");
    assert_eq!(
        MissedDels::of_leases(&fixture.node.path(DEFAULT_SOCKET))
            .list()
            .len(),
        1
    );
    set_agent(&fixture, true);
    before.remove("default/late");
    assert_eq!(leases(&fixture, REPLICAS + 1), before);
    let metrics = fixture
        .node
        .netns()
        .run("curl -s --noproxy '*' http://127.0.0.1:9490/metrics");
    assert!(
        metrics.contains("released_addresses_total{reason=\"missed-release\"} 1\n"),
        "{metrics}"
    );
    passed("restart, and a missed DEL");

    // One address is free, so the replicas start only if those of the old sandboxes come back.
    fixture.node.power_off();
    fixture.node.api().delete(&heir);
    workloads.reset_received();
    fixture.node.power_on(&Boot::default());
    workloads.expect_no_leak_during(&fixture, || {});
    leases(&fixture, REPLICAS);
    passed("reboot");
}

fn install(fixture: &Fixture) {
    fixture.import(VERSION, Path::new(FAIRLEAD));
    fixture
        .node
        .api()
        .patch(&node(), &json!({"spec": {"podCIDR": POOL, "podCIDRs": [POOL]}}));
    let ptp = json!({"type": "ptp", "ipam": {"type": "fairlead", "routes": [{"dst": "0.0.0.0/0"}]}});
    let conflist = json!({"cniVersion": "1.0.0", "name": "leased", "plugins": [ptp]});
    write_then_rename(fixture.node.cni_conf_dir().join(CONFLIST), conflist.to_string());
    let values = json!({
        "image": {"pullPolicy": "Never"},
        "apiServer": {"url": format!("https://{NODE_IP}:6443")},
        "linux": {
            "roles": ["policy", "ipam"], "nodeSelector": {AGENT_LABEL: "true"},
            "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
        },
        "ipam": {"pool": "pod-cidrs", "wireserver": "off"},
        "rollout": {"minReadySeconds": 0},
    });
    assert!(
        fixture
            .helm
            .apply("", &values)
            .contains(r#""ipam": {"type": "fairlead"}"#)
    );
    set_agent(fixture, true);
}

fn set_agent(fixture: &Fixture, runs: bool) {
    fixture.node.api().patch(
        &node(),
        &json!({"metadata": {"labels": {AGENT_LABEL: runs.to_string()}}}),
    );
    wait_until("the agent to come or go", 2 * TIMEOUT, || {
        let agents = fixture.pods("kube-system");
        if runs {
            agents.iter().any(is_ready)
        } else {
            agents.is_empty()
        }
    });
}

fn add_pod(fixture: &Fixture, name: &str) -> Value {
    let pod = fixture
        .node
        .api()
        .apply(&pod(&format!("default/{name}"), name, "sleep 3600"));
    fixture.node.wait_ready(&pod);
    pod
}

/// Returns once its sandbox is gone.
fn delete_pod(fixture: &Fixture, name: &str) {
    fixture.helm.run(&format!(
        "kubectl delete pod {name} --namespace default --timeout 60s"
    ));
}

/// Waits until the Pods, the node's routes and the agent agree on so many addresses, each with one owner.
#[track_caller]
fn leases(fixture: &Fixture, count: usize) -> PodIps {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    wait_for("the Pods, the node and the agent to agree", TIMEOUT, || {
        let shown = |pod: &Value| {
            let name = format!(
                "{}/{}",
                text(&pod["metadata"]["namespace"]),
                text(&pod["metadata"]["name"])
            );
            Some((name, text(&pod["status"]["podIP"]).parse().ok()?))
        };
        let shown: PodIps = [NAMESPACE, "default"]
            .map(|it| fixture.pods(it))
            .concat()
            .iter()
            .filter_map(shown)
            .collect();
        let status = fs::read(fixture.node.path("/var/lib/fairlead/agent.status")).ok()?;
        let status: Value = serde_json::from_slice(&status).unwrap();
        let owner = |owner: &Value| (text(&owner["pod"]), text(&owner["addresses"][0]).parse().unwrap());
        let owners: Vec<(_, Ipv4Addr)> = items(&status["ipam"]["owners"]).iter().map(owner).collect();
        let routed = BTreeSet::from_iter(sandboxes(fixture));
        let agree = owners == Vec::from_iter(shown.clone()) && routed == shown.values().copied().collect();
        (agree && [shown.len(), routed.len()] == [count; 2] && status["ipam"]["assigned"] == count)
            .then_some(shown)
    })
}

fn node() -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}})
}
