//! Decides which HNS calls to make and when. It is handed the time, and does no I/O.
//!
//! HNS announces nothing, so endpoints are listed and read on a timer. Each has a [`Slot`] that
//! goes at its own pace, with one write in flight at most.

mod audit;
mod backlog;
mod backoff;
mod births;
mod calls;
mod chore;
mod owners;
mod refusals;
mod report;
mod rewrites;
mod slot;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fairlead_model::mode::{Mode, Npm};
use fairlead_model::plan::{NodePlan, PeerSetName, PlanUpdate};
use fairlead_model::ports::Ports;
use uuid::Uuid;

pub use self::audit::Audited;
use self::births::Births;
pub use self::births::BornUnprotected;
use self::calls::{Access, SLOW};
use self::chore::Chore;
pub use self::report::Report;
use self::slot::{Slot, View, mode_of_unknown_pods};
use crate::endpoint::Endpoint;
use crate::hcn::{ErrorKind, HcnError};
use crate::job::{Job, JobResult};
use crate::retained::Retained;

/// Policies come in bursts, from `kubectl apply` or Helm.
const POLICY_BURST: Duration = Duration::from_millis(100);
/// While a burst lasts, a pod that is already isolated is written no more often than this.
const POLICY_PACE: Duration = Duration::from_secs(1);
/// While a pod waits for its endpoint to appear.
const EAGER_LISTING: Duration = Duration::from_millis(500);
/// At an ordinary restart the live plan is moments away, and an address may have changed hands.
const LIVE_PLAN_HEAD_START: Duration = Duration::from_secs(2);
/// Not counting slow ones.
const MAX_CALLS: usize = 16;
const MAX_CLEAN_UP_RETRY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub struct Options {
    pub allow_to_node: Ports,
    /// How long changes of peers are gathered before they are written.
    pub peer_coalesce: Duration,
    /// How often endpoints are listed and read.
    pub resync: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Authority {
    None,
    Saved,
    Live,
}

#[derive(Debug)]
pub struct Reconciler {
    options: Options,
    plan: NodePlan,
    retained: Retained,
    authority: Authority,
    listing: Chore,
    npm_sets: Chore,
    slots: BTreeMap<Uuid, Slot>,
    /// Listed, and waiting for a slot; the latest is last. There can be thousands, nearly all remote,
    /// and every turn of the loop walks the slots.
    unread: Vec<Uuid>,
    /// Listed, but never a local pod's. Each is read once.
    skipped: BTreeSet<Uuid>,
    births: Births,
    writes: Vec<Job>,
    first_pass_done: bool,
    /// See [`Report::revision`].
    written_revision: u64,
}

impl Reconciler {
    pub fn new(options: Options, saved: Option<NodePlan>, now: Instant) -> Self {
        // Where no pod is enforced, it does not matter whose an address is.
        let goes_by_address = saved
            .as_ref()
            .is_some_and(|plan| mode_of_unknown_pods(plan) == Mode::Enforce);
        let first_listing = if goes_by_address {
            now + LIVE_PLAN_HEAD_START
        } else {
            now
        };
        Self {
            options,
            authority: if saved.is_some() {
                Authority::Saved
            } else {
                Authority::None
            },
            retained: saved.as_ref().map(Retained::from_saved).unwrap_or_default(),
            plan: saved.unwrap_or_default(),
            listing: Chore::new(Access::Read, first_listing),
            npm_sets: Chore::new(Access::Write, now),
            slots: BTreeMap::new(),
            unread: Vec::new(),
            skipped: BTreeSet::new(),
            births: Births::default(),
            writes: Vec::new(),
            first_pass_done: false,
            written_revision: 0,
        }
    }

    pub fn plan(&self) -> &NodePlan {
        &self.plan
    }

    /// The first update is a whole plan, and replaces the saved one.
    pub fn apply(&mut self, update: &PlanUpdate, now: Instant) {
        if std::mem::replace(&mut self.authority, Authority::Live) != Authority::Live {
            self.plan = NodePlan::default();
            self.slots.values_mut().for_each(|slot| slot.start_over(now));
            self.listing.run_by(now);
        }
        let was_unsynced = |name| self.plan.peer_sets.get(name).is_some_and(|set| !set.synced);
        let newly_synced: BTreeSet<_> = (update.peer_sets.iter())
            .filter(|(name, change)| {
                change.as_ref().is_some_and(|change| change.synced) && was_unsynced(*name)
            })
            .map(|(name, _)| name)
            .collect();
        let npm_before = self.plan.modes.npm;
        let revokes = self.retained.apply(&mut self.plan, update);
        let is_unsynced = |name: &PeerSetName| self.plan.peer_sets.get(name).is_some_and(|set| !set.synced);

        for slot in self.slots.values_mut().filter(|slot| !slot.owners.is_empty()) {
            if let Some(pod) = slot
                .owners
                .iter()
                .find_map(|owner| update.endpoints.get(owner)?.as_ref())
            {
                let paced = slot.isolated_as_of(&pod.profile);
                slot.recompile_by(
                    paced
                        .map_or(now, |last| last + POLICY_PACE)
                        .max(now + POLICY_BURST),
                );
                // A payload that was too large may fit now.
                slot.refusals.negotiator.reconsider();
                slot.backlog.push(update.revision);
            } else if update.node_addresses.is_some()
                || newly_synced.iter().any(|set| slot.peer_sets.contains(set))
            {
                slot.recompile_by(now + POLICY_BURST);
                slot.backlog.push(update.revision);
            } else if update.peer_sets.keys().any(|set| slot.peer_sets.contains(set))
                || (revokes && slot.peer_sets.iter().any(is_unsynced))
            {
                slot.recompile_by(now + self.options.peer_coalesce);
            }
        }
        if update.modes.is_some() {
            let npm_moved = npm_before != self.plan.modes.npm;
            let switched = self
                .slots
                .values_mut()
                .filter(|slot| npm_moved || slot.mode != slot.mode_in(&self.plan));
            switched.for_each(|slot| slot.start_over(now));
        }
        if !update.is_only_of_peers() {
            self.assign_owners(now);
            // Even a pod that has an endpoint may have a newer one on the same address.
            self.listing.run_by(now);
            for slot in self
                .slots
                .values_mut()
                .filter(|slot| !slot.settled && !slot.owners.is_empty())
            {
                slot.backlog.push(update.revision);
            }
        }
    }

    /// The calls to start now. Each one's result must come back through [`Self::finish`].
    pub fn jobs(&mut self, now: Instant) -> Vec<Job> {
        let mut jobs = std::mem::take(&mut self.writes);
        self.births.expire(&self.plan, now);
        if self.listing.start_if_due(now) {
            jobs.push(Job::List);
        }
        self.admit_unread(now);
        let is_settled = |slot: &Slot| slot.settled || slot.calls.is_stuck(now);
        let has_listed = self.authority == Authority::Live && self.listing.outcome == Some(Ok(()));
        self.first_pass_done = self.first_pass_done
            || (has_listed && self.unread.is_empty() && self.slots.values().all(is_settled));
        self.advance_revision(now);
        if self.may_remove_npm_sets() && self.npm_sets.start_if_due(now) {
            jobs.push(Job::RemoveNpmSets);
        }
        let room = self.room(now);
        let mut due: Vec<_> = self
            .slots
            .iter_mut()
            .filter(|(_, s)| s.due().is_some_and(|due| due <= now))
            .collect();
        // In order of waiting, so that checks for drift cannot keep a new pod's endpoint unread.
        due.sort_by_key(|(_, slot)| slot.due());
        for (id, slot) in due.into_iter().take(room) {
            slot.calls.start(Access::Read, now);
            jobs.push(Job::Read(*id));
        }
        jobs
    }

    /// What has changed for audited pods since the last call.
    pub fn take_audited(&mut self) -> Vec<Audited> {
        self.slots
            .values_mut()
            .filter_map(|slot| slot.audit.untold.take())
            .collect()
    }

    /// When to ask for jobs and a report again, if nothing happens before.
    pub fn deadline(&self, now: Instant) -> Instant {
        let has_room = self.room(now) > 0;
        let slots = self.slots.values().filter(|_| has_room).filter_map(Slot::due);
        let chores = [
            Some(&self.listing),
            self.may_remove_npm_sets().then_some(&self.npm_sets),
        ];
        let chores = chores.into_iter().flatten().filter_map(Chore::due);
        slots.chain(chores).fold(now + SLOW, Instant::min)
    }

    pub fn finish(&mut self, done: JobResult, now: Instant) {
        if !self.take_answer(&done, now) {
            return;
        }
        match done {
            JobResult::Listed(result) => {
                let outcome = result.map(|ids| self.after_listing(&ids, now));
                self.listing
                    .record("list the HNS endpoints", outcome, self.options.resync, now);
            }
            JobResult::RemovedNpmSets(result) => {
                if let Ok(sets @ 1..) = result {
                    tracing::info!(sets, "removed the SetPolicies that Azure NPM left");
                }
                self.npm_sets.record(
                    "remove Azure NPM's SetPolicies",
                    result.map(drop),
                    MAX_CLEAN_UP_RETRY,
                    now,
                );
            }
            JobResult::Read(id, Ok(endpoint)) => self.after_read(id, *endpoint, now),
            JobResult::Read(id, Err(error)) => {
                if let Some(slot) = self.after_call(id, Some(&error), now) {
                    slot.after_failed_read(&error, now);
                }
            }
            JobResult::Written(id, result) => {
                if let Some(slot) = self.after_call(id, result.as_ref().err(), now) {
                    slot.after_write(result, now);
                }
            }
        }
    }

    /// Whether the answer counts, which that of a replaced call need not.
    fn take_answer(&mut self, done: &JobResult, now: Instant) -> bool {
        let (id, access, took) = match done {
            JobResult::Listed(_) => return self.listing.take_answer(now),
            JobResult::RemovedNpmSets(_) => return self.npm_sets.take_answer(now),
            JobResult::Read(id, result) => {
                (id, Access::Read, result.as_ref().ok().map(|read| read.read_took))
            }
            JobResult::Written(id, _) => (id, Access::Write, None),
        };
        self.slots
            .get_mut(id)
            .is_some_and(|slot| slot.calls.finish(access, took, now))
    }

    fn after_listing(&mut self, ids: &BTreeSet<Uuid>, now: Instant) {
        self.skipped.retain(|id| ids.contains(id));
        self.slots
            .retain(|id, slot| ids.contains(id) || slot.calls.is_busy());
        let mut new: BTreeSet<_> = ids
            .difference(&self.skipped)
            .filter(|id| !self.slots.contains_key(id))
            .copied()
            .collect();
        self.unread.retain(|id| new.remove(id));
        self.unread.extend(new);
        self.assign_owners(now);
        let owners: BTreeSet<_> = self.slots.values().flat_map(|slot| &slot.owners).collect();
        let eager = self
            .plan
            .enforced()
            .any(|(uid, pod)| !owners.contains(uid) && !pod.addresses.is_empty());
        let pause = self
            .births
            .after_listing(ids, &self.plan, now)
            .or(eager.then_some(EAGER_LISTING));
        self.listing
            .run_by(now + pause.unwrap_or(Duration::MAX).min(self.options.resync));
    }

    /// The latest first: an endpoint that appears during a long first pass is likely a new pod's.
    fn admit_unread(&mut self, now: Instant) {
        let is_on_first_read = |slot: &&Slot| {
            slot.endpoint.is_none()
                && slot.error.is_none()
                && (!slot.calls.is_busy() || slot.calls.is_young(now))
        };
        let room = MAX_CALLS.saturating_sub(self.slots.values().filter(is_on_first_read).count());
        let admitted = self.unread.drain(self.unread.len().saturating_sub(room)..);
        self.slots.extend(admitted.map(|id| (id, Slot::new(id, now))));
    }

    fn after_read(&mut self, id: Uuid, endpoint: Endpoint, now: Instant) {
        if endpoint.never_a_local_pod || !endpoint.live {
            self.slots.remove(&id);
            return self.skipped.extend(endpoint.never_a_local_pod.then_some(id));
        }
        if !endpoint.npm.is_empty() {
            self.npm_sets.run_by(now);
        }
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        let is_known = slot
            .endpoint
            .as_ref()
            .is_some_and(|known| known.identity == endpoint.identity);
        slot.endpoint = Some(endpoint);
        if !is_known {
            self.assign_owners(now);
        }
        let view = View {
            plan: &self.plan,
            retained: &self.retained,
            saved: self.authority == Authority::Saved,
            options: &self.options,
            now,
        };
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        self.births.after_read(id, slot, &self.plan, now);
        if let Some(request) = slot.after_read(&view) {
            slot.calls.start(Access::Write, now);
            self.writes.push(Job::Write(id, request));
        }
    }

    /// The slot, unless the error says that there should be none.
    fn after_call(&mut self, id: Uuid, error: Option<&HcnError>, now: Instant) -> Option<&mut Slot> {
        match error.map(HcnError::kind) {
            Some(ErrorKind::RemoteEndpoint) => {
                self.slots.remove(&id);
                self.skipped.insert(id);
            }
            // "Not found" is also said of endpoints that stay, so only a listing ends a slot.
            Some(ErrorKind::NotFound | ErrorKind::Unavailable) => self.listing.run_by(now + EAGER_LISTING),
            Some(ErrorKind::InvalidPayload | ErrorKind::Other) | None => {}
        }
        self.slots.get_mut(&id)
    }

    /// An endpoint that no pod claims keeps what it has while any pod is enforced: its sandbox may
    /// outlive the Pod object.
    fn assign_owners(&mut self, now: Instant) {
        let read: Vec<_> = self
            .slots
            .iter()
            .filter_map(|(id, slot)| Some((*id, &slot.endpoint.as_ref()?.identity)))
            .collect();
        let mut assigned = owners::assign(&self.plan, &read);
        for (id, slot) in &mut self.slots {
            let owners = assigned.remove(id).unwrap_or_default();
            if slot.owners != owners {
                slot.owners = owners;
                slot.start_over(now);
            }
        }
    }

    fn room(&self, now: Instant) -> usize {
        MAX_CALLS.saturating_sub(
            self.slots
                .values()
                .filter(|slot| slot.calls.is_young(now))
                .count(),
        )
    }

    /// NPM's sets go only after the last ACL that could refer to them.
    fn may_remove_npm_sets(&self) -> bool {
        // NPM may have been writing until the mode changed, so a read from before that does not count.
        let is_clean = |slot: &Slot| {
            slot.mode == Mode::Enforce
                && slot
                    .endpoint
                    .as_ref()
                    .is_some_and(|endpoint| endpoint.npm.is_empty() && !endpoint.spares_npm)
        };
        self.plan.modes.of_node() == Mode::Enforce
            && self.plan.modes.npm == Npm::Away
            && self.first_pass_done
            && self.unread.is_empty()
            && self.slots.values().all(is_clean)
    }
}
