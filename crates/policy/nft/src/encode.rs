//! Typed rules to the kernel's expressions. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use fairlead_model::address::Family;

use crate::conntrack::TERMINATED_LABEL;
use crate::denials::{LOG_BURST, LOG_GROUP, LOGS_PER_SECOND};
use crate::packed::PackedRule;
use crate::ruleset::{End, Hook, Match, Rule, Ruleset, Set, Statement};
use crate::state::{
    BaseChain, ChainState, Element, Expression, SetDefinition, SetState, TableState, Value, Verdict, octets,
};

pub(crate) const INPUT: u32 = 1;
pub(crate) const POSTROUTING: u32 = 4;
const CONTINUE: i32 = -1;
const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;
pub(crate) const DROP: i32 = 0;
pub(crate) const ACCEPT: i32 = 1;
pub(crate) const JUMP: i32 = -3;
pub(crate) const GOTO: i32 = -4;
pub(crate) const RETURN: i32 = -5;
const EQUAL: u32 = 0;
const NOT_EQUAL: u32 = 1;
const AT_MOST: u32 = 3;
const AT_LEAST: u32 = 5;
pub(crate) const NETWORK_HEADER: u32 = 1;
pub(crate) const TRANSPORT_HEADER: u32 = 2;
/// No socket has this owner. Comparing with it tests only that the packet has a socket.
pub(crate) const INVALID_UID: u32 = u32::MAX;
pub(crate) const META_SKUID: u32 = 10;
pub(crate) const META_NFPROTO: u32 = 15;
pub(crate) const META_L4PROTO: u32 = 16;
pub(crate) const CT_STATE: u32 = 0;
pub(crate) const CT_DIRECTION: u32 = 1;
pub(crate) const CT_MARK: u32 = 3;
pub(crate) const CT_LABELS: u32 = 13;
const DYNSET_UPDATE: u32 = 1;
const DYNSET_DELETE: u32 = 2;
const ESTABLISHED_OR_RELATED: u32 = 0x2 | 0x4;
pub(crate) const NEW: u32 = 0x8;
const ICMPV6: u8 = 58;
pub(crate) const TCP_SYN: u8 = 0x2;
/// The kernel only stores a key's type, for `nft` to print by.
const TYPE_PORT: u32 = 13;
const TYPE_BITS: u32 = 6;

/// Where a family's addresses are, and how they are typed.
struct Layout {
    nfproto: u8,
    source_offset: u32,
    length: u32,
    key_type: u32,
    /// The register that follows one address.
    next_register: u32,
    /// The two that follow a pair of addresses.
    port_registers: [u32; 2],
}

fn layout(family: Family) -> Layout {
    match family {
        Family::V4 => Layout {
            nfproto: 2,
            source_offset: 12,
            length: 4,
            key_type: 7,
            next_register: 9,
            port_registers: [10, 11],
        },
        Family::V6 => Layout {
            nfproto: 10,
            source_offset: 8,
            length: 16,
            key_type: 8,
            next_register: 2,
            port_registers: [3, 17],
        },
    }
}

impl From<&Ruleset> for TableState {
    fn from(ruleset: &Ruleset) -> Self {
        let chains = ruleset.chains.iter().map(|(name, chain)| {
            let base = chain.hook.map(|(hook, priority)| {
                let hook = match hook {
                    Hook::Input => INPUT,
                    Hook::Postrouting => POSTROUTING,
                };
                BaseChain {
                    kind: "filter".into(),
                    hook,
                    priority,
                    policy: ACCEPT.cast_unsigned(),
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
    };
    let (definition, elements) = match set {
        Set::Addresses(family, members) => (
            definition(family, 0),
            members.iter().map(|ip| Element::new(octets(*ip))).collect(),
        ),
        Set::Hairpins(family, members) => {
            let SetDefinition {
                key_type,
                key_length,
                flags,
            } = definition(family, 0);
            let pair = SetDefinition {
                flags,
                key_type: key_type << TYPE_BITS | key_type,
                key_length: 2 * key_length,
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
            let element = |(address, chain): (&IpAddr, &String)| Element {
                verdict: Some(Box::new(Verdict {
                    code: JUMP,
                    chain: Some(chain.clone()),
                })),
                ..Element::new(octets(*address))
            };
            (
                definition(family, SetDefinition::MAP),
                jumps.iter().map(element).collect(),
            )
        }
        Set::Cidrs(family, cidrs) => {
            let spans = cidrs
                .cidrs()
                .map(|cidr| (octets(cidr.network()), octets(cidr.broadcast())));
            (definition(family, SetDefinition::INTERVAL), intervals(spans))
        }
        Set::Connections(family) => {
            let Layout { key_type, length, .. } = layout(*family);
            let fields = [key_type, key_type, TYPE_PORT, TYPE_PORT];
            let definition = SetDefinition {
                flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
                key_type: fields.into_iter().fold(0, |all, field| all << TYPE_BITS | field),
                // Each port fills a register of four bytes.
                key_length: 2 * length + 8,
            };
            (definition, BTreeSet::new())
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
                    key_length: 2,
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

/// From each span's first and last key. A span that reaches the highest key has no end.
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

fn rule(rule: &Rule) -> PackedRule {
    let verdict = |code, chain: Option<&String>| {
        let verdict = Value::Verdict(Verdict {
            code,
            chain: chain.cloned(),
        });
        vec![expression("immediate", [(1, VERDICT_REGISTER)], [(2, verdict)])]
    };
    let ending = match &rule.statement {
        Statement::Accept => verdict(ACCEPT, None),
        Statement::Drop => verdict(DROP, None),
        Statement::Continue => verdict(CONTINUE, None),
        Statement::Log(prefix) => vec![expression(
            "log",
            [],
            [
                (1, Value::Plain(LOG_GROUP.to_be_bytes().into())),
                (2, text(prefix)),
            ],
        )],
        Statement::Return => verdict(RETURN, None),
        Statement::Goto(chain) => verdict(GOTO, Some(chain)),
        Statement::Jump(chain) => verdict(JUMP, Some(chain)),
        Statement::UpdateConnection(client, family, set, timeout) => {
            let timeout = Value::Plain((timeout.as_millis() as u64).to_be_bytes().into());
            let update = expression(
                "dynset",
                [(3, DYNSET_UPDATE), (4, REGISTER)],
                [(1, text(set)), (6, timeout)],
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
            let delete = expression("dynset", [(3, DYNSET_DELETE), (4, REGISTER)], [(1, text(set))]);
            [connection(*client, *family), vec![delete]].concat()
        }
        Statement::Dispatch(end, family, map) => {
            let mut dispatch = lookup(map);
            dispatch.attributes.insert(3, Value::number(VERDICT_REGISTER));
            [
                is_family(*family),
                vec![address(*end, *family, REGISTER), dispatch],
            ]
            .concat()
        }
    };
    rule.matches.iter().flat_map(condition).chain(ending).collect()
}

fn condition(condition: &Match) -> Vec<Expression> {
    let conntrack = |key| expression("ct", [(1, REGISTER), (2, key)], []);
    let has_state = |states: u32| {
        vec![
            conntrack(CT_STATE),
            mask(&states.to_ne_bytes()),
            compare(NOT_EQUAL, &[0; 4]),
        ]
    };
    match condition {
        Match::Address(end, family, set) => [
            is_family(*family),
            vec![address(*end, *family, REGISTER), lookup(set)],
        ]
        .concat(),
        Match::Hairpin(family, set) => {
            let second = address(End::Destination, *family, layout(*family).next_register);
            [
                is_family(*family),
                vec![address(End::Source, *family, REGISTER), second, lookup(set)],
            ]
            .concat()
        }
        Match::Protocol(protocol) => meta(META_L4PROTO, protocol.number()),
        Match::PortRange(end, range) => [
            vec![port(*end, REGISTER)],
            within(range, |port| port.to_be_bytes().into()),
        ]
        .concat(),
        Match::PortSet(end, set) => vec![port(*end, REGISTER), lookup(set)],
        Match::ConnectionMark(mark) => vec![conntrack(CT_MARK), compare(EQUAL, &mark.to_ne_bytes())],
        Match::Terminated => {
            vec![
                conntrack(CT_LABELS),
                mask(&TERMINATED_LABEL),
                compare(NOT_EQUAL, &[0; 16]),
            ]
        }
        Match::SetTerminated => vec![
            expression(
                "immediate",
                [(1, REGISTER)],
                [(2, Value::Data(TERMINATED_LABEL.into()))],
            ),
            expression("ct", [(2, CT_LABELS), (4, REGISTER)], []),
        ],
        Match::SentByClient(is_original) => {
            vec![conntrack(CT_DIRECTION), compare(EQUAL, &[u8::from(!is_original)])]
        }
        Match::Connection(family, set) => [connection(End::Source, *family), vec![lookup(set)]].concat(),
        Match::AnyTcpFlag(flags) => {
            vec![
                payload(TRANSPORT_HEADER, 13, 1, REGISTER),
                mask(&[*flags]),
                compare(NOT_EQUAL, &[0]),
            ]
        }
        Match::LocalSocket => vec![
            expression("meta", [(1, REGISTER), (2, META_SKUID)], []),
            compare(NOT_EQUAL, &INVALID_UID.to_ne_bytes()),
        ],
        Match::EstablishedOrRelated => has_state(ESTABLISHED_OR_RELATED),
        Match::NewConnection => has_state(NEW),
        Match::NoSyn => {
            vec![
                payload(TRANSPORT_HEADER, 13, 1, REGISTER),
                mask(&[TCP_SYN]),
                compare(EQUAL, &[0]),
            ]
        }
        Match::NeighbourDiscovery => {
            let never_routed = vec![payload(NETWORK_HEADER, 7, 1, REGISTER), compare(EQUAL, &[255])];
            let (icmp, kind) = (
                meta(META_L4PROTO, ICMPV6),
                vec![payload(TRANSPORT_HEADER, 0, 1, REGISTER)],
            );
            [
                is_family(Family::V6),
                never_routed,
                icmp,
                kind,
                within(&(133..=136), |kind| vec![kind]),
            ]
            .concat()
        }
        Match::Counter => vec![expression("counter", [], [])],
        Match::LogLimit => {
            let rate = [(1, LOGS_PER_SECOND), (2, 1)]
                .map(|(attribute, n)| (attribute, Value::Plain(n.to_be_bytes().into())));
            vec![expression("limit", [(3, LOG_BURST)], rate)]
        }
    }
}

fn is_family(family: Family) -> Vec<Expression> {
    meta(META_NFPROTO, layout(family).nfproto)
}

fn address(end: End, family: Family, register: u32) -> Expression {
    let Layout {
        source_offset,
        length,
        ..
    } = layout(family);
    payload(
        NETWORK_HEADER,
        if end == End::Source {
            source_offset
        } else {
            source_offset + length
        },
        length,
        register,
    )
}

fn port(end: End, register: u32) -> Expression {
    payload(
        TRANSPORT_HEADER,
        if end == End::Source { 0 } else { 2 },
        2,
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
        address(client, family, REGISTER),
        address(client.other(), family, next_register),
        port(client, port_registers[0]),
        port(client.other(), port_registers[1]),
    ]
}

fn meta(key: u32, value: u8) -> Vec<Expression> {
    vec![
        expression("meta", [(1, REGISTER), (2, key)], []),
        compare(EQUAL, &[value]),
    ]
}

fn payload(header: u32, offset: u32, length: u32, register: u32) -> Expression {
    expression(
        "payload",
        [(1, register), (2, header), (3, offset), (4, length)],
        [],
    )
}

fn within<T: Copy + Eq>(range: &RangeInclusive<T>, bytes: impl Fn(T) -> Vec<u8>) -> Vec<Expression> {
    if range.start() == range.end() {
        return vec![compare(EQUAL, &bytes(*range.start()))];
    }
    vec![
        compare(AT_LEAST, &bytes(*range.start())),
        compare(AT_MOST, &bytes(*range.end())),
    ]
}

fn compare(operator: u32, value: &[u8]) -> Expression {
    expression(
        "cmp",
        [(1, REGISTER), (2, operator)],
        [(3, Value::Data(value.into()))],
    )
}

fn mask(bits: &[u8]) -> Expression {
    let operands = [
        (4, Value::Data(bits.into())),
        (5, Value::Data(vec![0; bits.len()])),
    ];
    expression(
        "bitwise",
        [(1, REGISTER), (2, REGISTER), (3, bits.len() as u32)],
        operands,
    )
}

fn lookup(set: &str) -> Expression {
    expression("lookup", [(2, REGISTER)], [(1, text(set))])
}

fn text(text: &str) -> Value {
    Value::Plain(text.bytes().chain([0]).collect())
}

fn expression<const N: usize, const M: usize>(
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
