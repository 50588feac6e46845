//! The format of `bindings.json`. It has types of its own, so that no change elsewhere can alter it.
//!
//! Version 1 may gain only optional fields, so that an older agent can read the file after a rollback.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SavedPod;
use crate::record::Record;
use crate::{Attachment, HostResources, NetnsFile, Sandbox};

pub(super) const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedBindings {
    pub boot_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub netns_cookie: Option<u64>,
    bindings: Vec<SavedBinding>,
    /// These have a key of their own. An older agent would take one in `bindings` for a CNI ADD, and let it
    /// outrank a newer Pod's status.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    discovered: Vec<SavedDiscovered>,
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
struct SavedDiscovered {
    addresses: BTreeSet<IpAddr>,
    links: BTreeSet<u32>,
    pod: SavedPod,
}

#[derive(Serialize, Deserialize)]
struct SavedNetns {
    path: PathBuf,
    #[serde(rename = "folder")]
    dir_id: (u64, u64),
}

impl SavedBindings {
    pub fn new(record: &Record, boot_id: Option<String>, netns_cookie: Option<u64>) -> Self {
        let binding = |(attachment, sandbox): (&Attachment, &Sandbox)| {
            Some(SavedBinding {
                container: attachment.container.clone(),
                interface: attachment.interface.clone(),
                network: sandbox.network.clone().unwrap_or_default(),
                addresses: sandbox.addresses.clone(),
                links: sandbox.host.links.clone(),
                netns: sandbox
                    .host
                    .netns
                    .clone()
                    .map(|NetnsFile { path, dir_id }| SavedNetns { path, dir_id }),
                pod: SavedPod::new(sandbox.pod.as_ref()?),
            })
        };
        let discovered = |sandbox: &Sandbox| {
            Some(SavedDiscovered {
                addresses: sandbox.addresses.clone(),
                links: sandbox.host.links.clone(),
                pod: SavedPod::new(sandbox.pod.as_ref()?),
            })
        };
        Self {
            boot_id,
            netns_cookie,
            bindings: record.attached.iter().filter_map(binding).collect(),
            discovered: record.discovered.values().filter_map(discovered).collect(),
        }
    }

    pub fn into_record(self) -> Record {
        let mut record = Record::default();
        for saved in self.bindings {
            let attachment = Attachment {
                container: saved.container,
                interface: saved.interface,
            };
            let netns = saved
                .netns
                .map(|SavedNetns { path, dir_id }| NetnsFile { path, dir_id });
            let sandbox = Sandbox {
                pod: Some(Arc::new(saved.pod.into_pod())),
                addresses: saved.addresses,
                network: Some(saved.network),
                host: HostResources {
                    links: saved.links,
                    netns,
                },
            };
            record.attached.insert(attachment, sandbox);
        }
        for saved in self.discovered {
            let pod = Arc::new(saved.pod.into_pod());
            let sandbox = Sandbox {
                pod: Some(pod.clone()),
                addresses: saved.addresses,
                network: None,
                host: HostResources {
                    links: saved.links,
                    netns: None,
                },
            };
            record.discovered.insert(pod.uid.clone(), sandbox);
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use fairlead_model::pod::Pod;
    use serde_json::Value;

    use super::*;

    /// Never edit these files to fit the code, because nodes hold files like them. This one was written by hand.
    const VERSION_1: &str = include_str!("testdata/bindings-v1.json");
    /// The released agent of that commit wrote this one, for pods that the real `ptp` plugin wired.
    const RELEASED: &str = include_str!("testdata/bindings-e00778a.json");

    fn state(file: &str) -> Value {
        serde_json::from_str::<Value>(file).unwrap()["state"].take()
    }

    /// Also checks that saving the record again loses and adds nothing.
    fn load(file: &str) -> Record {
        let saved = SavedBindings::deserialize(state(file)).unwrap();
        let boot_id = saved.boot_id.clone();
        let record = saved.into_record();
        assert_eq!(
            serde_json::to_value(SavedBindings::new(&record, boot_id, None)).unwrap(),
            state(file)
        );
        record
    }

    fn pod_names(record: &Record) -> Vec<String> {
        record
            .bindings()
            .iter()
            .map(|binding| binding.pod.name.to_string())
            .collect()
    }

    #[test]
    fn a_version_1_file_loads_whole() {
        assert_eq!(
            pod_names(&load(VERSION_1)),
            ["shop/web-0", "kube-system/probe-n1"]
        );
    }

    #[test]
    fn a_file_of_the_released_agent_loads_whole() {
        let record = load(RELEASED);
        assert_eq!(pod_names(&record), ["shop/db-0", "shop/web-0"]);
        let web = record.bindings().remove(1);
        assert_eq!(web.pod.labels.get("app"), Some("web"));
        assert_eq!(web.addresses.len(), 2);
        assert_eq!(web.links, [2].into());
    }

    #[test]
    fn a_discovered_sandbox_is_saved_apart_from_the_bindings_that_an_older_agent_reads() {
        let mut record = load(VERSION_1);
        let address = IpAddr::from([198, 18, 0, 77]);
        let pod = Pod {
            addresses: [address].into(),
            is_unreadable: true,
            ..record.bindings().remove(1).pod
        };
        let links = crate::record::PodLinks {
            routed: [(address, [9].into())].into(),
            ..Default::default()
        };
        record.discover(&[pod], &links);
        assert_eq!(record.discovered.len(), 1);

        let saved = serde_json::to_value(SavedBindings::new(&record, None, None)).unwrap();
        assert_eq!(saved["bindings"], state(VERSION_1)["bindings"]);
        assert_eq!(SavedBindings::deserialize(saved).unwrap().into_record(), record);
    }
}
