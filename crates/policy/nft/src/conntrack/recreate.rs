//! Replacing a conntrack entry with a copy that has a label.
//!
//! The kernel makes room for labels only when it creates an entry, and only while some rule sets one. So
//! an entry that is older than our table has none.

use std::io;

use fairlead_netlink::{AttributeWriter, Attributes, Request, flags};

use super::{Conntrack, DELETE, Flow, LABELS, MARK, ORIGINAL, REPLY, STATUS, TERMINATED_LABEL, UPDATE, ZONE};

const PROTOCOL_INFO: u16 = 4;
const SOURCE_NAT: u16 = 6;
const TIMEOUT: u16 = 7;
const DESTINATION_NAT: u16 = 13;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
/// For IPv4, and for IPv6.
const SOURCE_ADDRESS: [u16; 2] = [1, 3];
const DESTINATION_ADDRESS: [u16; 2] = [2, 4];
const NAT_FIRST_ADDRESS: [u16; 2] = [1, 4];
const NAT_PORTS: u16 = 3;
const NAT_FIRST_PORT: u16 = 1;
const TCP_INFO: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS: [u16; 2] = [4, 5];
const TCP_BE_LIBERAL: u8 = 0x08;
/// Seen a reply, assured and confirmed. The kernel sets the other bits itself.
const STATUS_COPIED: u32 = 0x2 | 0x4 | 0x8;
const STATUS_SOURCE_NAT: u32 = 0x10;
const STATUS_DESTINATION_NAT: u32 = 0x20;
const MAX_ATTEMPTS: usize = 8;

/// One end of the reply tuple that NAT has changed.
struct Translation {
    attribute: u16,
    address: u16,
    port: u16,
    /// The same end in the original tuple.
    original_address: u16,
    original_port: u16,
}

impl Conntrack {
    pub(super) fn recreate_with_label(&mut self, flow: &Flow) -> io::Result<()> {
        let copy = Request::one(
            UPDATE,
            flags::ACK | flags::CREATE | flags::EXCLUSIVE,
            &flow.header(),
            |entry| {
                write_copy(entry, flow);
            },
        );
        for _ in 0..MAX_ATTEMPTS {
            // A packet from either end may make a new entry between the deletion and the copy.
            self.change(DELETE, flow, ORIGINAL, |_| {})?;
            self.change(DELETE, flow, REPLY, |_| {})?;
            match self.0.request(copy.clone(), |_| {}) {
                Err(refusal) if refusal.error.kind() == io::ErrorKind::AlreadyExists => {}
                result => return result.map_err(|refusal| refusal.error),
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }
}

fn write_copy(entry: &mut AttributeWriter<'_>, flow: &Flow) {
    let old = flow.attributes();
    let (original, reply) = (old.nested(ORIGINAL), old.nested(REPLY));
    let family = usize::from(flow.tuple.client.is_ipv6());
    let status = old.be32(STATUS).unwrap_or_default();
    let translations = translations(status, family);

    entry.nested_bytes(ORIGINAL, original.0);
    // The kernel translates packets only if it changes the reply tuple itself.
    entry.nested(REPLY, |tuple| {
        write_reply_before_nat(tuple, original, reply, &translations)
    });
    for translation in &translations {
        entry.nested(translation.attribute, |range| {
            let address = reply.nested(TUPLE_ADDRESSES).get(translation.address);
            range.bytes(NAT_FIRST_ADDRESS[family], address.unwrap_or_default());
            if let Some(port) = reply.nested(TUPLE_PROTOCOL).get(translation.port) {
                range.nested(NAT_PORTS, |ports| _ = ports.bytes(NAT_FIRST_PORT, port));
            }
        });
    }
    for (attribute, value) in old
        .iter()
        .filter(|(attribute, _)| [TIMEOUT, MARK, ZONE].contains(attribute))
    {
        entry.bytes(attribute, value);
    }
    entry.be32(STATUS, status & STATUS_COPIED);
    entry.nested(PROTOCOL_INFO, |info| {
        write_protocol_info(info, old.nested(PROTOCOL_INFO))
    });
    entry.bytes(LABELS, &TERMINATED_LABEL);
}

fn translations(status: u32, family: usize) -> Vec<Translation> {
    let mut translations = Vec::new();
    if status & STATUS_DESTINATION_NAT != 0 {
        translations.push(Translation {
            attribute: DESTINATION_NAT,
            address: SOURCE_ADDRESS[family],
            port: SOURCE_PORT,
            original_address: DESTINATION_ADDRESS[family],
            original_port: DESTINATION_PORT,
        });
    }
    if status & STATUS_SOURCE_NAT != 0 {
        translations.push(Translation {
            attribute: SOURCE_NAT,
            address: DESTINATION_ADDRESS[family],
            port: DESTINATION_PORT,
            original_address: SOURCE_ADDRESS[family],
            original_port: SOURCE_PORT,
        });
    }
    translations
}

fn write_reply_before_nat(
    tuple: &mut AttributeWriter<'_>,
    original: Attributes<'_>,
    reply: Attributes<'_>,
    translations: &[Translation],
) {
    for (part, value) in reply.iter() {
        let in_original = |field| {
            translations.iter().find_map(|translation| match part {
                TUPLE_ADDRESSES if field == translation.address => Some(translation.original_address),
                TUPLE_PROTOCOL if field == translation.port => Some(translation.original_port),
                _ => None,
            })
        };
        if ![TUPLE_ADDRESSES, TUPLE_PROTOCOL].contains(&part) {
            tuple.bytes(part, value);
            continue;
        }
        tuple.nested(part, |fields| {
            for (field, value) in Attributes(value).iter() {
                let before = in_original(field).and_then(|field| original.nested(part).get(field));
                fields.bytes(field, before.unwrap_or(value));
            }
        });
    }
}

fn write_protocol_info(info: &mut AttributeWriter<'_>, old: Attributes<'_>) {
    for (protocol, fields) in old.iter() {
        match Attributes(fields).get(TCP_STATE).filter(|_| protocol == TCP_INFO) {
            // The windows cannot be copied, and a segment outside them would lose its entry and so its label.
            Some(state) => info.nested(TCP_INFO, |tcp| {
                tcp.bytes(TCP_STATE, state);
                for direction in TCP_FLAGS {
                    tcp.bytes(direction, &[TCP_BE_LIBERAL; 2]);
                }
            }),
            None => info.nested_bytes(protocol, fields),
        };
    }
}
