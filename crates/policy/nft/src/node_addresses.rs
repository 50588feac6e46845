//! The node's own IP addresses. The table keeps them in sets, because Azure Linux has no `fib` expression.
//!
//! They are read from the `local` routing table, as `fib` does. Unlike the list of addresses, it also has
//! the prefixes that are local as a whole, and lacks IPv6 addresses that failed duplicate detection.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use fairlead_model::address::AddressSet;
use fairlead_netlink::{NetlinkFamily, Socket, Subscription, route};
use ipnet::IpNet;

use crate::Error;

/// kube-proxy in IPVS mode puts every Service's address on this link.
const IPVS_LINK: &str = "kube-ipvs0";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeAddresses {
    pub(crate) hosts: BTreeSet<IpAddr>,
    /// These prefixes are local as a whole, as 127.0.0.0/8 is.
    pub(crate) prefixes: AddressSet,
    /// The addresses of IPVS Services. They count as the node's only in packets from its own sockets.
    pub(crate) ipvs_services: BTreeSet<IpAddr>,
}

impl NodeAddresses {
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.hosts.contains(&address)
            || self.prefixes.contains(address)
            || self.ipvs_services.contains(&address)
    }
}

impl<T: Into<IpNet>> FromIterator<T> for NodeAddresses {
    fn from_iter<I: IntoIterator<Item = T>>(networks: I) -> Self {
        let mut addresses = Self::default();
        for network in networks.into_iter().map(Into::into) {
            match network {
                // A link-local address is the node's on one link only, and may be a pod's on another.
                IpNet::V6(network) if network.addr().is_unicast_link_local() => {}
                _ if network.prefix_len() == network.max_prefix_len() => {
                    addresses.hosts.insert(network.addr());
                }
                _ => addresses.prefixes.insert(network),
            }
        }
        addresses
    }
}

pub(crate) struct AddressReader(Socket);

impl AddressReader {
    pub fn open() -> Result<Self, Error> {
        let failed = |cause| Error::new("open a routing socket", &cause, None);
        let socket = Socket::open(NetlinkFamily::Route).map_err(failed)?;
        socket.check_strictly().map_err(failed)?;
        Ok(Self(socket))
    }

    pub fn read(&mut self) -> Result<NodeAddresses, Error> {
        self.dump()
            .map_err(|cause| Error::new("list the node's IP addresses", &cause, None))
    }

    fn dump(&mut self) -> io::Result<NodeAddresses> {
        // The link may come or go during the dump, so it is looked up on both sides of it.
        let ipvs_before = route::link_index(&mut self.0, IPVS_LINK)?;
        let mut routes = Vec::new();
        for family in route::FAMILIES {
            routes.extend(route::local_routes(&mut self.0, family)?);
        }
        let ipvs = [ipvs_before, route::link_index(&mut self.0, IPVS_LINK)?];
        let (services, own): (Vec<_>, Vec<_>) = routes
            .into_iter()
            .partition(|route| ipvs.contains(&Some(route.link)));
        let addresses_of = |routes: Vec<route::LocalRoute>| -> NodeAddresses {
            routes
                .into_iter()
                .filter_map(|route| IpNet::new(route.address, route.prefix_length).ok())
                .collect()
        };
        Ok(NodeAddresses {
            ipvs_services: addresses_of(services).hosts,
            ..addresses_of(own)
        })
    }
}

/// Listens for changes to the node's links and IP addresses.
pub(crate) struct AddressMonitor(Subscription);

impl AddressMonitor {
    pub fn open() -> Result<Self, Error> {
        let groups = [
            route::LINKS_GROUP,
            route::IPV4_ROUTES_GROUP,
            route::IPV6_ROUTES_GROUP,
        ];
        Subscription::open_all(NetlinkFamily::Route, &groups)
            .map(Self)
            .map_err(|cause| Error::new("listen for changes to the node's IP addresses", &cause, None))
    }

    /// Blocks until they may have changed, which includes an overflow of the socket.
    pub fn wait(&mut self) -> io::Result<()> {
        self.0
            .wait_for(|message| route::is_link_change(message) || route::is_local_route_change(message))
    }
}
