//! The CNI configuration that CNS generates on Linux. The node is not Ready until it appears.

use std::path::PathBuf;
use std::str::FromStr;
use std::{fs, io};

use serde_json::{Value, json};

use crate::files;

/// Where AKS runs its node-local DNS cache.
const NODE_LOCAL_DNS: &str = "169.254.20.10";

const SCENARIOS: [(&str, Scenario); 6] = [
    ("swift", Scenario::Swift),
    ("v4overlay", Scenario::V4Overlay),
    ("overlay", Scenario::Overlay),
    ("dualStackOverlay", Scenario::DualStackOverlay),
    ("cilium", Scenario::Cilium),
    ("azurecni-chained-cilium", Scenario::ChainedCilium),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflist {
    pub scenario: Scenario,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Swift,
    V4Overlay,
    Overlay,
    DualStackOverlay,
    Cilium,
    ChainedCilium,
}

#[derive(Debug, thiserror::Error)]
#[error("expected one of {}, found {:?}", SCENARIOS.map(|(name, _)| name).join(", "), .0)]
pub struct UnknownScenario(String);

impl FromStr for Scenario {
    type Err = UnknownScenario;

    fn from_str(text: &str) -> Result<Self, UnknownScenario> {
        SCENARIOS
            .iter()
            .find(|(name, _)| *name == text)
            .map(|(_, scenario)| *scenario)
            .ok_or_else(|| UnknownScenario(text.into()))
    }
}

impl Conflist {
    pub fn content(&self) -> String {
        format!("{:#}\n", self.document())
    }

    /// Returns whether it wrote. A file that is equal as JSON stays, so that the runtime reloads nothing.
    pub fn write(&self) -> io::Result<bool> {
        let present = fs::read(&self.path)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        if present == Some(self.document()) {
            return Ok(false);
        }
        files::replace(&self.path, self.content().as_bytes()).map(|()| true)
    }

    fn document(&self) -> Value {
        let portmap = json!({"type": "portmap", "snat": true, "capabilities": {"portMappings": true}});
        let swift = Some("v4swift");
        let plugins = match self.scenario {
            Scenario::Swift => [azure_vnet(swift, None), portmap],
            Scenario::V4Overlay => [azure_vnet(swift, Some("v4overlay")), portmap],
            Scenario::Overlay => [azure_vnet(None, Some("overlay")), portmap],
            Scenario::DualStackOverlay => [azure_vnet(None, Some("dualStackOverlay")), portmap],
            Scenario::ChainedCilium => {
                let mut cilium = plugin("cilium-cni", "");
                cilium["name"] = "cilium".into();
                [azure_vnet(swift, None), cilium]
            }
            Scenario::Cilium => {
                let cilium = json!({
                    "type": "cilium-cni",
                    "log-file": "/var/log/cilium-cni.log",
                    "enable-debug": true,
                    "ipam": {"type": "azure-ipam"},
                });
                return json!({"name": "cilium", "cniVersion": "0.3.1", "plugins": [cilium]});
            }
        };
        json!({"name": "azure", "cniVersion": "0.3.0", "plugins": plugins})
    }
}

fn azure_vnet(execution_mode: Option<&str>, ipam_mode: Option<&str>) -> Value {
    let mut plugin = plugin("azure-vnet", "azure-cns");
    plugin["mode"] = "transparent".into();
    plugin["ipsToRouteViaHost"] = json!([NODE_LOCAL_DNS]);
    if let Some(mode) = execution_mode {
        plugin["executionMode"] = mode.into();
    }
    if let Some(mode) = ipam_mode {
        plugin["ipam"]["mode"] = mode.into();
    }
    plugin
}

/// The empty objects mean nothing, but with them a file that CNS wrote compares equal.
fn plugin(kind: &str, ipam: &str) -> Value {
    json!({"type": kind, "ipam": {"type": ipam}, "dns": {}, "runtimeConfig": {"dns": {}}, "windowsSettings": {}})
}
