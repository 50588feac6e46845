//! Egress by domain name. A trusted resolver's answer is held in a netfilter queue until its addresses are in
//! the [sets] that the pod's rules look in, and is then released unchanged.
//!
//! The back end's loop calls [`DomainNames`], which follows the plan and the main table. The [threads] do the
//! rest. A failure here only leaves names allowing nothing, so it is reported and holds nothing up.

mod fill;
mod learned;
mod metrics;
mod plan;
mod sets;
mod table;
mod threads;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use fairlead_model::Uid;
use fairlead_model::plan::NodePlan;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_policy_dns::{Cache, Config, Pod, Saved};
use fairlead_runtime::RoleContext;
use fairlead_runtime::state::StateFile;

pub(crate) use self::learned::Learned;
use self::metrics::DnsMetrics;
pub(crate) use self::sets::{
    BACKSTOP_TIMEOUT, LEARNED_SET_SIZE, is_learned_set, learned_key, learned_set_name,
};
use self::table::QueueTable;
pub(crate) use self::threads::WATCHDOG_TIMEOUT;
use self::threads::{ExpiryThread, QueueThread};
use crate::Error;
use crate::enforcer::{Stats, Table};
use crate::kernel::Kernel;

pub const STATE_FILE: &str = "dns.json";
/// The DNS Service is listed only once a rule needs it, and writes fail until drift is repaired.
const REPORT_DELAY: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const NO_RESOLVER: &str = "no resolver is trusted, because there is no Service kube-system/kube-dns; name yours with --trusted-resolvers";

pub(crate) struct DomainNames {
    /// The plan or the node's addresses have changed.
    pub is_outdated: bool,
    pub may_have_drifted: bool,
    // The queue comes first, so that it is drained before the last save.
    queue: Option<QueueThread>,
    expiry: Option<ExpiryThread>,
    learned: Learned,
    metrics: DnsMetrics,
    file: Arc<StateFile<Saved>>,
    table: QueueTable,
    pods: BTreeMap<Uid, Pod>,
    /// Until the first plan is in force, this has the owners under whom the kernel's elements were learned.
    earlier_owners: Option<BTreeMap<IpAddr, Uid>>,
    /// The main table has these sets, and they have been filled.
    filled: BTreeSet<String>,
    error: Option<(Error, Instant)>,
    /// What is wrong, and from when it is reported.
    fault: Option<(String, Instant)>,
    is_reported: bool,
    /// While the plan has no resolver, this is how many answers had been held when the last one went.
    held_earlier: Option<u64>,
}

impl DomainNames {
    /// Reads the saved state, and starts nothing.
    pub fn new(grace: Duration, role: &RoleContext, saved_plan: Option<&NodePlan>) -> Self {
        let config = Config {
            grace,
            ..Config::default()
        };
        let (file, saved) = role.state.open(STATE_FILE, Saved::VERSION);
        let cache = match saved {
            Some(saved) => Cache::restore(config, saved, Instant::now(), SystemTime::now()),
            None => Cache::new(config),
        };
        let metrics = DnsMetrics::new(&role.metrics);
        Self {
            is_outdated: true,
            may_have_drifted: true,
            queue: None,
            expiry: None,
            learned: Learned::new(cache, metrics.clone()),
            metrics,
            file: Arc::new(file),
            table: QueueTable::default(),
            pods: BTreeMap::new(),
            earlier_owners: Some(saved_plan.map(NodePlan::owners).unwrap_or_default()),
            filled: BTreeSet::new(),
            error: None,
            fault: None,
            is_reported: false,
            held_earlier: Some(0),
        }
    }

    pub fn learned(&self) -> Learned {
        self.learned.clone()
    }

    /// Call this before the main table is written. What a pod has learned must go before its address has the
    /// next pod's rules.
    pub fn before_write(&mut self, table: &mut Table<Kernel>) {
        if std::mem::take(&mut self.learned.lock().has_leaked_secret) {
            table.replace_secret();
        }
        if !self.is_outdated {
            return;
        }
        let mut has_lost = false;
        for (uid, pod) in &mut self.pods {
            let endpoint = table.plan.endpoints.get(uid);
            pod.addresses.retain(|address| {
                let is_kept = endpoint.is_some_and(|endpoint| endpoint.addresses.contains(address));
                has_lost |= !is_kept;
                is_kept
            });
        }
        if has_lost {
            self.update_cache();
        }
    }

    /// Call this after the main table is written, or has failed to be.
    pub fn after_write(&mut self, table: &mut Table<Kernel>, stats: &mut Stats, now: Instant) {
        let is_outdated = std::mem::take(&mut self.is_outdated);
        let may_have_drifted = std::mem::take(&mut self.may_have_drifted);
        let has_ended = self.queue.take_if(|queue| queue.has_ended()).is_some();
        let is_retry = self.error.as_ref().is_some_and(|(_, due)| *due <= now);
        if is_outdated {
            self.pods = plan::learning_pods(&table.plan);
        }
        let filled = self.fill_sets(table, is_outdated, may_have_drifted || is_retry);
        if is_outdated || may_have_drifted || has_ended || is_retry || filled.is_err() {
            let queued = if self.pods.is_empty() {
                self.stop(&mut table.kernel, may_have_drifted, stats)
            } else {
                // A write can fail on a change that the monitor has yet to report.
                self.queue_answers(table, may_have_drifted, stats)
                    .or_else(|_| self.queue_answers(table, true, stats))
            };
            self.error = filled
                .and(queued)
                .err()
                .map(|error| (error, now + RETRY_INTERVAL));
        }
        self.find_fault(&table.plan, now);
    }

    /// Returns when [`Self::after_write`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let report = self.fault.as_ref().filter(|_| !self.is_reported);
        let retry = self.error.as_ref().map(|(_, due)| *due);
        report.map(|(_, due)| *due).into_iter().chain(retry).min()
    }

    pub fn pod_reports(&self, plan: &NodePlan) -> Vec<PodReport> {
        let Some((fault, _)) = self.fault.as_ref().filter(|_| self.is_reported) else {
            return Vec::new();
        };
        let pods = plan.enforced().filter(|(uid, _)| self.pods.contains_key(*uid));
        let reports = pods.map(|(uid, pod)| PodReport {
            uid: uid.clone(),
            pod: pod.pod.clone(),
            fault: PodFault::Rejected,
            message: format!("its domainNames rules allow no new address: {fault}"),
        });
        reports.collect()
    }

    fn queue_answers(
        &mut self,
        table: &mut Table<Kernel>,
        may_have_drifted: bool,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        if self.expiry.is_none() {
            self.expiry = Some(ExpiryThread::start(self.learned(), self.file.clone())?);
        }
        self.table.probe(&mut table.kernel)?;
        let queue = match &mut self.queue {
            Some(queue) => queue,
            none => {
                QueueTable::pause(&mut table.kernel)?;
                none.insert(QueueThread::start(self.learned.clone())?)
            }
        };
        let selection = plan::selection(&table.plan, &self.pods, &table.node);
        let writer = (self.table).write(
            &mut table.kernel,
            &selection,
            queue.number,
            may_have_drifted,
            stats,
        )?;
        if writer.is_some() {
            let mut state = self.learned.lock();
            state.watchdog_writer = writer;
            // A waiting sandbox may look a name up at once.
            state.renew_watchdog();
        }
        Ok(())
    }

    fn stop(&mut self, kernel: &mut Kernel, may_have_drifted: bool, stats: &mut Stats) -> Result<(), Error> {
        self.queue = None;
        self.expiry = None;
        self.filled.clear();
        let mut state = self.learned.lock();
        state.kernel = None;
        state.set_writer = None;
        state.watchdog_writer = None;
        state.set_error = None;
        state.watchdog_error = None;
        drop(state);
        if self.file.exists()
            && let Err(error) = self.file.remove()
        {
            tracing::warn!(%error, "cannot remove {STATE_FILE}");
        }
        self.table.remove(kernel, may_have_drifted, stats)
    }

    fn find_fault(&mut self, plan: &NodePlan, now: Instant) {
        let state = self.learned.lock();
        let write_error = state.watchdog_error.as_ref().or(state.set_error.as_ref());
        // Only an answer shows that one of the node's addresses is a cache.
        let held = self.metrics.held.get();
        self.held_earlier = (plan.resolvers.is_empty()).then_some(self.held_earlier.unwrap_or(held));
        let lacks_resolver = self.held_earlier == Some(held);
        let fault = match (&self.error, write_error) {
            _ if self.pods.is_empty() => None,
            (Some((error, _)), _) => Some(error.to_string()),
            (_, Some(error)) => Some(format!("cannot write to nftables over loopback: {error}")),
            _ => lacks_resolver.then(|| NO_RESOLVER.into()),
        };
        drop(state);
        let due = self.fault.take().map_or(now + REPORT_DELAY, |(_, due)| due);
        self.fault = fault.map(|fault| (fault, due));
        let reported = self.fault.as_ref().filter(|(_, due)| *due <= now);
        match reported {
            Some((error, _)) if !self.is_reported => {
                tracing::error!(error, "domainNames rules allow no new address");
            }
            None if self.is_reported && !self.pods.is_empty() => {
                tracing::info!("domainNames rules work again")
            }
            _ => {}
        }
        self.is_reported = reported.is_some();
        self.metrics.show_pods(self.pods.len(), self.is_reported);
    }
}
