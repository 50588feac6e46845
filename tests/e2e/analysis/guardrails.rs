//! `matrix`, `diff` and `test` with ClusterNetworkPolicy.

use serde_json::json;

use super::assertions::test;
use super::exposure::{FROM_API, assert_says, deployment, diff, shop};
use super::run_on;

const DENY_NETWORKS: &str = "{action: Deny, to: [{networks: [0.0.0.0/0, '::/0']}]}";
const DENY_PODS: &str = "{action: Deny, from: [{namespaces: {}}]}";

/// It selects every pod, and its first rule is on its line 10.
fn guardrail(name: &str, tier: &str, priority: u16, direction: &str, rules: &[&str]) -> String {
    let rules: String = rules.iter().map(|rule| format!("  - {rule}\n")).collect();
    format!(
        "---\napiVersion: policy.networking.k8s.io/v1alpha2\nkind: ClusterNetworkPolicy\nmetadata: {{name: {name}}}\n\
         spec:\n  tier: {tier}\n  priority: {priority}\n  subject: {{namespaces: {{}}}}\n  {direction}:\n{rules}"
    )
}

/// An allow-list with one peer, on TCP 443.
fn allowing(peer: &str) -> String {
    let accept = format!(
        "{{action: Accept, to: [{peer}], protocols: [{{tcp: {{destinationPort: {{number: 443}}}}}}]}}"
    );
    guardrail("egress", "Admin", 1, "egress", &[&accept, DENY_NETWORKS]) + &deployment("shop", "api")
}

fn names(list: &str) -> String {
    allowing(&format!("{{domainNames: [{list}]}}"))
}

#[test]
fn a_removed_deny_and_an_added_pass_are_named_with_their_lines() {
    let open = shop(&[FROM_API]);
    let guarded = guardrail("guard", "Admin", 5, "ingress", &[DENY_PODS]) + &open;
    let row = "shop/api (Deployment) shop/db (Deployment) TCP 5432";
    let deny = "ClusterNetworkPolicy guard spec.ingress[0]";
    assert_says(
        &diff(&guarded, &open, ""),
        1,
        &[row, &format!("{deny} denied it")],
    );
    assert_says(
        &diff(&open, &guarded, ""),
        0,
        &[row, &format!("{deny} now denies it (standard input:10)")],
    );

    let pass = "{action: Pass, from: [{namespaces: {matchLabels: {team: x}}}]}";
    let with_pass = |priority| guardrail("exempt", "Admin", priority, "ingress", &[pass]) + &guarded;
    let cause = "ClusterNetworkPolicy exempt spec.ingress[0] passes it on (standard input:10)";
    assert_says(
        &diff(&guarded, &with_pass(4), ""),
        1,
        &[cause, "namespace labelled team=x"],
    );
    assert_says(
        &diff(&guarded, &with_pass(6), ""),
        0,
        &["No connection is opened or closed"],
    );
    let json = diff(&guarded, &with_pass(4), " -o json").json();
    assert_eq!(
        json["exposure"]["opened"][0]["causes"][1],
        json!({"policy": "exempt", "direction": "ingress", "rule": "spec.ingress[0]", "tier": "Admin",
               "action": "Pass", "file": "standard input", "line": 10})
    );
}

#[test]
fn a_new_name_or_a_wider_wildcard_is_an_opening() {
    let one = names("api.example.com");
    let wildcard = names("'*.example.com'");
    let two = names("api.example.com, example.org");
    assert_says(
        &diff(&one, &two, ""),
        1,
        &["shop/api (Deployment) example.org TCP 443"],
    );
    assert_says(
        &diff(&one, &wildcard, ""),
        1,
        &["*.example.com TCP 443", "other.example.com at"],
    );
    assert_eq!(diff(&wildcard, &one, "").code, 0);
    assert_says(
        &diff(&wildcard, &names("'*.Example.com.', a.example.com"), ""),
        0,
        &["No connection"],
    );
    assert_says(
        &run_on("matrix -f -", &wildcard),
        0,
        &["shop/api (Deployment) *.example.com TCP 443"],
    );
    let page = run_on("matrix -f - -o html", &wildcard).out;
    assert!(
        page.contains("ClusterNetworkPolicy egress spec.egress[1] (Admin Deny)")
            && page.contains("*.example.com")
    );
}

#[test]
fn assertions_know_names() {
    let manifests = names("'*.example.com'");
    for (assertion, code) in [
        ("from: shop/api, neverReaches: internet", 1),
        ("from: shop/api, neverReaches: internet, ports: 80", 0),
        (
            "from: shop/api, neverReaches: internet, exceptTo: '*.example.com'",
            0,
        ),
        (
            "from: shop/api, neverReaches: internet, exceptTo: api.example.com",
            1,
        ),
        ("from: shop/api, neverReaches: example.com", 0),
        ("from: shop/api, neverReaches: '*.eu.example.com'", 1),
        ("from: shop/api, reaches: api.example.com, ports: 443", 0),
        ("from: shop/api, reaches: example.org, ports: 443", 1),
        ("from: shop/api, reaches: internet, ports: 443", 1),
        ("from: example.com, neverReaches: shop/api", 2),
    ] {
        let outcome = test(&format!("{{{assertion}}}"), &manifests, "");
        assert_eq!(outcome.code, code, "{assertion}: {outcome:?}");
    }
    let on_windows = manifests.replace(
        "\"containers\"",
        "\"nodeSelector\":{\"kubernetes.io/os\":\"windows\"},\"containers\"",
    );
    let outcome = test(
        "{from: shop/api, reaches: api.example.com, ports: 443}",
        &on_windows,
        "",
    );
    assert_says(
        &outcome,
        1,
        &["ClusterNetworkPolicy egress spec.egress[1] denies it (standard input:11)"],
    );
}

#[test]
fn nodes_count_whether_or_not_the_input_has_them() {
    let node = "---\n{apiVersion: v1, kind: Node, metadata: {name: n1, labels: {role: api}}, \
        status: {addresses: [{type: InternalIP, address: 198.18.0.4}]}}\n";
    let some = allowing("{nodes: {matchLabels: {role: api}}}") + node;
    let all = allowing("{nodes: {}}") + node;
    let rows = [
        "shop/api (Deployment) 198.18.0.4",
        "any node labelled role=api TCP 443",
    ];
    assert_says(&run_on("matrix -f -", &some), 0, &rows);
    assert_says(
        &diff(&some, &all, ""),
        1,
        &["shop/api (Deployment) any node TCP 443", "a new node at"],
    );
    assert_eq!(diff(&all, &some, "").code, 0);
    let never = |to: &str| test(&format!("{{from: shop/api, neverReaches: {to}}}"), &some, "").code;
    assert_eq!(["10.0.0.0/8", "internet", "shop/api"].map(never), [1, 0, 0]);
}

#[test]
fn reaches_fails_if_a_template_may_get_a_denied_address() {
    let denying = |network: &str| {
        let deny = format!("{{action: Deny, to: [{{networks: [{network}]}}]}}");
        let manifests = guardrail("guard", "Baseline", 1, "egress", &[&deny]) + &shop(&[FROM_API]);
        test("{from: shop/api, reaches: shop/db, ports: 5432}", &manifests, "").code
    };
    assert_eq!(["10.0.0.0/8", "192.0.2.1/32"].map(denying), [1, 0]);
}

#[test]
fn a_change_to_a_replaced_cluster_policy_fails_the_gate() {
    let later = guardrail("guard", "Admin", 5, "ingress", &[DENY_PODS]);
    let after = |earlier: &str| guardrail("guard", "Admin", 5, "egress", &[earlier]) + &later;
    let old = after(DENY_NETWORKS);
    let new = after(&DENY_NETWORKS.replace("Deny", "Accept"));
    assert_says(
        &diff(&old, &new, ""),
        1,
        &["the earlier ClusterNetworkPolicy guard"],
    );
    assert_eq!(diff(&old, &old, "").code, 0);
}
