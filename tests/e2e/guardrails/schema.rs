//! `check` against the API server's own validation of the experimental definition.

use std::fs;
use std::process::Command;

use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{Cluster, POLICIES};
use super::objects::*;
use crate::linux::fixture::FAIRLEAD;
use crate::linux::objects::with;

fn with_rule(rule: Value) -> Value {
    guardrail("sample", "Admin", 1, json!({"egress": [rule]}))
}

fn any_pod() -> Value {
    to("Accept", json!({"namespaces": {}}))
}

fn to_peer(peer: Value) -> Value {
    with_rule(to("Accept", peer))
}

/// Returns policies on both sides of each limit of the schema.
fn samples() -> Vec<Value> {
    let spec = |key: &str, value: Value| with(with_rule(any_pod()), &format!("spec/{key}"), value);
    let rule = |key: &str, value: Value| with_rule(with(any_pod(), key, value));
    let protocol = |entry: Value| rule("protocols", json!([entry]));
    let port = |port: Value| protocol(json!({"tcp": {"destinationPort": port}}));
    let named = json!([{"destinationNamedPort": "web"}]);
    let mut samples = vec![
        spec("tier", "admin".into()),
        spec("subject", json!({})),
        spec("subject", json!({"pods": {}})),
        spec("subject", json!({"pods": {"podSelector": {}}})),
        spec("subject", json!({"pods": {"podSelector": {}}, "namespaces": {}})),
        spec(
            "ingress",
            json!([{"action": "Deny", "from": [{"networks": ["::/0"]}]}]),
        ),
        rule("action", "Allow".into()),
        rule("to", json!([])),
        rule("protocols", json!([])),
        to_peer(json!({})),
        to_peer(json!({"nodes": {"matchLabels": {"spot": true}}})),
        to_peer(json!({"networks": ["::/0", "::/0"]})),
        to_peer(json!({"domainNames": ["a.test", "a.test"]})),
        to_peer(json!({"domainNames": ["a.test", "A.test"]})),
        with_rule(with(to("Accept", json!({"nodes": {}})), "protocols", named)),
        protocol(json!({"tcp": {}})),
        protocol(json!({"destinationNamedPort": ""})),
        protocol(json!({"destinationNamedPort": 80})),
        port(json!({"number": 1, "range": {"start": 1, "end": 2}})),
        port(json!({"range": {"start": 1}})),
    ];
    let numbers = [json!(-1), json!(0), json!(1000), json!(1001), json!("1")];
    samples.extend(numbers.map(|priority| spec("priority", priority)));
    samples.extend([0, 25, 26].map(|count| spec("egress", vec![any_pod(); count].into())));
    samples.extend([100, 101].map(|length| rule("name", "é".repeat(length).into())));
    samples.extend([0, 1, 65535, 65536].map(|number| port(json!({"number": number}))));
    samples.extend([8, 9].map(|end| port(json!({"range": {"start": 8, "end": end}}))));
    let cidrs = "192.0.2.7/24 192.0.2.7 192.0.02.0/24 192.0.2.0/024 192.0.2.0/33 2001:DB8:0::/32 \
                 2001:db8::192.0.2.0/120 ::ffff:192.0.2.0/120 ::ffff:c000:200/120 fe80::%eth0/64";
    samples.extend((cidrs.split(' ')).map(|cidr| to_peer(json!({"networks": [cidr]}))));
    let names = "a.test. *.a.test *.test test * a.*.test _a.test a_.test -a.test a..test é.test 192.0.2.1";
    samples.extend((names.split(' ')).map(|name| to_peer(json!({"domainNames": [name]}))));
    samples
}

#[test]
fn check_refuses_what_the_api_server_refuses_and_what_it_stores_but_would_fail_closed() {
    let cluster = require!(Cluster::new());
    cluster.install("experimental");
    let path = format!("{POLICIES}?dryRun=All&fieldValidation=Strict");
    let is_stored = |policy: &Value| {
        let response = cluster.api.request("POST", &path, "application/json", policy);
        response.status == 201
    };
    wait_until("the definition to be served", TIMEOUT, || {
        is_stored(&with_rule(any_pod()))
    });
    let file = cluster.api.dir().join("sample.json");
    let passes_check = |policy: &Value| {
        fs::write(&file, policy.to_string()).unwrap();
        let output = Command::new(FAIRLEAD).args(["check", "-f"]).arg(&file).output();
        output.unwrap().status.success()
    };

    let mut disagreements = samples();
    disagreements.retain(|policy| is_stored(policy) != passes_check(policy));
    assert!(disagreements.is_empty(), "{}", Value::from(disagreements));

    let expression = |term: Value| to_peer(json!({"namespaces": {"matchExpressions": [term]}}));
    for policy in [
        expression(json!({"key": "team", "operator": "Near"})),
        expression(json!({"key": "team", "operator": "In"})),
        with_rule(to("Deny", json!({"domainNames": ["a.test"]}))),
    ] {
        assert!(is_stored(&policy) && !passes_check(&policy), "{policy}");
    }
}
