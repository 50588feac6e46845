//! Unicast routes, as far as they tell a pod's link from the node's own.

use std::io;
use std::net::IpAddr;

use super::{
    FAMILIES, ROUTE_HEADER, RTA_DST, RTA_OIF, RTM_GETROUTE, RTN_UNICAST, RTPROT_KERNEL, RouteHeader,
    address_bits,
};
use crate::{Message, Request, Socket, flags};

const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_GATEWAY: u16 = 5;
const RTA_VIA: u16 = 18;
/// A subnet with no more host bits than this joins just two interfaces.
const POINT_TO_POINT_BITS: u8 = 2;

/// A route with one next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub link: u32,
    pub has_gateway: bool,
    /// A default route has none.
    destination: Option<IpAddr>,
    host_bits: u8,
    /// The kernel made it, for an address of the node's.
    is_connected: bool,
}

impl Route {
    pub fn of(message: Message<'_>) -> Option<Self> {
        let header = RouteHeader::of(message).filter(|header| header.kind == RTN_UNICAST)?;
        let route = message.attributes(ROUTE_HEADER);
        Some(Self {
            link: u32::from_ne_bytes(route.array(RTA_OIF)?),
            has_gateway: route.get(RTA_GATEWAY).or(route.get(RTA_VIA)).is_some(),
            destination: route.address(RTA_DST).filter(|_| header.prefix_length > 0),
            host_bits: address_bits(header.family).checked_sub(header.prefix_length)?,
            is_connected: header.protocol == RTPROT_KERNEL,
        })
    }

    /// Returns the one address to which the route leads. Those that the kernel makes are to the node's own.
    pub fn host(self) -> Option<IpAddr> {
        self.destination
            .filter(|_| self.host_bits == 0 && !self.is_connected)
    }

    /// Only a link to the rest of the network has a default route, or a subnet of which the node is a member.
    pub fn is_of_an_uplink(self) -> bool {
        match self.destination {
            None => true,
            Some(IpAddr::V6(network)) if network.is_unicast_link_local() || network.is_multicast() => false,
            Some(_) => self.is_connected && self.host_bits > POINT_TO_POINT_BITS,
        }
    }
}

/// Lists one family's routes in all tables. On a socket that [checks strictly](Socket::check_strictly), the
/// kernel sends only those of `link`, if that is given.
pub fn unicast_routes(socket: &mut Socket, family: u8, link: Option<u32>) -> io::Result<Vec<Route>> {
    let header = RouteHeader {
        family,
        kind: RTN_UNICAST,
        ..RouteHeader::default()
    };
    let request = Request::one(RTM_GETROUTE, flags::DUMP, &header.to_bytes(), |out| {
        if let Some(link) = link {
            out.bytes(RTA_OIF, &link.to_ne_bytes());
        }
    });
    socket.dump(&request, |message| {
        // A kernel that lacks the family answers with all the others.
        RouteHeader::of(message).filter(|found| found.family == family)?;
        Route::of(message).filter(|route| link.is_none_or(|link| route.link == link))
    })
}

/// Lists the links to the rest of the network, or just `link` if that is one. The uplink is a veth too where the
/// node is itself a container.
pub fn uplinks(socket: &mut Socket, link: Option<u32>) -> io::Result<Vec<u32>> {
    let mut uplinks = Vec::new();
    for family in FAMILIES {
        let routes = unicast_routes(socket, family, link)?.into_iter();
        uplinks.extend(
            routes
                .filter(|route| route.is_of_an_uplink())
                .map(|route| route.link),
        );
    }
    Ok(uplinks)
}

pub fn is_uplink(socket: &mut Socket, link: u32) -> io::Result<bool> {
    Ok(!uplinks(socket, Some(link))?.is_empty())
}

/// Returns the route that the node's own packets to this address would take.
pub fn route_to(socket: &mut Socket, address: IpAddr) -> Option<Route> {
    let octets = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let mut look_up = |flags| {
        let header = RouteHeader {
            flags,
            ..RouteHeader::to_host(address)
        };
        let request = Request::one(RTM_GETROUTE, flags::ACK, &header.to_bytes(), |out| {
            _ = out.bytes(RTA_DST, &octets)
        });
        let mut route = None;
        socket
            .request(request, |message| route = Route::of(message))
            .ok()
            .and(route)
    };
    // Of a route with several next hops, only a plain lookup names one.
    look_up(RTM_F_FIB_MATCH).or_else(|| {
        let next_hop = look_up(0)?;
        Some(Route {
            destination: None,
            ..next_hop
        })
    })
}
