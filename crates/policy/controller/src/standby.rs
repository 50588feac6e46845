//! Puts the stand-by decision into each plan, so that no plan reaches a back end without it.

use std::time::{Instant, SystemTime};

use fairlead_model::plan::{Endpoint, PlanUpdate};
use fairlead_npm_migration::{RuleState, Rules};
use fairlead_policy_engine::Index;
use tokio::sync::watch;

use super::PolicyConfig;
use fairlead_npm_migration::standby::{Observation, Platform, Standby};

const PLATFORM: Platform = if cfg!(windows) {
    Platform::Windows
} else {
    Platform::Linux
};

pub(super) struct StandbyGate {
    /// `None` if NPM is to be ignored.
    standby: Option<Standby>,
    pub rule_state: watch::Receiver<RuleState>,
    has_plan: bool,
}

impl StandbyGate {
    pub fn new(
        config: &PolicyConfig,
        stood_by: Option<bool>,
        rule_state: watch::Receiver<RuleState>,
    ) -> Self {
        Self {
            standby: config
                .npm_grace
                .map(|grace| Standby::new(PLATFORM, grace, config.resync, stood_by)),
            rule_state,
            has_plan: false,
        }
    }

    /// In place of [`Index::flush`]. `npm_isolates` is the word of the Windows back end.
    pub fn flush(&mut self, index: &mut Index, npm_isolates: bool, now: Instant) -> Option<PlanUpdate> {
        let Some(standby) = &mut self.standby else {
            return index.flush();
        };
        let rule_state = match PLATFORM {
            Platform::Linux => *self.rule_state.borrow_and_update(),
            Platform::Windows => RuleState::Known(if npm_isolates { Rules::Active } else { Rules::Empty }),
        };
        let pod_state = standby.pod_state(index.local_pods()?, SystemTime::now());
        if standby.must_wait(pod_state, rule_state) {
            return None;
        }
        let update = index.flush();
        self.has_plan |= update.is_some();
        let is_isolated = |pod: &Endpoint| pod.profile.is_isolated() && !pod.addresses.is_empty();
        let observation = Observation {
            pod_state,
            rule_state,
            has_isolated_pods: index.endpoints().any(is_isolated),
            has_cluster_policies: index.cluster_policies().next().is_some(),
            // The first plan has every pod, so an NPM that went while no agent ran gets no grace.
            isolation_changed: update
                .iter()
                .flat_map(|update| update.endpoints.values().flatten())
                .any(is_isolated),
        };
        if !self.has_plan || !index.set_npm(standby.step(observation, now)) {
            return update;
        }
        let PlanUpdate { revision, modes, .. } = index.flush()?;
        Some(PlanUpdate {
            revision,
            modes,
            ..update.unwrap_or_default()
        })
    }

    /// For the status, while we stand by.
    pub fn reason(&self) -> &'static str {
        if self.standby.as_ref().is_some_and(Standby::is_in_grace_period) {
            "Azure NPM has stopped or is restarting, and its rules stay in force for now"
        } else {
            "Azure NPM enforces policy on this node"
        }
    }
}
