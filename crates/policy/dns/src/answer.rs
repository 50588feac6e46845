//! Finds in a DNS message the addresses that answer its question.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, RCODE, ResourceRecord, SimpleDnsError};

/// The cap that RFC 8767 recommends.
pub const MAX_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
/// Resolvers give up on shorter chains than this. It also ends a loop.
const MAX_CNAMES: usize = 32;
/// Where the header counts the authority and additional records.
const LATER_SECTION_COUNTS: std::ops::Range<usize> = 8..12;
/// A resolver points at labels. Only a crafted message, or data that looks like pointers, has even a short run.
const MAX_POINTER_RUN: u8 = 16;
const POINTER_FLAGS: u16 = 0xc000;

#[derive(Debug)]
pub struct Answer {
    /// The name in the question, then the target of each CNAME. Each comes with the shortest TTL of the CNAMEs
    /// that lead from it to the last name.
    pub names: Vec<(Arc<str>, Duration)>,
    /// The addresses of the last name, each with its TTL.
    pub addresses: Vec<(IpAddr, Duration)>,
}

impl Answer {
    /// Returns `None` for a message that is well formed and gives no address.
    pub fn parse(message: &[u8]) -> Result<Option<Self>, SimpleDnsError> {
        if has_long_pointer_run(message) {
            return Err(SimpleDnsError::InvalidDnsPacket);
        }
        // The later sections teach nothing, so a record there that the parser refuses must not lose the answer.
        let mut message = message.to_vec();
        if let Some(counts) = message.get_mut(LATER_SECTION_COUNTS) {
            counts.fill(0);
        }
        let packet = Packet::parse(&message)?;
        let is_success = packet.has_flags(PacketFlag::RESPONSE)
            && packet.opcode() == OPCODE::StandardQuery
            && packet.rcode() == RCODE::NoError;
        Ok(match &packet.questions[..] {
            [question] if is_success => Self::follow(&question.qname, &packet.answers),
            _ => None,
        })
    }

    fn follow<'a>(question: &'a Name<'a>, records: &'a [ResourceRecord<'a>]) -> Option<Self> {
        let records_of = |name: &'a Name<'a>| {
            (records.iter()).filter(move |record| record.class == CLASS::IN && is_same(&record.name, name))
        };
        let alias_of = |name| {
            records_of(name).find_map(|record| match &record.rdata {
                RData::CNAME(target) => Some((&target.0, ttl(record))),
                _ => None,
            })
        };

        let mut last = question;
        let mut names = vec![(to_text(last), MAX_TTL)];
        while let Some((target, alias_ttl)) = alias_of(last) {
            if names.len() > MAX_CNAMES {
                return None;
            }
            for (_, shortest) in &mut names {
                *shortest = alias_ttl.min(*shortest);
            }
            names.push((to_text(target), MAX_TTL));
            last = target;
        }
        let addresses: Vec<_> = records_of(last)
            .filter_map(|record| Some((address(record)?, ttl(record))))
            .collect();
        (!addresses.is_empty()).then_some(Self { names, addresses })
    }
}

/// Returns whether too many compression pointers lead straight to one another. The parser would follow them all
/// again for each name, which takes seconds for one large message.
fn has_long_pointer_run(message: &[u8]) -> bool {
    let mut runs: Vec<u8> = Vec::with_capacity(message.len());
    for (&high, &low) in message.iter().zip(message.iter().skip(1)) {
        let target = u16::from_be_bytes([high, low]).checked_sub(POINTER_FLAGS);
        let earlier = target.and_then(|target| runs.get(usize::from(target)));
        let run = earlier.map_or(0, |run| run + 1);
        if run > MAX_POINTER_RUN {
            return true;
        }
        runs.push(run);
    }
    false
}

fn address(record: &ResourceRecord) -> Option<IpAddr> {
    match &record.rdata {
        RData::A(a) => Some(Ipv4Addr::from(a.address).into()),
        // A connection to an IPv4-mapped address leaves the pod as IPv4.
        RData::AAAA(aaaa) => Some(Ipv6Addr::from(aaaa.address).to_canonical()),
        _ => None,
    }
}

/// RFC 2181 reads a TTL with its top bit set as zero.
fn ttl(record: &ResourceRecord) -> Duration {
    match i32::try_from(record.ttl) {
        Ok(_) => Duration::from_secs(record.ttl.into()).min(MAX_TTL),
        Err(_) => Duration::ZERO,
    }
}

fn is_same(a: &Name, b: &Name) -> bool {
    a.get_labels().len() == b.get_labels().len()
        && (a.as_bytes().zip(b.as_bytes())).all(|(a, b)| a.eq_ignore_ascii_case(b))
}

/// Writes a name in lower case, with no final dot. A label can hold any byte, so the unusual ones are escaped as
/// in a zone file: a dot must not pass for the end of a label, nor a line break reach a log.
fn to_text(name: &Name) -> Arc<str> {
    let mut text = String::new();
    for label in name.as_bytes() {
        if !text.is_empty() {
            text.push('.');
        }
        for &byte in label {
            if byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_' {
                text.push(byte.to_ascii_lowercase().into());
            } else {
                let _ = write!(text, "\\{byte:03}");
            }
        }
    }
    text.into()
}
