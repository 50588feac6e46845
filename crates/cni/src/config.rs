//! The settings of the agent's CNI server and installer.

use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct CniConfig {
    pub socket: PathBuf,
    pub install: Option<CniInstall>,
    /// The plugin is turned off, and our conflist is to be removed from this directory.
    pub remove_from: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct CniInstall {
    /// The agent is unready until the plugin is installed. Otherwise, a failure to install it is only a warning.
    pub is_required: bool,
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    /// The agent's state directory, as the plugin sees it.
    pub state_dir: PathBuf,
    pub exempt_namespaces: BTreeSet<String>,
}
