//! The one thread that changes the books. Memory and disk change as one step, and one write serves every
//! change that came while the last was under way.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use fairlead_cns::state::Endpoints;
use fairlead_model::pod::Binding;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::books::Books;
use super::saved::SavedLeases;
use fairlead_runtime::state::StateFile;
use fairlead_runtime::status::RoleStatus;
use fairlead_sandbox::policy::{Binder, PolicyClient};

const CHANGES_AT_ONCE: usize = 256;
/// Also how soon a failed write is tried again.
const MAX_SLEEP: Duration = Duration::from_secs(5);

type Answer = Box<dyn FnOnce(Result<(), String>) + Send>;
type Job = Box<dyn FnOnce(&mut Books) -> Answer + Send>;

#[derive(Clone)]
pub(super) struct Keeper {
    jobs: mpsc::Sender<Job>,
    books: watch::Receiver<Arc<Books>>,
    /// Why nothing can ever be saved.
    pub obstacle: Option<String>,
}

impl Keeper {
    /// The policy role has the saved bindings when this returns.
    pub fn spawn(
        books: Books,
        disk: Disk,
        policy: Option<PolicyClient>,
        status: RoleStatus,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let ((jobs, queue), (published, snapshots)) =
            (mpsc::channel(), watch::channel(Arc::new(books.clone())));
        let obstacle = disk
            .file
            .refusal()
            .map(|refusal| format!("a saved state that this version can use: {refusal}"));
        let mut worker = Worker {
            books,
            disk,
            published,
            policy,
            bound: None,
        };
        worker.publish();
        tasks.spawn(async {
            _ = fairlead_runtime::on_own_thread("ipam", move || worker.run(&queue, &status)).await
        });
        Self {
            jobs,
            books: snapshots,
            obstacle,
        }
    }

    /// The change is queued at once, whether or not anyone waits. An error means that it was undone.
    pub fn change<T: Send + 'static, F: FnOnce(&mut Books) -> T + Send + 'static>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<T, String>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        _ = self.jobs.send(Box::new(move |books| {
            let outcome = change(books);
            Box::new(move |saved| _ = reply.send(saved.map(|()| outcome)))
        }));
        async {
            answer
                .await
                .unwrap_or_else(|_| Err("the agent is stopping".into()))
        }
    }

    /// For a change whose outcome nobody waits for.
    pub fn tell(&self, change: impl FnOnce(&mut Books) + Send + 'static) {
        drop(self.change(change));
    }

    pub fn books(&self) -> Arc<Books> {
        self.books.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Books>> {
        self.books.clone()
    }

    pub async fn wait_for(&self, is_met: impl Fn(&Books) -> bool) -> Arc<Books> {
        _ = self.watch().wait_for(|books| is_met(books)).await;
        self.books()
    }
}

struct Worker {
    books: Books,
    disk: Disk,
    published: watch::Sender<Arc<Books>>,
    policy: Option<PolicyClient>,
    bound: Option<Vec<Binding>>,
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
            let jobs = first.into_iter().chain(queue.try_iter().take(CHANGES_AT_ONCE));
            let answers: Vec<_> = jobs.map(|job| job(&mut self.books)).collect();
            let deadline = self.books.plan(Instant::now());
            self.bind_ahead();
            let outcome = self.commit();
            self.publish();
            answers.into_iter().for_each(|answer| answer(outcome.clone()));
            let until_deadline = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            sleep = until_deadline.map_or(MAX_SLEEP, |wait| wait.min(MAX_SLEEP));
        }
    }

    fn commit(&mut self) -> Result<(), String> {
        let Err(error) = self.disk.save(&self.books) else {
            return Ok(());
        };
        let saved = self.published.borrow().clone();
        if !self.books.differs_from(&saved) {
            return Ok(());
        }
        self.books.roll_back(&saved);
        // One of the two files may have taken the change.
        _ = self.disk.save(&self.books);
        Err(error)
    }

    /// A new owner's rules are written while its assignment is. None may go before that is on disk, since a
    /// failed write undoes the change.
    fn bind_ahead(&mut self) {
        self.bind_if(|before, now| {
            let now: BTreeMap<_, _> = now.iter().map(|binding| (&binding.sandbox, binding)).collect();
            before
                .iter()
                .all(|binding| now.get(&binding.sandbox) == Some(&binding))
        });
    }

    fn publish(&mut self) {
        self.bind_if(|_, _| true);
        self.published.send_replace(Arc::new(self.books.clone()));
    }

    fn bind_if(&mut self, may_follow: impl FnOnce(&[Binding], &[Binding]) -> bool) {
        let Some(policy) = &self.policy else { return };
        let bindings = self.books.bindings();
        if self
            .bound
            .as_ref()
            .is_none_or(|bound| *bound != bindings && may_follow(bound, &bindings))
        {
            drop(policy.set_bindings(Binder::Ipam, bindings.clone()));
            self.bound = Some(bindings);
        }
    }
}

pub(super) struct Disk {
    file: StateFile<SavedLeases>,
    boot_id: Option<String>,
    endpoints_path: PathBuf,
    /// What each file is known to hold.
    leases: Option<SavedLeases>,
    endpoints: Option<Arc<Endpoints>>,
}

impl Disk {
    pub fn new(file: StateFile<SavedLeases>, boot_id: Option<String>, endpoints_path: PathBuf) -> Self {
        Self {
            file,
            boot_id,
            endpoints_path,
            leases: None,
            endpoints: None,
        }
    }

    /// Ours first: a stop between the two leaves an owner too many in one of them, and a start believes both.
    fn save(&mut self, books: &Books) -> Result<(), String> {
        let leases = SavedLeases::new(books, self.boot_id.clone());
        if self.leases.as_ref() != Some(&leases) || !self.file.exists() {
            self.leases = None;
            self.file.try_save(&leases)?;
            self.leases = Some(leases);
        }
        let written = self.endpoints.take().filter(|_| self.endpoints_path.exists());
        // A first file without its owners would stop CNS from looking for them elsewhere.
        if !books.can_record_endpoints() && !self.endpoints_path.exists() {
            return Ok(());
        }
        if let Some(endpoints) = books.endpoints.as_ref().filter(|_| books.endpoints != written) {
            endpoints
                .write(&self.endpoints_path)
                .map_err(|error| self.file.report_beside(&error))?;
        }
        self.endpoints = books.endpoints.clone();
        Ok(())
    }
}
