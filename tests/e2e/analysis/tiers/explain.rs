use serde_json::json;

use super::{EVERYWHERE, assert_answer, example, explain, guardrail, policy, run_on};

const NPM: &str = "---\n{apiVersion: v1, kind: Pod, metadata: {name: npm, namespace: kube-system, labels: {k8s-app: azure-npm}, \
               ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: azure-npm, controller: true}]}, \
               spec: {nodeName: n1, hostNetwork: true}, status: {phase: Running}}\n";
const API: &str = "shop/web api.example.com 443";

fn to_pods(action: &str) -> String {
    format!("egress: [{{name: pods, action: {action}, to: [{{namespaces: {{}}}}]}}]")
}

fn node(labels: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: Node, metadata: {{name: n1, labels: {{{labels}}}}}}}\n")
}

#[test]
fn it_names_the_tier_the_rule_each_pass_and_what_is_overridden() {
    let query = "shop/web shop/db 5432";
    let allow = policy("out", "Egress", "{}");
    let deny = policy("none", "Egress", "");
    let admin = |action| guardrail("first", "Admin 5", &to_pods(action));
    let baseline = |action| guardrail("last", "Baseline 7", &to_pods(action));
    let rule = |policy, tier, priority, line| {
        json!([{"policy": policy, "tier": tier, "priority": priority, "rule": "spec.egress[0]", "ruleName": "pods",
            "file": "standard input", "line": line}])
    };

    let passed = admin("Pass") + &baseline("Deny");
    assert_eq!(
        explain(&passed, &format!("{query} -o json")).json()["egress"],
        json!({"allowed": false, "reason": "deny-rule", "allowedBy": [], "isolatedBy": [], "nearestMiss": null,
            "passedBy": rule("first", "Admin", 5, 2), "deniedBy": rule("last", "Baseline", 7, 4)})
    );
    for (objects, code, words) in [
        (
            passed,
            1,
            "passed on by  Admin policy first spec.egress[0] \"pods\" (standard input:2)",
        ),
        (
            admin("Deny") + &allow,
            1,
            "overrides     shop/out spec.egress[0] (standard input:4), which would allow it",
        ),
        (
            admin("Accept") + &deny,
            0,
            "overrides     shop/none (standard input:4), which isolates the pod",
        ),
        (
            baseline("Accept") + &deny,
            1,
            "(standard input:2), which would allow it",
        ),
        (
            baseline("Deny") + &allow,
            0,
            "(standard input:2), which would deny it",
        ),
    ] {
        assert_answer(&objects, query, code, words);
    }
    assert!(!explain(&(admin("Deny") + &deny), query).out.contains("overrides"));
}

#[test]
fn a_pod_is_judged_when_it_reaches_itself_through_a_service() {
    let service = "---\n{apiVersion: v1, kind: Service, metadata: {name: front, namespace: shop}, \
                   spec: {selector: {app: web}, ports: [{port: 80}]}}\n";
    let objects = guardrail("first", "Admin 5", &to_pods("Deny")) + service;
    assert_answer(&objects, "shop/web shop/web 80", 0, "itself");
    for name in [
        "shop/svc/front",
        "front.shop",
        "front.shop.svc",
        "Front.shop.svc.cluster.local.",
    ] {
        assert_answer(&objects, &format!("shop/web {name} 80"), 1, "its pods' port 80");
    }
}

#[test]
fn every_replica_that_a_guardrail_tells_apart_is_judged() {
    let replica = |name: &str, labels: &str, host: u8| {
        format!(
            "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, namespace: bank, labels: {{{labels}}}, \
             ownerReferences: [{{apiVersion: apps/v1, kind: DaemonSet, name: teller, controller: true}}]}}, \
             status: {{podIP: 198.18.1.{host}}}}}\n"
        )
    };
    let replicas = replica("a", "", 1) + &replica("b", "", 2) + &replica("c", "quarantine: now", 3);
    assert_answer(&replicas, "shop/web bank/teller 80", 0, "Allowed");
    for peer in [
        "{pods: {podSelector: {matchLabels: {quarantine: now}}}}",
        "{networks: [198.18.1.3/32]}",
    ] {
        let deny = guardrail(
            "fence",
            "Admin 1",
            &format!("egress: [{{action: Deny, to: [{peer}]}}]"),
        );
        assert_answer(&(deny + &replicas), "shop/web bank/teller 80", 1, "Partly denied");
    }
}

#[test]
fn a_domain_name_is_told_from_a_pod_a_service_and_a_typo() {
    let pod = "---\n{apiVersion: v1, kind: Pod, metadata: {name: api.example.com}}\n";
    let objects = example("saas-allow-list") + pod;
    for (to, code, words) in [
        ("api.example.com", 0, "Ingress to default/api.example.com"),
        ("API.example.com.", 0, "\"saas\""),
        ("*.example.com", 2, "is a pattern"),
        ("192.0.2.256", 2, "there is no pod"),
        ("wbe", 2, "there is no pod"),
        ("gone.shop.svc.cluster.local", 2, "there is no pod"),
    ] {
        assert_answer(&objects, &format!("shop/web {to} 443"), code, words);
    }
    assert_answer(&objects, "www.example.com shop/web 443", 2, "--from");
    assert_answer(
        &objects,
        "shop/web shop/db 443 --resolves-to 192.0.2.1",
        2,
        "needs an outside host",
    );
}

#[test]
fn it_says_which_addresses_of_a_name_would_get_another_answer() {
    let list = example("saas-allow-list");
    let with_metadata = list.clone() + &example("no-cloud-metadata");
    assert_answer(
        &with_metadata,
        API,
        0,
        "denied if api.example.com resolves to 169.254.169.254/32.",
    );
    let private = policy("out", "Egress", "{to: [{ipBlock: {cidr: 198.18.0.0/15}}]}");
    assert_answer(
        &private,
        API,
        1,
        "allowed if api.example.com resolves to 198.18.0.0/15.",
    );

    let blocked = list
        + &guardrail(
            "block",
            "Admin 1",
            "egress: [{action: Deny, to: [{networks: [192.0.2.0/24]}]}]",
        );
    assert_answer(
        &blocked,
        API,
        2,
        "only if it lies in 0.0.0.0/0 except 192.0.2.0/24",
    );
    assert_answer(
        &blocked,
        &format!("{API} --resolves-to 192.0.2.1"),
        1,
        "policy block",
    );
    assert_answer(
        &blocked,
        &format!("{API} --resolves-to 198.51.100.1"),
        0,
        "\"saas\"",
    );
}

#[test]
fn an_external_name_is_allowed_by_any_name_in_its_chain() {
    let alias = "---\n{apiVersion: v1, kind: Service, metadata: {name: pay, namespace: shop}, \
                 spec: {type: ExternalName, externalName: pay.example.com}}\n";
    for (listed, code) in [
        ("pay.example.com", 0),
        ("pay.shop.svc.cluster.local", 0),
        ("www.example.com", 1),
    ] {
        let objects = example("saas-allow-list").replace("api.example.com", listed) + alias;
        assert_answer(
            &objects,
            "shop/web shop/svc/pay 443",
            code,
            "Ingress to pay.example.com",
        );
    }
}

#[test]
fn a_name_allows_nothing_without_dns_or_on_windows() {
    let list = example("saas-allow-list");
    assert_answer(&(node("") + &list), API, 0, "\"saas\"");
    assert_answer(
        &(node("kubernetes.io/os: windows") + &list),
        API,
        1,
        "on Windows such a peer allows nothing",
    );
    let rules = format!(
        "egress: [{{action: Accept, to: [{{domainNames: [api.example.com]}}]}}, {{action: Deny, to: [{EVERYWHERE}]}}]"
    );
    assert_answer(
        &guardrail("list", "Admin 1", &rules),
        API,
        1,
        "list keeps the pod from DNS",
    );
}

#[test]
fn it_follows_the_agents_beside_npm_and_in_each_mode() {
    let deny = guardrail("first", "Admin 5", &to_pods("Deny"));
    let accept = guardrail("first", "Admin 5", &to_pods("Accept")) + &policy("none", "Egress", "");
    for (labels, beside, guardrail, code, words) in [
        ("fairlead/mode: audit", "", &deny, 0, "only audits"),
        (
            "fairlead/mode: \"off\"",
            "",
            &deny,
            0,
            "denied by     Admin policy first",
        ),
        ("", NPM, &deny, 1, "denied by     Admin policy first"),
        ("", NPM, &accept, 1, "drops what NetworkPolicy denies"),
        (
            "fairlead/mode: audit",
            NPM,
            &deny,
            0,
            "Azure NPM ignores guardrails",
        ),
        (
            "kubernetes.io/os: windows",
            NPM,
            &deny,
            0,
            "stands by for Azure NPM",
        ),
    ] {
        assert_answer(
            &(node(labels) + beside + guardrail),
            "shop/web shop/db 5432",
            code,
            words,
        );
    }
}

#[test]
fn never_fails_where_a_guardrail_is_left_to_npm() {
    let assertions = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &assertions,
        "assertions: [{from: shop/web, neverReaches: shop/db}]",
    )
    .unwrap();
    let arguments = format!("test {} -f - -f tenants.yaml", assertions.path().display());
    let deny = guardrail("first", "Admin 5", &to_pods("Deny"));
    for (labels, beside, code) in [
        ("", NPM, 0),
        ("kubernetes.io/os: windows", "", 0),
        ("kubernetes.io/os: windows", NPM, 1),
        ("fairlead/mode: audit", NPM, 1),
    ] {
        let outcome = run_on(&arguments, node(labels) + beside + &deny);
        let is_noted = outcome.out.contains("on n1: policy is left to Azure NPM");
        assert_eq!(
            (outcome.code, is_noted),
            (code, code == 1),
            "{labels}: {outcome:?}"
        );
    }
}

#[test]
fn it_says_when_a_guardrail_reads_labels_that_the_input_lacks() {
    let objects = example("tenant-isolation")
        + "---\n{apiVersion: v1, kind: Pod, metadata: {name: app, namespace: new}}\n";
    assert_answer(
        &objects,
        "new/app shop/web 80",
        0,
        "the input has no Namespace new",
    );
    assert!(
        !explain(&objects, "shop/db shop/web 80")
            .out
            .contains("no Namespace")
    );
}

#[test]
fn a_deny_of_networks_is_not_missed_for_a_pod_with_no_address_yet() {
    let planned = "---\n{apiVersion: v1, kind: Pod, metadata: {name: new, namespace: bank}}\n";
    let deny = |cidr: &str| {
        let rules = format!("egress: [{{action: Deny, to: [{{networks: [{cidr}]}}]}}]");
        guardrail("fence", "Admin 1", &rules) + planned
    };
    let query = "shop/web bank/new 80";
    assert_answer(&deny("0.0.0.0/0"), query, 1, "policy fence");
    assert_answer(&deny("198.18.7.0/24"), query, 0, "gets one such as 198.18.7.0");
    assert!(!explain(&deny("192.0.2.0/24"), query).out.contains("guardrail"));
}
