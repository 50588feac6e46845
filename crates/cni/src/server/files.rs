//! The runtime's two folders: reading them, hearing of changes, and putting our files there.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::PLUGIN_TYPE;
use crate::conflist::{self, Folder};
use atomic_write_file::AtomicWriteFile;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::Value;

/// Readable even after an upgrade has replaced the file that we were started from.
const OUR_BINARY: &str = "/proc/self/exe";
/// containerd refuses a larger one.
const MAX_CONFIG: u64 = 2 << 20;

pub(super) struct Binary {
    pub path: PathBuf,
    /// Of the file when it was last found right, so that it need not be read again.
    verified: Option<(u64, u64, i64, i64)>,
}

impl Binary {
    pub fn new(folder: &Path) -> Self {
        Self {
            path: folder.join(PLUGIN_TYPE),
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
    let (mut ours, mut theirs) = (
        BufReader::new(File::open(OUR_BINARY)?),
        BufReader::new(File::open(path)?),
    );
    loop {
        let (left, right) = (ours.fill_buf()?, theirs.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left == right);
        }
        ours.consume(length);
        theirs.consume(length);
    }
}

pub(super) fn read_configs(folder: &Path) -> io::Result<Folder> {
    let mut configs = Folder::new();
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(configs),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if conflist::is_candidate(&name) && !entry.path().is_dir() {
            configs.insert(name, read_json(&entry.path()).map_err(|error| error.to_string()));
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

/// What cut-off writes have left of the files whose names are `wanted`. A draft is `.NAME.` and six
/// random characters, which no runtime takes for a configuration.
pub(super) fn drafts(folder: &Path, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = PathBuf> {
    let is_draft = move |found: &str| {
        let parts = found.strip_prefix('.').and_then(|rest| rest.rsplit_once('.'));
        parts.is_some_and(|(name, random)| wanted(name) && random.len() == 6)
    };
    (fs::read_dir(folder).into_iter().flatten().flatten())
        .filter(move |entry| entry.file_name().to_str().is_some_and(&is_draft))
        .map(|entry| entry.path())
}

fn replace(path: &Path, mode: u32, mut content: impl Read) -> io::Result<()> {
    let (folder, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    drafts(folder, |found| name == found).for_each(|draft| _ = fs::remove_file(draft));
    let mut file = AtomicWriteFile::open(path)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.commit()
}

/// Without inotify, of which a node can run out, waiting is all that it does.
pub(super) struct Changes(Option<OwnedFd>);

impl Changes {
    pub fn new() -> Self {
        Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok())
    }

    /// Call it before each look at the directory, which may have been made or replaced since the last.
    pub fn watch(&self, folder: &Path) {
        let Some(events) = &self.0 else { return };
        let changes = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        _ = inotify::add_watch(events, folder, changes);
        while rustix::io::read(events, &mut [0; 4096]).is_ok() {}
    }

    pub fn wait(&self, longest: Duration) {
        match (&self.0, longest.try_into()) {
            (Some(events), Ok(longest)) => {
                _ = poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&longest))
            }
            _ => std::thread::sleep(longest),
        }
    }
}
