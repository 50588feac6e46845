//! Reports the state of enforcement, for readiness, metrics and Events.
//!
//! A pod is unenforced if its endpoint is not found, lacks a Block, or may have lost its ACLs, or if
//! kube-proxy runs without direct server return. It is degraded
//! if it was isolated when last read, but a call fails or hangs, an ACL was rejected, or our Block is
//! outranked. An endpoint that fails is reported, and does not hold up readiness.

use std::collections::BTreeMap;
use std::time::Instant;

use fairlead_model::mode::Mode;
use fairlead_model::plan::Endpoint;
use fairlead_model::policy::Direction;
use fairlead_model::report::{PodFault, PodReport};

use super::endpoint_state::{EndpointState, is_protected};
use super::{PlanSource, Reconciler};
use crate::load_balancers::DirectServerReturn;
use crate::{acl, merge};

const MAX_ACLS_SHOWN: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Up to this revision, each pod's rules are read back from HNS or the pod is in `pod_reports`.
    /// Changes of peers alone do not hold it back, since they are gathered on purpose.
    pub revision: u64,
    /// It completes the words "waiting for".
    pub waiting_for: Option<String>,

    pub pod_reports: Vec<PodReport>,
    pub capped_endpoints: usize,
    /// This counts other programs' Allows that outrank one of our Blocks.
    pub foreign_allows: usize,
    /// Some endpoint has a Block of Azure NPM's.
    pub npm_isolates: bool,
}

impl Reconciler {
    pub fn report(&self, now: Instant) -> Report {
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for (id, state) in &self.states {
            let owners = state
                .owners
                .iter()
                .filter(|owner| !self.pending.is_predecessor(owner, *id));
            for owner in owners {
                by_owner.entry(owner).or_default().push(state);
            }
        }
        let discovery_failure = self.discovery_failure(now);
        let dsr_fault = self.dsr_fault(now);
        let pod_reports = self.plan.endpoints.iter().filter_map(|(uid, pod)| {
            let mode = self.plan.mode_of(pod);
            let (fault, message) = match by_owner.get(uid) {
                states if mode != Mode::Enforce => {
                    let reason = states?.iter().find_map(|state| removal_failure(state, now))?;
                    (
                        PodFault::Stale,
                        format!("its mode is {mode}, but our ACLs cannot be removed: {reason}"),
                    )
                }
                // Its containers have not started.
                _ if self.held.iter().any(|held| held.is_of(uid)) => return None,
                Some(states) => states
                    .iter()
                    .filter_map(|state| pod_fault(pod, state, now))
                    .chain(dsr_fault.clone().filter(|_| pod.profile.is_isolated()))
                    .min_by_key(|(fault, _)| *fault)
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
                    None if self.pending.contains(uid) => return None,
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
        let endpoints = self.states.values().filter_map(|state| state.endpoint.as_ref());
        Report {
            revision: self.written_revision,
            waiting_for: self.waiting_for(now),

            pod_reports: pod_reports.collect(),
            capped_endpoints: self.states.values().filter(|state| state.capped).count(),
            npm_isolates: endpoints.clone().any(|endpoint| endpoint.is_isolated_by_npm()),
            foreign_allows: endpoints.flat_map(merge::outranking_allows).count(),
        }
    }

    /// The revision never goes back, because readiness follows it.
    pub(super) fn advance_revision(&mut self, now: Instant) {
        if !self.first_pass_done {
            return;
        }
        let healthy = self.states.values().filter(|state| failure(state, now).is_none());
        let oldest = healthy.filter_map(|state| state.backlog.oldest()).min();
        let written = oldest.map_or(self.plan.revision, |revision| revision.saturating_sub(1));
        self.written_revision = self.written_revision.max(written);
    }

    /// Returns the fault that Services give every isolated pod.
    fn dsr_fault(&self, now: Instant) -> Option<(PodFault, String)> {
        let cause = match (self.dsr, &self.dsr_check.last_result) {
            (Some(DirectServerReturn::Disabled), _) => {
                let message = format!("{}; {}", DirectServerReturn::PROBLEM, DirectServerReturn::REMEDY);
                return Some((PodFault::Unenforced, message));
            }
            (None, Some(Err(error))) => error.to_string(),
            (None, _) if self.dsr_check.calls.is_stuck(now) => "the call does not return".into(),
            _ => return None,
        };
        let message = format!("Services may bypass its ACLs, as HNS cannot read its load balancers: {cause}");
        Some((PodFault::Stale, message))
    }

    /// Returns why there may be an endpoint whose pod we cannot tell.
    fn discovery_failure(&self, now: Instant) -> Option<String> {
        if self.listing.calls.is_stuck(now) {
            return Some("the listing of HNS endpoints does not return".into());
        }
        if let Some(Err(error)) = &self.listing.last_result {
            return Some(format!("HNS cannot list its endpoints: {error}"));
        }
        let mut never_read = self.states.iter().filter(|(_, state)| state.endpoint.is_none());
        let (id, _) = never_read.find(|(_, state)| failure(state, now).is_some())?;
        Some(format!("the HNS endpoint {id} cannot be read"))
    }

    fn waiting_for(&self, now: Instant) -> Option<String> {
        match &self.listing.last_result {
            _ if self.plan_source != PlanSource::Live => Some("a plan".into()),
            _ if self.listing.calls.is_stuck(now) => Some("HNS, which does not answer".into()),
            Some(Err(error)) => Some(format!("HNS, which cannot list its endpoints: {error}")),
            _ if !self.first_pass_done => Some("the first pass over the HNS endpoints".into()),
            _ => None,
        }
    }
}

/// Returns why the endpoint is not being kept up to date.
pub(super) fn failure(state: &EndpointState, now: Instant) -> Option<String> {
    if state.calls.is_stuck(now) {
        Some("a call to HNS does not return".into())
    } else if let Some(error) = &state.error {
        Some(error.to_string())
    } else if state.capped {
        Some("HNS does not keep its ACLs as written; rewrites are capped".into())
    } else {
        None
    }
}

fn removal_failure(state: &EndpointState, now: Instant) -> Option<String> {
    let endpoint = state.endpoint.as_ref()?;
    let wanted = merge::acls_when_not_enforced(endpoint)?;
    if endpoint.ours.is_subset(&wanted) && !endpoint.has_malformed && endpoint.lost.is_empty() {
        return None;
    }
    let is_shared = state.owners.len() > 1 && state.mode == Mode::Enforce && state.settled;
    failure(state, now)
        .or_else(|| is_shared.then(|| "one sandbox has its address and an enforced pod's".into()))
}

pub(super) fn pod_fault(pod: &Endpoint, state: &EndpointState, now: Instant) -> Option<(PodFault, String)> {
    let endpoint = state.endpoint.as_ref()?;
    let failure = failure(state, now);
    let may_be_open =
        |direction| state.may_have_lost_acls(now) || !is_protected(endpoint, &pod.profile, direction);
    if state
        .directions_to_block(&pod.profile)
        .into_iter()
        .any(may_be_open)
    {
        return Some((
            PodFault::Unenforced,
            failure.unwrap_or_else(|| "its ACLs are not yet written".into()),
        ));
    }
    if state.owners.len() > 1
        && Direction::BOTH
            .into_iter()
            .any(|direction| acl::has_policy_block(&endpoint.ours, direction))
    {
        let message = "one sandbox has its address and another pod's, so it gets neither pod's Allows";
        return Some((PodFault::Rejected, message.into()));
    }
    let omitted = &state.rejections.omitted;
    if let Some(error) = &state.rejections.error
        && !omitted.is_empty()
    {
        let more = if omitted.len() > MAX_ACLS_SHOWN {
            "; and more"
        } else {
            ""
        };
        let shown: Vec<_> = omitted
            .iter()
            .take(MAX_ACLS_SHOWN)
            .map(|acl| format!("{:.200}", acl.to_string()))
            .collect();
        let shown = shown.join("; ");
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
