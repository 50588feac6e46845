//! Finds the isolated pods whose traffic does not pass the node's hooks: those on ipvlan, macvlan or a NIC of
//! their own, and those that [`ports`] finds.
//!
//! The kernel shows a pod's interfaces only if the node has an ID for its namespace, which a pod without a
//! veth may lack. Such a pod is known by the node's route to it, which leads to none of the pods' links.

mod ports;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::address::Family;
use fairlead_model::plan::{Endpoint, NodePlan};
use fairlead_netlink::route::{self, Link};
use fairlead_netlink::{NetlinkFamily, Socket};

use crate::Error;
use crate::pod_network::PodNetwork;

const BYPASSING_KINDS: [&str; 5] = ["ipvlan", "ipvtap", "macvlan", "macvtap", "vlan"];
const LOOPBACK_INDEX: u32 = 1;
/// A new pod's link is found well within this time.
const LINK_GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct PodInterfaces {
    findings: BTreeMap<Uid, Finding>,
    /// These depend on the node's bridges and switches, so each check finds them anew.
    at_ports: BTreeMap<Uid, Error>,
    /// Since when each pod has had no link, while this bridge port may have been its own.
    unlinked_since: BTreeMap<(Uid, u32), Instant>,
}

struct Finding {
    addresses: BTreeSet<IpAddr>,
    links: BTreeSet<u32>,
    bypass: Option<Error>,
}

impl PodInterfaces {
    pub fn bypass(&self, pod: &Uid) -> Option<&Error> {
        let found = self.findings.get(pod).and_then(|found| found.bypass.as_ref());
        found.or_else(|| self.at_ports.get(pod))
    }

    /// Examines the isolated pods. Unless the plan `is_live`, a pod without a link may have gone long ago.
    pub fn check(
        &mut self,
        plan: &NodePlan,
        is_live: bool,
        network: &mut PodNetwork,
        now: Instant,
    ) -> Result<(), Error> {
        // A pod that has lost its links is stopping, and its address is now routed like any stranger's.
        self.findings.retain(|uid, found| {
            plan.endpoints.get(uid).is_some_and(|pod| {
                pod.addresses == found.addresses && (pod.links.is_empty() || pod.links == found.links)
            })
        });
        let pods: Vec<_> = plan
            .enforced()
            .filter(|(_, pod)| !pod.addresses.is_empty() && (is_live || !pod.links.is_empty()))
            .collect();
        if pods.is_empty() {
            *self = Self::default();
            return Ok(());
        }
        let failed = |cause| Error::new("examine the pods' interfaces", &cause, None);
        let mut node = Node::read().map_err(failed)?;
        let unfiltered = if node.links.values().any(Link::is_bridge) {
            network.unfiltered_bridges(Family::V6)?
        } else {
            BTreeMap::new()
        };
        let unclaimed = node.unclaimed_ports(plan);
        let mut at_ports = BTreeMap::new();
        let mut unlinked_since = BTreeMap::new();
        for (uid, pod) in pods {
            if !self.findings.contains_key(uid) {
                let finding = Finding {
                    addresses: pod.addresses.clone(),
                    links: pod.links.clone(),
                    bypass: node.bypass(pod).map_err(failed)?.map(Error::Bypass),
                };
                self.findings.insert(uid.clone(), finding);
            }
            let mut cause =
                ports::foreign_master(pod, &node.links).or_else(|| node.unfiltered_ipv6(pod, &unfiltered));
            if let Some(port) = node.likely_port(pod, &unclaimed) {
                let key = (uid.clone(), port.index);
                let since = self.unlinked_since.get(&key).copied().unwrap_or(now);
                unlinked_since.insert(key, since);
                if now >= since + LINK_GRACE {
                    cause = Some(format!(
                        "its bridge port cannot be identified (it may be {}), so its source addresses and \
                         link-local traffic are not checked; restart it with the CNI plugin installed",
                        port.name
                    ));
                }
            }
            at_ports.extend(cause.map(|cause| (uid.clone(), Error::Bypass(cause))));
        }
        self.at_ports = at_ports;
        self.unlinked_since = unlinked_since;
        Ok(())
    }
}

struct Node {
    socket: Socket,
    links: BTreeMap<u32, Link>,
    /// These are the IDs of the namespaces to which no veth leads.
    unlinked_namespaces: BTreeSet<i32>,
    /// The addresses in each namespace that has been listed, with their interfaces.
    addresses: BTreeMap<i32, BTreeMap<IpAddr, u32>>,
}

impl Node {
    fn read() -> io::Result<Self> {
        let mut socket = Socket::open(NetlinkFamily::Route)?;
        socket.check_strictly()?;
        let links = route::links(&mut socket)?;
        let mut unlinked_namespaces = route::namespace_ids(&mut socket)?;
        for id in links.iter().filter_map(|link| link.peer_namespace) {
            unlinked_namespaces.remove(&id);
        }
        Ok(Self {
            socket,
            links: links.into_iter().map(|link| (link.index, link)).collect(),
            unlinked_namespaces,
            addresses: BTreeMap::new(),
        })
    }

    fn bypass(&mut self, pod: &Endpoint) -> io::Result<Option<String>> {
        let namespaces = if pod.links.is_empty() {
            self.unlinked_namespaces.clone()
        } else {
            let links = pod.links.iter().filter_map(|index| self.links.get(index));
            links.filter_map(|link| link.peer_namespace).collect()
        };
        for address in &pod.addresses {
            if let Some(kind) = namespaces
                .iter()
                .find_map(|id| self.bypassing_kind(*id, *address))
            {
                return Ok(Some(format!(
                    "its address {address} is on a {kind} interface, whose traffic bypasses the node's nftables hooks"
                )));
            }
            if pod.links.is_empty()
                && let Some(link) = self.foreign_route(*address)?
            {
                return Ok(Some(format!(
                    "the node reaches its address {address} through {link} and not through a veth, as with ipvlan, \
                     macvlan or a delegated NIC, whose traffic bypasses the node's nftables hooks"
                )));
            }
        }
        Ok(None)
    }

    /// A namespace can go at any moment, so one that cannot be read counts as empty.
    fn addresses_in(&mut self, namespace: i32) -> &BTreeMap<IpAddr, u32> {
        self.addresses.entry(namespace).or_insert_with(|| {
            let held = route::namespace_addresses(&mut self.socket, namespace);
            held.into_iter().flatten().collect()
        })
    }

    fn bypassing_kind(&mut self, namespace: i32, address: IpAddr) -> Option<String> {
        let index = *self
            .addresses_in(namespace)
            .get(&address)
            .filter(|index| **index != LOOPBACK_INDEX)?;
        match route::link(&mut self.socket, Some(namespace), index)?.kind {
            Some(kind) => Some(kind).filter(|kind| BYPASSING_KINDS.contains(&kind.as_str())),
            None => Some("physical".into()),
        }
    }

    /// Returns the name of the link by which the node reaches an address, unless pods can be behind it.
    fn foreign_route(&mut self, address: IpAddr) -> io::Result<Option<String>> {
        let route = route::route_to(&mut self.socket, address);
        let Some(link) = route.and_then(|route| self.links.get(&route.link)) else {
            return Ok(None);
        };
        let leads_to_pods = match link.kind.as_deref() {
            Some("bridge") => route.is_some_and(|route| !route.has_gateway),
            Some("tun") => true,
            _ => link.is_paired() && !route::is_uplink(&mut self.socket, link.index)?,
        };
        Ok((!leads_to_pods).then(|| link.name.clone()))
    }
}
