//! Which pod an endpoint belongs to. Nothing in an endpoint names its pod.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::Uid;
use fairlead_model::plan::NodePlan;
use uuid::Uuid;

use crate::endpoint::Identity;

/// By address; and a pod's further NICs, by the sandbox that they share with its first.
pub(super) fn assign(plan: &NodePlan, endpoints: &[(Uuid, &Identity)]) -> BTreeMap<Uuid, Uid> {
    let pods: BTreeMap<IpAddr, &Uid> = plan
        .endpoints
        .iter()
        .flat_map(|(uid, pod)| pod.addresses.iter().map(move |address| (*address, uid)))
        .collect();
    let by_address =
        |identity: &Identity| identity.addresses.iter().find_map(|address| pods.get(address).copied());
    // A Block on the host's own endpoint would cut the node off.
    let is_the_hosts =
        |identity: &Identity| identity.addresses.iter().any(|a| plan.node_addresses.contains(a));
    let candidates = || endpoints.iter().filter(|(_, identity)| !is_the_hosts(identity));

    let mut sandboxes = BTreeMap::<Uuid, BTreeSet<&Uid>>::new();
    for (sandbox, uid) in candidates().filter_map(|(_, identity)| identity.sandbox.zip(by_address(identity)))
    {
        sandboxes.entry(sandbox).or_default().insert(uid);
    }
    let by_sandbox = |identity: &Identity| {
        sandboxes.get(&identity.sandbox?).filter(|uids| uids.len() == 1)?.first().copied()
    };
    candidates()
        .filter_map(|(id, identity)| {
            Some((*id, by_address(identity).or_else(|| by_sandbox(identity))?.clone()))
        })
        .collect()
}
