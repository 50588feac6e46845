//! Reassembles the DNS messages that resolvers send to one pod over TCP.
//!
//! A connection is followed only from its SYN-ACK. Guessing where a message starts would be unsafe: a pod can
//! steer segment boundaries with its window, and so have the text of a TXT record read as an answer.

use std::collections::BTreeMap;
use std::net::SocketAddr;

pub const MAX_STREAMS: usize = 256;
/// The most that is buffered for one pod. It fits a few messages of the largest size.
pub const MAX_BYTES: usize = 256 * 1024;
/// What an out-of-order segment is charged beyond its data, so that tiny ones are not free.
const SEGMENT_OVERHEAD: usize = 64;

pub struct Segment<'a> {
    pub resolver: SocketAddr,
    pub client: SocketAddr,
    pub sequence: u32,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
    pub data: &'a [u8],
}

#[derive(Debug, Default)]
pub struct Reassembled {
    /// The messages that the segment completed, without their length prefixes.
    pub messages: Vec<Vec<u8>>,
    pub streams_dropped: u64,
    pub is_untracked: bool,
}

#[derive(Debug, Default)]
pub struct Streams {
    streams: BTreeMap<(SocketAddr, SocketAddr), Stream>,
    segments_seen: u64,
}

impl Streams {
    pub fn push(&mut self, segment: &Segment) -> Reassembled {
        let key = (segment.resolver, segment.client);
        let mut result = Reassembled::default();
        if segment.rst {
            self.streams.remove(&key);
            return result;
        }
        // The SYN takes one sequence number. Data can come with it, under TCP Fast Open.
        let sequence = segment.sequence.wrapping_add(segment.syn.into());
        if segment.syn && self.streams.get(&key).is_none_or(|known| known.first != sequence) {
            self.streams.insert(key, Stream::new(sequence));
        }
        let Some(stream) = self.streams.get_mut(&key) else {
            result.is_untracked = !segment.data.is_empty();
            return result;
        };
        self.segments_seen += 1;
        stream.last_used = self.segments_seen;

        if stream.is_beyond_window(sequence) {
            self.streams.remove(&key);
            result.streams_dropped = 1;
            return result;
        }
        stream.insert(sequence, segment.data, segment.fin);
        result.messages = stream.take_messages();
        if stream.is_finished() {
            self.streams.remove(&key);
        }
        result.streams_dropped = self.trim();
        result
    }

    pub fn bytes(&self) -> usize {
        self.streams.values().map(Stream::bytes).sum()
    }

    /// Drops the least recently used streams until both limits hold, and returns how many.
    fn trim(&mut self) -> u64 {
        let mut dropped = 0;
        loop {
            let has_too_many = self.streams.len() > MAX_STREAMS;
            if !has_too_many && self.bytes() <= MAX_BYTES {
                return dropped;
            }
            let oldest = (self.streams.iter())
                .filter(|(_, stream)| has_too_many || stream.bytes() > 0)
                .min_by_key(|(_, stream)| stream.last_used);
            let Some((&key, _)) = oldest else {
                return dropped;
            };
            self.streams.remove(&key);
            dropped += 1;
        }
    }
}

/// One direction of a connection. Offsets count from its first byte, so unlike sequence numbers they never wrap.
#[derive(Debug, Default)]
struct Stream {
    /// The sequence number of the first byte.
    first: u32,
    /// The offset of the first byte that has not arrived.
    next: i64,
    /// The offset of the FIN.
    end: Option<i64>,
    /// The bytes before `next` that do not yet make a whole message.
    partial: Vec<u8>,
    out_of_order: BTreeMap<i64, Vec<u8>>,
    out_of_order_bytes: usize,
    last_used: u64,
}

impl Stream {
    fn new(first: u32) -> Self {
        Self {
            first,
            ..Self::default()
        }
    }

    fn offset_of(&self, sequence: u32) -> i64 {
        let expected = self.first.wrapping_add(self.next as u32);
        self.next + i64::from(sequence.wrapping_sub(expected).cast_signed())
    }

    /// Such a gap means that segments passed unseen, and they will not be sent again.
    fn is_beyond_window(&self, sequence: u32) -> bool {
        self.offset_of(sequence) - self.next > MAX_BYTES as i64
    }

    fn insert(&mut self, sequence: u32, data: &[u8], fin: bool) {
        let offset = self.offset_of(sequence);
        if fin {
            self.end = Some(offset + data.len() as i64);
        }
        if offset > self.next {
            return self.keep_for_later(offset, data);
        }
        self.append(offset, data);
        while let Some(entry) = self.out_of_order.first_entry()
            && *entry.key() <= self.next
        {
            let (offset, data) = entry.remove_entry();
            self.out_of_order_bytes -= data.len() + SEGMENT_OVERHEAD;
            self.append(offset, &data);
        }
    }

    fn keep_for_later(&mut self, offset: i64, data: &[u8]) {
        if data.len() <= self.out_of_order.get(&offset).map_or(0, Vec::len) {
            return;
        }
        self.out_of_order_bytes += data.len() + SEGMENT_OVERHEAD;
        if let Some(shorter) = self.out_of_order.insert(offset, data.to_vec()) {
            self.out_of_order_bytes -= shorter.len() + SEGMENT_OVERHEAD;
        }
    }

    /// Appends the part of `data` that is new. It starts at or before `next`.
    fn append(&mut self, offset: i64, data: &[u8]) {
        let new = data.get((self.next - offset) as usize..).unwrap_or_default();
        self.partial.extend_from_slice(new);
        self.next += new.len() as i64;
    }

    fn take_messages(&mut self) -> Vec<Vec<u8>> {
        let mut messages = Vec::new();
        let mut rest = &self.partial[..];
        while let Some((length, body)) = rest.split_first_chunk()
            && let Some((message, after)) = body.split_at_checked(u16::from_be_bytes(*length).into())
        {
            messages.push(message.to_vec());
            rest = after;
        }
        if !messages.is_empty() {
            // A new buffer frees the old one's capacity, so an idle connection holds nothing.
            self.partial = rest.to_vec();
        }
        messages
    }

    fn is_finished(&self) -> bool {
        self.end.is_some_and(|end| self.next >= end)
    }

    fn bytes(&self) -> usize {
        self.partial.len() + self.out_of_order_bytes
    }
}
