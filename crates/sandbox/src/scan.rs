//! Scans the node for the IP addresses that its sandboxes hold, and for the host links that lead to them.
//!
//! An address that the scan misses may be given to another pod, so every doubt is an error. The scan needs only
//! `CAP_NET_ADMIN` in the node's network namespace, because the kernel names the other namespaces by ID.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use fairlead_netlink::route::{self, IPV4, IPV6, Link, Route};
use fairlead_netlink::{NetlinkFamily, Socket, Subscription};
use rustix::io::Errno;

pub use self::pod_links::host_links;
pub(crate) use self::pod_links::{pod_links, watch_links};
use crate::LinksByAddress;

mod pod_links;
#[cfg(test)]
mod tests;

const ATTEMPTS: u32 = 10;

/// Returns each address with the node's veth and netkit links that may lead to it. Those need not be
/// its pod's, which [`host_links`] finds. It blocks.
pub fn addresses_in_use() -> io::Result<LinksByAddress> {
    let mut socket = open()?;
    let links = route::paired_links(&mut socket).map_err(failed("list the node's links"))?;
    let routes = routes_of(&mut socket, &links).map_err(failed("list the node's routes"))?;
    let mut found: Vec<_> = routes
        .iter()
        .filter_map(|route| Some((route.host()?, route.link)))
        .collect();

    let mut by_namespace: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for link in &links {
        if let Some(id) = link.peer_namespace {
            by_namespace.entry(id).or_default().push(link);
        }
    }
    for (id, links) in by_namespace {
        let held = addresses_in(&mut socket, id).map_err(failed("list a sandbox's addresses"))?;
        for (address, interface) in held {
            // An address on another interface of the sandbox can be reached over any of its links.
            let direct = links.iter().find(|link| link.peer == Some(interface));
            found.extend(
                direct
                    .map_or(&links[..], std::slice::from_ref)
                    .iter()
                    .map(|link| (address, link.index)),
            );
        }
    }
    Ok(by_address(found))
}

fn open() -> io::Result<Socket> {
    let socket = Socket::open(NetlinkFamily::Route)?;
    socket
        .check_strictly()
        .map_err(failed("ask for strict netlink checks, which need Linux 4.20"))?;
    Ok(socket)
}

fn by_address(found: impl IntoIterator<Item = (IpAddr, u32)>) -> LinksByAddress {
    let mut links = LinksByAddress::new();
    for (address, link) in found {
        if could_be_pod_address(address) {
            links.entry(address).or_default().insert(link);
        }
    }
    links
}

/// It makes one dump for each family, because the kernel would walk all routes again for each link that it filtered by.
fn routes_of(socket: &mut Socket, links: &[Link]) -> io::Result<Vec<Route>> {
    let indexes: BTreeSet<_> = links.iter().map(|link| link.index).collect();
    if indexes.is_empty() {
        return Ok(Vec::new());
    }
    let mut dump = |family| -> io::Result<_> {
        let mut routes = route::unicast_routes(socket, family, None)?;
        routes.retain(|route| indexes.contains(&route.link));
        Ok(routes)
    };
    let v4 = dump(IPV4)?;
    // After a change an IPv6 dump resumes by count, so a deletion can hide another route, with no flag set.
    for _ in 0..ATTEMPTS {
        let changes = Subscription::open_on(NetlinkFamily::Route, route::IPV6_ROUTES_GROUP)?;
        let v6 = dump(IPV6)?;
        if !changes.has_notification(|message| message.kind == route::DELETE_ROUTE)? {
            return Ok([v4, v6].concat());
        }
    }
    Err(io::Error::new(
        io::ErrorKind::Interrupted,
        "IPv6 routes keep being deleted meanwhile",
    ))
}

/// Returns each address in a namespace with its interface's index, or nothing if the namespace is gone.
fn addresses_in(socket: &mut Socket, id: i32) -> io::Result<Vec<(IpAddr, u32)>> {
    let mut attempt = 1;
    loop {
        match route::namespace_addresses(socket, id) {
            // The kernel answers this to an unknown ID, but also to a request that it does not understand.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                if !route::has_namespace(socket, id)? {
                    return Ok(Vec::new());
                }
                // The ID may just have passed to a new namespace.
                if attempt == ATTEMPTS {
                    return Err(error);
                }
                attempt += 1;
            }
            result => return result,
        }
    }
}

fn could_be_pod_address(address: IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !is_link_local && !address.is_loopback()
}

fn failed(attempt: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {attempt}: {error}"))
}
