//! Decides which HNS calls to make and when. It is given the time, and does no I/O.
//!
//! HNS announces no changes, so endpoints are listed and read on a timer. Each has an [`EndpointState`] that
//! goes at its own pace, with at most one write in flight, so a slow or failing endpoint delays no other.
//!
//! A write can reset the pod's open connections even if it changes no verdict, so writes are kept few:
//!
//! | Event | The endpoint is written |
//! |---|---|
//! | A restart, a relist or an irrelevant change | Never |
//! | A new pod | During its CNI ADD, or else as soon as both its address and its endpoint are seen |
//! | A policy change | After [`POLICY_DEBOUNCE`], and once in [`POLICY_WRITE_INTERVAL`] if already isolated |
//! | A peer comes or goes | After `--peer-coalesce`, with all other changes of that time |
//! | Drift, or an HNS restart | At the next read, which is every `--resync` |
//! | A reboot with no API server | From saved state, and only if the endpoint has lost its isolation |

mod audit;
mod backlog;
mod calls;
mod endpoint_state;
mod held_sandboxes;
mod owners;
mod pending_endpoints;
mod periodic_task;
mod rejections;
mod report;
mod rewrites;
#[cfg(test)]
mod tests;
mod unlisted;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_dataplane::RetainedPeers;
use fairlead_model::mode::{Mode, Npm};
use fairlead_model::plan::{NodePlan, PeerSetName, PlanUpdate, Profile};
use fairlead_model::ports::Ports;
use uuid::Uuid;

pub use self::audit::AuditRecord;
use self::calls::{Access, SLOW_AFTER};
use self::held_sandboxes::HeldSandbox;
use self::pending_endpoints::PendingEndpoints;
pub use self::pending_endpoints::UnprotectedStart;
use self::periodic_task::PeriodicTask;

use self::endpoint_state::{EndpointState, RoundContext, mode_of_unknown_pods};
use crate::compile::Compiler;
use crate::endpoint::Endpoint;
use crate::hcn::{ErrorKind, HcnError};
use crate::job::{Job, JobResult};
use crate::load_balancers::DirectServerReturn;

/// Policies come in bursts, from `kubectl apply` or Helm.
const POLICY_DEBOUNCE: Duration = Duration::from_millis(100);
/// While a burst lasts, a pod that is already isolated is written no more often than this.
const POLICY_WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// Endpoints are listed this often while a pod waits for its own to appear.
const FAST_LIST_INTERVAL: Duration = Duration::from_millis(500);
/// The saved plan waits this long for the live one, because an address may have passed to another pod.
const LIVE_PLAN_TIMEOUT: Duration = Duration::from_secs(2);
/// Slow calls do not count towards this limit.
const MAX_CALLS: usize = 16;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
/// kube-proxy changes its use of direct server return only when it restarts.
const RESYNCS_PER_DSR_CHECK: u32 = 12;
const MAX_CLEANUP_RETRY_DELAY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub struct Options {
    pub allow_to_node: Ports,
    /// Changes of peers are gathered for this long before they are written.
    pub peer_coalesce: Duration,
    /// Endpoints are listed and read this often.
    pub resync: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PlanSource {
    None,
    Saved,
    Live,
}

#[derive(Debug)]
pub struct Reconciler {
    options: Options,
    plan: NodePlan,
    retained: RetainedPeers,
    /// The checkpoint's profile for each address, until an endpoint with that address is read.
    saved_profiles: BTreeMap<IpAddr, Arc<Profile>>,
    plan_source: PlanSource,
    listing: PeriodicTask,
    unattached_listing: PeriodicTask,
    /// This finds the endpoints of the `held` sandboxes.
    search: PeriodicTask,
    npm_sets: PeriodicTask,
    dsr_check: PeriodicTask,
    /// This is the result of the last check that succeeded.
    dsr: Option<DirectServerReturn>,
    states: BTreeMap<Uuid, EndpointState>,
    /// These are listed and have no state yet; the newest is last. There can be thousands, nearly all
    /// remote, and every turn of the loop visits every state.
    unread: Vec<Uuid>,
    /// These are listed, but can never be a local pod's. Each is read only once.
    skipped: BTreeSet<Uuid>,
    /// These have a state though the last listing lacked them.
    unlisted: BTreeSet<Uuid>,
    held: Vec<HeldSandbox>,
    pending: PendingEndpoints,
    writes: Vec<Job>,
    first_pass_done: bool,
    /// See [`report::Report::revision`].
    written_revision: u64,
}

impl Reconciler {
    pub fn new(options: Options, saved: Option<NodePlan>, now: Instant) -> Self {
        // Where no pod is enforced, it does not matter whose an address is.
        let goes_by_address = saved
            .as_ref()
            .is_some_and(|plan| mode_of_unknown_pods(plan) == Mode::Enforce);
        let first_listing = if goes_by_address {
            now + LIVE_PLAN_TIMEOUT
        } else {
            now
        };
        let mut saved_profiles = BTreeMap::new();
        for pod in saved.iter().flat_map(|plan| plan.endpoints.values()) {
            saved_profiles.extend(
                pod.addresses
                    .iter()
                    .map(|address| (*address, pod.profile.clone())),
            );
        }
        Self {
            saved_profiles,
            listing: PeriodicTask::new(Access::Read, first_listing, options.resync),
            unattached_listing: PeriodicTask::new(Access::Read, now, options.resync),
            search: PeriodicTask::new(Access::Read, now, MIN_RETRY_DELAY),
            dsr_check: PeriodicTask::new(Access::Read, now, options.resync),
            dsr: None,
            options,
            plan_source: if saved.is_some() {
                PlanSource::Saved
            } else {
                PlanSource::None
            },
            retained: saved.as_ref().map(RetainedPeers::from_saved).unwrap_or_default(),
            plan: saved.unwrap_or_default(),
            npm_sets: PeriodicTask::new(Access::Write, now, MAX_CLEANUP_RETRY_DELAY),
            states: BTreeMap::new(),
            unread: Vec::new(),
            skipped: BTreeSet::new(),
            unlisted: BTreeSet::new(),
            held: Vec::new(),
            pending: PendingEndpoints::default(),
            writes: Vec::new(),
            first_pass_done: false,
            written_revision: 0,
        }
    }

    #[cfg(test)]
    pub fn plan(&self) -> &NodePlan {
        &self.plan
    }

    /// The first update is a whole plan, and replaces the saved one.
    pub fn apply(&mut self, update: &PlanUpdate, now: Instant) {
        if std::mem::replace(&mut self.plan_source, PlanSource::Live) != PlanSource::Live {
            self.plan = NodePlan::default();
            for state in self.states.values_mut() {
                state.reset(now);
            }
            self.listing.run_by(now);
        }
        let was_unsynced = |name| self.plan.peer_sets.get(name).is_some_and(|set| !set.synced);
        let newly_synced: BTreeSet<_> = update
            .peer_sets
            .iter()
            .filter(|(name, change)| {
                change.as_ref().is_some_and(|change| change.synced) && was_unsynced(*name)
            })
            .map(|(name, _)| name)
            .collect();
        let npm_before = self.plan.modes.npm;
        let revokes = self.retained.apply(&mut self.plan, update).affects_unsynced_sets;
        let is_unsynced = |name: &PeerSetName| self.plan.peer_sets.get(name).is_some_and(|set| !set.synced);

        for state in self.states.values_mut().filter(|state| !state.owners.is_empty()) {
            if let Some(pod) = state
                .owners
                .iter()
                .find_map(|owner| update.endpoints.get(owner)?.as_ref())
            {
                let paced = state.isolated_as_of(&pod.profile);
                state.recompile_by(
                    paced
                        .map_or(now, |last| last + POLICY_WRITE_INTERVAL)
                        .max(now + POLICY_DEBOUNCE),
                );
                // A payload that was too large may fit now.
                state.rejections.retry_whole_payload();
                state.backlog.push(update.revision);
            } else if update.node_addresses.is_some()
                || newly_synced.iter().any(|set| state.peer_sets.contains(set))
            {
                state.recompile_by(now + POLICY_DEBOUNCE);
                state.backlog.push(update.revision);
            } else if update.peer_sets.keys().any(|set| state.peer_sets.contains(set))
                || (revokes && state.peer_sets.iter().any(is_unsynced))
            {
                state.recompile_by(now + self.options.peer_coalesce);
            }
        }
        if update.modes.is_some() {
            let npm_changed = npm_before != self.plan.modes.npm;
            for state in self.states.values_mut() {
                if npm_changed || state.mode != state.mode_in(&self.plan) {
                    state.reset(now);
                }
            }
        }
        if !update.is_only_of_peers() {
            self.assign_owners(now);
            // Even a pod that has an endpoint may have a newer one on the same address.
            self.listing.run_by(now);
            for state in self
                .states
                .values_mut()
                .filter(|state| !state.settled && !state.owners.is_empty())
            {
                state.backlog.push(update.revision);
            }
        }
    }

    /// Returns the calls to start now. Each one's result must come back through [`Self::finish`].
    pub fn jobs(&mut self, now: Instant) -> Vec<Job> {
        let mut jobs = std::mem::take(&mut self.writes);
        self.pending.expire(&self.plan, now);
        if self.listing.start_if_due(now) {
            jobs.push(Job::List);
        }
        jobs.extend(self.advance_held(now));
        if self.dsr_check.start_if_due(now) {
            jobs.push(Job::CheckDsr);
        }
        self.track_unread(now);
        let is_settled = |state: &EndpointState| state.settled || state.calls.is_stuck(now);
        let has_listed = self.plan_source == PlanSource::Live && self.listing.last_result == Some(Ok(()));
        let has_checked_dsr = self.dsr_check.last_result.is_some() || self.dsr_check.calls.is_stuck(now);
        self.first_pass_done = self.first_pass_done
            || (has_listed
                && has_checked_dsr
                && self.unread.is_empty()
                && self.states.values().all(is_settled));
        self.advance_revision(now);
        if self.may_remove_npm_sets() && self.npm_sets.start_if_due(now) {
            jobs.push(Job::RemoveNpmSets);
        }
        if has_listed && self.misses_an_endpoint() && self.unattached_listing.start_if_due(now) {
            jobs.push(Job::ListUnattached(
                self.states.keys().chain(&self.skipped).copied().collect(),
            ));
        }
        let free_calls = self.free_call_count(now);
        let mut due: Vec<_> = self
            .states
            .iter_mut()
            .filter(|(_, state)| state.due().is_some_and(|due| due <= now))
            .collect();
        // The longest wait goes first, so that checks for drift cannot keep a new pod's endpoint unread.
        due.sort_by_key(|(_, state)| state.due());
        for (id, state) in due.into_iter().take(free_calls) {
            state.calls.start(Access::Read, now);
            jobs.push(Job::Read(*id));
        }
        jobs
    }

    /// Returns what has changed for audited pods since the last call.
    pub fn take_audit_records(&mut self) -> Vec<AuditRecord> {
        self.states
            .values_mut()
            .filter_map(|state| state.audit.unreported.take())
            .collect()
    }

    /// Returns when to ask for jobs and a report again, if nothing happens before.
    pub fn deadline(&self, now: Instant) -> Instant {
        let can_start_call = self.free_call_count(now) > 0;
        let states = self
            .states
            .values()
            .filter(|_| can_start_call)
            .filter_map(EndpointState::due);
        let tasks = [
            Some(&self.listing),
            Some(&self.dsr_check),
            self.may_remove_npm_sets().then_some(&self.npm_sets),
        ];
        let tasks = tasks.into_iter().flatten().filter_map(PeriodicTask::due);
        let longest_wait = if self.held.is_empty() {
            SLOW_AFTER
        } else {
            MIN_RETRY_DELAY
        };
        states.chain(tasks).fold(now + longest_wait, Instant::min)
    }

    pub fn finish(&mut self, job_result: JobResult, now: Instant) {
        if !self.finish_call(&job_result, now) {
            return;
        }
        match job_result {
            JobResult::Listed(result) => {
                let outcome = result.map(|ids| self.after_listing(&ids, now));
                self.listing.record("list the HNS endpoints", outcome, now);
            }
            JobResult::ListedUnattached(result) => {
                self.unattached_listing.run_by(now + self.options.resync);
                let outcome = result.map(|ids| self.track_unlisted(&ids, now));
                self.unattached_listing
                    .record("list the HNS namespaces", outcome, now);
            }
            JobResult::Found(results) => {
                for (sandbox, found) in &results {
                    self.after_search(sandbox, found, now);
                }
            }
            JobResult::CheckedDsr(result) => {
                let outcome = result.map(|dsr| self.after_dsr_check(dsr, now));
                self.dsr_check.record("read the HNS load balancers", outcome, now);
            }
            JobResult::RemovedNpmSets(result) => {
                if let Ok(sets @ 1..) = result {
                    tracing::info!(sets, "removed the SetPolicies that Azure NPM left");
                }
                self.npm_sets
                    .record("remove Azure NPM's SetPolicies", result.map(drop), now);
            }
            JobResult::Read(id, Ok(endpoint)) => self.after_read(id, *endpoint, now),
            JobResult::Read(id, Err(error)) => {
                if let Some(state) = self.after_call(id, Some(&error), now) {
                    state.after_failed_read(error, now);
                }
            }
            JobResult::Written(id, result) => {
                if let Some(state) = self.after_call(id, result.as_ref().err(), now) {
                    state.after_write(result, now);
                }
            }
        }
    }

    /// Returns whether the result is to be used. That of a replaced call may be out of date.
    fn finish_call(&mut self, job_result: &JobResult, now: Instant) -> bool {
        let (id, access, took) = match job_result {
            JobResult::Listed(_) => return self.listing.finish_call(now),
            JobResult::ListedUnattached(_) => return self.unattached_listing.finish_call(now),
            JobResult::Found(_) => return self.search.finish_call(now),
            JobResult::CheckedDsr(_) => return self.dsr_check.finish_call(now),
            JobResult::RemovedNpmSets(_) => return self.npm_sets.finish_call(now),
            JobResult::Read(id, result) => {
                (id, Access::Read, result.as_ref().ok().map(|read| read.read_took))
            }
            JobResult::Written(id, _) => (id, Access::Write, None),
        };
        self.states
            .get_mut(id)
            .is_some_and(|state| state.calls.finish(access, took, now))
    }

    fn after_dsr_check(&mut self, dsr: DirectServerReturn, now: Instant) {
        self.dsr = Some(dsr);
        let resyncs = if dsr == DirectServerReturn::NoServices {
            1
        } else {
            RESYNCS_PER_DSR_CHECK
        };
        self.dsr_check.run_by(now + self.options.resync * resyncs);
    }

    fn after_listing(&mut self, ids: &BTreeSet<Uuid>, now: Instant) {
        let ids = &self.with_unlisted(ids, now);
        self.skipped.retain(|id| ids.contains(id));
        self.states
            .retain(|id, state| ids.contains(id) || state.calls.is_busy());
        let mut new: BTreeSet<_> = ids
            .difference(&self.skipped)
            .filter(|id| !self.states.contains_key(id))
            .copied()
            .collect();
        self.unread.retain(|id| new.remove(id));
        self.unread.extend(new);
        self.assign_owners(now);
        let owners: BTreeSet<_> = self.states.values().flat_map(|state| &state.owners).collect();
        let lacks_an_endpoint = self
            .plan
            .enforced()
            .any(|(uid, pod)| !owners.contains(uid) && !pod.addresses.is_empty());
        // HNS may refuse a write until the endpoint is attached, which only a listing shows.
        let mut unattached = self.unlisted.iter().filter_map(|id| self.states.get(id));
        let awaits_attachment = unattached.any(|state| state.error.is_some());
        let interval = self
            .pending
            .after_listing(ids, &self.plan, now)
            .or((lacks_an_endpoint || awaits_attachment).then_some(FAST_LIST_INTERVAL));
        self.listing
            .run_by(now + interval.unwrap_or(Duration::MAX).min(self.options.resync));
    }

    /// The newest go first, because an endpoint that appears during a long first pass is likely a new pod's.
    fn track_unread(&mut self, now: Instant) {
        let is_on_first_read = |state: &&EndpointState| {
            state.endpoint.is_none()
                && state.error.is_none()
                && (!state.calls.is_busy() || state.calls.is_recent(now))
        };
        let free_calls = MAX_CALLS.saturating_sub(self.states.values().filter(is_on_first_read).count());
        let admitted = self.unread.drain(self.unread.len().saturating_sub(free_calls)..);
        self.states
            .extend(admitted.map(|id| (id, EndpointState::new(id, now))));
    }

    fn after_read(&mut self, id: Uuid, endpoint: Endpoint, now: Instant) {
        if endpoint.never_a_local_pod || !(endpoint.live || self.unlisted.contains(&id)) {
            self.states.remove(&id);
            if endpoint.never_a_local_pod {
                self.skipped.insert(id);
            }
            return;
        }
        if !endpoint.npm.is_empty() {
            self.npm_sets.run_by(now);
        }
        let Some(state) = self.states.get_mut(&id) else {
            return;
        };
        let is_known = state
            .endpoint
            .as_ref()
            .is_some_and(|known| known.identity == endpoint.identity);
        if state.endpoint.is_none() {
            let mut addresses = endpoint.identity.addresses.iter();
            state.installed_from = addresses.find_map(|address| self.saved_profiles.remove(address));
        }
        state.endpoint = Some(endpoint);
        if !is_known {
            self.assign_owners(now);
        }
        let context = RoundContext {
            compiler: Compiler {
                plan: &self.plan,
                retained: &self.retained,
                allow_to_node: &self.options.allow_to_node,
            },
            plan_is_saved: self.plan_source == PlanSource::Saved,
            resync: self.options.resync,
            now,
        };
        let Some(state) = self.states.get_mut(&id) else {
            return;
        };
        self.pending.after_read(id, state, &self.plan, now);
        if let Some(request) = state.after_read(&context) {
            state.calls.start(Access::Write, now);
            self.writes.push(Job::Write(id, request));
        }
    }

    /// Returns the endpoint's state, unless the error shows that it is another node's.
    fn after_call(&mut self, id: Uuid, error: Option<&HcnError>, now: Instant) -> Option<&mut EndpointState> {
        match error.map(HcnError::kind) {
            Some(ErrorKind::RemoteEndpoint) => {
                self.states.remove(&id);
                self.skipped.insert(id);
            }
            // HNS also says "not found" of endpoints that stay, so only a listing removes the state.
            Some(ErrorKind::NotFound | ErrorKind::Unavailable) => {
                self.listing.run_by(now + FAST_LIST_INTERVAL)
            }
            Some(ErrorKind::InvalidPayload | ErrorKind::Other) | None => {}
        }
        self.states.get_mut(&id)
    }

    /// An endpoint that no pod claims keeps its ACLs while any pod is enforced, because its sandbox may
    /// outlive the Pod object.
    fn assign_owners(&mut self, now: Instant) {
        let read: Vec<_> = self
            .states
            .iter()
            .filter_map(|(id, state)| Some((*id, &state.endpoint.as_ref()?.identity)))
            .collect();
        let mut assigned = owners::assign(&self.plan, &read);
        for (id, state) in &mut self.states {
            let owners = assigned.remove(id).unwrap_or_default();
            if state.owners != owners {
                state.owners = owners;
                state.reset(now);
            }
        }
    }

    fn free_call_count(&self, now: Instant) -> usize {
        MAX_CALLS.saturating_sub(
            self.states
                .values()
                .filter(|state| state.calls.is_recent(now))
                .count(),
        )
    }

    /// NPM's SetPolicies go only after the last ACL that could refer to them.
    fn may_remove_npm_sets(&self) -> bool {
        // NPM may have been writing until the mode changed, so a read from before that does not count.
        let is_clean = |state: &EndpointState| {
            state.mode == Mode::Enforce
                && state
                    .endpoint
                    .as_ref()
                    .is_some_and(|endpoint| endpoint.npm.is_empty() && !endpoint.keeps_npm)
        };
        self.plan.modes.of_node() == Mode::Enforce
            && self.plan.modes.npm == Npm::Absent
            && self.first_pass_done
            && self.unread.is_empty()
            && self.states.values().all(is_clean)
    }
}
