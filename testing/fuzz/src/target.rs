//! Feeds arbitrary bytes to the cache of learned addresses, and checks what it makes of them.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::time::Instant;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use fairlead_model::Uid;
use fairlead_policy_dns::{Cache, Config, Element, Pod};

const POD: [u8; 4] = [192, 0, 2, 10];
const POD_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10);
const PATTERNS: [&str; 2] = ["api.example.com", "*.cdn.test"];
const SMALL_BUDGET: usize = 4;
const MAX_PAYLOAD: usize = 65_000;
/// In bytes, of which each segment costs a 300th at least. That is just past both limits, and keeps runs short.
const MAX_WORK: usize = 400_000;

/// The first byte of an input whose segments are multiplied.
pub const FLOOD: u8 = 0xfe;
pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
const RST: u8 = 4;

/// The first byte chooses how the rest is read. Returns the number of elements that were learned.
pub fn run(input: &[u8]) -> usize {
    let Some((mode, rest)) = input.get(..MAX_PAYLOAD).unwrap_or(input).split_first() else {
        return 0;
    };
    let mut node = Node::new(SMALL_BUDGET);
    match mode % 4 {
        0 => node.receive(rest),
        1 => node.receive(&udp(rest)),
        2 => arbitrary_segments(&mut node, rest, *mode == FLOOD),
        _ => return compare_tcp_with_udp(rest).unwrap_or(0),
    }
    assert!(node.installed.len() <= SMALL_BUDGET);
    node.installed.len()
}

/// Each segment has a port, flags, a sequence number, a length and data. In a flood, it is repeated on further
/// ports and padded, so that a short input reaches the limits on streams and bytes.
fn arbitrary_segments(node: &mut Node, mut input: &[u8], is_flood: bool) {
    let mut budget = MAX_WORK;
    while let Some((&[port, repeats, flags, a, b, c, d, padding, length], rest)) = input.split_first_chunk() {
        let (repeats, padding) = if is_flood { (repeats, padding) } else { (0, 0) };
        let (data, rest) = rest.split_at(rest.len().min(length.into()));
        let data = [data, &vec![0xff; usize::from(padding) * 250]].concat();
        for port in (u16::from(port)..).take(usize::from(repeats) + 1) {
            let Some(left) = budget.checked_sub(data.len().max(MAX_WORK / 300)) else {
                return;
            };
            budget = left;
            node.receive(&tcp(port, flags, u32::from_be_bytes([a, b, c, d]), &data));
        }
        input = rest;
    }
}

/// However a stream is cut, repeated and reordered, it teaches what its messages teach as datagrams. The input
/// is a first sequence number, a list of ranges to send early, and the stream.
fn compare_tcp_with_udp(input: &[u8]) -> Option<usize> {
    let (&[a, b, c, d, count], rest) = input.split_first_chunk()?;
    let (early, stream) = rest.split_at_checked(usize::from(count) * 3)?;
    let first = u32::from_be_bytes([a, b, c, d]);

    let mut over_tcp = Node::new(usize::MAX);
    over_tcp.receive(&tcp(1, SYN, first.wrapping_sub(1), &[]));
    let early = (early.chunks(3)).map(|range| (usize::from(range[0]) << 8 | usize::from(range[1]), range[2]));
    for (start, length) in early.chain((0..stream.len()).step_by(200).map(|start| (start, 200))) {
        let start = start % (stream.len() + 1);
        let end = stream.len().min(start + usize::from(length));
        let flags = if end == stream.len() { FIN } else { 0 };
        over_tcp.receive(&tcp(
            1,
            flags,
            first.wrapping_add(start as u32),
            &stream[start..end],
        ));
    }

    let mut over_udp = Node::new(usize::MAX);
    let mut rest = stream;
    while let [high, low, body @ ..] = rest
        && let Some((message, after)) = body.split_at_checked(usize::from(*high) << 8 | usize::from(*low))
    {
        over_udp.receive(&udp(message));
        rest = after;
    }
    assert_eq!(over_tcp.installed, over_udp.installed);
    let [tcp, udp] = [&over_tcp, &over_udp].map(|node| node.cache.stats());
    assert_eq!((tcp.answers, tcp.malformed), (udp.answers, udp.malformed));
    Some(over_tcp.installed.len())
}

/// A cache with one pod, and the elements that its changes leave in a dataplane.
struct Node {
    cache: Cache,
    installed: BTreeSet<Element>,
}

impl Node {
    fn new(max_per_pod: usize) -> Self {
        let mut cache = Cache::new(Config {
            max_per_pod,
            ..Config::default()
        });
        let pod = Pod {
            addresses: [POD.into(), POD_V6.into()].into(),
            patterns: PATTERNS.map(|text| text.parse().expect("a pattern")).into(),
        };
        cache.set_pods([(Uid::new("pod"), pod)].into());
        Self {
            cache,
            installed: BTreeSet::new(),
        }
    }

    fn receive(&mut self, packet: &[u8]) {
        let changes = self.cache.observe(packet, Instant::now());
        for element in &changes.delete {
            assert!(self.installed.remove(element) && !self.cache.contains(element));
        }
        for element in changes.add {
            let name = self.cache.name_of(element.pod, element.address);
            assert!(name.is_some_and(|name| name.bytes().all(|byte| byte.is_ascii_graphic())));
            self.installed.insert(element);
        }
        assert_eq!(self.installed.len(), self.cache.stats().addresses);
    }
}

fn ip() -> PacketBuilderStep<IpHeaders> {
    PacketBuilder::ipv4([192, 0, 2, 53], POD, 64)
}

pub fn udp(message: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    ip().udp(53, 1).write(&mut packet, message).expect("it fits");
    packet
}

fn tcp(port: u16, flags: u8, sequence: u32, data: &[u8]) -> Vec<u8> {
    let mut header = etherparse::TcpHeader::new(53, port, sequence, 1000);
    [header.fin, header.syn, header.rst] = [FIN, SYN, RST].map(|flag| flags & flag != 0);
    let mut packet = Vec::new();
    ip().tcp_header(header).write(&mut packet, data).expect("it fits");
    packet
}
