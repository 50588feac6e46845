//! Finds the pods whose veth is a port of a bridge or switch at which some of their traffic is not filtered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::plan::{Endpoint, NodePlan};
use fairlead_netlink::route::{self, Link};

use super::Node;
use crate::pod_network::Bypass;

const FILTERED_MASTERS: [&str; 2] = ["bridge", "vrf"];

/// Open vSwitch, for one, forwards between its ports with no netfilter hook.
pub(super) fn foreign_master(pod: &Endpoint, links: &BTreeMap<u32, Link>) -> Option<String> {
    pod.links.iter().find_map(|index| {
        let master = links.get(&links.get(index)?.master?)?;
        let kind = master
            .kind
            .as_deref()
            .filter(|kind| !FILTERED_MASTERS.contains(kind))?;
        Some(format!(
            "its link is a port of {} ({kind}), whose traffic bypasses the node's nftables hooks",
            master.name
        ))
    })
}

impl Node {
    /// Even an IPv4 pod has a link-local IPv6 address, unless IPv6 is disabled.
    pub(super) fn unfiltered_ipv6(
        &mut self,
        pod: &Endpoint,
        bridges: &BTreeMap<u32, Bypass>,
    ) -> Option<String> {
        pod.links.iter().find_map(|index| {
            let link = self.links.get(index)?;
            let bypass = bridges.get(&link.master?)?;
            let held = self.peer_addresses(&link.clone());
            held.iter()
                .any(IpAddr::is_ipv6)
                .then(|| format!("IPv6 link-local {}; {}", bypass.cause(), bypass.remedy()))
        })
    }

    /// Returns the bridges' ports that lead to another namespace, and are no pod's link.
    pub(super) fn unclaimed_ports(&self, plan: &NodePlan) -> Vec<Link> {
        let claimed: BTreeSet<_> = plan.endpoints.values().flat_map(|pod| &pod.links).collect();
        let is_bridged = |link: &Link| {
            link.master
                .and_then(|master| self.links.get(&master))
                .is_some_and(Link::is_bridge)
        };
        let veths = self
            .links
            .values()
            .filter(|link| link.is_paired() && link.peer_namespace.is_some());
        veths
            .filter(|link| is_bridged(link) && !claimed.contains(&link.index))
            .cloned()
            .collect()
    }

    /// Returns a port that may belong to a pod without a link: one that leads to its address or, as under
    /// gVisor, to none. Without such a port, the pod has no sandbox on the bridge.
    pub(super) fn likely_port<'a>(&mut self, pod: &Endpoint, unclaimed: &'a [Link]) -> Option<&'a Link> {
        if !pod.links.is_empty() || unclaimed.is_empty() {
            return None;
        }
        let is_link_local =
            |address: &IpAddr| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
        pod.addresses.iter().find_map(|address| {
            let route = route::route_to(&mut self.socket, *address).filter(|route| !route.has_gateway)?;
            let mut ports = unclaimed.iter().filter(|port| port.master == Some(route.link));
            ports.find(|port| {
                let held = self.peer_addresses(port);
                held.contains(address) || held.iter().all(is_link_local)
            })
        })
    }

    fn peer_addresses(&mut self, link: &Link) -> Vec<IpAddr> {
        let Some(namespace) = link.peer_namespace else {
            return Vec::new();
        };
        let held = self.addresses_in(namespace).iter();
        held.filter(|(_, index)| link.peer == Some(**index))
            .map(|(address, _)| *address)
            .collect()
    }
}
