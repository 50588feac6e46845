//! How each peer is started: as its own manifest starts it, but listening on loopback.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::ensure;
use fairlead_testkit::{Netns, tool};
use serde_json::json;

use crate::load::NODE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    KubeNetworkPolicies,
    KubeRouter,
    AzureNpm,
}

impl Program {
    pub const ALL: [Self; 3] = [Self::KubeNetworkPolicies, Self::KubeRouter, Self::AzureNpm];

    pub fn name(self) -> &'static str {
        match self {
            Self::KubeNetworkPolicies => "kube-network-policies",
            Self::KubeRouter => "kube-router",
            Self::AzureNpm => "azure-npm",
        }
    }

    /// How long it does nothing at all after its start. NPM waits three times for telemetry that it lacks.
    pub fn startup_delay(self) -> Duration {
        Duration::from_secs(if self == Self::AzureNpm { 180 } else { 0 })
    }

    /// Tries what it needs of this machine, in a namespace that is then thrown away.
    pub fn check_machine(self) -> anyhow::Result<()> {
        let (needed, script) = match self {
            Self::KubeNetworkPolicies => (
                "the queue statement of nftables (CONFIG_NFT_QUEUE)",
                "nft 'add table inet t; add chain inet t c; add rule inet t c queue num 1'",
            ),
            Self::KubeRouter | Self::AzureNpm => {
                tool("ipset")?;
                (
                    "sets for iptables",
                    "ipset create s hash:ip && iptables -A FORWARD -m set --match-set s src",
                )
            }
        };
        let output = Netns::new("trial")?.command("sh").args(["-c", script]).output()?;
        let error = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "this kernel lacks {needed}: {}",
            error.lines().next().unwrap_or_default()
        );
        Ok(())
    }

    pub fn command(self, binary: &Path, node: &Netns, kubeconfig: &Path) -> anyhow::Result<Command> {
        let mut command = node.command(binary);
        // No proxy, credential or setting of the developer's reaches it.
        for (name, _) in env::vars_os().filter(|(name, _)| name != "PATH" && name != "XTABLES_LOCKFILE") {
            command.env_remove(name);
        }
        match self {
            Self::KubeNetworkPolicies => {
                command.args(["--hostname-override", NODE, "--nfqueue-id=98", "--disable-nri"]);
                command.arg("--metrics-bind-address=127.0.0.1:9080");
            }
            Self::KubeRouter => {
                // Only the router asks a cloud's metadata service, loads modules and sets sysctls.
                command.args([
                    "--run-router=false",
                    "--run-service-proxy=false",
                    "--run-firewall=true",
                ]);
                command.args([
                    "--hostname-override",
                    NODE,
                    "--health-addr=127.0.0.1",
                    "--cache-sync-timeout=1h",
                ]);
            }
            Self::AzureNpm => {
                let toggles =
                    json!({"EnableV2NPM": true, "NetPolInBackground": true, "ApplyInBackground": true});
                let config = json!({"ResyncPeriodInMinutes": 15, "ListeningAddress": "127.0.0.1",
                    "ListeningPort": 10091, "Toggles": toggles});
                let file = node.dir().join("azure-npm.json");
                fs::write(&file, config.to_string())?;
                command.arg("start").env("NPM_CONFIG", file).env("HOSTNAME", NODE);
            }
        }
        command.args([OsStr::new("--kubeconfig"), kubeconfig.as_os_str()]);
        Ok(command)
    }

    /// Adds what it expects a kubelet to have left on the node.
    pub fn prepare_node(self, node: &Netns) {
        if self == Self::AzureNpm {
            node.run("iptables -t mangle -N KUBE-IPTABLES-HINT");
        }
    }
}
