//! Tests that cannot run on this machine say so, instead of passing in silence.

use std::io::Write;
use std::path::PathBuf;
use std::{env, io, thread};

/// Unwraps a `Result<T, MissingPrerequisite>`, or reports the calling test as skipped and returns from it.
#[macro_export]
macro_rules! require {
    ($needed:expr) => {
        match $needed {
            Ok(found) => found,
            Err(missing) => return $crate::MissingPrerequisite::skip(&missing),
        }
    };
}

/// Something that a test needs and this machine lacks, in words.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MissingPrerequisite(pub String);

impl MissingPrerequisite {
    /// Reports the current test as skipped, or fails it under `FAIRLEAD_NO_SKIP=1`.
    pub fn skip(&self) {
        let forbidden = env::var_os("FAIRLEAD_NO_SKIP").is_some_and(|value| value == "1");
        assert!(
            !forbidden,
            "FAIRLEAD_NO_SKIP=1 forbids skipping this test: {self}"
        );
        let line = format!(
            "SKIPPED {}: {self}\n",
            thread::current().name().unwrap_or("a test")
        );
        // The harness would capture `eprintln!`, and discard it when the test passes.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

/// Finds a program in `PATH`.
pub fn tool(name: &str) -> Result<PathBuf, MissingPrerequisite> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
        .ok_or_else(|| MissingPrerequisite(format!("{name} is not in PATH; `make test` installs it")))
}

/// Finds a file or directory among other projects' test data, which is kept outside the checkout.
pub fn upstream_data(relative: &str) -> Result<PathBuf, MissingPrerequisite> {
    let root = env::var_os("FAIRLEAD_UPSTREAM_DATA").map_or_else(
        || crate::repo_root().join("../shared/upstream-data"),
        PathBuf::from,
    );
    let path = root.join(relative);
    path.canonicalize()
        .map_err(|error| MissingPrerequisite(format!("no upstream data at {}: {error}", path.display())))
}
