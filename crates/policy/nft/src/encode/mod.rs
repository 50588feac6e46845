//! Encodes a typed ruleset as the kernel's chains and sets, exactly as the `nft` program would.

pub(crate) mod dns;
pub(crate) mod flows;
pub(crate) mod loopback;
mod rules;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::Family;

use self::rules::rule;
use crate::dns::LEARNED_SET_SIZE;
use crate::ruleset::{Hook, LinkKey, Ruleset, Set};
use crate::state::{BaseChain, ChainState, Element, SetDefinition, SetState, TableState, octets};
use crate::uapi::*;

/// No socket has this owner. Comparing with it tests only that the packet has a socket.
pub(crate) const INVALID_UID: u32 = u32::MAX;

/// These are the `nft` program's numbers for data types. The kernel only stores them, for `nft` to print by.
const TYPE_IPV4_ADDRESS: u32 = 7;
const TYPE_IPV6_ADDRESS: u32 = 8;
const TYPE_PROTOCOL: u32 = 12;
const TYPE_PORT: u32 = 13;
const TYPE_INTERFACE_INDEX: u32 = 20;
const TYPE_CLASS_ID: u32 = 23;
/// The type of a concatenation has this many bits for each field.
const TYPE_BITS: u32 = 6;
const PORT_LENGTH: u32 = 2;

/// Says where a family's addresses are in a packet and in the registers.
struct Layout {
    nfproto: u8,
    source_offset: u32,
    length: u32,
    key_type: u32,
    /// This register follows one address.
    next_register: u32,
    /// These two registers follow a pair of addresses.
    port_registers: [u32; 2],
}

fn layout(family: Family) -> Layout {
    match family {
        Family::V4 => Layout {
            nfproto: NFPROTO_IPV4,
            source_offset: IPV4_SOURCE_OFFSET,
            length: 4,
            key_type: TYPE_IPV4_ADDRESS,
            next_register: NFT_REG32_01,
            port_registers: [NFT_REG32_02, NFT_REG32_03],
        },
        Family::V6 => Layout {
            nfproto: NFPROTO_IPV6,
            source_offset: IPV6_SOURCE_OFFSET,
            length: 16,
            key_type: TYPE_IPV6_ADDRESS,
            next_register: NFT_REG_2,
            port_registers: [NFT_REG_3, NFT_REG32_09],
        },
    }
}

impl From<&Ruleset> for TableState {
    fn from(ruleset: &Ruleset) -> Self {
        let chains = ruleset.chains.iter().map(|(name, chain)| {
            let base = chain.hook.clone().map(|(hook, priority)| {
                let (hook, device) = match hook {
                    Hook::Prerouting => (NF_INET_PRE_ROUTING, None),
                    Hook::Input => (NF_INET_LOCAL_IN, None),
                    Hook::Postrouting => (NF_INET_POST_ROUTING, None),
                    Hook::Ingress(link) => (NF_NETDEV_INGRESS, Some(link)),
                    Hook::Egress(link) => (NF_NETDEV_EGRESS, Some(link)),
                };
                BaseChain {
                    kind: "filter".into(),
                    hook,
                    priority,
                    policy: NF_ACCEPT.cast_unsigned(),
                    device,
                }
            });
            (
                name.clone(),
                ChainState {
                    base,
                    rules: Arc::new(chain.rules.iter().map(rule).collect()),
                },
            )
        });
        let sets = ruleset
            .sets
            .iter()
            .map(|(name, content)| (name.clone(), set(content)));
        Self {
            flags: Some(0),
            sets: sets.collect(),
            chains: chains.collect(),
        }
    }
}

fn set(set: &Set) -> SetState {
    let definition = |family: &Family, flags| SetDefinition {
        flags,
        key_type: layout(*family).key_type,
        key_length: layout(*family).length,
        size: 0,
    };
    let (definition, elements) = match set {
        Set::Addresses(family, members) => (
            definition(family, 0),
            members.iter().map(|ip| Element::new(octets(*ip))).collect(),
        ),
        Set::Peers(family, members) => (
            definition(family, SetDefinition::DYNAMIC),
            members.iter().map(|ip| Element::new(octets(*ip))).collect(),
        ),
        Set::Hairpins(family, members) => {
            let SetDefinition {
                key_type,
                key_length,
                flags,
                size,
            } = definition(family, 0);
            let pair = SetDefinition {
                flags,
                key_type: key_type << TYPE_BITS | key_type,
                key_length: 2 * key_length,
                size,
            };
            (
                pair,
                members
                    .iter()
                    .map(|address| Element::new(octets(*address).repeat(2)))
                    .collect(),
            )
        }
        Set::Jumps(family, jumps) => {
            let element = |(address, chain): (&_, &String)| Element::jump(octets(*address), chain.clone());
            (
                definition(family, SetDefinition::MAP),
                jumps.iter().map(element).collect(),
            )
        }
        Set::Cidrs(family, cidrs) => {
            let spans = cidrs
                .ranges()
                .map(|range| (octets(*range.start()), octets(*range.end())));
            (definition(family, SetDefinition::INTERVAL), intervals(spans))
        }
        Set::Connections(family) => {
            let Layout { key_type, length, .. } = layout(*family);
            let fields = [key_type, key_type, TYPE_PORT, TYPE_PORT];
            let definition = SetDefinition {
                flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
                key_type: fields.into_iter().fold(0, |all, field| all << TYPE_BITS | field),
                // Each port fills a whole register.
                key_length: 2 * (length + NFT_REG32_SIZE),
                size: 0,
            };
            (definition, BTreeSet::new())
        }
        Set::Learned(family) => {
            let Layout { key_type, length, .. } = layout(*family);
            let definition = SetDefinition {
                flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
                key_type: key_type << TYPE_BITS | key_type,
                key_length: 2 * length,
                size: LEARNED_SET_SIZE,
            };
            (definition, BTreeSet::new())
        }
        Set::Flood(set, family) => (flows::flood_set(*set, *family), BTreeSet::new()),
        Set::LinkSources(link, family, sources) => {
            let Layout { key_type, length, .. } = layout(*family);
            let definition = SetDefinition {
                key_type: link_type(*link) << TYPE_BITS | key_type,
                key_length: NFT_REG32_SIZE + length,
                ..SetDefinition::default()
            };
            let element = |(value, address): &(u32, IpAddr)| {
                Element::new([&value.to_ne_bytes()[..], &octets(*address)].concat())
            };
            (definition, sources.iter().map(element).collect())
        }
        Set::LinkJumps(link, jumps) => {
            let definition = SetDefinition {
                flags: SetDefinition::MAP,
                key_type: link_type(*link),
                key_length: NFT_REG32_SIZE,
                size: 0,
            };
            let element = |(value, chain): (&u32, &String)| Element::jump(value.to_ne_bytes(), chain.clone());
            (definition, jumps.iter().map(element).collect())
        }
        Set::Ports(ports) => {
            let spans = ports.ranges().map(|range| {
                (
                    range.start().to_be_bytes().into(),
                    range.end().to_be_bytes().into(),
                )
            });
            (
                SetDefinition {
                    flags: SetDefinition::INTERVAL,
                    key_type: TYPE_PORT,
                    key_length: PORT_LENGTH,
                    size: 0,
                },
                intervals(spans),
            )
        }
    };
    SetState {
        definition,
        elements: Arc::new(elements),
    }
}

fn link_type(link: LinkKey) -> u32 {
    match link {
        LinkKey::Input | LinkKey::Output => TYPE_INTERFACE_INDEX,
        LinkKey::Tag => TYPE_CLASS_ID,
    }
}

/// Returns the user data without which `nft` would list a set's keys with their bytes swapped.
pub(crate) fn byte_order_note(key_type: u32) -> Option<Vec<u8>> {
    const KEY_BYTE_ORDER: u8 = 0;
    const HOST_ENDIAN: [u8; 4] = 1_u32.to_ne_bytes();
    matches!(key_type, TYPE_INTERFACE_INDEX | TYPE_CLASS_ID)
        .then(|| [&[KEY_BYTE_ORDER, HOST_ENDIAN.len() as u8][..], &HOST_ENDIAN].concat())
}

/// Makes interval elements from each span's first and last key. A span that reaches the highest key has no end.
fn intervals(spans: impl Iterator<Item = (Vec<u8>, Vec<u8>)>) -> BTreeSet<Element> {
    let mut elements = BTreeSet::new();
    for (first, mut last) in spans {
        elements.insert(Element::new(first));
        if let Some(position) = last.iter().rposition(|byte| *byte != u8::MAX) {
            last[position] += 1;
            last[position + 1..].fill(0);
            elements.insert(Element {
                flags: Element::INTERVAL_END,
                ..Element::new(last)
            });
        }
    }
    elements
}
