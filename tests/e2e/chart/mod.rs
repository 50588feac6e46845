//! The Helm chart: as it renders, against a real API server, and installed on a real node.

mod cluster;
mod cni;
mod helm;
mod ipam;
mod monitoring;
mod node;
mod pre_delete;
mod rendered;
mod unused;

use fairlead_testkit::{ApiServer, repo_root};
use serde_json::{Value, json};

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");
const TAINT: &str = "fairlead/not-ready";

fn read(path: &str) -> String {
    std::fs::read_to_string(repo_root().join(path)).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn texts(list: &Value) -> Vec<&str> {
    items(list).iter().map(|item| item.as_str().unwrap()).collect()
}

/// A stand-in for another project's CustomResourceDefinition. It accepts any content.
pub fn define(api: &ApiServer, group: &str, version: &str, kind: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    api.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
    }));
}

/// Publishes the example NodeNetworkConfig, for the node `n1` at this address and pods in 198.18.0.0/16.
fn publish_network_config(api: &ApiServer, node_ip: &str) {
    define(api, "acn.azure.com", "v1alpha", "NodeNetworkConfig");
    api.apply_yaml(&read("examples/node-network-config.yaml").replace("198.51.100.4", node_ip));
}
