//! Services and DNS, as a node follows them.

use serde_json::{Value, json};

use super::{fixture, run_on};

const ADMITTED: &str = "203.0.113.9";
const STRANGER: &str = "198.51.100.9";
const SECOND_NODE: &str = "---
{apiVersion: v1, kind: Node, metadata: {name: n2}, status: {addresses: [{type: InternalIP, address: 198.18.0.2}]}}";

#[track_caller]
fn assert_answer(input: &str, from: &str, to: &str, code: i32, words: &str) {
    let answer = run_on(&format!("explain -f - --from {from} --to {to}"), input);
    assert!(
        answer.code == code && format!("{}{}", answer.out, answer.err).contains(words),
        "{from} to {to}: {answer:?}"
    );
}

#[test]
fn every_way_in_is_followed_to_the_pod() {
    let input = fixture("services.yaml");
    for to in [
        "192.0.2.50",
        "192.0.2.51 --port 80",
        "198.18.0.1 --port 30080",
        "198.18.0.1 --port 8888",
        "svc/alias",
    ] {
        for (from, code) in [("client", 0), (ADMITTED, 0), (STRANGER, 1)] {
            assert_answer(&input, from, to, code, "its pods' port 8080/tcp");
        }
    }
    assert_answer(
        &input,
        STRANGER,
        "198.18.0.1 --port 30080/udp",
        0,
        "Ingress to node n1",
    );
    assert_answer(&input, STRANGER, "192.0.2.50 --port 81", 2, "80/tcp");
}

#[test]
fn a_pod_sees_the_node_that_took_the_connection_unless_the_traffic_policy_is_local() {
    let cluster = fixture("services.yaml") + SECOND_NODE;
    assert_answer(&cluster, ADMITTED, "198.18.0.1 --port 30080", 0, "NodePort");
    assert_answer(
        &cluster,
        ADMITTED,
        "198.18.0.2 --port 30080",
        1,
        "come from node n2",
    );
    assert_answer(&cluster, ADMITTED, "192.0.2.50", 1, "Partly denied");
    assert_answer(&cluster, "client", "192.0.2.50", 0, "external address");
    assert_answer(
        &cluster,
        "client",
        "198.18.0.2 --port 30080",
        1,
        "see node n2 (198.18.0.2) on port 30080",
    );
    // Admitting the nodes admits everyone who comes through one.
    let open_to_nodes = cluster.replacen("203.0.113.0/24", "198.18.0.0/24", 1);
    assert_answer(
        &open_to_nodes,
        STRANGER,
        "198.18.0.2 --port 30080",
        0,
        "come from node n2",
    );

    let local = cluster.replace("Policy: Cluster", "Policy: Local");
    assert_answer(&local, ADMITTED, "192.0.2.50", 0, "Allowed");
    assert_answer(&local, STRANGER, "192.0.2.50", 1, "Denied");
    assert_answer(
        &local,
        ADMITTED,
        "198.18.0.2 --port 30080",
        2,
        "none of its pods is on that node",
    );
}

#[test]
fn services_that_translate_nothing_or_select_nothing_are_followed_too() {
    let input = fixture("services.yaml");
    for (to, code, words) in [
        ("svc/headless", 1, "on port 80/tcp"),
        ("svc/headless --port 8080", 0, "default/web"),
        ("svc/portless --port 8080", 0, "default/web"),
        ("svc/portless --port 80", 1, "default/web"),
        ("svc/far --port 5432", 0, "Ingress to db.example.test"),
        ("svc/far --port 80", 1, "Ingress to db.example.test"),
        ("svc/far --port 6443", 2, "only if it lies in 203.0.113.0/24"),
        ("default/svc/kubernetes", 0, "Ingress to 203.0.113.1"),
        ("svc/legacy", 1, "port 6443/tcp"),
    ] {
        assert_answer(&input, "client", to, code, words);
    }
    let looping = input.replace("front.default.svc", "alias.default.svc");
    assert_answer(&looping, "client", "svc/alias", 2, "back to itself");
}

#[test]
fn no_dns_agrees_with_explain() {
    let client = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "status": {"podIP": "198.18.1.3"}});
    let system =
        |name: &str| json!({"name": name, "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}});
    let server = json!({"apiVersion": "v1", "kind": "Pod", "metadata": system("coredns"), "status": {"podIP": "198.18.1.53"}});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": system("kube-dns"), "spec": {
        "clusterIP": "198.19.0.10", "selector": {"k8s-app": "kube-dns"},
        "ports": [{"port": 53, "protocol": "UDP", "targetPort": 1053}]}});
    let policy = |metadata: Value, spec: Value| json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec});
    let allowing = |peer: &Value, port: u16| {
        policy(
            json!({"name": "p"}),
            json!({"egress": [{"to": [peer], "ports": [{"port": port, "protocol": "UDP"}]}]}),
        )
    };
    let warns = |input: &str| run_on("check -f -", input).out.contains("[no-dns]");
    let anywhere = json!({"namespaceSelector": {}});
    let own_namespace = json!({"podSelector": {"matchLabels": {"k8s-app": "kube-dns"}}});
    let cluster_ip = json!({"ipBlock": {"cidr": "198.19.0.10/32"}});
    for (policy, works) in [
        (allowing(&anywhere, 1053), true),
        (
            allowing(&json!({"ipBlock": {"cidr": "198.18.1.0/24"}}), 1053),
            true,
        ),
        (allowing(&anywhere, 53), false),
        (allowing(&own_namespace, 1053), false),
        (allowing(&cluster_ip, 53), false),
        (policy(system("deny"), json!({})), false),
        (
            policy(system("admit"), json!({"ingress": [{"from": [anywhere]}]})),
            true,
        ),
    ] {
        let input = format!("{client}{server}{service}{policy}");
        assert_answer(&input, "client", "198.19.0.10", i32::from(!works), "1053/udp");
        assert_eq!(warns(&input), !works, "{policy}");
    }
    // Without the DNS pods, only peers that cannot be those are reported.
    for (peer, works) in [(anywhere, true), (own_namespace, false), (cluster_ip, false)] {
        assert_eq!(
            warns(&format!("{client}{service}{}", allowing(&peer, 53))),
            !works,
            "{peer}"
        );
    }
}
