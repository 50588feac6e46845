//! Replacing a file that another program reads.

use std::io::{self, Write};
use std::{fs, path};

use atomic_write_file::AtomicWriteFile;

/// `AtomicWriteFile` ends a draft's name with this many random characters.
const DRAFT_SUFFIX: usize = 6;

/// One step, synced. A failure leaves the old file whole. A path has one writer at a time.
pub fn replace(path: &path::Path, content: &[u8]) -> io::Result<()> {
    let path = path::absolute(path)?;
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::IsADirectory.into());
    };
    fs::create_dir_all(folder)?;
    remove_drafts(folder, &format!(".{}.", name.display()))?;
    let mut draft = AtomicWriteFile::open(&path)?;
    draft.write_all(content)?;
    draft.commit()
}

/// Each kill in mid-write leaves one, often on a small disk in memory.
fn remove_drafts(folder: &path::Path, prefix: &str) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name();
        if name.len() == prefix.len() + DRAFT_SUFFIX && name.to_string_lossy().starts_with(prefix) {
            _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
