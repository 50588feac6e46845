//! Decides when to stand by for Azure NPM, and when to take over from it. The caller passes in the time.
//!
//! A pod that neither program protects is open, so the decision fails closed:
//!
//! - An agent that enforces stands by only on proof that NPM enforces: its pod has run for the start-up time,
//!   and its rules have been active at 12 checks in a row. If no pod is isolated, an empty entry chain is
//!   enough.
//! - When that proof lapses, a grace period begins, so that a rolling update of NPM changes nothing. The
//!   agent takes over when it ends, or at once if the rules that NPM left no longer protect every pod.
//! - NPM ignores ClusterNetworkPolicy, so on Linux the agent never stands by while one exists. Traffic must
//!   then pass both programs' rules. On Windows the two would overwrite each other's ACLs.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use fairlead_model::mode::Npm;
use fairlead_model::pod::{Lifecycle, Pod};

use crate::rules::{RuleState, Rules};

/// One rule of NPM's does not show that every pod has its rules, so they must be active at this many checks
/// in a row.
const CHECKS_BEFORE_STANDBY: u32 = 12;

/// The state of NPM's pod. If there are several pods, the greatest state counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodState {
    /// There is no pod, or it is pending or between two crashes.
    Absent,
    Terminating,
    Running,
    /// NPM is within its start-up time. It clears its rules when it starts.
    JustStarted,
}

/// The input to one step.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub pod_state: PodState,
    pub rule_state: RuleState,
    pub has_isolated_pods: bool,
    /// Since the last step, an isolated pod has appeared or its rules have changed.
    pub isolation_changed: bool,
    pub has_cluster_policies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Linux,
    Windows,
}

impl Platform {
    /// The time from the start of NPM until it has written all its rules. On Windows it first sleeps for 3
    /// minutes.
    fn startup_time(self) -> Duration {
        Duration::from_secs(if self == Self::Windows { 240 } else { 60 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Undecided,
    Enforcing,
    StandingBy { grace_since: Option<Instant> },
}

pub struct Standby {
    platform: Platform,
    grace: Duration,
    resync: Duration,
    state: State,
    /// Since when NPM's rules have been seen without a break.
    active_since: Option<Instant>,
    /// NPM's rules have been active, and some pod has needed rules ever since.
    had_rules: bool,
}

impl Standby {
    /// `stood_by` is from saved state, if there is any.
    pub fn new(platform: Platform, grace: Duration, resync: Duration, stood_by: Option<bool>) -> Self {
        let state = match stood_by {
            None => State::Undecided,
            Some(false) => State::Enforcing,
            Some(true) => State::StandingBy { grace_since: None },
        };
        Self {
            platform,
            grace,
            resync,
            state,
            active_since: None,
            had_rules: false,
        }
    }

    /// The kubelet's times come from this node's clock.
    pub fn pod_state<'a>(&self, pods: impl Iterator<Item = &'a Pod>, clock: SystemTime) -> PodState {
        let started_by = clock
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(self.platform.startup_time());
        let of = |pod: &Pod| match pod.running_since {
            None => PodState::Absent,
            Some(_) if pod.lifecycle == Lifecycle::Terminating => PodState::Terminating,
            Some(start) if start <= started_by.as_secs().cast_signed() => PodState::Running,
            Some(_) => PodState::JustStarted,
        };
        pods.filter(|pod| pod.is_azure_npm())
            .map(of)
            .max()
            .unwrap_or(PodState::Absent)
    }

    /// Whether to wait for the detector. A first start beside NPM would otherwise enforce until the rules are
    /// read.
    pub fn must_wait(&self, pod_state: PodState, rule_state: RuleState) -> bool {
        (self.state, pod_state, rule_state) == (State::Undecided, PodState::Running, RuleState::NotReadYet)
    }

    pub fn is_in_grace_period(&self) -> bool {
        matches!(self.state, State::StandingBy { grace_since: Some(_) })
    }

    pub fn step(&mut self, observation: Observation, now: Instant) -> Npm {
        let is_active = observation.rule_state == RuleState::Known(Rules::Active);
        if is_active {
            self.active_since.get_or_insert(now);
        } else {
            self.active_since = None;
        }
        self.had_rules = observation.has_isolated_pods && (self.had_rules || is_active);
        let must_enforce = self.platform == Platform::Linux && observation.has_cluster_policies;
        self.state = match self.state {
            State::StandingBy { .. } if must_enforce => {
                tracing::warn!("enforcing beside Azure NPM, which ignores ClusterNetworkPolicy");
                State::Enforcing
            }
            _ if must_enforce => State::Enforcing,
            _ if self.npm_enforces(observation, now) => State::StandingBy { grace_since: None },
            State::StandingBy { grace_since } => {
                let since = grace_since.unwrap_or(now);
                match self.takeover_reason(observation, now - since) {
                    None => State::StandingBy {
                        grace_since: Some(since),
                    },
                    Some(reason) => {
                        tracing::warn!(reason, "taking over from Azure NPM");
                        State::Enforcing
                    }
                }
            }
            State::Undecided | State::Enforcing => State::Enforcing,
        };
        match (self.state, observation.pod_state) {
            (State::StandingBy { .. }, _) => Npm::Enforcing,
            (_, PodState::Absent) => Npm::Absent,
            _ => Npm::Starting,
        }
    }

    fn npm_enforces(&self, observation: Observation, now: Instant) -> bool {
        let has_had_time = |since| now - since >= self.resync.saturating_mul(CHECKS_BEFORE_STANDBY);
        let has_rules = match observation.rule_state {
            RuleState::Known(Rules::Active) => {
                self.state != State::Enforcing || self.active_since.is_some_and(has_had_time)
            }
            RuleState::Known(Rules::Empty) => !observation.has_isolated_pods,
            RuleState::Known(Rules::Missing) | RuleState::NotReadYet | RuleState::Unreadable => false,
        };
        // On Windows a healthy NPM ignores many policies, so a lack of ACLs only stops us from removing ours.
        // Losing ACLs that it had is different: NPM repairs nothing, and an API outage hides its restart from
        // us.
        let needs_no_proof =
            self.platform == Platform::Windows && self.state != State::Enforcing && !self.had_rules;
        observation.pod_state == PodState::Running && (has_rules || needs_no_proof)
    }

    fn takeover_reason(&self, observation: Observation, grace_elapsed: Duration) -> Option<&'static str> {
        let Observation {
            pod_state,
            rule_state,
            has_isolated_pods,
            isolation_changed,
            ..
        } = observation;
        let is_gone = pod_state <= PodState::Terminating;
        let leaves_pods_open = has_isolated_pods && rule_state == RuleState::Known(Rules::Empty);
        // A crash-looping NPM never counts as running, because each restart resets its age.
        let may_finish_starting = pod_state == PodState::JustStarted && !leaves_pods_open;
        let mut timeout = self.grace;
        if may_finish_starting {
            timeout += self.platform.startup_time();
        }
        let reasons = [
            (
                rule_state == RuleState::Known(Rules::Missing),
                "its rules are missing",
            ),
            (
                self.platform == Platform::Windows && pod_state == PodState::JustStarted,
                "it has just started, and writes no ACL for 3 minutes",
            ),
            (
                is_gone && isolation_changed,
                "it is not running, and a pod needs new rules",
            ),
            (
                is_gone && leaves_pods_open,
                "it is not running, and has left no policy in force",
            ),
            (is_gone && grace_elapsed >= timeout, "it has not come back"),
            (grace_elapsed >= timeout, "it runs, but is not seen to enforce"),
        ];
        reasons
            .into_iter()
            .find_map(|(applies, reason)| applies.then_some(reason))
    }
}
