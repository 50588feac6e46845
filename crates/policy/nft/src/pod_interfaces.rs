//! Finds the isolated pods whose traffic does not pass the node's hooks: those on ipvlan, macvlan or a NIC of
//! their own.
//!
//! The kernel shows a pod's interfaces only if the node has an ID for its namespace, which a pod without a
//! veth may lack. Such a pod is known by the node's route to it, which leads to none of the pods' links.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use fairlead_model::Uid;
use fairlead_model::plan::{Endpoint, NodePlan};
use fairlead_netlink::route::{self, Link};
use fairlead_netlink::{NetlinkFamily, Socket};

use crate::Error;

const BYPASSING_KINDS: [&str; 5] = ["ipvlan", "ipvtap", "macvlan", "macvtap", "vlan"];
const LOOPBACK_INDEX: u32 = 1;

#[derive(Default)]
pub(crate) struct PodInterfaces(BTreeMap<Uid, Finding>);

struct Finding {
    addresses: BTreeSet<IpAddr>,
    links: BTreeSet<u32>,
    bypass: Option<Error>,
}

impl PodInterfaces {
    pub fn bypass(&self, pod: &Uid) -> Option<&Error> {
        self.0.get(pod)?.bypass.as_ref()
    }

    /// Examines each isolated pod that is new or has changed.
    pub fn check(&mut self, plan: &NodePlan) -> Result<(), Error> {
        // A pod that has lost its links is stopping, and its address is now routed like any stranger's.
        self.0.retain(|uid, found| {
            plan.endpoints.get(uid).is_some_and(|pod| {
                pod.addresses == found.addresses && (pod.links.is_empty() || pod.links == found.links)
            })
        });
        let new: Vec<_> = plan
            .enforced()
            .filter(|(uid, pod)| !pod.addresses.is_empty() && !self.0.contains_key(*uid))
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        let failed = |cause| Error::new("examine the pods' interfaces", &cause, None);
        let mut node = Node::read().map_err(failed)?;
        for (uid, pod) in new {
            let finding = Finding {
                addresses: pod.addresses.clone(),
                links: pod.links.clone(),
                bypass: node.bypass(pod).map_err(failed)?.map(Error::Bypass),
            };
            self.0.insert(uid.clone(), finding);
        }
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
    fn bypassing_kind(&mut self, namespace: i32, address: IpAddr) -> Option<String> {
        let addresses = self.addresses.entry(namespace).or_insert_with(|| {
            let held = route::namespace_addresses(&mut self.socket, namespace);
            held.into_iter().flatten().collect()
        });
        let index = *addresses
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
