//! The files of cases, as Kubernetes objects and expected verdicts.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::read_to_string;
use std::net::IpAddr;

use fairlead_model::ports::Protocol;
use fairlead_testkit::{MissingPrerequisite, upstream_data};
use flate2::read::GzDecoder;
use serde::Deserialize;
use serde_json::{Value, json};

/// The same cases, with IPv4 pods and with IPv6 pods.
pub const FILES: [&str; 2] = ["cases.json.gz", "cases-ipv6.json.gz"];

type Labels = BTreeMap<String, String>;

#[derive(Deserialize)]
pub struct Suite {
    /// The cluster before each case. It has no policy.
    pub start: Step,
    pub cases: Vec<Case>,
    /// Every pod has these, and each serves one port.
    containers: Vec<Value>,
}

#[derive(Deserialize)]
pub struct Case {
    pub description: String,
    pub steps: Vec<Step>,
}

/// A whole cluster. Its verdicts are one bit for each source pod, other pod and port, in that nesting.
#[derive(Deserialize)]
pub struct Step {
    namespaces: BTreeMap<String, Labels>,
    pub pods: Vec<Pod>,
    pub policies: Vec<Value>,
    egress: String,
    ingress: String,
    allowed: String,
}

#[derive(Deserialize)]
pub struct Pod {
    namespace: String,
    name: String,
    labels: Labels,
    pub node: String,
    pub ip: IpAddr,
}

pub struct Flow<'a> {
    pub from: &'a Pod,
    pub to: &'a Pod,
    pub protocol: Protocol,
    pub port: u16,
    pub expected: Verdicts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdicts {
    pub egress: bool,
    pub ingress: bool,
    pub allowed: bool,
}

impl Suite {
    pub fn load(file: &str) -> Result<Self, MissingPrerequisite> {
        let file = File::open(upstream_data(&format!("cyclonus/{file}"))?).unwrap();
        Ok(serde_json::from_str(&read_to_string(GzDecoder::new(file)).unwrap()).unwrap())
    }

    /// The step's namespaces, pods and policies, in that order.
    pub fn objects(&self, step: &Step) -> Vec<Value> {
        let namespaces = step.namespaces.iter().map(|(name, labels)| {
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        });
        let containers: Vec<_> = (self.containers.iter())
            .map(|container| json!({"name": container["name"], "image": "none", "ports": container["ports"]}))
            .collect();
        let pods = step.pods.iter().map(|pod| {
            json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"namespace": pod.namespace, "name": pod.name, "labels": pod.labels},
                "spec": {"nodeName": pod.node, "containers": containers},
                "status": {"phase": "Running", "podIP": pod.ip, "podIPs": [{"ip": pod.ip}]},
            })
        });
        let policies = step.policies.iter().map(|policy| {
            json!({
                "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
                "metadata": policy["metadata"], "spec": policy["spec"],
            })
        });
        namespaces.chain(pods).chain(policies).collect()
    }

    pub fn flows<'a>(&self, step: &'a Step) -> Vec<Flow<'a>> {
        let ports: Vec<(Protocol, u16)> = (self.containers.iter())
            .map(|container| &container["ports"][0])
            .map(|port| {
                let number = u16::deserialize(&port["containerPort"]).unwrap();
                (port["protocol"].as_str().unwrap().parse().unwrap(), number)
            })
            .collect();
        let mut flows = Vec::new();
        for from in &step.pods {
            for to in step.pods.iter().filter(|to| to.ip != from.ip) {
                for &(protocol, port) in &ports {
                    let bit = |bits: &str| bits.as_bytes()[flows.len()] == b'1';
                    let expected = Verdicts {
                        egress: bit(&step.egress),
                        ingress: bit(&step.ingress),
                        allowed: bit(&step.allowed),
                    };
                    flows.push(Flow {
                        from,
                        to,
                        protocol,
                        port,
                        expected,
                    });
                }
            }
        }
        assert_eq!(
            [&step.egress, &step.ingress, &step.allowed].map(String::len),
            [flows.len(); 3]
        );
        flows
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{} ({} on {})",
            self.namespace, self.name, self.ip, self.node
        )
    }
}

impl fmt::Display for Flow<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}, {}/{}", self.from, self.to, self.port, self.protocol)
    }
}
