//! The format of `snat.json`, which is enough to restore the rules at boot. It has types of its own, so that no
//! change elsewhere can alter it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use fairlead_iptables::Backend;
use fairlead_model::network::PodSubnet;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

pub const STATE_FILE: &str = "snat.json";
/// This marker exists while the kernel's rules are newer than the checkpoint, because a save failed.
pub const STALE_MARKER_FILE: &str = "snat.behind";
pub(super) const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    subnets: Vec<SavedSubnet>,
    /// The back end in which the rules were last programmed.
    backend: Option<SavedBackend>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedSubnet {
    cidr: Ipv4Net,
    #[serde(rename = "nodeIP")]
    node_ip: Ipv4Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SavedBackend {
    Nft,
    Legacy,
}

impl Checkpoint {
    pub fn new(subnets: &BTreeSet<PodSubnet>, backend: Option<Backend>) -> Self {
        Self {
            subnets: subnets
                .iter()
                .map(|&PodSubnet { cidr, node_ip }| SavedSubnet { cidr, node_ip })
                .collect(),
            backend: backend.map(|backend| match backend {
                Backend::Nft => SavedBackend::Nft,
                Backend::Legacy => SavedBackend::Legacy,
            }),
        }
    }

    pub fn subnets(&self) -> BTreeSet<PodSubnet> {
        self.subnets
            .iter()
            .map(|&SavedSubnet { cidr, node_ip }| PodSubnet { cidr, node_ip })
            .collect()
    }

    pub fn backend(&self) -> Option<Backend> {
        self.backend.map(|backend| match backend {
            SavedBackend::Nft => Backend::Nft,
            SavedBackend::Legacy => Backend::Legacy,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The agent of commit e00778a wrote this file. Never edit it to fit the code: nodes hold such files.
    const VERSION_1: &str = include_str!("testdata/snat-v1.json");

    #[test]
    fn version_1_loads_whole_and_is_written_back_the_same() {
        let mut file: Value = serde_json::from_str(VERSION_1).unwrap();
        assert_eq!(file["version"], VERSION);
        let subnets = ["198.18.0.0/16", "198.19.0.0/24"].map(|cidr| PodSubnet {
            cidr: cidr.parse().unwrap(),
            node_ip: [198, 51, 100, 4].into(),
        });
        let state = &mut file["state"];
        for (saved, backend) in [
            (state["backend"].clone(), Some(Backend::Nft)),
            (json!("legacy"), Some(Backend::Legacy)),
            (Value::Null, None),
        ] {
            state["backend"] = saved;
            let checkpoint: Checkpoint = serde_json::from_value(state.clone()).unwrap();
            assert_eq!(checkpoint.subnets(), subnets.into());
            assert_eq!(checkpoint.backend(), backend);
            assert_eq!(json!(Checkpoint::new(&subnets.into(), backend)), *state);
        }
    }
}
