//! Finding manifest files and reading their text.

use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use walkdir::{DirEntry, WalkDir};

use super::Problem;

pub(super) const STANDARD_INPUT: &str = "-";

/// The files that `path` stands for, in a fixed order.
pub(super) fn find(path: &Path) -> Result<Vec<PathBuf>, Problem> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    // Hidden entries are editors' and writers' temporary files, and the inner copies of a mounted ConfigMap.
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    let mut files = Vec::new();
    for entry in
        WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible)
    {
        match entry {
            Ok(entry) if entry.file_type().is_file() && is_manifest(entry.path()) => {
                files.push(entry.into_path())
            }
            Ok(_) => {}
            Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => {}
            Err(error) => return Err(Problem::in_file(path.display(), error)),
        }
    }
    if files.is_empty() {
        return Err(Problem::in_file(path.display(), "holds no .yaml, .yml or .json file"));
    }
    Ok(files)
}

fn is_manifest(path: &Path) -> bool {
    // It may have no kind, which in any other file is an error.
    path.file_stem().is_some_and(|stem| stem != "kustomization")
        && path
            .extension()
            .is_some_and(|found| ["yaml", "yml", "json"].iter().any(|e| found.eq_ignore_ascii_case(e)))
}

pub(super) fn label(path: &Path) -> String {
    if path == Path::new(STANDARD_INPUT) { "standard input".into() } else { path.display().to_string() }
}

pub(super) fn read(path: &Path) -> Result<String, Problem> {
    let bytes = if path == Path::new(STANDARD_INPUT) {
        let mut bytes = Vec::new();
        std::io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        std::fs::read(path)
    };
    let bytes = bytes.map_err(|error| Problem::in_file(label(path), error))?;
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let text =
        text.ok_or_else(|| Problem::in_file(label(path), format!("is not {} text", encoding.name())))?;
    // A parser may take a NUL for the end, and a crash can leave a file's tail zeroed.
    if text.contains('\0') {
        return Err(Problem::in_file(
            label(path),
            "holds NUL bytes: damaged, or UTF-16 with no byte order mark",
        ));
    }
    Ok(text.into_owned())
}
