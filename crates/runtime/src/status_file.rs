//! The status as a file in the state directory, for Windows and for readers in another network namespace.
//!
//! Its modification time is the agent's heartbeat.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use crate::lock::{self, Lock};
use crate::overview::{FILE, Overview, OverviewError};
use crate::status::Status;
use crate::{Error, ticker};

const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(500);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const MAX_HEARTBEAT_AGE: Duration = Duration::from_secs(7);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Keeps what an earlier run has left from passing for this run's status.
pub fn expire(state_dir: &Path) {
    _ = set_modified(state_dir, SystemTime::UNIX_EPOCH);
}

/// Rewrites the file when the status has changed. It ends only if another agent has locked the directory.
pub async fn publish(lock: &'static Lock, node: String, status: Status) {
    let mut written = None;
    loop {
        let overview = status.overview(&node);
        let is_unchanged = written.as_ref() == Some(&overview);
        let refresh = move || {
            lock.ensure_file()?;
            if is_unchanged && set_modified(&lock.state_dir, SystemTime::now()).is_ok() {
                return Ok(Some(overview));
            }
            Ok(write(&lock.state_dir, &overview).is_ok().then_some(overview))
        };
        written = match tokio::task::spawn_blocking(refresh).await {
            Ok(Ok(written)) => written,
            Ok(Err(error @ Error::AlreadyRunning(_))) => return tracing::error!("{error}"),
            Ok(Err(_)) | Err(_) => None,
        };
        if !is_unchanged {
            tokio::time::sleep(MIN_WRITE_INTERVAL).await;
        }
        if written.is_some() {
            tokio::select! {
                () = status.changed() => {}
                () = ticker::wait(HEARTBEAT_INTERVAL) => {}
            }
        }
    }
}

pub fn read(state_dir: &Path) -> Result<Overview, OverviewError> {
    let unreadable = |source| OverviewError::Unreadable {
        path: state_dir.into(),
        source,
    };
    let heartbeat = || {
        fs::metadata(state_dir.join(FILE))
            .and_then(|file| file.modified())
            .ok()
    };
    let first = heartbeat();
    let is_recent = first
        .and_then(|time| time.elapsed().ok())
        .is_some_and(|age| age <= MAX_HEARTBEAT_AGE);
    let start = Instant::now();
    loop {
        if !lock::is_held(state_dir).map_err(unreadable)? {
            return Err(OverviewError::NotRunning(state_dir.into()));
        }
        // The clock may have stepped, so an odd time proves nothing until the next heartbeat is missed.
        if is_recent || heartbeat().is_some_and(|time| Some(time) != first && time != SystemTime::UNIX_EPOCH)
        {
            return Overview::last_written(state_dir).map_err(unreadable);
        }
        if start.elapsed() > MAX_HEARTBEAT_AGE {
            return Err(OverviewError::NoHeartbeat(state_dir.into()));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn set_modified(state_dir: &Path, time: SystemTime) -> io::Result<()> {
    File::options()
        .write(true)
        .open(state_dir.join(FILE))?
        .set_modified(time)
}

/// Not synced, since it ends with the process. If it cannot be written, the old one must not be taken for true.
fn write(state_dir: &Path, overview: &Overview) -> io::Result<()> {
    let path = state_dir.join(FILE);
    let draft = state_dir.join(format!(".{FILE}"));
    let written = fs::write(&draft, serde_json::to_vec(overview)?).and_then(|()| fs::rename(&draft, &path));
    written.inspect_err(|_| _ = fs::remove_file(&path))
}
