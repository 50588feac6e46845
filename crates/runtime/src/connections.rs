//! Caps a listener's connections, and closes those that sit idle.
//!
//! At the cap, a new connection evicts the one that has been idle longest. Making it wait instead would let
//! idle clients starve the kubelet's probes and the CNI plugin.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

/// However fast others connect, a client has this long to send its request.
const MIN_IDLE_BEFORE_EVICTION: Duration = Duration::from_millis(50);

pub struct Connections {
    max: usize,
    idle_timeout: Duration,
    open: Vec<(Activity, JoinHandle<()>)>,
}

impl Connections {
    pub fn new(max: usize, idle_timeout: Duration) -> Self {
        Self {
            max,
            idle_timeout,
            open: Vec::new(),
        }
    }

    /// Runs a connection as a task. It waits only while every open connection is new or busy.
    pub async fn spawn<F: Future + Send + 'static>(&mut self, serve: impl FnOnce(Activity) -> F) {
        self.make_room().await;
        let activity = Activity(Arc::new(Mutex::new(Some(Instant::now()))));
        let connection = serve(activity.clone());
        let timeout = activity.clone().idle_for(self.idle_timeout);
        let task = tokio::spawn(async {
            tokio::select! {
                biased;
                _ = connection => {}
                () = timeout => {}
            }
        });
        self.open.push((activity, task));
    }

    async fn make_room(&mut self) {
        loop {
            self.open.retain(|(_, task)| !task.is_finished());
            if self.open.len() < self.max {
                return;
            }
            let idle = self
                .open
                .iter_mut()
                .filter_map(|(activity, task)| Some((activity.idle_since()?, task)));
            match idle.min_by_key(|(since, _)| *since) {
                Some((since, task)) if since.elapsed() >= MIN_IDLE_BEFORE_EVICTION => {
                    task.abort();
                    _ = task.await;
                }
                _ => sleep(MIN_IDLE_BEFORE_EVICTION).await,
            }
        }
    }
}

/// A connection is busy from the end of a request until its answer is ready. Otherwise we wait for the
/// client, and it is idle: sending or reading slowly gains a client nothing.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    pub fn set_busy(&self) {
        *self.lock() = None;
    }

    pub fn set_idle(&self) {
        *self.lock() = Some(Instant::now());
    }

    fn idle_since(&self) -> Option<Instant> {
        *self.lock()
    }

    async fn idle_for(self, period: Duration) {
        while self.idle_since().is_none_or(|since| since.elapsed() < period) {
            sleep_until(self.idle_since().unwrap_or_else(Instant::now) + period).await;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
