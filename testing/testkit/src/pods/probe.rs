//! New flows, many at once: does the first packet arrive, and does its answer come back?

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use fairlead_model::ports::Protocol;
use socket2::Socket;

use super::Host;
use super::packet::{self, CapturedPacket};
use super::pinned_thread::{PinnedThread, fresh_port};

/// This many probes at once overflow no queue or socket buffer.
const MAX_CONCURRENT_PROBES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    /// A handshake between real sockets.
    Tcp(u16),
    /// A datagram each way, between real sockets.
    Udp(u16),
    /// A raw INIT, answered by a raw INIT ACK.
    Sctp(u16),
    Ping,
}

impl Traffic {
    pub fn new(protocol: Protocol, port: u16) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp(port),
            Protocol::Udp => Self::Udp(port),
            Protocol::Sctp => Self::Sctp(port),
        }
    }

    /// Returns the destination port, or 0 for a ping.
    pub fn port(self) -> u16 {
        match self {
            Self::Tcp(port) | Self::Udp(port) | Self::Sctp(port) => port,
            Self::Ping => 0,
        }
    }

    pub(super) fn protocol_number(self, address: IpAddr) -> u8 {
        match self {
            Self::Tcp(_) => 6,
            Self::Udp(_) => 17,
            Self::Sctp(_) => 132,
            Self::Ping if address.is_ipv4() => 1,
            Self::Ping => 58,
        }
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Tcp(port) => format!("{port}/tcp"),
            Self::Udp(port) => format!("{port}/udp"),
            Self::Sctp(port) => format!("{port}/sctp"),
            Self::Ping => "ping".to_owned(),
        })
    }
}

/// Made by [`Host::probes`].
#[derive(Clone, Debug)]
pub struct Probe {
    pub client: Host,
    pub source: IpAddr,
    pub server: Host,
    pub destination: IpAddr,
    pub traffic: Traffic,
    /// A Service's address, which the client calls in place of the server's. NAT must keep its port.
    pub via: Option<SocketAddr>,
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} → {} {}", self.source, self.destination, self.traffic)?;
        self.via.map_or(Ok(()), |service| write!(f, " via {service}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The first packet never reached the server.
    Dropped,
    /// The first packet arrived, and the answer never reached the client. No policy asks for that.
    Unanswered,
    Answered,
}

/// Opens a new flow for each probe, and closes it again. It never waits for a timeout.
pub fn send(probes: &[Probe]) -> Vec<Outcome> {
    let first = probes.first().expect("at least one probe");
    PinnedThread::with(first.client.netns(), |pinned| {
        probes
            .chunks(MAX_CONCURRENT_PROBES)
            .flat_map(|some| round(pinned, some))
            .collect()
    })
}

#[track_caller]
pub fn assert_answered(probes: &[Probe]) {
    assert_all(probes, Outcome::Answered);
}

#[track_caller]
pub fn assert_dropped(probes: &[Probe]) {
    assert_all(probes, Outcome::Dropped);
}

#[track_caller]
fn assert_all(probes: &[Probe], expected: Outcome) {
    let wrong = probes
        .iter()
        .zip(send(probes))
        .filter(|(_, outcome)| *outcome != expected);
    let wrong: Vec<_> = wrong
        .map(|(probe, outcome)| format!("{probe}: {outcome:?}"))
        .collect();
    assert!(
        wrong.is_empty(),
        "expected {expected:?}, but\n{}",
        wrong.join("\n")
    );
}

pub(super) fn round(pinned: &PinnedThread, probes: &[Probe]) -> Vec<Outcome> {
    let mut taps = Taps::default();
    let mut ports = BTreeSet::new();
    let attempts: Vec<_> = (probes.iter())
        .map(|probe| {
            taps.open(pinned, &probe.server, probe.destination, probe.traffic);
            Attempt::start(pinned, probe, None, &mut ports)
        })
        .collect();
    pinned.wait_for_delivery();
    taps.read();
    let callers: Vec<_> = attempts.iter().map(|attempt| attempt.answer(&taps)).collect();
    pinned.wait_for_delivery();

    let outcome = |(attempt, caller): (&Attempt<'_>, Option<_>)| match caller {
        None => Outcome::Dropped,
        Some(_) if attempt.is_answered() => Outcome::Answered,
        Some(_) => Outcome::Unanswered,
    };
    let outcomes = attempts.iter().zip(callers).map(outcome).collect();
    let servers: Vec<_> = attempts
        .into_iter()
        .filter_map(|attempt| attempt.server)
        .collect();
    for server in servers {
        while server.accept().is_ok() {}
    }
    outcomes
}

/// One tap for each server address and protocol, with what it has seen.
#[derive(Default)]
struct Taps(BTreeMap<(IpAddr, u8), (UdpSocket, Traffic, Vec<CapturedPacket>)>);

impl Taps {
    fn open(&mut self, pinned: &PinnedThread, host: &Host, address: IpAddr, traffic: Traffic) {
        let key = (address, traffic.protocol_number(address));
        self.0
            .entry(key)
            .or_insert_with(|| (pinned.tap(host.netns(), address, traffic), traffic, Vec::new()));
    }

    fn read(&mut self) {
        for (tap, traffic, seen) in self.0.values_mut() {
            *seen = packet::drain(tap, *traffic);
        }
    }

    fn of(&self, probe: &Probe) -> (&UdpSocket, &[CapturedPacket]) {
        let (tap, _, seen) = &self.0[&(
            probe.destination,
            probe.traffic.protocol_number(probe.destination),
        )];
        (tap, seen)
    }
}

/// A flow whose first packet has been sent.
pub(super) struct Attempt<'a> {
    probe: &'a Probe,
    /// The client's port, which no other attempt of the round has.
    pub port: u16,
    pub client: Socket,
    pub server: Option<Arc<Socket>>,
}

impl<'a> Attempt<'a> {
    pub(super) fn start(
        pinned: &PinnedThread,
        probe: &'a Probe,
        port: Option<u16>,
        taken: &mut BTreeSet<u16>,
    ) -> Self {
        let server = probe.server.serve(pinned, probe.destination, probe.traffic);
        let client = pinned.socket(probe.client.netns(), probe.source, probe.traffic);
        let mut free = (0..1000)
            .map(|_| port.unwrap_or_else(|| fresh_port(probe.source)))
            .filter(|port| taken.insert(*port));
        let port = free
            .find(|port| client.bind(&SocketAddr::new(probe.source, *port).into()).is_ok())
            .unwrap_or_else(|| panic!("cannot bind a client for {probe}"));

        let target = probe
            .via
            .unwrap_or(SocketAddr::new(probe.destination, probe.traffic.port()));
        let raw_target = SocketAddr::new(target.ip(), 0).into();
        let sent = match probe.traffic {
            // A reset leaves nothing behind to hold the port.
            Traffic::Tcp(_) => client
                .set_linger(Some(Duration::ZERO))
                .and_then(|()| client.connect(&target.into())),
            Traffic::Udp(_) => client
                .connect(&target.into())
                .and_then(|()| client.send(&[0]).map(drop)),
            Traffic::Sctp(_) => client
                .send_to(&packet::sctp_init(port, target.port()), &raw_target)
                .map(drop),
            Traffic::Ping => client
                .send_to(&packet::echo_request(target.ip(), port), &raw_target)
                .map(drop),
        };
        // The sender's own rules refuse with EPERM. Any other error is a fault of the test.
        if let Err(error) = sent {
            let in_progress = error.raw_os_error() == Some(nix::libc::EINPROGRESS);
            assert!(
                in_progress || error.kind() == ErrorKind::PermissionDenied,
                "{probe}: {error}"
            );
        }
        Self {
            probe,
            port,
            client,
            server,
        }
    }

    /// If the first packet has arrived, answers it where the kernel does not, and returns its source.
    fn answer(&self, taps: &Taps) -> Option<SocketAddr> {
        let Probe {
            source, traffic, via, ..
        } = *self.probe;
        let (tap, seen) = taps.of(self.probe);
        let is_ours = |seen: &&CapturedPacket| {
            (seen.from.port(), seen.to_port) == (self.port, traffic.port())
                && (via.is_some() || seen.from.ip() == source)
        };
        let caller = seen.iter().find(is_ours)?.from;
        // An answer that cannot be sent shows as one that did not arrive.
        let _ = match (traffic, &self.server) {
            (Traffic::Udp(_), Some(server)) => server.send_to(&[0], &caller.into()),
            (Traffic::Sctp(port), _) => {
                tap.send_to(&packet::sctp_init_ack(port, self.port), (caller.ip(), 0))
            }
            _ => Ok(0),
        };
        Some(caller)
    }

    fn is_answered(&self) -> bool {
        let reader = || UdpSocket::from(self.client.try_clone().expect("duplicate a socket"));
        match self.probe.traffic {
            Traffic::Tcp(_) => self.client.peer_addr().is_ok(),
            Traffic::Udp(_) => reader().recv(&mut [0]).is_ok(),
            raw => packet::drain(&reader(), raw)
                .iter()
                .any(|seen| seen.to_port == self.port),
        }
    }
}
