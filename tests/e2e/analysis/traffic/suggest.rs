//! What `suggest` prints, and what it warns of.

use serde_json::{Value, json};

use super::{Files, flow, manifest, metadata, node, pod, policy, record, shop, with};

fn calls() -> Vec<Value> {
    vec![
        flow("shop/web", "shop/api", "8080/tcp"),
        flow("shop/api", "shop/db", "5432/tcp"),
        flow("shop/api", "pay.example.com@203.0.113.9", "443/tcp"),
        flow("198.51.100.7", "shop/web", "80/tcp"),
    ]
}

pub fn files(objects: &[Value], flows: &[Value]) -> Files {
    Files::new(
        &[shop().as_slice(), objects].concat(),
        &record(&[calls().as_slice(), flows].concat()),
    )
}

#[track_caller]
pub fn assert_warns(files: &Files, code: &str, words: &str) {
    let result = files.suggest("-o json").json();
    let is_it =
        |warning: &&Value| warning["code"] == code && warning["message"].as_str().unwrap().contains(words);
    let found = result["warnings"].as_array().unwrap().iter().find(is_it);
    let message = found.unwrap_or_else(|| panic!("{code}, {words}: {:#}", result["warnings"]));
    assert!(
        files
            .suggest("")
            .err
            .contains(message["message"].as_str().unwrap())
    );
}

#[test]
fn the_yaml_has_one_policy_a_workload_and_a_default_deny() {
    let files = files(&[], &[]);
    let printed = files.suggest("");
    assert_eq!(printed.code, 0, "{printed:?}");
    insta::assert_snapshot!(printed.out);
    let applied = files.applying(&printed.out);
    for port in ["5353/udp", "5353/tcp"] {
        assert!(applied.allows("shop/web-a", "kube-system/coredns-a", port));
    }
    assert!(!applied.allows("shop/web-a", "kube-system/coredns-a", "53/udp"));
    let documents: Vec<Value> = serde_saphyr::from_str_multiple(&printed.out).unwrap();
    assert_eq!(files.suggest("-o json").json()["policies"], json!(documents));

    let again = self::files(&documents, &[]).suggest("");
    assert_eq!(again, printed);
}

#[test]
fn domain_names_take_effect_beside_the_default_deny() {
    let many = (0..700).map(|n| flow("shop/web", &format!("n{n}.example.com@203.0.113.1"), "443/tcp"));
    let mut flows = Vec::from_iter(many);
    flows.push(flow("shop/api", "*.example.org@203.0.113.2", "443/tcp"));
    let files = files(&[], &flows);
    let printed = files.suggest("--domain-names");
    assert_eq!(printed.code, 0, "{printed:?}");
    let applied = files.applying(&printed.out);
    assert!(applied.allows("shop/api-a", "pay.example.com@203.0.113.77", "443/tcp"));
    assert!(applied.allows("shop/web-a", "n699.example.com@203.0.113.77", "443/tcp"));
    assert!(applied.allows("shop/api-a", "203.0.113.2", "443/tcp"));
    for (from, to, port) in [
        ("shop/api-a", "203.0.113.9", "443/tcp"),
        ("shop/api-a", "pay.example.com@203.0.113.9", "80/tcp"),
        ("shop/db-a", "pay.example.com@203.0.113.9", "443/tcp"),
        ("shop/api-a", "any.example.org@203.0.113.77", "443/tcp"),
    ] {
        assert!(!applied.allows(from, to, port), "{from} {to} {port}");
    }
    let names = applied
        .0
        .cluster_policies
        .iter()
        .map(|policy| policy.name.to_string());
    assert_eq!(
        Vec::from_iter(names),
        ["shop.allow-api", "shop.allow-web", "shop.allow-web.2"]
    );
}

#[test]
fn a_name_in_the_record_stays_a_comment() {
    let name = "x\n---\nkind: Evil\r\u{85}\u{2028}\u{1b}[2J";
    let gone = with(
        flow(&format!("shop/{name}"), "shop/db", "1/tcp"),
        "/from",
        "labels",
        json!({"app": "no"}),
    );
    let files = files(
        &[],
        &[flow("shop/api", &format!("{name}@203.0.113.3"), "443/tcp"), gone],
    );
    let printed = files.suggest("");
    assert!(
        printed.out.chars().all(|c| c == '\n' || matches!(c, ' '..='~')),
        "{printed:?}"
    );
    assert!(!printed.err.contains('\u{1b}'));
    let documents: Vec<Value> = serde_saphyr::from_str_multiple(&printed.out).unwrap();
    assert_eq!(documents.len(), 5, "{printed:?}");
    assert!(documents.iter().all(|object| object["kind"] == "NetworkPolicy"));
    assert!(printed.err.contains(r"shop/x\n---\nkind: Evil"), "{printed:?}");
    assert!(printed.err.contains("is not in the input"));
}

#[test]
fn a_denied_flow_is_admitted_only_on_request() {
    let verdict =
        |port, verdict: &str| with(flow("shop/web", "shop/db", port), "", "verdict", verdict.into());
    let files = files(
        &[],
        &[verdict("22/tcp", "denied"), verdict("23/tcp", "would-deny")],
    );
    let allows = |options, port| {
        files
            .applying(&files.suggest(options).out)
            .allows("shop/web-a", "shop/db-a", port)
    };
    assert!(!allows("", "22/tcp"));
    assert!(allows("", "23/tcp"));
    assert!(allows("--include-denied", "22/tcp"));
    assert_warns(&files, "left-out", "shop/web -> shop/db on 22/tcp");
    assert_warns(&files, "was-not-allowed", "shop/web -> shop/db on 23/tcp");

    let at_times = with(calls().remove(0), "", "verdict", "denied".into());
    assert_eq!(
        self::files(&[], &[at_times]).suggest("-o json").json()["leftOut"],
        json!([])
    );
}

#[test]
fn labels_keep_a_lookalike_out_or_it_is_reported() {
    let files = files(
        &[
            pod("shop/canary", "a", json!({"app": "api", "track": "canary"})),
            pod("shop/twin", "a", json!({"app": "db"})),
            pod("shop/bare", "a", json!({})),
        ],
        &[flow("shop/bare", "shop/web", "81/tcp")],
    );
    let applied = files.applying(&files.suggest("").out);
    assert!(!applied.allows("shop/canary-a", "shop/db-a", "5432/tcp"));
    assert!(applied.allows("shop/bare-a", "shop/web-a", "81/tcp"));
    assert!(!applied.allows("shop/db-a", "shop/web-a", "81/tcp"));
    assert!(applied.allows("shop/api-a", "shop/twin-a", "5432/tcp"));
    assert_warns(&files, "shared-labels", "shop/api -> shop/twin on 5432/tcp");
    assert_warns(&files, "no-labels", "shop/bare");
}

#[test]
fn addresses_become_what_they_stand_for() {
    let objects = [
        node(1),
        node(2),
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": metadata("shop/db"),
            "spec": {"clusterIP": "198.19.0.5", "selector": {"app": "db"}, "ports": [{"port": 80, "targetPort": 8000}]},
        }),
        json!({
            "apiVersion": "v1", "kind": "Endpoints", "metadata": metadata("default/kubernetes"),
            "subsets": [{"addresses": [{"ip": "192.0.2.10"}, {"ip": "192.0.2.20"}], "ports": [{"port": 6443}]}],
        }),
    ];
    let n1 = json!({"node": "n1", "address": "192.0.2.1"});
    let exempt = |flow| with(flow, "", "exempt", true.into());
    let mut flows = vec![
        flow("shop/web", "198.19.0.5", "80/tcp"),
        flow("shop/web", "198.18.0.13", "8001/tcp"),
        flow("shop/web", "198.18.0.99", "8002/tcp"),
        flow("shop/api", "192.0.2.10", "6443/tcp"),
        flow("shop/api", "shop/db", "icmp"),
        with(flow("shop/api", "", "8126/tcp"), "", "to", n1.clone()),
        exempt(with(flow("", "shop/db", "9000/tcp"), "", "from", n1.clone())),
        exempt(with(flow("shop/db", "", "53/udp"), "", "to", n1)),
    ];
    flows.extend((1..=40).map(|n| flow(&format!("203.0.113.{n}"), "shop/web", "443/tcp")));
    let files = files(&objects, &flows);
    let printed = files.suggest("");
    for address in ["198.18.0.13/", "198.18.0.99/", "198.19.0.5", "9000"] {
        assert!(!printed.out.contains(address), "{address}: {}", printed.out);
    }
    let applied = files.applying(&printed.out);
    for (from, to, port, expected) in [
        ("shop/web-a", "shop/db-a", "8000/tcp", true),
        ("shop/web-a", "shop/db-a", "80/tcp", false),
        ("shop/web-a", "shop/db-a", "8001/tcp", true),
        ("shop/api-a", "192.0.2.20", "6443/tcp", true),
        ("shop/api-a", "192.0.2.2", "8126/tcp", true),
        ("shop/api-a", "192.0.2.3", "8126/tcp", false),
        ("shop/db-a", "kube-system/coredns-a", "5353/tcp", true),
        ("198.51.100.200", "shop/web-a", "443/tcp", true),
        ("198.51.100.200", "shop/web-a", "80/tcp", false),
        ("198.18.0.77", "shop/web-a", "443/tcp", false),
    ] {
        assert_eq!(applied.allows(from, to, port), expected, "{from} {to} {port}");
    }
    assert_warns(&files, "left-out", "198.18.0.99 is a pod's address");
    assert_warns(&files, "left-out", "on icmp");
    assert_warns(&files, "wider-addresses", "every public address");
    assert_warns(&files, "wider-addresses", "every node's address");
}

#[test]
fn existing_policies_that_matter_are_named() {
    let files = files(
        &[
            policy("shop/open", json!({"podSelector": {}, "ingress": [{}]})),
            policy(
                "shop/ssh",
                json!({"podSelector": {}, "ingress": [{"ports": [{"port": 22}]}]}),
            ),
            policy("shop/allow-db", json!({"podSelector": {}})),
            policy("bank/closed", json!({"podSelector": {}})),
            pod("bank/vault", "a", json!({"app": "vault"})),
        ],
        &[flow("shop/api", "bank/vault", "8200/tcp")],
    );
    assert_warns(&files, "allow-all", "shop/open allows all ingress");
    assert_warns(&files, "existing-policy", "shop/ssh");
    assert_warns(&files, "replaces-policy", "shop/allow-db");
    assert_warns(
        &files,
        "still-denied",
        "bank/vault on 8200/tcp is still denied, by bank/closed",
    );
}

#[test]
fn the_gaps_of_a_record_are_named() {
    let job = manifest("CronJob", "shop/report", json!({"app": "report"}));
    let files = files(&[job], &[]);
    let hour = |day| json!({"from": format!("2026-01-0{day}T00:00:00Z"), "until": format!("2026-01-0{day}T01:00:00Z")});
    let record = json!({
        "flows": calls(), "lost": 7, "recorded": {"shop": {"periods": [hour(1), hour(5)], "ongoing": true}},
        "nodes": [{"name": "n1", "os": "linux", "error": "timed out"}, {"name": "w1", "os": "windows"}],
    });
    files.write("flows.json", record.to_string());
    assert_warns(&files, "cronjob-not-seen", "shop/report");
    assert_warns(&files, "lost-flows", "7 connections");
    assert_warns(&files, "silent-nodes", "n1");
    assert_warns(&files, "windows-nodes", "w1");
    assert_warns(&files, "short-record", "2 hours");
}

#[test]
fn a_namespace_that_was_not_recorded_gets_no_default_deny() {
    let files = files(&[], &[]);
    for record in [
        record(&[]),
        record(&[with(calls().remove(0), "", "verdict", "denied".into())]),
        json!({"flows": calls(), "recorded": {}}),
        json!({"flows": calls(), "filter": {"denied": true}}),
        json!({"flows": calls(), "filter": {"namespace": "bank"}}),
    ] {
        files.write("flows.json", record.to_string());
        let printed = files.suggest("");
        assert_eq!((printed.code, &*printed.out), (1, ""), "{record}");
        assert!(printed.err.contains("no policies are suggested"), "{printed:?}");
    }
    let period = json!({"from": "2026-12-01T08:00:00Z", "until": "2026-12-01T08:01:00Z"});
    let idle = json!({"flows": [], "recorded": {"shop": {"periods": [period], "ongoing": true}}});
    files.write("flows.json", idle.to_string());
    assert!(files.suggest("").err.contains("has had no flows yet"));
    let misspelt = files.run("suggest -n shpo -f DIR/cluster.yaml --flows DIR/flows.json");
    assert!(
        misspelt.code == 2 && misspelt.err.contains("has a namespace shpo"),
        "{misspelt:?}"
    );
    files.write("flows.json", "{}");
    let printed = files.suggest("");
    assert!(
        printed.code == 2 && printed.err.contains("missing field `flows`"),
        "{printed:?}"
    );
}
