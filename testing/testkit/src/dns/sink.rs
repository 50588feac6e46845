//! One server at thousands of outside addresses, which counts the first packets that reach it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::client::socket_for;
use crate::pods::PodNetwork;

const FIRST_V4: Ipv4Addr = Ipv4Addr::new(198, 19, 128, 0);
const FIRST_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xa, 0, 0, 0, 0, 0);
const PORT: u16 = 9;

pub struct Sink {
    socket: UdpSocket,
    sent: AtomicUsize,
    received: AtomicUsize,
}

impl Sink {
    /// The addresses of each family.
    pub const SIZE: usize = 32_000;

    pub fn new(network: &PodNetwork) -> Self {
        let router = network.outside(254);
        for range in [format!("{FIRST_V4}/17"), format!("{FIRST_V6}/112")] {
            let via = crate::pods::ROUTER[usize::from(range.contains(':'))];
            router.netns().run(&format!("ip route add local {range} dev lo"));
            network
                .node
                .netns()
                .run(&format!("ip route add {range} via {via}"));
        }
        let socket = router
            .netns()
            .enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, PORT)));
        let socket = socket.expect("bind the sink's port");
        socket.set_nonblocking(true).expect("set a socket's mode");
        Self {
            socket,
            sent: AtomicUsize::new(0),
            received: AtomicUsize::new(0),
        }
    }

    /// Numbers wrap around at [`Self::SIZE`].
    pub fn address(number: usize, is_ipv6: bool) -> IpAddr {
        let offset = (number % Self::SIZE + 1) as u32;
        if is_ipv6 {
            Ipv6Addr::from(FIRST_V6.to_bits() + u128::from(offset)).into()
        } else {
            Ipv4Addr::from(FIRST_V4.to_bits() + offset).into()
        }
    }

    /// Opens a new flow with one datagram, from the calling thread's network namespace.
    pub fn send(&self, address: IpAddr) {
        (socket_for(address).send_to(&[1], (address, PORT))).expect("send a datagram");
        self.sent.fetch_add(1, Ordering::Relaxed);
        // Reading as we go keeps the socket's buffer from overflowing.
        self.missing();
    }

    /// Returns how many of the datagrams have not arrived so far.
    pub fn missing(&self) -> usize {
        while self.socket.recv(&mut [0]).is_ok() {
            self.received.fetch_add(1, Ordering::Relaxed);
        }
        (self.sent.load(Ordering::Relaxed)).saturating_sub(self.received.load(Ordering::Relaxed))
    }
}
