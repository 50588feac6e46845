//! Reads, watches and writes the runtime's CNI binary and configuration directories.

#[cfg_attr(windows, path = "files/windows.rs")]
#[cfg_attr(not(windows), path = "files/linux.rs")]
mod os;

use std::env::consts::EXE_SUFFIX;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

pub(super) use self::os::DirWatcher;
use crate::PLUGIN_TYPE;
use crate::conflist::{self, ConfigDir};

/// containerd refuses a larger configuration file.
const MAX_CONFIG: u64 = 2 << 20;

pub(super) struct Binary {
    pub path: PathBuf,
    /// The file's metadata when it last matched our binary, so that it need not be read again.
    verified: Option<os::Stamp>,
}

impl Binary {
    pub fn new(dir: &Path) -> Self {
        Self {
            path: dir.join(program_name(PLUGIN_TYPE)),
            verified: None,
        }
    }

    /// Returns whether it had to be written.
    pub fn install(&mut self) -> io::Result<bool> {
        let found = self.path.metadata().ok().filter(|found| found.is_file());
        let stamp = found.as_ref().and_then(os::stamp_of_program);
        if stamp.is_some() && (stamp == self.verified || is_our_binary(&self.path)?) {
            self.verified = stamp;
            return Ok(false);
        }
        replace(&self.path, 0o755, File::open(os::our_binary()?)?).map(|()| true)
    }
}

/// Returns the name of the file that a runtime runs for a plugin's `type`.
pub(super) fn program_name(plugin: &str) -> String {
    format!("{}{EXE_SUFFIX}", plugin.trim_end_matches(EXE_SUFFIX))
}

fn is_our_binary(path: &Path) -> io::Result<bool> {
    let mut ours = BufReader::new(File::open(os::our_binary()?)?);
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
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_CONFIG).read_to_end(&mut bytes)?;
    // PowerShell starts a file with a byte order mark, of UTF-8 or UTF-16.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    Ok(serde_json::from_str(&text)?)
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

fn replace(path: &Path, mode: u32, content: impl Read) -> io::Result<()> {
    let (dir, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(dir)?;
    for temp_file in temp_files(dir, |found| name == found) {
        _ = fs::remove_file(temp_file);
    }
    os::write(path, mode, content)
}
