//! Finds the transport payload of an IP packet.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};

use crate::tcp::Segment;

pub enum Payload<'a> {
    Udp(&'a [u8]),
    Tcp(Segment<'a>),
}

/// Returns the destination and the payload. Checksums are ignored, since offloading leaves them unfinished.
/// A fragment yields nothing: conntrack reassembles a datagram before it is queued.
pub fn parse(packet: &[u8]) -> Option<(IpAddr, Payload<'_>)> {
    let packet = LaxSlicedPacket::from_ip(packet).ok()?;
    let (source, destination): (IpAddr, IpAddr) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => (
            ip.header().source_addr().into(),
            ip.header().destination_addr().into(),
        ),
        LaxNetSlice::Ipv6(ip) => (
            ip.header().source_addr().into(),
            ip.header().destination_addr().into(),
        ),
        LaxNetSlice::Arp(_) => return None,
    };
    let payload = match packet.transport? {
        TransportSlice::Udp(udp) => Payload::Udp(udp.payload()),
        TransportSlice::Tcp(tcp) => Payload::Tcp(Segment {
            resolver: SocketAddr::new(source, tcp.source_port()),
            client: SocketAddr::new(destination, tcp.destination_port()),
            sequence: tcp.sequence_number(),
            syn: tcp.syn(),
            fin: tcp.fin(),
            rst: tcp.rst(),
            data: tcp.payload(),
        }),
        _ => return None,
    };
    Some((destination, payload))
}
