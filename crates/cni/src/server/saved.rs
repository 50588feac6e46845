//! The format of `bindings.json`. It has types of its own, so that no change elsewhere can alter it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use crate::wire::{Attachment, NetnsFile};
use serde::{Deserialize, Serialize};

use super::bindings::{Bindings, Bound, Traces};
use fairlead_sandbox::SavedPod;

pub const FILE: &str = "bindings.json";
pub(super) const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedBindings {
    pub boot_id: Option<String>,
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

impl SavedBindings {
    pub fn new(bindings: Bindings, boot_id: Option<String>) -> Self {
        let saved = |(Attachment { container, interface }, bound): (_, Bound)| SavedBinding {
            container,
            interface,
            network: bound.network,
            addresses: bound.addresses,
            links: bound.traces.links,
            netns: bound
                .traces
                .netns
                .map(|NetnsFile { path, folder }| SavedNetns { path, folder }),
            pod: SavedPod::new(&bound.pod),
        };
        Self {
            boot_id,
            bindings: bindings.0.into_iter().map(saved).collect(),
        }
    }

    pub fn into_bindings(self) -> Bindings {
        let restored = |SavedBinding {
                            container,
                            interface,
                            network,
                            addresses,
                            links,
                            netns,
                            pod,
                        }| {
            let netns = netns.map(|SavedNetns { path, folder }| NetnsFile { path, folder });
            let bound = Bound {
                network,
                pod: pod.into_pod(),
                addresses,
                traces: Traces { links, netns },
            };
            (Attachment { container, interface }, bound)
        };
        Bindings(self.bindings.into_iter().map(restored).collect())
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
        let pods: Vec<_> = bindings
            .for_policy()
            .iter()
            .map(|bound| bound.pod.name.to_string())
            .collect();
        assert_eq!(pods, ["shop/web-0", "kube-system/probe-n1"]);
        assert_eq!(
            serde_json::to_value(SavedBindings::new(bindings, Some("b1".into()))).unwrap(),
            state()
        );
    }
}
