//! One agent to a node. The kernel holds the lock, so it cannot outlive a killed process.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use crate::Error;

pub(crate) const FILE: &str = "agent.lock";
/// Far longer than [`is_held`] keeps the lock.
const SECOND_TRY: Duration = Duration::from_millis(100);

/// The lock lasts while the file is open.
pub(crate) fn acquire(state_dir: &Path) -> Result<File, Error> {
    let failed = |source| Error::StateDir { path: state_dir.into(), source };
    let mut folder = fs::DirBuilder::new();
    // Whoever can open the file can take the lock, and keep the agent from starting.
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    folder.recursive(true).create(state_dir).map_err(failed)?;

    let path = state_dir.join(FILE);
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.create(true).write(true).truncate(false).open(&path).map_err(failed)?;
    match file.try_lock().or_else(|_| {
        std::thread::sleep(SECOND_TRY);
        file.try_lock()
    }) {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(path)),
        Err(TryLockError::Error(source)) => Err(failed(source)),
    }
}

pub(crate) fn is_held(state_dir: &Path) -> io::Result<bool> {
    match File::open(state_dir.join(FILE)).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => Ok(false),
        Ok(Err(TryLockError::WouldBlock)) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) | Ok(Err(TryLockError::Error(error))) => Err(error),
    }
}
