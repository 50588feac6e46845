//! Enforces a node's plan: first the table, and then the flows that the change affects. Every call blocks.
//!
//! The table stays when the agent exits. At start, a missing or changed table is restored from the saved
//! plan without waiting for the API server. If that plan is missing or behind, the table is kept as it was
//! found until the first live plan arrives, although a dormant table is woken.
//!
//! While a write fails, a pod is reported as unenforced. It is only degraded if this run has isolated it and
//! the table has not changed since.

mod conntrack_cleanup;
mod table;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_dataplane::RestoredPlan;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::ports::Ports;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_model::{ObjectName, Uid};

use self::conntrack_cleanup::ConntrackCleanup;
pub(crate) use self::table::Table;
#[cfg(all(test, target_os = "linux"))]
pub(crate) use self::table::may_leave_out;
use crate::bridge_ports::BridgePorts;
use crate::denials::{CounterReader, DenialCounter};
use crate::dns::DomainNames;
use crate::flows::FlowCapture;
use crate::kernel::{Kernel, Monitor};
use crate::node_addresses::AddressReader;
use crate::pod_interfaces::PodInterfaces;
use crate::pod_network::PodNetwork;
use crate::{Error, probe};

const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(60);
const DRY_RUN_INTERVAL: Duration = Duration::from_secs(60);
const DRY_RUN_RETRY: Duration = Duration::from_secs(2);

/// Counts what the enforcer has done since the stats were last taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stats {
    pub commits: u64,
    pub failed_commits: u64,
    /// These count the loopback messages that changed a peer set, and those that did not.
    pub messages: u64,
    pub failed_messages: u64,
    pub repairs: u64,
    pub flows_deleted: u64,
    pub flows_terminated: u64,
    pub flows_released: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PlanSource {
    /// There is no plan yet, so whatever is in the kernel is kept as it is.
    None,
    Saved,
    Live,
}

pub(crate) struct Enforcer {
    table: Table<Kernel>,
    flows: ConntrackCleanup,
    pod_network: PodNetwork,
    pod_interfaces: PodInterfaces,
    bridge_ports: BridgePorts,
    domain_names: Option<DomainNames>,
    pub capture: Option<FlowCapture>,
    addresses: AddressReader,
    must_read_addresses: bool,
    plan_source: PlanSource,
    should_match_saved: bool,
    must_read: bool,
    /// The table has been tampered with, and is not yet repaired.
    drifted: bool,
    retry_refused_at: Option<Instant>,
    /// The table has been seen to equal a plan. One that was only found may list a pod and not isolate it.
    has_converged: bool,
    table_error: Option<Error>,
    /// Connections that should have ended may still be open.
    sweep_error: Option<Error>,
    /// While the agent stands by, this holds the last dry run's result and when the next is due.
    dry_run: Option<(Result<(), Error>, Instant)>,
    bypass: Option<Error>,
    stats: Stats,
    denied: CounterReader,
}

/// Deletes the table, and returns whether there was one.
pub(crate) fn remove_table() -> Result<bool, Error> {
    Table::open(Kernel::open()?, NodePlan::default(), Ports::NONE)?.remove()
}

impl Enforcer {
    /// Reads the table, and changes nothing. The monitor reports every change after that read.
    pub fn open(
        allow_to_node: Ports,
        saved: Option<RestoredPlan>,
        now: Instant,
    ) -> Result<(Self, Monitor), Error> {
        let kernel = Kernel::open()?;
        let monitor = kernel.monitor()?;
        let is_latest = saved.as_ref().map(|saved| saved.is_latest);
        let is_written_alike = saved.as_ref().is_some_and(|saved| saved.is_written_alike);
        let mut table = Table::open(
            kernel,
            saved.map(|saved| saved.plan).unwrap_or_default(),
            allow_to_node,
        )?;
        let mut addresses = AddressReader::open()?;
        table.node = addresses.read()?;
        // Old rules are better than none, but must not replace newer ones.
        let follows_saved = is_latest.is_some_and(|is_latest| is_latest || table.is_missing());
        let mut enforcer = Self {
            flows: ConntrackCleanup::open(is_latest.map(|_| &table.plan), follows_saved, now)?,
            pod_network: PodNetwork::open()?,
            pod_interfaces: PodInterfaces::default(),
            bridge_ports: BridgePorts::default(),
            domain_names: None,
            capture: None,
            addresses,
            must_read_addresses: true,
            should_match_saved: follows_saved && (is_written_alike || table.is_missing()),
            must_read: table.is_dormant(),
            table,
            plan_source: if follows_saved {
                PlanSource::Saved
            } else {
                PlanSource::None
            },
            drifted: false,
            retry_refused_at: None,
            has_converged: false,
            table_error: None,
            sweep_error: None,
            dry_run: None,
            bypass: None,
            stats: Stats::default(),
            denied: CounterReader::default(),
        };
        // What the counters hold already belongs to an earlier run.
        enforcer.take_denied_packets(BTreeSet::new(), now);
        enforcer.denied.read_all_next();
        Ok((enforcer, monitor))
    }

    /// Without this, `domainNames` rules allow nothing.
    pub fn with_domain_names(mut self, domain_names: DomainNames) -> Self {
        self.domain_names = Some(domain_names);
        self
    }

    /// The first update is a whole plan, and replaces the saved one.
    pub fn apply(&mut self, update: &PlanUpdate) {
        if std::mem::replace(&mut self.plan_source, PlanSource::Live) != PlanSource::Live {
            self.table.plan = NodePlan::default();
            self.should_match_saved = false;
        }
        self.flows.revalidate(&self.table.apply(update));
        self.flows.track_owners(&self.table.plan, update);
        self.bridge_ports.note_update(update);
        if let Some(names) = &mut self.domain_names {
            names.is_outdated |= !update.is_only_of_peers();
        }
        if let Some(capture) = &mut self.capture {
            capture.is_outdated |= !update.is_only_of_peers();
        }
    }

    /// Deletes the flows of addresses that have just gone to a new sandbox, since none of them is its own.
    pub fn delete_flows(&mut self, addresses: &[IpAddr]) {
        self.flows.delete(addresses);
        if let Some(capture) = &mut self.capture {
            capture.note_fresh(addresses);
        }
    }

    pub fn schedule_table_read(&mut self) {
        self.must_read = true;
        self.bridge_ports.may_have_drifted = true;
        if let Some(names) = &mut self.domain_names {
            names.may_have_drifted = true;
        }
        if let Some(capture) = &mut self.capture {
            capture.may_have_drifted = true;
        }
    }

    pub fn schedule_address_read(&mut self) {
        self.must_read_addresses = true;
        self.bridge_ports.is_outdated = true;
    }

    /// Returns whether a large change is still being loaded, so that some pods lack their new rules.
    pub fn is_staging(&self) -> bool {
        self.table.is_staging()
    }

    /// Returns whether a sandbox at one of these addresses is among those pods. With none, any new one counts.
    pub fn is_staging_sandbox(&self, addresses: &[IpAddr]) -> bool {
        self.table.is_staging_sandbox(addresses)
    }

    /// Once this succeeds, all that was applied is in force, unless it [`is_staging`](Self::is_staging).
    pub fn converge(&mut self, now: Instant) -> Result<(), Error> {
        // Pods' rules must not wait for the node's addresses.
        let addresses = self.follow_node_addresses();
        self.converge_plan(now).and(addresses)
    }

    fn follow_node_addresses(&mut self) -> Result<(), Error> {
        if !self.must_read_addresses {
            return Ok(());
        }
        let node = self.addresses.read()?;
        if node != self.table.node {
            self.flows.review_terminated();
            self.table.node = node;
            if let Some(names) = &mut self.domain_names {
                names.is_outdated = true;
            }
            if let Some(capture) = &mut self.capture {
                capture.is_outdated = true;
            }
        }
        // The next owners of these addresses have been exempt until now.
        self.flows.revalidate(&self.table.lost_node_addresses());
        // A failed write most likely met drift, so the table is read and the write is tried again.
        self.table
            .write_node_addresses(&mut self.stats)
            .inspect_err(|_| self.must_read = true)?;
        self.must_read_addresses = false;
        Ok(())
    }

    fn converge_plan(&mut self, now: Instant) -> Result<(), Error> {
        if self.plan_source == PlanSource::None {
            let restored = if self.must_read {
                self.table.restore(&mut self.stats)
            } else {
                Ok(false)
            };
            self.table_error = restored.clone().err();
            // A saved plan that is behind will do for learning, since the installed rules decide what that allows.
            if let Some(names) = &mut self.domain_names
                && !self.table.plan.endpoints.is_empty()
            {
                names.after_write(&mut self.table, &mut self.stats, now);
            }
            if restored? {
                self.record_repair();
            }
            // If there is no table to restore, the first plan must still read before it writes.
            self.must_read &= !self.table.exists();
            return Ok(());
        }
        if self.retry_refused_at.take_if(|at| *at <= now).is_some() {
            self.table.retry_refused();
        }
        if let Some(names) = &mut self.domain_names {
            names.before_write(&mut self.table);
        }
        self.table_error = self.converge_table().err();
        // This comes before the queue is opened, because its first dry run would drop the answers being held.
        let table = &mut self.table;
        let ports = match &self.table_error {
            None => {
                (self.bridge_ports).converge(&mut table.kernel, &table.plan, &table.retained, &mut self.stats)
            }
            Some(error) => Err(error.clone()),
        };
        if let Some(names) = &mut self.domain_names {
            names.after_write(&mut self.table, &mut self.stats, now);
        }
        if let Some(capture) = &mut self.capture {
            capture.set_refusal(
                self.table
                    .unlogged
                    .as_ref()
                    .or(self.bridge_ports.unlogged.as_ref()),
            );
            capture.converge(&mut self.table, &mut self.stats, now);
        }
        if let Some(error) = &self.table_error {
            return Err(error.clone());
        }
        if self.table.is_worth_a_retry() {
            self.retry_refused_at.get_or_insert(now + REFUSED_RETRY_INTERVAL);
        }
        let table = &self.table;
        let learned = self.domain_names.as_ref().map(DomainNames::learned);
        let swept = self.flows.sweep(
            // A flow that the old rules let in after the sweep would escape it.
            (!table.is_staging()).then_some(|| table.ruleset().with_learned(learned)),
            &mut self.pod_network,
            &mut self.stats,
            now,
        );
        self.sweep_error = swept.clone().err();
        swept.and(ports)
    }

    /// Returns when to call [`Self::converge`] again, if nothing happens before.
    pub fn deadline(&self) -> Option<Instant> {
        let dry_run = self.dry_run.as_ref().map(|(_, due)| *due);
        // Flows cannot be evaluated without a plan, so their sweep waits for the first one.
        let sweep = self.flows.due().filter(|_| self.plan_source != PlanSource::None);
        let step = self.table.has_steps_left().then(Instant::now);
        let names = self.domain_names.as_ref().and_then(DomainNames::deadline);
        let capture = self.capture.as_ref().and_then(FlowCapture::deadline);
        [step, sweep, names, capture, self.retry_refused_at, dry_run]
            .into_iter()
            .flatten()
            .min()
    }

    /// Fails if the agent stands by with no table, and the kernel would refuse one.
    ///
    /// The dry run has every kind of rule, and not the pods' own. Had the kernel refused one of those, the
    /// agent would still take over and isolate that pod.
    pub fn check_takeover(&mut self, now: Instant) -> Result<(), Error> {
        let modes = &self.table.plan.modes;
        if !modes.stands_by() || modes.chosen() != Mode::Enforce {
            self.dry_run = None;
            return Ok(());
        }
        self.dry_run.take_if(|(_, due)| *due <= now);
        let (result, _) = self
            .dry_run
            .get_or_insert_with(|| match probe::rules(&self.table.allow_to_node) {
                Ok(_) => (Ok(()), now + DRY_RUN_INTERVAL),
                Err(error) => (Err(Error::DryRun(error.into())), now + DRY_RUN_RETRY),
            });
        result.clone()
    }

    /// Fails if pods' traffic can avoid the table.
    pub fn check_pod_network(&mut self) -> Result<(), Error> {
        let is_live = self.plan_source == PlanSource::Live;
        let interfaces =
            self.pod_interfaces
                .check(&self.table.plan, is_live, &mut self.pod_network, Instant::now());
        let pods = self
            .table
            .plan
            .endpoints
            .values()
            .flat_map(|pod| pod.addresses.iter().copied());
        self.pod_network
            .check(pods)
            .inspect(|()| self.bypass = None)
            .inspect_err(|error| {
                // A check that could not be made does not clear an earlier finding.
                if matches!(error, Error::Bypass(_)) {
                    self.bypass = Some(error.clone());
                }
            })
            .and(interfaces)
            .and(self.bridge_ports.check())
    }

    pub fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }

    /// Returns whether a counter has come or gone since the denied packets were last taken.
    pub fn counters_changed(&self) -> bool {
        self.table.counters_changed || self.bridge_ports.counters_changed
    }

    /// Returns the packets denied since the last call. The log has named the `logged` counters meanwhile.
    pub fn take_denied_packets(
        &mut self,
        logged: BTreeSet<DenialCounter>,
        now: Instant,
    ) -> Vec<(DenialCounter, u64)> {
        let counters = self.table.counters();
        let at_ports = (self.bridge_ports).take_denied_packets(&mut self.table.kernel, logged.clone(), now);
        let in_table = self.denied.increases(counters, logged, now, |counter| {
            self.table.kernel.packets(&counter.chain()).ok()
        });
        [in_table, at_ports].concat()
    }

    pub fn enforced_pods(&self) -> Vec<(Uid, ObjectName)> {
        self.table
            .plan
            .enforced()
            .map(|(uid, pod)| (uid.clone(), pod.pod.clone()))
            .collect()
    }

    pub fn pod_reports(&self) -> Vec<PodReport> {
        let isolated = self
            .table
            .plan
            .enforced()
            .filter(|(_, pod)| !pod.addresses.is_empty());
        let reports = isolated.filter_map(|(uid, pod)| {
            let mut denied = pod.profile.iter().filter(|(_, filter)| filter.can_deny());
            let mut is_open = || {
                denied.any(|(direction, _)| {
                    pod.addresses
                        .iter()
                        .any(|ip| !self.table.isolates(direction, *ip))
                })
            };
            let bypass = (self.bypass.as_ref())
                .or_else(|| self.pod_interfaces.bypass(uid))
                .or_else(|| self.bridge_ports.error_for(uid))
                .or_else(|| self.bridge_ports.forgery_against(uid, pod));
            let (fault, error) = match (bypass, &self.table_error, &self.table.degraded) {
                (Some(bypass), ..) => (PodFault::Unenforced, bypass),
                (_, Some(error), _) if self.drifted || !self.has_converged || is_open() => {
                    (PodFault::Unenforced, error)
                }
                (_, Some(error), _) => (PodFault::Stale, error),
                (.., Some((pods, error))) if pods.contains(uid) => (PodFault::Rejected, error),
                _ => (PodFault::Stale, self.sweep_error.as_ref()?),
            };
            Some(PodReport {
                uid: uid.clone(),
                pod: pod.pod.clone(),
                fault,
                message: error.to_string(),
            })
        });
        let mut reports: Vec<_> = reports.collect();
        let names = self
            .domain_names
            .iter()
            .flat_map(|names| names.pod_reports(&self.table.plan));
        for report in names.chain(self.bridge_ports.redirected_pods(&self.table.plan)) {
            if reports.iter().all(|worse| worse.uid != report.uid) {
                reports.push(report);
            }
        }
        reports
    }

    fn converge_table(&mut self) -> Result<(), Error> {
        let writes = |stats: &Stats| stats.commits + stats.messages;
        let writes_before = writes(&self.stats);
        // An edit can fail on a change that the monitor has yet to report.
        self.edit()
            .or_else(|_| self.edit())
            .or_else(|_| self.table.replace(&mut self.stats))?;
        self.has_converged = true;
        let differed_from_saved =
            std::mem::take(&mut self.should_match_saved) && writes(&self.stats) > writes_before;
        if std::mem::take(&mut self.drifted) || differed_from_saved {
            self.record_repair();
        }
        Ok(())
    }

    fn record_repair(&mut self) {
        tracing::warn!(
            "the nftables table was missing or changed; it is restored, and forbidden flows are cut"
        );
        self.stats.repairs += 1;
        self.flows.revalidate_all();
        self.denied.read_all_next();
    }

    fn edit(&mut self) -> Result<(), Error> {
        if self.must_read {
            // A table that cannot be read may hide anything.
            self.drifted |= self.table.reread().inspect_err(|_| self.drifted = true)?;
        }
        let result = self.table.write(&mut self.stats);
        self.must_read = result.is_err();
        result
    }
}
