//! Reconciles one endpoint. Each round reads it, compares its ACLs by meaning, writes once and reads back.
//!
//! | The pod's mode | What a round does |
//! |---|---|
//! | Enforce | It writes the compiled ACLs, and removes Azure NPM's in the same write once NPM has gone |
//! | Audit | It removes our ACLs, and logs those that it would have written |
//! | Off | It removes our ACLs |
//!
//! A failed call is retried for as long as the endpoint is listed. If a failed write takes other programs'
//! ACLs away, the next write puts them back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Npm};
use fairlead_model::plan::{self, DefaultAction, NodePlan, PeerSetName, Profile};
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_runtime::backoff::Backoff;
use uuid::Uuid;

use super::MIN_RETRY_DELAY;
use super::audit::Audit;
use super::backlog::Backlog;
use super::calls::Calls;
use super::rejections::Rejections;
use super::rewrites::Rewrites;
use crate::acl::{self, Acl, Acls, Purpose};
use crate::compile::{Compiler, Installed};
use crate::endpoint::{Endpoint, RawAcl};
use crate::hcn::{ErrorKind, HcnError};
use crate::merge;

const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

/// The inputs of a round that come from outside the endpoint.
pub(super) struct RoundContext<'a> {
    pub compiler: Compiler<'a>,
    /// The plan is from saved state, and may be out of date.
    pub plan_is_saved: bool,
    pub resync: Duration,
    pub now: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum CallError {
    #[error("HNS cannot read its endpoint: {0}")]
    Read(HcnError),
    #[error("HNS did not take its ACLs: {0}")]
    Write(HcnError),
}

/// How far the last read of the endpoint can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LastRead {
    Valid,
    /// A write has failed since, and may have cleared the ACLs.
    BeforeFailedWrite,
    /// The ACLs may be gone, and the read that would have shown it failed.
    Invalid,
}

#[derive(Debug)]
pub(super) struct EndpointState {
    id: Uuid,
    /// This is the result of the last read.
    pub endpoint: Option<Endpoint>,
    /// There are several owners if we cannot tell whose endpoint it is.
    pub owners: BTreeSet<Uid>,
    /// This is the mode of the last round.
    pub mode: Mode,
    pub audit: Audit,
    pub calls: Calls,
    /// A round has ended, well or badly, under the current owner.
    pub settled: bool,
    pub error: Option<CallError>,
    pub backlog: Backlog,
    last_read: LastRead,
    pub rejections: Rejections,
    pub rewrites: Rewrites,
    /// A write is being held back by [`Rewrites`].
    pub capped: bool,
    /// `compiled` depends on these peer sets.
    pub peer_sets: BTreeSet<PeerSetName>,
    /// This is kept between rounds, so that a check for drift does not write peer changes ahead of time.
    compiled: Option<Acls>,
    /// `compiled` was last made from this profile.
    compiled_from: Option<Arc<Profile>>,
    /// The ACLs that the endpoint holds were made from this one, as far as is known.
    pub installed_from: Option<Arc<Profile>>,
    /// `compiled` also depends on what the endpoint's other ACLs do with unmatched traffic.
    allows_by_default: ByDirection<bool>,
    recompile_at: Option<Instant>,
    next_read: Instant,
    /// If the last write failed, these are the other programs' ACLs that it carried.
    at_risk: Vec<RawAcl>,
    backoff: Backoff,
}

impl EndpointState {
    pub fn new(id: Uuid, now: Instant) -> Self {
        Self {
            id,
            endpoint: None,
            owners: BTreeSet::new(),
            mode: Mode::Enforce,
            audit: Audit::default(),
            calls: Calls::default(),
            settled: false,
            error: None,
            backlog: Backlog::default(),
            last_read: LastRead::Valid,
            rejections: Rejections::default(),
            rewrites: Rewrites::default(),
            capped: false,
            peer_sets: BTreeSet::new(),
            compiled: None,
            compiled_from: None,
            installed_from: None,
            allows_by_default: ByDirection::from_fn(|_| false),
            recompile_at: None,
            next_read: now,
            at_risk: Vec::new(),
            backoff: Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY),
        }
    }

    /// Returns when to start the next read.
    pub fn due(&self) -> Option<Instant> {
        let due = self
            .recompile_at
            .map_or(self.next_read, |at| at.min(self.next_read));
        self.calls.next_start(Some(due))
    }

    /// Acts on a change of the plan no later than `at`.
    pub fn recompile_by(&mut self, at: Instant) {
        self.recompile_at = Some(self.recompile_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Forgets what was decided for a former owner, or under a former plan.
    pub fn reset(&mut self, now: Instant) {
        self.compiled = None;
        self.settled = false;
        self.next_read = now;
        self.rejections.retry_whole_payload();
    }

    /// Returns the mode for the next round. An endpoint that may be an enforced pod's stays closed.
    pub fn mode_in(&self, plan: &NodePlan) -> Mode {
        if self.owners.is_empty() {
            return mode_of_unknown_pods(plan);
        }
        if self
            .pods(plan)
            .any(|pod| plan.mode_of(pod) == Mode::Enforce && pod.profile.is_isolated())
        {
            return Mode::Enforce;
        }
        self.pods(plan)
            .map(|pod| plan.mode_of(pod))
            .max()
            .unwrap_or_default()
    }

    /// Returns when the ACLs last changed, if they already isolate the pod as `profile` asks. In an audit,
    /// these are the ACLs that would have been written.
    pub fn isolated_as_of(&self, profile: &Profile) -> Option<Instant> {
        let (acls, last_change) = match self.mode {
            Mode::Audit => (&self.audit.acls, self.audit.last_change),
            Mode::Enforce | Mode::Off => (&self.endpoint.as_ref()?.ours, self.rewrites.last_write),
        };
        last_change.filter(|_| isolated(profile).all(|direction| isolates(acls, profile, direction)))
    }

    /// Returns the directions in which the endpoint must have a Block. A Deny rule with no peers needs none.
    pub fn directions_to_block(&self, profile: &Profile) -> Vec<Direction> {
        let needs_block = |direction: &Direction| {
            profile[*direction].otherwise == DefaultAction::Deny
                || self
                    .compiled
                    .as_ref()
                    .is_none_or(|acls| acl::has_policy_block(acls, *direction))
        };
        isolated(profile).filter(needs_block).collect()
    }

    /// Acts on a fresh `self.endpoint`. Returns the request to send, if one is needed.
    pub fn after_read(&mut self, context: &RoundContext<'_>) -> Option<String> {
        let plan = context.compiler.plan;
        let mut endpoint = self.endpoint.take()?;
        self.last_read = LastRead::Valid;
        let mode = self.mode_in(plan);
        if std::mem::replace(&mut self.mode, mode) != mode {
            self.compiled = None;
            self.audit = Audit::default();
        }
        endpoint.keeps_npm = mode != Mode::Enforce || plan.modes.npm != Npm::Absent;
        // `Update` is not promised to be atomic, and the CNI plugin writes its wireserver Block only once.
        self.at_risk = endpoint.missing(&self.at_risk);
        endpoint.lost.clone_from(&self.at_risk);
        self.rewrites.after_read(&endpoint);
        self.next_read = context.now + context.resync;
        self.discard_compiled_if_due(context.now);
        let allows_by_default = merge::allows_by_default(&endpoint);
        if self.allows_by_default != allows_by_default {
            self.allows_by_default = allows_by_default;
            self.compiled = None;
        }

        let profile = self.profile(plan);
        let is_half_done = self.rejections.error.is_some() || !endpoint.lost.is_empty();
        let must_finish = context.plan_is_saved && is_half_done;
        let request = match profile.as_ref() {
            profile if mode != Mode::Enforce => {
                self.dry_run(profile.filter(|_| mode == Mode::Audit).map(Arc::as_ref), context);
                self.remove_acls(&endpoint, context.now)
            }
            Some(profile) if must_finish || !must_wait(profile, &endpoint, context) => {
                self.enforce(profile, &endpoint, context)
            }
            profile => {
                self.peer_sets = profile
                    .into_iter()
                    .flat_map(|profile| profile.peer_sets())
                    .cloned()
                    .collect();
                self.capped = false;
                None
            }
        };
        if self.recompile_at.is_none() {
            self.backlog.mark_compiled();
        }
        if request.is_none() {
            self.backlog.mark_written();
            self.settled = true;
            self.error = None;
            self.backoff.reset();
        }
        self.endpoint = Some(endpoint);
        request
    }

    /// What a write leaves behind is unknown, so whatever comes next starts with a read.
    pub fn after_write(&mut self, result: Result<(), HcnError>, now: Instant) {
        self.next_read = now;
        let Err(error) = result else {
            tracing::info!(endpoint = %self.id, "wrote ACLs");
            self.at_risk.clear();
            self.rewrites.after_write(now);
            self.rejections.after_success();
            return;
        };
        self.last_read = LastRead::BeforeFailedWrite;
        self.at_risk = self.endpoint.iter().flat_map(Endpoint::surviving_acls).collect();
        if let Some(endpoint) = &self.endpoint
            && self.rejections.after_failure(&error, &endpoint.ours)
        {
            let step = &self.rejections.step;
            tracing::debug!(endpoint = %self.id, %error, ?step, "HNS rejected a payload; trying a smaller one");
        } else {
            self.fail(CallError::Write(error), now);
        }
    }

    pub fn after_failed_read(&mut self, error: HcnError, now: Instant) {
        let may_be_replaced = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unavailable);
        if may_be_replaced || self.last_read == LastRead::BeforeFailedWrite {
            self.last_read = LastRead::Invalid;
        }
        self.fail(CallError::Read(error), now);
    }

    /// Returns whether the ACLs that were last read may be gone, with no way to check.
    pub fn may_have_lost_acls(&self, now: Instant) -> bool {
        match self.last_read {
            LastRead::Valid => false,
            LastRead::BeforeFailedWrite => self.calls.is_stuck(now),
            LastRead::Invalid => true,
        }
    }

    fn fail(&mut self, error: CallError, now: Instant) {
        if self.error.as_ref() != Some(&error) {
            tracing::warn!(endpoint = %self.id, error = error.to_string(), "an HNS call failed; will retry");
        }
        self.error = Some(error);
        self.settled = true;
        self.next_read = now + self.backoff.next_delay();
        // A change that is due would otherwise cut every back-off short.
        self.discard_compiled_if_due(now);
    }

    fn discard_compiled_if_due(&mut self, now: Instant) {
        if self.recompile_at.take_if(|at| *at <= now).is_some() {
            self.compiled = None;
        }
    }

    fn pods<'a>(&self, plan: &'a NodePlan) -> impl Iterator<Item = &'a plan::Endpoint> {
        self.owners.iter().filter_map(|uid| plan.endpoints.get(uid))
    }

    /// An endpoint with several owners is closed in each direction in which any of them is isolated.
    fn profile(&self, plan: &NodePlan) -> Option<Arc<Profile>> {
        let mut profiles = self
            .pods(plan)
            .filter(|pod| plan.mode_of(pod) == self.mode)
            .map(|pod| &pod.profile);
        if self.owners.len() <= 1 {
            return profiles.next().cloned();
        }
        let mut closed = Profile::default();
        for direction in profiles.flat_map(|profile| isolated(profile)) {
            closed[direction].otherwise = DefaultAction::Deny;
        }
        Some(Arc::new(closed))
    }

    fn enforce(
        &mut self,
        profile: &Arc<Profile>,
        endpoint: &Endpoint,
        context: &RoundContext<'_>,
    ) -> Option<String> {
        let mut payload = self.next_payload(profile, endpoint, context);
        if payload.is_some() && self.recompile_at.is_some() && !self.rewrites.is_capped() {
            // A write is coming anyway, so it may as well carry the changes that were being coalesced.
            self.compiled = None;
            payload = self.next_payload(profile, endpoint, context);
        }
        if payload.is_none() {
            self.installed_from.clone_from(&self.compiled_from);
        }
        let is_open = self
            .directions_to_block(profile)
            .into_iter()
            .any(|direction| !isolates(&endpoint.ours, profile, direction));
        self.request(payload, endpoint, is_open, context.now)
    }

    /// Compiles for the audit whenever a write would have been due.
    fn dry_run(&mut self, profile: Option<&Profile>, context: &RoundContext<'_>) {
        let plan = context.compiler.plan;
        let pod = self.pods(plan).find(|pod| plan.mode_of(pod) == Mode::Audit);
        let Some((pod, profile)) = pod.zip(profile) else {
            self.peer_sets.clear();
            return;
        };
        if self.compiled.is_none() {
            self.peer_sets = profile.peer_sets().cloned().collect();
            self.recompile_at = None;
            let installed = Installed {
                acls: &self.audit.acls,
                compiled_from: None,
            };
            let acls = context
                .compiler
                .compile(profile, installed, &self.allows_by_default);
            self.audit.record(&pod.pod, self.id, &acls, context.now);
            self.compiled = Some(acls);
        }
    }

    fn remove_acls(&mut self, endpoint: &Endpoint, now: Instant) -> Option<String> {
        let Some(wanted) = merge::acls_when_not_enforced(endpoint) else {
            self.rejections = Rejections::default();
            self.capped = false;
            return None;
        };
        let payload = self.rejections.next_payload(&wanted, endpoint, now);
        self.request(payload, endpoint, false, now)
    }

    fn request(
        &mut self,
        payload: Option<Acls>,
        endpoint: &Endpoint,
        is_open: bool,
        now: Instant,
    ) -> Option<String> {
        let was_capped = std::mem::take(&mut self.capped);
        let payload = payload?;
        if self.rewrites.permit(&payload, endpoint, is_open, now) {
            return Some(merge::update_request(&payload, endpoint));
        }
        self.capped = true;
        if !was_capped {
            tracing::warn!(endpoint = %self.id, "HNS does not keep the ACLs as written; rewrites are capped");
        }
        None
    }

    fn next_payload(
        &mut self,
        profile: &Arc<Profile>,
        endpoint: &Endpoint,
        context: &RoundContext<'_>,
    ) -> Option<Acls> {
        let compiled = self.compiled.get_or_insert_with(|| {
            self.peer_sets = profile.peer_sets().cloned().collect();
            self.recompile_at = None;
            self.compiled_from = Some(profile.clone());
            let installed = Installed {
                acls: &endpoint.ours,
                compiled_from: self.installed_from.as_deref(),
            };
            context
                .compiler
                .compile(profile, installed, &self.allows_by_default)
        });
        let wanted = merge::with_fallback(compiled, endpoint);
        self.rejections.next_payload(&wanted, endpoint, context.now)
    }
}

/// An audit of only some namespaces does not cover endpoints whose pod is unknown.
pub(super) fn mode_of_unknown_pods(plan: &NodePlan) -> Mode {
    plan.modes.of_namespace("")
}

/// Returns whether the endpoint is isolated in `direction`, by our ACLs or by another program's Block.
pub(super) fn is_protected(endpoint: &Endpoint, profile: &Profile, direction: Direction) -> bool {
    isolates(&endpoint.ours, profile, direction) || merge::is_blocked(endpoint, direction)
}

/// Returns whether `acls` have the kind of Block that `profile` asks for. They may still be out of date.
fn isolates(acls: &Acls, profile: &Profile, direction: Direction) -> bool {
    match profile[direction].otherwise {
        DefaultAction::Deny => acls.contains(&Acl::for_all_traffic(direction, Purpose::Block)),
        DefaultAction::NoOpinion => acl::has_policy_block(acls, direction),
    }
}

/// Returns whether the endpoint's present ACLs are better than any that could be written yet.
fn must_wait(profile: &Profile, endpoint: &Endpoint, context: &RoundContext<'_>) -> bool {
    let plan = context.compiler.plan;
    let is_isolated = || isolated(profile).all(|direction| is_protected(endpoint, profile, direction));
    if context.plan_is_saved {
        // A saved plan only brings back isolation that was lost.
        return !endpoint.npm.is_empty() || is_isolated();
    }
    // A starting NPM has reached this endpoint, and an update of ours could undo its next write.
    if plan.modes.npm == Npm::Starting && endpoint.is_isolated_by_npm() {
        return is_isolated();
    }
    // NPM's ACLs name its SetPolicies, so their members cannot be carried over.
    isolated(profile).all(|direction| endpoint.is_blocked_by_npm(direction))
        && profile
            .peer_sets()
            .any(|name| plan.peer_sets.get(name).is_some_and(|set| !set.synced))
}

/// Returns the directions in which policy can deny some traffic.
fn isolated(profile: &Profile) -> impl Iterator<Item = Direction> + '_ {
    profile
        .iter()
        .filter(|(_, filter)| filter.can_deny())
        .map(|(direction, _)| direction)
}
