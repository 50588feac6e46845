//! The format of `ipam.json`. It has types of its own, so that no change elsewhere can alter it.
//!
//! Version 1 may gain only optional fields, so that an older agent can read the file after a rollback. Each
//! owner's pod, links, network and namespace file are copied from the record of sandboxes. They are in the same
//! write as the allocation, so no restart finds an address without the pod whose rules it needs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use fairlead_ipam_pool::{Allocations, NcVersions, Pool, Released};
use fairlead_model::ObjectName;
use fairlead_model::lease::{self, Owner};
use fairlead_sandbox::{HostResources, NetnsFile, Sandbox, SavedPod};
use serde::{Deserialize, Serialize};

pub const FILE: &str = fairlead_runtime::state::IPAM_FILE;
pub(super) const VERSION: u64 = 1;

/// A namespace and a name.
type SavedName = (Arc<str>, Arc<str>);

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedAllocations {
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

impl SavedAllocations {
    pub fn new(
        pool: &Pool,
        sandbox_of: impl Fn(&lease::Sandbox) -> Sandbox,
        boot_id: Option<String>,
    ) -> Self {
        let name = |pod: &Option<ObjectName>| {
            pod.clone()
                .map(|ObjectName { namespace, name }| (namespace, name))
        };
        let owner = |owner: &Owner| {
            let Sandbox {
                pod, network, host, ..
            } = sandbox_of(&owner.sandbox);
            SavedOwner {
                container: owner.sandbox.container.clone(),
                interface: owner.sandbox.interface.clone(),
                name: name(&owner.pod),
                addresses: owner.addresses.clone(),
                links: host.links,
                pod: pod.as_deref().map(SavedPod::new),
                network,
                netns: host.netns.map(|NetnsFile { path, dir_id }| (path, dir_id)),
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
        } = pool.allocations();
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
            containers: pool.nc_versions().clone().into_iter().map(container).collect(),
        }
    }

    pub fn into_parts(
        self,
    ) -> (
        Allocations,
        BTreeMap<String, NcVersions>,
        BTreeMap<lease::Sandbox, Sandbox>,
    ) {
        let name = |pod: Option<SavedName>| pod.map(|(namespace, name)| ObjectName { namespace, name });
        let mut active = Vec::new();
        let mut sandboxes = BTreeMap::new();
        for saved in self.owners {
            let id = lease::Sandbox {
                container: saved.container,
                interface: saved.interface,
            };
            let netns = saved.netns.map(|(path, dir_id)| NetnsFile { path, dir_id });
            let sandbox = Sandbox {
                pod: saved.pod.map(|pod| Arc::new(pod.into_pod())),
                addresses: saved.addresses.clone(),
                network: saved.network,
                host: HostResources {
                    links: saved.links,
                    netns,
                },
            };
            sandboxes.insert(id.clone(), sandbox);
            active.push(Owner {
                sandbox: id,
                pod: name(saved.name),
                addresses: saved.addresses,
            });
        }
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
            .map(|(container, interface)| lease::Sandbox { container, interface });
        let allocations = Allocations {
            reclaimed: reclaimed.collect(),
            active,
            released: released.collect(),
            pending_release: self.given_back,
        };
        (
            allocations,
            self.containers.into_iter().map(container).collect(),
            sandboxes,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never edit these files to fit the code, because nodes hold files like them. This one was written by hand.
    const VERSION_1: &str = include_str!("testdata/ipam-v1.json");
    /// The released agent of that commit wrote this one, for pods that the real `ptp` plugin wired.
    const RELEASED: &str = include_str!("testdata/ipam-e00778a.json");

    /// Returns the owners' sandboxes. It also checks that saving them again loses and adds nothing.
    fn load(file: &str) -> Vec<Sandbox> {
        let file: serde_json::Value = serde_json::from_str(file).unwrap();
        let saved = SavedAllocations::deserialize(&file["state"]).unwrap();
        let boot_id = saved.boot_id.clone();
        let (allocations, nc_versions, sandboxes) = saved.into_parts();
        let pool = Pool::new(allocations, nc_versions, true);
        let saved = SavedAllocations::new(&pool, |id| sandboxes[id].clone(), boot_id);
        assert_eq!(serde_json::to_value(saved).unwrap(), file["state"]);
        pool.allocations()
            .owners()
            .map(|owner| sandboxes[&owner.sandbox].clone())
            .collect()
    }

    #[test]
    fn a_file_of_the_released_agent_loads_whole() {
        let sandboxes = load(RELEASED);
        assert_eq!(sandboxes.len(), 2);
        assert_eq!(sandboxes[0].pod.as_ref().unwrap().labels.get("app"), Some("web"));
        assert_eq!(sandboxes[0].addresses.len(), 2);
        assert_eq!(sandboxes[0].host.links, [2].into());
        assert!(sandboxes[0].host.netns.is_some());
    }

    #[test]
    fn a_version_1_file_loads_whole() {
        let sandboxes = load(VERSION_1);
        assert_eq!(sandboxes[0].pod.as_ref().unwrap().labels.get("app"), Some("web"));
        assert_eq!(sandboxes[1].pod, None);
    }
}
