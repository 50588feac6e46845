//! The bindings, kept in step with the policy role and with the disk.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::missed::MissedDels;
use crate::wire::Attachment;
use tokio::sync::{Notify, oneshot, watch};

use super::bindings::{Bindings, Bound};
use super::host::Host;
use super::metrics::{CniMetrics, Ending};
use super::saved::{FILE, SavedBindings, VERSION};
use fairlead_runtime::state::{StateDir, StateFile};
use fairlead_sandbox::policy::{Binder, PolicyClient};

const SWEEP: Duration = Duration::from_secs(2);
const SAVE_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Store {
    current: Mutex<Current>,
    policy: PolicyClient,
    metrics: Arc<CniMetrics>,
    missed: MissedDels,
    file: StateFile<SavedBindings>,
    boot_id: Option<String>,
    save_wanted: Notify,
    saves: watch::Sender<Saves>,
}

struct Current {
    bindings: Bindings,
    revision: u64,
}

/// The newest revisions for which a save was tried, and for which one worked.
#[derive(Default)]
struct Saves {
    tried: u64,
    on_disk: u64,
    last_error: String,
}

impl Store {
    /// The policy role has the saved bindings when this returns.
    pub fn open(
        state: &StateDir,
        policy: PolicyClient,
        missed: MissedDels,
        metrics: Arc<CniMetrics>,
    ) -> Self {
        let (file, saved) = state.open::<SavedBindings>(FILE, VERSION);
        let boot_id = fairlead_runtime::state::boot_id();
        let rebooted = saved
            .as_ref()
            .is_some_and(|saved| fairlead_runtime::state::is_another_boot(&saved.boot_id, &boot_id));
        let bindings = saved.map(SavedBindings::into_bindings).unwrap_or_default();
        let store = Self {
            current: Mutex::new(Current {
                bindings,
                revision: 0,
            }),
            policy,
            metrics,
            missed,
            file,
            boot_id,
            save_wanted: Notify::new(),
            saves: watch::Sender::default(),
        };
        store.end(Ending::Reboot, |bindings| bindings.end(|_, _| rebooted));
        store.sweep();
        drop(store.in_kernel());
        store
    }

    pub fn read<T>(&self, look: impl FnOnce(&Bindings) -> T) -> T {
        look(&self.current().bindings)
    }

    /// `change` returns how many bindings it ended, for the given reason.
    pub fn end(&self, reason: Ending, change: impl FnOnce(&mut Bindings) -> usize) {
        self.update(|bindings| self.metrics.ended(reason, change(bindings)));
    }

    /// Fires once the kernel has the binding, and has forgotten the flows of its addresses' last owners.
    pub fn bind(&self, attachment: Attachment, bound: Bound) -> oneshot::Receiver<()> {
        let published = self.update(|bindings| {
            self.metrics
                .ended(Ending::Superseded, bindings.bind(attachment, bound));
            // The pod may have changed since it was found, while it had no binding to refresh.
            bindings.refresh(self.policy.local_pods.borrow().as_deref().unwrap_or_default());
        });
        published.unwrap_or_else(|| self.in_kernel())
    }

    /// Fires once the kernel has the bindings as they are now.
    pub fn in_kernel(&self) -> oneshot::Receiver<()> {
        self.publish(&self.current())
    }

    /// Waits for the next attempt to save the bindings as they are now.
    pub async fn on_disk(&self) -> Result<(), String> {
        // Even with no change in memory: the unread file may hold a binding that a DEL must end.
        if let Some(refusal) = self.file.refusal() {
            return Err(refusal.into());
        }
        let revision = {
            let mut current = self.current();
            // An attempt that has failed already says nothing about the disk as it is now.
            let Saves { tried, on_disk, .. } = *self.saves.borrow();
            current.revision += u64::from(tried == current.revision && on_disk < tried);
            current.revision
        };
        self.save_wanted.notify_one();
        let mut saves = self.saves.subscribe();
        let saves = saves
            .wait_for(|saves| saves.tried >= revision)
            .await
            .map_err(|_| "is stopping")?;
        if saves.on_disk >= revision {
            Ok(())
        } else {
            Err(saves.last_error.clone())
        }
    }

    /// One write serves every change made while the last was under way.
    pub async fn keep_saved(self: Arc<Self>) {
        loop {
            _ = tokio::time::timeout(SAVE_RETRY, self.save_wanted.notified()).await;
            let store = self.clone();
            if tokio::task::spawn_blocking(move || store.save()).await.is_err() {
                return;
            }
        }
    }

    pub async fn keep_pods_current(self: Arc<Self>) {
        let mut pods = self.policy.local_pods.clone();
        loop {
            self.update(|bindings| bindings.refresh(pods.borrow_and_update().as_deref().unwrap_or_default()));
            if pods.changed().await.is_err() {
                return;
            }
        }
    }

    pub async fn keep_swept(self: Arc<Self>, serving: watch::Receiver<bool>) {
        loop {
            let (missed, store) = (self.missed.list(), self.clone());
            if tokio::task::spawn_blocking(move || store.sweep()).await.is_err() {
                return;
            }
            // They are for the agent that has the socket.
            if !missed.is_empty() && *serving.borrow() && self.on_disk().await.is_ok() {
                missed
                    .iter()
                    .for_each(|attachment| self.missed.forget(attachment));
            }
            fairlead_runtime::ticker::wait(SWEEP).await;
        }
    }

    /// The node is examined under the lock, so that no finding is older than a binding that it ends.
    fn sweep(&self) {
        self.end(Ending::Del, |bindings| {
            let missed = self.missed.list();
            bindings.end(|attachment, _| missed.contains(attachment))
        });
        let host = Host::new();
        self.end(Ending::Gone, |bindings| {
            bindings.end(|attachment, bound| {
                let is_gone = bound.traces.prove_gone(&host);
                if is_gone {
                    tracing::info!(pod = %bound.pod.name, %attachment, "a sandbox went without a DEL");
                }
                is_gone
            })
        });
    }

    fn update(&self, change: impl FnOnce(&mut Bindings)) -> Option<oneshot::Receiver<()>> {
        let mut current = self.current();
        let before = current.bindings.clone();
        change(&mut current.bindings);
        (current.bindings != before).then(|| {
            current.revision += 1;
            self.save_wanted.notify_one();
            self.publish(&current)
        })
    }

    /// The caller holds the lock, so that an older list never follows a newer one.
    fn publish(&self, current: &Current) -> oneshot::Receiver<()> {
        fairlead_runtime::metrics::set(&self.metrics.bindings, current.bindings.0.len());
        self.policy
            .set_bindings(Binder::Plugin, current.bindings.for_policy())
    }

    fn save(&self) {
        let current = self.current();
        let Saves { on_disk, .. } = *self.saves.borrow();
        if on_disk == current.revision {
            return;
        }
        let (tried, bindings) = (current.revision, current.bindings.clone());
        drop(current);
        let saved = self
            .file
            .try_save(&SavedBindings::new(bindings, self.boot_id.clone()));
        self.saves.send_replace(match saved {
            Ok(()) => Saves {
                tried,
                on_disk: tried,
                last_error: String::new(),
            },
            Err(last_error) => Saves {
                tried,
                on_disk,
                last_error,
            },
        });
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
