//! Links, routes, addresses and namespace IDs, as far as they tell of sandboxes and of the node.

mod filters;
mod links;
mod unicast;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use self::filters::redirects_ingress;
pub use self::links::*;
pub use self::unicast::*;
use crate::{Message, Request, Socket, flags};

pub const IPV4: u8 = 2;
pub const IPV6: u8 = 10;
pub const FAMILIES: [u8; 2] = [IPV4, IPV6];
pub const LINKS_GROUP: u32 = 1;
pub const IPV4_ROUTES_GROUP: u32 = 7;
pub const IPV6_ROUTES_GROUP: u32 = 11;
pub const DELETE_ROUTE: u16 = 25;

/// The headers of links and of addresses both have the interface index here.
const INDEX_OFFSET: usize = 4;

const RTM_GETADDR: u16 = 22;
/// This is the size of `struct ifaddrmsg`.
const ADDRESS_HEADER: usize = 8;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFA_TARGET_NETNSID: u16 = 10;

const RTM_NEWROUTE: u16 = 24;
const RTM_GETROUTE: u16 = 26;
/// This is the size of `struct rtmsg`.
pub const ROUTE_HEADER: usize = 12;
const RTA_DST: u16 = 1;
const RTA_OIF: u16 = 4;
const RTN_UNICAST: u8 = 1;
const RTN_LOCAL: u8 = 2;
const RT_TABLE_LOCAL: u8 = 255;
const RTPROT_KERNEL: u8 = 2;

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

/// Addresses that the kernel takes for the node's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRoute {
    pub address: IpAddr,
    pub prefix_length: u8,
    pub link: u32,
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

/// Returns each address in another namespace with its interface's index. It needs a socket that
/// [checks strictly](Socket::check_strictly).
pub fn namespace_addresses(socket: &mut Socket, namespace: i32) -> io::Result<Vec<(IpAddr, u32)>> {
    let mut held = Vec::new();
    for family in FAMILIES {
        let mut header = [0; ADDRESS_HEADER];
        header[0] = family;
        let request = Request::one(RTM_GETADDR, flags::DUMP, &header, |out| {
            out.bytes(IFA_TARGET_NETNSID, &namespace.to_ne_bytes());
        });
        for (address, interface, found_in) in socket.dump(&request, |message| address(message, family))? {
            if found_in != Some(namespace) {
                return Err(io::Error::other("the kernel answers with the node's own"));
            }
            held.push((address, interface));
        }
    }
    Ok(held)
}

/// Returns an address, its interface and its namespace's ID. A kernel that lacks the family answers with all
/// the others.
fn address(message: Message<'_>, family: u8) -> Option<(IpAddr, u32, Option<i32>)> {
    message.payload.first().filter(|found| **found == family)?;
    let attributes = message.attributes(ADDRESS_HEADER);
    // Where both are given, the second is the far end's.
    let address = attributes
        .address(IFA_LOCAL)
        .or_else(|| attributes.address(IFA_ADDRESS))?;
    let namespace = attributes.array(IFA_TARGET_NETNSID).map(i32::from_ne_bytes);
    Some((address, interface_index(message)?, namespace))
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
