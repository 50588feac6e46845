//! Policies of kinds that fairlead does not enforce. Definitions that accept any content stand in for
//! the other projects' own.

use std::fs;
use std::path::Path;

use fairlead_testkit::{ApiServer, Netns, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::{FAIRLEAD, Outcome, run_on};

const APP: &str = "{apiVersion: v1, kind: Pod, metadata: {name: api, namespace: shop}}
---
{apiVersion: v1, kind: Pod, metadata: {name: db, namespace: shop}}
---
";
const EXPLAIN: &str = "explain --from shop/api --to shop/db --port 80";

fn policy(api_version: &str, kind: &str, action: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "db", "namespace": "shop"}, "spec": {"action": action}})
}

fn cilium(action: &str) -> Value {
    policy("cilium.io/v2", "CiliumNetworkPolicy", action)
}

#[test]
fn a_cluster_network_policy_is_not_among_them() {
    let guardrail = json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": "db"},
        "spec": {"tier": "Admin", "priority": 0, "subject": {"namespaces": {}},
            "egress": [{"action": "Deny", "to": [{"networks": ["203.0.113.0/24"]}]}]},
    });
    let input = format!("{APP}{guardrail}");
    for command in [EXPLAIN, "matrix", "check"] {
        let json = run_on(&format!("{command} -f - -o json"), &input).json();
        assert_eq!(json["unsupportedPolicies"], json!([]), "{command}");
    }
    for input in [input, guardrail.to_string()] {
        let compiled = run_on("compile --target hns -f -", &input);
        assert!(
            compiled.out.contains("203.0.113.0/24") && !compiled.err.contains("ClusterNetworkPolicy"),
            "{compiled:?}"
        );
    }
}

#[test]
fn every_command_names_them_in_text_and_json() {
    for (group, kind, namespace) in [
        ("crd.antrea.io", "ClusterNetworkPolicy", None),
        ("policy.networking.k8s.io", "AdminNetworkPolicy", None),
        ("policy.networking.k8s.io", "BaselineAdminNetworkPolicy", None),
        ("cilium.io", "CiliumNetworkPolicy", Some("shop")),
        ("projectcalico.org", "NetworkPolicy", Some("shop")),
        ("crd.projectcalico.org", "GlobalNetworkPolicy", None),
        ("crd.antrea.io", "NetworkPolicy", Some("shop")),
    ] {
        let input = format!("{APP}{}", policy(&format!("{group}/v1"), kind, "Deny"));
        let name = format!(
            "{kind}.{group} {}db",
            if namespace.is_some() { "shop/" } else { "" }
        );
        let expected = json!([{"group": group, "kind": kind, "namespace": namespace, "name": "db"}]);
        for command in [
            EXPLAIN,
            "matrix",
            "check",
            "compile --target hns",
            "compile --target nftables",
        ] {
            let text = run_on(&format!("{command} -f -"), &input);
            // The rules that `compile` prints must stay loadable.
            let shown = if command.starts_with("compile") {
                &text.err
            } else {
                &text.out
            };
            assert!(text.code == 0 && shown.contains(&name), "{command}: {text:?}");
            let json = run_on(&format!("{command} -f - -o json"), &input).json();
            assert_eq!(json["unsupportedPolicies"], expected, "{command}");
        }
        let strict = run_on("check --strict -f -", &input);
        assert!(
            strict.code == 1 && strict.out.contains(":5: warning[unsupported-policy]"),
            "{strict:?}"
        );
    }
    let unrelated = format!("{APP}{}", policy("cilium.io/v2", "CiliumNode", "Deny"));
    let strict = run_on("check --strict -f - -o json", unrelated);
    assert_eq!(
        (strict.code, &strict.json()["unsupportedPolicies"]),
        (0, &json!([]))
    );
}

#[test]
fn they_are_found_in_typed_lists_and_without_a_name() {
    let items = json!([{"metadata": {"name": "a"}}, {"metadata": 7}]);
    let list =
        json!({"apiVersion": "projectcalico.org/v3", "kind": "GlobalNetworkPolicyList", "items": items});
    let drawn = run_on("matrix -f - -o mermaid", format!("{APP}{list}"));
    for name in ["a", "(unnamed)"] {
        let name = format!("GlobalNetworkPolicy.projectcalico.org {name}\n");
        assert!(drawn.code == 0 && drawn.err.contains(&name), "{drawn:?}");
    }
}

#[test]
fn diff_fails_when_one_is_added_removed_or_edited() {
    let old_file = tempfile::NamedTempFile::new().unwrap();
    let diff = |old: &str, new: &str, options: &str| {
        fs::write(&old_file, format!("{APP}{old}")).unwrap();
        run_on(
            &format!("diff {} - {options}", old_file.path().display()),
            format!("{APP}{new}"),
        )
    };
    let deny = cilium("Deny").to_string();
    let allow = cilium("Allow").to_string();
    for (old, new) in [("", &*deny), (&*deny, ""), (&*deny, &*allow)] {
        for (fail_on, code) in [("any", 1), ("opened", 1), ("closed", 1), ("none", 0)] {
            let outcome = diff(old, new, &format!("--fail-on {fail_on}"));
            assert!(
                outcome.code == code && outcome.out.contains("may have changed"),
                "{outcome:?}"
            );
        }
        assert_eq!(
            diff(old, new, "-o json").json()["changedUnsupportedPolicies"][0]["name"],
            "db"
        );
        assert!(
            diff(old, new, "-o markdown")
                .out
                .contains("- CiliumNetworkPolicy.cilium.io shop/db\n")
        );
    }
    let mut annotated = cilium("Deny");
    annotated["metadata"]["annotations"] = json!({"note": "reviewed"});
    let same = diff(&deny, &annotated.to_string(), "--fail-on any");
    assert!(
        same.code == 0 && same.out.contains("cilium.io shop/db"),
        "{same:?}"
    );
}

pub fn define(api: &ApiServer, api_version: &str, kind: &str, scope: &str) {
    let (group, version) = api_version.split_once('/').unwrap();
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    api.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
                 "versions": [{"name": version, "served": true, "storage": true, "schema": schema}]},
    }));
}

#[test]
fn a_cluster_is_searched_in_each_served_version_and_forbidden_is_not_none() {
    let netns = require!(Netns::new("unsupported"));
    let api = require!(ApiServer::start(&netns));
    api.create_namespace("shop", &[]);
    api.create_pod("shop/api", "n1", &[], &["198.18.0.5"]);
    api.create_pod("shop/db", "n1", &[], &["198.18.0.6"]);
    let groups = [
        "",
        "apps",
        "batch",
        "discovery.k8s.io",
        "networking.k8s.io",
        "admissionregistration.k8s.io",
    ];
    let reader = api.kubeconfig_for(
        "reader",
        json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["list"]}]),
    );
    let admin = api.kubeconfig();
    let run = |kubeconfig: &Path, arguments: &str, input: &str| {
        let mut command = netns.command(FAIRLEAD);
        command.env("KUBECONFIG", kubeconfig);
        Outcome::of(command, arguments, input.as_bytes())
    };
    let doctor = |kubeconfig: &Path| {
        let report = run(kubeconfig, "doctor -o json", "").json();
        let mut checks = report["checks"].as_array().unwrap().iter();
        checks
            .find(|check| check["name"] == "policy-kinds")
            .unwrap()
            .clone()
    };
    // A kind that is not installed takes no right.
    wait_until("the binding to take effect", TIMEOUT, || {
        run(&reader, "check --strict", "").code == 0
    });
    assert_eq!(doctor(&reader)["status"], "ok");

    let cluster_wide = [
        ("v1alpha1", "AdminNetworkPolicy"),
        ("v1alpha2", "BaselineAdminNetworkPolicy"),
    ];
    for (version, kind) in cluster_wide {
        let api_version = format!("policy.networking.k8s.io/{version}");
        define(&api, &api_version, kind, "Cluster");
        api.apply(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "db"}}));
    }
    define(&api, "cilium.io/v2", "CiliumNetworkPolicy", "Namespaced");
    // The server records these fields in `managedFields`, at the same depth.
    let mut deep = cilium("Deny");
    deep["spec"]["deep"] = (0..150).fold(json!(1), |inner, _| json!({"a": inner}));
    api.apply(&cilium("Deny"));
    let path = "/apis/cilium.io/v2/namespaces/shop/ciliumnetworkpolicies/db";
    assert_eq!(
        api.request("PATCH", path, "application/merge-patch+json", &deep)
            .status,
        200
    );

    let expected = json!([
        {"group": "cilium.io", "kind": "CiliumNetworkPolicy", "namespace": "shop", "name": "db"},
        {"group": "policy.networking.k8s.io", "kind": "AdminNetworkPolicy", "namespace": null, "name": "db"},
        {"group": "policy.networking.k8s.io", "kind": "BaselineAdminNetworkPolicy", "namespace": null, "name": "db"},
    ]);
    wait_until("discovery to show them all", TIMEOUT, || {
        run(&admin, "matrix -o json", "").json()["unsupportedPolicies"] == expected
    });
    for command in [
        EXPLAIN,
        "check",
        "compile --target hns",
        "diff cluster cluster",
        "doctor",
    ] {
        let json = run(&admin, &format!("{command} -o json"), "").json();
        assert_eq!(
            (&json["unsupportedPolicies"], &json["unlistedPolicyKinds"]),
            (&expected, &json!([])),
            "{command}"
        );
        let json = run(&reader, &format!("{command} -o json"), "").json();
        assert_eq!(
            json["unlistedPolicyKinds"].as_array().unwrap().len(),
            3,
            "{command}"
        );
    }
    let check = doctor(&admin);
    assert!(
        check["status"] == "failure" && check.to_string().contains("cilium.io shop/db"),
        "{check}"
    );
    assert_eq!(doctor(&reader)["status"], "warning");
    for (kubeconfig, words) in [(&admin, "cilium.io shop/db"), (&reader, "cannot tell")] {
        let strict = run(kubeconfig, "check --strict", "");
        assert!(strict.code == 1 && strict.out.contains(words), "{strict:?}");
        assert!(run(kubeconfig, EXPLAIN, "").out.contains(words));
        assert_eq!(run(kubeconfig, "diff cluster cluster", "").code, 0);
        assert_eq!(
            run(
                kubeconfig,
                "diff cluster cluster+- --fail-on opened",
                &cilium("Allow").to_string()
            )
            .code,
            1
        );
        assert_eq!(run(kubeconfig, "diff cluster - --fail-on opened", APP).code, 1);
    }

    let version = "policy.networking.k8s.io/v1alpha1";
    for number in 0..500 {
        api.apply(&json!({"apiVersion": version, "kind": "AdminNetworkPolicy", "metadata": {"name": format!("p{number}")}}));
    }
    let crowded = run(&admin, EXPLAIN, "").out;
    assert!(
        crowded.contains("and 482 more") && crowded.contains("only the first 500"),
        "{crowded}"
    );
}
