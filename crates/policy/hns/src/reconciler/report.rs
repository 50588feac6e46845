//! How things stand, for readiness, metrics and Events.

use std::collections::BTreeMap;
use std::time::Instant;

use fairlead_model::mode::Mode;
use fairlead_model::plan::Endpoint;
use fairlead_model::policy::Direction;
use fairlead_model::report::{PodFault, PodReport};

use super::slot::{Slot, isolated};
use super::{Authority, Reconciler};
use crate::merge;

const REFUSALS_SHOWN: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Up to this revision, each pod's rules are read back from HNS or the pod is among the troubled.
    /// Changes of peers alone do not hold it back, since they are gathered on purpose.
    pub revision: u64,
    /// Completes the words "waiting for".
    pub waiting_for: Option<String>,
    pub isolated_pods: usize,
    pub pod_reports: Vec<PodReport>,
    pub capped_endpoints: usize,
    /// Others' Allows that outrank one of our Blocks.
    pub foreign_allows: usize,
    /// Some endpoint has a Block of Azure NPM's.
    pub npm_isolates: bool,
}

impl Reconciler {
    pub fn report(&self, now: Instant) -> Report {
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for (id, slot) in &self.slots {
            let owners = slot
                .owners
                .iter()
                .filter(|owner| !self.births.is_predecessor(owner, *id));
            owners.for_each(|owner| by_owner.entry(owner).or_default().push(slot));
        }
        let discovery_failure = self.discovery_failure(now);
        let pod_reports = self.plan.endpoints.iter().filter_map(|(uid, pod)| {
            let mode = self.plan.mode_of(pod);
            let (fault, message) = match by_owner.get(uid) {
                slots if mode != Mode::Enforce => {
                    let reason = slots?.iter().find_map(|slot| why_not_withdrawn(slot, now))?;
                    (
                        PodFault::Stale,
                        format!("its mode is {mode}, but our ACLs cannot be removed: {reason}"),
                    )
                }
                Some(slots) => slots
                    .iter()
                    .filter_map(|slot| trouble(pod, slot, now))
                    .min()
                    .or_else(|| {
                        let cause = discovery_failure.as_ref().filter(|_| pod.profile.is_isolated())?;
                        Some((
                            PodFault::Stale,
                            format!("it may have an endpoint without our ACLs: {cause}"),
                        ))
                    })?,
                None if pod.addresses.is_empty() || !pod.profile.is_isolated() => return None,
                None => match &discovery_failure {
                    Some(cause) => (
                        PodFault::Unenforced,
                        format!("its endpoint is not found: {cause}"),
                    ),
                    None if self.births.is_awaited(uid) => return None,
                    None => (
                        PodFault::Unenforced,
                        "HNS lists no attached endpoint with its address".into(),
                    ),
                },
            };
            Some(PodReport {
                uid: uid.clone(),
                pod: pod.pod.clone(),
                fault,
                message,
            })
        });
        let endpoints = self.slots.values().filter_map(|slot| slot.endpoint.as_ref());
        Report {
            revision: self.written_revision,
            waiting_for: self.waiting_for(now),
            isolated_pods: self.plan.enforced().count(),
            pod_reports: pod_reports.collect(),
            capped_endpoints: self.slots.values().filter(|slot| slot.capped).count(),
            npm_isolates: endpoints.clone().any(|endpoint| endpoint.is_isolated_by_npm()),
            foreign_allows: endpoints.flat_map(merge::outranking_allows).count(),
        }
    }

    /// It never goes back, since readiness follows it.
    pub(super) fn advance_revision(&mut self, now: Instant) {
        if !self.first_pass_done {
            return;
        }
        let healthy = self.slots.values().filter(|slot| failure(slot, now).is_none());
        let oldest = healthy.filter_map(|slot| slot.backlog.oldest()).min();
        let written = oldest.map_or(self.plan.revision, |revision| revision.saturating_sub(1));
        self.written_revision = self.written_revision.max(written);
    }

    /// Why there may be an endpoint whose pod we cannot tell.
    fn discovery_failure(&self, now: Instant) -> Option<String> {
        if self.listing.calls.is_stuck(now) {
            return Some("the listing of HNS endpoints does not return".into());
        }
        if let Some(Err(error)) = &self.listing.outcome {
            return Some(format!("HNS cannot list its endpoints: {error}"));
        }
        let mut never_read = self.slots.iter().filter(|(_, slot)| slot.endpoint.is_none());
        let (id, _) = never_read.find(|(_, slot)| failure(slot, now).is_some())?;
        Some(format!("the HNS endpoint {id} cannot be read"))
    }

    fn waiting_for(&self, now: Instant) -> Option<String> {
        match &self.listing.outcome {
            _ if self.authority != Authority::Live => Some("a plan".into()),
            _ if self.listing.calls.is_stuck(now) => Some("HNS, which does not answer".into()),
            Some(Err(error)) => Some(format!("HNS, which cannot list its endpoints: {error}")),
            _ if !self.first_pass_done => Some("the first pass over the HNS endpoints".into()),
            _ => None,
        }
    }
}

fn failure(slot: &Slot, now: Instant) -> Option<String> {
    (slot
        .calls
        .is_stuck(now)
        .then(|| "a call to HNS does not return".to_owned()))
    .or_else(|| slot.error.clone())
    .or_else(|| {
        slot.capped
            .then(|| "HNS does not keep its ACLs as written; rewrites are capped".into())
    })
}

fn why_not_withdrawn(slot: &Slot, now: Instant) -> Option<String> {
    let endpoint = slot.endpoint.as_ref()?;
    let remnant = merge::remnant(endpoint)?;
    if endpoint.ours.is_subset(&remnant) && !endpoint.has_malformed && endpoint.lost.is_empty() {
        return None;
    }
    let is_shared = slot.owners.len() > 1 && slot.mode == Mode::Enforce && slot.settled;
    failure(slot, now)
        .or_else(|| is_shared.then(|| "one sandbox has its address and an enforced pod's".into()))
}

fn trouble(pod: &Endpoint, slot: &Slot, now: Instant) -> Option<(PodFault, String)> {
    let endpoint = slot.endpoint.as_ref()?;
    let failure = failure(slot, now);
    let may_be_open = |direction| slot.may_have_lost_acls(now) || !merge::is_blocked(endpoint, direction);
    if isolated(&pod.profile).any(may_be_open) {
        return Some((
            PodFault::Unenforced,
            failure.unwrap_or_else(|| "its ACLs are not yet written".into()),
        ));
    }
    if slot.owners.len() > 1
        && Direction::BOTH
            .into_iter()
            .any(|way| endpoint.is_blocked_by_us(way))
    {
        let message = "one sandbox has its address and another pod's, so it gets neither pod's Allows";
        return Some((PodFault::Rejected, message.into()));
    }
    let refused: Vec<_> = slot
        .refusals
        .negotiator
        .refused()
        .take(REFUSALS_SHOWN + 1)
        .map(|acl| format!("{:.200}", acl.to_string()))
        .collect();
    if let Some(error) = slot.refusals.rejection.as_ref().filter(|_| !refused.is_empty()) {
        let more = if refused.len() > REFUSALS_SHOWN {
            "; and more"
        } else {
            ""
        };
        let shown = refused[..refused.len().min(REFUSALS_SHOWN)].join("; ");
        return Some((
            PodFault::Rejected,
            format!("HNS answers \"{error}\" to: {shown}{more}"),
        ));
    }
    let outranked = merge::outranking_allows(endpoint).next();
    let outranked = outranked.map(|acl| {
        (
            PodFault::Outranked,
            format!("this ACL outranks our Block: {}", acl.0),
        )
    });
    failure.map(|message| (PodFault::Stale, message)).or(outranked)
}
