//! Tracks each new sandbox from the allocation of its IP address until its endpoint is first read.
//!
//! The pod's initial ACLs are handed out in that time. Endpoints are listed more often meanwhile, because one
//! that is created without its ACLs is open until we find it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::mode::Mode;
use fairlead_model::plan::NodePlan;
use fairlead_model::policy::ByDirection;
use fairlead_model::report::RulesUnavailable;
use fairlead_model::{ObjectName, Uid};
use serde_json::Value;
use uuid::Uuid;

use super::endpoint_state::EndpointState;
use super::{FAST_LIST_INTERVAL, PlanSource, Reconciler};
use crate::acl::Acls;
use crate::compile::{Compiler, Installed};
use crate::degrade;
use crate::initial_acls::{self, RejectionCache};

/// Azure CNI waits this long for a call to HNS.
const CREATION_TIMEOUT: Duration = Duration::from_secs(120);
const USUAL_CREATION_TIME: Duration = Duration::from_secs(10);
/// Endpoints are listed this often for [`USUAL_CREATION_TIME`] after an address is allocated.
const CREATION_LIST_INTERVAL: Duration = Duration::from_millis(200);
/// Only Azure CNI learns that HNS refused to create an endpoint. We see sandboxes that never get one.
const FAILURES_THAT_MEAN_REJECTION: u32 = 2;

/// A pod whose endpoint was created without its initial ACLs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnprotectedStart {
    pub uid: Uid,
    pub pod: ObjectName,
    pub endpoint: Uuid,
}

#[derive(Debug, Default)]
pub(super) struct PendingEndpoints {
    by_pod: BTreeMap<Uid, PendingEndpoint>,
    /// This counts each pod's sandboxes in a row that were given ACLs and got no endpoint.
    failures: BTreeMap<Uid, u32>,
    rejections: RejectionCache,
    unreported: Vec<UnprotectedStart>,
}

#[derive(Debug)]
struct PendingEndpoint {
    addresses: BTreeSet<IpAddr>,
    since: Instant,
    /// These endpoints already existed, and one may still have the address. It is `None` until a listing.
    older_endpoints: Option<BTreeSet<Uuid>>,
    /// These are the Blocks among its initial ACLs.
    blocks: Acls,
}

impl PendingEndpoint {
    fn may_be(&self, endpoint: Uuid) -> bool {
        self.older_endpoints
            .as_ref()
            .is_some_and(|older| !older.contains(&endpoint))
    }
}

impl Reconciler {
    /// Notes that these addresses, which the plan already has, were just given to new sandboxes.
    pub fn expect_endpoints(&mut self, fresh: &[IpAddr], now: Instant) {
        let fresh: BTreeSet<_> = fresh.iter().copied().collect();
        for (uid, pod) in &self.plan.endpoints {
            let addresses = &fresh & &pod.addresses;
            if !addresses.is_empty() {
                let endpoint = self.pending_endpoint(addresses, Acls::new(), now);
                self.pending.give_up(uid);
                self.pending.by_pod.insert(uid.clone(), endpoint);
                self.listing.run_by(now);
            }
        }
    }

    /// Returns the ACL settings to create the pod's endpoint with. A pod that is not enforced gets none.
    pub fn initial_acls(&mut self, uid: &Uid, now: Instant) -> Result<Vec<Value>, RulesUnavailable> {
        if self.plan_source != PlanSource::Live {
            let reason = "the agent has not listed the network policies and this node's pods yet";
            return Err(RulesUnavailable(reason.into()));
        }
        let Some(pod) = self.plan.endpoints.get(uid) else {
            let reason = format!("the agent knows no pod with the UID {uid} on this node");
            return Err(RulesUnavailable(reason));
        };
        let mut acls = Acls::new();
        if self.plan.mode_of(pod) == Mode::Enforce {
            let compiler = Compiler {
                plan: &self.plan,
                retained: &self.retained,
                allow_to_node: &self.options.allow_to_node,
            };
            // The endpoint's other ACLs are not known yet, and they may include CNS's default deny.
            let allows_by_default = ByDirection::from_fn(|_| false);
            acls = compiler.compile(&pod.profile, Installed::NOTHING, &allows_by_default);
        }
        if !acls.is_empty() {
            acls = self
                .pending
                .safe_payload(uid, &pod.pod, &initial_acls::with_fallback(acls));
        }

        let addresses = match self.pending.by_pod.get(uid) {
            Some(pending) => Some(pending.addresses.clone()),
            // The request is a repeat, for a sandbox that already has its endpoint.
            None if self.states.values().any(|state| state.owners.contains(uid)) => None,
            None => Some(pod.addresses.clone()),
        };
        if let Some(addresses) = addresses {
            let blocks = acls.iter().filter(|acl| acl.purpose.blocks()).cloned().collect();
            let endpoint = self.pending_endpoint(addresses, blocks, now);
            self.pending.by_pod.insert(uid.clone(), endpoint);
            self.listing.run_by(now + CREATION_LIST_INTERVAL);
        }
        Ok(initial_acls::settings(&acls))
    }

    /// Returns those that were found since the last call.
    pub fn take_unprotected_starts(&mut self) -> Vec<UnprotectedStart> {
        std::mem::take(&mut self.pending.unreported)
    }

    fn pending_endpoint(&self, addresses: BTreeSet<IpAddr>, blocks: Acls, now: Instant) -> PendingEndpoint {
        let has_listed = self.listing.last_result == Some(Ok(()));
        let known = self.states.keys().chain(&self.unread).copied();
        PendingEndpoint {
            addresses,
            since: now,
            older_endpoints: has_listed.then(|| known.collect()),
            blocks,
        }
    }
}

impl PendingEndpoints {
    pub fn contains(&self, pod: &Uid) -> bool {
        self.by_pod.contains_key(pod)
    }

    pub fn forget(&mut self, pod: &Uid) {
        self.by_pod.remove(pod);
        self.failures.remove(pod);
    }

    /// Returns whether the endpoint is older than the sandbox for which the pod was given its initial ACLs.
    pub fn is_predecessor(&self, pod: &Uid, endpoint: Uuid) -> bool {
        self.by_pod
            .get(pod)
            .is_some_and(|pending| !pending.blocks.is_empty() && !pending.may_be(endpoint))
    }

    /// Returns how soon to list again, if an endpoint that needs ACLs is pending.
    pub fn after_listing(&mut self, ids: &BTreeSet<Uuid>, plan: &NodePlan, now: Instant) -> Option<Duration> {
        for pending in self.by_pod.values_mut() {
            pending.older_endpoints.get_or_insert_with(|| ids.clone());
        }
        let latest = plan
            .enforced()
            .filter_map(|(uid, _)| Some(self.by_pod.get(uid)?.since))
            .max()?;
        Some(if now < latest + USUAL_CREATION_TIME {
            CREATION_LIST_INTERVAL
        } else {
            FAST_LIST_INTERVAL
        })
    }

    pub fn after_read(&mut self, id: Uuid, state: &EndpointState, plan: &NodePlan, now: Instant) {
        if state.rejections.is_settled() {
            self.rejections
                .record(&state.rejections.step, &state.rejections.omitted, now);
        }
        let Some((uid, endpoint)) = state.owners.first().zip(state.endpoint.as_ref()) else {
            return;
        };
        let Some((pending, pod)) = self.by_pod.get(uid).zip(plan.endpoints.get(uid)) else {
            return;
        };
        // Only the NIC that has the address gets initial ACLs.
        let has_address = endpoint
            .identity
            .addresses
            .iter()
            .any(|address| pending.addresses.contains(address));
        if state.owners.len() > 1 || !has_address || !pending.may_be(id) {
            return;
        }
        if !pending.blocks.is_subset(&endpoint.ours) {
            self.unreported.push(UnprotectedStart {
                uid: uid.clone(),
                pod: pod.pod.clone(),
                endpoint: id,
            });
        }
        self.forget(uid);
    }

    /// Stops waiting for endpoints that are overdue, or whose address was released.
    pub fn expire(&mut self, plan: &NodePlan, now: Instant) {
        let mut expired = Vec::new();
        for (uid, pending) in &self.by_pod {
            let is_released = plan
                .endpoints
                .get(uid)
                .is_none_or(|pod| pod.addresses.is_disjoint(&pending.addresses));
            if is_released || now >= pending.since + CREATION_TIMEOUT {
                expired.push(uid.clone());
            }
        }
        for uid in &expired {
            self.give_up(uid);
        }
        self.failures.retain(|uid, _| plan.endpoints.contains_key(uid));
        self.rejections.expire(now);
    }

    /// Returns as much of `wanted` as HNS is likely to create an endpoint with.
    fn safe_payload(&self, uid: &Uid, pod: &ObjectName, wanted: &Acls) -> Acls {
        let failures = self.failures.get(uid).copied().unwrap_or_default();
        let acls;
        let cause;
        if failures < FAILURES_THAT_MEAN_REJECTION {
            acls = initial_acls::within_limits(wanted, &self.rejections);
            cause = "they are too many, or HNS has refused them";
        } else {
            acls = degrade::blocks_only(wanted);
            cause = "its last sandboxes got no endpoint, so HNS may be refusing them";
        }
        if acls != *wanted {
            tracing::warn!(%pod, cause, "some Allows are left until the pod's endpoint exists");
        }
        acls
    }

    fn give_up(&mut self, pod: &Uid) {
        if self
            .by_pod
            .remove(pod)
            .is_some_and(|pending| !pending.blocks.is_empty())
        {
            *self.failures.entry(pod.clone()).or_default() += 1;
        }
    }
}
