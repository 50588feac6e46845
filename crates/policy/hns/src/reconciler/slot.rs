//! One endpoint's round: read, compare, write once, read back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Npm};
use fairlead_model::plan::{self, DefaultAction, NodePlan, PeerSetName, Profile};
use fairlead_model::policy::Direction;
use uuid::Uuid;

use super::Options;
use super::audit::Audit;
use super::backlog::Backlog;
use super::backoff::Backoff;
use super::calls::Calls;
use super::refusals::Refusals;
use super::rewrites::Rewrites;
use crate::acl::{Acl, Acls, Purpose};
use crate::endpoint::{Endpoint, RawAcl};
use crate::hcn::{ErrorKind, HcnError};
use crate::retained::Retained;
use crate::{compile, merge};

const MAX_RETRY: Duration = Duration::from_secs(8);

/// What a round needs to know of the world.
pub(super) struct View<'a> {
    pub plan: &'a NodePlan,
    pub retained: &'a Retained,
    /// The plan is from saved state, and may be out of date.
    pub saved: bool,
    pub options: &'a Options,
    pub now: Instant,
}

/// How far the endpoint as last read can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LastRead {
    Valid,
    /// A write has failed since, and may have cleared the ACLs.
    BeforeFailedWrite,
    /// The ACLs may be gone, and the read that would have shown it failed.
    Void,
}

#[derive(Debug)]
pub(super) struct Slot {
    id: Uuid,
    /// As last read.
    pub endpoint: Option<Endpoint>,
    /// Several, if it cannot be told whose the endpoint is.
    pub owners: BTreeSet<Uid>,
    /// That of the last round.
    pub mode: Mode,
    pub audit: Audit,
    pub calls: Calls,
    /// Whether a round has come to an end, good or bad, under the current owner.
    pub settled: bool,
    pub error: Option<String>,
    pub backlog: Backlog,
    last_read: LastRead,
    pub refusals: Refusals,
    pub rewrites: Rewrites,
    /// A write is being held back.
    pub capped: bool,
    /// The peer sets behind `compiled`.
    pub peer_sets: BTreeSet<PeerSetName>,
    /// Kept between rounds, so that a check for drift does not write peer changes ahead of time.
    compiled: Option<Acls>,
    recompile_at: Option<Instant>,
    next_read: Instant,
    /// Others' ACLs as the last write carried them, if it failed.
    at_risk: Vec<RawAcl>,
    backoff: Backoff,
}

impl Slot {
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
            refusals: Refusals::default(),
            rewrites: Rewrites::default(),
            capped: false,
            peer_sets: BTreeSet::new(),
            compiled: None,
            recompile_at: None,
            next_read: now,
            at_risk: Vec::new(),
            backoff: Backoff::default(),
        }
    }

    /// When to start a read.
    pub fn due(&self) -> Option<Instant> {
        self.calls.next_start(Some(
            self.recompile_at
                .map_or(self.next_read, |at| at.min(self.next_read)),
        ))
    }

    /// The plan has changed; act on it by `at`.
    pub fn recompile_by(&mut self, at: Instant) {
        self.recompile_at = Some(self.recompile_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Forgets what was decided for the endpoint's former owner, or under a former plan.
    pub fn start_over(&mut self, now: Instant) {
        (self.compiled, self.settled, self.next_read) = (None, false, now);
        self.refusals.negotiator.reconsider();
    }

    /// The mode for the next round. An endpoint that may be an enforced pod's stays closed.
    pub fn mode_in(&self, plan: &NodePlan) -> Mode {
        if self.owners.is_empty() {
            return mode_of_unknown_pods(plan);
        }
        let modes = || {
            self.pods(plan)
                .map(|pod| (plan.mode_of(pod), pod.profile.is_isolated()))
        };
        if modes().any(|(mode, is_isolated)| mode == Mode::Enforce && is_isolated) {
            return Mode::Enforce;
        }
        modes().map(|(mode, _)| mode).max().unwrap_or_default()
    }

    /// When its isolation last changed, if it has all that `profile` asks for. In an audit, on paper.
    pub fn isolated_as_of(&self, profile: &Profile) -> Option<Instant> {
        let (acls, last_change) = match self.mode {
            Mode::Audit => (&self.audit.acls, self.audit.last_change),
            Mode::Enforce | Mode::Off => (&self.endpoint.as_ref()?.ours, self.rewrites.last_write),
        };
        let is_blocked = |direction| acls.contains(&Acl::for_all_traffic(direction, Purpose::Block));
        last_change.filter(|_| isolated(profile).all(is_blocked))
    }

    /// Takes in a fresh `self.endpoint`. Returns the request to send, if one is needed.
    pub fn after_read(&mut self, view: &View<'_>) -> Option<String> {
        let mut endpoint = self.endpoint.take()?;
        self.last_read = LastRead::Valid;
        let mode = self.mode_in(view.plan);
        if std::mem::replace(&mut self.mode, mode) != mode {
            (self.compiled, self.audit) = (None, Audit::default());
        }
        endpoint.spares_npm = mode != Mode::Enforce || view.plan.modes.npm != Npm::Away;
        // `Update` is not promised to be atomic, and the CNI's wireserver Block is written only once.
        self.at_risk = endpoint.missing(&self.at_risk);
        endpoint.lost.clone_from(&self.at_risk);
        self.rewrites.after_read(&endpoint);
        self.next_read = view.now + view.options.resync;
        if self.recompile_at.take_if(|at| *at <= view.now).is_some() {
            self.compiled = None;
        }
        let profile = self.profile(view.plan);
        let is_half_done = self.refusals.rejection.is_some() || !endpoint.lost.is_empty();
        let request = match profile.as_deref() {
            profile if mode != Mode::Enforce => {
                self.rehearse(profile.filter(|_| mode == Mode::Audit), view);
                self.withdraw(&endpoint, view.now)
            }
            Some(profile) if (view.saved && is_half_done) || !must_wait(profile, &endpoint, view) => {
                self.converge(profile, &endpoint, view)
            }
            profile => {
                self.peer_sets = profile
                    .into_iter()
                    .flat_map(Profile::peer_sets)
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
            (self.settled, self.error, self.backoff) = (true, None, Backoff::default());
        }
        self.endpoint = Some(endpoint);
        request
    }

    /// What a call leaves behind is unknown, so whatever comes next starts with a read.
    pub fn after_write(&mut self, result: Result<(), HcnError>, now: Instant) {
        self.next_read = now;
        let Err(error) = result else {
            tracing::info!(endpoint = %self.id, "wrote ACLs");
            self.at_risk.clear();
            self.rewrites.after_write(now);
            return self.refusals.after_success();
        };
        self.last_read = LastRead::BeforeFailedWrite;
        self.at_risk = self.endpoint.iter().flat_map(Endpoint::surviving_acls).collect();
        if self
            .endpoint
            .as_ref()
            .is_some_and(|held| self.refusals.after_failure(&error, &held.ours))
        {
            tracing::debug!(endpoint = %self.id, %error, "HNS rejected a payload; trying parts of it");
        } else {
            self.fail(format!("HNS did not take its ACLs: {error}"), now);
        }
    }

    pub fn after_failed_read(&mut self, error: &HcnError, now: Instant) {
        let may_be_replaced = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unavailable);
        if may_be_replaced || self.last_read == LastRead::BeforeFailedWrite {
            self.last_read = LastRead::Void;
        }
        self.fail(format!("HNS cannot read its endpoint: {error}"), now);
    }

    /// Whether the ACLs that were last read may be gone, with no way to check.
    pub fn may_have_lost_acls(&self, now: Instant) -> bool {
        match self.last_read {
            LastRead::Valid => false,
            LastRead::BeforeFailedWrite => self.calls.is_stuck(now),
            LastRead::Void => true,
        }
    }

    fn fail(&mut self, message: String, now: Instant) {
        if self.error.as_ref() != Some(&message) {
            tracing::warn!(endpoint = %self.id, error = message, "an HNS call failed; will retry");
        }
        (self.error, self.settled) = (Some(message), true);
        self.next_read = now + self.backoff.next(MAX_RETRY);
        // A change that is due would otherwise cut every pause short.
        if self.recompile_at.take_if(|at| *at <= now).is_some() {
            self.compiled = None;
        }
    }

    fn pods<'a>(&self, plan: &'a NodePlan) -> impl Iterator<Item = &'a plan::Endpoint> {
        self.owners.iter().filter_map(|uid| plan.endpoints.get(uid))
    }

    /// With several owners: closed wherever any of those in the endpoint's mode is isolated.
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

    fn converge(&mut self, profile: &Profile, endpoint: &Endpoint, view: &View<'_>) -> Option<String> {
        let mut payload = self.next_payload(profile, endpoint, view);
        if payload.is_some() && self.recompile_at.is_some() && !self.rewrites.is_capped() {
            // A write is coming anyway, so it may as well carry the changes that were being gathered.
            self.compiled = None;
            payload = self.next_payload(profile, endpoint, view);
        }
        let is_open = isolated(profile).any(|direction| !endpoint.is_blocked_by_us(direction));
        self.request(payload, endpoint, is_open, view.now)
    }

    /// Compiles for the audit when a write would have been due.
    fn rehearse(&mut self, profile: Option<&Profile>, view: &View<'_>) {
        let pod = self
            .pods(view.plan)
            .find(|pod| view.plan.mode_of(pod) == Mode::Audit);
        let Some((pod, profile)) = pod.zip(profile) else {
            return self.peer_sets.clear();
        };
        if self.compiled.is_none() {
            (self.peer_sets, self.recompile_at) = (profile.peer_sets().cloned().collect(), None);
            let acls = compile::compile_over(
                view.plan,
                profile,
                &view.options.allow_to_node,
                &self.audit.acls,
                view.retained,
            );
            self.audit.record(&pod.pod, self.id, &acls, view.now);
            self.compiled = Some(acls);
        }
    }

    fn withdraw(&mut self, endpoint: &Endpoint, now: Instant) -> Option<String> {
        let Some(remnant) = merge::remnant(endpoint) else {
            (self.refusals, self.capped) = (Refusals::default(), false);
            return None;
        };
        let payload = self.refusals.next_payload(&remnant, endpoint, now);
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
        self.capped = !self.rewrites.permit(&payload, endpoint, is_open, now);
        if self.capped && !was_capped {
            tracing::warn!(endpoint = %self.id, "HNS does not keep the ACLs as written; rewrites are capped");
        }
        (!self.capped).then(|| merge::update_request(&payload, endpoint))
    }

    fn next_payload(&mut self, profile: &Profile, endpoint: &Endpoint, view: &View<'_>) -> Option<Acls> {
        let compiled = self.compiled.get_or_insert_with(|| {
            (self.peer_sets, self.recompile_at) = (profile.peer_sets().cloned().collect(), None);
            compile::compile_over(
                view.plan,
                profile,
                &view.options.allow_to_node,
                &endpoint.ours,
                view.retained,
            )
        });
        self.refusals
            .next_payload(&merge::with_fallback(compiled, endpoint), endpoint, view.now)
    }
}

/// An audit of some namespaces leaves them out.
pub(super) fn mode_of_unknown_pods(plan: &NodePlan) -> Mode {
    plan.modes.of_namespace("")
}

/// Whether the rules that the endpoint holds are better than any that could be written yet.
fn must_wait(profile: &Profile, endpoint: &Endpoint, view: &View<'_>) -> bool {
    if view.saved {
        // A saved plan only brings back isolation that is lost.
        return !endpoint.npm.is_empty()
            || isolated(profile).all(|direction| merge::is_blocked(endpoint, direction));
    }
    // A starting NPM has reached this endpoint, and an update of ours could undo its next write.
    if view.plan.modes.npm == Npm::Starting && endpoint.is_isolated_by_npm() {
        return isolated(profile).all(|direction| merge::is_blocked(endpoint, direction));
    }
    // NPM's ACLs name its sets, so their members cannot be carried over.
    isolated(profile).all(|direction| endpoint.is_blocked_by_npm(direction))
        && profile
            .peer_sets()
            .any(|name| view.plan.peer_sets.get(name).is_some_and(|set| !set.synced))
}

pub(super) fn isolated(profile: &Profile) -> impl Iterator<Item = Direction> + '_ {
    profile
        .iter()
        .filter(|(_, filter)| filter.otherwise == DefaultAction::Deny)
        .map(|(direction, _)| direction)
}
