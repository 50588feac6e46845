//! A pod that is not yet in the API with its address, and that the CNI plugin makes known.

use std::process::Command;

use fairlead_testkit::pods::{Host, assert_answered, assert_dropped};
use fairlead_testkit::{Agent, AgentSpec, TIMEOUT, require, run_with_input, wait_until};
use serde_json::{Value, json};

use super::fixture::{FAIRLEAD, Fixture, on_port};
use super::objects::*;

/// Calls the plugin as a runtime would, after the plugins before it have wired `host`.
pub fn cni_add(spec: &AgentSpec, agent: &Agent, pod: &Value, host: &Host) {
    wait_until("the agent to serve the plugin", TIMEOUT, || {
        agent.metric("fairlead_cni_serving") == Some(1.0)
    });
    let [namespace, name, uid] =
        ["namespace", "name", "uid"].map(|key| pod["metadata"][key].as_str().unwrap());
    let prefixed = |ip: &std::net::IpAddr| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 });
    let ips: Vec<_> = host
        .addresses()
        .iter()
        .map(|ip| json!({"address": prefixed(ip)}))
        .collect();
    let config = json!({
        "cniVersion": "1.0.0", "name": "pods", "type": "fairlead", "socket": spec.cni_socket(),
        "prevResult": {"cniVersion": "1.0.0", "ips": ips},
    });
    let mut plugin = Command::new(FAIRLEAD);
    plugin
        .envs([
            ("CNI_COMMAND", "ADD"),
            ("CNI_CONTAINERID", uid),
            ("CNI_IFNAME", "eth0"),
        ])
        // A stand-in for the namespace's file: it too lasts as long as the namespace.
        .env("CNI_NETNS", host.netns().dir())
        .env(
            "CNI_ARGS",
            format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"),
        );
    run_with_input(&mut plugin, &config.to_string());
}

#[test]
fn a_new_pod_is_isolated_and_admitted_by_the_time_its_add_returns() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    let newcomers = [2, 3, 4, 5].map(|number| {
        let host = fixture.pod(number);
        let name = format!("client-{number}");
        let pod = with(labelled(local(&name, &host), "client"), "metadata/uid", name);
        (with(pod, "status", json!({"phase": "Pending"})), host)
    });
    fixture.stage(newcomers.iter().map(|(pod, _)| pod.clone()));
    fixture.stage(link("client", "web", 80));
    fixture.apply([local("web", &web), deny_all()]);

    for (pod, host) in &newcomers {
        let forbidden = [on_port(host, &stranger, 80), on_port(&stranger, host, 80)].concat();
        assert_answered(&forbidden);
        assert_dropped(&on_port(host, &web, 80));
        cni_add(&fixture.spec, fixture.agent(), pod, host);
        assert_dropped(&forbidden);
        assert_answered(&on_port(host, &web, 80));
    }
}
