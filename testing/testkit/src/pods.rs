//! A node with dual-stack pods, hosts behind its uplink, and probes between any of them.
//!
//! ```text
//! pod 198.18.0.x ─┐
//!     2001:db8::x ├─ routes or a bridge ─ node 198.51.100.4 ─── uplink: remote pods, outside hosts
//! pod … ──────────┘                            2001:db8:f::4
//! ```
//!
//! ```ignore
//! let network = require!(PodNetwork::new(Topology::Routed));
//! let (web, db) = (network.pod(1), network.pod(2));
//! assert_dropped(&web.probes(&db, Traffic::Tcp(5432)));
//! ```

mod continuous;
mod datagram;
mod flow;
mod host;
mod packet;
mod pinned_thread;
mod probe;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU32, Ordering};

pub use continuous::{TrafficStats, probe_during};
pub use datagram::{Datagram, Payload, assert_arrive, assert_lost};
pub use flow::Flow;
pub use host::Host;
pub use probe::{Outcome, Probe, Traffic, assert_answered, assert_dropped, send};

use crate::{MissingPrerequisite, Netns, TIMEOUT, wait_until};

pub const NODE_V4: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 4);
pub const NODE_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, 4);
/// Local pods take their addresses from these, and no other host does.
pub const LOCAL_SUBNETS: [&str; 2] = ["198.18.0.0/24", "2001:db8::/64"];

const GATEWAY: [&str; 2] = ["198.18.0.254", "fe80::1"];
pub(crate) const ROUTER: [&str; 2] = ["198.51.100.1", "2001:db8:f::1"];
/// Duplicate detection would hold up neighbour discovery for a second or two.
const NO_DAD: &str = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad";

/// How pods are attached to their node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// Each pod has a veth pair and a host route, as in Azure CNI's transparent mode.
    Routed,
    /// Pods are ports of the bridge `cni0`, with bridge-nf on.
    Bridged,
}

#[derive(Debug)]
pub struct PodNetwork {
    /// The node has no default route, so an API server can run in its namespace.
    pub node: Host,
    uplink: Netns,
    topology: Topology,
    links: AtomicU32,
}

impl PodNetwork {
    pub fn new(topology: Topology) -> Result<Self, MissingPrerequisite> {
        let node = Netns::new("node")?;
        let uplink = Netns::new("uplink")?;
        node.run(&format!(
            "{NO_DAD}; cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding"
        ));
        uplink.run(NO_DAD);
        node.link(
            ("eth0", &format!("{NODE_V4}/24")),
            &uplink,
            ("eth0", &format!("{}/24", ROUTER[0])),
        );
        node.run(&format!("ip addr add {NODE_V6}/64 dev eth0 nodad"));
        uplink.run(&format!(
            "ip addr add {}/64 dev eth0 nodad
             ip route add default via {NODE_V4}; ip route add default via {NODE_V6}",
            ROUTER[1]
        ));
        match topology {
            Topology::Bridged => add_bridge(&node)?,
            // The first pod would otherwise give the node a new address, which the agent writes to its table.
            Topology::Routed => _ = node.run(&format!("ip addr add {}/32 dev lo", GATEWAY[0])),
        }
        let node = Host::new(&node, [NODE_V4.into(), NODE_V6.into()]);
        Ok(Self {
            node,
            uplink,
            topology,
            links: AtomicU32::new(0),
        })
    }

    /// A local pod with the addresses `198.18.0.N` and `2001:db8::N`.
    pub fn pod(&self, number: u8) -> Host {
        self.pod_at(&[&format!("198.18.0.{number}"), &format!("2001:db8::{number}")])
    }

    /// Another node's pod, with the addresses `198.18.1.N` and `2001:db8:1::N`.
    pub fn remote_pod(&self, number: u8) -> Host {
        self.remote_at(&[&format!("198.18.1.{number}"), &format!("2001:db8:1::{number}")])
    }

    /// A host outside the cluster, with the addresses `203.0.113.N` and `2001:db8:e::N`.
    pub fn outside(&self, number: u8) -> Host {
        self.remote_at(&[&format!("203.0.113.{number}"), &format!("2001:db8:e::{number}")])
    }

    /// A local pod in a namespace of its own, with addresses from [`LOCAL_SUBNETS`].
    pub fn pod_at(&self, addresses: &[&str]) -> Host {
        let pod = Host::new(&Netns::new("pod").expect("one more namespace"), parse(addresses));
        let link = format!("veth{}", self.links.fetch_add(1, Ordering::Relaxed));
        pod.netns().run(NO_DAD);
        self.node
            .netns()
            .link((&link, "fe80::1/64"), pod.netns(), ("eth0", "fe80::2/64"));

        // A pod that takes over an address takes over its neighbours' cache entries too.
        let mut inside = vec![format!(
            "link set eth0 address {}",
            hardware_address(pod.addresses()[0])
        )];
        let mut outside = match self.topology {
            Topology::Routed => vec![format!("addr add {}/32 dev {link}", GATEWAY[0])],
            Topology::Bridged => vec![format!("link set {link} master cni0")],
        };
        inside.push("addr del fe80::2/64 dev eth0".to_owned());
        for address in pod.addresses() {
            let family = usize::from(address.is_ipv6());
            inside.push(add_address(address, "eth0"));
            inside.push(format!(
                "route replace default via {} dev eth0 onlink",
                GATEWAY[family]
            ));
            match self.topology {
                Topology::Routed => outside.push(format!("route replace {address} dev {link}")),
                Topology::Bridged => inside.push(format!("route replace {} dev eth0", LOCAL_SUBNETS[family])),
            }
        }
        ip_batch(pod.netns(), &inside);
        ip_batch(self.node.netns(), &outside);
        self.wait_reachable(&pod);
        pod
    }

    /// A host behind the uplink. All of them share one namespace.
    pub fn remote_at(&self, addresses: &[&str]) -> Host {
        let host = Host::new(&self.uplink, parse(addresses));
        let each = |line: fn(&IpAddr) -> String| host.addresses().iter().map(line).collect::<Vec<_>>();
        ip_batch(&self.uplink, &each(|address| add_address(address, "lo")));
        let route = |address: &IpAddr| {
            format!(
                "route replace {address} via {}",
                ROUTER[usize::from(address.is_ipv6())]
            )
        };
        ip_batch(self.node.netns(), &each(route));
        self.wait_reachable(&host);
        host
    }

    /// Takes a local pod off the network, which frees its addresses.
    pub fn unplug(&self, pod: &Host) {
        pod.netns().run("ip link del eth0");
    }

    /// A new link carries nothing until the kernel has noticed its carrier.
    fn wait_reachable(&self, host: &Host) {
        let pings = self.node.probes(host, Traffic::Ping);
        wait_until("the node to reach a new host", TIMEOUT, || {
            send(&pings).iter().all(|outcome| *outcome == Outcome::Answered)
        });
    }
}

fn add_bridge(node: &Netns) -> Result<(), MissingPrerequisite> {
    // The bridge's MAC address is fixed, because it would otherwise follow the ports that come and go.
    node.run(&format!(
        "ip link add cni0 address 02:00:00:00:00:01 up type bridge mcast_snooping 0
         ip addr add {}/24 dev cni0; ip addr add {}/64 dev cni0 nodad; ip route add {} dev cni0",
        GATEWAY[0], GATEWAY[1], LOCAL_SUBNETS[1]
    ));
    for family in ["iptables", "ip6tables"] {
        node.enter(|| std::fs::write(format!("/proc/sys/net/bridge/bridge-nf-call-{family}"), "1"))
            .map_err(|error| {
                MissingPrerequisite(format!("cannot turn on bridge-nf ({error}); load br_netfilter"))
            })?;
    }
    Ok(())
}

fn parse(addresses: &[&str]) -> Vec<IpAddr> {
    addresses
        .iter()
        .map(|text| text.parse().expect("an address"))
        .collect()
}

/// Without `nodad`, no socket can bind an IPv6 address for a moment, even on loopback.
fn add_address(address: &IpAddr, device: &str) -> String {
    format!(
        "addr replace {address} dev {device} {}",
        if address.is_ipv6() { "nodad" } else { "" }
    )
}

fn hardware_address(address: IpAddr) -> String {
    let (family, [.., high, low]) = match address {
        IpAddr::V4(address) => (4, address.to_ipv6_mapped().octets()),
        IpAddr::V6(address) => (6, address.octets()),
    };
    format!("02:00:00:{family:02x}:{high:02x}:{low:02x}")
}

fn ip_batch(netns: &Netns, lines: &[String]) {
    crate::run_with_input(
        netns.command("ip").args(["-batch", "-"]),
        &(lines.join("\n") + "\n"),
    );
}
