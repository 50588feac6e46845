//! What HNS holds on one node, and the entries that change it.

use std::collections::BTreeMap;
use std::net::IpAddr;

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
    pub behaviour: Behaviour,
    pub faults: Vec<Fault>,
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
    Behaviour(Behaviour),
    Faults(Vec<Fault>),
    /// A call has begun, and a fault is holding it up.
    Stalled(Call),
    Finished(Finished),
}

impl Node {
    pub fn apply(&mut self, entry: &Entry) {
        match entry {
            Entry::Endpoint(endpoint) => drop(self.endpoints.insert(endpoint.id.clone(), endpoint.clone())),
            Entry::EndpointGone(id) => drop(self.endpoints.remove(id)),
            Entry::Network(network) => drop(self.networks.insert(network.id.clone(), network.clone())),
            Entry::Behaviour(behaviour) => self.behaviour = behaviour.clone(),
            Entry::Faults(faults) => self.faults = faults.clone(),
            Entry::Stalled(_) | Entry::Finished(_) => {}
        }
    }
}

impl Policy {
    pub fn new(kind: &str, settings: Value) -> Self {
        let Value::Object(settings) = settings else { panic!("settings are an object, not {settings}") };
        Self { kind: kind.to_owned(), settings }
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
