//! One lookup, with no retry and no cache.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::message::{Reply, query, read_with_length, with_length};
use crate::TIMEOUT;
use crate::pods::Host;

const PORT: u16 = 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// UDP, for answers of up to 512 bytes.
    Udp,
    /// UDP, for answers of any size.
    Edns,
    Tcp,
}

#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    pub resolver: IpAddr,
    pub name: &'a str,
    /// Asks for AAAA records instead of A records.
    pub wants_ipv6: bool,
    pub transport: Transport,
    pub timeout: Duration,
}

impl<'a> Query<'a> {
    /// Asks over UDP for addresses of the resolver's own family.
    pub fn new(resolver: IpAddr, name: &'a str) -> Self {
        Self {
            resolver,
            name,
            wants_ipv6: resolver.is_ipv6(),
            transport: Transport::Udp,
            timeout: TIMEOUT,
        }
    }

    /// Asks from the calling thread's network namespace, so that the caller can connect with no delay.
    pub fn send(&self) -> io::Result<Reply> {
        if self.transport != Transport::Tcp {
            return self.send_on(&socket_for(self.resolver));
        }
        let mut connection = TcpStream::connect_timeout(&(self.resolver, PORT).into(), self.timeout)?;
        connection.set_read_timeout(Some(self.timeout))?;
        connection.write_all(&with_length(&query(self.name, self.wants_ipv6, false)))?;
        read_with_length(connection).map(Reply)
    }

    pub fn send_on(&self, socket: &UdpSocket) -> io::Result<Reply> {
        socket.connect((self.resolver, PORT))?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.send(&query(
            self.name,
            self.wants_ipv6,
            self.transport == Transport::Edns,
        ))?;
        let mut reply = vec![0; u16::MAX.into()];
        let length = socket.recv(&mut reply)?;
        reply.truncate(length);
        Ok(Reply(reply))
    }
}

/// Sends a datagram from `host` with any source, as a pod with `NET_RAW` can.
pub fn send_as(host: &Host, source: SocketAddr, destination: SocketAddr, reply: &Reply) {
    let sent = host.netns().enter(|| {
        let socket = Socket::new(Domain::for_address(source), Type::DGRAM, None)?;
        socket.set_reuse_address(true)?;
        // The option is shared by both families.
        socket.set_ip_transparent_v4(true)?;
        socket.bind(&source.into())?;
        socket.send_to(&reply.0, &destination.into())
    });
    sent.expect("send a datagram");
}

/// Returns a new socket in the calling thread's network namespace.
pub(super) fn socket_for(peer: IpAddr) -> UdpSocket {
    let any: IpAddr = match peer {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    UdpSocket::bind((any, 0)).expect("bind a port")
}
