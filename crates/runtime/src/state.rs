//! Checkpoints. Each role has one JSON file, of the form `{"version": N, "node": …, "state": …}`.

use std::fs::DirEntry;
use std::io::{self, BufWriter, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use atomic_write_file::AtomicWriteFile;
use prometheus_client::metrics::counter::Counter;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::metrics::{Labelled, Metrics};
use crate::stale_marker::StaleMarker;
use crate::status::Status;

/// The ipam role hands out nothing while it cannot save this.
pub const IPAM_FILE: &str = "ipam.json";
/// The flow record. No pod depends on it.
pub const FLOWS_FILE: &str = "flows.json";

const WRITE_BUFFER_BYTES: usize = 64 * 1024;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u64,
    node: String,
    state: T,
}

pub fn boot_id() -> Option<String> {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned()).filter(|id| !id.is_empty())
}

/// No sandbox outlives a reboot. An ID that could not be read proves none.
pub fn is_another_boot(then: &Option<String>, now: &Option<String>) -> bool {
    then.is_some() && now.is_some() && then != now
}

/// Identifies our network namespace within one boot. Its inode would not, since those are reused.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "rustix has no wrapper for this socket option")]
pub fn netns_cookie() -> Option<u64> {
    use std::os::fd::AsRawFd;

    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    let mut cookie = 0_u64;
    let mut length = libc::socklen_t::try_from(size_of::<u64>()).ok()?;
    // SAFETY: The socket is open, and the kernel writes at most `length` bytes, which `cookie` has.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut length,
        )
    };
    (result == 0).then_some(cookie)
}

#[cfg(not(target_os = "linux"))]
pub fn netns_cookie() -> Option<u64> {
    None
}

/// A node that is a container restarts with the same boot ID, but in a new network namespace, where
/// interface indexes start again.
pub fn is_another_netns(then: Option<u64>) -> bool {
    then.zip(netns_cookie()).is_some_and(|(then, now)| then != now)
}

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    cfg_select! {
        windows => crate::administrators::create_dir_all(path),
        _ => std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
            .recursive(true)
            .create(path),
    }
}

/// Whether the error proves that there is no such file.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    )
}

/// Reads a checkpoint from outside the agent, and leaves the file as it is.
pub fn read<T: DeserializeOwned>(path: &Path, version: u64) -> io::Result<T> {
    let envelope: Envelope<T> = serde_json::from_slice(&std::fs::read(path)?)?;
    if envelope.version > version {
        return Err(io::Error::other("it is from a newer version"));
    }
    Ok(envelope.state)
}

/// Renames a damaged file, and says what became of it.
pub fn rename_damaged(path: &Path) -> String {
    let stamp = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis();
    let aside = path.with_added_extension(format!("damaged-{stamp}"));
    match std::fs::rename(path, &aside) {
        Ok(()) => format!("set aside as {}", aside.display()),
        Err(error) => format!("it cannot be set aside: {error}"),
    }
}

#[derive(Clone)]
pub struct StateDir {
    path: PathBuf,
    node: String,
    cni_socket: PathBuf,
    errors: Labelled<Counter>,
    status: Status,
}

impl StateDir {
    /// The caller holds the directory's lock.
    pub fn new(path: &Path, node: &str, cni_socket: &Path, status: Status, metrics: &Metrics) -> Self {
        let errors = metrics.register("state_errors", "Saved state that could not be read or written");
        Self {
            path: path.into(),
            node: node.into(),
            cni_socket: cni_socket.into(),
            errors,
            status,
        }
    }

    /// Opens a file, with its content if it has any that can be used. Faults are logged and counted.
    pub fn open<T: Serialize + DeserializeOwned>(
        &self,
        name: &'static str,
        version: u64,
    ) -> (StateFile<T>, Option<T>) {
        self.remove_unfinished_writes(name);
        let errors = self.errors.get_or_create(&[("file", name)]).clone();
        let mut file = StateFile {
            path: self.path.join(name),
            node: self.node.clone(),
            version,
            name,
            refusal: None,
            errors,
            status: self.status.clone(),
            content: PhantomData,
        };
        let content = file.load().unwrap_or_else(|message| {
            file.report(&message);
            None
        });
        self.status.set_state_error(name, file.refusal());
        (file, content)
    }

    pub fn stale_marker(&self, name: &str) -> StaleMarker {
        StaleMarker::new(name, &self.path, &self.cni_socket)
    }

    pub fn has_saved_state(&self) -> bool {
        self.entries().any(|entry| {
            entry
                .path()
                .extension()
                .is_some_and(|extension| extension == "json")
        })
    }

    fn entries(&self) -> impl Iterator<Item = DirEntry> + use<> {
        std::fs::read_dir(&self.path).into_iter().flatten().flatten()
    }

    fn remove_unfinished_writes(&self, name: &str) {
        let prefix = format!(".{name}.");
        for entry in self
            .entries()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        {
            _ = std::fs::remove_file(entry.path());
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    /// The file must not be overwritten. The text says why.
    #[error("{0}")]
    Refused(String),
    #[error("cannot save {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
}

pub struct StateFile<T> {
    path: PathBuf,
    node: String,
    version: u64,
    name: &'static str,
    /// Why the file is never written. It is, or may be, from a newer version, which will need it again.
    refusal: Option<String>,
    errors: Counter,
    status: Status,
    content: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned> StateFile<T> {
    /// Blocks until the state is on disk. A failure is logged and counted, leaves the old file
    /// whole, and returns `false`: try again later.
    pub fn save(&self, state: &T) -> bool {
        self.try_save(state).is_ok()
    }

    /// The same, with the cause.
    pub fn try_save(&self, state: &T) -> Result<(), SaveError> {
        let saved = match &self.refusal {
            Some(refusal) => Err(SaveError::Refused(refusal.clone())),
            None => self.write(state).map_err(|cause| SaveError::Write {
                path: self.path.clone(),
                cause,
            }),
        };
        let error = saved.as_ref().err().map(ToString::to_string);
        let has_changed = self.status.set_state_error(self.name, error.as_deref());
        if let Some(error) = error {
            self.errors.inc();
            if has_changed {
                tracing::error!(file = %self.path.display(), error, "saved state cannot be written");
            }
        }
        saved
    }

    /// Why every save fails, if the file is one that must not be overwritten.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Blocks until the file is gone from the disk. A file that must not be overwritten stays.
    pub fn remove(&self) -> io::Result<()> {
        if let Some(refusal) = &self.refusal {
            return Err(io::Error::other(refusal.clone()));
        }
        std::fs::remove_file(&self.path)?;
        // Windows cannot open a directory as a file.
        match self.path.parent().filter(|_| cfg!(unix)) {
            Some(dir) => std::fs::File::open(dir)?.sync_all(),
            None => Ok(()),
        }
    }

    fn write(&self, state: &T) -> io::Result<()> {
        // The agent starts even if the directory cannot be created.
        self.path.parent().map_or(Ok(()), create_private_dir)?;
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, AtomicWriteFile::open(&self.path)?);
        serde_json::to_writer(
            &mut file,
            &Envelope {
                version: self.version,
                node: self.node.clone(),
                state,
            },
        )?;
        file.write_all(b"\n")?;
        file.into_inner()?.commit()
    }

    fn load(&mut self) -> Result<Option<T>, String> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let bytes = match std::fs::read(&self.path) {
            Ok(bytes) => bytes,
            Err(error) if is_absent(&error) => return Ok(None),
            Err(error) => {
                return Err(self.refuse(format!(
                    "cannot be read ({error}); it is left untouched, and nothing is saved until the agent is restarted"
                )));
            }
        };
        let Header { version } =
            serde_json::from_slice(&bytes).map_err(|error| self.rename_damaged(&error))?;
        if version > self.version {
            return Err(self.refuse(format!(
                "is from a newer version (format {version}; this version reads up to {}); it is left untouched, \
                 and nothing is saved until it is removed and the agent restarted",
                self.version
            )));
        }
        let envelope: Envelope<T> =
            serde_json::from_slice(&bytes).map_err(|error| self.rename_damaged(&error))?;
        // A disk cloned from another node would have us translate to that node's address.
        if envelope.node != self.node {
            return Err(format!("is of the node {:?}, and is ignored", envelope.node));
        }
        Ok(Some(envelope.state))
    }

    fn refuse(&mut self, reason: String) -> String {
        self.refusal = Some(format!("cannot save {}: it {reason}", self.path.display()));
        reason
    }

    fn rename_damaged(&self, damage: &serde_json::Error) -> String {
        format!("is damaged ({damage}); {}", rename_damaged(&self.path))
    }

    /// Logs and counts an error of another file that is written together with this one.
    pub fn report_related_error(&self, error: &impl ToString) -> String {
        self.errors.inc();
        tracing::error!("{}", error.to_string());
        error.to_string()
    }

    fn report(&self, message: &str) {
        self.errors.inc();
        tracing::error!(file = %self.path.display(), "saved state {message}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(dir: &Path) -> (StateFile<Vec<u8>>, Option<Vec<u8>>) {
        open_as(dir, "n1")
    }

    fn open_as(dir: &Path, node: &str) -> (StateFile<Vec<u8>>, Option<Vec<u8>>) {
        let metrics = Metrics::default();
        let status = Status::new(&Default::default(), &metrics);
        StateDir::new(dir, node, &dir.join("agent.sock"), status, &metrics).open("role.json", 1)
    }

    fn names(dir: &Path) -> Vec<String> {
        dir.read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    #[test]
    fn what_was_saved_comes_back_and_unfinished_writes_go() {
        let dir = tempfile::tempdir().unwrap();
        let (file, content) = open(dir.path());
        assert_eq!(content, None);
        assert!(file.save(&vec![1, 2]));
        std::fs::write(dir.path().join(".role.json.aB3xYz"), "{").unwrap();
        let (file, content) = open(dir.path());
        assert_eq!((content, file.errors.get()), (Some(vec![1, 2]), 0));
        assert_eq!(names(dir.path()), ["role.json"]);
    }

    #[test]
    fn a_damaged_file_is_set_aside_whole() {
        for damaged in [
            "",
            "\0\0\0\0",
            r#"{"version":1,"state":[1,"#,
            r#"{"version":1,"node":"n1","state":"x"}"#,
        ] {
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join("role.json"), damaged).unwrap();
            let (file, content) = open(dir.path());
            assert_eq!((content, file.errors.get()), (None, 1));
            let [aside] = &names(dir.path())[..] else {
                panic!("one file expected")
            };
            assert!(aside.starts_with("role.json.damaged-"));
            assert_eq!(std::fs::read_to_string(dir.path().join(aside)).unwrap(), damaged);
        }
    }

    #[test]
    fn a_newer_file_is_neither_read_nor_overwritten() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("role.json");
        let newer = r#"{"version":2,"state":[7]}"#;
        std::fs::write(&path, newer).unwrap();
        let (file, content) = open(dir.path());
        assert_eq!((content, file.errors.get()), (None, 1));
        assert!(!file.save(&vec![1]));
        assert_eq!(std::fs::read_to_string(path).unwrap(), newer);
    }

    #[test]
    fn only_two_known_boot_ids_can_differ() {
        let [b1, b2] = ["b1", "b2"].map(|id| Some(id.to_owned()));
        assert_eq!(
            [&b1, &b2, &None].map(|now| is_another_boot(&b1, now)),
            [false, true, false]
        );
        assert!(!is_another_boot(&None, &b2));
    }

    #[test]
    fn another_nodes_file_is_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let (theirs, _) = open_as(dir.path(), "n2");
        assert!(theirs.save(&vec![1]));
        assert_eq!(open(dir.path()).1, None);
    }

    #[test]
    fn a_failed_write_is_counted() {
        let dir = tempfile::tempdir().unwrap();
        let (file, _) = open(dir.path());
        std::fs::create_dir(dir.path().join("role.json")).unwrap();
        assert!(!file.save(&vec![1]));
        assert_eq!(file.errors.get(), 1);
    }
}
