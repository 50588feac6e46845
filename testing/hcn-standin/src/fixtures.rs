//! Small objects for the unit tests.

use serde_json::{Value, json};

use crate::node::{ATTACHED_SHARING, Endpoint, Entry, Node, Policy};

pub const ENDPOINT: &str = "0000000e-aaaa-4bbb-8ccc-dddddddddddd";
pub const NETWORK: &str = "0000000f-aaaa-4bbb-8ccc-dddddddddddd";

/// A node with one endpoint, which holds `policies`.
pub fn node(policies: impl Into<Vec<Policy>>) -> Node {
    let mut node = Node::default();
    node.apply(&Entry::Endpoint(Endpoint {
        id: ENDPOINT.into(),
        name: "0a1b2c3d-eth0".into(),
        network: NETWORK.into(),
        state: ATTACHED_SHARING,
        addresses: vec![[198, 18, 1, 6].into()],
        policies: policies.into(),
        ..Endpoint::default()
    }));
    node
}

/// An inbound TCP Allow, with `fields` laid over it.
pub fn allow(fields: Value) -> Policy {
    let base = json!({"Action": "Allow", "Direction": "In", "Protocols": "6", "Priority": 1000});
    let mut policy = Policy::new("ACL", base);
    policy.settings.extend(Policy::new("ACL", fields).settings);
    policy
}

pub fn nat() -> Policy {
    Policy::new("OutBoundNAT", json!({"Exceptions": ["198.18.0.0/15"]}))
}

pub fn query(filter: Value) -> String {
    json!({"SchemaVersion": {"Major": 2, "Minor": 0}, "Filter": filter}).to_string()
}

pub fn request(request_type: &str, policies: Value) -> String {
    json!({"ResourceType": "Policy", "RequestType": request_type, "Settings": {"Policies": policies}})
        .to_string()
}
