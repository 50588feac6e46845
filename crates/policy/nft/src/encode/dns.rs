//! Encodes the table `inet fairlead-dns`, which queues trusted resolvers' answers to pods with `domainNames` rules.
//!
//! ```text
//! chain forward { ct direction reply ct original proto-dst 53 jump replies }
//! chain output  { the same; th sport 53 meta skuid != -1 ip saddr @local_resolvers4 jump to_pods }
//! chain replies { ct original ip daddr @resolvers4 jump to_pods }
//! chain to_pods { ip daddr vmap @clients4 }
//! chain ns_*    { jump misses; limit rate 10000/second goto hold; counter }
//! chain misses  { accept UDP errors and empty answers }
//! chain hold    { meta l4proto @watchdog queue bypass }
//! ```
//!
//! A node-local cache often turns conntrack off, so its answers are known by their source instead.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::dns::{PORT, PROTOCOLS};
use fairlead_model::ports::Protocol;

use super::TYPE_PROTOCOL;
use super::loopback::load;
use super::rules::{compare, condition, expression, is_family, limit, load_meta, lookup, mask, rule, text};
use crate::packed::PackedRule;
use crate::ruleset::{End, Match, Rule, Set, Statement, ip_version};
use crate::state::{BaseChain, ChainState, Expression, SetDefinition, SetState, TableState, Value};
use crate::uapi::*;

/// Answers are queued only while this set has their protocol.
pub(crate) const WATCHDOG_SET: &str = "watchdog";
/// This comes after iptables' filters, and before IPVS or SNAT (100) hide which pod sent an answer.
const PRIORITY: i32 = 90;
/// Each namespace has a limit of its own, so that its flood cannot fill the node's one queue.
pub(crate) const ANSWERS_PER_SECOND: u64 = 10_000;
pub(crate) const ANSWER_BURST: u32 = 2000;
const DNS_RCODE_OFFSET: usize = 3;
const DNS_RCODE_MASK: u8 = 0x0f;
const DNS_ANSWER_COUNT_OFFSET: usize = 6;

/// Whose answers are queued.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selection {
    /// This has the namespace of the pod at each address.
    pub clients: BTreeMap<IpAddr, Arc<str>>,
    /// These are trusted as the pod addressed them, before any DNAT.
    pub resolvers: BTreeSet<IpAddr>,
    /// These are trusted as the source of what the node itself sends.
    pub local_resolvers: BTreeSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueStatement {
    Native,
    /// The xtables target `NFQUEUE`, through `nft_compat`.
    Compat,
}

impl QueueStatement {
    /// With no program on the queue, packets pass.
    fn encode(self, number: u16) -> Expression {
        match self {
            Self::Native => {
                let fields = [
                    (NFTA_QUEUE_NUM, number),
                    (NFTA_QUEUE_TOTAL, 1),
                    (NFTA_QUEUE_FLAGS, NFT_QUEUE_FLAG_BYPASS),
                ];
                let plain =
                    |(attribute, value): (u16, u16)| (attribute, Value::Plain(value.to_be_bytes().into()));
                expression("queue", [], fields.map(plain))
            }
            Self::Compat => {
                // This is `struct xt_NFQ_info_v3`, with the padding that the kernel lists.
                let info = [number, 1, NFQ_FLAG_BYPASS, 0].map(u16::to_ne_bytes).concat();
                expression(
                    "target",
                    [(NFTA_TARGET_REV, 3)],
                    [
                        (NFTA_TARGET_NAME, text("NFQUEUE")),
                        (NFTA_TARGET_INFO, Value::Plain(info)),
                    ],
                )
            }
        }
    }
}

/// The table lacks the loopback rules that write the watchdog's set.
pub(crate) fn table(selection: &Selection, queue: QueueStatement, number: u16) -> TableState {
    let mut table = TableState {
        flags: Some(0),
        ..TableState::default()
    };
    let mut forward = Vec::new();
    let mut from_node = Vec::new();
    let mut replies = Vec::new();
    let mut to_pods = Vec::new();
    for protocol in PROTOCOLS {
        let tests = [
            conditions([Match::Protocol(protocol), Match::SentByClient(false)]),
            vec![
                original(NFT_CT_PROTO_DST),
                compare(NFT_CMP_EQ, &PORT.to_be_bytes()),
            ],
        ];
        forward.push(jump(tests.concat(), "replies"));
    }
    for family in Family::ALL {
        let mut add_set = |stem: &str, addresses: &BTreeSet<IpAddr>| {
            let name = format!("{stem}{}", ip_version(family));
            let members = addresses.iter().copied().filter(|ip| Family::of(*ip) == family);
            let set = super::set(&Set::Addresses(family, members.collect()));
            table.sets.insert(name.clone(), set);
            name
        };
        let asked = original(match family {
            Family::V4 => NFT_CT_DST_IP,
            Family::V6 => NFT_CT_DST_IP6,
        });
        let is_trusted = vec![asked, lookup(&add_set("resolvers", &selection.resolvers))];
        replies.push(jump([is_family(family), is_trusted].concat(), "to_pods"));
        let local = add_set("local_resolvers", &selection.local_resolvers);
        for protocol in PROTOCOLS {
            // IPVS sends pods' packets through the output hook too, but they have no socket.
            let tests = conditions([
                Match::Protocol(protocol),
                Match::PortRange(End::Source, PORT..=PORT),
                Match::Address(End::Source, family, local.clone()),
                Match::LocalSocket,
            ]);
            from_node.push(jump(tests, "to_pods"));
        }
        let clients = format!("clients{}", ip_version(family));
        let jumps = (selection.clients.iter())
            .filter(|(address, _)| Family::of(**address) == family)
            .map(|(address, namespace)| (*address, namespace_chain(namespace)));
        let map = super::set(&Set::Jumps(family, jumps.collect()));
        table.sets.insert(clients.clone(), map);
        let dispatch = Statement::Dispatch(End::Destination, family, clients);
        to_pods.push(with_statement(Vec::new(), dispatch));
    }
    let watchdog = SetState {
        definition: SetDefinition {
            flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
            key_type: TYPE_PROTOCOL,
            key_length: 1,
            size: 0,
        },
        ..SetState::default()
    };
    table.sets.insert(WATCHDOG_SET.into(), watchdog);

    let limited = Arc::new(vec![
        jump(Vec::new(), "misses"),
        with_statement(
            vec![limit(ANSWERS_PER_SECOND, ANSWER_BURST)],
            Statement::Goto("hold".into()),
        ),
        PackedRule::from_iter(conditions([Match::Counter])),
    ]);
    for namespace in selection.clients.values() {
        let chain = ChainState {
            base: None,
            rules: limited.clone(),
        };
        table.chains.insert(namespace_chain(namespace), chain);
    }
    let hold = PackedRule::from_iter([
        load_meta(NFT_META_L4PROTO),
        lookup(WATCHDOG_SET),
        queue.encode(number),
    ]);

    for (name, hook, rules) in [
        (
            "output",
            Some(NF_INET_LOCAL_OUT),
            [forward.clone(), from_node].concat(),
        ),
        ("forward", Some(NF_INET_FORWARD), forward),
        ("replies", None, replies),
        ("to_pods", None, to_pods),
        ("misses", None, accept_misses()),
        ("hold", None, vec![hold]),
    ] {
        let base = hook.map(|hook| BaseChain {
            kind: "filter".into(),
            hook,
            priority: PRIORITY,
            policy: NF_ACCEPT.cast_unsigned(),
            device: None,
        });
        let rules = Arc::new(rules);
        table.chains.insert(name.into(), ChainState { base, rules });
    }
    table
}

fn namespace_chain(namespace: &str) -> String {
    format!("ns_{}", Digest::of(namespace))
}

/// Most of a pod's lookups are misses in its search domains, which need not wait.
fn accept_misses() -> Vec<PackedRule> {
    let is_error = vec![
        load(DNS_RCODE_OFFSET, 1),
        mask(&[DNS_RCODE_MASK]),
        compare(NFT_CMP_NEQ, &[0]),
    ];
    let is_empty = vec![load(DNS_ANSWER_COUNT_OFFSET, 2), compare(NFT_CMP_EQ, &[0, 0])];
    let skips = [is_error, is_empty].map(|test| {
        let tests = [conditions([Match::Protocol(Protocol::Udp)]), test].concat();
        with_statement(tests, Statement::Accept)
    });
    skips.into()
}

fn conditions(matches: impl IntoIterator<Item = Match>) -> Vec<Expression> {
    matches.into_iter().flat_map(|each| condition(&each)).collect()
}

/// Loads a field of the connection as its client sent it.
fn original(key: u32) -> Expression {
    expression(
        "ct",
        [(NFTA_CT_DREG, NFT_REG_1), (NFTA_CT_KEY, key)],
        [(NFTA_CT_DIRECTION, Value::Plain(vec![IP_CT_DIR_ORIGINAL]))],
    )
}

fn jump(tests: Vec<Expression>, chain: &str) -> PackedRule {
    with_statement(tests, Statement::Jump(chain.into()))
}

fn with_statement(tests: Vec<Expression>, statement: Statement) -> PackedRule {
    let matches = Vec::new();
    let ending = rule(&Rule { matches, statement }).expressions();
    tests.into_iter().chain(ending).collect()
}
