//! Atomic replacement of a file that another program reads.

use std::io::{self, Write};
use std::{fs, path};

use atomic_write_file::AtomicWriteFile;

/// `AtomicWriteFile` ends a temporary file's name with this many random characters.
const TEMP_SUFFIX_LEN: usize = 6;

/// Replaces the file atomically, and syncs it. A failure leaves the old file whole. A path must have one
/// writer at a time.
pub fn replace(path: &path::Path, content: &[u8]) -> io::Result<()> {
    let path = path::absolute(path)?;
    let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::IsADirectory.into());
    };
    fs::create_dir_all(dir)?;
    remove_temp_files(dir, &format!(".{}.", name.display()))?;
    let mut file = AtomicWriteFile::open(&path)?;
    file.write_all(content)?;
    file.commit()
}

/// Each kill during a write leaves a temporary file, often on a small tmpfs.
fn remove_temp_files(dir: &path::Path, prefix: &str) -> io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten() {
        let name = entry.file_name();
        if name.len() == prefix.len() + TEMP_SUFFIX_LEN && name.to_string_lossy().starts_with(prefix) {
            _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
