//! DELs that the agent did not confirm, left for it as empty files beside its socket.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::wire::Attachment;

/// With the agent gone for good, every retry of every pod leaves a file, and the directory is in memory.
pub(crate) const MAX_FILES: usize = 4096;
/// No container's ID has either. On Windows, a colon would name a stream within a file.
const SEPARATOR: char = if cfg!(windows) { '@' } else { ':' };

#[derive(Clone, Debug)]
pub struct MissedDels(PathBuf);

impl MissedDels {
    pub fn beside(socket: &Path) -> Self {
        Self(socket.with_added_extension("missed"))
    }

    /// The IPAM plugin's DELs are kept apart, because the chained plugin's DEL comes first, while the address is still in use.
    pub fn of_leases(socket: &Path) -> Self {
        Self(socket.with_added_extension("missed-leases"))
    }

    /// If no agent has made the socket's directory since boot, none has a binding to end.
    pub(crate) fn record(&self, attachment: &Attachment) -> io::Result<()> {
        match fs::create_dir(&self.0) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ if self.list().len() >= MAX_FILES => {
                Err(io::Error::other(format!("{MAX_FILES} are waiting already")))
            }
            _ => fs::write(self.path(attachment), ""),
        }
    }

    pub fn list(&self) -> BTreeSet<Attachment> {
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let (container, interface) = name.to_str()?.split_once(SEPARATOR)?;
            Some(Attachment {
                container: container.into(),
                interface: interface.into(),
            })
        };
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(parse)
            .collect()
    }

    pub fn forget(&self, attachment: &Attachment) {
        _ = fs::remove_file(self.path(attachment));
    }

    pub fn clear(&self) {
        for attachment in self.list() {
            self.forget(&attachment);
        }
        _ = fs::remove_dir(&self.0);
    }

    fn path(&self, attachment: &Attachment) -> PathBuf {
        let Attachment { container, interface } = attachment;
        self.0.join(format!("{container}{SEPARATOR}{interface}"))
    }
}
