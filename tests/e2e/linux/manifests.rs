//! Random objects of the model, written out as the manifests that mean the same.

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule};
use fairlead_model::labels::{Labels, Operator, Selector};
use fairlead_model::pod::{Lifecycle, Namespace, PeerNode, Pod};
use fairlead_model::policy::{NetworkPolicy, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::Ports;
use serde_json::{Value, json};

use super::objects;

pub fn namespace(namespace: &Namespace) -> Value {
    objects::namespace(&namespace.name, labels(&namespace.labels))
}

pub fn pod(pod: &Pod) -> Value {
    // A name is unique only within its container.
    let containers = pod.named_ports.iter().enumerate().map(|(index, (port, number))| {
        let port = json!({"name": port.name, "protocol": port.protocol.name(), "containerPort": number});
        json!({"name": format!("c{index}"), "image": "none", "ports": [port]})
    });
    let containers = Value::from_iter(containers);
    let addresses: Vec<_> = pod.addresses.iter().map(|ip| json!({"ip": ip})).collect();
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "namespace": pod.name.namespace, "name": pod.name.name, "labels": labels(&pod.labels),
            "deletionTimestamp": (pod.lifecycle == Lifecycle::Terminating).then_some("2026-01-01T00:00:00Z"),
        },
        "spec": {"nodeName": pod.node, "hostNetwork": pod.host_network, "containers": containers},
        "status": {
            "phase": if pod.lifecycle == Lifecycle::Finished { "Succeeded" } else { "Running" },
            "podIPs": addresses,
        },
    })
}

/// `None` for one that isolates neither direction, which no manifest can say.
pub fn policy(policy: &NetworkPolicy) -> Option<Value> {
    let mut spec = json!({"podSelector": selector(&policy.pod_selector)});
    let mut types = Vec::new();
    for (name, peers_key, rules) in [
        ("Ingress", "from", &policy.rules.ingress),
        ("Egress", "to", &policy.rules.egress),
    ] {
        let Some(rules) = rules else { continue };
        types.push(name);
        spec[name.to_lowercase()] = rules.iter().filter_map(|each| rule(each, peers_key)).collect();
    }
    spec["policyTypes"] = (!types.is_empty()).then_some(types)?.into();
    let metadata = json!({"namespace": policy.name.namespace, "name": policy.name.name});
    Some(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec,
    }))
}

/// `None` for one that allows nothing: in a manifest, an empty list would mean "any".
fn rule(rule: &PolicyRule, peers_key: &str) -> Option<Value> {
    let peers: Vec<_> = rule.peers.iter().flatten().flat_map(peer).collect();
    let mut ports = Vec::new();
    if let Ports::Only(by_protocol) = &rule.ports {
        for (protocol, numbers) in by_protocol.iter() {
            let entries = numbers.ranges().map(|range| (*range.start(), *range.end()));
            ports.extend(
                entries.map(|(from, to)| json!({"protocol": protocol.name(), "port": from, "endPort": to})),
            );
        }
        let named = rule.named_ports.iter();
        ports.extend(named.map(|port| json!({"protocol": port.protocol.name(), "port": port.name})));
    }
    let allows_nothing =
        (rule.peers.is_some() && peers.is_empty()) || (rule.ports != Ports::Any && ports.is_empty());
    (!allows_nothing).then(|| json!({peers_key: peers, "ports": ports}))
}

fn peer(peer: &Peer) -> Vec<Value> {
    match peer {
        Peer::Block(addresses) => addresses
            .cidrs()
            .map(|cidr| objects::cidr(&cidr.to_string()))
            .collect(),
        Peer::Pods(query) => vec![pod_query(query)],
    }
}

pub fn node(node: &PeerNode) -> Value {
    let addresses = Vec::from_iter(node.addresses.iter().map(ToString::to_string));
    let addresses = Vec::from_iter(addresses.iter().map(String::as_str));
    let manifest = crate::windows::objects::node(&node.name, &addresses);
    objects::with(manifest, "metadata/labels", labels(&node.labels))
}

pub fn cluster_policy(policy: &ClusterNetworkPolicy) -> Value {
    let rules = |rules: &[ClusterRule], key| {
        Value::from_iter(rules.iter().filter_map(|rule| cluster_rule(rule, key)))
    };
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy",
        "metadata": {"name": policy.name.name},
        "spec": {
            "tier": format!("{:?}", policy.tier), "priority": policy.priority,
            "subject": {"pods": pod_query(&policy.subject)},
            "ingress": rules(&policy.rules.ingress, "from"), "egress": rules(&policy.rules.egress, "to"),
        },
    })
}

/// `None` for one that matches nothing. No name is looked up, so domain names are left out.
fn cluster_rule(rule: &ClusterRule, peers_key: &str) -> Option<Value> {
    let peer = |peer: &ClusterPeer| match peer {
        ClusterPeer::Pods(query) => vec![json!({"pods": pod_query(query)})],
        ClusterPeer::Networks(addresses) => {
            let cidrs = Vec::from_iter(addresses.cidrs().map(|cidr| cidr.to_string()));
            cidrs.chunks(25).map(|cidrs| json!({"networks": cidrs})).collect()
        }
        ClusterPeer::Nodes(nodes) => vec![json!({"nodes": selector(nodes)})],
        ClusterPeer::Domains(_) => Vec::new(),
    };
    let peers: Vec<_> = rule.peers.iter().flatten().flat_map(peer).collect();
    let mut manifest = json!({"action": rule.action.name(), peers_key: peers});
    if let Ports::Only(by_protocol) = &rule.ports {
        let mut protocols = Vec::from_iter(
            rule.named_ports
                .iter()
                .map(|name| json!({"destinationNamedPort": name})),
        );
        for (protocol, numbers) in by_protocol.iter() {
            protocols.extend(numbers.ranges().map(|range| {
                let port = match range.into_inner() {
                    (start, end) if start == end => json!({"number": start}),
                    (start, end) => json!({"range": {"start": start, "end": end}}),
                };
                json!({protocol.name().to_lowercase(): {"destinationPort": port}})
            }));
        }
        manifest["protocols"] = (!protocols.is_empty()).then_some(protocols)?.into();
    }
    (!peers.is_empty()).then_some(manifest)
}

/// A policy whose rules match no pod, and are enough for the agent to resolve its tier's order.
pub fn padding(tier: &str) -> Value {
    let absent = |number| json!({"namespaces": {"matchLabels": {"absent": format!("n{number}")}}});
    let peers = Value::from_iter((0..25).map(absent));
    let rules = |key: &str| vec![json!({"action": "Accept", key: peers}); 2];
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy",
        "metadata": {"name": tier.to_lowercase()},
        "spec": {"tier": tier, "priority": 1, "subject": {"namespaces": {}}, "ingress": rules("from"), "egress": rules("to")},
    })
}

fn pod_query(query: &PodQuery) -> Value {
    json!({"namespaceSelector": selector(&query.namespaces), "podSelector": selector(&query.pods)})
}

fn selector(selector: &Selector) -> Value {
    let expressions = selector.requirements().map(|requirement| {
        let (operator, values) = match &requirement.operator {
            Operator::In(values) => ("In", Some(&values[..])),
            Operator::NotIn(values) => ("NotIn", Some(&values[..])),
            Operator::Exists => ("Exists", None),
            Operator::DoesNotExist => ("DoesNotExist", None),
        };
        json!({"key": requirement.key, "operator": operator, "values": values})
    });
    json!({"matchExpressions": Value::from_iter(expressions)})
}

fn labels(labels: &Labels) -> Value {
    labels.iter().collect()
}
