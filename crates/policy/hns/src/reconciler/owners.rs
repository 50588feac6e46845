//! Matches endpoints to pods. Nothing in an endpoint names its pod.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::Uid;
use fairlead_model::plan::NodePlan;
use uuid::Uuid;

use crate::endpoint::Identity;

/// Returns the pods that each endpoint may belong to. There is more than one only if we cannot tell.
///
/// Endpoints are matched by IP address, and the NICs of one sandbox go together. Addresses are unique only
/// within a network, so a secondary NIC can have the address of another pod.
pub(super) fn assign(plan: &NodePlan, endpoints: &[(Uuid, &Identity)]) -> BTreeMap<Uuid, BTreeSet<Uid>> {
    let pods: BTreeMap<IpAddr, &Uid> = plan
        .endpoints
        .iter()
        .flat_map(|(uid, pod)| pod.addresses.iter().map(move |address| (*address, uid)))
        .collect();
    let by_address = |identity: &Identity| {
        identity
            .addresses
            .iter()
            .find_map(|address| pods.get(address).copied())
    };
    // A Block on the host's own endpoint would cut the node off.
    let is_the_hosts =
        |identity: &Identity| identity.addresses.iter().any(|a| plan.node_addresses.contains(a));
    let candidates = || endpoints.iter().filter(|(_, identity)| !is_the_hosts(identity));

    let mut sandboxes = BTreeMap::<Uuid, BTreeSet<&Uid>>::new();
    for (sandbox, uid) in candidates().filter_map(|(_, identity)| identity.sandbox.zip(by_address(identity)))
    {
        sandboxes.entry(sandbox).or_default().insert(uid);
    }
    // A pod that has a sandbox to itself is not in another.
    let matched: BTreeSet<_> = sandboxes
        .values()
        .filter(|uids| uids.len() == 1)
        .flatten()
        .copied()
        .collect();
    for uids in sandboxes.values_mut().filter(|uids| !uids.is_subset(&matched)) {
        uids.retain(|uid| !matched.contains(uid));
    }
    let owners = |identity: &Identity| match identity.sandbox.and_then(|sandbox| sandboxes.get(&sandbox)) {
        Some(uids) => uids.iter().copied().cloned().collect(),
        None => by_address(identity).into_iter().cloned().collect(),
    };
    candidates()
        .map(|(id, identity)| (*id, owners(identity)))
        .collect()
}
