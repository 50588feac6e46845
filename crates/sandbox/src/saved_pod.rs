//! A pod as `bindings.json` and `ipam.json` hold it.

use std::collections::BTreeMap;

use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_model::{ObjectName, Uid};
use serde::{Deserialize, Serialize};

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedPod {
    namespace: String,
    name: String,
    uid: Uid,
    mirror_of: Option<Uid>,
    node: Option<String>,
    labels: BTreeMap<String, String>,
    ports: Vec<(String, Protocol, u16)>,
    host_network: bool,
    lifecycle: SavedLifecycle,
    created: i64,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedLifecycle {
    Active,
    Terminating,
    Finished,
}

impl SavedPod {
    pub fn new(pod: &Pod) -> Self {
        let port = |(port, number): &(PortName, u16)| (port.name.to_string(), port.protocol, *number);
        Self {
            namespace: pod.name.namespace.to_string(),
            name: pod.name.name.to_string(),
            uid: pod.uid.clone(),
            mirror_of: pod.mirror_of.clone(),
            node: pod.node.as_deref().map(Into::into),
            labels: pod
                .labels
                .iter()
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
            ports: pod.named_ports.iter().map(port).collect(),
            host_network: pod.host_network,
            lifecycle: match pod.lifecycle {
                Lifecycle::Active => SavedLifecycle::Active,
                Lifecycle::Terminating => SavedLifecycle::Terminating,
                Lifecycle::Finished => SavedLifecycle::Finished,
            },
            created: pod.created,
        }
    }

    pub fn into_pod(self) -> Pod {
        let port = |(name, protocol, number): (String, _, _)| {
            (
                PortName {
                    name: name.into(),
                    protocol,
                },
                number,
            )
        };
        Pod {
            uid: self.uid,
            name: ObjectName::new(&self.namespace, &self.name),
            labels: self.labels.into_iter().collect(),
            node: self.node.map(Into::into),
            addresses: Box::default(),
            host_addresses: Box::default(),
            named_ports: self.ports.into_iter().map(port).collect(),
            host_network: self.host_network,
            lifecycle: match self.lifecycle {
                SavedLifecycle::Active => Lifecycle::Active,
                SavedLifecycle::Terminating => Lifecycle::Terminating,
                SavedLifecycle::Finished => Lifecycle::Finished,
            },
            created: self.created,
            mirror_of: self.mirror_of,
            running_since: None,
            is_unreadable: false,
        }
    }
}
