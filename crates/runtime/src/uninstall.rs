//! What the roles share in `fairlead uninstall`: its options, outcome and errors, and the saved state's removal.

mod stay;

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;

pub use self::stay::stay;
use crate::lock::{self, Lock};
use crate::stale_marker::StaleMarker;
use crate::{overview, state};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {verb} {path}: {error}")]
    File {
        verb: &'static str,
        path: PathBuf,
        error: io::Error,
    },
    #[error("{0}; stop it first")]
    AgentRunning(crate::Error),
    /// This is a role's own error, whose type this crate cannot name.
    #[error("{0}")]
    Role(Box<dyn std::error::Error + Send + Sync>),
    /// A role carried on past these failures.
    #[error("{}", .0.join("; "))]
    Incomplete(Vec<String>),
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
    #[error("an attempt to uninstall ended abnormally")]
    Task(#[from] tokio::task::JoinError),
}

impl Error {
    pub fn file(verb: &'static str, path: &Path, error: io::Error) -> Self {
        Self::File {
            verb,
            path: path.into(),
            error,
        }
    }

    pub fn role(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Role(Box::new(error))
    }

    /// Succeeds only if there are no failures.
    pub fn unless_empty(failures: impl Iterator<Item = impl ToString>) -> Result<(), Self> {
        let failures: Vec<_> = failures.map(|failure| failure.to_string()).collect();
        if failures.is_empty() {
            Ok(())
        } else {
            Err(Self::Incomplete(failures))
        }
    }
}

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
    pub fn remove_file(&mut self, path: &Path) -> Result<(), Error> {
        match fs::remove_file(path) {
            Ok(()) => self.removed.push(path.display().to_string()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(Error::file("remove", path, error)),
        }
        Ok(())
    }
}

/// The outer error means that an agent is running. The inner one means only that the state directory is unusable,
/// which need not stop the steps that do not use it.
pub fn lock_out_agents(options: &Options) -> Result<Result<Lock, Error>, Error> {
    match lock::acquire(&options.state_dir) {
        Ok(lock) => Ok(Ok(lock)),
        Err(crate::Error::StateDir { path, source }) => Ok(Err(Error::file("use", &path, source))),
        Err(running) => Err(Error::AgentRunning(running)),
    }
}

/// Removes the roles' state files and stale markers, the lock, and the directory if that leaves it empty.
pub fn remove_state(
    options: &Options,
    files: &[&str],
    stale_markers: &[&str],
    lock: Lock,
    outcome: &mut Outcome,
) -> Result<(), Error> {
    let dir = &options.state_dir;
    let entries = match fs::read_dir(dir) {
        Err(error) if state::is_absent(&error) => Vec::new(),
        entries => entries
            .map_err(|error| Error::file("read", dir, error))?
            .flatten()
            .collect(),
    };
    for entry in entries {
        let found = entry.file_name().to_string_lossy().into_owned();
        // A file goes together with its damaged copies and its unfinished writes.
        let is_form_of = |name: &&str| {
            found.strip_prefix('.').unwrap_or(&found) == *name
                || found.starts_with(&format!("{name}.damaged-"))
                || found.starts_with(&format!(".{name}."))
        };
        if files.iter().chain(&[overview::FILE]).any(is_form_of) {
            outcome.remove_file(&entry.path())?;
        }
    }
    for name in stale_markers {
        StaleMarker::new(name, dir, &options.cni_socket).clear();
    }
    // The file goes while the lock is held, or an agent could lock a file that is about to lose its name.
    _ = fs::remove_file(dir.join(lock::FILE));
    drop(lock);
    // The directory may be a mount point, or hold others' files.
    _ = fs::remove_dir(dir);
    Ok(())
}
