//! One agent follows the definition as it is installed, replaced and deleted, with no restart.

use std::fs;

use fairlead_testkit::pods::{Host, Outcome, Probe, assert_answered, assert_dropped};
use fairlead_testkit::{Agent, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{Cluster, POLICIES};
use super::objects::*;
use crate::linux::fixture::{udp, wait_for_all};
use crate::linux::objects::{local, with};

#[test]
fn the_definition_may_be_absent_arrive_change_and_go() {
    let cluster = require!(Cluster::new());
    let api = &cluster.api;
    let web = cluster.fixture.pod(1);
    let forbidden = cluster.fixture.outside(1);
    let denied = udp(&web, &forbidden, 80);
    let allowed = udp(&web, &cluster.fixture.outside(2), 80);
    api.apply(&local("web", &web));

    // The list is forbidden, and only discovery shows that there is nothing to list.
    let agent = cluster.spec.start();
    cluster.wait_for_status(0, "default/web");
    cluster.wait_for_doctor("ok", "is not installed");
    assert_eq!(agent.metric("fairlead_source_errors_total"), Some(0.0));

    let definition = cluster.install("experimental");
    let rule = with(to("Deny", networks(&forbidden)), "name", "no-visits");
    let rules = json!({"egress": [on_udp(to("Pass", networks(&forbidden)), 53), rule]});
    api.apply(&guardrail("fence", "Admin", 1, rules));
    cluster.wait_for_status(1, "clusternetworkpolicies: the API server answered 403");
    assert!(agent.is_ready());
    assert_answered(&denied);
    cluster.wait_for_doctor("failure", "may not list or watch clusternetworkpolicies");
    assert!(cluster.compile().contains("so guardrails are left out"));

    cluster.grant(&["clusternetworkpolicies"]);
    wait_for_all(&denied, Outcome::Dropped);
    assert_answered(&allowed);
    cluster.wait_for_status(0, "cluster policies: 1");
    cluster.wait_for_doctor("ok", "experimental channel, and these credentials may read it");
    let compiled = cluster.compile();
    assert!(
        compiled.contains(&forbidden.addresses()[0].to_string()),
        "{compiled}"
    );
    assert!(!compiled.contains("ClusterNetworkPolicy"), "{compiled}");
    let line = agent.wait_for_log(&["denied", "no-visits"]);
    let logged = ["tier", "policies", "rule", "rule_name"].map(|key| line[key].clone());
    assert_eq!(logged, ["Admin", "fence", "egress[1]", "no-visits"]);

    follows_the_dns_service(&cluster, &agent);
    let by_node = follows_the_nodes(&cluster, &agent, &web);

    // Its `nodes` peer now reads as empty, with no event and no new generation. That Deny then denies all.
    cluster.install("standard");
    wait_for_all(&allowed, Outcome::Dropped);
    cluster.wait_for_status(
        1,
        "ClusterNetworkPolicy by-node: What cannot be read fails closed",
    );
    cluster.wait_for_doctor("ok", "standard channel");
    wait_for_metric(&agent, "fairlead_cluster_policies_invalid", 1.0);
    wait_until("an Event on the policy", TIMEOUT, || {
        api.list("/api/v1/namespaces/default/events").iter().any(|event| {
            event["reason"] == "InvalidPolicy"
                && event["involvedObject"]["kind"] == "ClusterNetworkPolicy"
                && event["involvedObject"]["uid"] == by_node["metadata"]["uid"]
        })
    });
    assert!(api.list(POLICIES).iter().all(|policy| policy["status"].is_null()));
    api.delete(&by_node);
    wait_for_all(&allowed, Outcome::Answered);

    keeps_its_rules_under_an_unknown_version(&cluster, &definition, &denied);

    api.delete(&definition);
    wait_for_all(&denied, Outcome::Answered);
    cluster.wait_for_status(0, "none needed");
    wait_for_metric(&agent, "fairlead_cluster_policies", 0.0);
}

fn follows_the_dns_service(cluster: &Cluster, agent: &Agent) {
    let service = cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "kube-system", "name": "kube-dns"},
        "spec": {"ports": [{"port": 53, "protocol": "UDP"}]},
    }));
    assert_eq!(
        agent.metric(r#"fairlead_source_age_seconds{resource="dns-service"}"#),
        None
    );
    let names = admin_egress("names", "Accept", json!({"domainNames": ["*.example.com"]}));
    cluster.api.apply(&names);
    let wait_until_saved = |text: &str| {
        wait_until(&format!("{text} to be saved"), TIMEOUT, || {
            let saved = fs::read_to_string(cluster.spec.state_dir().join("policy.json"));
            saved.unwrap().contains(text)
        });
    };
    wait_until_saved("*.example.com");
    // An agent that is not ready would keep a new node tainted, and stall a rolling update.
    cluster.wait_for_status(1, "dns-service: the API server answered 403");
    agent.wait_ready();

    cluster.set_guardrail_rights(true);
    wait_until_saved(&format!(r#""resolvers":[{}]"#, service["spec"]["clusterIP"]));
    cluster.api.delete(&names);
}

/// Returns a policy with a `nodes` peer, which it leaves in the cluster.
fn follows_the_nodes(cluster: &Cluster, agent: &Agent, web: &Host) -> Value {
    let api = &cluster.api;
    let other = cluster.fixture.outside(3);
    let probes = udp(web, &other, 80);
    let addresses = other
        .addresses()
        .iter()
        .map(|ip| json!({"type": "InternalIP", "address": ip}));
    let node = api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n2"}}));
    api.patch_status(&node, &json!({"addresses": addresses.collect::<Vec<_>>()}));
    assert_eq!(
        agent.metric(r#"fairlead_source_age_seconds{resource="peer-nodes"}"#),
        None
    );

    let policy = api.apply(&admin_egress(
        "by-node",
        "Deny",
        json!({"nodes": {"matchLabels": {"role": "vault"}}}),
    ));
    wait_for_metric(agent, "fairlead_node_watch_active", 1.0);
    for (role, outcome) in [("vault", Outcome::Dropped), ("worker", Outcome::Answered)] {
        api.patch(&node, &json!({"metadata": {"labels": {"role": role}}}));
        wait_for_all(&probes, outcome);
    }
    policy
}

fn keeps_its_rules_under_an_unknown_version(cluster: &Cluster, definition: &Value, denied: &[Probe]) {
    let known = &cluster.api.get(definition).unwrap()["spec"]["versions"][0];
    let unknown = with(with(known.clone(), "name", "v9"), "storage", false);
    let serve_known = |is_served| {
        let versions = [with(known.clone(), "served", is_served), unknown.clone()];
        cluster
            .api
            .patch(definition, &json!({"spec": {"versions": versions}}));
    };
    serve_known(false);
    cluster.wait_for_status(1, "served only as v9");
    cluster.wait_for_doctor("failure", "served only as v9");
    assert_dropped(denied);
    serve_known(true);
    cluster.wait_for_status(0, "cluster policies: 1");
    cluster.wait_for_doctor("warning", "also served as v9");
}

#[track_caller]
fn wait_for_metric(agent: &Agent, name: &str, value: f64) {
    wait_until(&format!("{name} to be {value}"), TIMEOUT, || {
        agent.metric(name) == Some(value)
    });
}
