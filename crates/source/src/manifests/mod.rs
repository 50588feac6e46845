//! Manifest files as a source: the same objects as a cluster's, with no cluster.

mod documents;
mod files;
mod reader;
mod snapshot;
mod watch;

use std::fmt;
use std::path::PathBuf;

pub use self::reader::Reader;
pub use self::snapshot::Snapshot;
pub use self::watch::{FirstLoad, watch};

/// Reads files, folders (recursively) and `-` for standard input. Any error fails the whole.
pub fn load(paths: &[PathBuf]) -> Result<Snapshot, LoadError> {
    let mut reader = Reader::default();
    reader.read_paths(paths);
    reader.finish()
}

/// Something wrong in a file: where, in which object, and what.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub file: String,
    /// For a fault in an object, the line on which its document starts.
    pub line: Option<u64>,
    pub object: Option<String>,
    pub message: String,
}

impl Problem {
    fn in_file(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self { file: file.to_string(), line: None, object: None, message: message.to_string() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if let Some(object) = &self.object {
            write!(f, ": {object}")?;
        }
        write!(f, ": {}", self.message)
    }
}

#[derive(Debug)]
pub struct LoadError {
    pub problems: Vec<Problem>,
    /// The snapshot, if faulty policies are all that is wrong. They isolate their pods.
    usable: Option<Box<Snapshot>>,
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 20;
        let mut lines: Vec<_> = self.problems.iter().take(SHOWN).map(Problem::to_string).collect();
        if self.problems.len() > SHOWN {
            lines.push(format!("and {} more", self.problems.len() - SHOWN));
        }
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for LoadError {}
