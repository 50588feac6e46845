//! The CNI plugin, and the agent's options for it.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use fairlead_agent::{CniConfig, CniInstall};
use fairlead_cni::DEFAULT_SOCKET;
use fairlead_cni::plugin::{self, COMMAND_VARIABLE};

/// Whether a container runtime has started us as its plugin.
pub fn is_called() -> bool {
    env::var_os(COMMAND_VARIABLE).is_some_and(|command| !command.is_empty())
}

pub fn run() -> ExitCode {
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let environment = env::vars_os()
        .map(|(name, value)| (text(name), text(value)))
        .collect();
    let outcome = plugin::run(&environment, io::stdin());
    if let Some(warning) = outcome.warning {
        _ = writeln!(io::stderr(), "fairlead: {warning}");
    }
    let printed = outcome
        .output
        .is_none_or(|output| writeln!(io::stdout(), "{output}").is_ok());
    if outcome.success && printed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

#[derive(clap::Args)]
pub struct CniPaths {
    /// Where the agent listens for the plugin; the node must see it at the same path
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET, value_parser = absolute)]
    pub cni_socket: PathBuf,

    /// Where the container runtime looks for plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    pub cni_bin_dir: PathBuf,

    /// Where the container runtime looks for its network
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    pub cni_conf_dir: PathBuf,
}

#[derive(clap::Args)]
pub struct CniArgs {
    /// Chain the plugin to the node's network, so that no pod starts before its rules are in force; without the
    /// policy role, or if the network gets its addresses from us, only install its binary
    #[arg(long)]
    install_cni: bool,

    #[command(flatten)]
    pub paths: CniPaths,

    /// Namespaces whose pods start even if the agent cannot protect them first; '*' is all
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace)]
    cni_exempt_namespaces: Vec<String>,
}

impl CniArgs {
    pub fn check(&self, has_policy_role: bool, has_ipam_role: bool) -> anyhow::Result<()> {
        ensure!(
            !self.install_cni || cfg!(target_os = "linux"),
            "--install-cni works only on Linux"
        );
        ensure!(
            !self.install_cni || has_policy_role || has_ipam_role,
            "--install-cni needs the policy role or the ipam role, without which no pod could start"
        );
        ensure!(
            self.cni_exempt_namespaces.is_empty() || self.install_cni || has_ipam_role,
            "--cni-exempt-namespaces needs --install-cni or the ipam role"
        );
        Ok(())
    }

    pub fn exempt_namespaces(&self) -> BTreeSet<String> {
        self.cni_exempt_namespaces
            .iter()
            .filter(|name| !name.is_empty())
            .cloned()
            .collect()
    }

    pub fn into_config(self) -> CniConfig {
        let install = CniInstall {
            exempt_namespaces: self.exempt_namespaces(),
            bin_dir: self.paths.cni_bin_dir,
            conf_dir: self.paths.cni_conf_dir,
        };
        CniConfig {
            socket: self.paths.cni_socket,
            install: self.install_cni.then_some(install),
        }
    }
}

/// The plugin runs in another working directory.
fn absolute(text: &str) -> io::Result<PathBuf> {
    path::absolute(text)
}

/// A misspelt exemption would show only once the agent is down.
fn namespace(text: &str) -> Result<String, &'static str> {
    let is_valid = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (text == "*" || text.bytes().all(is_valid))
        .then(|| text.into())
        .ok_or("a namespace's name has only lower-case letters, digits and '-'")
}
