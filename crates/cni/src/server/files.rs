//! Reads, watches and writes the runtime's CNI binary and configuration directories.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::Value;

use crate::PLUGIN_TYPE;
use crate::conflist::{self, ConfigDir};

/// This is readable even after an upgrade has replaced the file that we were started from.
const OUR_BINARY: &str = "/proc/self/exe";
/// containerd refuses a larger configuration file.
const MAX_CONFIG: u64 = 2 << 20;

pub(super) struct Binary {
    pub path: PathBuf,
    /// The file's inode, size and ctime when it last matched our binary, so that it need not be read again.
    verified: Option<(u64, u64, i64, i64)>,
}

impl Binary {
    pub fn new(dir: &Path) -> Self {
        Self {
            path: dir.join(PLUGIN_TYPE),
            verified: None,
        }
    }

    /// Returns whether it had to be written.
    pub fn install(&mut self) -> io::Result<bool> {
        let stamp = (self
            .path
            .metadata()
            .ok()
            .filter(|found| found.is_file() && found.mode() & 0o100 != 0))
        .map(|found| (found.ino(), found.len(), found.ctime(), found.ctime_nsec()));
        if stamp.is_some() && (stamp == self.verified || is_our_binary(&self.path)?) {
            self.verified = stamp;
            return Ok(false);
        }
        replace(&self.path, 0o755, File::open(OUR_BINARY)?).map(|()| true)
    }
}

fn is_our_binary(path: &Path) -> io::Result<bool> {
    let mut ours = BufReader::new(File::open(OUR_BINARY)?);
    let mut theirs = BufReader::new(File::open(path)?);
    loop {
        let left = ours.fill_buf()?;
        let right = theirs.fill_buf()?;
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left == right);
        }
        ours.consume(length);
        theirs.consume(length);
    }
}

pub(super) fn read_configs(dir: &Path) -> io::Result<ConfigDir> {
    let mut configs = ConfigDir::new();
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(configs),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if conflist::is_candidate(&name) && !entry.path().is_dir() {
            configs.insert(name, read_json(&entry.path()).map_err(Arc::new));
        }
    }
    Ok(configs)
}

pub(super) fn read_json(path: &Path) -> io::Result<Value> {
    // Opening a pipe would block.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(serde_json::from_reader(BufReader::new(
        File::open(path)?.take(MAX_CONFIG),
    ))?)
}

pub(super) fn write_config(path: &Path, config: &Value) -> io::Result<()> {
    replace(path, 0o644, format!("{config:#}\n").as_bytes())
}

/// Finds the temporary files that interrupted writes have left of the `wanted` files. Each is named `.NAME.` and six
/// random characters, which no runtime takes for a configuration.
pub(super) fn temp_files(dir: &Path, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = PathBuf> {
    let is_temp_file = move |found: &str| {
        let parts = found.strip_prefix('.').and_then(|rest| rest.rsplit_once('.'));
        parts.is_some_and(|(name, random)| wanted(name) && random.len() == 6)
    };
    (fs::read_dir(dir).into_iter().flatten().flatten())
        .filter(move |entry| entry.file_name().to_str().is_some_and(&is_temp_file))
        .map(|entry| entry.path())
}

fn replace(path: &Path, mode: u32, mut content: impl Read) -> io::Result<()> {
    let (dir, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(dir)?;
    for temp_file in temp_files(dir, |found| name == found) {
        _ = fs::remove_file(temp_file);
    }
    let mut file = AtomicWriteFile::open(path)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.commit()
}

/// A node can run out of inotify instances, and then this only sleeps.
pub(super) struct DirWatcher(Option<OwnedFd>);

impl DirWatcher {
    pub fn new() -> Self {
        Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok())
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
