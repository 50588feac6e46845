//! Kubernetes objects for the hosts of a pod network. Each pod is labelled `app` with its own name.

use fairlead_testkit::pods::{Host, NODE_V4, NODE_V6};
use serde_json::{Value, json};

use crate::windows::objects as common;
pub use crate::windows::objects::{allow, cidr, deny_all, egress, for_all, ingress, namespace, pods};

pub fn node() -> Value {
    common::node("n1", &[&NODE_V4.to_string(), &NODE_V6.to_string()])
}

/// A running pod on the agent's node. `name` may start with `namespace/`.
pub fn local(name: &str, host: &Host) -> Value {
    let addresses: Vec<_> = host.addresses().iter().map(ToString::to_string).collect();
    common::pod(name, &addresses.iter().map(String::as_str).collect::<Vec<_>>())
}

pub fn remote(name: &str, host: &Host) -> Value {
    with(local(name, host), "spec/nodeName", "n2")
}

/// Sets the field at a path such as `spec/nodeName`.
pub fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    *path.split('/').fold(&mut object, |parent, key| &mut parent[key]) = value.into();
    object
}

pub fn labelled(pod: Value, app: &str) -> Value {
    with(pod, "metadata/labels/app", app)
}

pub fn except(cidr: &str, except: &[&str]) -> Value {
    json!({"ipBlock": {"cidr": cidr, "except": except}})
}

/// One port number in each of TCP, UDP and SCTP.
pub fn in_every_protocol(port: u16) -> Value {
    ["TCP", "UDP", "SCTP"]
        .map(|protocol| json!({"protocol": protocol, "port": port}))
        .into_iter()
        .collect()
}

/// Both halves of what lets `client` call `server` on one port. It isolates them in those directions.
pub fn link(client: &str, server: &str, port: u16) -> [Value; 2] {
    let name = format!("{client}-{server}-{port}");
    let ports = in_every_protocol(port);
    [
        egress(
            &format!("{name}-out"),
            client,
            json!([{"to": [pods(server)], "ports": ports}]),
        ),
        ingress(
            &format!("{name}-in"),
            server,
            json!([{"from": [pods(client)], "ports": ports}]),
        ),
    ]
}
