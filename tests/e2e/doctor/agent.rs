//! The check of a running agent.

use std::fs;

use fairlead_testkit::{AgentSpec, Netns, TIMEOUT, require, wait_until};

use super::{Doctor, FAIRLEAD, Report};

const MANIFESTS: &str = "
{apiVersion: v1, kind: Node, metadata: {name: n1}}
---
{apiVersion: v1, kind: Pod, metadata: {name: db}, spec: {nodeName: n1}, status: {podIP: 198.18.0.5}}
---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny}, spec: {}}
";

fn with_manifests(netns: &Netns, text: &str) -> AgentSpec {
    let path = netns.dir().join("manifests.yaml");
    fs::write(&path, text).unwrap();
    AgentSpec::new(netns, FAIRLEAD).manifests(path)
}

fn report(netns: &Netns, spec: &AgentSpec, options: &str) -> Report {
    Doctor::on(
        netns,
        &format!("--state-dir {} {options}", spec.state_dir().display()),
    )
    .report()
}

#[track_caller]
fn wait_for(netns: &Netns, spec: &AgentSpec, status: &str, words: &str) {
    wait_until(&format!("a {status} with {words:?}"), TIMEOUT, || {
        report(netns, spec, "").contains("agent", status, words)
    });
}

#[test]
fn an_agent_that_is_unready_bypassed_or_gone_is_a_failure() {
    let netns = require!(Netns::new("doctor"));
    let spec = with_manifests(&netns, "{");
    report(&netns, &spec, "").has("agent", "skipped", "no agent is running");
    let agent = spec.start();
    wait_for(&netns, &spec, "failure", "policy: waiting for");

    with_manifests(&netns, MANIFESTS);
    wait_for(&netns, &spec, "ok", "ready");
    report(&netns, &spec, "--node n2 --roles policy,snat")
        .has("agent", "failure", "the Node n1, not n2")
        .has("agent", "warning", "without the snat role");

    with_manifests(&netns, "{");
    wait_for(&netns, &spec, "failure", "misses changes");
    netns.run("ip link add cilium_host type veth peer name cilium_net");
    wait_for(&netns, &spec, "failure", "not enforced for default/db");

    agent.kill();
    wait_for(&netns, &spec, "failure", "nothing updates the node's rules");
}

#[test]
fn a_frozen_agent_or_a_missing_table_is_a_failure() {
    let netns = require!(Netns::new("doctor"));
    let spec = with_manifests(&netns, MANIFESTS);
    let agent = spec.start();
    wait_for(&netns, &spec, "ok", "ready");
    // The same status, beside a kernel that has none of the agent's rules.
    wait_for(
        &require!(Netns::new("elsewhere")),
        &spec,
        "failure",
        "the kernel has no table",
    );
    netns.run(&format!("kill -STOP {}", agent.pid()));
    wait_for(&netns, &spec, "failure", "stale");
}

#[test]
fn a_mode_that_leaves_pods_open_is_a_warning() {
    for mode in ["audit", "off"] {
        let netns = require!(Netns::new("doctor"));
        let spec = with_manifests(&netns, MANIFESTS).flag("--mode", mode);
        let _agent = spec.start();
        wait_for(
            &netns,
            &spec,
            "warning",
            &format!("mode is {mode}, which leaves open default/db"),
        );
    }
}
