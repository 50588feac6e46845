//! The format of `bindings.json`. It has types of its own, so that no change elsewhere can alter it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use fairlead_cni::wire::{Attachment, NetnsFile};
use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_model::{ObjectName, Uid};
use serde::{Deserialize, Serialize};

use super::bindings::{Bindings, Bound, Traces};

pub(crate) const FILE: &str = "bindings.json";
pub(super) const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedBindings {
    boot_id: Option<String>,
    bindings: Vec<SavedBinding>,
}

#[derive(Serialize, Deserialize)]
struct SavedBinding {
    container: String,
    interface: String,
    network: String,
    addresses: BTreeSet<IpAddr>,
    links: BTreeSet<u32>,
    netns: Option<SavedNetns>,
    pod: SavedPod,
}

#[derive(Serialize, Deserialize)]
struct SavedNetns {
    path: PathBuf,
    folder: (u64, u64),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedPod {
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

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedLifecycle {
    Active,
    Terminating,
    Finished,
}

impl SavedBindings {
    pub fn new(bindings: Bindings, boot_id: Option<String>) -> Self {
        let saved = |(Attachment { container, interface }, bound): (_, Bound)| SavedBinding {
            container,
            interface,
            network: bound.network,
            addresses: bound.addresses,
            links: bound.traces.links,
            netns: bound.traces.netns.map(|NetnsFile { path, folder }| SavedNetns { path, folder }),
            pod: SavedPod::new(&bound.pod),
        };
        Self { boot_id, bindings: bindings.0.into_iter().map(saved).collect() }
    }

    /// No sandbox outlives a reboot. An ID that could not be read proves none.
    pub fn is_of_another_boot(&self, boot_id: Option<&str>) -> bool {
        self.boot_id.as_deref().zip(boot_id).is_some_and(|(then, now)| then != now)
    }

    pub fn into_bindings(self) -> Bindings {
        let restored = |SavedBinding { container, interface, network, addresses, links, netns, pod }| {
            let netns = netns.map(|SavedNetns { path, folder }| NetnsFile { path, folder });
            let bound = Bound { network, pod: pod.into_pod(), addresses, traces: Traces { links, netns } };
            (Attachment { container, interface }, bound)
        };
        Bindings(self.bindings.into_iter().map(restored).collect())
    }
}

impl SavedPod {
    fn new(pod: &Pod) -> Self {
        let port = |(port, number): &(PortName, u16)| (port.name.to_string(), port.protocol, *number);
        Self {
            namespace: pod.name.namespace.to_string(),
            name: pod.name.name.to_string(),
            uid: pod.uid.clone(),
            mirror_of: pod.mirror_of.clone(),
            node: pod.node.as_deref().map(Into::into),
            labels: pod.labels.iter().map(|(key, value)| (key.into(), value.into())).collect(),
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

    fn into_pod(self) -> Pod {
        let port =
            |(name, protocol, number): (String, _, _)| (PortName { name: name.into(), protocol }, number);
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
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Never edit this file to fit the code: nodes hold files like it. Add a version and migrate.
    const VERSION_1: &str = include_str!("testdata/bindings-v1.json");

    fn state() -> Value {
        serde_json::from_str::<Value>(VERSION_1).unwrap()["state"].take()
    }

    #[test]
    fn a_version_1_file_opens_whole() {
        let bindings = SavedBindings::deserialize(state()).unwrap().into_bindings();
        let pods: Vec<_> = bindings.for_policy().iter().map(|bound| bound.pod.name.to_string()).collect();
        assert_eq!(pods, ["shop/web-0", "kube-system/probe-n1"]);
        assert_eq!(serde_json::to_value(SavedBindings::new(bindings, Some("b1".into()))).unwrap(), state());
    }

    #[test]
    fn only_two_known_boot_ids_can_differ() {
        let saved = SavedBindings::deserialize(state()).unwrap();
        assert_eq!(
            [Some("b1"), Some("b2"), None].map(|id| saved.is_of_another_boot(id)),
            [false, true, false]
        );
        assert!(!SavedBindings { boot_id: None, ..saved }.is_of_another_boot(Some("b2")));
    }
}
