//! Reads Kubernetes objects from manifest files, as a source in place of a cluster.
//!
//! `files` turns paths into text, `parse` turns text into documents, and [`Reader`] turns documents into
//! a [`Snapshot`] with diagnostics. [`live`] feeds a cluster's objects to the same reader, so that files
//! can be applied over them. [`watch()`] reloads the files for the agent.

mod agents;
mod cluster_policy;
mod diagnostic;
mod files;
#[cfg(test)]
mod fuzz;
mod gaps;
mod inventory;
mod kinds;
mod kustomize;
pub mod live;
mod objects;
mod openshift;
mod origin;
mod overlay;
mod parse;
mod reader;
mod services;
mod shape;
mod snapshot;
#[cfg(test)]
mod tests;
mod unsupported;
mod warnings;
mod watch;

use std::path::PathBuf;

pub use self::diagnostic::{Diagnostic, DiagnosticKind, LoadError, Location};
pub use self::kinds::Purpose;
pub use self::origin::{IGNORE_ANNOTATION, Origin};
pub use self::overlay::{OmittedPolicy, PruneScope};
pub use self::reader::Reader;
pub use self::snapshot::{PolicyLocations, Snapshot};
pub use self::watch::{FirstLoad, watch};

/// Reads files and directories (recursively) as the agent does. Any error fails the whole.
pub fn load(paths: &[PathBuf]) -> Result<Snapshot, LoadError> {
    let mut reader = Reader::default();
    reader.read_paths(paths);
    reader.finish()
}
