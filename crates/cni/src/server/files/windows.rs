//! The installer's files on Windows.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// The size, and the times of creation and of the last write.
pub(super) type Stamp = (u64, SystemTime, SystemTime);

pub(super) fn our_binary() -> io::Result<PathBuf> {
    std::env::current_exe()
}

pub(super) fn stamp_of_program(found: &Metadata) -> Option<Stamp> {
    Some((found.len(), found.created().ok()?, found.modified().ok()?))
}

/// A file inherits its permissions from its directory. It is renamed into place within that directory, since
/// containerd does not notice a file that is only created.
///
/// A running program cannot be replaced, but it can be renamed. It then has the name of a temporary file, which
/// the next write or `uninstall` removes.
pub(super) fn write(path: &Path, _mode: u32, mut content: impl Read) -> io::Result<()> {
    let staged = unused_temp_name(path)?;
    let mut file = File::create_new(&staged)?;
    io::copy(&mut content, &mut file)?;
    file.sync_all()?;
    drop(file);
    fs::rename(&staged, path).or_else(|error| {
        if path.extension().is_none_or(|extension| extension != "exe") {
            return Err(error);
        }
        let aside = unused_temp_name(path)?;
        fs::rename(path, &aside)?;
        fs::rename(&staged, path).inspect_err(|_| _ = fs::rename(&aside, path))
    })
}

fn unused_temp_name(path: &Path) -> io::Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    (0..1000)
        .map(|number| path.with_file_name(format!(".{name}.{number:06}")))
        .find(|candidate| !candidate.exists())
        .ok_or_else(|| io::Error::other("too many old copies are in use"))
}

/// The directory is polled.
pub(in crate::server) struct DirWatcher;

impl DirWatcher {
    pub fn new() -> Self {
        Self
    }

    pub fn is_watching(&self) -> bool {
        false
    }

    pub fn watch(&self, _: &Path) {}

    pub fn wait(&self, timeout: Duration) {
        std::thread::sleep(timeout);
    }
}
