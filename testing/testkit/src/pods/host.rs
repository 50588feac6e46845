//! One end of a probe: some addresses in a namespace, and the servers that listen on them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};

use socket2::Socket;

use super::pinned_thread::PinnedThread;
use super::{Probe, Traffic};
use crate::Netns;

/// A pod, a node or an outside host. Clones share its servers.
#[derive(Clone, Debug)]
pub struct Host(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    netns: Netns,
    addresses: Vec<IpAddr>,
    /// Each is bound once, since a closed socket holds its port while any child is between fork and exec.
    servers: Mutex<BTreeMap<(IpAddr, Traffic), Arc<Socket>>>,
}

impl Host {
    /// The addresses must be in `netns` by the time of the first probe.
    pub fn new(netns: &Netns, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        let addresses = addresses.into_iter().collect();
        Self(Arc::new(Inner {
            netns: netns.clone(),
            addresses,
            servers: Mutex::default(),
        }))
    }

    pub fn netns(&self) -> &Netns {
        &self.0.netns
    }

    pub fn addresses(&self) -> &[IpAddr] {
        &self.0.addresses
    }

    /// A probe from each of our addresses to each of `server`'s in the same family.
    pub fn probes(&self, server: &Self, traffic: Traffic) -> Vec<Probe> {
        let from = |&source: &IpAddr| {
            let reachable = server
                .addresses()
                .iter()
                .filter(move |to| to.is_ipv4() == source.is_ipv4());
            reachable.map(move |&destination| Probe {
                client: self.clone(),
                source,
                server: server.clone(),
                destination,
                traffic,
                via: None,
            })
        };
        self.addresses().iter().flat_map(from).collect()
    }

    /// The non-blocking socket that serves a UDP port on our first address.
    pub fn udp_server(&self, port: u16) -> UdpSocket {
        let server = PinnedThread::with(self.netns(), |pinned| {
            self.serve(pinned, self.addresses()[0], Traffic::Udp(port))
        });
        server
            .and_then(|server| server.try_clone().ok())
            .expect("duplicate a socket")
            .into()
    }

    /// The socket that serves `traffic`, if that is TCP or UDP.
    pub(super) fn serve(
        &self,
        pinned: &PinnedThread,
        address: IpAddr,
        traffic: Traffic,
    ) -> Option<Arc<Socket>> {
        let (Traffic::Tcp(port) | Traffic::Udp(port)) = traffic else {
            return None;
        };
        let mut servers = self.0.servers.lock().expect("no earlier server has failed");
        let server = servers.entry((address, traffic)).or_insert_with(|| {
            let socket = pinned.socket(self.netns(), address, traffic);
            let address = SocketAddr::new(address, port);
            socket
                .bind(&address.into())
                .unwrap_or_else(|error| panic!("cannot serve {address}: {error}"));
            if matches!(traffic, Traffic::Tcp(_)) {
                socket.listen(1024).expect("listen");
            }
            Arc::new(socket)
        });
        Some(Arc::clone(server))
    }
}
