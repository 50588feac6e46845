//! What HNS holds on one node, and the entries that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::call::{Call, Finished};
use crate::faults::{Behaviour, Fault};

pub const CREATED: u32 = 1;
pub const ATTACHED: u32 = 2;
pub const ATTACHED_SHARING: u32 = 3;
pub const DETACHED: u32 = 4;

/// Objects are keyed by their GUID, in lower case.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub endpoints: BTreeMap<String, Endpoint>,
    pub networks: BTreeMap<String, Network>,
    pub load_balancers: BTreeMap<String, LoadBalancer>,
    pub behaviour: Behaviour,
    pub faults: Vec<Fault>,
    /// The layouts of the networks that were created through the DLL.
    pub(crate) layouts: BTreeMap<String, Layout>,
    pub(crate) entries_applied: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: String,
    pub name: String,
    pub network: String,
    /// The sandbox's GUID, which all NICs of a pod share.
    pub namespace: Option<String>,
    pub state: u32,
    pub remote: bool,
    pub addresses: Vec<IpAddr>,
    pub policies: Vec<Policy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub id: String,
    pub name: String,
    pub policies: Vec<Policy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadBalancer {
    pub id: String,
    /// A NodePort's has none.
    pub frontend: Option<IpAddr>,
    pub direct_server_return: bool,
    /// The frontend is an external address of its Service.
    pub external: bool,
}

/// A network's type and addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub kind: String,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    #[serde(rename = "Type")]
    pub kind: String,
    #[serde(rename = "Settings", default)]
    pub settings: Map<String, Value>,
}

/// One line of the journal. The node is the sum of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Endpoint(Endpoint),
    EndpointGone(String),
    Network(Network),
    NetworkCreated(Network, Layout),
    /// The network is deleted, and its endpoints with it.
    NetworkGone(String),
    /// These replace all others.
    LoadBalancers(Vec<LoadBalancer>),
    Behaviour(Behaviour),
    Faults(Vec<Fault>),
    /// A call has begun, and a fault is holding it up.
    Stalled(Call),
    Finished(Finished),
}

impl Node {
    pub fn apply(&mut self, entry: &Entry) {
        self.entries_applied += 1;
        match entry {
            Entry::Endpoint(endpoint) => drop(self.endpoints.insert(endpoint.id.clone(), endpoint.clone())),
            Entry::EndpointGone(id) => drop(self.endpoints.remove(id)),
            Entry::Network(network) => drop(self.networks.insert(network.id.clone(), network.clone())),
            Entry::NetworkCreated(network, layout) => {
                self.networks.insert(network.id.clone(), network.clone());
                self.layouts.insert(network.id.clone(), layout.clone());
            }
            Entry::NetworkGone(id) => {
                self.networks.remove(id);
                self.endpoints.retain(|_, endpoint| endpoint.network != *id);
            }
            Entry::LoadBalancers(all) => {
                self.load_balancers = all.iter().map(|one| (one.id.clone(), one.clone())).collect();
            }
            Entry::Behaviour(behaviour) => self.behaviour = behaviour.clone(),
            Entry::Faults(faults) => self.faults = faults.clone(),
            Entry::Stalled(_) | Entry::Finished(_) => {}
        }
    }

    /// A namespace exists here for as long as it has an endpoint.
    pub(crate) fn namespaces(&self) -> BTreeSet<&String> {
        self.endpoints
            .values()
            .flat_map(|endpoint| &endpoint.namespace)
            .collect()
    }

    /// A network that a test has put there is like Azure's.
    pub(crate) fn layout(&self, network: &str) -> Layout {
        self.layouts.get(network).cloned().unwrap_or_else(|| Layout {
            kind: "L2Bridge".into(),
            subnet: Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 16),
            gateway: Ipv4Addr::new(198, 18, 0, 1),
        })
    }
}

impl Policy {
    pub fn new(kind: &str, settings: Value) -> Self {
        let Value::Object(settings) = settings else {
            panic!("settings are an object, not {settings}")
        };
        Self {
            kind: kind.to_owned(),
            settings,
        }
    }

    pub fn is_acl(&self) -> bool {
        self.kind == "ACL"
    }

    /// A string setting. To HNS, absent and empty are the same.
    pub fn text(&self, key: &str) -> &str {
        self.settings.get(key).and_then(Value::as_str).unwrap_or_default()
    }

    /// The items of a comma-separated setting.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        let text = self.text(key);
        text.split(',').filter(move |_| !text.is_empty())
    }
}
