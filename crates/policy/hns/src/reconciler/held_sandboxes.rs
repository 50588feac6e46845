//! Holds each CNI ADD until HNS shows the pod's ACLs on all of the sandbox's endpoints.
//!
//! A pod that is not isolated, or not enforced, is never held. A slow HNS is waited for as long as the caller waits,
//! because the runtime's next attempt would start again with a new endpoint.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fairlead_dataplane::EndpointConfirmation;
use fairlead_model::Uid;
use fairlead_model::mode::Mode;
use fairlead_model::pod::NewSandbox;
use fairlead_model::report::{PodFault, RulesUnavailable};
use uuid::Uuid;

use super::report::{failure, pod_fault};
use super::{MIN_RETRY_DELAY, PlanSource, Reconciler};
use crate::hcn::HcnError;
use crate::job::Job;

/// A failure is retried for this long before the ADD is refused.
const RETRY_PERIOD: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct HeldSandbox {
    request: EndpointConfirmation,
    since: Instant,
    /// This is the result of the last search, which is `None` until there is one.
    endpoints: Option<Result<BTreeSet<Uuid>, HcnError>>,
    /// These have yet to start a round of their own, since an earlier read may precede the last plugin's write.
    stale: BTreeSet<Uuid>,
}

enum Progress {
    Done,
    Working,
    /// The search must be repeated, for this reason.
    NotFound(String),
    Failing(String),
}

impl HeldSandbox {
    pub fn is_of(&self, pod: &Uid) -> bool {
        self.request.sandbox.pod == *pod
    }

    pub fn has(&self, endpoint: &Uuid) -> bool {
        matches!(&self.endpoints, Some(Ok(ids)) if ids.contains(endpoint))
    }
}

impl Reconciler {
    pub fn hold(&mut self, request: EndpointConfirmation, now: Instant) {
        // The endpoint exists already, so no listing has to watch for it.
        self.pending.forget(&request.sandbox.pod);
        self.held.push(HeldSandbox {
            request,
            since: now,
            endpoints: None,
            stale: BTreeSet::new(),
        });
    }

    /// Answers the requests that are decided, and returns the search that the others need, if it is due.
    pub(super) fn advance_held(&mut self, now: Instant) -> Option<Job> {
        let mut to_find = Vec::new();
        for mut held in std::mem::take(&mut self.held) {
            held.stale.retain(|id| {
                let idle = self.states.get_mut(id).filter(|state| !state.calls.is_busy());
                idle.map(|state| state.reset(now)).is_none()
            });
            let progress = self.progress(&held, now);
            match progress {
                _ if held.request.reply.is_closed() => {}
                Progress::Done => _ = held.request.reply.send(Ok(())),
                Progress::NotFound(reason) | Progress::Failing(reason)
                    if now >= held.since + RETRY_PERIOD =>
                {
                    _ = held.request.reply.send(Err(RulesUnavailable(reason)));
                }
                _ => {
                    let is_first = held.endpoints.is_none();
                    if is_first || matches!(progress, Progress::NotFound(_)) {
                        self.search
                            .run_by(if is_first { now } else { now + MIN_RETRY_DELAY });
                        to_find.push(held.request.sandbox.clone());
                    }
                    self.held.push(held);
                }
            }
        }
        (!to_find.is_empty() && self.search.start_if_due(now)).then_some(Job::Find(to_find))
    }

    pub(super) fn after_search(
        &mut self,
        sandbox: &NewSandbox,
        found: &Result<BTreeSet<Uuid>, HcnError>,
        now: Instant,
    ) {
        for held in self
            .held
            .iter_mut()
            .filter(|held| held.request.sandbox == *sandbox)
        {
            if held.endpoints.as_ref() != Some(found) {
                held.stale = found.clone().unwrap_or_default();
                held.endpoints = Some(found.clone());
            }
        }
        self.track_unlisted(found.iter().flatten(), now);
    }

    fn progress(&self, held: &HeldSandbox, now: Instant) -> Progress {
        let uid = &held.request.sandbox.pod;
        let pod = self.plan.endpoints.get(uid);
        let Some(pod) = pod.filter(|_| self.plan_source == PlanSource::Live) else {
            return Progress::Failing(format!("the agent has no rules for the pod with the UID {uid}"));
        };
        if self.plan.mode_of(pod) != Mode::Enforce || !pod.profile.is_isolated() {
            return Progress::Done;
        }
        let ids = match &held.endpoints {
            None => return Progress::Working,
            Some(Err(error)) => {
                return Progress::NotFound(format!("HNS cannot find the pod's endpoint: {error}"));
            }
            Some(Ok(ids)) => ids,
        };
        let mut is_found = false;
        for id in ids.iter().filter(|id| !self.skipped.contains(id)) {
            let Some(state) = self.states.get(id) else {
                return Progress::NotFound(format!("the pod's HNS endpoint {id} is gone"));
            };
            if held.stale.contains(id) || !state.settled || (state.calls.is_busy() && state.error.is_some()) {
                return Progress::Working;
            }
            let is_open = pod_fault(pod, state, now).is_some_and(|(fault, _)| fault == PodFault::Unenforced);
            if state.owners.contains(uid) && state.error.is_none() && !is_open {
                is_found = true;
            } else if let Some(reason) = failure(state, now) {
                return Progress::Failing(format!("the pod's endpoint is {id}, and {reason}"));
            } else if state.owners.contains(uid) {
                return Progress::Working;
            }
        }
        if is_found {
            Progress::Done
        } else {
            Progress::NotFound("HNS has no endpoint with the pod's address".into())
        }
    }
}
