//! A pod, its node, and a host with stand-ins for Azure's DNS and IMDS.
//!
//! ```text
//! pod 198.18.0.5 ── 198.18.0.1 node 198.51.100.4 ── 198.51.100.1 host (DNS_IP, IMDS_IP)
//! ```
//!
//! Unlike Azure, the host also answers the pod's own address, so a flow that escapes SNAT is seen.

use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::Duration;

use crate::{DNS_IP, IMDS_IP, MissingPrerequisite, Netns, TIMEOUT};

pub const POD_SUBNET: &str = "198.18.0.0/16";
pub const POD_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 5);
pub const NODE_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 4);

const FIRST_PORT: u16 = 2000;
const MAX_FLOWS: usize = 40_000;

/// The three rules for a pod subnet, with the stand-in addresses, as `iptables -S` prints them.
pub fn snat_rules(subnet: &str, source: Ipv4Addr) -> Vec<String> {
    let rule = |(address, protocol, port)| {
        format!(
            "-s {subnet} -d {address}/32 -p {protocol} -m addrtype ! --dst-type LOCAL \
             -m {protocol} --dport {port} -j SNAT --to-source {source}"
        )
    };
    [(DNS_IP, "udp", 53), (DNS_IP, "tcp", 53), (IMDS_IP, "tcp", 80)]
        .map(rule)
        .into()
}

#[derive(Clone, Copy, Debug)]
pub enum Service {
    DnsUdp,
    DnsTcp,
    Imds,
    /// Another port of the IMDS stand-in, which no rule of ours covers.
    Unrelated,
}

/// How the flows that reached the DNS stand-in had been treated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flows {
    pub translated: usize,
    pub escaped: usize,
}

#[derive(Debug)]
pub struct SnatNetwork {
    pub node: Netns,
    pub pod: Netns,
    pub host: Netns,
    dns: UdpSocket,
    listeners: [TcpListener; 3],
    next_port: AtomicU16,
}

impl SnatNetwork {
    pub fn new() -> Result<Self, MissingPrerequisite> {
        Self::around(&Netns::new("node")?)
    }

    /// Gives an existing namespace a pod and an uplink. None of the three has a default route.
    pub fn around(node: &Netns) -> Result<Self, MissingPrerequisite> {
        let pod = Netns::new("pod")?;
        let host = Netns::new("host")?;
        node.link(("pod0", "198.18.0.1/16"), &pod, ("eth0", &format!("{POD_IP}/16")));
        node.link(
            ("eth0", &format!("{NODE_IP}/24")),
            &host,
            ("eth0", "198.51.100.1/24"),
        );
        pod.run("ip route add 192.0.2.0/24 via 198.18.0.1");
        node.run("ip route add 192.0.2.0/24 via 198.51.100.1; echo 1 >/proc/sys/net/ipv4/ip_forward");
        host.run(&format!(
            "ip addr add {DNS_IP}/32 dev lo; ip addr add {IMDS_IP}/32 dev lo
             ip route add {POD_SUBNET} via {NODE_IP}"
        ));
        // Bound once: a closed socket holds its port while any thread's child is between fork and exec.
        let (dns, listeners) = host.enter(|| {
            let listen = |address| TcpListener::bind(address).expect("bind a stand-in");
            let dns = UdpSocket::bind((DNS_IP, 53)).expect("bind the DNS stand-in");
            (dns, [(DNS_IP, 53), (IMDS_IP, 80), (IMDS_IP, 443)].map(listen))
        });
        dns.set_read_timeout(Some(TIMEOUT)).expect("set a timeout");
        Ok(Self {
            node: node.clone(),
            pod,
            host,
            dns,
            listeners,
            next_port: AtomicU16::new(FIRST_PORT),
        })
    }

    /// Opens a new flow from the pod, and returns the source address that the service sees.
    pub fn source_seen_by(&self, service: Service) -> IpAddr {
        let [dns, imds, unrelated] = &self.listeners;
        self.pod.enter(|| match service {
            Service::DnsUdp => self.query(),
            Service::DnsTcp => connect(dns),
            Service::Imds => connect(imds),
            Service::Unrelated => connect(unrelated),
        })
    }

    /// Opens new DNS flows, two a millisecond at most, for as long as `work` takes. None may be lost.
    pub fn flows_during(&self, work: impl FnOnce() + Send) -> Flows {
        thread::scope(|scope| {
            let work = scope.spawn(work);
            let mut flows = Flows::default();
            self.pod.enter(|| {
                for _ in (0..MAX_FLOWS).take_while(|_| !work.is_finished()) {
                    match self.query() {
                        IpAddr::V4(NODE_IP) => flows.translated += 1,
                        _ => flows.escaped += 1,
                    }
                    thread::sleep(Duration::from_micros(500));
                }
            });
            assert!(work.is_finished(), "the flows ran out before the work ended");
            flows
        })
    }

    /// A port used before would follow its conntrack entry, and never meet the rules.
    fn query(&self) -> IpAddr {
        let port = self.next_port.fetch_add(1, Ordering::Relaxed);
        assert!(
            port >= FIRST_PORT,
            "this network has run out of fresh source ports"
        );
        let client = UdpSocket::bind((POD_IP, port)).expect("bind in the pod");
        client.send_to(&[0], (DNS_IP, 53)).expect("send a query");
        self.dns.recv_from(&mut [0]).expect("the query arrives").1.ip()
    }
}

fn connect(server: &TcpListener) -> IpAddr {
    let address = server.local_addr().expect("the stand-in's address");
    let _client = TcpStream::connect_timeout(&address, TIMEOUT).expect("connect to the stand-in");
    server.accept().expect("accept the connection").1.ip()
}
