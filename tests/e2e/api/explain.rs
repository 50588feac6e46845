//! `explain --live` on a node of a cluster.

use std::ffi::OsStr;

use fairlead_testkit::pods::Outcome;
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::{Cluster, deny_web};
use crate::linux::fixture::wait_for_all;

#[test]
fn explain_live_asks_the_cluster_where_a_cluster_ip_leads() {
    let cluster = require!(Cluster::start());
    let agent = cluster.agent().start();
    agent.wait_ready();
    let service = cluster.api.apply(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"selector": {"app": "web"}, "ports": [{"port": 8000, "targetPort": 80}]}}),
    );
    let to = service["spec"]["clusterIP"].as_str().unwrap();
    let arguments = [
        "explain",
        "--live",
        "--from",
        "203.0.113.1",
        "--to",
        to,
        "--port",
        "8000",
    ];
    assert_eq!(cluster.fairlead(&arguments, &[]).status.code(), Some(0));
    cluster.api.apply(&deny_web());
    wait_for_all(&cluster.probes, Outcome::Dropped);
    let denied = cluster.fairlead(&arguments, &[]);
    assert_eq!(denied.status.code(), Some(1), "{denied:?}");

    // The chart's account may list no Service and no workload.
    let rules = json!([{"apiGroups": ["", "networking.k8s.io"], "verbs": ["list"],
        "resources": ["namespaces", "nodes", "pods", "networkpolicies"]}]);
    let account = cluster.api.kubeconfig_for("agent", rules);
    let by_name = arguments.map(|argument| if argument == to { "web" } else { argument });
    let by_name = [&by_name[..], &["-n", "default"]].concat();
    wait_until("an answer that names the Services as unread", TIMEOUT, || {
        let answer = cluster.fairlead(&by_name, &[("KUBECONFIG", account.as_os_str())]);
        answer.status.code() == Some(1) && String::from_utf8_lossy(&answer.stderr).contains("services")
    });

    let alone = cluster.fairlead(&arguments, &[("KUBECONFIG", OsStr::new("/dev/null"))]);
    assert!(
        String::from_utf8_lossy(&alone.stderr).contains("is a Service's address"),
        "{alone:?}"
    );
}
