//! The few packets that are written and read by hand.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use crc::{CRC_32_ISCSI, Crc};

use super::Traffic;

const SCTP_CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
const SCTP_TAG: [u8; 4] = [0, 0, 0, 1];
/// Request and reply, for IPv4 and then IPv6.
const ECHO_TYPES: [[u8; 2]; 2] = [[8, 0], [128, 129]];

/// What a tap saw. An echo request goes from its identifier to port 0, and the reply comes back.
#[derive(Clone, Copy, Debug)]
pub(super) struct CapturedPacket {
    pub from: SocketAddr,
    pub to_port: u16,
}

/// Empties a tap of the protocol of `traffic`.
pub(super) fn drain(tap: &UdpSocket, traffic: Traffic) -> Vec<CapturedPacket> {
    let mut seen = Vec::new();
    let mut buffer = [0; 128];
    while let Ok((_, from)) = tap.recv_from(&mut buffer) {
        // Only IPv4 passes its own header on.
        let header = &buffer[if from.is_ipv4() {
            usize::from(buffer[0] & 0xf) * 4
        } else {
            0
        }..];
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let [request, reply] = ECHO_TYPES[usize::from(from.is_ipv6())];
        let (from_port, to_port) = match traffic {
            Traffic::Ping if header[0] == request => (word(4), 0),
            Traffic::Ping if header[0] == reply => (0, word(4)),
            Traffic::Ping => continue,
            _ => (word(0), word(2)),
        };
        seen.push(CapturedPacket {
            from: SocketAddr::new(from.ip(), from_port),
            to_port,
        });
    }
    seen
}

pub(super) fn echo_request(to: IpAddr, identifier: u16) -> Vec<u8> {
    let type_and_code = u16::from(ECHO_TYPES[usize::from(to.is_ipv6())][0]) << 8;
    // For IPv6 the kernel replaces this checksum.
    let (sum, carry) = type_and_code.overflowing_add(identifier);
    [type_and_code, !(sum + u16::from(carry)), identifier, 0]
        .map(u16::to_be_bytes)
        .concat()
}

pub(super) fn sctp_init(from_port: u16, to_port: u16) -> Vec<u8> {
    sctp(from_port, to_port, [0; 4], 1)
}

pub(super) fn sctp_init_ack(from_port: u16, to_port: u16) -> Vec<u8> {
    sctp(from_port, to_port, SCTP_TAG, 2)
}

/// Conntrack checks the tags and the checksum, and does not track a packet that has them wrong.
fn sctp(from_port: u16, to_port: u16, verification_tag: [u8; 4], chunk_type: u8) -> Vec<u8> {
    let ports = [from_port, to_port].map(u16::to_be_bytes).concat();
    let window = [0, 1, 0, 0];
    let streams = [0, 1, 0, 1];
    let sequence = [0, 0, 0, 1];
    let chunk = [[chunk_type, 0, 0, 20], SCTP_TAG, window, streams, sequence].concat();
    let mut packet = [&ports[..], &verification_tag, &[0; 4], &chunk].concat();
    let checksum = SCTP_CHECKSUM.checksum(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    packet
}
