//! Turns the addresses in flows into `ipBlock` peers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::ObjectName;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::dns;
use ipnet::IpNet;

use super::Peer;
use crate::explain::is_usual_cache_address;
use crate::traffic::ends::gateway_addresses;
use crate::traffic::{Place, Resolver};

pub(super) const PRIVATE_RANGES: [IpNet; 5] = [
    v4([10, 0], 8),
    v4([100, 64], 10),
    v4([172, 16], 12),
    v4([192, 168], 16),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0)), 7),
];

const fn v4([a, b]: [u8; 2], length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, 0, 0)), length)
}

/// Addresses that belong together, with a comment that says what they are.
pub(super) struct Group {
    pub blocks: Vec<Peer>,
    pub comment: String,
    /// Says how the blocks differ from the recorded addresses.
    pub widening: Option<String>,
}

impl Group {
    pub fn listing(addresses: impl IntoIterator<Item = IpAddr>, comment: &str) -> Self {
        let block = |cidr| Peer::Block {
            cidr,
            except: Vec::new(),
        };
        Self {
            blocks: AddressSet::from_iter(addresses).cidrs().map(block).collect(),
            comment: comment.into(),
            widening: None,
        }
    }
}

pub(super) struct Addresses<'a> {
    pub resolver: &'a Resolver<'a>,
    api_servers: BTreeSet<IpAddr>,
    api_ports: BTreeSet<u16>,
    /// The nodes' addresses, in groups of which each node has one: internal, external, or a tunnel's.
    pub node_groups: Vec<BTreeSet<IpAddr>>,
    has_dns_pods: bool,
}

impl<'a> Addresses<'a> {
    pub fn new(resolver: &'a Resolver<'a>) -> Self {
        let api = ObjectName::new("default", "kubernetes");
        let slices = resolver.view.inventory.endpoint_slices.iter();
        let slices = slices.filter(|slice| slice.service == api);
        let mut node_groups = BTreeMap::<_, BTreeSet<_>>::new();
        for node in resolver.nodes {
            let reported = node.addresses.iter().map(|address| (None, *address));
            let gateways = (node.pod_cidrs.iter())
                .flat_map(|cidr| [Some(0), Some(1)].into_iter().zip(gateway_addresses(cidr)))
                .filter(|(_, address)| !resolver.pods_by_address.contains_key(address));
            for (offset, address) in reported.chain(gateways) {
                let group = (offset, !is_private(address), Family::of(address));
                node_groups.entry(group).or_default().insert(address);
            }
        }
        Self {
            resolver,
            api_servers: slices
                .clone()
                .flat_map(|slice| &slice.addresses)
                .copied()
                .collect(),
            api_ports: slices
                .flat_map(|slice| &slice.ports)
                .map(|(.., number)| *number)
                .collect(),
            node_groups: node_groups.into_values().collect(),
            has_dns_pods: resolver.view.pods().any(dns::is_server),
        }
    }

    pub fn is_api_server(&self, address: IpAddr) -> bool {
        self.api_servers.contains(&address)
    }

    /// A client may be sent to any API server, and any of them may call a webhook.
    pub fn of_api_servers(&self) -> Group {
        Group::listing(self.api_servers.iter().copied(), "the API server")
    }

    /// Returns the peers for one server, or `None` for a node, which [`Self::of_nodes`] covers.
    pub fn of_server(&self, address: IpAddr, place: &Place, port: u16) -> Option<Group> {
        if self.is_api_server(address) && self.api_ports.contains(&port) {
            return Some(self.of_api_servers());
        }
        Some(match place {
            Place::Outside(name) => Group::listing([address], name.as_deref().unwrap_or_default()),
            // The rule for the DNS pods covers the cache here. Other engines need its address, if that is a fixed one.
            Place::OwnNode if self.has_dns_pods && !is_usual_cache_address(address) => Group::listing([], ""),
            Place::OwnNode => Group::listing([address], "the node-local DNS cache"),
            Place::Node(_) => return None,
        })
    }

    /// Returns these addresses of nodes, and the like addresses of all the others, since pods move.
    pub fn of_nodes(&self, recorded: &BTreeSet<IpAddr>) -> Group {
        let alike = self
            .node_groups
            .iter()
            .filter(|group| !group.is_disjoint(recorded));
        let mut addresses: BTreeSet<_> = alike.flatten().copied().collect();
        // A node that is gone had its address in the same range as those that replaced it.
        let gone = recorded
            .difference(&addresses)
            .filter(|address| !self.resolver.pod_cidrs.contains(**address));
        let ranges: BTreeSet<_> = gone.map(|address| range_of(*address)).collect();
        let reported = self.resolver.nodes.iter().flat_map(|node| &node.addresses);
        addresses.extend(reported.filter(|address| ranges.contains(&range_of(**address))));
        let widening = if addresses.is_empty() {
            "only the recorded nodes, since the input shows no others; put the nodes' subnet there"
        } else {
            "every node's address, since pods move; if nodes come and go, put their subnet there"
        };
        addresses.extend(recorded);
        Group {
            widening: Some(widening.into()),
            ..Group::listing(addresses, "a node, or a pod on its network")
        }
    }
}

pub(super) fn is_private(address: IpAddr) -> bool {
    range_of(address).prefix_len() > 0
}

/// Returns the private range that has the address, or else its whole family.
pub(super) fn range_of(address: IpAddr) -> IpNet {
    let private = PRIVATE_RANGES.into_iter().find(|range| range.contains(&address));
    private.unwrap_or(everything(Family::of(address)))
}

pub(super) fn everything(family: Family) -> IpNet {
    match family {
        Family::V4 => v4([0, 0], 0),
        Family::V6 => IpNet::new_assert(Ipv6Addr::UNSPECIFIED.into(), 0),
    }
}
