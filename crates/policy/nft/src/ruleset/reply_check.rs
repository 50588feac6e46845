//! The reply check, for TCP connections that began while nothing tracked them.
//!
//! Conntrack adopts a connection that it has not seen as if the first to speak had opened it. If that is the
//! server, a forbidden client would get in. So a packet whose ports suggest a server must pass as a reply too.
//!
//! A real client can have such ports, and its conntrack entry can be deleted. The table therefore keeps those
//! connections in a set of its own, which spares them the check. Each family's set holds 65,535.

use std::ops::RangeInclusive;
use std::time::Duration;

use fairlead_model::address::Family;
use fairlead_model::ports::Protocol;

use super::base_chains::from_node;
use super::{End, Match, Rule, Ruleset, Set, Statement, ip_version};
use crate::uapi::{TCP_FIN, TCP_PSH, TCP_RST, TCP_SYN};

const SERVER_PORTS: RangeInclusive<u16> = 1..=32767;
const CLIENT_PORTS: RangeInclusive<u16> = 32768..=65535;
/// These two are conntrack's own defaults. Unfinished handshakes must not fill the set, which all pods share.
const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(60);
const ESTABLISHED_TIMEOUT: Duration = Duration::from_secs(5 * 24 * 60 * 60);
const TCP: Match = Match::Protocol(Protocol::Tcp);
const CHECK_CHAIN: &str = "adopted";
const CLIENT_CHAIN: &str = "from_client";
const SERVER_CHAIN: &str = "from_server";

fn connection_set(family: Family) -> String {
    format!("connections{}", ip_version(family))
}

fn has_server_port(end: End) -> [Match; 2] {
    [
        Match::PortRange(end, SERVER_PORTS),
        Match::PortRange(end.other(), CLIENT_PORTS),
    ]
}

fn jump(first: &[Match], server_port: End, chain: &str) -> Rule {
    Rule::new(
        [first, &has_server_port(server_port)].concat(),
        Statement::Jump(chain.into()),
    )
}

/// Returns the name of the twin of a chain or map, which reads a packet as a reply.
pub(super) fn reply_name(name: &str) -> String {
    format!("{name}_reply")
}

/// Swaps a rule's source and destination. Returns `None` if the rule cannot match TCP.
pub(super) fn as_tcp_reply(rule: &Rule) -> Option<Rule> {
    let tests = rule
        .matches
        .iter()
        .filter(|each| **each != Match::SetLearnedLabel);
    let swapped = tests.map(|condition| match condition.clone() {
        Match::Learned(end, family, set) => Some(Match::Learned(end.other(), family, set)),
        Match::Address(end, family, set) => Some(Match::Address(end.other(), family, set)),
        Match::NotAddress(end, family, set) => Some(Match::NotAddress(end.other(), family, set)),
        Match::PortRange(end, range) => Some(Match::PortRange(end.other(), range)),
        Match::PortSet(end, set) => Some(Match::PortSet(end.other(), set)),
        same @ (Match::Protocol(Protocol::Tcp) | Match::Hairpin(..)) => Some(same),
        _ => None,
    });
    Some(Rule {
        matches: swapped.collect::<Option<_>>()?,
        statement: rule.statement.clone(),
    })
}

/// This is [`as_tcp_reply`] for any rule. A reply from the node is known by its address, which takes several rules.
pub(super) fn as_tcp_replies(rule: &Rule) -> Vec<Rule> {
    let [Match::ToNode, service @ ..] = &rule.matches[..] else {
        return Vec::from_iter(as_tcp_reply(rule));
    };
    let Some(reply) = as_tcp_reply(&Rule::new(service.to_vec(), rule.statement.clone())) else {
        return Vec::new();
    };
    let from = |source| {
        Rule::new(
            [vec![source], reply.matches.clone()].concat(),
            reply.statement.clone(),
        )
    };
    from_node().map(from).collect()
}

/// Returns the rules for the postrouting hook.
pub(super) fn postrouting_rules() -> Vec<Rule> {
    vec![
        jump(
            &[Match::NewConnection, TCP, Match::NoSyn],
            End::Source,
            CHECK_CHAIN,
        ),
        jump(
            // Conntrack calls a repeated SYN established once the server has answered.
            &[
                Match::SentByClient(true),
                Match::EstablishedOrRelated,
                TCP,
                Match::NoSyn,
            ],
            End::Source,
            CLIENT_CHAIN,
        ),
        server_rule(),
    ]
}

/// Returns the rule that the input hook needs too, where the node is the client.
pub(super) fn server_rule() -> Rule {
    jump(&[Match::SentByClient(false), TCP], End::Destination, SERVER_CHAIN)
}

impl Ruleset {
    /// `replies` drop a packet that no policy allows as a reply.
    pub(super) fn add_reply_check(&mut self, replies: Vec<Rule>) {
        let known = Family::ALL.map(|family| {
            self.sets.insert(connection_set(family), Set::Connections(family));
            Rule::new(
                [Match::Connection(family, connection_set(family))],
                Statement::Return,
            )
        });
        let rules = known.into_iter().chain(replies).collect();
        self.add_chain(CHECK_CHAIN, rules);

        let mut from_client = Vec::new();
        let mut from_server = Vec::new();
        for family in Family::ALL {
            let set = connection_set(family);
            let update = |client, timeout| Statement::UpdateConnection(client, family, set.clone(), timeout);
            let delete_on_close = |client| {
                let delete = Statement::DeleteConnection(client, family, set.clone());
                Rule::new([TCP, Match::AnyTcpFlag(TCP_FIN | TCP_RST)], delete)
            };
            // The server's SYN shows that the client's was allowed.
            from_server.extend([
                Rule::new(
                    [TCP, Match::AnyTcpFlag(TCP_SYN)],
                    update(End::Destination, HALF_OPEN_TIMEOUT),
                ),
                delete_on_close(End::Destination),
            ]);
            // The ACK that ends the handshake renews the entry. Only data adds one, since an ACK also follows the FIN.
            let renew = update(End::Source, ESTABLISHED_TIMEOUT);
            from_client.extend([
                Rule::new([TCP, Match::Connection(family, set.clone())], renew.clone()),
                Rule::new([TCP, Match::AnyTcpFlag(TCP_PSH)], renew),
                delete_on_close(End::Source),
            ]);
        }
        self.add_chain(CLIENT_CHAIN, from_client);
        self.add_chain(SERVER_CHAIN, from_server);
    }
}
