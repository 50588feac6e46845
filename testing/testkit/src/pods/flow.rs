//! A TCP connection or UDP flow that stays open while the rules change.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Read;
use std::net::{SocketAddr, UdpSocket};

use socket2::Socket;

use super::pinned_thread::PinnedThread;
use super::probe::Attempt;
use super::{Probe, Traffic};

/// Use one server port from one thread at a time: its probes and flows share a socket.
#[derive(Debug)]
pub struct Flow {
    probe: Probe,
    client: Socket,
    server: Socket,
    /// The client, as the server sees it.
    client_address: SocketAddr,
}

impl Flow {
    /// Opens a flow that must be allowed, and passes data both ways.
    #[track_caller]
    pub fn open(probe: &Probe) -> Self {
        Self::open_on(probe, None)
    }

    /// Like [`Self::open`], from a chosen port of the client.
    #[track_caller]
    pub fn open_from(probe: &Probe, port: u16) -> Self {
        Self::open_on(probe, Some(port))
    }

    #[track_caller]
    fn open_on(probe: &Probe, port: Option<u16>) -> Self {
        let flow = PinnedThread::with(probe.client.netns(), |pinned| {
            let Attempt {
                port, client, server, ..
            } = Attempt::start(pinned, probe, port, &mut BTreeSet::new());
            let listener = server.expect("a flow is TCP or UDP");
            pinned.wait_for_delivery();
            let (server, client_address) = match probe.traffic {
                Traffic::Tcp(_) => accept(&listener, port, &client)?,
                _ => first_datagram(&listener, port)?,
            };
            Some(Self {
                probe: probe.clone(),
                client,
                server,
                client_address,
            })
        });
        let Some(flow) = flow.filter(|flow| flow.reaches_client() && flow.reaches_server()) else {
            panic!("cannot open {probe}");
        };
        flow
    }

    pub fn client_address(&self) -> SocketAddr {
        self.client_address
    }

    /// Sends from the client, and returns whether the server receives it.
    pub fn reaches_server(&self) -> bool {
        self.carries(&self.server, || self.client.send(&[1]))
    }

    /// Sends from the server, and returns whether the client receives it.
    pub fn reaches_client(&self) -> bool {
        self.carries(&self.client, || {
            self.server.send_to(&[1], &self.client_address.into())
        })
    }

    fn carries(&self, mut listener: &Socket, send: impl FnOnce() -> std::io::Result<usize> + Send) -> bool {
        PinnedThread::with(self.probe.client.netns(), |pinned| {
            while listener.read(&mut [0; 64]).is_ok_and(|length| length > 0) {}
            // A connection that has been reset carries nothing, which is the answer.
            let _ = send();
            pinned.wait_for_delivery();
            listener.read(&mut [0; 64]).is_ok_and(|length| length > 0)
        })
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.probe.fmt(f)
    }
}

fn accept(listener: &Socket, port: u16, client: &Socket) -> Option<(Socket, SocketAddr)> {
    let (server, client_address) = std::iter::from_fn(|| listener.accept().ok())
        .filter_map(|(server, client_address)| Some((server, client_address.as_socket()?)))
        .find(|(_, client_address)| client_address.port() == port)?;
    for end in [&server, client] {
        // Pacing, as in BBR, would send from a timer, after the marker.
        end.set_tcp_congestion(b"reno")
            .and_then(|()| end.set_tcp_nodelay(true))
            .and_then(|()| end.set_nonblocking(true))
            .expect("set a connection's options");
    }
    Some((server, client_address))
}

fn first_datagram(listener: &Socket, port: u16) -> Option<(Socket, SocketAddr)> {
    let server = UdpSocket::from(listener.try_clone().expect("duplicate a socket"));
    let (_, client_address) = std::iter::from_fn(|| server.recv_from(&mut [0]).ok())
        .find(|(_, client_address)| client_address.port() == port)?;
    Some((server.into(), client_address))
}
