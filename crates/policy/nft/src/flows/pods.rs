//! The local pods' addresses and links, for the thread that reads the log.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::plan::NodePlan;

#[derive(Debug, Default)]
pub(super) struct LocalPods {
    pub addresses: BTreeSet<IpAddr>,
    by_link: BTreeMap<u32, BTreeSet<IpAddr>>,
}

impl LocalPods {
    pub fn of(plan: &NodePlan) -> Self {
        let mut pods = Self::default();
        for pod in plan.endpoints.values() {
            pods.addresses.extend(&pod.addresses);
            (pods.by_link).extend(pod.links.iter().map(|link| (*link, pod.addresses.clone())));
        }
        pods
    }

    /// Returns an address of the pod that a packet was for, which a multicast or link-local one does not tell.
    pub fn receiver(&self, link: u32, destination: IpAddr) -> Option<IpAddr> {
        let addresses = self.by_link.get(&link)?.iter().copied();
        addresses.max_by_key(|own| (*own == destination, own.is_ipv4() == destination.is_ipv4()))
    }
}
