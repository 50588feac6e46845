//! Finding and writing the files that tests use.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The root of the source tree.
pub fn repo_root() -> PathBuf {
    // Clones share one target directory, so the path at compile time may be another clone's.
    let package = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    let root = Path::new(&package)
        .ancestors()
        .find(|dir| dir.join("Cargo.lock").is_file());
    root.unwrap_or_else(|| panic!("no Cargo.lock in or above {}", package.display()))
        .to_owned()
}

/// Replaces a file in one step, so that a reader never sees part of it.
pub fn write_then_rename(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let path = path.as_ref();
    let temporary = path.with_added_extension("tmp");
    fs::write(&temporary, contents)
        .and_then(|()| fs::rename(&temporary, path))
        .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
}
