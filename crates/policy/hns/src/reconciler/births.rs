//! Pods between the grant of an address and the first look at their endpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::mode::Mode;
use fairlead_model::plan::NodePlan;
use fairlead_model::policy::Direction;
use fairlead_model::{ObjectName, Uid};
use serde_json::Value;
use uuid::Uuid;

use super::slot::{Slot, isolated};
use super::{Authority, EAGER_LISTING, Reconciler};
use crate::acl::Acls;
use crate::birth::{self, Refused};
use crate::compile::compile_over;

/// As long as Azure CNI waits for a call to HNS.
const MAX_BIRTH: Duration = Duration::from_secs(120);
const USUAL_BIRTH: Duration = Duration::from_secs(10);
/// An endpoint that comes without its ACLs is open until it is seen.
const BIRTH_LISTING: Duration = Duration::from_millis(200);
/// Only Azure CNI hears that HNS refused to create an endpoint. We see sandboxes that never get one.
const FAILURES_THAT_MEAN_REJECTION: u32 = 2;

/// A pod whose endpoint came without the ACLs that were handed out for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BornUnprotected {
    pub uid: Uid,
    pub pod: ObjectName,
    pub endpoint: Uuid,
}

#[derive(Debug, Default)]
pub(super) struct Births {
    pending: BTreeMap<Uid, Birth>,
    /// Sandboxes in a row that were handed ACLs, and got no endpoint.
    failures: BTreeMap<Uid, u32>,
    refused: Refused,
    untold: Vec<BornUnprotected>,
}

#[derive(Debug)]
struct Birth {
    addresses: BTreeSet<IpAddr>,
    since: Instant,
    /// Endpoints that were there before, one of which may still have the address. `None` until listed.
    elders: Option<BTreeSet<Uuid>>,
    /// The directions for which a Block was handed out.
    promised: Vec<Direction>,
}

impl Birth {
    fn may_be(&self, endpoint: Uuid) -> bool {
        self.elders
            .as_ref()
            .is_some_and(|elders| !elders.contains(&endpoint))
    }
}

impl Reconciler {
    /// These addresses, which the plan has, were just given to new sandboxes.
    pub fn expect_endpoints(&mut self, fresh: &[IpAddr], now: Instant) {
        let births: Vec<_> = (self.plan.endpoints.iter())
            .map(|(uid, pod)| {
                (
                    uid,
                    fresh
                        .iter()
                        .copied()
                        .filter(|ip| pod.addresses.contains(ip))
                        .collect(),
                )
            })
            .filter(|(_, addresses): &(_, BTreeSet<_>)| !addresses.is_empty())
            .map(|(uid, addresses)| (uid.clone(), self.birth(addresses, Vec::new(), now)))
            .collect();
        for (uid, birth) in births {
            self.births.give_up(&uid);
            self.births.pending.insert(uid, birth);
            self.listing.run_by(now);
        }
    }

    /// The ACL settings to create the pod's endpoint with; none if it is not to be isolated.
    pub fn acls_at_birth(&mut self, uid: &Uid, now: Instant) -> Result<Vec<Value>, String> {
        if self.authority != Authority::Live {
            return Err("the agent has not listed the network policies and this node's pods yet".into());
        }
        let pod = self.plan.endpoints.get(uid);
        let pod = pod.ok_or_else(|| format!("the agent knows no pod with the UID {uid} on this node"))?;
        let is_enforced = pod.profile.is_isolated() && self.plan.mode_of(pod) == Mode::Enforce;
        let promised = isolated(&pod.profile).filter(|_| is_enforced).collect();
        let addresses = match self.births.pending.get(uid) {
            Some(birth) => Some(birth.addresses.clone()),
            // A request that is repeated for a sandbox which has its endpoint.
            None if self.slots.values().any(|slot| slot.owners.contains(uid)) => None,
            None => Some(pod.addresses.clone()),
        };
        if let Some(addresses) = addresses {
            self.births
                .pending
                .insert(uid.clone(), self.birth(addresses, promised, now));
            self.listing.run_by(now + BIRTH_LISTING);
        }
        if !is_enforced {
            return Ok(Vec::new());
        }
        let compiled = compile_over(
            &self.plan,
            &pod.profile,
            &self.options.allow_to_node,
            &Acls::new(),
            &self.retained,
        );
        let wanted = birth::wanted(compiled);
        let failures = self.births.failures.get(uid).copied().unwrap_or_default();
        let (acls, cause) = if failures < FAILURES_THAT_MEAN_REJECTION {
            (
                birth::within_limits(&wanted, &self.births.refused),
                "they are too many, or HNS has refused them",
            )
        } else {
            (
                birth::essentials(&wanted),
                "its last sandboxes got no endpoint, so HNS may be refusing them",
            )
        };
        if acls != wanted {
            tracing::warn!(pod = %pod.pod, cause, "some Allows are left until the pod's endpoint exists");
        }
        Ok(birth::settings(&acls))
    }

    /// Those found since the last call.
    pub fn take_born_unprotected(&mut self) -> Vec<BornUnprotected> {
        std::mem::take(&mut self.births.untold)
    }

    fn birth(&self, addresses: BTreeSet<IpAddr>, promised: Vec<Direction>, now: Instant) -> Birth {
        let known = || self.slots.keys().chain(&self.unread).copied().collect();
        Birth {
            addresses,
            since: now,
            elders: (self.listing.outcome == Some(Ok(()))).then(known),
            promised,
        }
    }
}

impl Births {
    pub fn is_awaited(&self, pod: &Uid) -> bool {
        self.pending.contains_key(pod)
    }

    /// Whether the endpoint is older than the sandbox for which the pod was handed its ACLs.
    pub fn is_predecessor(&self, pod: &Uid, endpoint: Uuid) -> bool {
        self.pending
            .get(pod)
            .is_some_and(|birth| !birth.promised.is_empty() && !birth.may_be(endpoint))
    }

    /// Returns how soon to list again, if an endpoint that needs ACLs is awaited.
    pub fn after_listing(&mut self, ids: &BTreeSet<Uuid>, plan: &NodePlan, now: Instant) -> Option<Duration> {
        for birth in self.pending.values_mut() {
            birth.elders.get_or_insert_with(|| ids.clone());
        }
        let latest = plan
            .enforced()
            .filter_map(|(uid, _)| Some(self.pending.get(uid)?.since))
            .max()?;
        Some(if now < latest + USUAL_BIRTH {
            BIRTH_LISTING
        } else {
            EAGER_LISTING
        })
    }

    pub fn after_read(&mut self, id: Uuid, slot: &Slot, plan: &NodePlan, now: Instant) {
        self.refused.learn(&slot.refusals.negotiator, now);
        let Some((uid, endpoint)) = slot.owners.first().zip(slot.endpoint.as_ref()) else {
            return;
        };
        let Some((birth, pod)) = self.pending.get(uid).zip(plan.endpoints.get(uid)) else {
            return;
        };
        // Only the NIC that has the address is handed ACLs.
        let has_address = endpoint
            .identity
            .addresses
            .iter()
            .any(|address| birth.addresses.contains(address));
        if slot.owners.len() > 1 || !has_address || !birth.may_be(id) {
            return;
        }
        if birth
            .promised
            .iter()
            .any(|direction| !endpoint.is_blocked_by_us(*direction))
        {
            self.untold.push(BornUnprotected {
                uid: uid.clone(),
                pod: pod.pod.clone(),
                endpoint: id,
            });
        }
        self.pending.remove(uid);
        self.failures.remove(uid);
    }

    /// Ends the wait for endpoints that are overdue, or whose address was taken back.
    pub fn expire(&mut self, plan: &NodePlan, now: Instant) {
        let is_over = |(uid, birth): &(&Uid, &Birth)| {
            now >= birth.since + MAX_BIRTH
                || plan
                    .endpoints
                    .get(*uid)
                    .is_none_or(|pod| pod.addresses.is_disjoint(&birth.addresses))
        };
        let over: Vec<_> = self
            .pending
            .iter()
            .filter(is_over)
            .map(|(uid, _)| uid.clone())
            .collect();
        over.iter().for_each(|uid| self.give_up(uid));
        self.failures.retain(|uid, _| plan.endpoints.contains_key(uid));
        self.refused.forget_old(now);
    }

    fn give_up(&mut self, pod: &Uid) {
        if self
            .pending
            .remove(pod)
            .is_some_and(|birth| !birth.promised.is_empty())
        {
            *self.failures.entry(pod.clone()).or_default() += 1;
        }
    }
}
