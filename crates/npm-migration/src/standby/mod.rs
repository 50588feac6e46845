//! When to leave the node to Azure NPM, and when to take it over. Pure: it is handed the time.
//!
//! A pod that neither of us protects is open, so we step back only on proof that NPM enforces, and
//! sit out a doubt only while the rules that it has written still do the job.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::leftovers::Rules;
use fairlead_model::mode::Npm;
use fairlead_model::pod::{Lifecycle, Pod};

/// NPM's first rule says nothing of the other pods', so its rules must be seen at this many checks in a row.
const CHECKS_TO_STEP_BACK: u32 = 12;

/// Ordered so that, of several pods, the last has the say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// Also a pod that is pending, or between two crashes.
    Absent,
    Terminating,
    Settled,
    /// It has only just started, which clears its rules.
    Young,
}

/// What the node shows of NPM's rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Evidence {
    #[default]
    Awaited,
    Unreadable,
    Seen(Rules),
}

#[derive(Clone, Copy, Debug)]
pub struct Sight {
    pub presence: Presence,
    pub evidence: Evidence,
    pub has_isolated_pods: bool,
    /// Since the last step, one of those is new or has other rules.
    pub isolation_changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Linux,
    Windows,
}

impl Platform {
    /// From NPM's start until it has written all its rules. On Windows it first sleeps for 3 minutes.
    fn settling(self) -> Duration {
        Duration::from_secs(if self == Self::Windows { 240 } else { 60 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Undecided,
    Enforcing,
    StandingBy { doubt_since: Option<Instant> },
}

pub struct Standby {
    platform: Platform,
    grace: Duration,
    resync: Duration,
    state: State,
    /// Since when NPM's rules have been seen without a break.
    active_since: Option<Instant>,
    /// They have been seen, and some pod has needed rules ever since.
    had_rules: bool,
}

impl Standby {
    /// `stood_by` is from saved state, if there is any.
    pub fn new(platform: Platform, grace: Duration, resync: Duration, stood_by: Option<bool>) -> Self {
        let state = match stood_by {
            None => State::Undecided,
            Some(false) => State::Enforcing,
            Some(true) => State::StandingBy { doubt_since: None },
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
    pub fn presence<'a>(&self, pods: impl Iterator<Item = &'a Pod>, clock: SystemTime) -> Presence {
        let settled_by = clock
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(self.platform.settling());
        let of = |pod: &Pod| match pod.running_since {
            None => Presence::Absent,
            Some(_) if pod.lifecycle == Lifecycle::Terminating => Presence::Terminating,
            Some(start) if start <= settled_by.as_secs().cast_signed() => Presence::Settled,
            Some(_) => Presence::Young,
        };
        pods.filter(|pod| pod.is_azure_npm())
            .map(of)
            .max()
            .unwrap_or(Presence::Absent)
    }

    /// A first start beside NPM would otherwise enforce for the moment that the look takes.
    pub fn must_wait(&self, presence: Presence, evidence: Evidence) -> bool {
        (self.state, presence, evidence) == (State::Undecided, Presence::Settled, Evidence::Awaited)
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self.state, State::StandingBy { doubt_since: Some(_) })
    }

    pub fn step(&mut self, sight: Sight, now: Instant) -> Npm {
        let is_active = sight.evidence == Evidence::Seen(Rules::Active);
        self.active_since = is_active.then(|| self.active_since.unwrap_or(now));
        self.had_rules = sight.has_isolated_pods && (self.had_rules || is_active);
        self.state = match self.state {
            _ if self.npm_enforces(sight, now) => State::StandingBy { doubt_since: None },
            State::StandingBy { doubt_since } => {
                let since = doubt_since.unwrap_or(now);
                match self.why_take_over(sight, now - since) {
                    None => State::StandingBy {
                        doubt_since: Some(since),
                    },
                    Some(reason) => {
                        tracing::warn!(reason, "taking over from Azure NPM");
                        State::Enforcing
                    }
                }
            }
            State::Undecided | State::Enforcing => State::Enforcing,
        };
        match (self.state, sight.presence) {
            (State::StandingBy { .. }, _) => Npm::Enforcing,
            (_, Presence::Absent) => Npm::Away,
            _ => Npm::Starting,
        }
    }

    fn npm_enforces(&self, sight: Sight, now: Instant) -> bool {
        let has_had_time = |since| now - since >= self.resync.saturating_mul(CHECKS_TO_STEP_BACK);
        let has_rules = match sight.evidence {
            Evidence::Seen(Rules::Active) => {
                self.state != State::Enforcing || self.active_since.is_some_and(has_had_time)
            }
            Evidence::Seen(Rules::Idle) => !sight.has_isolated_pods,
            Evidence::Seen(Rules::Missing) | Evidence::Awaited | Evidence::Unreadable => false,
        };
        // There a healthy NPM drops many policies whole, so a lack of ACLs only stops us from removing ours.
        // Their loss is another matter: NPM repairs nothing, and an API outage hides its restart from us.
        let needs_no_proof =
            self.platform == Platform::Windows && self.state != State::Enforcing && !self.had_rules;
        sight.presence == Presence::Settled && (has_rules || needs_no_proof)
    }

    fn why_take_over(&self, sight: Sight, in_doubt_for: Duration) -> Option<&'static str> {
        let Sight {
            presence,
            evidence,
            has_isolated_pods,
            isolation_changed,
        } = sight;
        let is_gone = presence <= Presence::Terminating;
        let leaves_pods_open = has_isolated_pods && evidence == Evidence::Seen(Rules::Idle);
        // One that restarts again and again is for ever young.
        let may_settle = presence == Presence::Young && !leaves_pods_open;
        let patience = self.grace
            + if may_settle {
                self.platform.settling()
            } else {
                Duration::ZERO
            };
        let reasons = [
            (
                evidence == Evidence::Seen(Rules::Missing),
                "its rules are missing",
            ),
            (
                self.platform == Platform::Windows && presence == Presence::Young,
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
            (is_gone && in_doubt_for >= patience, "it has not come back"),
            (in_doubt_for >= patience, "it runs, but is not seen to enforce"),
        ];
        reasons
            .into_iter()
            .find_map(|(applies, reason)| applies.then_some(reason))
    }
}
