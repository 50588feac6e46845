//! Loads `bindings.json`, and writes it in the background.

mod format;
mod pod;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fairlead_runtime::state::{self, StateDir, StateFile};
use tokio::sync::{Notify, watch};

use self::format::{SavedBindings, VERSION};
pub use self::pod::SavedPod;
use crate::record::Record;

pub const FILE: &str = "bindings.json";
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, thiserror::Error)]
pub enum SaveError {
    /// The text names the file and the cause.
    #[error("the agent {0}")]
    File(String),
    #[error("the agent is stopping")]
    Stopping,
}

/// Reads the addresses of the saved sandboxes, from outside the agent.
pub fn saved_addresses(path: &Path) -> io::Result<BTreeSet<IpAddr>> {
    let record = match state::read::<SavedBindings>(path, VERSION) {
        Err(error) if state::is_absent(&error) => Record::default(),
        saved => saved?.into_record(),
    };
    let sandboxes = record
        .attached
        .into_values()
        .chain(record.discovered.into_values());
    Ok(sandboxes.flat_map(|sandbox| sandbox.addresses).collect())
}

pub(crate) struct Writer {
    file: StateFile<SavedBindings>,
    boot_id: Option<String>,
    progress: watch::Sender<Progress>,
    write_wanted: Notify,
}

#[derive(Default)]
struct Progress {
    /// The newest content, until it is on disk.
    unsaved: Option<Arc<SavedBindings>>,
    revision: u64,
    /// The newest revision for which a write was tried.
    tried: u64,
    /// The error of that write.
    error: Option<SaveError>,
}

impl Writer {
    /// Also returns what the file holds, and whether the node has rebooted since it was written.
    pub fn open(dir: &StateDir) -> (Self, Option<Record>, bool) {
        let (file, saved) = dir.open::<SavedBindings>(FILE, VERSION);
        let boot_id = state::boot_id();
        let has_rebooted = saved.as_ref().is_some_and(|saved| {
            state::is_another_boot(&saved.boot_id, &boot_id) || state::is_another_netns(saved.netns_cookie)
        });
        let writer = Self {
            file,
            boot_id,
            progress: watch::Sender::default(),
            write_wanted: Notify::new(),
        };
        (writer, saved.map(SavedBindings::into_record), has_rebooted)
    }

    /// Queues a write. The caller holds the record's lock, so that older content never follows newer.
    pub fn save_if_changed(&self, before: &Record, after: &Record) {
        if before.attached == after.attached && before.discovered == after.discovered {
            return;
        }
        let content = Arc::new(SavedBindings::new(
            after,
            self.boot_id.clone(),
            state::netns_cookie(),
        ));
        self.progress.send_modify(|progress| {
            progress.unsaved = Some(content);
            progress.revision += 1;
        });
        self.write_wanted.notify_one();
    }

    /// Waits for the next attempt to write all that is queued.
    pub async fn flush(&self) -> Result<(), SaveError> {
        // This fails even with nothing queued, because the unread file may hold a binding that a DEL must end.
        if let Some(refusal) = self.file.refusal() {
            return Err(SaveError::File(refusal.to_string()));
        }
        let mut wanted = 0;
        self.progress.send_modify(|progress| {
            // An attempt that has already failed says nothing about the disk as it is now.
            if progress.error.is_some() && progress.tried == progress.revision {
                progress.revision += 1;
            }
            wanted = progress.revision;
        });
        self.write_wanted.notify_one();
        let mut progress = self.progress.subscribe();
        let progress = progress
            .wait_for(|progress| progress.tried >= wanted)
            .await
            .map_err(|_| SaveError::Stopping)?;
        progress.error.clone().map_or(Ok(()), Err)
    }

    /// One write serves every change that was made while the last write was under way.
    pub async fn run(self: Arc<Self>) {
        loop {
            _ = tokio::time::timeout(RETRY_INTERVAL, self.write_wanted.notified()).await;
            let writer = self.clone();
            if tokio::task::spawn_blocking(move || writer.write()).await.is_err() {
                return;
            }
        }
    }

    fn write(&self) {
        let progress = self.progress.borrow();
        let revision = progress.revision;
        let unsaved = progress.unsaved.clone();
        drop(progress);
        let Some(content) = unsaved else { return };
        let error = self
            .file
            .try_save(&content)
            .err()
            .map(|error| SaveError::File(error.to_string()));
        self.progress.send_modify(|progress| {
            if error.is_none() && progress.revision == revision {
                progress.unsaved = None;
            }
            progress.tried = revision;
            progress.error = error;
        });
    }
}
