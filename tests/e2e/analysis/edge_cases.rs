//! Inputs on which a plausible shortcut gives a wrong answer.

use serde_json::{Value, json};

use super::{Outcome, fixture, run, run_on};

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn workload(kind: &str, name: &str) -> Value {
    object(
        "apps/v1",
        kind,
        name,
        json!({"replicas": 3, "template": {"metadata": {"labels": {"app": name}}}}),
    )
}

fn policy(spec: Value) -> Value {
    object("networking.k8s.io/v1", "NetworkPolicy", "only", spec)
}

fn ask(arguments: &str, objects: &[&Value]) -> Outcome {
    run_on(
        arguments,
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    )
}

fn findings(objects: &[&Value]) -> Vec<String> {
    let found = ask("check -f - -o json", objects).json()["findings"].take();
    let line = |found: &Value| format!("{} {}", found["code"], found["message"]).replace('"', "");
    found.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn diff_sees_a_change_for_one_more_of_a_workloads_pods() {
    // db-1 already takes connections from backup, and db-0 does not.
    let wider = fixture("shop/policies.yaml").replace(
        "statefulset.kubernetes.io/pod-name: db-1",
        "statefulset.kubernetes.io/pod-name: db-0",
    );
    let change = run_on(
        "diff shop - -o json",
        format!("{}---\n{wider}", fixture("shop/app.yaml")),
    )
    .json();
    let moved = json!([{"from": {"workload": "shop/backup", "kind": "CronJob"},
        "to": {"workload": "shop/db", "kind": "StatefulSet"}, "ports": {"TCP": ["5432"]}}]);
    assert_eq!((&change["opened"], &change["closed"]), (&moved, &moved));
}

#[test]
fn replicas_are_not_exempt_from_each_other_as_a_pod_is_from_itself() {
    let web = workload("Deployment", "web");
    let db = workload("StatefulSet", "db");
    let deny = policy(json!({}));
    let service = object(
        "v1",
        "Service",
        "web",
        json!({"selector": {"app": "web"}, "ports": [{"port": 80}]}),
    );
    for (from, to, code) in [
        ("deploy/web", "deploy/web", 1),
        ("deploy/web", "svc/web", 1),
        ("db", "db", 1),
        ("db-0", "db-0", 0),
    ] {
        let answer = ask(
            &format!("explain -f - --from {from} --to {to} --port 80"),
            &[&web, &db, &service, &deny],
        );
        assert_eq!(answer.code, code, "{answer:?}");
    }
}

#[test]
fn a_template_lies_in_blocks_only_if_they_hold_every_address() {
    for (cidrs, code) in [(&["0.0.0.0/0", "::/0"][..], 0), (&["198.18.0.0/15", "::/0"], 1)] {
        let from: Vec<_> = cidrs
            .iter()
            .map(|cidr| json!({"ipBlock": {"cidr": cidr}}))
            .collect();
        let objects = [
            workload("Deployment", "web"),
            workload("Deployment", "db"),
            policy(json!({"ingress": [{"from": from}]})),
        ];
        assert_eq!(
            ask("explain -f - --from web --to db --port 80", &objects.each_ref()).code,
            code
        );
    }
}

#[test]
fn a_service_is_reached_only_in_its_own_address_families() {
    let pod = |name: &str, host: u8| {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}},
            "status": {"podIPs": [{"ip": format!("198.18.0.{host}")}, {"ip": format!("2001:db8::{host}")}]}})
    };
    let ipv4_only = policy(json!({"ingress": [{"from": [{"ipBlock": {"cidr": "198.18.0.0/16"}}]}]}));
    let single = json!(["198.19.0.1"]);
    let dual = json!(["198.19.0.1", "2001:db8:1::1"]);
    for (addresses, to, code) in [
        (&single, "svc/db", 0),
        (&dual, "198.19.0.1", 0),
        (&dual, "2001:db8:1::1", 1),
        (&dual, "svc/db", 1),
    ] {
        let spec = json!({"selector": {"app": "db"}, "clusterIPs": addresses, "ports": [{"port": 80}]});
        let objects = [
            &pod("web", 1),
            &pod("db", 2),
            &object("v1", "Service", "db", spec),
            &ipv4_only,
        ];
        assert_eq!(
            ask(&format!("explain -f - --from web --to {to}"), &objects).code,
            code,
            "{addresses} {to}"
        );
    }
}

#[test]
fn a_rule_for_all_ports_gives_dns_only_if_its_peers_could_serve_it() {
    for (peer, has_dns) in [
        (json!({"podSelector": {}}), false),
        (
            json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "web"}}}),
            false,
        ),
        (json!({"namespaceSelector": {}}), true),
        (
            json!({"namespaceSelector": {"matchLabels": {"name": "kube-system"}}}),
            true,
        ),
        (json!({"ipBlock": {"cidr": "198.18.0.0/15"}}), true),
    ] {
        let found = findings(&[
            &workload("Deployment", "web"),
            &policy(json!({"egress": [{"to": [peer]}]})),
        ]);
        assert_eq!(
            !found.iter().any(|line| line.starts_with("no-dns")),
            has_dns,
            "{peer}"
        );
    }
}

#[test]
fn check_reads_labels_annotations_templates_and_misspellings_of_the_kind() {
    let web = workload("Deployment", "web");
    let deny = policy(json!({}));
    assert_eq!(findings(&[&web, &deny]), [""; 0]);
    for (original, pointer, key, value, expected) in [
        (
            &deny,
            "/metadata",
            "labels",
            json!({"version": 1.5}),
            "invalid metadata.labels.version: must be a string",
        ),
        (
            &deny,
            "/metadata",
            "labels",
            json!({"a b": "c"}),
            "invalid metadata.labels.a b:",
        ),
        (
            &web,
            "/metadata",
            "labels",
            json!({"a": "b c"}),
            "invalid metadata.labels.a:",
        ),
        (
            &deny,
            "/metadata",
            "annotations",
            json!({"x": true}),
            "invalid metadata.annotations.x:",
        ),
        (
            &web,
            "/spec/template/metadata",
            "lables",
            json!({}),
            "unknown-field spec.template.metadata.lables:",
        ),
        (&deny, "", "kind", json!("NetworkPolcy"), "unreadable kind:"),
    ] {
        let mut changed = original.clone();
        changed.pointer_mut(pointer).unwrap()[key] = value;
        let found = findings(&[&changed]);
        assert!(
            found.len() == 1 && found[0].starts_with(expected),
            "{expected}: {found:?}"
        );
    }
}

#[test]
fn a_mistyped_namespace_passes_no_gate() {
    for command in ["diff shop shop/app.yaml --fail-on opened", "check -f shop"] {
        let answer = run(&format!("{command} -n shpo"));
        assert!(
            answer.code == 2 && answer.err.contains("namespace shpo"),
            "{answer:?}"
        );
    }
}

#[test]
fn a_job_may_leave_its_name_to_the_api_server() {
    let mut job = workload("Job", "hook");
    (job["apiVersion"], job["metadata"]) = (json!("batch/v1"), json!({"generateName": "hook-"}));
    assert_eq!(
        ask("explain -f - --from job/hook --to 192.0.2.1 --port 80", &[&job]).code,
        0
    );
}
