//! `fairlead compile`, as a user runs it.

use std::io::Write;
use std::process::{Command, Stdio};

use fairlead_testkit::{ApiServer, Netns, require};
use serde_json::{Value, json};

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");
const ALLOW_CIDR: &str = "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: allow-cidr, namespace: production}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress: [{from: [{ipBlock: {cidr: 192.168.0.0/16}}], ports: [{protocol: TCP, port: 80}]}]
";

struct Outcome {
    code: Option<i32>,
    result: Value,
    messages: String,
}

fn compile(input: &str, flags: &[&str]) -> Outcome {
    let mut command = Command::new(FAIRLEAD);
    command
        .args(["compile", "--target", "hns", "-o", "json", "-f", "-"])
        .args(flags);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let result = serde_json::from_slice(&output.stdout).unwrap_or_default();
    Outcome {
        code: output.status.code(),
        result,
        messages: String::from_utf8(output.stderr).unwrap(),
    }
}

fn pod(name: &str, app: &str, node: &str, status: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, namespace: production, labels: {{app: {app}}}}}, \
         spec: {{nodeName: '{node}', containers: [{{name: c, image: c}}]}}, status: {{{status}}}}}\n"
    )
}

fn allow_cidr_acls(node: &str) -> Value {
    json!([
        {"Type": "ACL", "Settings": {"Id": "azure-acl.fairlead-in-node-1", "Action": "Allow", "Direction": "In",
            "RemoteAddresses": node, "RuleType": "Switch", "Priority": 2900}},
        {"Type": "ACL", "Settings": {"Id": "azure-acl.fairlead-in-cidrs-1", "Action": "Allow", "Direction": "In",
            "Protocols": "6", "RemoteAddresses": "192.168.0.0/16", "LocalPorts": "80", "RuleType": "Switch", "Priority": 2910}},
        {"Type": "ACL", "Settings": {"Id": "azure-acl.fairlead-in-block-1", "Action": "Block", "Direction": "In",
            "RuleType": "Switch", "Priority": 2999}},
    ])
}

#[test]
fn every_live_pod_of_the_node_is_listed_with_its_acls() {
    let pods = [
        pod("web-0", "web", "n1", "podIP: 198.18.1.6, hostIP: 192.0.2.4"),
        pod("db-0", "db", "n1", "podIP: 198.18.1.7"),
        pod("done", "web", "n1", "podIP: 198.18.1.6, phase: Succeeded"),
        pod("web-1", "web", "n2", "podIP: 198.18.2.6"),
    ];
    let outcome = compile(&format!("{ALLOW_CIDR}{}", pods.concat()), &["--node", "n1"]);
    let expected = json!({"node": "n1", "endpoints": [
        {"pod": "production/db-0", "addresses": ["198.18.1.7"], "policies": []},
        {"pod": "production/web-0", "addresses": ["198.18.1.6"], "policies": allow_cidr_acls("192.0.2.4/32")},
    ]});
    assert_eq!(
        (outcome.code, outcome.result, &*outcome.messages),
        (Some(0), expected, "")
    );
}

#[test]
fn with_no_pods_each_policy_is_shown_alone() {
    let deny = "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny, namespace: production},
        spec: {policyTypes: [Egress]}}";
    let outcome = compile(&format!("{ALLOW_CIDR}{deny}"), &["--node-ip", "192.0.2.4"]);
    let endpoints = outcome.result["endpoints"].as_array().unwrap();
    let first = json!({"selectedBy": "production/allow-cidr", "addresses": [], "policies": allow_cidr_acls("192.0.2.4/32")});
    assert_eq!(endpoints[0], first);
    assert_eq!(
        (
            endpoints.len(),
            endpoints[1]["policies"].as_array().unwrap().len()
        ),
        (2, 1)
    );
}

#[test]
fn an_unknown_node_address_never_becomes_an_allow_for_anyone() {
    let outcome = compile(ALLOW_CIDR, &[]);
    assert_eq!(
        outcome.result["endpoints"][0]["policies"].as_array().unwrap()[..],
        allow_cidr_acls("").as_array().unwrap()[1..]
    );
    assert!(outcome.messages.contains("--node-ip"), "{}", outcome.messages);
}

#[test]
fn the_node_is_chosen_only_where_there_is_no_doubt() {
    let here = pod("a", "web", "n1", "");
    let there = pod("b", "web", "n2", "");
    let nowhere = pod("c", "web", "", "");
    assert_eq!(
        compile(&format!("{here}{nowhere}"), &[]).result["endpoints"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(
        compile(&nowhere, &[]).result["endpoints"][0]["pod"],
        "production/c"
    );
    for (flags, cause) in [
        (&[][..], "several nodes (n1, n2)"),
        (&["--node", "n3"], "no node \"n3\""),
    ] {
        let outcome = compile(&format!("{here}{there}"), flags);
        assert!(
            outcome.code == Some(2) && outcome.messages.contains(cause),
            "{}",
            outcome.messages
        );
    }
}

#[test]
fn a_faulty_policy_is_an_error_that_names_its_place() {
    let outcome = compile(&ALLOW_CIDR.replace("/16", "/61"), &[]);
    let message = "error: standard input:7: NetworkPolicy production/allow-cidr: spec.ingress[0].from[0].ipBlock.cidr: \
                   \"192.168.0.0/61\" needs a prefix length from 0 to 32\n";
    assert_eq!(
        (outcome.code, outcome.result, &*outcome.messages),
        (Some(2), Value::Null, message)
    );
}

#[test]
fn a_cluster_compiles_as_its_manifests_do() {
    let netns = require!(Netns::new("compile"));
    let api = require!(ApiServer::start(&netns));
    api.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "production"}}));
    api.apply_yaml(ALLOW_CIDR);
    api.apply_yaml(&pod("web-0", "web", "n1", "podIP: 198.18.1.6, hostIP: 192.0.2.4"));
    let mut command = netns.command(FAIRLEAD);
    command
        .args(["compile", "--target", "hns", "-o", "json"])
        .env("KUBECONFIG", api.kubeconfig());
    let result: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(
        result["endpoints"][0]["policies"],
        allow_cidr_acls("192.0.2.4/32")
    );
}
