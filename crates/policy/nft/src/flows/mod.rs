//! Captures flows for the record. The [rules](crate::ruleset::flow_chains) log each flow's first packet, one thread
//! reads that [log] into a [window], and another [reports](report) each window to the controller.
//!
//! Enforcement depends on none of this, so a failure is only reported.

mod log;
mod pods;
mod report;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_dataplane::{Event, is_recorded};
use fairlead_model::Uid;
use fairlead_model::plan::NodePlan;
use fairlead_policy_dns::{Cache, Config, Pod};
use parking_lot::{Condvar, Mutex};
use tokio::sync::mpsc;

use self::pods::LocalPods;
use self::window::Window;
use crate::bridge_ports::commit;
use crate::dns::Learned;
use crate::enforcer::{Stats, Table};
use crate::kernel::{Kernel, Nftables, TableId};
use crate::state::TableState;
use crate::{Error, NodeAddresses, Ruleset};

const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// What the back end's loop and the two threads share.
struct Shared {
    state: Mutex<State>,
    has_work: Condvar,
    events: mpsc::UnboundedSender<Event>,
}

struct State {
    window: Window,
    /// It has the recorded pods' lookups, and allows nothing.
    lookups: Cache,
    node: NodeAddresses,
    pods: LocalPods,
    recorded: BTreeSet<IpAddr>,
    /// The recorded addresses that may have connections from before their rules.
    unlisted: BTreeSet<IpAddr>,
    /// Each is `None` until it has been tried.
    log_status: Option<Result<(), String>>,
    table_status: Option<Result<(), String>>,
}

impl Shared {
    fn set_status(&self, edit: impl FnOnce(&mut State)) {
        let status = |state: &State| Some(state.log_status.clone()?.and(state.table_status.clone()?));
        let mut state = self.state.lock();
        let before = status(&state);
        edit(&mut state);
        if let Some(after) = status(&state).filter(|after| Some(after) != before.as_ref()) {
            _ = self.events.send(Event::Capture(after));
        }
    }
}

/// Keeps the table `inet fairlead-flows`, which exists only while the node has a recorded pod.
pub(crate) struct FlowCapture {
    /// The plan or the node's addresses have changed.
    pub is_outdated: bool,
    pub may_have_drifted: bool,
    shared: Arc<Shared>,
    /// The table of an earlier run stays until the labelled namespaces are known.
    labelled: Option<BTreeSet<Arc<str>>>,
    /// New sandboxes at these addresses send nothing before they have their rules.
    fresh: BTreeSet<IpAddr>,
    installed: Option<TableState>,
    retry_at: Option<Instant>,
    /// Why another table does not log its denials.
    refusal: Option<Error>,
}

impl FlowCapture {
    pub fn start(learned: Learned, events: mpsc::UnboundedSender<Event>) -> Self {
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                window: Window::default(),
                lookups: Cache::new(Config::default()),
                node: NodeAddresses::default(),
                pods: LocalPods::default(),
                recorded: BTreeSet::new(),
                unlisted: BTreeSet::new(),
                log_status: None,
                table_status: None,
            }),
            has_work: Condvar::new(),
            events,
        });
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let [for_report, for_log] = [(); 2].map(|()| shared.clone());
        let started = thread("flow-report")
            .spawn(move || report::run(&for_report, &learned))
            .and_then(|_| thread("flow-log").spawn(move || log::run(&for_log)));
        if let Err(error) = started {
            shared
                .set_status(|state| state.log_status = Some(Err(format!("cannot start a thread: {error}"))));
        }
        Self {
            is_outdated: true,
            may_have_drifted: true,
            shared,
            labelled: None,
            fresh: BTreeSet::new(),
            installed: None,
            retry_at: None,
            refusal: None,
        }
    }

    pub fn set_labelled(&mut self, namespaces: BTreeSet<Arc<str>>) {
        self.labelled = Some(namespaces);
        self.is_outdated = true;
    }

    pub fn set_refusal(&mut self, refusal: Option<&Error>) {
        self.is_outdated |= self.refusal.as_ref() != refusal;
        self.refusal = refusal.cloned();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn note_fresh(&mut self, addresses: &[IpAddr]) {
        self.fresh.extend(addresses);
    }

    /// Call this before a waiting sandbox is let go, so that its first flow is recorded.
    pub fn converge(&mut self, table: &mut Table<Kernel>, stats: &mut Stats, now: Instant) {
        let fresh = std::mem::take(&mut self.fresh);
        let is_retry = self.retry_at.take_if(|due| *due <= now).is_some();
        if !(std::mem::take(&mut self.is_outdated) || self.may_have_drifted || is_retry) {
            return;
        }
        self.shared.state.lock().node.clone_from(&table.node);
        self.shared.state.lock().pods = LocalPods::of(&table.plan);
        let Some(labelled) = &self.labelled else {
            return;
        };
        let pods = recorded_pods(&table.plan, labelled);
        let addresses: BTreeSet<_> = pods.values().flat_map(|pod| &pod.addresses).copied().collect();
        self.shared.state.lock().lookups.set_pods(pods);
        let written = table
            .kernel
            .with_table(TableId::FLOWS, |kernel| self.write(kernel, &addresses, stats));
        self.retry_at = written.is_err().then_some(now + RETRY_INTERVAL);
        self.shared.set_status(|state| {
            if let Ok(was_intact) = written {
                let is_covered = |ip| was_intact && (state.recorded.contains(ip) || fresh.contains(ip));
                let uncovered: Vec<_> = addresses.iter().filter(|ip| !is_covered(*ip)).copied().collect();
                state.unlisted.extend(uncovered);
                state.recorded.clone_from(&addresses);
            }
            let error = written.err().or_else(|| self.refusal.clone());
            state.table_status = Some(error.map_or(Ok(()), |error| Err(error.to_string())));
        });
        self.shared.has_work.notify_one();
    }

    /// Returns whether the table was as we had left it.
    fn write(
        &mut self,
        kernel: &mut Kernel,
        addresses: &BTreeSet<IpAddr>,
        stats: &mut Stats,
    ) -> Result<bool, Error> {
        let mut wanted = TableState::default();
        if !addresses.is_empty() {
            wanted = TableState::from(&Ruleset::of_recorded_pods(addresses));
        }
        let expected = self.installed.take();
        let may_have_drifted = std::mem::take(&mut self.may_have_drifted);
        let installed = match &expected {
            Some(expected) if !may_have_drifted => expected.clone(),
            _ => kernel.read()?,
        };
        commit(kernel, &installed, &wanted, stats)?;
        self.installed = Some(wanted);
        Ok(expected == Some(installed))
    }
}

fn recorded_pods(plan: &NodePlan, labelled: &BTreeSet<Arc<str>>) -> BTreeMap<Uid, Pod> {
    let endpoints = plan.endpoints.iter();
    let recorded = endpoints.filter(|(_, pod)| is_recorded(&pod.pod.namespace, labelled, &plan.modes));
    let pods = recorded.map(|(uid, pod)| {
        let addresses = pod.addresses.difference(&plan.node_addresses).copied().collect();
        let patterns = BTreeSet::new();
        (uid.clone(), Pod { addresses, patterns })
    });
    pods.collect()
}
