//! Parses netlink messages and attributes. Whatever is truncated reads as absent.

use std::net::IpAddr;

use crate::{
    ALIGNMENT, ATTRIBUTE_HEADER, ATTRIBUTE_TYPE_OFFSET, MESSAGE_FLAGS_OFFSET, MESSAGE_HEADER,
    MESSAGE_PORT_OFFSET, MESSAGE_SEQUENCE_OFFSET, MESSAGE_TYPE_OFFSET,
};

/// The upper two bits of an attribute's kind are flags.
const NLA_TYPE_MASK: u16 = 0x3fff;

#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    /// In a notification, this is the socket whose request caused it.
    pub port: u32,
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// Returns the attributes that follow a fixed header of this length.
    pub fn attributes(&self, header: usize) -> Attributes<'a> {
        Attributes(self.payload.get(header..).unwrap_or_default())
    }
}

pub fn messages(datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    let length = |record: &[u8]| usize::try_from(u32::from_ne_bytes(at(record, 0)?)).ok();
    records(datagram, MESSAGE_HEADER, length).filter_map(|record| {
        Some(Message {
            kind: u16::from_ne_bytes(at(record, MESSAGE_TYPE_OFFSET)?),
            flags: u16::from_ne_bytes(at(record, MESSAGE_FLAGS_OFFSET)?),
            sequence: u32::from_ne_bytes(at(record, MESSAGE_SEQUENCE_OFFSET)?),
            port: u32::from_ne_bytes(at(record, MESSAGE_PORT_OFFSET)?),
            payload: record.get(MESSAGE_HEADER..)?,
        })
    })
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let length = |record: &[u8]| Some(u16::from_ne_bytes(at(record, 0)?).into());
        records(self.0, ATTRIBUTE_HEADER, length).filter_map(|record| {
            Some((
                u16::from_ne_bytes(at(record, ATTRIBUTE_TYPE_OFFSET)?) & NLA_TYPE_MASK,
                record.get(ATTRIBUTE_HEADER..)?,
            ))
        })
    }

    /// Returns the entries of a list, each of which holds nested attributes.
    pub fn entries(self) -> impl Iterator<Item = Self> {
        self.iter().map(|(_, value)| Self(value))
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.iter()
            .find(|(found, _)| *found == kind)
            .map(|(_, value)| value)
    }

    /// Returns the attributes nested in this one, or none if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        str::from_utf8(self.get(kind)?.strip_suffix(&[0])?).ok()
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.try_into().ok()
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        self.array::<4>(kind)
            .map(IpAddr::from)
            .or_else(|| self.array::<16>(kind).map(IpAddr::from))
    }
}

/// Splits messages or attributes. Each starts with a length that counts its header, and is padded.
fn records(
    mut bytes: &[u8],
    header: usize,
    length: impl Fn(&[u8]) -> Option<usize>,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..length(bytes).filter(|&length| length >= header)?)?;
        bytes = bytes
            .get(record.len().next_multiple_of(ALIGNMENT)..)
            .unwrap_or_default();
        Some(record)
    })
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use fairlead_testkit::arbitrary;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Returns the bytes that these attributes account for, at every depth.
    fn read_deep(attributes: Attributes<'_>) -> usize {
        let read = |(kind, value): (u16, &[u8])| {
            _ = (
                attributes.text(kind),
                attributes.be32(kind),
                attributes.address(kind),
            );
            assert!(read_deep(Attributes(value)) <= value.len());
            ATTRIBUTE_HEADER + value.len()
        };
        attributes.iter().map(read).sum()
    }

    proptest! {
        #![proptest_config(arbitrary::seeded(3000))]

        /// The words are small, so that many of them pass for lengths.
        #[test]
        fn no_bytes_are_read_twice_or_past_the_end(words in vec(0..80_u32, 0..40), cut in 0..4_usize) {
            let mut datagram: Vec<_> = words.into_iter().flat_map(u32::to_ne_bytes).collect();
            datagram.truncate(datagram.len().saturating_sub(cut));
            let read = messages(&datagram).map(|message| {
                assert!(read_deep(message.attributes(4)) <= message.payload.len());
                MESSAGE_HEADER + message.payload.len()
            });
            assert!(read.sum::<usize>() <= datagram.len());
        }
    }
}
