//! The CNI plugin, and the agent's options for it.

use std::path::{self, PathBuf};

use anyhow::ensure;
use fairlead_agent::{CniConfig, CniInstall};

#[derive(clap::Args)]
pub struct CniArgs {
    /// Where to listen for the plugin; the node must see it at the same path
    #[arg(long, value_name = "PATH", default_value = "/run/fairlead/agent.sock", value_parser = absolute)]
    cni_socket: PathBuf,

    /// Chain the plugin to the node's network, so that no pod starts before its rules are in force
    #[arg(long)]
    install_cni: bool,

    /// Where the container runtime looks for plugins
    #[arg(long, value_name = "FOLDER", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,

    /// Where the container runtime looks for its network
    #[arg(long, value_name = "FOLDER", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,

    /// Namespaces whose pods start even if the agent cannot protect them first; '*' is all
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace, requires = "install_cni")]
    cni_exempt_namespaces: Vec<String>,
}

impl CniArgs {
    pub fn check(&self, has_policy_role: bool) -> anyhow::Result<()> {
        ensure!(!self.install_cni || cfg!(target_os = "linux"), "--install-cni works only on Linux");
        ensure!(
            !self.install_cni || has_policy_role,
            "--install-cni needs the policy role, without which no pod could start"
        );
        Ok(())
    }

    pub fn into_config(self) -> CniConfig {
        let install = CniInstall {
            bin_dir: self.cni_bin_dir,
            conf_dir: self.cni_conf_dir,
            exempt_namespaces: self
                .cni_exempt_namespaces
                .into_iter()
                .filter(|name| !name.is_empty())
                .collect(),
        };
        CniConfig { socket: self.cni_socket, install: self.install_cni.then_some(install) }
    }
}

/// The plugin runs in another working folder.
fn absolute(text: &str) -> std::io::Result<PathBuf> {
    path::absolute(text)
}

/// A misspelt exemption would show only once the agent is down.
fn namespace(text: &str) -> Result<String, &'static str> {
    let is_valid = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (text == "*" || text.bytes().all(is_valid))
        .then(|| text.into())
        .ok_or("a namespace's name has only lower-case letters, digits and '-'")
}
