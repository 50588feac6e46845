//! Arranges peers and services into few, short ACLs. An ACL is one list of addresses by one list of ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_dataplane::Service;
use fairlead_model::address::AddressSet;

use super::services::Services;

/// An ACL's other fields are about as long as this many list entries.
const ENTRIES_PER_ACL: usize = 16;

pub(super) type PeersByService = BTreeMap<Service, AddressSet>;

/// Joins the services that have the same peers.
pub(super) fn merge_equal_peers<Peers: Ord + Clone>(
    peers: BTreeMap<Service, Peers>,
) -> Vec<(Service, Peers)> {
    let mut by_peers = BTreeMap::<_, Services>::new();
    for (service, peers) in peers {
        by_peers.entry(peers).or_default().extend([service]);
    }
    let mut merged = Vec::new();
    for (peers, services) in by_peers {
        merged.extend(services.iter().map(|service| (service, peers.clone())));
    }
    merged
}

/// Returns the shorter of two layouts. One has a list of pods for each service, and so repeats a pod that has
/// several. The other groups the pods that have the same services, and so repeats ports.
pub(super) fn of_pods(members: BTreeMap<Service, BTreeSet<IpAddr>>) -> PeersByService {
    let lists = merge_equal_peers(members);
    let mut lists_of_pod = BTreeMap::<IpAddr, Vec<usize>>::new();
    let mut by_service = Vec::new();
    for (index, (_, pods)) in lists.iter().enumerate() {
        for pod in pods {
            lists_of_pod.entry(*pod).or_default().push(index);
        }
        by_service.push((vec![index], pods.iter().copied().collect()));
    }
    let mut by_pod = BTreeMap::<Vec<usize>, AddressSet>::new();
    for (pod, indexes) in lists_of_pod {
        by_pod.entry(indexes).or_default().insert(pod.into());
    }

    let protocol = |index: &usize| lists[*index].0.as_ref().map(|(protocol, _)| *protocol);
    let port_counts: Vec<_> = lists
        .iter()
        .map(|(service, _)| service.as_ref().map_or(0, |(_, ports)| ports.ranges().count()))
        .collect();
    let length = |(indexes, pods): &(Vec<usize>, AddressSet)| {
        let acls = indexes.iter().map(protocol).collect::<BTreeSet<_>>().len();
        let ports: usize = indexes.iter().map(|index| port_counts[*index]).sum();
        acls * (ENTRIES_PER_ACL + pods.cidr_count()) + ports
    };
    let by_pod = Vec::from_iter(by_pod);
    let shorter = std::cmp::min_by_key(by_service, by_pod, |groups| {
        groups.iter().map(length).sum::<usize>()
    });

    let mut peers = PeersByService::new();
    for (indexes, pods) in shorter {
        let mut services = Services::default();
        services.extend(indexes.iter().map(|index| lists[*index].0.clone()));
        for service in services.iter() {
            peers.entry(service).or_default().insert_all(&pods);
        }
    }
    peers
}
