//! DNS messages, encoded here so that the tests share no code with the agent's parser.

use std::net::IpAddr;

const HEADER_LENGTH: usize = 12;
const TYPE_A: u16 = 1;
const TYPE_CNAME: u16 = 5;
const TYPE_AAAA: u16 = 28;
const CLASS_IN: u16 = 1;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSIVE_RESPONSE: u16 = 0x8180;
const TRUNCATED: u16 = 0x0200;
const NXDOMAIN: u16 = 3;
const POINTER_TO_QUESTION: [u8; 2] = [0xc0, HEADER_LENGTH as u8];
/// An OPT record that offers 65,535 bytes.
const EDNS: [u8; 11] = [0, 0, 41, 0xff, 0xff, 0, 0, 0, 0, 0, 0];
const MAX_WITHOUT_EDNS: usize = 512;

#[derive(Clone, Debug)]
pub struct Record {
    owner: String,
    ttl: u32,
    kind: u16,
    data: Vec<u8>,
}

impl Record {
    pub fn address(owner: &str, ttl: u32, address: IpAddr) -> Self {
        let (kind, data) = match address {
            IpAddr::V4(address) => (TYPE_A, address.octets().into()),
            IpAddr::V6(address) => (TYPE_AAAA, address.octets().into()),
        };
        Self {
            owner: owner.into(),
            ttl,
            kind,
            data,
        }
    }

    pub fn cname(owner: &str, ttl: u32, target: &str) -> Self {
        Self {
            owner: owner.into(),
            ttl,
            kind: TYPE_CNAME,
            data: encode_name(target),
        }
    }
}

/// A response, as its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply(pub Vec<u8>);

impl Reply {
    /// Answers with the CNAMEs and the addresses of the type asked. With no records, the name does not exist.
    pub fn new(name: &str, wants_ipv6: bool, records: &[Record]) -> Self {
        let rcode = if records.is_empty() { NXDOMAIN } else { 0 };
        let is_wanted = |record: &&Record| [TYPE_CNAME, address_type(wants_ipv6)].contains(&record.kind);
        let records: Vec<_> = records.iter().filter(is_wanted).collect();
        let mut bytes = start(RECURSIVE_RESPONSE | rcode, records.len(), 0, name, wants_ipv6);
        for record in records {
            if record.owner == name {
                bytes.extend(POINTER_TO_QUESTION);
            } else {
                bytes.extend(encode_name(&record.owner));
            }
            bytes.extend([record.kind, CLASS_IN].map(u16::to_be_bytes).concat());
            bytes.extend(record.ttl.to_be_bytes());
            bytes.extend(with_length(&record.data));
        }
        Self(bytes)
    }

    /// Answers a query that [`query`] made. A datagram that the client has not offered to take is truncated.
    pub(super) fn to(query: &[u8], is_udp: bool, script: impl Fn(&str) -> Vec<Record>) -> Self {
        let mut labels = Vec::new();
        let mut rest = &query[HEADER_LENGTH..];
        while rest[0] != 0 {
            let (label, after) = rest[1..].split_at(rest[0].into());
            labels.push(String::from_utf8_lossy(label));
            rest = after;
        }
        let name = labels.join(".");
        let wants_ipv6 = rest[1..3] == TYPE_AAAA.to_be_bytes();
        let reply = Self::new(&name, wants_ipv6, &script(&name));
        if is_udp && reply.0.len() > MAX_WITHOUT_EDNS && !query.ends_with(&EDNS) {
            return Self(start(RECURSIVE_RESPONSE | TRUNCATED, 0, 0, &name, wants_ipv6));
        }
        reply
    }

    pub fn is_truncated(&self) -> bool {
        u16::from_be_bytes([self.0[2], self.0[3]]) & TRUNCATED != 0
    }
}

pub(super) fn query(name: &str, wants_ipv6: bool, has_edns: bool) -> Vec<u8> {
    let mut bytes = start(RECURSION_DESIRED, 0, has_edns.into(), name, wants_ipv6);
    if has_edns {
        bytes.extend(EDNS);
    }
    bytes
}

pub(super) fn with_length(bytes: &[u8]) -> Vec<u8> {
    let length = u16::try_from(bytes.len()).expect("at most 65,535 bytes");
    [&length.to_be_bytes(), bytes].concat()
}

pub(super) fn read_with_length(mut stream: impl std::io::Read) -> std::io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message)?;
    Ok(message)
}

/// Returns the header and the question. Each query has a socket of its own, so all have the ID 1.
fn start(flags: u16, answers: usize, additional: u16, name: &str, wants_ipv6: bool) -> Vec<u8> {
    let header = [1, flags, 1, answers as u16, 0, additional].map(u16::to_be_bytes);
    let question = [address_type(wants_ipv6), CLASS_IN].map(u16::to_be_bytes);
    [header.concat(), encode_name(name), question.concat()].concat()
}

fn address_type(is_ipv6: bool) -> u16 {
    if is_ipv6 { TYPE_AAAA } else { TYPE_A }
}

fn encode_name(name: &str) -> Vec<u8> {
    let labels = name.split('.').chain([""]);
    labels
        .flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat())
        .collect()
}
