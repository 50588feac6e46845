//! The SNAT loop: it keeps the desired rules programmed, saves them, and publishes the role's status.
//!
//! - At boot it restores the rules from the checkpoint, without waiting for the API server.
//! - When the NodeNetworkConfig changes, it saves the new subnets and then writes the rules.
//! - While the NodeNetworkConfig is unusable, it keeps the last rules. With no checkpoint, it writes nothing.
//! - The role is ready once it has followed a NodeNetworkConfig since it started, and while its last check
//!   succeeded. The checkpoint alone puts the rules in force, but does not make the role ready.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use fairlead_iptables::{Backend, Error};
use fairlead_model::network::PodSubnet;
use fairlead_runtime::RoleContext;
use fairlead_runtime::stale_marker::StaleMarker;
use fairlead_runtime::state::StateFile;
use fairlead_runtime::status::RoleStatus;

use super::checkpoint::{self, Checkpoint, STALE_MARKER_FILE, STATE_FILE};
use super::drift::DriftMonitor;
use super::logger::CheckLogger;
use super::metrics::SnatMetrics;
use super::schedule::Schedule;
use super::source::{NoConfig, SourceState};
use super::{Event, SnatConfig};
use crate::{Mode, Reconciler, Report, SnatRule};

/// Rules found at start may be newer than the checkpoint, if CNS or `snat apply` wrote them since. The source gets
/// this long to sync before the checkpoint is applied. After a reboot there are no rules, and nothing waits.
const SOURCE_SYNC_TIMEOUT: Duration = Duration::from_secs(2);

struct Desired {
    subnets: BTreeSet<PodSubnet>,
    /// The back end in which the rules were last programmed.
    backend: Option<Backend>,
}

pub(super) struct Worker {
    config: SnatConfig,
    object: String,
    status: RoleStatus,
    metrics: SnatMetrics,
    file: StateFile<Checkpoint>,
    stale_marker: StaleMarker,
    /// This is `None` until the iptables programs are found.
    reconciler: Option<Reconciler>,
    source: SourceState,
    no_config: Option<NoConfig>,
    desired: Option<Desired>,
    on_disk: Option<Checkpoint>,
    has_failed_save: bool,
    /// The source has given subnets since the start, so `desired` is not just the checkpoint.
    confirmed: bool,
    /// The desired subnets have been in force, so any further write undoes drift.
    converged: bool,
    logger: CheckLogger,
}

impl Worker {
    pub fn new(config: SnatConfig, context: RoleContext) -> Self {
        let (file, saved) = context.state.open::<Checkpoint>(STATE_FILE, checkpoint::VERSION);
        Self {
            reconciler: Reconciler::new(config.backend).ok(),
            config,
            object: format!("kube-system/{}", context.node),
            status: context.status,
            metrics: SnatMetrics::new(&context.metrics),
            file,
            stale_marker: context.state.stale_marker(STALE_MARKER_FILE),
            source: SourceState::new(),
            no_config: Some(NoConfig::NotReceived),
            desired: saved.as_ref().map(|saved| Desired {
                subnets: saved.subnets(),
                backend: saved.backend(),
            }),
            on_disk: saved,
            has_failed_save: false,
            confirmed: false,
            converged: false,
            logger: CheckLogger::default(),
        }
    }

    pub fn run(mut self, events: &Receiver<Event>, monitor: &DriftMonitor) {
        let has_rules = self.desired.is_some() && self.reconciler.as_ref().is_some_and(Reconciler::has_jump);
        // The rules in the kernel are known to be newer than the checkpoint, so it must not be applied.
        if has_rules && self.stale_marker.is_set() {
            self.desired = None;
            self.on_disk = None;
        }
        let delay = if has_rules {
            SOURCE_SYNC_TIMEOUT
        } else {
            Duration::ZERO
        };
        let mut schedule = Schedule::new(Instant::now() + delay);
        loop {
            self.status.heartbeat();
            self.publish_status();
            let first =
                match events.recv_timeout(schedule.next_check().saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    received => received.ok(),
                };
            for event in first.into_iter().chain(events.try_iter()) {
                self.handle(event, &mut schedule);
            }
            let now = Instant::now();
            if !schedule.is_due(now) {
                continue;
            }
            // The flag is taken before the read, so that a change during the check counts for the next poll.
            if monitor.take_change() || self.needs_polling() || schedule.is_required(now) {
                self.check();
                schedule.checked(Instant::now(), self.logger.failure().is_none());
            } else {
                schedule.skip_poll(now);
            }
        }
    }

    /// Whether there may be work that no nftables notification would reveal.
    fn needs_polling(&self) -> bool {
        self.has_failed_save
            || self
                .reconciler
                .as_ref()
                .is_none_or(Reconciler::depends_on_legacy_tables)
    }

    fn handle(&mut self, event: Event, schedule: &mut Schedule) {
        match event {
            Event::Source(change) => {
                self.source.apply(*change);
                if self.follow_source() {
                    schedule.desired_changed(Instant::now());
                }
            }
            Event::Drift => schedule.drift_notified(Instant::now()),
        }
    }

    /// Returns whether the rules need a check.
    fn follow_source(&mut self) -> bool {
        let subnets = self.source.subnets();
        self.report_config_state(subnets.as_ref().err());
        let Ok(subnets) = subnets else { return false };
        self.confirmed = true;
        if self
            .desired
            .as_ref()
            .is_none_or(|desired| desired.subnets != subnets)
        {
            self.desired = Some(Desired {
                subnets,
                backend: self.desired.as_ref().and_then(|old| old.backend),
            });
            self.converged = false;
        }
        !self.converged
    }

    fn report_config_state(&mut self, no_config: Option<&NoConfig>) {
        self.metrics.config_usable.set(i64::from(no_config.is_none()));
        if self.no_config.as_ref() == no_config {
            return;
        }
        self.no_config = no_config.cloned();
        let object = &self.object;
        match no_config {
            None => tracing::info!(object, "following the NodeNetworkConfig"),
            Some(NoConfig::NotReceived | NoConfig::NodeNotReceived) => {}
            Some(NoConfig::Invalid(error)) => {
                tracing::error!(object, %error, "the NodeNetworkConfig is invalid; the rules stay as they were");
            }
            Some(reason) => {
                tracing::warn!(object, %reason, "no NodeNetworkConfig to follow; the rules stay as they were");
            }
        }
    }

    fn check(&mut self) {
        // The save comes first, so that a restart never returns to rules older than those in the kernel.
        self.save();
        let Some(desired) = &self.desired else { return };
        let rules = self.config.services.rules(&desired.subnets);
        let last = desired.backend;
        let report = self.converge(&rules, last).unwrap_or_else(|error| Report {
            failure: Some(error),
            ..Report::default()
        });
        self.metrics.record(&report, rules.len());
        if self.converged && !report.transactions.is_empty() {
            self.metrics.drift_repairs.inc();
        }
        self.logger.record(&report, self.converged);
        if let (None, Some(choice), Some(desired)) = (&report.failure, report.choice, &mut self.desired) {
            desired.backend = Some(choice.backend);
            self.converged = true;
            if last != desired.backend {
                self.save();
            }
        }
    }

    fn converge(&mut self, rules: &[SnatRule], last: Option<Backend>) -> Result<Report, Error> {
        let reconciler = self
            .reconciler
            .take()
            .map_or_else(|| Reconciler::new(self.config.backend), Ok)?;
        Ok(self
            .reconciler
            .insert(reconciler)
            .converge(rules, last, Mode::Write))
    }

    /// A failed save delays no rule, and is retried at each check.
    fn save(&mut self) {
        let Some(desired) = &self.desired else { return };
        let checkpoint = Checkpoint::new(&desired.subnets, desired.backend);
        if self.on_disk.as_ref() == Some(&checkpoint) && !self.has_failed_save {
            return;
        }
        self.has_failed_save = !self.file.save(&checkpoint);
        if self.has_failed_save {
            self.stale_marker.set();
        } else {
            self.on_disk = Some(checkpoint);
            self.stale_marker.clear();
        }
    }

    fn publish_status(&self) {
        match (
            self.logger.failure(),
            self.no_config.as_ref().filter(|_| !self.confirmed),
        ) {
            (Some(error), _) => {
                self.status.failed(error.to_string());
                self.status.waiting_for(format!("iptables: {error}"));
            }
            (None, Some(no_config)) => {
                let meanwhile = if self.converged {
                    "; the saved rules are in force"
                } else {
                    ""
                };
                self.status.waiting_for(format!(
                    "the NodeNetworkConfig {} ({no_config}){meanwhile}",
                    self.object
                ));
            }
            (None, None) if self.converged => self.status.ready(),
            (None, None) => self.status.waiting_for("its first pass"),
        }
    }
}
