//! `diff --flows`

use serde_json::{Value, json};

use super::{Files, flow, node, pod, policy, record, service, shop, with, yaml};

fn calls() -> Vec<Value> {
    vec![
        flow("shop/web", "shop/api", "8080/tcp"),
        flow("shop/api", "shop/db", "5432/tcp"),
        flow("shop/api", "shop/api", "7946/tcp"),
        with(
            flow("shop/web", "shop/db", "22/tcp"),
            "",
            "verdict",
            "denied".into(),
        ),
    ]
}

fn admitting(app: &str, port: u16) -> Value {
    let spec =
        json!({"podSelector": {"matchLabels": {"app": app}}, "ingress": [{"ports": [{"port": port}]}]});
    policy(&format!("shop/{app}"), spec)
}

fn change(added: &[Value], record: &Value) -> Files {
    let files = Files::new(&shop(), record);
    files.write("new.yaml", yaml(&[shop().as_slice(), added].concat()));
    files
}

const DIFF: &str = "diff DIR/cluster.yaml DIR/new.yaml --flows DIR/flows.json --fail-on broken";

fn broken(files: &Files) -> Vec<String> {
    let result = files.run(&format!("{DIFF} -o json")).json();
    let describe =
        |flow: &Value| format!("{} by {}", flow["port"], flow["causes"][0]["policy"]).replace('"', "");
    result["replay"]["broken"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect()
}

#[test]
fn a_change_fails_only_if_it_breaks_a_recorded_flow() {
    let harmless = change(&[admitting("db", 5432)], &record(&calls()));
    let printed = harmless.run(DIFF);
    assert_eq!(printed.code, 0, "{printed:?}");
    assert!(
        printed
            .out
            .contains("breaks 0 of 3 replayed flows. The record covers 7 days"),
        "{printed:?}"
    );

    let files = change(
        &[admitting("db", 5433), admitting("api", 8080)],
        &record(&calls()),
    );
    assert_eq!(broken(&files), ["7946/tcp by shop/api", "5432/tcp by shop/db"]);
    for format in ["text", "markdown", "sarif", "github"] {
        let printed = files.run(&format!("{DIFF} -o {format}"));
        let names_it = |line: &str| line.contains("5432/tcp") && line.contains("shop/db isolates ingress");
        assert!(
            printed.code == 1 && printed.out.lines().any(names_it),
            "{printed:?}"
        );
    }
    let comment = files.run(&format!("{DIFF} -o markdown")).out;
    assert_eq!(comment.matches("The change breaks").count(), 1, "{comment}");
    let without = files.run("diff DIR/cluster.yaml DIR/new.yaml --fail-on broken");
    assert!(
        without.code == 2 && without.err.contains("--flows"),
        "{without:?}"
    );
}

#[test]
fn guardrails_relabelling_and_protocols_without_ports_are_replayed() {
    let guardrail = json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": "egress"},
        "spec": {"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}, "egress": [
            {"action": "Accept", "to": [{"domainNames": ["*.example.com"]}]},
            {"action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}]},
        ]},
    });
    let flows = [
        flow("shop/api", "pay.example.com@203.0.113.9", "443/tcp"),
        flow("shop/api", "203.0.113.9", "444/tcp"),
        flow("shop/web", "shop/api", "8080/tcp"),
    ];
    assert_eq!(
        broken(&change(&[guardrail], &record(&flows))),
        ["444/tcp by egress", "8080/tcp by egress"]
    );

    let ping = record(&[flow("shop/api", "shop/db", "icmp")]);
    assert_eq!(
        broken(&change(&[admitting("db", 5432)], &ping)),
        ["icmp by shop/db"]
    );

    let only_api = with(
        admitting("db", 5432),
        "/spec/ingress/0",
        "from",
        json!([{"podSelector": {"matchLabels": {"app": "api"}}}]),
    );
    let relabelled = pod("shop/api", "b", json!({"app": "other"}));
    let files = change(&[only_api.clone(), relabelled], &record(&calls()));
    files.write("cluster.yaml", yaml(&[shop(), vec![only_api]].concat()));
    assert_eq!(broken(&files), ["5432/tcp by shop/db"]);
}

#[test]
fn a_flow_that_both_sides_deny_is_listed_apart() {
    let files = change(&[admitting("db", 1)], &record(&calls()));
    let printed = files.run(&DIFF.replace("cluster.yaml", "new.yaml"));
    assert_eq!(printed.code, 0, "{printed:?}");
    assert!(
        printed
            .out
            .contains("both sides deny:\n  shop/api -> shop/db on 5432/tcp"),
        "{printed:?}"
    );
}

#[test]
fn an_incomplete_replay_is_no_pass() {
    let gone = flow("shop/gone", "shop/db", "5432/tcp");
    let labelled = with(gone.clone(), "/from", "labels", json!({"app": "gone"}));
    let with_flow = |flow| record(&[calls(), vec![flow]].concat());
    assert_eq!(
        change(&[admitting("db", 5432)], &with_flow(labelled))
            .run(DIFF)
            .code,
        0
    );
    for (record, words) in [
        (with_flow(gone), "shop/gone is not in the input"),
        (record(&[]), "no flow to replay"),
        (json!({"flows": calls(), "lost": 1}), "lost 1 connection"),
        (
            json!({"flows": calls(), "nodes": [{"name": "n2", "error": "timed out"}]}),
            "nothing from some nodes (n2)",
        ),
        (
            json!({"flows": calls(), "recorded": {}}),
            "shop, where allowed flows are not in the record",
        ),
        (
            json!({"flows": calls(), "filter": {"denied": true}}),
            "not in the record",
        ),
    ] {
        let files = change(&[admitting("db", 5432)], &record);
        let printed = files.run(DIFF);
        assert!(
            printed.code == 1 && printed.out.contains(words),
            "{words}: {printed:?}"
        );
        assert_eq!(
            files.run(&format!("{DIFF} -o json")).json()["replay"]["complete"],
            false
        );
        // A change that closes nothing can break nothing.
        assert_eq!(files.run(&DIFF.replace("new.yaml", "cluster.yaml")).code, 0);
    }
}

/// Both sides have `common`, and then their own objects.
fn sides(common: &[Value], old: &[Value], new: &[Value], flows: &[Value]) -> Files {
    let files = change(&[common, new].concat(), &record(flows));
    files.write("cluster.yaml", yaml(&[&shop(), common, old].concat()));
    files
}

#[test]
fn a_flow_follows_its_service_to_a_new_port_or_workload() {
    let leading_to = |port: u16| service("db", json!({"port": 5432, "targetPort": port}));
    let old = [admitting("db", 5432), leading_to(5432)];
    let becoming = |new: &[Value]| sides(&[], &old, new, &calls());
    let printed = becoming(&[admitting("db", 5432), leading_to(6432)]).run(DIFF);
    assert!(
        printed.code == 1 && printed.out.contains("now leads to shop/db on 6432/tcp"),
        "{printed:?}"
    );
    assert_eq!(
        becoming(&[admitting("db", 6432), leading_to(6432)])
            .run(DIFF)
            .code,
        0
    );

    let green = [
        pod("shop/green", "a", json!({"app": "green"})),
        admitting("green", 1),
        with(leading_to(5432), "/spec", "selector", json!({"app": "green"})),
    ];
    assert_eq!(broken(&becoming(&green)), ["5432/tcp by shop/green"]);
}

#[test]
fn a_flow_that_passed_under_audit_breaks_when_something_enforces() {
    let flows = [with(calls().remove(1), "", "verdict", "would-deny".into())];
    let placed = with(
        pod("shop/db", "a", json!({"app": "db"})),
        "/spec",
        "nodeName",
        "n1".into(),
    );
    let common = [admitting("db", 1), placed];
    let audited = [with(
        node(1),
        "/metadata",
        "labels",
        json!({"fairlead/mode": "audit"}),
    )];
    assert_eq!(sides(&common, &audited, &audited, &flows).run(DIFF).code, 0);
    assert_eq!(
        broken(&sides(&common, &audited, &[node(1)], &flows)),
        ["5432/tcp by shop/db"]
    );

    let no_egress = policy(
        "shop/api",
        json!({"podSelector": {"matchLabels": {"app": "api"}}, "policyTypes": ["Egress"]}),
    );
    assert_eq!(
        broken(&sides(&common, &[], &[no_egress], &flows)),
        ["5432/tcp by shop/api"]
    );

    // No policy changes, and yet the flows that were lost may break.
    let lossy = sides(&common, &audited, &[node(1)], &[]);
    lossy.write(
        "flows.json",
        json!({"flows": calls()[..1], "lost": 1}).to_string(),
    );
    assert_eq!(lossy.run(DIFF).code, 1);
}

#[test]
fn a_block_that_may_have_held_the_client_is_not_removed_unnoticed() {
    let from = |cidr: &str| {
        with(
            admitting("db", 5432),
            "/spec/ingress/0",
            "from",
            json!([{"ipBlock": {"cidr": cidr}}]),
        )
    };
    let files = sides(&[], &[from("198.18.0.0/16")], &[from("192.0.2.0/24")], &calls());
    let printed = files.run(DIFF);
    assert!(
        printed.code == 1 && printed.out.contains("the change edits shop/db"),
        "{printed:?}"
    );
}

#[test]
fn a_namespace_has_the_flows_to_its_addresses() {
    let client = [pod("bank/teller", "a", json!({"app": "teller"}))];
    let flows = [calls(), vec![flow("bank/teller", "198.18.0.13", "9000/tcp")]].concat();
    let printed = sides(&client, &[], &[admitting("db", 5432)], &flows).run(&format!("{DIFF} -n shop"));
    assert!(
        printed.code == 1 && printed.out.contains("breaks 1 of 4"),
        "{printed:?}"
    );
}
