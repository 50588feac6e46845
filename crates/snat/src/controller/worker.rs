//! Keeps the rules as last wanted, and says how that is going.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::{Mode, Reconciler, Report, SnatRule};
use fairlead_iptables::{Backend, Error};
use fairlead_model::network::PodSubnet;
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use super::metrics::SnatMetrics;
use super::schedule::Schedule;
use super::view::{Lack, View};
use super::{Event, SnatConfig};
use fairlead_runtime::RoleContext;
use fairlead_runtime::stale_marker::StaleMarker;
use fairlead_runtime::state::StateFile;
use fairlead_runtime::status::RoleStatus;

pub const STATE_FILE: &str = "snat.json";
pub const BEHIND_FILE: &str = "snat.behind";
const STATE_VERSION: u64 = 1;
/// Rules found at start may be newer than our saved state, if CNS or `snat apply` wrote them since.
/// The source gets this long to say so. After a boot there are none, and nothing waits.
const SOURCE_HEAD_START: Duration = Duration::from_secs(2);

/// What is saved, and is enough to restore the rules at boot.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Wanted {
    subnets: BTreeSet<PodSubnet>,
    /// Where the rules were last in force.
    backend: Option<Backend>,
}

pub(super) struct Worker {
    config: SnatConfig,
    object: String,
    status: RoleStatus,
    metrics: SnatMetrics,
    file: StateFile<Wanted>,
    behind: StaleMarker,
    /// `None` until the iptables programs are found.
    reconciler: Option<Reconciler>,
    view: View,
    lack: Option<Lack>,
    wanted: Option<Wanted>,
    on_disk: Option<Wanted>,
    has_failed_save: bool,
    /// The source has given subnets since the start, so `wanted` is more than a memory.
    confirmed: bool,
    /// The wanted subnets have been in force, so any further write undoes drift.
    converged: bool,
    journal: Journal,
}

impl Worker {
    pub fn new(config: SnatConfig, context: RoleContext) -> Self {
        let (file, saved) = context.state.open(STATE_FILE, STATE_VERSION);
        Self {
            reconciler: Reconciler::new(config.backend).ok(),
            config,
            object: format!("kube-system/{}", context.node),
            status: context.status,
            metrics: SnatMetrics::new(&context.metrics),
            file,
            behind: context.state.stale_marker(BEHIND_FILE),
            view: View::new(),
            lack: Some(Lack::Unheard),
            wanted: saved.clone(),
            on_disk: saved,
            has_failed_save: false,
            confirmed: false,
            converged: false,
            journal: Journal::default(),
        }
    }

    pub fn run(mut self, events: &Receiver<Event>) {
        let has_rules =
            self.wanted.is_some() && self.reconciler.as_ref().is_some_and(Reconciler::is_connected);
        // The rules in the kernel are known to be later than the saved ones.
        if has_rules && self.behind.is_set() {
            self.wanted = None;
            self.on_disk = None;
        }
        let mut schedule = Schedule::new(
            Instant::now()
                + if has_rules {
                    SOURCE_HEAD_START
                } else {
                    Duration::ZERO
                },
        );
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
            if schedule.is_due(Instant::now()) {
                self.check();
                schedule.checked(Instant::now(), self.journal.failure().is_none());
            }
        }
    }

    fn handle(&mut self, event: Event, schedule: &mut Schedule) {
        match event {
            Event::Source(change) => {
                self.view.apply(*change);
                if self.follow_view() {
                    schedule.wanted_changed(Instant::now());
                }
            }
            Event::Drift => schedule.drift_announced(Instant::now()),
        }
    }

    /// Returns whether the rules need a check.
    fn follow_view(&mut self) -> bool {
        let subnets = self.view.subnets();
        self.note_lack(subnets.as_ref().err());
        let Ok(subnets) = subnets else { return false };
        self.confirmed = true;
        if self
            .wanted
            .as_ref()
            .is_none_or(|wanted| wanted.subnets != subnets)
        {
            self.wanted = Some(Wanted {
                subnets,
                backend: self.wanted.as_ref().and_then(|old| old.backend),
            });
            self.converged = false;
        }
        !self.converged
    }

    fn note_lack(&mut self, lack: Option<&Lack>) {
        self.metrics.config_usable.set(i64::from(lack.is_none()));
        if self.lack.as_ref() == lack {
            return;
        }
        self.lack = lack.cloned();
        let object = &self.object;
        match lack {
            None => tracing::info!(object, "following the NodeNetworkConfig"),
            Some(Lack::Unheard | Lack::NodeUnheard) => {}
            Some(Lack::Invalid(error)) => {
                tracing::error!(object, %error, "the NodeNetworkConfig is invalid; the rules stay as they were");
            }
            Some(reason) => {
                tracing::warn!(object, %reason, "no NodeNetworkConfig to follow; the rules stay as they were");
            }
        }
    }

    fn check(&mut self) {
        // Saved first, so that a restart never returns to rules older than those in the kernel.
        self.save();
        let Some(wanted) = &self.wanted else { return };
        let (rules, last) = (self.config.services.rules(&wanted.subnets), wanted.backend);
        let report = self.converge(&rules, last).unwrap_or_else(|error| Report {
            failure: Some(error),
            ..Report::default()
        });
        self.metrics.record(&report, rules.len());
        if self.converged && !report.transactions.is_empty() {
            self.metrics.drift_repairs.inc();
        }
        self.journal.record(&report, self.converged);
        if let (None, Some(choice), Some(wanted)) = (&report.failure, report.choice, &mut self.wanted) {
            (wanted.backend, self.converged) = (Some(choice.backend), true);
            if last != wanted.backend {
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

    /// A failure to save holds up no rule, and is tried again at each poll.
    fn save(&mut self) {
        let is_saved = self.wanted == self.on_disk && !self.has_failed_save;
        let Some(wanted) = self.wanted.as_ref().filter(|_| !is_saved) else {
            return;
        };
        self.has_failed_save = !self.file.save(wanted);
        if self.has_failed_save {
            self.behind.set();
        } else {
            self.on_disk = self.wanted.clone();
            self.behind.clear();
        }
    }

    fn publish_status(&self) {
        match (
            self.journal.failure(),
            self.lack.as_ref().filter(|_| !self.confirmed),
        ) {
            (Some(error), _) => {
                self.status.failed(error.to_string());
                self.status.waiting_for(format!("iptables: {error}"));
            }
            (None, Some(lack)) => {
                let meanwhile = if self.converged {
                    "; the saved rules are in force"
                } else {
                    ""
                };
                self.status.waiting_for(format!(
                    "the NodeNetworkConfig {} ({lack}){meanwhile}",
                    self.object
                ));
            }
            (None, None) if self.converged => self.status.ready(),
            (None, None) => self.status.waiting_for("its first pass"),
        }
    }
}
