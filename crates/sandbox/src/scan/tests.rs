//! In real network namespaces.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{fs, thread};

use fairlead_testkit::{Netns, TIMEOUT, require, wait_until};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::*;

/// Scans on a thread that has these capabilities alone.
fn scan_with(node: &Netns, kept: CapabilitySet) -> io::Result<BTreeMap<IpAddr, BTreeSet<u32>>> {
    node.enter(|| {
        let sets = CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        };
        set_capabilities(None, sets).unwrap();
        addresses_in_use()
    })
}

/// Returns each address with the names of its links.
fn scan(node: &Netns) -> Vec<String> {
    let in_use = scan_with(node, CapabilitySet::NET_ADMIN).unwrap();
    let links: Vec<serde_json::Value> = serde_json::from_str(&node.run("ip -json link")).unwrap();
    let names = |indexes: &BTreeSet<u32>| {
        let links = links
            .iter()
            .filter(|link| indexes.iter().any(|index| link["ifindex"] == *index));
        links
            .map(|link| link["ifname"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(",")
    };
    in_use
        .iter()
        .map(|(address, indexes)| format!("{address} {}", names(indexes)))
        .collect()
}

fn batch(node: &Netns, lines: impl Iterator<Item = String>) {
    let file = tempfile::NamedTempFile::new_in(node.dir()).unwrap();
    fs::write(&file, lines.map(|line| line + "\n").collect::<String>()).unwrap();
    node.run(&format!("ip -batch {}", file.path().display()));
}

#[test]
fn routed_and_bridged_sandboxes_show_until_they_are_gone() {
    let node = require!(Netns::new("node"));
    assert_eq!(scan(&node), [""; 0]);
    let [routed, bridged] = ["routed", "bridged"].map(|name| Netns::new(name).unwrap());
    node.link(("ptp0", "198.18.0.1/32"), &routed, ("eth0", "198.18.0.5/24"));
    node.link(("br0", "192.0.2.1/32"), &bridged, ("eth0", "198.18.1.5/24"));
    node.link(("br1", "192.0.2.2/32"), &bridged, ("eth1", "2001:db8:1::5/64"));
    bridged.run("ip addr add 198.18.1.9/32 dev lo; ip addr add 198.18.1.6 peer 198.18.1.7 dev eth0");
    // Only a route shows the second and third, as for a sandbox with a network stack of its own.
    node.run(
        "ip route add 198.18.0.5 dev ptp0; ip route add 198.18.0.6 dev ptp0 table 7
         ip route add 2001:db8::6 dev ptp0; ip addr add 2001:db8::1/128 dev ptp0 nodad
         ip route add 203.0.113.0/24 dev ptp0
         ip link add cni0 up type bridge; ip link set br0 master cni0; ip addr add 198.18.1.1/24 dev cni0
         ip route add 198.51.100.9 dev cni0",
    );
    let all = [
        "198.18.0.5 ptp0",
        "198.18.0.6 ptp0",
        "198.18.1.5 br0",
        "198.18.1.6 br0",
        "198.18.1.9 br0,br1",
        "2001:db8::6 ptp0",
        "2001:db8:1::5 br1",
    ];
    assert_eq!(scan(&node), all);

    let error = scan_with(&node, CapabilitySet::empty()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::PermissionDenied, "{error}");

    drop(bridged);
    wait_until("the bridged sandbox to go", TIMEOUT, || {
        scan(&node) == [all[0], all[1], all[5]]
    });
}

#[test]
fn a_pods_link_is_never_the_uplink_a_tunnel_or_a_bridge() {
    let node = require!(Netns::new("node"));
    let [routed, bridged, outside] = ["routed", "bridged", "outside"].map(|name| Netns::new(name).unwrap());
    node.link(("ptp0", "198.18.0.1/32"), &routed, ("eth0", "198.18.0.5/24"));
    node.link(("port0", "fe80::1/64"), &bridged, ("eth0", "198.18.1.5/24"));
    node.link(("eth0", "198.51.100.4/24"), &outside, ("eth0", "198.51.100.1/24"));
    node.link(("eth1", "192.0.2.4/32"), &outside, ("eth1", "192.0.2.1/32"));
    routed.run("ip addr add 198.18.1.5/32 dev eth0");
    node.run(
        "ip route add 198.18.0.5 dev ptp0; ip route add 203.0.113.0/24 via 198.18.0.5 dev ptp0
         ip link add cni0 up type bridge; ip link set port0 master cni0; ip route add 198.18.1.5 dev cni0
         ip link add vx0 up type vxlan id 1 dstport 4789; ip route add 198.18.0.6 dev vx0
         ip route add 198.18.0.7 dev eth0; ip route add 198.18.0.8 via 198.51.100.1
         ip route add default via 192.0.2.1 dev eth1 onlink table 7",
    );
    let index = |name| node.enter(|| route::link_index(&mut open().unwrap(), name).unwrap().unwrap());
    let names = ["ptp0", "port0", "eth0", "eth1", "cni0", "vx0"].map(String::from);
    for (address, expected) in [
        ("198.18.0.5", Some("ptp0")),
        ("198.18.1.5", Some("port0")),
        ("198.18.0.6", None),
        ("198.18.0.7", None),
        ("198.18.0.8", None),
        ("198.51.100.1", None),
        ("192.0.2.1", None),
    ] {
        let address: IpAddr = address.parse().unwrap();
        let expected = BTreeSet::from_iter(expected.map(index));
        let addresses = [address].into();
        let mut found = node.enter(|| pod_links(&addresses)).unwrap();
        let discovered = found.routed.remove(&address).or(found.held.remove(&address));
        assert_eq!(discovered.unwrap_or_default(), expected, "{address}");
        for names in [&names[1..], &[]] {
            assert_eq!(
                node.enter(|| host_links(names, &addresses)),
                expected,
                "{address} {names:?}"
            );
        }
    }
}

#[test]
fn a_vanished_namespace_is_empty_but_an_ignored_id_is_an_error() {
    let node = require!(Netns::new("node"));
    let pod = require!(Netns::new("pod"));
    node.link(("pod0", "198.18.0.1/24"), &pod, ("eth0", "198.18.0.5/24"));
    node.enter(|| {
        // Without strict checks, the kernel ignores the ID as an old one does.
        let mut socket = Socket::open(NetlinkFamily::Route).unwrap();
        let id = route::paired_links(&mut socket).unwrap()[0]
            .peer_namespace
            .unwrap();
        assert!(
            addresses_in(&mut socket, id)
                .unwrap_err()
                .to_string()
                .contains("node's own")
        );
        socket.check_strictly().unwrap();
        assert!(route::has_namespace(&mut socket, id).unwrap());
        assert!(!addresses_in(&mut socket, id).unwrap().is_empty());
        assert_eq!(addresses_in(&mut socket, id + 1).unwrap(), []);
    });
}

#[test]
fn no_answer_is_short_while_other_routes_are_deleted() {
    const ROUTES: usize = 3000;
    let node = require!(Netns::new("node"));
    let pod = require!(Netns::new("pod"));
    node.link(("pod0", "198.18.0.1/24"), &pod, ("eth0", "198.18.0.5/24"));
    let other = |verb, group, n| format!("route {verb} 2001:db8:{group}:{n:x}::/64 dev pod0");
    let pods = (0..ROUTES).map(|n| format!("route add 2001:db8:2::{n:x} dev pod0"));
    batch(&node, (0..ROUTES).map(|n| other("add", 1, n)).chain(pods));
    // Others move from before the sandbox's routes to behind them, and back.
    let moves = [(1, 3), (3, 1)]
        .repeat(3)
        .into_iter()
        .flat_map(|(from, to)| (0..ROUTES).flat_map(move |n| [other("del", from, n), other("add", to, n)]));
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            batch(&node, moves);
            done.store(true, Ordering::Relaxed);
        });
        let start = Instant::now();
        while !done.load(Ordering::Relaxed) && start.elapsed() < TIMEOUT {
            match node.enter(addresses_in_use) {
                Ok(in_use) => assert_eq!(in_use.len(), ROUTES + 1),
                Err(error) => assert_eq!(error.kind(), io::ErrorKind::Interrupted, "{error}"),
            }
        }
    });
    assert_eq!(node.enter(addresses_in_use).unwrap().len(), ROUTES + 1);
}
