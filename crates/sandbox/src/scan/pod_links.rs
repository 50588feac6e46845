//! Finds the host link of a pod's address. That link's traffic is held to the pod's addresses and rules, so
//! every doubt leaves it out. Only veth and netkit links count, and never the node's uplink.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use fairlead_netlink::route::{self, Link, Route};
use fairlead_netlink::{Message, NetlinkFamily, Socket, Subscription};

use super::{addresses_in, by_address, failed, open, routes_of};
use crate::gc::LinkChange;
use crate::record::PodLinks;

const MAX_LINK_NAME: usize = 15;

/// Finds a new sandbox's host links: those of its host routes, and those of the CNI result's `names` that lead
/// to one of its addresses. If neither shows one, the node is searched. It blocks.
pub fn host_links(names: &[String], addresses: &BTreeSet<IpAddr>) -> BTreeSet<u32> {
    let mut links = known_links(names, addresses).unwrap_or_default();
    if links.is_empty()
        && let Ok(found) = pod_links(addresses)
    {
        links.extend(addresses.iter().flat_map(|address| found.of(*address)));
    }
    links
}

fn known_links(names: &[String], addresses: &BTreeSet<IpAddr>) -> io::Result<BTreeSet<u32>> {
    let mut socket = open()?;
    let mut routed = BTreeSet::new();
    for address in addresses {
        routed.extend(
            route::route_to(&mut socket, *address)
                .and_then(to_pod)
                .map(|(_, link)| link),
        );
    }
    let mut links = routed.clone();
    // The kernel refuses a longer name, which must not reach the netlink encoder.
    for name in names.iter().filter(|name| name.len() <= MAX_LINK_NAME) {
        links.extend(route::link_index(&mut socket, name).ok().flatten());
    }
    let mut found = BTreeSet::new();
    for index in links {
        let Some(link) = route::link(&mut socket, None, index).filter(Link::is_paired) else {
            continue;
        };
        let leads_there = routed.contains(&index)
            || peer_addresses(&mut socket, &link)?
                .iter()
                .any(|held| addresses.contains(held));
        if leads_there && !route::is_uplink(&mut socket, index)? {
            found.insert(index);
        }
    }
    Ok(found)
}

/// It looks inside sandboxes only if one of the `wanted` addresses has no host route. It blocks.
pub(crate) fn pod_links(wanted: &BTreeSet<IpAddr>) -> io::Result<PodLinks> {
    let mut socket = open()?;
    let mut links = route::paired_links(&mut socket).map_err(failed("list the node's links"))?;
    let mut routes = routes_of(&mut socket, &links).map_err(failed("list the node's routes"))?;
    let uplinks: BTreeSet<_> = (routes.iter())
        .filter(|route| route.is_of_an_uplink())
        .map(|route| route.link)
        .collect();
    routes.retain(|route| !uplinks.contains(&route.link));
    let routed = by_address(routes.into_iter().filter_map(to_pod));

    let mut held = Vec::new();
    if wanted.iter().any(|address| !routed.contains_key(address)) {
        let explained: BTreeSet<_> = routed.values().flatten().chain(&uplinks).collect();
        links.retain(|link| !explained.contains(&link.index));
        for link in links {
            let addresses =
                peer_addresses(&mut socket, &link).map_err(failed("list a sandbox's addresses"))?;
            held.extend(addresses.into_iter().map(|address| (address, link.index)));
        }
    }
    Ok(PodLinks {
        routed,
        held: by_address(held),
    })
}

/// Reports changes from a thread of its own, until `report` returns `false`.
pub(crate) fn watch_links(report: impl Fn(LinkChange) -> bool + Send + 'static) -> io::Result<()> {
    let groups = [
        route::LINKS_GROUP,
        route::IPV4_ROUTES_GROUP,
        route::IPV6_ROUTES_GROUP,
    ];
    let mut subscription = Subscription::open_all(NetlinkFamily::Route, &groups)?;
    let listener = move || {
        // The wait ends only if announcements were lost, or nobody listens any more.
        let is_unheard = |message: Message<'_>| change(message).is_some_and(|change| !report(change));
        while subscription.wait_for(is_unheard).is_ok() && report(LinkChange::Rerouted) {}
    };
    std::thread::Builder::new()
        .name("link-monitor".into())
        .spawn(listener)?;
    Ok(())
}

fn change(message: Message<'_>) -> Option<LinkChange> {
    if route::is_link_change(message) {
        return Some(route::deleted_link(message).map_or(LinkChange::Changed, LinkChange::Deleted));
    }
    Route::of(message).and_then(to_pod).map(|_| LinkChange::Rerouted)
}

/// Returns the address and the link of a host route that goes straight to its destination.
fn to_pod(route: Route) -> Option<(IpAddr, u32)> {
    Some((route.host().filter(|_| !route.has_gateway)?, route.link))
}

/// Returns the addresses on a link's other end.
fn peer_addresses(socket: &mut Socket, link: &Link) -> io::Result<Vec<IpAddr>> {
    let Some(namespace) = link.peer_namespace else {
        return Ok(Vec::new());
    };
    let held = addresses_in(socket, namespace)?.into_iter();
    Ok(held
        .filter(|(_, interface)| link.peer == Some(*interface))
        .map(|(address, _)| address)
        .collect())
}
