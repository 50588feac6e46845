//! Builders for Kubernetes objects. Each pod is labelled `app` with its own name.

use serde_json::{Value, json};

pub const NODE_IP: &str = "198.18.0.1";
pub const WEB: &str = "198.18.1.6";
pub const DB: &str = "198.18.1.7";

/// The positive control where a policy allows nothing.
pub const NODE_IS_ALLOWED: &str = "allow in 198.18.0.1 80/tcp";
/// [`allow_http`] leads to these verdicts.
pub const HTTP_ONLY: [&str; 3] = [
    "allow in 192.0.2.1 80/tcp",
    "block in 192.0.2.1 81/tcp",
    "block in 198.51.100.1 80/tcp",
];

pub fn node(name: &str, addresses: &[&str]) -> Value {
    let addresses: Vec<_> = addresses
        .iter()
        .map(|ip| json!({"type": "InternalIP", "address": ip}))
        .collect();
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": {"addresses": addresses}})
}

pub fn namespace(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

/// A running pod on the agent's node. `name` may start with `namespace/`, here and below.
pub fn pod(name: &str, addresses: &[&str]) -> Value {
    let mut metadata = metadata(name);
    metadata["labels"] = json!({"app": metadata["name"]});
    let all: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": metadata,
        "spec": {"nodeName": "n1", "containers": [{"name": "main", "image": "none"}]},
        "status": {"phase": "Running", "podIP": addresses[0], "podIPs": all},
    })
}

/// A pod on another node, labelled `app`.
pub fn remote_pod(name: &str, app: &str, addresses: &[&str]) -> Value {
    let mut pod = pod(name, addresses);
    pod["spec"]["nodeName"] = "n2".into();
    pod["metadata"]["labels"]["app"] = app.into();
    pod
}

pub fn ingress(name: &str, app: &str, rules: Value) -> Value {
    policy(
        name,
        json!({"podSelector": selector(app), "policyTypes": ["Ingress"], "ingress": rules}),
    )
}

pub fn egress(name: &str, app: &str, rules: Value) -> Value {
    policy(
        name,
        json!({"podSelector": selector(app), "policyTypes": ["Egress"], "egress": rules}),
    )
}

/// Isolates `app` for ingress, and allows one peer on one TCP port.
pub fn allow(name: &str, app: &str, peer: Value, port: u16) -> Value {
    ingress(name, app, json!([{"from": [peer], "ports": [{"port": port}]}]))
}

pub fn allow_http(app: &str) -> Value {
    allow(&format!("{app}-http"), app, cidr("192.0.2.0/24"), 80)
}

/// Makes a policy select every pod in its namespace.
pub fn for_all(mut policy: Value) -> Value {
    policy["spec"]["podSelector"] = json!({});
    policy
}

pub fn deny_all() -> Value {
    policy(
        "deny-all",
        json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}),
    )
}

pub fn cidr(cidr: &str) -> Value {
    json!({"ipBlock": {"cidr": cidr}})
}

pub fn pods(app: &str) -> Value {
    json!({"podSelector": selector(app)})
}

/// A policy for `web` whose peer and port are both its own, so that it needs an ACL of its own.
pub fn unmergeable(index: u16) -> Value {
    allow(&format!("p{index}"), "web", lone_peer(index.into()), 2000 + index)
}

pub fn lone_peer(index: usize) -> Value {
    cidr(&format!("{}/32", lone_address(index)))
}

/// The `index`th address in 198.19.0.0/16 that touches no other, so that none can be merged.
pub fn lone_address(index: usize) -> String {
    format!("198.19.{}.{}", index / 128, index % 128 * 2)
}

fn policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(name), "spec": spec})
}

fn selector(app: &str) -> Value {
    json!({"matchLabels": {"app": app}})
}

fn metadata(name: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({"namespace": namespace, "name": name})
}
