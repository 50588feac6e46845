//! Objects that the API server stores for any tenant, and that a careless client cannot read.

use std::fs;

use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped};
use fairlead_testkit::{TIMEOUT, require, run, wait_until};
use serde_json::{Value, json};

use super::{Cluster, deny_web};
use crate::analysis::unsupported::define;
use crate::linux::fixture::{tcp, wait_for_all};
use crate::linux::objects::{cidr, ingress, namespace, remote, with};

const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";

/// A `fieldsV1` that is nested 140 deep, with a key that is not UTF-8.
fn odd_fields() -> Vec<u8> {
    [
        br#"{"f:a":"#.repeat(140),
        b"{\"f:\xff\xfe\":{}}".into(),
        b"}".repeat(140),
    ]
    .concat()
}

/// The lab's own client takes only text.
fn curl(cluster: &Cluster, method: &str, url: &str, body: &[u8]) -> Vec<u8> {
    let dir = cluster.api.kubeconfig().with_file_name("");
    fs::write(dir.join("request.json"), body).unwrap();
    let content_type = if method == "PATCH" {
        "merge-patch+json"
    } else {
        "json"
    };
    let script = format!(
        "curl -fsS --noproxy '*' --cacert ca.crt -H \"Authorization: Bearer $(cat admin.token)\" -A test \
         -X {method} -H 'Content-Type: application/{content_type}' --data-binary @request.json \
         -o response.json https://127.0.0.1:6443{url}"
    );
    run(cluster
        .fixture
        .netns()
        .command("sh")
        .args(["-c", &script])
        .current_dir(&dir));
    fs::read(dir.join("response.json")).unwrap()
}

/// Creates the object with [`odd_fields`] in the `managedFields` of the metadata at `path`.
fn create_odd(cluster: &Cluster, url: &str, object: Value, path: &str) {
    let entry = json!({"manager": "odd", "operation": "Apply", "apiVersion": object["apiVersion"],
        "fieldsType": "FieldsV1", "fieldsV1": "HERE"});
    let text = with(object, &format!("{path}/managedFields"), json!([entry])).to_string();
    let (before, after) = text.split_once("\"HERE\"").unwrap();
    let stored = curl(
        cluster,
        "POST",
        url,
        &[before.as_bytes(), &odd_fields(), after.as_bytes()].concat(),
    );
    assert!(
        stored
            .windows(odd_fields().len())
            .any(|part| part == odd_fields()),
        "the server tidied {url}"
    );
}

#[test]
fn deep_or_invalid_managed_fields_stop_neither_the_agent_nor_the_commands() {
    let cluster = require!(Cluster::start());
    let client = cluster.fixture.remote_pod(1);
    let from_client = tcp(&client, &cluster.web, 80);
    create_odd(&cluster, POLICIES, deny_web(), "metadata");
    create_odd(
        &cluster,
        "/api/v1/namespaces",
        with(namespace("shop", json!({})), "metadata/labels/team", "a"),
        "metadata",
    );
    let pod = remote("shop/client", &client);
    create_odd(&cluster, "/api/v1/namespaces/shop/pods", pod.clone(), "metadata");
    let status = json!({"status": pod["status"]});
    curl(
        &cluster,
        "PATCH",
        "/api/v1/namespaces/shop/pods/client/status",
        status.to_string().as_bytes(),
    );
    let labels = json!({"app": "next"});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "next"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels},
            "spec": {"containers": [{"name": "main", "image": "none"}]}}}});
    create_odd(
        &cluster,
        "/apis/apps/v1/namespaces/shop/deployments",
        deployment,
        "spec/template/metadata",
    );

    let agent = cluster.agent().start();
    agent.wait_ready();
    assert_dropped(&[cluster.probes.clone(), from_client.clone()].concat());

    // This one comes as a watch event, and needs the odd namespace's labels and the odd pod's address.
    let team = json!([{"from": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]}]);
    create_odd(&cluster, POLICIES, ingress("team", "web", team), "metadata");
    wait_for_all(&from_client, Outcome::Answered);
    assert_dropped(&cluster.probes);
    assert_eq!(agent.metric("fairlead_source_errors_total"), Some(0.0));

    let matrix = cluster.fairlead(&["matrix"], &[]);
    let text = String::from_utf8_lossy(&matrix.stdout);
    assert!(
        text.contains("shop/next") && text.contains("shop/client"),
        "{matrix:?}"
    );
    assert_eq!(cluster.fairlead(&["check"], &[]).status.code(), Some(0));

    let padded = json!([{"from": [cidr("2001:00db8::/032"), cidr("000.0.0.0/00")]}]);
    cluster.api.apply(&ingress("padded", "web", padded));
    wait_for_all(&cluster.probes, Outcome::Answered);
    assert_answered(&from_client);
}

#[test]
fn the_agent_names_the_policies_that_it_does_not_enforce() {
    let cluster = require!(Cluster::start());
    define(&cluster.api, "cilium.io/v2", "CiliumNetworkPolicy", "Namespaced");
    cluster.api.apply(
        &json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "db"}}),
    );
    let name = "CiliumNetworkPolicy.cilium.io default/db";
    wait_until("discovery to list Cilium's group", TIMEOUT, || {
        String::from_utf8_lossy(&cluster.fairlead(&["check"], &[]).stdout).contains(name)
    });
    let agent = cluster.agent().start();
    agent.wait_ready();
    agent.wait_for_log(&[name, "not enforced"]);
    assert_eq!(agent.metric("fairlead_policies_unsupported"), Some(1.0));
    let (code, status) = cluster.status();
    assert_eq!((code, &status["unsupportedPolicies"]), (Some(1), &json!([name])));

    // Credentials that may not list them must not make for an all clear.
    agent.kill();
    let resources = ["nodes", "namespaces", "pods", "networkpolicies"];
    let rules =
        json!([{"apiGroups": ["", "networking.k8s.io"], "resources": resources, "verbs": ["list", "watch"]}]);
    let agent = cluster
        .agent()
        .kubeconfig(cluster.api.kubeconfig_for("narrow", rules))
        .start();
    agent.wait_ready();
    wait_until("the kind to be unlisted", TIMEOUT, || {
        agent.metric("fairlead_policy_kinds_unlisted") == Some(1.0)
    });
    let (code, status) = cluster.status();
    assert_eq!((code, &status["unsupportedPolicies"]), (Some(1), &json!([])));
}
