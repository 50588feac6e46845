//! `--install-cni=false`: removes our conflist. The binary stays, because the runtime may call it for a DEL.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use fairlead_runtime::status::{ReadinessCheck, RoleStatus};
use fairlead_runtime::ticker;

use super::files;
use crate::conflist;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
enum RemovalError {
    #[error("cannot remove our conflist from {dir}: {error}")]
    File { dir: PathBuf, error: io::Error },
    #[error("{0} still uses our conflist; restart the program that wrote it")]
    InUse(PathBuf),
}

/// It stops once the directory is clean, so that it never fights another agent that installs the plugin.
pub async fn remove_conflist(dir: PathBuf, role: RoleStatus) {
    let mut check = None;
    while let Err(error) = remove(&dir) {
        let check = check.get_or_insert_with(|| {
            tracing::warn!(%error, "the CNI plugin is not turned off yet");
            ReadinessCheck::new(&role, "cni removal")
        });
        check.warn(error.to_string());
        ticker::wait(RETRY_INTERVAL).await;
    }
    if let Some(check) = check {
        check.set(None);
    }
    std::future::pending().await
}

fn remove(dir: &Path) -> Result<(), RemovalError> {
    let failed = |error| RemovalError::File {
        dir: dir.into(),
        error,
    };
    let mut user = None;
    for (name, content) in files::read_configs(dir).map_err(failed)? {
        let path = dir.join(&name);
        if conflist::is_ours(&name) {
            fs::remove_file(&path).map_err(failed)?;
            tracing::info!(path = %path.display(), "removed the CNI plugin's conflist");
        } else if content.is_ok_and(|content| conflist::uses_ours(&content)) {
            user = Some(path);
        }
    }
    user.map_or(Ok(()), |path| Err(RemovalError::InUse(path)))
}
