//! Links, routes, addresses and namespace IDs, as far as they tell of sandboxes and of the node.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Message, Request, Socket, flags};

pub const IPV4: u8 = 2;
pub const IPV6: u8 = 10;
pub const FAMILIES: [u8; 2] = [IPV4, IPV6];
pub const LINKS_GROUP: u32 = 1;
pub const IPV4_ROUTES_GROUP: u32 = 7;
pub const IPV6_ROUTES_GROUP: u32 = 11;
pub const DELETE_ROUTE: u16 = 25;
/// The kernel removes both ends of these with the sandbox. A bridge, say, comes and goes by itself.
const PAIRED_KINDS: [&str; 2] = ["veth", "netkit"];

const ENODEV: i32 = 19;
/// The headers of links and of addresses both have the interface index here.
const INDEX_OFFSET: usize = 4;

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const RTM_GETLINK: u16 = 18;
/// This is the size of `struct ifinfomsg`.
pub const LINK_HEADER: usize = 16;
const IFLA_IFNAME: u16 = 3;
const IFLA_LINK: u16 = 5;
const IFLA_LINKINFO: u16 = 18;
const IFLA_EXT_MASK: u16 = 29;
const IFLA_LINK_NETNSID: u16 = 37;
const IFLA_INFO_KIND: u16 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 8;

const RTM_GETADDR: u16 = 22;
/// This is the size of `struct ifaddrmsg`.
const ADDRESS_HEADER: usize = 8;
const RT_SCOPE_UNIVERSE: u8 = 0;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFA_TARGET_NETNSID: u16 = 10;

const RTM_NEWROUTE: u16 = 24;
const RTM_GETROUTE: u16 = 26;
/// This is the size of `struct rtmsg`.
pub const ROUTE_HEADER: usize = 12;
const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_DST: u16 = 1;
const RTA_OIF: u16 = 4;
const RTN_UNICAST: u8 = 1;
const RTN_LOCAL: u8 = 2;
const RT_TABLE_LOCAL: u8 = 255;
const RTPROT_KERNEL: u8 = 2;

const RTM_GETNSID: u16 = 90;
/// This is the size of `struct rtgenmsg`, with its padding.
const NSID_HEADER: usize = 4;
const NETNSA_NSID: u16 = 1;

/// The fields of `struct rtmsg` that we use. The others are zero in a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct RouteHeader {
    pub family: u8,
    pub prefix_length: u8,
    pub table: u8,
    pub protocol: u8,
    pub kind: u8,
    pub flags: u32,
}

impl RouteHeader {
    /// Returns the header with which to look up the route to one address.
    pub fn to_host(address: IpAddr) -> Self {
        let family = if address.is_ipv4() { IPV4 } else { IPV6 };
        Self {
            family,
            prefix_length: address_bits(family),
            ..Self::default()
        }
    }

    pub fn of(message: Message<'_>) -> Option<Self> {
        let &[
            family,
            prefix_length,
            _source_length,
            _tos,
            table,
            protocol,
            _scope,
            kind,
            ref flags @ ..,
        ] = message.payload.first_chunk::<ROUTE_HEADER>()?;
        Some(Self {
            family,
            prefix_length,
            table,
            protocol,
            kind,
            flags: u32::from_ne_bytes(*flags),
        })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let fields = [
            self.family,
            self.prefix_length,
            0,
            0,
            self.table,
            self.protocol,
            0,
            self.kind,
        ];
        [&fields[..], &self.flags.to_ne_bytes()].concat()
    }

    fn is_local(self) -> bool {
        self.table == RT_TABLE_LOCAL && self.kind == RTN_LOCAL
    }
}

fn address_bits(family: u8) -> u8 {
    (if family == IPV4 {
        Ipv4Addr::BITS
    } else {
        Ipv6Addr::BITS
    }) as u8
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairedLink {
    pub index: u32,
    /// The other end's index, in its own namespace.
    pub peer: Option<u32>,
    /// `None` if that is ours, or is being destroyed.
    pub peer_namespace: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub address: IpAddr,
    pub interface: u32,
    /// `None` is ours.
    pub namespace: Option<i32>,
}

/// Addresses that the kernel takes for the node's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRoute {
    pub address: IpAddr,
    pub prefix_length: u8,
    pub link: u32,
}

/// Returns `None` if no link has that name.
pub fn link_index(socket: &mut Socket, name: &str) -> io::Result<Option<u32>> {
    let request = Request::one(RTM_GETLINK, flags::ACK, &[0; LINK_HEADER], |out| {
        out.text(IFLA_IFNAME, name);
    });
    let mut index = None;
    match socket.request(request, |link| index = interface_index(link)) {
        Err(failure) if failure.error.raw_os_error() != Some(ENODEV) => Err(failure.error),
        _ => Ok(index),
    }
}

pub fn is_link_change(message: Message<'_>) -> bool {
    matches!(message.kind, RTM_NEWLINK | RTM_DELLINK)
}

pub fn is_local_route_change(message: Message<'_>) -> bool {
    matches!(message.kind, RTM_NEWROUTE | DELETE_ROUTE)
        && RouteHeader::of(message).is_some_and(RouteHeader::is_local)
}

/// On a socket that [checks strictly](Socket::check_strictly), the kernel sends no other routes.
pub fn local_routes(socket: &mut Socket, family: u8) -> io::Result<Vec<LocalRoute>> {
    let header = RouteHeader {
        family,
        table: RT_TABLE_LOCAL,
        kind: RTN_LOCAL,
        ..RouteHeader::default()
    }
    .to_bytes();
    let routes = socket.dump(
        &Request::one(RTM_GETROUTE, flags::DUMP, &header, |_| {}),
        |message| {
            let found = RouteHeader::of(message)?;
            // A kernel that lacks the family answers with all the others.
            if found.family != family || !found.is_local() {
                return None;
            }
            let route = message.attributes(ROUTE_HEADER);
            let any = if family == IPV4 {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let link = u32::from_ne_bytes(route.array(RTA_OIF)?);
            Some(LocalRoute {
                address: route.address(RTA_DST).unwrap_or(any),
                prefix_length: found.prefix_length,
                link,
            })
        },
    );
    match routes {
        // The kernel makes the table with its first route.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        routes => routes,
    }
}

pub fn paired_links(socket: &mut Socket) -> io::Result<Vec<PairedLink>> {
    let request = Request::one(RTM_GETLINK, flags::DUMP, &[0; LINK_HEADER], |out| {
        out.bytes(IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
    });
    socket.dump(&request, |message| {
        let link = message.attributes(LINK_HEADER);
        link.nested(IFLA_LINKINFO)
            .text(IFLA_INFO_KIND)
            .filter(|kind| PAIRED_KINDS.contains(kind))?;
        Some(PairedLink {
            index: interface_index(message)?,
            peer: link.array(IFLA_LINK).map(u32::from_ne_bytes),
            peer_namespace: link
                .array(IFLA_LINK_NETNSID)
                .map(i32::from_ne_bytes)
                .filter(|id| *id >= 0),
        })
    })
}

/// Returns a request that dumps the unicast routes of all tables.
pub fn unicast_routes(family: u8) -> Request {
    Request::one(
        RTM_GETROUTE,
        flags::DUMP,
        &RouteHeader {
            family,
            kind: RTN_UNICAST,
            ..RouteHeader::default()
        }
        .to_bytes(),
        |_| {},
    )
}

/// Parses a route to one address, and returns that with its link. Those that the kernel makes are to the node's own.
pub fn host_route(message: Message<'_>, family: u8) -> Option<(IpAddr, u32)> {
    let found = RouteHeader::of(message)?;
    let is_to_one_address = found.family == family && found.prefix_length == address_bits(family);
    if !is_to_one_address || found.kind != RTN_UNICAST || found.protocol == RTPROT_KERNEL {
        return None;
    }
    let route = message.attributes(ROUTE_HEADER);
    Some((route.address(RTA_DST)?, u32::from_ne_bytes(route.array(RTA_OIF)?)))
}

/// Returns the link of a route to this address alone.
pub fn link_of_host_route(socket: &mut Socket, address: IpAddr) -> Option<u32> {
    let octets = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let header = RouteHeader {
        flags: RTM_F_FIB_MATCH,
        ..RouteHeader::to_host(address)
    };
    let request = Request::one(RTM_GETROUTE, flags::ACK, &header.to_bytes(), |out| {
        _ = out.bytes(RTA_DST, &octets)
    });
    let mut link = None;
    let answered = socket.request(request, |route| {
        link = route.attributes(ROUTE_HEADER).array(RTA_OIF).filter(|_| {
            RouteHeader::of(route).is_some_and(|found| found.prefix_length == header.prefix_length)
        });
    });
    answered.ok().and(link).map(u32::from_ne_bytes)
}

pub fn is_paired(socket: &mut Socket, index: u32) -> bool {
    let mut header = [0; LINK_HEADER];
    header[INDEX_OFFSET..][..size_of::<u32>()].copy_from_slice(&index.to_ne_bytes());
    let mut paired = false;
    _ = socket.request(Request::one(RTM_GETLINK, flags::ACK, &header, |_| {}), |link| {
        let kind = link
            .attributes(LINK_HEADER)
            .nested(IFLA_LINKINFO)
            .text(IFLA_INFO_KIND);
        paired = kind.is_some_and(|kind| PAIRED_KINDS.contains(&kind));
    });
    paired
}

/// Returns a request that dumps another namespace's addresses. It needs a socket that
/// [checks strictly](Socket::check_strictly).
pub fn addresses_in(namespace: i32, family: u8) -> Request {
    let mut header = [0; ADDRESS_HEADER];
    header[0] = family;
    Request::one(RTM_GETADDR, flags::DUMP, &header, |out| {
        out.bytes(IFA_TARGET_NETNSID, &namespace.to_ne_bytes());
    })
}

/// A kernel that lacks the family answers with all the others.
pub fn address(message: Message<'_>, family: u8) -> Option<Address> {
    message.payload.first().filter(|found| **found == family)?;
    let attributes = message.attributes(ADDRESS_HEADER);
    Some(Address {
        // Where both are given, the second is the far end's.
        address: attributes
            .address(IFA_LOCAL)
            .or_else(|| attributes.address(IFA_ADDRESS))?,
        interface: interface_index(message)?,
        namespace: attributes.array(IFA_TARGET_NETNSID).map(i32::from_ne_bytes),
    })
}

/// Returns our links that have an address in a subnet of more than two hosts. No pod's host link has one.
pub fn links_with_subnet(socket: &mut Socket) -> io::Result<Vec<u32>> {
    let request = Request::one(RTM_GETADDR, flags::DUMP, &[0; ADDRESS_HEADER], |_| {});
    socket.dump(&request, |message| {
        let has_subnet = match *message.payload {
            [IPV4, prefix_length, _, RT_SCOPE_UNIVERSE, ..] => prefix_length < 30,
            [IPV6, prefix_length, _, RT_SCOPE_UNIVERSE, ..] => prefix_length < 126,
            _ => false,
        };
        interface_index(message).filter(|_| has_subnet)
    })
}

/// Returns whether a live namespace has this ID in ours.
pub fn has_namespace(socket: &mut Socket, id: i32) -> io::Result<bool> {
    let request = Request::one(RTM_GETNSID, flags::ACK, &[0; NSID_HEADER], |out| {
        _ = out.bytes(NETNSA_NSID, &id.to_ne_bytes())
    });
    match socket.request(request, |_| {}) {
        Ok(()) => Ok(true),
        Err(failure) if failure.error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(failure) => Err(failure.error),
    }
}

/// Returns the interface index in a message about a link or an address.
pub fn interface_index(message: Message<'_>) -> Option<u32> {
    message
        .payload
        .get(INDEX_OFFSET..)?
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
}
