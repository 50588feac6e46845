//! Builds netlink requests.

use std::io;

use crate::{
    ALIGNMENT, ATTRIBUTE_HEADER, ATTRIBUTE_TYPE_OFFSET, MESSAGE_FLAGS_OFFSET, MESSAGE_HEADER,
    MESSAGE_SEQUENCE_OFFSET, MESSAGE_TYPE_OFFSET,
};

/// These are the `NLM_F_*` flags of `linux/netlink.h`.
pub mod flags {
    pub const ACK: u16 = 0x4;
    pub const DUMP: u16 = 0x300;
    pub const EXCLUSIVE: u16 = 0x200;
    pub const CREATE: u16 = 0x400;
    pub const APPEND: u16 = 0x800;
}

const NLM_F_REQUEST: u16 = 0x1;
const NLA_F_NESTED: u16 = 0x8000;

/// Messages that go to the kernel in one datagram.
#[derive(Clone, Debug, Default)]
pub struct Request {
    bytes: Vec<u8>,
    starts: Vec<usize>,
    overflowed: bool,
}

impl Request {
    pub fn one(
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: impl FnOnce(&mut AttributeWriter<'_>),
    ) -> Self {
        let mut request = Self::default();
        request.message(kind, flags, header, attributes);
        request
    }

    pub fn message(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: impl FnOnce(&mut AttributeWriter<'_>),
    ) {
        let start = self.bytes.len();
        self.starts.push(start);
        self.bytes.resize(start + MESSAGE_HEADER, 0);
        self.patch(start + MESSAGE_TYPE_OFFSET, &kind.to_ne_bytes());
        self.patch(
            start + MESSAGE_FLAGS_OFFSET,
            &(flags | NLM_F_REQUEST).to_ne_bytes(),
        );
        self.bytes.extend(header);
        attributes(&mut AttributeWriter(self));
        let length = u32::try_from(self.bytes.len() - start);
        self.overflowed |= length.is_err();
        self.patch(start, &length.unwrap_or_default().to_ne_bytes());
    }

    pub fn message_count(&self) -> usize {
        self.starts.len()
    }

    /// Returns the bytes to send, with sequence numbers that count up from `first`.
    pub fn numbered_from(mut self, first: u32) -> io::Result<Vec<u8>> {
        if self.overflowed {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "a netlink attribute is over 64 KiB",
            ));
        }
        for (index, start) in (0..).zip(std::mem::take(&mut self.starts)) {
            self.patch(
                start + MESSAGE_SEQUENCE_OFFSET,
                &first.wrapping_add(index).to_ne_bytes(),
            );
        }
        Ok(self.bytes)
    }

    fn patch(&mut self, offset: usize, value: &[u8]) {
        self.bytes[offset..offset + value.len()].copy_from_slice(value);
    }
}

pub struct AttributeWriter<'a>(&'a mut Request);

impl AttributeWriter<'_> {
    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |writer| writer.0.bytes.extend(value))
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |writer| writer.0.bytes.extend(value.bytes().chain([0])))
    }

    pub fn be32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nested(&mut self, kind: u16, inner: impl FnOnce(&mut Self)) -> &mut Self {
        self.attribute(kind | NLA_F_NESTED, inner)
    }

    /// Writes nested attributes that are already encoded, as in an earlier reply.
    pub fn nested_bytes(&mut self, kind: u16, encoded: &[u8]) -> &mut Self {
        self.bytes(kind | NLA_F_NESTED, encoded)
    }

    fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.bytes.len();
        self.0.bytes.resize(start + ATTRIBUTE_HEADER, 0);
        value(self);
        let request = &mut *self.0;
        let length = u16::try_from(request.bytes.len() - start);
        request.overflowed |= length.is_err();
        request.patch(start, &length.unwrap_or_default().to_ne_bytes());
        request.patch(start + ATTRIBUTE_TYPE_OFFSET, &kind.to_ne_bytes());
        request
            .bytes
            .resize(request.bytes.len().next_multiple_of(ALIGNMENT), 0);
        self
    }
}
