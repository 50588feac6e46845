//! A resolver whose answers a test chooses.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use socket2::{Domain, Socket, Type};

use super::message::{Record, Reply, read_with_length, with_length};
use crate::TIMEOUT;
use crate::pods::Host;

type Script = dyn Fn(&str) -> Vec<Record> + Send + Sync;

/// Serves UDP and TCP on each address of a host, until it is dropped.
pub struct Resolver {
    shared: Arc<Shared>,
    sockets: Vec<Socket>,
}

struct Shared {
    script: Box<Script>,
    clients: Mutex<BTreeSet<IpAddr>>,
}

impl Resolver {
    /// `script` gives the records for a name, which is spelled as the client spelled it.
    pub fn start(
        host: &Host,
        port: u16,
        script: impl Fn(&str) -> Vec<Record> + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            script: Box::new(script),
            clients: Mutex::default(),
        });
        let mut sockets = Vec::new();
        for &address in host.addresses() {
            for kind in [Type::DGRAM, Type::STREAM] {
                let socket = host.netns().enter(|| bind(SocketAddr::new(address, port), kind));
                let socket = socket.expect("bind the resolver's port");
                sockets.push(socket.try_clone().expect("duplicate a socket"));
                let shared = shared.clone();
                thread::spawn(move || match kind {
                    Type::DGRAM => shared.serve_udp(&socket.into()),
                    _ => shared.serve_tcp(&socket.into()),
                });
            }
        }
        Self { shared, sockets }
    }

    /// Returns the source address of every query so far.
    pub fn clients(&self) -> BTreeSet<IpAddr> {
        self.shared.clients.lock().expect("no query has failed").clone()
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        for socket in &self.sockets {
            // This wakes the socket's thread, though for UDP it also returns an error.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Shared {
    fn serve_udp(&self, socket: &UdpSocket) {
        let mut query = [0; 512];
        while let Ok((length @ 1.., client)) = socket.recv_from(&mut query) {
            // A client that gets no answer fails its test.
            let _ = socket.send_to(&self.reply(&query[..length], client, true).0, client);
        }
    }

    fn serve_tcp(&self, listener: &TcpListener) {
        while let Ok((connection, client)) = listener.accept() {
            let _ = self.serve_connection(&connection, client);
        }
    }

    /// Each answer is sent in three parts, the first of which splits the length.
    fn serve_connection(&self, mut connection: &TcpStream, client: SocketAddr) -> io::Result<()> {
        connection.set_nodelay(true)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        let query = read_with_length(connection)?;
        let reply = with_length(&self.reply(&query, client, false).0);
        let half = reply.len() / 2;
        [&reply[..1], &reply[1..half], &reply[half..]]
            .into_iter()
            .try_for_each(|part| connection.write_all(part))
    }

    fn reply(&self, query: &[u8], client: SocketAddr, is_udp: bool) -> Reply {
        self.clients
            .lock()
            .expect("no query has failed")
            .insert(client.ip());
        Reply::to(query, is_udp, &self.script)
    }
}

fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    // This lets `send_as` use the same port.
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(128)?;
    }
    Ok(socket)
}
