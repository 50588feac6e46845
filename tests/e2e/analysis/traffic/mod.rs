//! `suggest` and `diff --flows`, on records that the tests write.

mod domain_names;
mod files;
mod nodes;
mod peers;
mod random;
mod replay;
mod suggest;
mod workloads;

use std::fs;

use fairlead_manifests::{Purpose, Reader, Snapshot};
use fairlead_model::ports::Protocol;
use fairlead_policy_engine::{Cluster, Connection, Lookup, TrafficPeer, evaluate_after};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Outcome, run};

/// A directory of inputs. In arguments and in output, `DIR` stands for its path.
struct Files(TempDir);

impl Files {
    fn new(cluster: &[Value], record: &Value) -> Self {
        let files = Self(TempDir::new().unwrap());
        files.write("cluster.yaml", yaml(cluster));
        files.write("flows.json", record.to_string());
        files
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn run(&self, arguments: &str) -> Outcome {
        let path = self.0.path().to_str().unwrap();
        let Outcome { code, out, err } = run(arguments.replace("DIR", path).trim_end());
        Outcome {
            code,
            out: out.replace(path, "DIR"),
            err: err.replace(path, "DIR"),
        }
    }

    fn suggest(&self, options: &str) -> Outcome {
        self.run(&format!(
            "suggest -n shop -f DIR/cluster.yaml --flows DIR/flows.json {options}"
        ))
    }

    /// The cluster, with this YAML applied.
    fn applying(&self, policies: &str) -> Applied {
        let mut reader = Reader::new(Purpose::Analysis, None);
        reader.read_paths(&[self.0.path().join("cluster.yaml")]);
        reader.read_text("suggested", policies);
        Applied(reader.finish().unwrap())
    }
}

struct Applied(Snapshot);

impl Applied {
    /// An end is a pod as `namespace/name`, an address, or `name@address`.
    fn allows(&self, from: &str, to: &str, port: &str) -> bool {
        let Snapshot {
            namespaces,
            policies,
            cluster_policies,
            pods,
            ..
        } = &self.0;
        let cluster = Cluster::new(namespaces, policies).with_cluster_policies(cluster_policies);
        let (domain_name, to) = to
            .split_once('@')
            .map_or((None, to), |(name, to)| (Some(name), to));
        let peer = |end: &str| match end.parse() {
            Ok(address) => TrafficPeer::Outside(address),
            Err(_) => {
                let pod = pods.iter().find(|pod| pod.name.to_string() == end).expect(end);
                TrafficPeer::Pod(pod, pod.addresses.first().copied())
            }
        };
        let (number, protocol) = port.split_once('/').unwrap();
        let connection = Connection {
            from: peer(from),
            to: peer(to),
            protocol: protocol.to_uppercase().parse::<Protocol>().unwrap(),
            port: number.parse().unwrap(),
        };
        let lookup = Lookup {
            domain_name,
            ..Lookup::default()
        };
        evaluate_after(&cluster, &connection, lookup).allowed()
    }
}

fn yaml(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

fn metadata(name: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    json!({"namespace": namespace, "name": name})
}

/// The pod `WORKLOAD-SUFFIX` of a Deployment.
fn pod(workload: &str, suffix: &str, labels: Value) -> Value {
    let owner = json!({"kind": "Deployment", "name": metadata(workload)["name"], "controller": true});
    let mut metadata = metadata(&format!("{workload}-{suffix}"));
    metadata["labels"] = labels;
    metadata["labels"]["pod-template-hash"] = format!("h{suffix}").into();
    metadata["ownerReferences"] = json!([owner]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "main"}]}})
}

/// A workload as a manifest has it, with no pod.
fn manifest(kind: &str, name: &str, labels: Value) -> Value {
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main"}]}});
    let (version, spec) = match kind {
        "CronJob" => (
            "batch/v1",
            json!({"schedule": "@weekly", "jobTemplate": {"spec": {"template": template}}}),
        ),
        _ => (
            "apps/v1",
            json!({"selector": {"matchLabels": labels}, "template": template}),
        ),
    };
    json!({"apiVersion": version, "kind": kind, "metadata": metadata(name), "spec": spec})
}

/// The node `nN` at 192.0.2.N, whose pods are in 198.18.(N-1).0/24.
fn node(number: u8) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{number}")},
        "spec": {"podCIDR": format!("198.18.{}.0/24", number - 1)},
        "status": {"addresses": [{"type": "InternalIP", "address": format!("192.0.2.{number}")}]},
    })
}

/// A Service of `shop` for the pods with its name as their `app`.
fn service(app: &str, port: Value) -> Value {
    let spec = json!({"selector": {"app": app}, "ports": [port]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(&format!("shop/{app}")), "spec": spec})
}

fn policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(name), "spec": spec})
}

/// An allowed flow with only the keys that a record must have. An end is a Deployment, an address or `name@address`.
fn flow(from: &str, to: &str, port: &str) -> Value {
    let end = |end: &str| match end.rsplit_once('@') {
        Some((name, address)) => json!({"address": address, "name": name}),
        None if end.contains('/') => json!({"workload": end, "kind": "Deployment"}),
        None => json!({"address": end}),
    };
    json!({
        "from": end(from), "to": end(to), "port": port, "verdict": "allowed", "count": 3,
        "firstSeen": "2026-01-01T00:00:00Z", "lastSeen": "2026-01-08T00:00:00Z",
    })
}

fn with(mut object: Value, pointer: &str, key: &str, value: Value) -> Value {
    object.pointer_mut(pointer).unwrap()[key] = value;
    object
}

fn record(flows: &[Value]) -> Value {
    json!({"flows": flows, "lost": 0})
}

/// The pods `web-a`, `api-a`, `api-b` and `db-a` of `shop`, and the cluster's DNS, which listens on 5353.
fn shop() -> Vec<Value> {
    let dns = pod("kube-system/coredns", "a", json!({"k8s-app": "kube-dns"}));
    let ports = json!([{"name": "dns", "protocol": "UDP", "containerPort": 5353}]);
    let db = pod("shop/db", "a", json!({"app": "db"}));
    vec![
        pod("shop/web", "a", json!({"app": "web", "team": "blue"})),
        pod("shop/api", "a", json!({"app": "api", "version": "1"})),
        pod("shop/api", "b", json!({"app": "api", "version": "1"})),
        with(db, "", "status", json!({"podIP": "198.18.0.13"})),
        with(dns, "/spec/containers/0", "ports", ports),
    ]
}
