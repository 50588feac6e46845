//! ClusterNetworkPolicies of 25 rules each, which all select the probe pods of a [`Load`].
//!
//! Many rules have the probes among their peers but another port, and many have [`OPEN_PORT`] but other peers.
//! None matches the probes on that port, so such a flow passes them all and is left to NetworkPolicy.

use serde_json::{Value, json};

use crate::load::{Load, OPEN_PORT};

/// The last rules accept the probes on this UDP port.
pub const ACCEPTED_PORT: u16 = 9000;
const RULES: usize = 25;
/// Only egress rules can have CIDRs.
const EGRESS_RULES: usize = 13;

/// All are in the Admin tier, since NetworkPolicy isolates the probes and so hides the Baseline tier.
pub fn policies(count: usize, load: Load) -> Vec<Value> {
    let policy = |index: usize| {
        let rule = |position: usize| {
            let is_egress = position < EGRESS_RULES;
            let is_last = index + 1 == count && [EGRESS_RULES, RULES].contains(&(position + 1));
            let (action, peer, protocols) = if is_last {
                ("Accept", probes(), Some(udp(ACCEPTED_PORT.into())))
            } else {
                rule(index * RULES + position, is_egress, load)
            };
            let mut rule = json!({"action": action, if is_egress { "to" } else { "from" }: [peer]});
            if let Some(protocol) = protocols {
                rule["protocols"] = json!([protocol]);
            }
            rule
        };
        json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy",
            "metadata": {"name": format!("guardrail-{index}")},
            "spec": {
                "tier": "Admin", "priority": index, "subject": probes(),
                "egress": Value::from_iter((0..EGRESS_RULES).map(rule)),
                "ingress": Value::from_iter((EGRESS_RULES..RULES).map(rule)),
            },
        })
    };
    (0..count).map(policy).collect()
}

/// The moduli share no factor, so every kind of peer meets every kind of port and every action.
fn rule(number: usize, is_egress: bool, load: Load) -> (&'static str, Value, Option<Value>) {
    let action = ["Accept", "Deny", "Pass"][number % 3];
    let own_port = 20_000 + number;
    if number.is_multiple_of(11) {
        let around_probes = json!({"networks": ["198.18.0.0/24"]});
        let peer = if is_egress && number.is_multiple_of(2) {
            around_probes
        } else {
            probes()
        };
        return (action, peer, Some(udp(own_port)));
    }
    let peer = match number % 4 {
        0 | 1 if is_egress => json!({"networks": [
            format!("203.0.113.{}/32", number % 251),
            format!("2001:db8:{number:x}::/48"),
        ]}),
        2 => namespace(&format!("ns-{}", number % load.namespaces)),
        _ => {
            json!({"pods": {"podSelector": {"matchLabels": {"app": format!("app-{}", number % load.policies)}}}})
        }
    };
    let range = json!({"start": usize::from(OPEN_PORT) - 1 - number % 13, "end": OPEN_PORT + 100});
    let protocol = match number % 7 {
        0..=2 => None,
        3 => Some(udp(OPEN_PORT.into())),
        4 => Some(json!({"udp": {"destinationPort": {"range": range}}})),
        5 => Some(json!({"tcp": {"destinationPort": {"number": 443}}})),
        _ => Some(udp(own_port)),
    };
    (action, peer, protocol)
}

fn probes() -> Value {
    namespace("probe")
}

fn namespace(name: &str) -> Value {
    json!({"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": name}}})
}

fn udp(port: usize) -> Value {
    json!({"udp": {"destinationPort": {"number": port}}})
}
