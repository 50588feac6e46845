//! Values and flags that would have no effect beside the others.

use fairlead_testkit::{AgentSpec, ApiServer, Netns, repo_root, require};
use serde_json::json;

use super::helm::Helm;
use super::{FAIRLEAD, TAINT};

#[test]
fn audit_namespaces_are_refused_unless_they_can_take_effect() {
    let helm = require!(Helm::offline());
    helm.assert_refuses(
        &json!({"policy": {"auditNamespaces": ["shop"]}}),
        "needs policy.mode=audit",
    );
    // Neither the emergency switch nor an uninstall may be held up.
    helm.render(
        "--set policy.auditNamespaces={shop} --set uninstall.enabled=true",
        &json!({}),
    );
    for mode in ["audit", "off"] {
        let chart = helm.render(
            "",
            &json!({"policy": {"mode": mode, "auditNamespaces": ["shop"]}}),
        );
        assert!(chart.args("linux").contains(&"--audit-namespaces=shop"));
    }

    let netns = require!(Netns::new("flags"));
    let spec = AgentSpec::new(&netns, FAIRLEAD).manifests(repo_root().join("examples"));
    let refusal = spec.clone().flag("--audit-namespaces", "shop").startup_error();
    assert!(
        refusal.contains("--audit-namespaces needs --mode audit"),
        "{refusal}"
    );
    for list in ["Shop", "shop test", ""] {
        let refusal = spec
            .clone()
            .flag("--mode", "audit")
            .flag("--audit-namespaces", list)
            .startup_error();
        assert!(refusal.contains("a namespace's name"), "{refusal}");
    }
}

#[test]
fn a_value_that_the_chart_would_overrule_or_the_agent_refuse_is_refused() {
    let helm = require!(Helm::offline());
    for (values, words) in [
        (
            json!({"linux": {"podLabels": {"app.kubernetes.io/name": "other"}}}),
            "linux.podLabels",
        ),
        (
            json!({"windows": {"nodeSelector": {"kubernetes.io/os": "linux"}}}),
            "windows.nodeSelector",
        ),
        (
            json!({"startupTaint": {"key": TAINT}, "windows": {"roles": ["ipam"]}}),
            "policy in windows.roles",
        ),
    ] {
        helm.assert_refuses(&values, words);
    }
    helm.render(
        "",
        &json!({"linux": {"nodeSelector": {"kubernetes.io/os": "linux"}}}),
    );
}

#[test]
fn the_agent_warns_of_each_flag_that_has_no_effect() {
    let netns = require!(Netns::new("flags"));
    let spec = AgentSpec::new(&netns, FAIRLEAD).manifests(repo_root().join("examples"));
    let spec = spec
        .flag("--mode", "enforce")
        .flag("--audit-namespaces", "shop")
        .flag("--resync", "1s");
    let spec = spec
        .flag("--beside-npm", "enforce")
        .flag("--npm-grace", "1s")
        .flag("--ipam-grace", "1m");
    let agent = spec.start();
    agent.wait_ready();
    for words in [
        "--audit-namespaces: no effect without --mode audit",
        "--npm-grace: no effect without --beside-npm stand-by",
        "--dns-ip, --imds-ip: no effect without the snat role",
        "--ipam-grace: no effect without the ipam role",
        "--cni-bin-dir, --cni-conf-dir: no effect without --install-cni",
    ] {
        agent.wait_for_log(&["WARN", words]);
    }
    assert!(!agent.output().contains("--resync"));
}

#[test]
fn the_notes_list_each_value_that_has_no_effect() {
    let netns = require!(Netns::new("notes"));
    let api = require!(ApiServer::start(&netns));
    let helm = require!(Helm::on(&netns, &api.kubeconfig()));
    let notes = |values| {
        helm.apply("--dry-run=client", &values)
            .split_once("NOTES:")
            .unwrap()
            .1
            .to_owned()
    };
    assert!(!notes(json!({})).contains("WARNING"));
    // An upgrade can bring both along from the first release.
    let open = notes(json!({"cni": {"enabled": false}, "linux": {"allowToNode": ["all"]}}));
    for words in ["the CNI plugin is off on linux", "every port of their linux node"] {
        assert!(open.contains(words), "{open}");
    }
    assert!(!notes(json!({"linux": {"roles": ["snat"]}, "snat": {"iptables": "nft"}})).contains("no effect"));

    let listed = notes(json!({
        "policy": {"mode": "off", "auditNamespaces": ["shop"]},
        "cni": {"enabled": false, "exemptNamespaces": ["shop"]},
        "snat": {"iptables": "nft"},
        "ipam": {"grace": "5m"},
        "monitoring": {"podMonitor": {"interval": "10s"}, "prometheusRule": {"labels": {"a": "b"}}},
        "uninstall": {"keepSnat": true},
    })) + &notes(json!({
        "linux": {"roles": ["snat"], "allowToNode": ["all"]},
        "windows": {"roles": ["ipam"], "mode": "off"},
        "policy": {"mode": "audit"},
        "ipam": {"mountVarRun": true},
    }));
    for name in [
        "policy.auditNamespaces",
        "cni.exemptNamespaces",
        "snat.*",
        "ipam.*",
        "monitoring.podMonitor.*",
        "monitoring.prometheusRule.*",
        "uninstall.keepSnat",
        "linux.allowToNode",
        "windows.mode",
        "policy.*",
        "ipam.mountVarRun",
    ] {
        assert!(listed.contains(&format!("\n  {name} needs ")), "{name}: {listed}");
    }
}
