//! Replaces a conntrack entry with a copy that has a label.
//!
//! The kernel makes room for labels only when it creates an entry, and only while some rule sets one. So
//! an entry that is older than our table has none.

use std::io;

use fairlead_netlink::{AttributeWriter, Attributes, Request, flags};

use super::{Conntrack, DELETE, Flow, TERMINATED_LABEL, UPDATE};
use crate::uapi::*;

/// Each of these has the attribute for IPv4, and then that for IPv6.
const SOURCE_ADDRESS: [u16; 2] = [CTA_IP_V4_SRC, CTA_IP_V6_SRC];
const DESTINATION_ADDRESS: [u16; 2] = [CTA_IP_V4_DST, CTA_IP_V6_DST];
const NAT_FIRST_ADDRESS: [u16; 2] = [CTA_NAT_V4_MINIP, CTA_NAT_V6_MINIP];
const TCP_FLAGS: [u16; 2] = [CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, CTA_PROTOINFO_TCP_FLAGS_REPLY];
/// The kernel sets the other bits itself.
const STATUS_COPIED: u32 = IPS_SEEN_REPLY | IPS_ASSURED | IPS_CONFIRMED;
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
            self.change(DELETE, flow, CTA_TUPLE_ORIG, |_| {})?;
            self.change(DELETE, flow, CTA_TUPLE_REPLY, |_| {})?;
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
    let original = old.nested(CTA_TUPLE_ORIG);
    let reply = old.nested(CTA_TUPLE_REPLY);
    let family = usize::from(flow.tuple.client.is_ipv6());
    let status = old.be32(CTA_STATUS).unwrap_or_default();
    let translations = translations(status, family);

    entry.nested_bytes(CTA_TUPLE_ORIG, original.0);
    // The kernel translates packets only if it changes the reply tuple itself.
    entry.nested(CTA_TUPLE_REPLY, |tuple| {
        write_reply_before_nat(tuple, original, reply, &translations)
    });
    for translation in &translations {
        entry.nested(translation.attribute, |range| {
            let address = reply.nested(CTA_TUPLE_IP).get(translation.address);
            range.bytes(NAT_FIRST_ADDRESS[family], address.unwrap_or_default());
            if let Some(port) = reply.nested(CTA_TUPLE_PROTO).get(translation.port) {
                range.nested(CTA_NAT_PROTO, |ports| {
                    _ = ports.bytes(CTA_PROTONAT_PORT_MIN, port)
                });
            }
        });
    }
    for (attribute, value) in old
        .iter()
        .filter(|(attribute, _)| [CTA_TIMEOUT, CTA_MARK, CTA_ZONE].contains(attribute))
    {
        entry.bytes(attribute, value);
    }
    entry.be32(CTA_STATUS, status & STATUS_COPIED);
    entry.nested(CTA_PROTOINFO, |info| {
        write_protocol_info(info, old.nested(CTA_PROTOINFO))
    });
    entry.bytes(CTA_LABELS, &TERMINATED_LABEL);
}

fn translations(status: u32, family: usize) -> Vec<Translation> {
    let mut translations = Vec::new();
    if status & IPS_DST_NAT != 0 {
        translations.push(Translation {
            attribute: CTA_NAT_DST,
            address: SOURCE_ADDRESS[family],
            port: CTA_PROTO_SRC_PORT,
            original_address: DESTINATION_ADDRESS[family],
            original_port: CTA_PROTO_DST_PORT,
        });
    }
    if status & IPS_SRC_NAT != 0 {
        translations.push(Translation {
            attribute: CTA_NAT_SRC,
            address: DESTINATION_ADDRESS[family],
            port: CTA_PROTO_DST_PORT,
            original_address: SOURCE_ADDRESS[family],
            original_port: CTA_PROTO_SRC_PORT,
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
                CTA_TUPLE_IP if field == translation.address => Some(translation.original_address),
                CTA_TUPLE_PROTO if field == translation.port => Some(translation.original_port),
                _ => None,
            })
        };
        if ![CTA_TUPLE_IP, CTA_TUPLE_PROTO].contains(&part) {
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
        match Attributes(fields)
            .get(CTA_PROTOINFO_TCP_STATE)
            .filter(|_| protocol == CTA_PROTOINFO_TCP)
        {
            // The windows cannot be copied, and a segment outside them would lose its entry and so its label.
            Some(state) => info.nested(CTA_PROTOINFO_TCP, |tcp| {
                tcp.bytes(CTA_PROTOINFO_TCP_STATE, state);
                for direction in TCP_FLAGS {
                    tcp.bytes(direction, &[IP_CT_TCP_FLAG_BE_LIBERAL; 2]);
                }
            }),
            None => info.nested_bytes(protocol, fields),
        };
    }
}
