//! An empty file that exists while the kernel may have later rules than a state file does.
//!
//! It is not synced, since a reboot takes the rules with it. For the same reason it can go beside the CNI
//! socket, in memory, when the state directory cannot be written.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::state::{create_private_dir, is_absent};

pub struct StaleMarker {
    path: PathBuf,
    fallback: Option<PathBuf>,
}

impl StaleMarker {
    pub fn new(name: &str, state_dir: &Path, cni_socket: &Path) -> Self {
        let fallback = cfg!(target_os = "linux").then(|| cni_socket.with_added_extension(name));
        Self {
            path: state_dir.join(name),
            fallback,
        }
    }

    /// A marker that cannot be looked for counts as set.
    pub fn is_set(&self) -> bool {
        let is_absent = |path: &PathBuf| path.metadata().is_err_and(|error| is_absent(&error));
        !self.paths().all(is_absent)
    }

    pub fn set(&self) {
        let created = File::create(&self.path)
            .or_else(|error| self.fallback.as_deref().map_or(Err(error), create_with_directory));
        if let Err(error) = created {
            tracing::warn!(file = %self.path.display(), %error, "cannot mark the saved state as out of date");
        }
    }

    pub fn clear(&self) {
        for path in self.paths() {
            _ = fs::remove_file(path);
        }
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.path).chain(&self.fallback)
    }
}

fn create_with_directory(path: &Path) -> io::Result<File> {
    create_private_dir(path.parent().unwrap_or(path))?;
    File::create(path)
}
