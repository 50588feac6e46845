//! Finds the moment at which a verdict changes, by a stream of numbered datagrams. None is ever answered,
//! so conntrack takes each for the start of a flow, and each meets the rules.

use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_testkit::TIMEOUT;
use fairlead_testkit::pods::Host;
use socket2::{Domain, Socket, Type};

use crate::load::SERVER;

/// This many datagrams in a row must meet the new verdict.
const CONSECUTIVE_PROBES: usize = 20;
/// After this, a single datagram counts as dropped.
const MAX_HOLD_MS: usize = 20;

/// Datagrams from a host to the probe `server`.
pub struct Prober {
    sender: UdpSocket,
    port: u16,
    receiver: UdpSocket,
}

impl Prober {
    pub fn new(from: &Host, server: &Host, port: u16) -> Self {
        // Below those of the probes that check verdicts, which were answered and so are established.
        static NEXT_PORT: AtomicU16 = AtomicU16::new(1024);
        let source_port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        Self {
            sender: bound(from, source_port),
            port,
            receiver: server.udp_server(port),
        }
    }

    /// Returns the send time of the first datagram in a run that all pass, or that are all dropped.
    pub fn first_that(&self, passes: bool, interval: Duration) -> Instant {
        self.first_within(2 * TIMEOUT, passes, interval)
            .expect("the verdict changes")
    }

    /// Like [`Self::first_that`], but returns `None` if the verdict has not changed after `timeout`.
    pub fn first_within(&self, timeout: Duration, passes: bool, interval: Duration) -> Option<Instant> {
        drain(&self.receiver);
        let mut sent = Vec::<Instant>::new();
        let mut passed = Vec::new();
        loop {
            sent.push(Instant::now());
            self.sender
                .send_to(&passed.len().to_ne_bytes(), (SERVER, self.port))
                .expect("send a datagram");
            passed.push(false);
            sleep(interval);
            let mut number = [0; size_of::<usize>()];
            while self.receiver.recv(&mut number).is_ok() {
                if let Some(passed) = passed.get_mut(usize::from_ne_bytes(number)) {
                    *passed = true;
                }
            }
            let run = passed
                .iter()
                .rev()
                .take_while(|passed| **passed == passes)
                .count();
            if run >= CONSECUTIVE_PROBES {
                return Some(sent[sent.len() - run]);
            }
            if sent[0].elapsed() > timeout {
                return None;
            }
        }
    }
}

/// Whether a new UDP flow gets there and back. Unlike the testkit's probes it waits for its datagrams, since a
/// peer may hold them while a process decides.
pub fn is_answered(from: &Host, to: &Host, port: u16) -> bool {
    /// Apart from those of all other senders. One comes round again long after conntrack has forgotten it.
    const PORTS: Range<u16> = 10_000..30_000;
    static SENT: AtomicUsize = AtomicUsize::new(0);
    let source_port = PORTS.start + (SENT.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16;
    let client = bound(from, source_port);
    let server = to.udp_server(port);
    let hop = |sender: &UdpSocket, receiver: &UdpSocket| {
        let address = |socket: &UdpSocket| socket.local_addr().expect("a bound socket");
        drain(receiver);
        sender.send_to(&[0], address(receiver)).expect("send a datagram");
        (0..MAX_HOLD_MS).any(|_| {
            let has_arrived = receiver
                .recv_from(&mut [0])
                .is_ok_and(|(_, source)| source == address(sender));
            if !has_arrived {
                sleep(Duration::from_millis(1));
            }
            has_arrived
        })
    };
    hop(&client, &server) && hop(&server, &client)
}

/// It is not connected, so a peer that rejects a datagram does not make the next one fail.
fn bound(host: &Host, port: u16) -> UdpSocket {
    let socket = host
        .netns()
        .enter(|| UdpSocket::bind((host.addresses()[0], port)))
        .expect("bind a sender");
    socket.set_nonblocking(true).expect("make a socket non-blocking");
    socket
}

/// A socket that sends to the probe `server`. The calling thread must be in the namespace of `from`.
pub fn sender(from: &Host, source_port: u16, port: u16) -> UdpSocket {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).expect("open a socket");
    // A closed socket holds its port while any thread's child is between fork and exec.
    socket.set_reuse_address(true).expect("let a port be used again");
    socket
        .bind(&SocketAddr::new(from.addresses()[0], source_port).into())
        .expect("bind a sender");
    let socket = UdpSocket::from(socket);
    socket.connect((SERVER, port)).expect("connect a sender");
    socket
}

/// Returns how many datagrams were waiting.
pub fn drain(receiver: &UdpSocket) -> usize {
    std::iter::from_fn(|| receiver.recv(&mut [0]).ok()).count()
}
