//! Finds manifest files, and decodes their bytes to text.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use walkdir::{DirEntry, WalkDir};

use super::{Diagnostic, DiagnosticKind, kustomize};

/// A dump of 150,000 pods takes about 1 GiB, and twice that as UTF-16.
const MAX_FILE_GIB: u64 = 4;

pub(super) const STANDARD_INPUT: &str = "-";

/// Returns the files that `path` stands for, in a fixed order. Of a directory's, only the wanted ones.
pub(super) fn find(path: &Path, is_wanted: fn(&Path) -> bool) -> Result<Vec<PathBuf>, Diagnostic> {
    walk(path, is_wanted, |_| false)
}

/// Returns all files. A checkout may have links to what was not built yet, and links to its own directories.
pub(super) fn find_in_repository(path: &Path) -> Result<Vec<PathBuf>, Diagnostic> {
    let is_dangling = |link: &Path| link.is_symlink() && matches!(link.try_exists(), Ok(false));
    walk(
        path,
        |_| true,
        |error| {
            error.loop_ancestor().is_some()
                || error
                    .path()
                    .is_some_and(|link| is_dangling(link) && !is_manifest(link))
        },
    )
}

fn walk(
    path: &Path,
    is_wanted: fn(&Path) -> bool,
    is_harmless: impl Fn(&walkdir::Error) -> bool,
) -> Result<Vec<PathBuf>, Diagnostic> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    // Hidden entries are editors' and writers' temporary files, and the inner copies of a mounted ConfigMap.
    let is_hidden = |path: &Path| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    let mut files = Vec::new();
    for entry in WalkDir::new(path)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_visible)
    {
        match entry {
            Ok(entry) if entry.file_type().is_file() && is_wanted(entry.path()) => {
                files.push(entry.into_path())
            }
            Ok(_) => {}
            Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => {}
            Err(error) if is_harmless(&error) => {}
            Err(error) => {
                return Err(Diagnostic::in_file(
                    DiagnosticKind::Inaccessible,
                    path.display(),
                    None,
                    error,
                ));
            }
        }
    }
    Ok(files)
}

pub(super) fn is_manifest(path: &Path) -> bool {
    has_extension(path, &["yaml", "yml", "json"]) || kustomize::is_kustomization(path)
}

pub(super) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let found = path.extension().unwrap_or_default();
    extensions
        .iter()
        .any(|extension| found.eq_ignore_ascii_case(extension))
}

pub(super) fn label(path: &Path) -> String {
    if path == Path::new(STANDARD_INPUT) {
        "standard input".into()
    } else {
        path.display().to_string()
    }
}

/// Passes the text by reference, since a copy of a large dump would double the memory.
pub(super) fn read<T>(path: &Path, use_text: impl FnOnce(&str) -> T) -> Result<T, Diagnostic> {
    let diagnostic = |kind, message: String| Diagnostic::in_file(kind, label(path), None, message);
    let bytes =
        read_bytes(path).map_err(|error| diagnostic(DiagnosticKind::Inaccessible, error.to_string()))?;
    // A byte order mark overrides UTF-8, as in the UTF-16 that PowerShell writes.
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed {
        return Err(diagnostic(
            DiagnosticKind::Unreadable,
            format!("is not {} text", encoding.name()),
        ));
    }
    // A parser may take a NUL for the end, and a crash can leave a file's tail zeroed.
    if text.contains('\0') {
        return Err(diagnostic(
            DiagnosticKind::Unreadable,
            "holds NUL bytes: damaged, or UTF-16 with no byte order mark".into(),
        ));
    }
    Ok(use_text(&text))
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let limit = MAX_FILE_GIB << 30;
    let mut bytes = Vec::new();
    let length = if path == Path::new(STANDARD_INPUT) {
        io::stdin().take(limit + 1).read_to_end(&mut bytes)? as u64
    } else {
        let file = File::open(path)?;
        // A pipe has no length to go by.
        match file.metadata()?.len() {
            length if length > limit => length,
            _ => file.take(limit + 1).read_to_end(&mut bytes)? as u64,
        }
    };
    if length > limit {
        return Err(io::Error::other(format!(
            "is larger than the limit of {MAX_FILE_GIB} GiB"
        )));
    }
    Ok(bytes)
}
