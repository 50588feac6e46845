//! Encodes a typed rule as the kernel's expressions.

use std::ops::RangeInclusive;
use std::time::Duration;

use fairlead_model::address::Family;
use fairlead_model::ports::Protocol;

use super::{INVALID_UID, Layout, PORT_LENGTH, layout};
use crate::conntrack::{LEARNED_LABEL, NO_LABELS, TERMINATED_LABEL};
use crate::denials::{LOG_BURST, LOG_GROUP, LOGS_PER_SECOND};
use crate::packed::PackedRule;
use crate::ruleset::{End, LinkKey, Match, Rule, Statement};
use crate::state::{Expression, Value, Verdict};
use crate::uapi::*;

pub(super) fn rule(rule: &Rule) -> PackedRule {
    let verdict = |code, chain: Option<&String>| {
        let verdict = Value::Verdict(Verdict {
            code,
            chain: chain.cloned(),
        });
        vec![expression(
            "immediate",
            [(NFTA_IMMEDIATE_DREG, NFT_REG_VERDICT)],
            [(NFTA_IMMEDIATE_DATA, verdict)],
        )]
    };
    let ending = match &rule.statement {
        Statement::Accept => verdict(NF_ACCEPT, None),
        Statement::Drop => verdict(NF_DROP, None),
        Statement::Continue => verdict(NFT_CONTINUE, None),
        Statement::Log(prefix) => vec![expression(
            "log",
            [],
            [
                (NFTA_LOG_GROUP, Value::Plain(LOG_GROUP.to_be_bytes().into())),
                (NFTA_LOG_PREFIX, text(prefix)),
            ],
        )],
        Statement::Return => verdict(NFT_RETURN, None),
        Statement::Goto(chain) => verdict(NFT_GOTO, Some(chain)),
        Statement::Jump(chain) => verdict(NFT_JUMP, Some(chain)),
        Statement::UpdateConnection(client, family, set, timeout) => {
            let timeout = milliseconds(*timeout);
            let update = expression(
                "dynset",
                [
                    (NFTA_DYNSET_OP, NFT_DYNSET_OP_UPDATE),
                    (NFTA_DYNSET_SREG_KEY, NFT_REG_1),
                ],
                [(NFTA_DYNSET_SET_NAME, text(set)), (NFTA_DYNSET_TIMEOUT, timeout)],
            );
            // As `nft` does, a rule tests the address family only once.
            if rule
                .matches
                .iter()
                .any(|each| matches!(each, Match::Connection(..)))
            {
                [connection_key(*client, *family), vec![update]].concat()
            } else {
                [connection(*client, *family), vec![update]].concat()
            }
        }
        Statement::DeleteConnection(client, family, set) => {
            let delete = expression(
                "dynset",
                [
                    (NFTA_DYNSET_OP, NFT_DYNSET_OP_DELETE),
                    (NFTA_DYNSET_SREG_KEY, NFT_REG_1),
                ],
                [(NFTA_DYNSET_SET_NAME, text(set))],
            );
            [connection(*client, *family), vec![delete]].concat()
        }
        Statement::Dispatch(end, family, map) => [
            is_family(*family),
            vec![address(*end, *family, NFT_REG_1), dispatch(map)],
        ]
        .concat(),
        Statement::DispatchLink(link, map) => vec![load_link(*link), dispatch(map)],
        Statement::SetTag(tag) => vec![
            load(&tag.to_ne_bytes()),
            expression(
                "meta",
                [(NFTA_META_KEY, NFT_META_PRIORITY), (NFTA_META_SREG, NFT_REG_1)],
                [],
            ),
        ],
    };
    rule.matches.iter().flat_map(condition).chain(ending).collect()
}

pub(super) fn condition(condition: &Match) -> Vec<Expression> {
    let conntrack = |key| expression("ct", [(NFTA_CT_DREG, NFT_REG_1), (NFTA_CT_KEY, key)], []);
    let has_state = |states: u32| {
        vec![
            conntrack(NFT_CT_STATE),
            mask(&states.to_ne_bytes()),
            compare(NFT_CMP_NEQ, &0_u32.to_ne_bytes()),
        ]
    };
    match condition {
        Match::Address(end, family, set) => [
            is_family(*family),
            vec![address(*end, *family, NFT_REG_1), lookup(set)],
        ]
        .concat(),
        Match::NotAddress(end, family, set) => [
            is_family(*family),
            vec![address(*end, *family, NFT_REG_1), inverted_lookup(set)],
        ]
        .concat(),
        Match::Hairpin(family, set) => {
            let second = address(End::Destination, *family, layout(*family).next_register);
            [
                is_family(*family),
                vec![address(End::Source, *family, NFT_REG_1), second, lookup(set)],
            ]
            .concat()
        }
        Match::Learned(server, family, set) => {
            let learned = address(*server, *family, layout(*family).next_register);
            [
                is_family(*family),
                vec![address(server.other(), *family, NFT_REG_1), learned, lookup(set)],
            ]
            .concat()
        }
        Match::FrameSource(family, set) => [
            is_frame_of(*family),
            vec![address(End::Source, *family, NFT_REG_1), lookup(set)],
        ]
        .concat(),
        Match::ToNode => vec![
            load_link(LinkKey::Output),
            compare(NFT_CMP_EQ, &0_u32.to_ne_bytes()),
        ],
        Match::OtherProtocol => Protocol::ALL
            .into_iter()
            .flat_map(|protocol| {
                [
                    load_meta(NFT_META_L4PROTO),
                    compare(NFT_CMP_NEQ, &[protocol.number()]),
                ]
            })
            .collect(),
        Match::Protocol(protocol) => meta(NFT_META_L4PROTO, protocol.number()),
        Match::PortRange(end, range) => [
            vec![port(*end, NFT_REG_1)],
            within(range, |port| port.to_be_bytes().into()),
        ]
        .concat(),
        Match::PortSet(end, set) => vec![port(*end, NFT_REG_1), lookup(set)],
        Match::ConnectionMark(mark) => vec![conntrack(NFT_CT_MARK), compare(NFT_CMP_EQ, &mark.to_ne_bytes())],
        Match::Terminated => {
            vec![
                conntrack(NFT_CT_LABELS),
                mask(&TERMINATED_LABEL),
                compare(NFT_CMP_NEQ, &NO_LABELS),
            ]
        }
        Match::SetTerminated => set_label(&TERMINATED_LABEL),
        Match::SetLearnedLabel => set_label(&LEARNED_LABEL),
        Match::SentByClient(is_original) => {
            let direction = if *is_original {
                IP_CT_DIR_ORIGINAL
            } else {
                IP_CT_DIR_REPLY
            };
            vec![conntrack(NFT_CT_DIRECTION), compare(NFT_CMP_EQ, &[direction])]
        }
        Match::Connection(family, set) => [connection(End::Source, *family), vec![lookup(set)]].concat(),
        Match::AnyTcpFlag(flags) => {
            vec![
                payload(NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS_OFFSET, 1, NFT_REG_1),
                mask(&[*flags]),
                compare(NFT_CMP_NEQ, &[0]),
            ]
        }
        Match::LocalSocket => vec![
            load_meta(NFT_META_SKUID),
            compare(NFT_CMP_NEQ, &INVALID_UID.to_ne_bytes()),
        ],
        Match::EstablishedOrRelated => has_state(CT_STATE_ESTABLISHED | CT_STATE_RELATED),
        Match::NewConnection => has_state(CT_STATE_NEW),
        Match::NoSyn => {
            vec![
                payload(NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS_OFFSET, 1, NFT_REG_1),
                mask(&[TCP_SYN]),
                compare(NFT_CMP_EQ, &[0]),
            ]
        }
        Match::NeighbourDiscovery => icmpv6(u8::MAX, &(ND_ROUTER_SOLICIT..=ND_NEIGHBOR_ADVERT)),
        Match::Mld(types) => icmpv6(1, types),
        Match::Igmp => meta(NFT_META_L4PROTO, IPPROTO_IGMP),
        Match::Link(link, value) => vec![load_link(*link), compare(NFT_CMP_EQ, &value.to_ne_bytes())],
        Match::HasTag => vec![
            load_link(LinkKey::Tag),
            compare(NFT_CMP_NEQ, &0_u32.to_ne_bytes()),
        ],
        Match::LinkSource(link, family, set) => [
            is_family(*family),
            vec![
                load_link(*link),
                address(End::Source, *family, NFT_REG32_01),
                lookup(set),
            ],
        ]
        .concat(),
        Match::ToBridge => {
            let mut kind = b"bridge".to_vec();
            kind.resize(IFNAMSIZ, 0);
            vec![load_meta(NFT_META_OIFKIND), compare(NFT_CMP_EQ, &kind)]
        }
        Match::NotUnicast => vec![load_meta(NFT_META_PKTTYPE), compare(NFT_CMP_NEQ, &[PACKET_HOST])],
        Match::EtherType(kind) => vec![
            payload(NFT_PAYLOAD_LL_HEADER, ETHER_TYPE_OFFSET, 2, NFT_REG_1),
            compare(NFT_CMP_EQ, &kind.to_be_bytes()),
        ],
        Match::PhysdevIn(port) => vec![physdev_in(port)],
        Match::Flow(condition) => super::flows::condition(condition),
        Match::Counter => vec![expression("counter", [], [])],
        Match::LogLimit => vec![limit(LOGS_PER_SECOND, LOG_BURST)],
    }
}

/// Matches while packets stay under the rate.
pub(super) fn limit(per_second: u64, burst: u32) -> Expression {
    let rate = [(NFTA_LIMIT_RATE, per_second), (NFTA_LIMIT_UNIT, 1)]
        .map(|(attribute, n)| (attribute, Value::Plain(n.to_be_bytes().into())));
    expression("limit", [(NFTA_LIMIT_BURST, burst)], rate)
}

/// The connection's other labels stay.
fn set_label(label: &[u8]) -> Vec<Expression> {
    let store = [(NFTA_CT_KEY, NFT_CT_LABELS), (NFTA_CT_SREG, NFT_REG_1)];
    vec![load(label), expression("ct", store, [])]
}

/// `xt_physdev_info` has a name and a mask for each direction, then the inverted tests and the wanted ones.
fn physdev_in(port: &str) -> Expression {
    let mut info = port.as_bytes().to_vec();
    info.resize(IFNAMSIZ, 0);
    info.resize(2 * IFNAMSIZ, u8::MAX);
    info.resize(4 * IFNAMSIZ, 0);
    info.extend([0, XT_PHYSDEV_OP_IN]);
    // The kernel lists it with this padding.
    info.resize(info.len().next_multiple_of(align_of::<u64>()), 0);
    expression(
        "match",
        [(NFTA_MATCH_REV, 0)],
        [
            (NFTA_MATCH_NAME, text("physdev")),
            (NFTA_MATCH_INFO, Value::Plain(info)),
        ],
    )
}

/// The hop limit shows that the message stays on its link.
fn icmpv6(hop_limit: u8, types: &RangeInclusive<u8>) -> Vec<Expression> {
    [
        is_family(Family::V6),
        vec![
            payload(NFT_PAYLOAD_NETWORK_HEADER, IPV6_HOP_LIMIT_OFFSET, 1, NFT_REG_1),
            compare(NFT_CMP_EQ, &[hop_limit]),
        ],
        meta(NFT_META_L4PROTO, IPPROTO_ICMPV6),
        vec![payload(
            NFT_PAYLOAD_TRANSPORT_HEADER,
            ICMP_TYPE_OFFSET,
            1,
            NFT_REG_1,
        )],
        within(types, |kind| vec![kind]),
    ]
    .concat()
}

pub(super) fn is_family(family: Family) -> Vec<Expression> {
    meta(NFT_META_NFPROTO, layout(family).nfproto)
}

pub(super) fn is_frame_of(family: Family) -> Vec<Expression> {
    let ether_type = match family {
        Family::V4 => ETH_P_IP,
        Family::V6 => ETH_P_IPV6,
    };
    vec![
        load_meta(NFT_META_PROTOCOL),
        compare(NFT_CMP_EQ, &ether_type.to_be_bytes()),
    ]
}

pub(super) fn address(end: End, family: Family, register: u32) -> Expression {
    let Layout {
        source_offset,
        length,
        ..
    } = layout(family);
    payload(
        NFT_PAYLOAD_NETWORK_HEADER,
        if end == End::Source {
            source_offset
        } else {
            source_offset + length
        },
        length,
        register,
    )
}

pub(super) fn port(end: End, register: u32) -> Expression {
    payload(
        NFT_PAYLOAD_TRANSPORT_HEADER,
        if end == End::Source { 0 } else { PORT_LENGTH },
        PORT_LENGTH,
        register,
    )
}

/// Tests the address family, and then loads the key of a set of connections.
fn connection(client: End, family: Family) -> Vec<Expression> {
    [is_family(family), connection_key(client, family)].concat()
}

fn connection_key(client: End, family: Family) -> Vec<Expression> {
    let Layout {
        next_register,
        port_registers,
        ..
    } = layout(family);
    vec![
        address(client, family, NFT_REG_1),
        address(client.other(), family, next_register),
        port(client, port_registers[0]),
        port(client.other(), port_registers[1]),
    ]
}

fn meta(key: u32, value: u8) -> Vec<Expression> {
    vec![load_meta(key), compare(NFT_CMP_EQ, &[value])]
}

pub(super) fn load_meta(key: u32) -> Expression {
    expression("meta", [(NFTA_META_DREG, NFT_REG_1), (NFTA_META_KEY, key)], [])
}

fn load_link(link: LinkKey) -> Expression {
    load_meta(match link {
        LinkKey::Input => NFT_META_IIF,
        LinkKey::Output => NFT_META_OIF,
        LinkKey::Tag => NFT_META_PRIORITY,
    })
}

fn load(value: &[u8]) -> Expression {
    expression(
        "immediate",
        [(NFTA_IMMEDIATE_DREG, NFT_REG_1)],
        [(NFTA_IMMEDIATE_DATA, Value::Data(value.into()))],
    )
}

pub(super) fn payload(header: u32, offset: u32, length: u32, register: u32) -> Expression {
    expression(
        "payload",
        [
            (NFTA_PAYLOAD_DREG, register),
            (NFTA_PAYLOAD_BASE, header),
            (NFTA_PAYLOAD_OFFSET, offset),
            (NFTA_PAYLOAD_LEN, length),
        ],
        [],
    )
}

fn within<T: Copy + Eq>(range: &RangeInclusive<T>, bytes: impl Fn(T) -> Vec<u8>) -> Vec<Expression> {
    if range.start() == range.end() {
        return vec![compare(NFT_CMP_EQ, &bytes(*range.start()))];
    }
    vec![
        compare(NFT_CMP_GTE, &bytes(*range.start())),
        compare(NFT_CMP_LTE, &bytes(*range.end())),
    ]
}

pub(super) fn compare(operator: u32, value: &[u8]) -> Expression {
    expression(
        "cmp",
        [(NFTA_CMP_SREG, NFT_REG_1), (NFTA_CMP_OP, operator)],
        [(NFTA_CMP_DATA, Value::Data(value.into()))],
    )
}

pub(super) fn mask(bits: &[u8]) -> Expression {
    let operands = [
        (NFTA_BITWISE_MASK, Value::Data(bits.into())),
        (NFTA_BITWISE_XOR, Value::Data(vec![0; bits.len()])),
    ];
    expression(
        "bitwise",
        [
            (NFTA_BITWISE_SREG, NFT_REG_1),
            (NFTA_BITWISE_DREG, NFT_REG_1),
            (NFTA_BITWISE_LEN, bits.len() as u32),
        ],
        operands,
    )
}

pub(super) fn lookup(set: &str) -> Expression {
    expression(
        "lookup",
        [(NFTA_LOOKUP_SREG, NFT_REG_1)],
        [(NFTA_LOOKUP_SET, text(set))],
    )
}

pub(super) fn inverted_lookup(set: &str) -> Expression {
    let mut absent = lookup(set);
    (absent.attributes).insert(NFTA_LOOKUP_FLAGS, Value::number(NFT_LOOKUP_F_INV));
    absent
}

fn dispatch(map: &str) -> Expression {
    let mut dispatch = lookup(map);
    dispatch
        .attributes
        .insert(NFTA_LOOKUP_DREG, Value::number(NFT_REG_VERDICT));
    dispatch
}

pub(super) fn milliseconds(duration: Duration) -> Value {
    Value::Plain((duration.as_millis() as u64).to_be_bytes().into())
}

pub(super) fn text(text: &str) -> Value {
    Value::Plain(text.bytes().chain([0]).collect())
}

pub(super) fn expression<const N: usize, const M: usize>(
    name: &str,
    numbers: [(u16, u32); N],
    others: [(u16, Value); M],
) -> Expression {
    let numbers = numbers
        .into_iter()
        .map(|(attribute, number)| (attribute, Value::number(number)));
    Expression {
        name: name.into(),
        attributes: numbers.chain(others).collect(),
    }
}
