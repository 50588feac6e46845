//! Peers whose recorded address or port is not the one that they will have next time, or that were never wanted.

use serde_json::{Value, json};

use super::suggest::{assert_warns, files};
use super::{Files, flow, node, service, with};

/// Each case is the client, the server, the port and whether the suggestion allows them.
#[track_caller]
pub fn assert_allows(files: &Files, cases: &[(&str, &str, &str, bool)]) {
    let printed = files.suggest("");
    assert_eq!(printed.code, 0, "{printed:?}");
    let applied = files.applying(&printed.out);
    for (from, to, port, expected) in cases {
        assert_eq!(
            applied.allows(from, to, port),
            *expected,
            "{from} {to} {port}\n{}",
            printed.out
        );
    }
}

fn node_port(policy: &str) -> Vec<Value> {
    let service = service("web", json!({"port": 80, "nodePort": 30080}));
    let service = with(service, "/spec", "externalTrafficPolicy", policy.into());
    vec![
        node(1),
        node(2),
        node(3),
        with(service, "/spec", "type", "NodePort".into()),
    ]
}

#[test]
fn a_client_of_a_node_port_gets_in_through_any_node() {
    let web = "shop/web-a";
    let direct = files(&node_port("Cluster"), &[]);
    assert_allows(
        &direct,
        &[
            ("192.0.2.3", web, "80/tcp", true),
            ("203.0.113.1", web, "80/tcp", false),
        ],
    );
    assert_warns(&direct, "wider-addresses", "any client of the Service shop/web");
    assert_allows(
        &files(&node_port("Local"), &[]),
        &[
            ("198.51.100.7", web, "80/tcp", true),
            ("192.0.2.3", web, "80/tcp", false),
        ],
    );

    // The second node masqueraded a client to its tunnel's address.
    let hidden = files(&node_port("Cluster"), &[flow("198.18.1.0", "shop/web", "80/tcp")]);
    assert_allows(
        &hidden,
        &[
            ("198.18.2.0", web, "80/tcp", true),
            ("203.0.113.1", web, "80/tcp", true),
            ("203.0.113.1", web, "81/tcp", false),
            ("198.18.2.7", web, "80/tcp", false),
            ("10.0.0.1", web, "80/tcp", false),
        ],
    );
    assert_warns(&hidden, "wider-addresses", "nodes hid some");
}

#[test]
fn a_node_alone_opens_a_load_balancer_to_no_other_address() {
    let service = with(
        service("api", json!({"port": 81})),
        "/spec",
        "type",
        "LoadBalancer".into(),
    );
    let flows = ["192.0.2.2", "10.0.0.1"].map(|client| flow(client, "shop/api", "81/tcp"));
    let files = files(&[node(1), node(2), node(3), service], &flows);
    let api = "shop/api-a";
    assert_allows(
        &files,
        &[
            ("192.0.2.3", api, "81/tcp", true),
            ("10.0.0.1", api, "81/tcp", true),
            ("10.0.0.2", api, "81/tcp", false),
            ("203.0.113.1", api, "81/tcp", false),
        ],
    );
    assert_warns(
        &files,
        "wider-addresses",
        "masqueraded clients of the Service shop/api",
    );
}

#[test]
fn a_webhook_is_reached_from_any_node_and_an_unused_service_is_named() {
    let webhook = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "orders"},
        "webhooks": [{"name": "orders.example.com", "clientConfig": {"service": {"namespace": "shop", "name": "api"}}}],
    });
    let objects = [
        node(1),
        node(2),
        webhook,
        service("api", json!({"port": 443, "targetPort": 9443})),
    ];
    let from_own_node = |port| with(flow("192.0.2.1", "shop/api", port), "", "exempt", true.into());
    assert_allows(
        &files(&objects, &["9443/tcp", "8081/tcp"].map(from_own_node)),
        &[
            ("192.0.2.2", "shop/api-a", "9443/tcp", true),
            ("192.0.2.2", "shop/api-a", "8081/tcp", false),
        ],
    );
    assert_warns(
        &files(&objects, &[]),
        "unused-service",
        "webhook's Service shop/api leads to Deployment shop/api on 9443/tcp",
    );
}

#[test]
fn a_scan_opens_nothing_that_is_not_published() {
    let scan = |from, to| (70..100).map(move |port| flow(from, to, &format!("{port}/tcp")));
    let mut flows = Vec::from_iter(scan("203.0.113.66", "shop/web").chain(scan("shop/web", "shop/db")));
    flows.push(flow("203.0.113.66", "shop/db", "5432/tcp"));
    let files = files(&node_port("Local"), &flows);
    assert_allows(
        &files,
        &[
            ("203.0.113.66", "shop/web-a", "80/tcp", true),
            ("203.0.113.66", "shop/web-a", "81/tcp", false),
            ("203.0.113.66", "shop/db-a", "5432/tcp", false),
            ("shop/web-a", "shop/db-a", "99/tcp", true),
            ("shop/web-a", "shop/db-a", "100/tcp", false),
        ],
    );
    assert_warns(
        &files,
        "left-out",
        "and 25 more is not admitted: the client tried so many ports",
    );
    assert_warns(&files, "many-ports", "on 30 ports");
    assert!(files.suggest("").out.contains("- port: 70\n      endPort: 99\n"));
}

#[test]
fn random_ports_become_the_ephemeral_range() {
    let on = |to, ports: [u16; 5]| ports.map(|port| flow("shop/api", to, &format!("{port}/tcp")));
    let random = on("shop/api", [33017, 38400, 41999, 45102, 60001]);
    let fixed = on("shop/db", [50051, 50052, 50053, 50054, 50055]);
    let files = files(&[], &[random, fixed].concat());
    assert_allows(
        &files,
        &[
            ("shop/api-a", "shop/api-b", "52000/tcp", true),
            ("shop/api-a", "shop/api-b", "52000/udp", false),
            ("shop/api-a", "shop/api-b", "32767/tcp", false),
            ("shop/api-a", "shop/db-a", "52000/tcp", false),
        ],
    );
    assert_warns(
        &files,
        "wider-ports",
        "Deployment api on every port from 32768 up",
    );
}

#[test]
fn an_address_that_may_be_a_pods_is_named() {
    let flows = [flow("shop/api", "10.244.1.7", "6379/tcp")];
    assert_warns(&files(&[], &flows), "unknown-address", "10.244.1.7");
    assert!(!files(&[node(1)], &flows).suggest("").err.contains("10.244.1.7"));
}

#[test]
fn a_node_local_cache_is_not_taken_for_every_node() {
    let cache = json!({"node": "n1", "address": "169.254.20.10"});
    let files = files(
        &[node(1), node(2)],
        &[with(flow("shop/db", "", "53/udp"), "", "to", cache)],
    );
    assert_allows(
        &files,
        &[
            ("shop/db-a", "169.254.20.10", "53/tcp", true),
            ("shop/db-a", "192.0.2.2", "53/udp", false),
        ],
    );
}
