//! What a plan asks of `domainNames`: which pods learn, and from which resolvers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::address::Family;
use fairlead_model::domain::DomainPattern;
use fairlead_model::mode::Mode;
use fairlead_model::plan::NodePlan;
use fairlead_policy_dns::Pod;

use super::sets::learned_set_name;
use crate::NodeAddresses;
use crate::encode::dns::Selection;

/// An audited pod learns too, and so does one that nothing denies yet, so that enforcing later breaks no client
/// that has cached an answer.
pub(super) fn learning_pods(plan: &NodePlan) -> BTreeMap<Uid, Pod> {
    let mut by_profile = BTreeMap::<_, BTreeSet<DomainPattern>>::new();
    let mut pods = BTreeMap::new();
    for (uid, pod) in &plan.endpoints {
        let patterns = by_profile
            .entry(Arc::as_ptr(&pod.profile))
            .or_insert_with(|| pod.profile.domain_patterns().cloned().collect());
        if !patterns.is_empty() && plan.mode_of(pod) != Mode::Off {
            let addresses = pod.addresses.difference(&plan.node_addresses).copied().collect();
            let patterns = patterns.clone();
            pods.insert(uid.clone(), Pod { addresses, patterns });
        }
    }
    pods
}

pub(super) fn patterns_by_set(pods: &BTreeMap<Uid, Pod>) -> BTreeMap<String, DomainPattern> {
    let patterns: BTreeSet<_> = pods.values().flat_map(|pod| &pod.patterns).collect();
    let sets = |pattern: &DomainPattern| {
        Family::ALL.map(|family| (learned_set_name(pattern, family), pattern.clone()))
    };
    patterns.into_iter().flat_map(sets).collect()
}

pub(super) fn addresses_by_link(plan: &NodePlan) -> BTreeMap<u32, BTreeSet<IpAddr>> {
    let pods = plan.endpoints.values();
    pods.flat_map(|pod| pod.links.iter().map(|link| (*link, pod.addresses.clone())))
        .collect()
}

/// A node-local cache is at any of the node's own addresses that its Node does not report, as for egress rules.
pub(super) fn selection(plan: &NodePlan, pods: &BTreeMap<Uid, Pod>, node: &NodeAddresses) -> Selection {
    let unreported = node.hosts.difference(&plan.node_addresses);
    let caches = unreported.filter(|address| !address.is_loopback() && !plan.node_addresses.is_empty());
    let clients = pods.iter().flat_map(|(uid, pod)| {
        // A pod that is known only from the saved addresses has no namespace yet.
        let namespace = plan
            .endpoints
            .get(uid)
            .map_or_else(Arc::default, |known| known.pod.namespace.clone());
        pod.addresses
            .iter()
            .map(move |address| (*address, namespace.clone()))
    });
    Selection {
        clients: clients.collect(),
        resolvers: plan.resolvers.clone(),
        local_resolvers: caches.chain(&plan.resolvers).copied().collect(),
    }
}
