//! The settings of the agent's CNI server and installer.

use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct CniConfig {
    pub socket: PathBuf,
    pub install: Option<CniInstall>,
}

#[derive(Clone, Debug)]
pub struct CniInstall {
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    pub exempt_namespaces: BTreeSet<String>,
}
