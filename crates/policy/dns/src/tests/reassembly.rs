//! DNS over TCP.

use std::collections::BTreeSet;

use fairlead_testkit::arbitrary::seeded;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::tcp::{MAX_BYTES, MAX_STREAMS};

#[derive(Clone, Copy)]
enum Flag {
    None,
    Syn,
    Fin,
    Rst,
}

/// The resolver's side of a connection.
#[derive(Clone, Copy)]
struct Connection {
    pod: &'static str,
    port: u16,
    /// The sequence number of the first byte.
    first: u32,
}

impl Connection {
    fn open(cache: &mut Cache, pod: &'static str, port: u16, first: u32) -> Self {
        let connection = Self { pod, port, first };
        connection.send_with(cache, Flag::Syn, 0, &[]);
        connection
    }

    fn send(self, cache: &mut Cache, offset: usize, data: &[u8]) -> Vec<Element> {
        self.send_with(cache, Flag::None, offset, data)
    }

    fn send_with(self, cache: &mut Cache, flag: Flag, offset: usize, data: &[u8]) -> Vec<Element> {
        let sequence = self.first.wrapping_add(offset as u32);
        let tcp = |sequence| ip(self.pod).tcp(53, self.port, sequence, 1000).ack(1);
        let tcp = match flag {
            Flag::None => tcp(sequence),
            Flag::Syn => tcp(sequence.wrapping_sub(1)).syn(),
            Flag::Fin => tcp(sequence).fin(),
            Flag::Rst => tcp(sequence).rst(),
        };
        let mut packet = Vec::new();
        tcp.write(&mut packet, data).unwrap();
        cache.observe(&packet, at(0)).add
    }
}

fn framed(numbers: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let message = message_with_addresses(API, 5, numbers);
    [&(message.len() as u16).to_be_bytes()[..], &message].concat()
}

proptest! {
    #![proptest_config(seeded(300))]

    /// The pod can read a message once it has every byte up to the message's end.
    #[test]
    fn a_message_is_learned_with_the_segment_that_lets_the_pod_read_it(
        count in 1..5usize,
        first in prop_oneof![any::<u32>(), u32::MAX - 200..],
        pod in prop::sample::select(&[POD, POD_V6][..]),
        segments in prop::collection::vec((any::<Index>(), 1..90usize), 0..30),
    ) {
        let stream: Vec<u8> = (0..count).flat_map(|n| framed([n])).collect();
        let mut cache = cache(&[API]);
        let connection = Connection::open(&mut cache, pod, 1, first);
        let mut arrived = BTreeSet::new();
        let mut learned = Vec::new();
        let random = segments.iter().map(|(start, length)| (start.index(stream.len()), *length));
        for (start, length) in random.chain((0..stream.len()).step_by(7).map(|start| (start, 7))) {
            let end = stream.len().min(start + length);
            let flag = if end == stream.len() { Flag::Fin } else { Flag::None };
            learned.extend(connection.send_with(&mut cache, flag, start, &stream[start..end]));
            arrived.extend(start..end);
            let readable = (0..).take_while(|offset| arrived.contains(offset)).count() * count / stream.len();
            let expected: Vec<_> = (0..readable).map(|n| element(POD, API, &nth(n))).collect();
            prop_assert_eq!(&learned, &expected);
        }
        prop_assert_eq!(learned.len(), count);
    }
}

#[test]
fn the_largest_message_is_read_from_segments_in_reverse() {
    let stream = framed(0..4093);
    let mut cache = cache(&[API]);
    let connection = Connection::open(&mut cache, POD, 1, 0);
    for (n, data) in stream.chunks(536).enumerate().rev() {
        let expected = if n == 0 { 4093 } else { 0 };
        assert_eq!(connection.send(&mut cache, n * 536, data).len(), expected);
    }
}

#[test]
fn a_connection_teaches_nothing_before_its_handshake_or_after_its_end() {
    let stream = framed([0]);
    for end in [Flag::Fin, Flag::Rst] {
        let mut cache = cache(&[API]);
        let connection = Connection::open(&mut cache, POD, 1, 0);
        assert_eq!(
            Connection {
                port: 2,
                ..connection
            }
            .send(&mut cache, 0, &stream),
            []
        );
        assert_eq!(connection.send(&mut cache, 0, &stream).len(), 1);
        connection.send_with(&mut cache, end, stream.len(), &[]);
        assert_eq!(connection.send(&mut cache, stream.len(), &stream), []);
        assert_eq!(cache.stats().untracked_segments, 2);
    }
}

#[test]
fn a_repeated_handshake_changes_nothing_and_a_new_one_starts_again() {
    let stream = framed([0]);
    let mut cache = cache(&[API]);
    Connection::open(&mut cache, POD, 1, 0).send(&mut cache, 0, &stream[..9]);
    let same = Connection::open(&mut cache, POD, 1, 0);
    assert_eq!(same.send(&mut cache, 9, &stream[9..]).len(), 1);
    let fast_open = Connection { first: 7, ..same };
    assert_eq!(fast_open.send_with(&mut cache, Flag::Syn, 0, &stream).len(), 1);
}

#[test]
fn a_pod_with_too_many_connections_loses_its_own_least_recent() {
    let stream = framed([0]);
    let mut cache = cache(&[API]);
    let neighbour = Connection::open(&mut cache, OTHER_POD, 1, 0);
    let own: Vec<_> = (0..=MAX_STREAMS as u16)
        .map(|port| Connection::open(&mut cache, POD, port, 0))
        .collect();
    assert_eq!(cache.stats().streams_dropped, 1);
    assert_eq!(own[0].send(&mut cache, 0, &stream), []);
    assert_eq!(own[1].send(&mut cache, 0, &stream).len(), 1);
    assert_eq!(neighbour.send(&mut cache, 0, &stream).len(), 1);
}

#[test]
fn unfinished_messages_are_bounded_and_spare_idle_connections() {
    for (offset, data) in [(0, &[0xff; 60_000][..]), (1, &[0xff; 60_000][..])] {
        let mut cache = cache(&[API]);
        let idle = Connection::open(&mut cache, POD, 0, 0);
        for port in 1..=10 {
            Connection::open(&mut cache, POD, port, 0).send(&mut cache, offset, data);
            assert!(cache.pods[&Uid::new("a")].streams.bytes() <= MAX_BYTES);
        }
        assert_eq!(cache.stats().streams_dropped, 6);
        assert_eq!(idle.send(&mut cache, 0, &framed([0])).len(), 1);
    }
}

#[test]
fn a_connection_with_a_gap_that_cannot_be_filled_is_dropped() {
    let mut cache = cache(&[API]);
    let connection = Connection::open(&mut cache, POD, 1, 0);
    assert_eq!(connection.send(&mut cache, MAX_BYTES + 1, &framed([0])), []);
    assert_eq!(cache.stats().streams_dropped, 1);
}
