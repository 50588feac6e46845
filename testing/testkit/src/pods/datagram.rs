//! Single packets that need no answer: from any source address, and to link-local, broadcast or multicast ones.

use std::fmt;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};

use socket2::{Domain, Protocol, Socket, Type};

use super::Host;
use super::pinned_thread::{PinnedThread, fresh_port};

const ETH_P_ALL: u16 = 3;

#[derive(Clone, Copy, Debug)]
pub enum Payload {
    /// UDP to this port, from a fresh one.
    Udp(u16),
    /// UDP from the first port to the second.
    UdpBetween(u16, u16),
    /// An ICMPv6 message of this type. A multicast has a hop limit of 1.
    Icmpv6(u8),
}

#[derive(Clone, Debug)]
pub struct Datagram {
    pub sender: Host,
    /// The sender's interface.
    pub interface: String,
    /// The sender need not have this address.
    pub source: IpAddr,
    pub receiver: Host,
    pub destination: IpAddr,
    pub payload: Payload,
    /// It counts once it is on the receiver's link, whatever the receiver's own stack makes of it.
    pub is_sniffed: bool,
}

impl fmt::Display for Datagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let receiver = self.receiver.addresses()[0];
        write!(
            f,
            "{} → {} {:?} at {receiver}",
            self.source, self.destination, self.payload
        )
    }
}

impl Datagram {
    pub fn new(sender: &Host, source: &str, receiver: &Host, destination: &str) -> Self {
        Self {
            sender: sender.clone(),
            interface: "eth0".into(),
            source: source.parse().expect("an address"),
            receiver: receiver.clone(),
            destination: destination.parse().expect("an address"),
            payload: Payload::Udp(80),
            is_sniffed: false,
        }
    }

    #[must_use]
    pub fn carrying(self, payload: Payload) -> Self {
        Self { payload, ..self }
    }

    #[must_use]
    pub fn sniffed(self) -> Self {
        Self {
            is_sniffed: true,
            ..self
        }
    }

    /// Sends it once. It never waits for a timeout.
    pub fn arrives(&self) -> bool {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let text = format!("datagram {:010}", SERIAL.fetch_add(1, Ordering::Relaxed));
        PinnedThread::with(self.sender.netns(), |pinned| {
            self.receiver.netns().move_thread_here();
            let tap = UdpSocket::from(self.tap().expect("open a tap"));
            self.sender.netns().move_thread_here();
            self.send(text.as_bytes())
                .unwrap_or_else(|error| panic!("{self}: {error}"));
            pinned.wait_for_delivery();
            let mut packet = [0; 256];
            std::iter::from_fn(|| {
                let length = tap.recv(&mut packet).ok()?;
                // An ICMP error quotes the packet, but only one that has arrived.
                Some(packet[..length].ends_with(text.as_bytes()))
            })
            .any(|is_ours| is_ours)
        })
    }

    fn socket(&self, kind: Type) -> std::io::Result<Socket> {
        let protocol = match self.payload {
            Payload::Udp(_) | Payload::UdpBetween(..) => Protocol::UDP,
            Payload::Icmpv6(_) => Protocol::ICMPV6,
        };
        let domain = Domain::for_address((self.destination, 0).into());
        Socket::new(domain, kind.nonblocking(), Some(protocol))
    }

    fn tap(&self) -> std::io::Result<Socket> {
        if self.is_sniffed {
            let every_protocol = Protocol::from(i32::from(ETH_P_ALL.to_be()));
            return Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(every_protocol));
        }
        self.socket(Type::RAW)
    }

    fn send(&self, text: &[u8]) -> std::io::Result<()> {
        let (kind, source_port, port, header) = match self.payload {
            Payload::Udp(port) => (Type::DGRAM, fresh_port(self.source), port, Vec::new()),
            Payload::UdpBetween(from, to) => (Type::DGRAM, from, to, Vec::new()),
            Payload::Icmpv6(kind) => (Type::RAW, 0, 0, vec![kind, 0, 0, 0, 0, 0, 0, 0]),
        };
        let socket = self.socket(kind)?;
        socket.bind_device(Some(self.interface.as_bytes()))?;
        socket.set_broadcast(true)?;
        socket.set_reuse_address(true)?;
        if self.source.is_ipv4() {
            socket.set_ip_transparent_v4(true)?;
        } else {
            socket.set_freebind_v6(true)?;
            socket.set_multicast_loop_v6(false)?;
        }
        socket.bind(&SocketAddr::new(self.source, source_port).into())?;
        let target = SocketAddr::new(self.destination, port);
        socket
            .send_to(&[&header, text].concat(), &target.into())
            .map(drop)
    }
}

#[track_caller]
pub fn assert_arrive(datagrams: &[Datagram]) {
    assert_all(datagrams, true);
}

#[track_caller]
pub fn assert_lost(datagrams: &[Datagram]) {
    assert_all(datagrams, false);
}

#[track_caller]
fn assert_all(datagrams: &[Datagram], should_arrive: bool) {
    let wrong = datagrams
        .iter()
        .filter(|datagram| datagram.arrives() != should_arrive);
    let wrong: Vec<_> = wrong.map(ToString::to_string).collect();
    let verb = if should_arrive { "were lost" } else { "arrived" };
    assert!(wrong.is_empty(), "these {verb}:\n{}", wrong.join("\n"));
}
