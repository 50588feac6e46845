//! Only one agent may run on a node. The kernel holds the locks, so they cannot outlive a killed process.
//!
//! One lock is a file in the state directory. On Linux the status socket is another, which needs no disk.
//! An agent takes each that it can, and runs only if it has one and no other agent has either.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use crate::Error;
use crate::state::create_private_dir;

pub const FILE: &str = "agent.lock";
/// [`is_held`] takes the lock for a moment, so a failed attempt is repeated after this delay.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The locks last until it is dropped.
pub struct Lock {
    pub state_dir: PathBuf,
    file: OnceLock<File>,
    #[cfg(target_os = "linux")]
    pub socket: Option<std::os::unix::net::UnixListener>,
}

pub fn acquire(state_dir: &Path) -> Result<Lock, Error> {
    // The socket comes first, so that a second agent touches no file.
    let lock = Lock {
        state_dir: state_dir.into(),
        file: OnceLock::new(),
        #[cfg(target_os = "linux")]
        socket: crate::status_socket::bind(state_dir)?,
    };
    match lock.ensure_file() {
        Ok(()) => {}
        // A file in the directory's place is a mistake in the flag, and no fault of the disk.
        Err(Error::StateDir { path, source }) if lock.has_socket() && !state_dir.is_file() => {
            tracing::error!(path = %path.display(), error = %source, "cannot use the state directory; will retry");
        }
        Err(error) => return Err(error),
    }
    Ok(lock)
}

impl Lock {
    /// Creates the state directory and locks its file, if that has not been possible so far.
    pub fn ensure_file(&self) -> Result<(), Error> {
        if self.file.get().is_none() {
            _ = self.file.set(lock_file(&self.state_dir)?);
        }
        Ok(())
    }

    fn has_socket(&self) -> bool {
        #[cfg(target_os = "linux")]
        return self.socket.is_some();
        #[cfg(not(target_os = "linux"))]
        false
    }
}

fn lock_file(state_dir: &Path) -> Result<File, Error> {
    let failed = |source| Error::StateDir {
        path: state_dir.into(),
        source,
    };
    create_private_dir(state_dir).map_err(failed)?;
    let path = state_dir.join(FILE);
    let mut options = File::options();
    // Whoever can open the file can take the lock, and keep the agent from starting.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let writable = options.create(true).write(true).truncate(false).open(&path);
    // A file on a read-only disk can still be locked.
    let file = writable.or_else(|error| File::open(&path).map_err(|_| failed(error)))?;
    match file.try_lock().or_else(|_| {
        std::thread::sleep(RETRY_DELAY);
        file.try_lock()
    }) {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(path)),
        Err(TryLockError::Error(source)) => Err(failed(source)),
    }
}

pub fn is_held(state_dir: &Path) -> io::Result<bool> {
    match File::open(state_dir.join(FILE)).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => Ok(false),
        Ok(Err(TryLockError::WouldBlock)) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) | Ok(Err(TryLockError::Error(error))) => Err(error),
    }
}
