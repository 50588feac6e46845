//! Builders for ClusterNetworkPolicy.

use fairlead_testkit::pods::Host;
use serde_json::{Value, json};

/// A policy for the pods of `default`. `rules` has the keys `ingress` and `egress`.
pub fn guardrail(name: &str, tier: &str, priority: u16, rules: Value) -> Value {
    let mut spec = rules;
    spec["tier"] = tier.into();
    spec["priority"] = priority.into();
    spec["subject"] = namespaces("kubernetes.io/metadata.name", "default");
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy",
        "metadata": {"name": name}, "spec": spec,
    })
}

/// An Admin policy with one egress rule.
pub fn admin_egress(name: &str, action: &str, peer: Value) -> Value {
    guardrail(name, "Admin", 10, json!({"egress": [to(action, peer)]}))
}

pub fn to(action: &str, peer: Value) -> Value {
    json!({"action": action, "to": [peer]})
}

pub fn on_udp(mut rule: Value, port: u16) -> Value {
    rule["protocols"] = json!([{"udp": {"destinationPort": {"number": port}}}]);
    rule
}

/// A subject or a peer.
pub fn namespaces(key: &str, value: &str) -> Value {
    json!({"namespaces": {"matchLabels": {key: value}}})
}

pub fn networks(host: &Host) -> Value {
    let cidrs = host
        .addresses()
        .iter()
        .map(|ip| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 }));
    json!({"networks": cidrs.collect::<Vec<_>>()})
}
