//! What `fairlead uninstall` is asked to do, and what came of it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;

use crate::failed;

#[derive(Clone, Debug)]
pub struct Options {
    pub state_dir: PathBuf,
    pub cni_socket: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
    pub cni_cache_dir: PathBuf,
    pub remove_plugin: bool,
    pub keep_snat: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub removed: Vec<String>,
    /// What stays on purpose, with the reason.
    pub left: Vec<String>,
    /// What stopped it. The saved state goes last, so a second run takes up the rest.
    pub error: Option<String>,
}

impl Outcome {
    pub fn remove_file(&mut self, path: &Path) -> Result<(), String> {
        match fs::remove_file(path) {
            Ok(()) => self.removed.push(path.display().to_string()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(failed("remove", path, error)),
        }
        Ok(())
    }
}
