//! A node with a pool, from manifests.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use fairlead_testkit::cns::{Plugin, dynamic_container, network_config};
use fairlead_testkit::pods::{PodNetwork, Topology};
use fairlead_testkit::{
    Agent, AgentSpec, MissingPrerequisite, Netns, TIMEOUT, wait_until, write_then_rename,
};
use serde_json::{Value, json};

use crate::linux::objects::{node, with};

pub const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");

pub struct Fixture {
    pub network: PodNetwork,
    pub spec: AgentSpec,
    pub config: Value,
    plugin: Plugin,
}

impl Deref for Fixture {
    type Target = Plugin;

    fn deref(&self) -> &Plugin {
        &self.plugin
    }
}

impl Fixture {
    /// The pool is `198.18.0.N` for each of `hosts`.
    pub fn new(hosts: impl IntoIterator<Item = u8>) -> Result<Self, MissingPrerequisite> {
        Self::with_topology(Topology::Routed, &[dynamic_container(1, hosts)])
    }

    pub fn with_topology(topology: Topology, containers: &[Value]) -> Result<Self, MissingPrerequisite> {
        let network = PodNetwork::new(topology)?;
        let netns = network.node.netns();
        fs::create_dir(netns.dir().join("azure")).unwrap();
        let spec = AgentSpec::new(netns, FAIRLEAD).roles("ipam");
        let plugin = Plugin::new(netns);
        let fixture = Self {
            network,
            spec,
            config: network_config(containers),
            plugin,
        };
        fixture.write_manifests([]);
        Ok(fixture)
    }

    pub fn netns(&self) -> &Netns {
        self.network.node.netns()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.netns().dir().join(name)
    }

    pub fn flag(self, name: &str, value: &str) -> Self {
        Self {
            spec: self.spec.flag(name, value),
            ..self
        }
    }

    pub fn with_cns_config(self, mut config: Value) -> Self {
        let path = self.path("cns_config.json");
        config["ChannelMode"] = "CRD".into();
        config["EnableAsyncPodDelete"] = true.into();
        fs::write(&path, config.to_string()).unwrap();
        self.flag("--cns-config", path.to_str().unwrap())
    }

    pub fn managing_endpoints(self) -> Self {
        self.with_cns_config(json!({"ManageEndpointState": true}))
    }

    /// Writes these beside the NodeNetworkConfig and, unless they have one, the Node. It does not wait.
    pub fn write_manifests(&self, objects: impl IntoIterator<Item = Value>) {
        let mut items: Vec<_> = objects.into_iter().chain([self.config.clone()]).collect();
        if items.iter().all(|item| item["kind"] != "Node") {
            items.push(node());
        }
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        write_then_rename(self.path("cluster.json"), list.to_string());
    }

    pub fn launch(&self) -> Agent {
        self.spec.clone().manifests(self.path("cluster.json")).start()
    }

    pub fn start(&self) -> Agent {
        let agent = self.launch();
        agent.wait_ready();
        agent
    }

    pub fn read(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }
}

pub fn ips(hosts: impl IntoIterator<Item = u8>) -> BTreeSet<String> {
    hosts.into_iter().map(ip).collect()
}

pub fn ip(host: u8) -> String {
    format!("198.18.0.{host}")
}

/// A pod of this node in `shop`, labelled `app` with its name.
pub fn pod(name: &str, addresses: &[&str]) -> Value {
    let all: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    json!({"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": "n1"}, "status": {"podIPs": all},
        "metadata": {"namespace": "shop", "name": name, "uid": format!("uid-{name}"), "labels": {"app": name}}})
}

pub fn cns_pod() -> Value {
    with(
        with(pod("azure-cns-x7k2p", &[]), "spec/hostNetwork", true),
        "metadata",
        json!(
        {"namespace": "kube-system", "name": "azure-cns-x7k2p", "labels": {"k8s-app": "azure-cns"}}),
    )
}

#[track_caller]
pub fn wait_metric(agent: &Agent, name: &str, value: u32) {
    wait_until(&format!("{name} to be {value}"), TIMEOUT, || {
        agent.metric(name) == Some(value.into())
    });
}

pub fn addresses(state: &str) -> String {
    format!(r#"fairlead_ipam_addresses{{state="{state}"}}"#)
}

pub fn doubtful(kind: &str) -> String {
    format!(r#"fairlead_ipam_doubtful_addresses{{kind="{kind}"}}"#)
}

pub fn released(reason: &str) -> String {
    format!(r#"fairlead_ipam_released_addresses_total{{reason="{reason}"}}"#)
}

pub fn requests(result: &str) -> String {
    format!(r#"fairlead_ipam_requests_total{{result="{result}"}}"#)
}
