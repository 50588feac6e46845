//! Reports a back end that is stuck in a call to the kernel, and so can neither repair drift nor say so.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use fairlead_dataplane::Status;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_model::{ObjectName, Uid};
use fairlead_runtime::ticker;
use tokio::sync::watch;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct State {
    busy_since: Option<Instant>,
    enforced_pods: Vec<(Uid, ObjectName)>,
}

pub(super) struct Watchdog(Arc<Mutex<State>>);

impl Watchdog {
    /// The watchdog's report stands until the back end publishes its next status.
    pub fn spawn(status: watch::Sender<Status>) -> Self {
        let state = Arc::default();
        tokio::spawn(run(Arc::downgrade(&state), status));
        Self(state)
    }

    pub fn busy(&self) {
        lock(&self.0).busy_since = Some(Instant::now());
    }

    pub fn idle(&self) {
        lock(&self.0).busy_since = None;
    }

    pub fn set_enforced_pods(&self, pods: Vec<(Uid, ObjectName)>) {
        lock(&self.0).enforced_pods = pods;
    }
}

async fn run(state: Weak<Mutex<State>>, status: watch::Sender<Status>) {
    let mut due = Instant::now();
    loop {
        tokio::time::sleep_until(due.into()).await;
        let Some(state) = state.upgrade() else { return };
        // The lock is held while reporting, so that the back end's next status comes after the report.
        let mut state = lock(&state);
        if state
            .busy_since
            .take_if(|since| since.elapsed() >= TIMEOUT)
            .is_some()
        {
            status.send_modify(|status| report(status, &state.enforced_pods));
        }
        let tick = ticker::after(Instant::now(), ticker::IDLE_PERIOD);
        due = state.busy_since.map_or(tick, |since| tick.min(since + TIMEOUT));
    }
}

fn report(status: &mut Status, pods: &[(Uid, ObjectName)]) {
    let message = format!("a call to the kernel has taken over {} s", TIMEOUT.as_secs());
    tracing::error!("{message}; rules are neither updated nor repaired meanwhile");
    status.waiting_for = Some(format!("a working datapath: {message}"));
    for (uid, pod) in pods.iter().cloned() {
        if status.pod_reports.iter().all(|report| report.uid != uid) {
            status.pod_reports.push(PodReport {
                uid,
                pod,
                fault: PodFault::Stale,
                message: message.clone(),
            });
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
