//! The format of `ipam.json`. It has types of its own, so that no change elsewhere can alter it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use fairlead_cni::wire::NetnsFile;
use fairlead_ipam_pool::{Allocation, Allocations, NcVersions, Released};
use fairlead_model::ObjectName;
use fairlead_model::lease::{Owner, Sandbox};
use serde::{Deserialize, Serialize};

use super::books::{Books, Note, PluginNote};
use fairlead_sandbox::SavedPod;

pub const FILE: &str = fairlead_runtime::state::IPAM_FILE;
pub(super) const VERSION: u64 = 1;

/// A namespace and a name.
type SavedName = (Arc<str>, Arc<str>);

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedLeases {
    pub boot_id: Option<String>,
    owners: Vec<SavedOwner>,
    released: Vec<(IpAddr, Option<SavedName>)>,
    given_back: BTreeSet<String>,
    /// A container and an interface.
    reclaimed: Vec<(String, String)>,
    containers: BTreeMap<String, SavedContainer>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SavedOwner {
    container: String,
    interface: String,
    name: Option<SavedName>,
    addresses: BTreeSet<IpAddr>,
    links: BTreeSet<u32>,
    pod: Option<SavedPod>,
    network: Option<String>,
    netns: Option<(PathBuf, (u64, u64))>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedContainer {
    host_version: Option<i64>,
    appeared: BTreeMap<String, i64>,
}

impl SavedLeases {
    pub fn new(books: &Books, boot_id: Option<String>) -> Self {
        let name = |pod: &Option<ObjectName>| {
            pod.clone()
                .map(|ObjectName { namespace, name }| (namespace, name))
        };
        let owner = |Allocation { owner, links }: &Allocation| {
            let Note { pod, plugin } = books.notes.get(&owner.sandbox).cloned().unwrap_or_default();
            let (network, netns) = plugin.map(|plugin| (plugin.network, plugin.netns)).unzip();
            SavedOwner {
                container: owner.sandbox.container.clone(),
                interface: owner.sandbox.interface.clone(),
                name: name(&owner.pod),
                addresses: owner.addresses.clone(),
                links: links.clone(),
                pod: pod.as_deref().map(SavedPod::new),
                network,
                netns: netns.flatten().map(|NetnsFile { path, folder }| (path, folder)),
            }
        };
        let container = |(
            id,
            NcVersions {
                host_version,
                block_versions: appeared,
            },
        )| {
            (
                id,
                SavedContainer {
                    host_version,
                    appeared,
                },
            )
        };
        let Allocations {
            active,
            released,
            pending_release,
            reclaimed,
        } = books.pool.allocations();
        Self {
            boot_id,
            owners: active.iter().map(owner).collect(),
            released: released
                .iter()
                .map(|released| (released.address, name(&released.reported_by)))
                .collect(),
            given_back: pending_release.clone(),
            reclaimed: reclaimed
                .iter()
                .map(|it| (it.container.clone(), it.interface.clone()))
                .collect(),
            containers: books
                .pool
                .nc_versions()
                .clone()
                .into_iter()
                .map(container)
                .collect(),
        }
    }

    pub fn into_parts(self) -> (Allocations, BTreeMap<String, NcVersions>, BTreeMap<Sandbox, Note>) {
        let name = |pod: Option<SavedName>| pod.map(|(namespace, name)| ObjectName { namespace, name });
        let allocation = |saved: SavedOwner| {
            let sandbox = Sandbox {
                container: saved.container,
                interface: saved.interface,
            };
            let netns = saved.netns.map(|(path, folder)| NetnsFile { path, folder });
            let note = Note {
                pod: saved.pod.map(|pod| Arc::new(pod.into_pod())),
                plugin: saved.network.map(|network| PluginNote { network, netns }),
            };
            let owner = Owner {
                sandbox: sandbox.clone(),
                pod: name(saved.name),
                addresses: saved.addresses,
            };
            (
                Allocation {
                    owner,
                    links: saved.links,
                },
                (sandbox, note),
            )
        };
        let (active, notes) = self.owners.into_iter().map(allocation).unzip();
        let released = self.released.into_iter().map(|(address, pod)| Released {
            address,
            reported_by: name(pod),
        });
        let container = |(
            id,
            SavedContainer {
                host_version,
                appeared,
            },
        )| {
            (
                id,
                NcVersions {
                    host_version,
                    block_versions: appeared,
                },
            )
        };
        let reclaimed = self
            .reclaimed
            .into_iter()
            .map(|(container, interface)| Sandbox { container, interface });
        let allocations = Allocations {
            reclaimed: reclaimed.collect(),
            active,
            released: released.collect(),
            pending_release: self.given_back,
        };
        (
            allocations,
            self.containers.into_iter().map(container).collect(),
            notes,
        )
    }
}

#[cfg(test)]
mod tests {
    use fairlead_ipam_pool::Pool;

    use super::*;

    /// Never edit this file to fit the code: nodes hold such files.
    const VERSION_1: &str = include_str!("testdata/ipam-v1.json");

    #[test]
    fn version_1_opens_whole() {
        let file: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
        let saved: SavedLeases = serde_json::from_value(file["state"].clone()).unwrap();
        let boot_id = saved.boot_id.clone();
        let (allocations, nc_versions, notes) = saved.into_parts();
        let books = Books::new(Pool::new(allocations, nc_versions, true), notes, true);
        assert_eq!(books.bindings()[0].pod.labels.get("app"), Some("web"));
        assert_eq!(
            serde_json::to_value(SavedLeases::new(&books, boot_id)).unwrap(),
            file["state"]
        );
    }
}
