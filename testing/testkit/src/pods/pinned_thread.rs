//! Sockets in any namespace, and a way to know that no packet is still on its way.
//!
//! A veth or loopback device hands each packet to a first-in, first-out queue of the sending CPU. On a
//! thread that keeps to one CPU, a marker sent over loopback therefore arrives only once every earlier
//! packet has made one more hop. That tells a dropped packet from a late one with no timeout.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Mutex;

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use socket2::{Domain, Protocol, Socket, Type};

use super::Traffic;
use crate::{Netns, TIMEOUT};

/// A TCP handshake over two links takes 6 hops, and finding every neighbour on the way 8 more.
const MAX_EXCHANGE: usize = 16;
const FIRST_CLIENT_PORT: u16 = 0x8000;
const TAP_BUFFER: usize = 1 << 20;

pub(super) struct PinnedThread {
    marker: UdpSocket,
}

impl PinnedThread {
    /// Calls `work` on a thread of its own. The marker goes over the loopback of `netns`.
    pub(super) fn with<T: Send>(netns: &Netns, work: impl FnOnce(&Self) -> T + Send) -> T {
        netns.enter(|| {
            let mut cpus = CpuSet::new();
            sched_getcpu()
                .and_then(|cpu| cpus.set(cpu))
                .and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus))
                .expect("keep to one CPU");
            let marker = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind on loopback");
            marker
                .local_addr()
                .and_then(|own| marker.connect(own))
                .expect("connect on loopback");
            marker.set_read_timeout(Some(TIMEOUT)).expect("set a timeout");
            work(&Self { marker })
        })
    }

    /// Returns once all that this thread has sent, and the kernel's answers, have arrived or been dropped.
    pub(super) fn wait_for_delivery(&self) {
        for _ in 0..MAX_EXCHANGE {
            self.marker
                .send(&[0])
                .and_then(|_| self.marker.recv(&mut [0]))
                .expect("the marker arrives");
        }
    }

    /// An unbound, non-blocking socket. It is a raw one for SCTP, which many kernels lack, and for ICMP.
    pub(super) fn socket(&self, netns: &Netns, address: IpAddr, traffic: Traffic) -> Socket {
        let kind = match traffic {
            Traffic::Tcp(_) => Type::STREAM,
            Traffic::Udp(_) => Type::DGRAM,
            Traffic::Sctp(_) | Traffic::Ping => Type::RAW,
        };
        open(netns, address, kind, traffic)
    }

    /// A raw socket, which gets a copy of each packet of the protocol that is delivered to `address`.
    pub(super) fn tap(&self, netns: &Netns, address: IpAddr, traffic: Traffic) -> UdpSocket {
        let tap = open(netns, address, Type::RAW, traffic);
        tap.set_recv_buffer_size(TAP_BUFFER).expect("enlarge a buffer");
        tap.bind(&SocketAddr::new(address, 0).into())
            .unwrap_or_else(|error| panic!("cannot bind {address} in {}: {error}", netns.name()));
        tap.into()
    }
}

/// The next port for a client at `address`. One used lately would follow its conntrack entry, and never
/// meet the rules.
pub(super) fn fresh_port(address: IpAddr) -> u16 {
    static LAST: Mutex<BTreeMap<IpAddr, u16>> = Mutex::new(BTreeMap::new());
    let mut last = LAST.lock().expect("nothing fails under this lock");
    // Addresses start far apart, so that clients seldom have to skip each other's ports.
    let start = (last.len() as u16).wrapping_mul(2477);
    let port = last.entry(address).or_insert(start);
    *port = port.wrapping_add(1) | FIRST_CLIENT_PORT;
    *port
}

fn open(netns: &Netns, address: IpAddr, kind: Type, traffic: Traffic) -> Socket {
    netns.move_thread_here();
    let domain = if address.is_ipv4() {
        Domain::IPV4
    } else {
        Domain::IPV6
    };
    let protocol = Protocol::from(i32::from(traffic.protocol_number(address)));
    Socket::new(domain, kind.nonblocking(), Some(protocol)).expect("open a socket")
}
