//! The reply check, for TCP connections that began while nothing tracked them.
//!
//! Conntrack adopts a connection that it has not seen as if the first to speak had opened it. If that is the
//! server, a forbidden client would get in. So a packet whose ports suggest a server must pass as a reply too.
//!
//! A real client can have such ports, and its conntrack entry can be deleted. The table therefore keeps those
//! connections in a set of its own, which spares them the check.

use std::ops::RangeInclusive;

use fairlead_model::address::Family;
use fairlead_model::ports::Protocol;

use super::{Chain, End, Match, Rule, Ruleset, Set, Then, digit};

const SERVER_PORTS: RangeInclusive<u16> = 1..=32767;
const CLIENT_PORTS: RangeInclusive<u16> = 32768..=65535;
const FIN: u8 = 0x1;
const SYN: u8 = 0x2;
const RST: u8 = 0x4;
const PSH: u8 = 0x8;
const TCP: Match = Match::Protocol(Protocol::Tcp);
const CHECK_CHAIN: &str = "adopted";
const CLIENT_CHAIN: &str = "from_client";
const SERVER_CHAIN: &str = "from_server";

fn connection_set(family: Family) -> String {
    format!("connections{}", digit(family))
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
        Then::Jump(chain.into()),
    )
}

/// For the postrouting hook.
pub(super) fn postrouting_rules() -> Vec<Rule> {
    vec![
        jump(
            &[Match::NewConnection, TCP, Match::NoSyn],
            End::Source,
            CHECK_CHAIN,
        ),
        jump(
            &[Match::SentByClient(true), Match::EstablishedOrRelated, TCP],
            End::Source,
            CLIENT_CHAIN,
        ),
        server_rule(),
    ]
}

/// For the input hook too, where the node is the client.
pub(super) fn server_rule() -> Rule {
    jump(&[Match::SentByClient(false), TCP], End::Destination, SERVER_CHAIN)
}

impl Ruleset {
    /// `replies` drop a packet that no policy allows as a reply.
    pub(super) fn add_reply_check(&mut self, replies: Vec<Rule>) {
        let known = Family::ALL.map(|family| {
            self.sets.insert(connection_set(family), Set::Connections(family));
            Rule::new([Match::Connection(family, connection_set(family))], Then::Return)
        });
        let rules = known.into_iter().chain(replies).collect();
        self.chains
            .insert(CHECK_CHAIN.into(), Chain { hook: None, rules });

        // The server's SYN shows that the client's was allowed. A bare ACK renews nothing, since one follows the FIN.
        for (name, client, renewal) in [
            (CLIENT_CHAIN, End::Source, PSH),
            (SERVER_CHAIN, End::Destination, SYN),
        ] {
            let mut rules = Vec::new();
            for family in Family::ALL {
                let update = Then::UpdateConnection(client, family, connection_set(family));
                rules.push(Rule::new([TCP, Match::AnyTcpFlag(renewal)], update));
                let delete = Then::DeleteConnection(client, family, connection_set(family));
                rules.push(Rule::new([TCP, Match::AnyTcpFlag(FIN | RST)], delete));
            }
            self.chains.insert(name.into(), Chain { hook: None, rules });
        }
    }
}
