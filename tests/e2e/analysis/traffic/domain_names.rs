//! `suggest --domain-names`, beside guardrails, the real definition and real packets.

use fairlead_testkit::pods::{Outcome, Topology, assert_dropped};
use fairlead_testkit::{ApiServer, TIMEOUT, require, upstream_data, wait_until};
use serde_json::{Value, json};

use super::suggest::files;
use super::{Files, flow, record, with};
use crate::domain_names::fixture::{API, BACKEND_PORT, LONG_TTL, Node, allow_list};
use crate::guardrails::fixture::POLICIES;
use crate::linux::fixture::{tcp, udp, wait_for_all};
use crate::linux::objects::{labelled, local, namespace};

#[test]
fn guardrails_that_the_accept_overrides_or_that_skip_it_are_named() {
    let codes = |name: &str, priority: u16, action: &str| {
        let guardrail = json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": name},
            "spec": {"tier": "Admin", "priority": priority, "subject": {"namespaces": {}}, "egress": [
                {"action": action, "to": [{"networks": ["203.0.113.0/24"]}]},
            ]},
        });
        let result = files(&[guardrail], &[]).suggest("--domain-names -o json").json();
        let code = |warning: &Value| warning["code"].as_str().unwrap().to_owned();
        Vec::from_iter(result["warnings"].as_array().unwrap().iter().map(code)).join(" ")
    };
    assert_eq!(codes("zones", 999, "Deny"), "still-denied admin-accept");
    assert_eq!(codes("zones", 1000, "Deny"), "overrides-guardrail admin-accept");
    assert_eq!(
        codes("zones", 999, "Pass"),
        "still-denied name-skipped admin-accept"
    );
    assert_eq!(
        codes("shop.allow-old", 1000, "Accept"),
        "existing-policy admin-accept"
    );

    let own_resolver = flow("shop/api", "203.0.113.53", "53/udp");
    let printed = files(&[], &[own_resolver]).suggest("--domain-names");
    assert!(printed.err.contains("--trusted-resolvers"), "{printed:?}");
}

#[test]
fn the_api_server_stores_the_policies_and_only_the_recorded_name_works() {
    let definitions = require!(upstream_data("cnp/crds"));
    let mut node = require!(Node::new(Topology::Routed));
    let [recorded, moved, other] = [1, 2, 3].map(|number| node.fixture.outside(number));
    let ports = json!([{"name": "dns", "protocol": "UDP", "containerPort": BACKEND_PORT}]);
    let dns = with(
        local("kube-system/coredns", &node.coredns),
        "/metadata",
        "labels",
        json!({"k8s-app": "kube-dns"}),
    );
    let cluster = [
        namespace("shop", json!({})),
        labelled(local("shop/web", &node.web), "web"),
        with(
            dns,
            "/spec",
            "containers",
            json!([{"name": "main", "ports": ports}]),
        ),
    ];
    let server = format!("{API}@{}", recorded.addresses()[0]);
    let call = |port| with(flow("shop/web", &server, port), "/from", "kind", "Pod".into());
    let files = Files::new(
        &cluster,
        &record(&["443/tcp", "8000/tcp", "8001/tcp", "8002/tcp"].map(call)),
    );
    let printed = files.suggest("--domain-names");
    files.write("policies.yaml", &printed.out);
    let checked = files.run("check --strict -f DIR/cluster.yaml -f DIR/policies.yaml");
    assert_eq!((checked.code, &*checked.err), (0, ""), "{checked:?} {printed:?}");

    let api = require!(ApiServer::start(node.fixture.netns()));
    api.apply_yaml(&std::fs::read_to_string(definitions.join("experimental.yaml")).unwrap());
    api.create_namespace("shop", &[]);
    let written: Vec<Value> = serde_saphyr::from_str_multiple(&printed.out).unwrap();
    let strictly = format!("{POLICIES}?fieldValidation=Strict");
    wait_until("the ClusterNetworkPolicy to be stored", TIMEOUT, || {
        api.request("POST", &strictly, "application/json", &written[0])
            .status
            == 201
    });
    let mut stored = api.list(POLICIES);
    assert_eq!(stored[0]["spec"], written[0]["spec"]);
    stored.extend(written[1..].iter().map(|policy| api.apply(policy)));

    node.fixture.unstage(&allow_list(&[API]));
    node.fixture.unstage(&local("web", &node.web));
    node.apply(cluster.into_iter().chain(stored));
    node.look_up(&node.web, "other.example.com", LONG_TTL, &other);
    node.look_up(&node.web, API, LONG_TTL, &moved);
    wait_for_all(&tcp(&node.web, &moved, 443), Outcome::Answered);
    let denied = [
        tcp(&node.web, &other, 443),
        tcp(&node.web, &recorded, 443),
        udp(&node.web, &moved, 443),
    ];
    assert_dropped(&denied.concat());
}
