//! The installer's files on Linux.

use std::fs::{Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// The inode, the size and the ctime.
pub(super) type Stamp = (u64, u64, i64, i64);

/// This is readable even after an upgrade has replaced the file that we were started from.
pub(super) fn our_binary() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

/// Returns `None` if the file is not executable.
pub(super) fn stamp_of_program(found: &Metadata) -> Option<Stamp> {
    (found.mode() & 0o100 != 0).then(|| (found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
}

pub(super) fn write(path: &Path, mode: u32, mut content: impl Read) -> io::Result<()> {
    let mut file = AtomicWriteFile::open(path)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.commit()
}

/// A node can run out of inotify instances, and then this only sleeps.
pub(in crate::server) struct DirWatcher(Option<OwnedFd>);

impl DirWatcher {
    pub fn new() -> Self {
        Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok())
    }

    pub fn is_watching(&self) -> bool {
        self.0.is_some()
    }

    /// Call this before each read of the directory, which may have been created or replaced since the last.
    pub fn watch(&self, dir: &Path) {
        let Some(events) = &self.0 else { return };
        let changes = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        _ = inotify::add_watch(events, dir, changes);
        while rustix::io::read(events, &mut [0; 4096]).is_ok() {}
    }

    pub fn wait(&self, timeout: Duration) {
        match (&self.0, timeout.try_into()) {
            (Some(events), Ok(timeout)) => {
                _ = poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&timeout))
            }
            _ => std::thread::sleep(timeout),
        }
    }
}
