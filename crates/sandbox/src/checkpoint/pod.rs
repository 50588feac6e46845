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
    uid: String,
    mirror_of: Option<String>,
    node: Option<String>,
    labels: BTreeMap<String, String>,
    ports: Vec<(String, SavedProtocol, u16)>,
    host_network: bool,
    lifecycle: SavedLifecycle,
    created: i64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    unreadable: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum SavedProtocol {
    Tcp,
    Udp,
    Sctp,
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
        let port = |(port, number): &(PortName, u16)| {
            let protocol = match port.protocol {
                Protocol::Tcp => SavedProtocol::Tcp,
                Protocol::Udp => SavedProtocol::Udp,
                Protocol::Sctp => SavedProtocol::Sctp,
            };
            (port.name.to_string(), protocol, *number)
        };
        Self {
            namespace: pod.name.namespace.to_string(),
            name: pod.name.name.to_string(),
            uid: pod.uid.to_string(),
            mirror_of: pod.mirror_of.as_ref().map(ToString::to_string),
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
            unreadable: pod.is_unreadable,
        }
    }

    pub fn into_pod(self) -> Pod {
        let port = |(name, protocol, number): (String, _, _)| {
            let protocol = match protocol {
                SavedProtocol::Tcp => Protocol::Tcp,
                SavedProtocol::Udp => Protocol::Udp,
                SavedProtocol::Sctp => Protocol::Sctp,
            };
            (
                PortName {
                    name: name.into(),
                    protocol,
                },
                number,
            )
        };
        Pod {
            uid: Uid::new(&self.uid),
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
            mirror_of: self.mirror_of.as_deref().map(Uid::new),
            controller: None,
            running_since: None,
            is_unreadable: self.unreadable,
        }
    }
}
