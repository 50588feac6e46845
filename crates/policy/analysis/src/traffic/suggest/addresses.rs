//! Turns the addresses in flows into `ipBlock` peers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::dns;
use ipnet::IpNet;

use super::Peer;
use crate::traffic::{Place, Resolver};

/// More clients than this on one port are taken to be a few of many.
const MAX_LISTED_CLIENTS: usize = 16;
const LINK_LOCAL: IpNet = v4([169, 254], 16);
const PRIVATE_RANGES: [IpNet; 5] = [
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
    /// Says how the blocks go beyond the recorded addresses.
    pub widening: Option<String>,
}

impl Group {
    fn listing(addresses: &AddressSet, comment: &str) -> Self {
        let block = |cidr| Peer::Block {
            cidr,
            except: Vec::new(),
        };
        Self {
            blocks: addresses.cidrs().map(block).collect(),
            comment: comment.into(),
            widening: None,
        }
    }
}

/// Returns the peers for one address. A client may be sent to any API server, and a pod may move to any node.
pub(super) fn of_host(resolver: &Resolver<'_>, address: IpAddr, place: &Place, port: u16) -> Group {
    let mut addresses = AddressSet::from_iter([address]);
    let is_alike = |other: &&IpAddr| range_of(**other) == range_of(address);
    let api_servers = resolver.view.inventory.endpoint_slices.iter().filter(|slice| {
        (&*slice.service.namespace, &*slice.service.name) == ("default", "kubernetes")
            && slice.ports.iter().any(|(.., number)| *number == port)
    });
    let api_servers: AddressSet = api_servers.flat_map(|slice| &slice.addresses).copied().collect();
    if api_servers.contains(address) {
        return Group::listing(&api_servers, "the API server");
    }
    match place {
        Place::Outside(name) => Group::listing(&addresses, name.as_deref().unwrap_or_default()),
        // The rule for the DNS pods covers the cache here. Other engines need its address, if that is a fixed one.
        Place::OwnNode if !LINK_LOCAL.contains(&address) && resolver.view.pods().any(dns::is_server) => {
            Group::listing(&AddressSet::default(), "")
        }
        Place::OwnNode => Group::listing(&addresses, "the node-local DNS cache"),
        Place::Node(_) => {
            let of_nodes = resolver.nodes.iter().flat_map(|node| &node.addresses);
            addresses.insert_all(&of_nodes.filter(is_alike).copied().collect());
            Group {
                widening: Some(
                    "every node's address, since pods move; if nodes come and go, put their subnet there"
                        .into(),
                ),
                ..Group::listing(&addresses, "a node, or a pod on its network")
            }
        }
    }
}

/// Returns the peers for the outside clients of one port.
pub(super) fn of_clients(resolver: &Resolver<'_>, clients: &BTreeSet<IpAddr>) -> Vec<Group> {
    let mut by_range = BTreeMap::<_, Vec<_>>::new();
    for client in clients {
        by_range.entry(range_of(*client)).or_default().push(*client);
    }
    let group = |(range, clients): (IpNet, Vec<IpAddr>)| {
        if clients.len() <= MAX_LISTED_CLIENTS {
            return Group::listing(&clients.into_iter().collect(), "");
        }
        // An ipBlock matches pods too.
        let mut except = resolver.pod_cidrs.clone();
        let (cidr, described) = if range.prefix_len() == 0 {
            except.insert_all(&PRIVATE_RANGES.into_iter().collect());
            (range, "every public address".into())
        } else {
            let cidr = covering(&clients).unwrap_or(range);
            (cidr, format!("all of {cidr}"))
        };
        let except = except.intersection(&AddressSet::from_iter([cidr]));
        let is_covered = |address: &IpAddr| cidr.contains(address) && !except.contains(*address);
        let has_pods = resolver
            .view
            .pods()
            .any(|pod| !pod.host_network && pod.addresses.iter().any(is_covered));
        let pods = if has_pods { ", which includes pods" } else { "" };
        Group {
            comment: format!("{} clients were seen", clients.len()),
            widening: Some(format!(
                "{described}{pods}, since it had {} clients there",
                clients.len()
            )),
            blocks: vec![Peer::Block {
                cidr,
                except: except.cidrs().collect(),
            }],
        }
    };
    by_range.into_iter().map(group).collect()
}

/// Returns the private range that has the address, or else its whole family.
fn range_of(address: IpAddr) -> IpNet {
    let private = PRIVATE_RANGES.into_iter().find(|range| range.contains(&address));
    private.unwrap_or(match Family::of(address) {
        Family::V4 => v4([0, 0], 0),
        Family::V6 => IpNet::new_assert(Ipv6Addr::UNSPECIFIED.into(), 0),
    })
}

/// Returns the smallest CIDR that has all of these sorted addresses.
fn covering(addresses: &[IpAddr]) -> Option<IpNet> {
    let last = addresses.last()?;
    std::iter::successors(Some(IpNet::from(*addresses.first()?)), IpNet::supernet)
        .find(|cidr| cidr.contains(last))
}
