//! The one thread that changes IPAM's state. Memory and disk change as one step, and one write serves every
//! change that came while the last write was under way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use fairlead_cns::state::Endpoints;
use fairlead_model::lease::Sandbox;
use fairlead_runtime::state::StateFile;
use fairlead_runtime::status::RoleStatus;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::checkpoint::SavedAllocations;
use super::error::StoreError;
use super::state::IpamState;

const MAX_BATCH: usize = 256;
/// This is also how soon a failed write is tried again.
const MAX_SLEEP: Duration = Duration::from_secs(5);

type Answer = Box<dyn FnOnce(Result<(), StoreError>) + Send>;
type Job = Box<dyn FnOnce(&mut IpamState) -> Answer + Send>;

#[derive(Clone)]
pub(super) struct Store {
    jobs: mpsc::Sender<Job>,
    state: watch::Receiver<Arc<IpamState>>,
    /// This says why nothing can ever be saved, if that is so.
    pub unusable_checkpoint: Option<String>,
}

impl Store {
    pub fn spawn(state: IpamState, disk: Disk, status: RoleStatus, tasks: &mut JoinSet<()>) -> Self {
        let (jobs, queue) = mpsc::channel();
        let (published, snapshots) = watch::channel(Arc::new(state.clone()));
        let unusable_checkpoint = disk
            .file
            .refusal()
            .map(|refusal| format!("a saved state that this version can use: {refusal}"));
        let worker = Worker {
            saved_bindings: bound_owners(&state),
            published_sandboxes: state.sandboxes.all_allocated(),
            state,
            disk,
            published,
        };
        tasks.spawn(async {
            _ = fairlead_runtime::run_on_thread("ipam", move || worker.run(&queue, &status)).await
        });
        Self {
            jobs,
            state: snapshots,
            unusable_checkpoint,
        }
    }

    /// The change is queued at once, whether or not anyone waits. An error means that it was undone.
    pub fn change<T: Send + 'static, F: FnOnce(&mut IpamState) -> T + Send + 'static>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        _ = self.jobs.send(Box::new(move |state| {
            let outcome = change(state);
            Box::new(move |saved| _ = reply.send(saved.map(|()| outcome)))
        }));
        async { answer.await.unwrap_or_else(|_| Err(StoreError::Stopping)) }
    }

    /// Queues a change whose outcome nobody waits for.
    pub fn submit(&self, change: impl FnOnce(&mut IpamState) + Send + 'static) {
        drop(self.change(change));
    }

    pub fn state(&self) -> Arc<IpamState> {
        self.state.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<IpamState>> {
        self.state.clone()
    }

    pub async fn wait_for(&self, is_met: impl Fn(&IpamState) -> bool) -> Arc<IpamState> {
        _ = self.watch().wait_for(|state| is_met(state)).await;
        self.state()
    }
}

struct Worker {
    state: IpamState,
    disk: Disk,
    published: watch::Sender<Arc<IpamState>>,
    /// The record is shared, so the published state holds no copy of it to roll back to.
    published_sandboxes: BTreeMap<Sandbox, fairlead_sandbox::Sandbox>,
    /// These owners have their pod in the checkpoint.
    saved_bindings: BTreeSet<Sandbox>,
}

impl Worker {
    fn run(mut self, queue: &mpsc::Receiver<Job>, status: &RoleStatus) {
        let mut sleep = Duration::ZERO;
        loop {
            status.heartbeat();
            let first = match queue.recv_timeout(sleep) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let jobs = first.into_iter().chain(queue.try_iter().take(MAX_BATCH));
            let answers: Vec<_> = jobs.map(|job| job(&mut self.state)).collect();
            let deadline = self.state.plan(Instant::now());
            self.bind_ahead();
            let outcome = self.commit();
            self.publish();
            for answer in answers {
                answer(outcome.clone());
            }
            let until_deadline = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            sleep = until_deadline.map_or(MAX_SLEEP, |wait| wait.min(MAX_SLEEP));
        }
    }

    fn commit(&mut self) -> Result<(), StoreError> {
        let bound = bound_owners(&self.state);
        let Err(error) = self.disk.save(&self.state) else {
            self.saved_bindings = bound;
            return Ok(());
        };
        let saved = self.published.borrow().clone();
        // New labels and links can wait for the next write. A new binding cannot, or a restart would lose it.
        if !self.state.differs_from(&saved) && bound.is_subset(&self.saved_bindings) {
            return Ok(());
        }
        self.state.roll_back(&saved);
        self.state
            .sandboxes
            .restore_allocated(self.published_sandboxes.clone());
        // One of the two files may have taken the change.
        _ = self.disk.save(&self.state);
        Err(error)
    }

    /// Lets a new owner's rules be written while its allocation is. No owner may lose its rules before its
    /// release is on disk, because a failed write undoes the release.
    fn bind_ahead(&self) {
        let saved = self.published.borrow().clone();
        // New owners are appended.
        if self
            .state
            .pool
            .allocations()
            .active
            .starts_with(&saved.pool.allocations().active)
        {
            self.state.report_allocations();
        }
    }

    fn publish(&mut self) {
        self.state.report_allocations();
        self.published_sandboxes = self.state.sandboxes.all_allocated();
        self.published.send_replace(Arc::new(self.state.clone()));
    }
}

/// Returns the owners whose pod is known.
fn bound_owners(state: &IpamState) -> BTreeSet<Sandbox> {
    let sandboxes = state.pool.allocations().owners().map(|owner| &owner.sandbox);
    sandboxes
        .filter(|sandbox| state.sandboxes.allocated(sandbox).pod.is_some())
        .cloned()
        .collect()
}

pub(super) struct Disk {
    file: StateFile<SavedAllocations>,
    boot_id: Option<String>,
    endpoints_path: PathBuf,
    /// These two are what each file is known to hold.
    allocations: Option<SavedAllocations>,
    endpoints: Option<Arc<Endpoints>>,
}

impl Disk {
    pub fn new(file: StateFile<SavedAllocations>, boot_id: Option<String>, endpoints_path: PathBuf) -> Self {
        Self {
            file,
            boot_id,
            endpoints_path,
            allocations: None,
            endpoints: None,
        }
    }

    /// Writes `ipam.json` first. A crash between the two writes leaves an extra owner in one file, and the next
    /// start honours both files.
    fn save(&mut self, state: &IpamState) -> Result<(), StoreError> {
        let allocations = SavedAllocations::new(
            &state.pool,
            |id| state.sandboxes.allocated(id),
            self.boot_id.clone(),
        );
        if self.allocations.as_ref() != Some(&allocations) || !self.file.exists() {
            self.allocations = None;
            self.file
                .try_save(&allocations)
                .map_err(|error| StoreError::Write(error.to_string()))?;
            self.allocations = Some(allocations);
        }
        let written = self.endpoints.take().filter(|_| self.endpoints_path.exists());
        // A first file without its owners would stop CNS from looking for them elsewhere.
        if !state.can_record_endpoints() && !self.endpoints_path.exists() {
            return Ok(());
        }
        if let Some(endpoints) = state.endpoints.as_ref().filter(|_| state.endpoints != written) {
            endpoints
                .write(&self.endpoints_path)
                .map_err(|error| StoreError::Write(self.file.report_related_error(&error)))?;
        }
        self.endpoints = state.endpoints.clone();
        Ok(())
    }
}
