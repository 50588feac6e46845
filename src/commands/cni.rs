//! The CNI plugin, and the agent's options for it.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use fairlead_agent::{CniConfig, CniInstall};
use fairlead_cni::DEFAULT_SOCKET;
use fairlead_cni::plugin::{self, COMMAND_VARIABLE};

// On Windows, these are the directories of an AKS node.
const BIN_DIR: &str = if cfg!(windows) {
    r"C:\k\azurecni\bin"
} else {
    "/opt/cni/bin"
};
const CONF_DIR: &str = if cfg!(windows) {
    r"C:\k\azurecni\netconf"
} else {
    "/etc/cni/net.d"
};
pub const CACHE_DIR: &str = if cfg!(windows) {
    r"C:\var\lib\cni\results"
} else {
    "/var/lib/cni/results"
};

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
    #[arg(long, value_name = "DIR", default_value = BIN_DIR)]
    pub cni_bin_dir: PathBuf,

    /// Where the container runtime looks for its network
    #[arg(long, value_name = "DIR", default_value = CONF_DIR)]
    pub cni_conf_dir: PathBuf,
}

#[derive(clap::Args)]
pub struct CniArgs {
    /// Chain the plugin to the node's network, so that no pod starts before its rules are in force, and be unready
    /// until that is done; without the policy role, or if the network gets its addresses from us, only install its
    /// binary. false removes our conflist [default: chain it where possible, with a cluster and the policy role]
    #[arg(long, env = "FAIRLEAD_INSTALL_CNI", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    install_cni: Option<bool>,

    #[command(flatten)]
    pub paths: CniPaths,

    /// Namespaces whose pods start even if the agent cannot protect them first; '*' is all
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace)]
    #[arg(default_value = "kube-system")]
    cni_exempt_namespaces: Vec<String>,

    /// Where the node sees --state-dir, if a container mounts it at another path; the plugin reads it while the
    /// agent is down
    #[arg(long, value_name = "DIR")]
    host_state_dir: Option<PathBuf>,
}

impl CniArgs {
    pub fn check(&self, has_policy_role: bool, has_ipam_role: bool) -> anyhow::Result<()> {
        let is_required = self.install_cni == Some(true);
        ensure!(
            !is_required || has_policy_role || has_ipam_role,
            "--install-cni needs the policy role or the ipam role, without which no pod could start"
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

    pub fn into_config(self, installs_by_default: bool, state_dir: &Path) -> io::Result<CniConfig> {
        let install = CniInstall {
            is_required: self.install_cni == Some(true),
            exempt_namespaces: self.exempt_namespaces(),
            bin_dir: self.paths.cni_bin_dir,
            conf_dir: self.paths.cni_conf_dir.clone(),
            state_dir: path::absolute(self.host_state_dir.as_deref().unwrap_or(state_dir))?,
        };
        Ok(CniConfig {
            socket: self.paths.cni_socket,
            install: self.install_cni.unwrap_or(installs_by_default).then_some(install),
            remove_from: (self.install_cni == Some(false)).then_some(self.paths.cni_conf_dir),
        })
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
