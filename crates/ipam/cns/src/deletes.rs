//! Async deletes. When Azure's plugins cannot reach the API, they leave each release as a file: its name is
//! the container's ID, and its content is the interface's ID.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use fairlead_model::lease::Sandbox;

use crate::{MAX_ID_LEN, is_id};

/// The plugins hard-code this path, on Windows too.
pub const DEFAULT_PATH: &str = "/var/run/azure-vnet/deleteIDs";

#[derive(Clone, Debug)]
pub struct AsyncDeletes(PathBuf);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingDelete {
    /// Its `interface` is empty if the file was, since the plugins do not write it in one step.
    pub sandbox: Sandbox,
    path: PathBuf,
}

impl AsyncDeletes {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The plugins do not make the directory, and without it their DEL fails.
    pub fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)
    }

    /// Lists the pending deletes in order of name. A missing directory is created again.
    pub fn list(&self) -> io::Result<Vec<PendingDelete>> {
        self.create()?;
        let mut all = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let Ok(container) = entry.file_name().into_string() else {
                continue;
            };
            if container.starts_with('.') || !entry.file_type().is_ok_and(|kind| kind.is_file()) {
                continue;
            }
            // An unreadable file waits for the next listing, and does not delay the others.
            if let Ok(interface) = interface_in(&entry.path()) {
                all.push(PendingDelete {
                    sandbox: Sandbox { container, interface },
                    path: entry.path(),
                });
            }
        }
        all.sort_by(|one, other| one.sandbox.cmp(&other.sandbox));
        Ok(all)
    }

    /// Call it once the release is saved. A file that now names another interface is a new request, and stays.
    pub fn forget(&self, pending: &PendingDelete) -> io::Result<()> {
        let released = &pending.sandbox.interface;
        let removal = interface_in(&pending.path).and_then(|named| {
            if released.is_empty() || named == *released {
                fs::remove_file(&pending.path)
            } else {
                Ok(())
            }
        });
        match removal {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

/// Returns an empty string if the content is not an ID, as when a power cut has filled the file with NUL
/// bytes.
fn interface_in(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(2 * MAX_ID_LEN as u64)
        .read_to_end(&mut bytes)?;
    Ok(str::from_utf8(bytes.trim_ascii())
        .ok()
        .filter(|text| is_id(text))
        .unwrap_or_default()
        .to_owned())
}
