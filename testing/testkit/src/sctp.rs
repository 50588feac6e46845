//! Associations between real SCTP sockets, for a kernel that has them. Plain probes use raw packets.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};

use crate::pods::Probe;
use crate::{Netns, TIMEOUT, holds_for, wait_for, wait_until};

/// Listens at each probe's destination, from its first use on.
#[derive(Debug, Default)]
pub struct Servers(BTreeMap<SocketAddr, Socket>);

impl Servers {
    /// Each of `allowed` must connect and carry data both ways, and none of `denied` may connect.
    #[track_caller]
    pub fn assert_verdicts(&mut self, allowed: &[Probe], denied: &[Probe]) {
        // These start first, so they have had longer than any allowed association needed.
        let denied: Vec<_> = denied.iter().map(|probe| (probe, self.connect(probe))).collect();
        for probe in allowed {
            let client = self.connect(probe);
            let listener = &self.0[&destination(probe)];
            let (server, _) = wait_for(&format!("{probe} to connect"), TIMEOUT, || listener.accept().ok());
            server.set_nonblocking(true).expect("set a socket's options");
            for (sender, mut receiver) in [(&server, &client), (&client, &server)] {
                sender
                    .send(b"data")
                    .unwrap_or_else(|error| panic!("cannot send on {probe}: {error}"));
                wait_until(&format!("data on {probe}"), TIMEOUT, || {
                    receiver.read(&mut [0; 8]).is_ok_and(|length| length == 4)
                });
            }
        }
        holds_for("no denied association connects", Duration::from_secs(1), || {
            self.0.values().all(|listener| listener.accept().is_err())
        });
        for (probe, client) in denied {
            // An ABORT would show that the INIT got through.
            let error = client.take_error().expect("read a socket's error");
            assert!(error.is_none(), "{probe} was answered: {error:?}");
        }
    }

    /// Sends the INIT, and does not wait.
    fn connect(&mut self, probe: &Probe) -> Socket {
        let destination = destination(probe);
        self.0.entry(destination).or_insert_with(|| {
            let listener = bind(probe.server.netns(), destination);
            listener.listen(64).expect("listen");
            listener
        });
        let client = bind(probe.client.netns(), SocketAddr::new(probe.source, 0));
        if let Err(error) = client.connect(&probe.via.unwrap_or(destination).into()) {
            assert_eq!(
                error.raw_os_error(),
                Some(nix::libc::EINPROGRESS),
                "{probe}: {error}"
            );
        }
        client
    }
}

fn destination(probe: &Probe) -> SocketAddr {
    SocketAddr::new(probe.destination, probe.traffic.port())
}

/// With one address, an association has one path.
fn bind(netns: &Netns, address: SocketAddr) -> Socket {
    let open = || {
        Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            Some(Protocol::SCTP),
        )
    };
    let socket = netns.enter(open).expect("open an SCTP socket");
    socket
        .bind(&address.into())
        .unwrap_or_else(|error| panic!("cannot bind {address}: {error}"));
    socket
}
