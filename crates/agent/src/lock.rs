//! One agent to a node. The kernel holds the lock, so it cannot outlive a killed process.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use crate::Error;

/// The lock lasts while the file is open.
pub(crate) fn acquire(state_dir: &Path) -> Result<File, Error> {
    let failed = |source| Error::StateDir { path: state_dir.into(), source };
    let mut folder = fs::DirBuilder::new();
    // Whoever can open the file can take the lock, and keep the agent from starting.
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    folder.recursive(true).create(state_dir).map_err(failed)?;

    let path = state_dir.join("agent.lock");
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.create(true).write(true).truncate(false).open(&path).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(path)),
        Err(TryLockError::Error(source)) => Err(failed(source)),
    }
}
