//! The files in which Azure's programs record who holds which address.
//!
//! `azure-endpoints.json` is CNS's: we read it to take a node over, and keep it so that CNS can take
//! the node back. `azure-vnet.json` is the stateful plugin's, and only ever read.

mod endpoint;
mod endpoints;
mod vnet;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

pub use endpoint::{Endpoint, Interface, Update, UpdateError};
pub use endpoints::Endpoints;
pub use vnet::vnet_owners;

use crate::go::{self, Decode};

pub const ENDPOINTS_FILE: &str = "azure-endpoints.json";
pub const ENDPOINTS_DIR: &str = if cfg!(windows) {
    r"C:\k\azurecns"
} else {
    "/var/run/azure-cns"
};
pub const VNET_PATH: &str = if cfg!(windows) {
    r"C:\k\azure-vnet.json"
} else {
    "/var/run/azure-vnet.json"
};

/// Where CNS keeps its file: in the directory `$CNSStoreFilePath`, or else in [`ENDPOINTS_DIR`].
pub fn endpoints_path() -> PathBuf {
    let dir = env::var_os("CNSStoreFilePath").filter(|dir| !dir.is_empty());
    dir.map_or_else(|| PathBuf::from(ENDPOINTS_DIR), PathBuf::from)
        .join(ENDPOINTS_FILE)
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("{} cannot be read: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{} cannot be written: {error}", path.display())]
    Unwritable { path: PathBuf, error: io::Error },
    #[error("{} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: Damage },
}

#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("it is empty")]
    Empty,
    #[error("it holds NUL bytes")]
    NulBytes,
    #[error("it is cut short")]
    Truncated,
    #[error(transparent)]
    Json(go::JsonError),
}

impl StateError {
    /// Whether the content is at fault, so that reading it again will not help.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. })
    }
}

fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, StateError> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(StateError::Unreadable {
            path: path.into(),
            error,
        }),
    }
}

fn parse<T: Decode>(path: &Path, bytes: &[u8]) -> Result<T, StateError> {
    go::parse(bytes).map_err(|error| {
        let cause = match error {
            _ if bytes.trim_ascii().is_empty() => Damage::Empty,
            _ if bytes.contains(&0) => Damage::NulBytes,
            go::JsonError::Syntax(error) if error.is_eof() => Damage::Truncated,
            other => Damage::Json(other),
        };
        StateError::Damaged {
            path: path.into(),
            cause,
        }
    })
}

/// Only an infra interface has its addresses from the node's pool.
fn is_infra(nic_type: &str) -> bool {
    matches!(nic_type, "" | "InfraNIC")
}
