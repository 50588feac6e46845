//! Manifest files as a source: the same objects as a cluster's, with no cluster.

mod depth_limit;
mod diagnostic;
mod documents;
mod files;
#[cfg(test)]
mod fuzz;
mod inventory;
mod json;
mod kinds;
mod lines;
pub mod live;
mod objects;
mod overlay;
mod packed;
mod reader;
mod snapshot;
#[cfg(test)]
mod tests;
mod unsupported;
mod warnings;
mod watch;

use std::path::PathBuf;

pub use self::diagnostic::{Diagnostic, DiagnosticKind, LoadError, Location};
pub use self::kinds::Purpose;
pub use self::reader::Reader;
pub use self::snapshot::{PolicyLocations, Snapshot};
pub use self::watch::{FirstLoad, watch};

/// Reads files, directories (recursively) and `-` for standard input. Any error fails the whole.
pub fn load(paths: &[PathBuf]) -> Result<Snapshot, LoadError> {
    let mut reader = Reader::default();
    reader.read_paths(paths);
    reader.finish()
}
