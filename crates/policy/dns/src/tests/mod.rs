//! Tests through the public interface, with whole IP packets.

mod answers;
mod budgets;
mod lifetimes;
mod model;
mod reassembly;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use fairlead_model::Uid;
use fairlead_testkit::arbitrary::address;
use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, Question, ResourceRecord, TYPE};

use crate::{Cache, Config, Element, Pod};

const POD: &str = "192.0.2.10";
const POD_V6: &str = "2001:db8::10";
const OTHER_POD: &str = "192.0.2.11";
const API: &str = "api.example.com";

fn at(seconds: u64) -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_secs(seconds)
}

fn pod(addresses: &[&str], patterns: &[&str]) -> Pod {
    Pod {
        addresses: addresses.iter().map(|text| address(text)).collect(),
        patterns: patterns.iter().map(|text| text.parse().unwrap()).collect(),
    }
}

fn pods<const N: usize>(pods: [(&str, Pod); N]) -> BTreeMap<Uid, Pod> {
    pods.into_iter().map(|(uid, pod)| (Uid::new(uid), pod)).collect()
}

/// Returns a cache with a dual-stack pod and an IPv4 pod, which have the same patterns.
fn cache_with(config: Config, patterns: &[&str]) -> Cache {
    let mut cache = Cache::new(config);
    cache.set_pods(pods([
        ("a", pod(&[POD, POD_V6], patterns)),
        ("b", pod(&[OTHER_POD], patterns)),
    ]));
    cache
}

fn cache(patterns: &[&str]) -> Cache {
    cache_with(Config::default(), patterns)
}

fn element(pod: &str, pattern: &str, learned: &str) -> Element {
    Element {
        pod: address(pod),
        pattern: pattern.parse().unwrap(),
        address: address(learned),
    }
}

/// Returns an address of the benchmark range.
fn nth(n: usize) -> String {
    format!("198.18.{}.{}", n / 256, n % 256)
}

/// Each record is an owner, a TTL, and an address or the target of a CNAME.
fn reply<'a>(question: &'a str, records: &[(&'a str, u32, &'a str)]) -> Packet<'a> {
    let mut packet = Packet::new_reply(1);
    let name = Name::new_unchecked;
    (packet.questions).push(Question::new(
        name(question),
        TYPE::A.into(),
        CLASS::IN.into(),
        false,
    ));
    for &(owner, ttl, value) in records {
        let data = match value.parse() {
            Ok(IpAddr::V4(address)) => RData::A(address.into()),
            Ok(IpAddr::V6(address)) => RData::AAAA(address.into()),
            Err(_) => RData::CNAME(CNAME(name(value))),
        };
        (packet.answers).push(ResourceRecord::new(name(owner), CLASS::IN, ttl, data));
    }
    packet
}

fn message(question: &str, records: &[(&str, u32, &str)]) -> Vec<u8> {
    reply(question, records).build_bytes_vec_compressed().unwrap()
}

fn message_with_addresses(name: &str, ttl: u32, numbers: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let addresses: Vec<_> = numbers.into_iter().map(nth).collect();
    let records: Vec<_> = addresses.iter().map(|address| (name, ttl, &**address)).collect();
    message(name, &records)
}

fn ip(to: &str) -> PacketBuilderStep<IpHeaders> {
    match address(to) {
        IpAddr::V4(to) => PacketBuilder::ipv4([192, 0, 2, 53], to.octets(), 64),
        IpAddr::V6(to) => PacketBuilder::ipv6((to.to_bits() + 1).to_be_bytes(), to.octets(), 64),
    }
}

fn udp(to: &str, message: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    ip(to).udp(53, 40000).write(&mut packet, message).unwrap();
    packet
}

/// Returns a packet that gives `to` one address for `name`.
fn answer(to: &str, name: &str, ttl: u32, learned: &str) -> Vec<u8> {
    udp(to, &message(name, &[(name, ttl, learned)]))
}
