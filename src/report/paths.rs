//! Names files as a code host does: from the root of their repository, with forward slashes.

use std::path::{Path, PathBuf};
use std::{env, fs};

use fairlead_manifests::Location;

/// What a [`Location`] has in place of a file's name.
const STANDARD_INPUT: &str = "standard input";

pub enum Place {
    Repository(String),
    /// The absolute path of a file that is neither in a Git checkout nor under the working directory.
    Elsewhere(String),
    /// The cluster, or standard input.
    NoFile(&'static str),
}

impl Place {
    pub fn of(location: &Location) -> Self {
        let path = match location.file.as_deref() {
            None => return Self::NoFile("cluster"),
            Some(STANDARD_INPUT) => return Self::NoFile(STANDARD_INPUT),
            Some(file) => resolve(Path::new(file)),
        };
        // In a linked worktree, `.git` is a file.
        let checkout = path.ancestors().find(|dir| dir.join(".git").exists());
        let root = checkout.map_or_else(|| resolve(Path::new(".")), Path::to_owned);
        match path.strip_prefix(root) {
            Ok(relative) if relative == Path::new("") => Self::Repository(".".into()),
            Ok(relative) => Self::Repository(with_slashes(relative)),
            Err(_) => Self::Elsewhere(with_slashes(&path)),
        }
    }
}

/// Returns where something that only a diff's old side has would be on the new side, which is what a
/// reviewer sees. The line is dropped if the file is still there with other contents.
pub fn on_new_side(old: &Location, old_path: &Path, new_path: &Path) -> Location {
    let Some(old_file) = old.file.as_deref().map(Path::new) else {
        return old.clone();
    };
    let new_file = match old_file.strip_prefix(old_path) {
        Ok(rest) if rest == Path::new("") && new_path.is_file() => new_path.to_owned(),
        Ok(rest) if rest != Path::new("") && new_path.is_dir() => new_path.join(rest),
        _ => return old.clone(),
    };
    let is_edited = fs::read(&new_file).is_ok_and(|new| fs::read(old_file).is_ok_and(|old| old != new));
    Location {
        file: Some(new_file.to_string_lossy().into()),
        line: old.line.filter(|_| !is_edited),
    }
}

/// Follows `..` and links as far as the path exists, since a deleted file has a place too.
fn resolve(path: &Path) -> PathBuf {
    let absolute = env::current_dir().unwrap_or_default().join(path);
    let resolved = absolute.ancestors().find_map(|existing| {
        let mut resolved = existing.canonicalize().ok()?;
        resolved.extend(absolute.strip_prefix(existing).ok()?);
        Some(resolved)
    });
    resolved.unwrap_or(absolute)
}

fn with_slashes(path: &Path) -> String {
    // On Windows, a canonical path starts with this prefix.
    path.to_string_lossy()
        .trim_start_matches(r"\\?\")
        .replace(std::path::MAIN_SEPARATOR, "/")
}
