//! One endpoint's round: read, compare, write once, read back.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::plan::{NodePlan, Otherwise, PeerSetName, Profile};
use fairlead_model::policy::Direction;
use uuid::Uuid;

use super::Options;
use super::backoff::Backoff;
use crate::acl::Acls;
use crate::endpoint::{Endpoint, HeldAcl};
use crate::hcn::{HcnError, Remedy};
use crate::negotiate::Negotiator;
use crate::{compile, merge};

/// If HNS reports a payload differently from how it was written, comparing never settles, and each
/// rewrite can reset the pod's connections.
const MOST_WRITES_OF_ONE_PAYLOAD: u32 = 3;
const LONGEST_RETRY: Duration = Duration::from_secs(8);
const LONGEST_RETRY_WHEN_CAPPED: Duration = Duration::from_secs(60);

/// What a round needs to know of the world.
pub(super) struct View<'a> {
    pub plan: &'a NodePlan,
    /// The plan is from saved state, and may be out of date.
    pub saved: bool,
    pub options: &'a Options,
    pub now: Instant,
}

#[derive(Debug)]
pub(super) struct Slot {
    id: Uuid,
    /// As last read.
    pub endpoint: Option<Endpoint>,
    pub owner: Option<Uid>,
    pub busy_since: Option<Instant>,
    /// Whether a round has come to an end, good or bad, under the current owner.
    pub settled: bool,
    pub last_write: Option<Instant>,
    pub error: Option<String>,
    pub negotiator: Negotiator,
    pub rejection: Option<HcnError>,
    pub capped: bool,
    /// The peer sets behind `compiled`.
    pub peer_sets: BTreeSet<PeerSetName>,
    /// Kept between rounds, so that a check for drift does not write peer changes ahead of time.
    compiled: Option<Acls>,
    recompile_at: Option<Instant>,
    next_read: Instant,
    reading_back: bool,
    /// The last payload, and how often HNS has taken it without its being seen to last.
    written: (Acls, u32),
    /// Others' ACLs as the last write carried them, if it failed.
    at_risk: Vec<HeldAcl>,
    capped_until: Option<Instant>,
    backoff: Backoff,
}

impl Slot {
    pub fn new(id: Uuid, now: Instant) -> Self {
        Self {
            id,
            endpoint: None,
            owner: None,
            busy_since: None,
            settled: false,
            last_write: None,
            error: None,
            negotiator: Negotiator::default(),
            rejection: None,
            capped: false,
            peer_sets: BTreeSet::new(),
            compiled: None,
            recompile_at: None,
            next_read: now,
            reading_back: false,
            written: Default::default(),
            at_risk: Vec::new(),
            capped_until: None,
            backoff: Backoff::default(),
        }
    }

    pub fn due(&self) -> Instant {
        self.recompile_at.map_or(self.next_read, |at| at.min(self.next_read))
    }

    /// The plan has changed; act on it by `at`.
    pub fn recompile_by(&mut self, at: Instant) {
        self.recompile_at = Some(self.recompile_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Forgets what was decided for the endpoint's former owner, or under a former plan.
    pub fn start_over(&mut self, now: Instant) {
        (self.compiled, self.settled, self.next_read) = (None, false, now);
    }

    /// Takes in a fresh `self.endpoint`. Returns the request to send, if one is needed.
    pub fn after_read(&mut self, view: &View<'_>) -> Option<String> {
        let mut endpoint = self.endpoint.take()?;
        // `Update` is not promised to be atomic, and the CNI's wireserver Block is written only once.
        if !endpoint.surviving_acls().is_empty() {
            self.at_risk.clear();
        }
        endpoint.lost.clone_from(&self.at_risk);
        let was_reading_back = std::mem::take(&mut self.reading_back);
        self.next_read = view.now + view.options.resync;
        if self.recompile_at.take_if(|at| *at <= view.now).is_some() {
            self.compiled = None;
        }
        let profile =
            self.owner.as_ref().and_then(|uid| view.plan.endpoints.get(uid)).map(|pod| &*pod.profile);
        let request = match profile.filter(|profile| !must_wait(profile, &endpoint, view)) {
            Some(profile) => self.converge(profile, &endpoint, was_reading_back, view),
            None => {
                self.peer_sets = profile.into_iter().flat_map(Profile::peer_sets).cloned().collect();
                self.rest();
                None
            }
        };
        self.settled |= request.is_none();
        self.endpoint = Some(endpoint);
        request
    }

    pub fn after_write(&mut self, result: Result<(), HcnError>, now: Instant) {
        (self.next_read, self.reading_back) = (now, true);
        let error = match result {
            Ok(()) => {
                tracing::info!(endpoint = %self.id, acls = self.written.0.len(), "wrote ACLs");
                (self.last_write, self.written.1) = (Some(now), self.written.1 + 1);
                self.at_risk.clear();
                return self.negotiator.accepted();
            }
            Err(error) => error,
        };
        // What a failed call leaves behind is unknown, so whatever comes next starts with a read.
        self.at_risk = self.endpoint.iter().flat_map(Endpoint::surviving_acls).collect();
        if error.remedy() == Remedy::ChangePayload
            && let (Some(compiled), Some(endpoint)) = (&self.compiled, &self.endpoint)
            && self.negotiator.rejected(&merge::with_fallback(compiled, endpoint), &endpoint.ours).is_ok()
        {
            tracing::debug!(endpoint = %self.id, %error, "HNS rejected a payload; trying parts of it");
            return self.rejection = Some(error);
        }
        self.fail(format!("HNS did not take its ACLs: {error}"), now);
    }

    pub fn fail(&mut self, message: String, now: Instant) {
        if self.error.as_ref() != Some(&message) {
            tracing::warn!(endpoint = %self.id, error = message, "an HNS call failed; will retry");
        }
        (self.error, self.settled) = (Some(message), true);
        self.next_read = now + self.backoff.next(LONGEST_RETRY);
        // A change that is due would otherwise cut every pause short.
        if self.recompile_at.take_if(|at| *at <= now).is_some() {
            self.compiled = None;
        }
    }

    fn converge(
        &mut self,
        profile: &Profile,
        endpoint: &Endpoint,
        reading_back: bool,
        view: &View<'_>,
    ) -> Option<String> {
        let mut difference = self.difference(profile, endpoint, view);
        if difference.is_some()
            && self.recompile_at.is_some()
            && !self.capped
            && !self.negotiator.is_searching()
        {
            // A write is coming anyway, so it may as well carry the changes that were being gathered.
            self.compiled = None;
            difference = self.difference(profile, endpoint, view);
        }
        let Some(payload) = difference else {
            self.rest();
            if !reading_back {
                self.written.1 = 0;
            }
            return None;
        };
        if payload != self.written.0 {
            (self.written, self.capped, self.capped_until) = ((payload, 0), false, None);
        } else if self.written.1 >= MOST_WRITES_OF_ONE_PAYLOAD {
            if !std::mem::replace(&mut self.capped, true) {
                tracing::warn!(endpoint = %self.id, "HNS does not keep the ACLs as written; rewrites are capped");
            }
            // Resetting connections is the lesser harm beside an open pod.
            let is_open = isolated(profile).any(|direction| !endpoint.is_blocked_by_us(direction));
            if !is_open || self.capped_until.is_some_and(|until| view.now < until) {
                return None;
            }
            self.capped_until = Some(view.now + self.backoff.next(LONGEST_RETRY_WHEN_CAPPED));
        }
        Some(merge::update_request(&self.written.0, endpoint))
    }

    /// The next ACLs to write, unless the endpoint holds all that it can.
    fn difference(&mut self, profile: &Profile, endpoint: &Endpoint, view: &View<'_>) -> Option<Acls> {
        let compiled = self.compiled.get_or_insert_with(|| {
            (self.peer_sets, self.recompile_at) = (profile.peer_sets().cloned().collect(), None);
            compile::compile_over(view.plan, profile, &view.options.allow_to_node, &endpoint.ours)
        });
        let wanted = merge::with_fallback(compiled, endpoint);
        loop {
            let proposal = self.negotiator.proposal(&wanted);
            if !merge::is_in_force(&proposal, endpoint) {
                return Some(proposal);
            }
            if !self.negotiator.is_searching() {
                return None;
            }
            self.negotiator.accepted();
        }
    }

    fn rest(&mut self) {
        (self.error, self.capped, self.capped_until, self.backoff) = (None, false, None, Backoff::default());
    }
}

/// Whether the rules that the endpoint holds are better than any that could be written yet.
fn must_wait(profile: &Profile, endpoint: &Endpoint, view: &View<'_>) -> bool {
    if view.saved {
        // A saved plan only brings back isolation that is lost.
        return !endpoint.npm.is_empty()
            || isolated(profile).all(|direction| merge::is_blocked(endpoint, direction));
    }
    // NPM's ACLs name its sets, so their members cannot be carried over.
    isolated(profile).all(|direction| endpoint.is_blocked_by_npm(direction))
        && profile.peer_sets().any(|name| view.plan.peer_sets.get(name).is_some_and(|set| !set.synced))
}

pub(super) fn isolated(profile: &Profile) -> impl Iterator<Item = Direction> + '_ {
    profile.iter().filter(|(_, filter)| filter.otherwise == Otherwise::Deny).map(|(direction, _)| direction)
}
