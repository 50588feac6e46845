//! The rules that log new flows for the flow record.
//!
//! The main table logs the flows that it denies. The table `inet fairlead-flows` logs those of recorded pods that
//! pass, and copies the DNS answers to these pods. Each table has one chain [`LOG_CHAIN`], which logs every flow up
//! to [`LOGS_PER_SECOND`]. Past that rate it logs only flows that it has not seen lately, and gives each source its
//! own budget for them, so that neither a repeated flow nor a scan hides another's flows. It counts the rest.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::address::Family;
use fairlead_model::dns;
use fairlead_model::mode::Mode;
use fairlead_model::ports::Protocol;

use super::text::address;
use super::{End, Hook, Match, Rule, Ruleset, Set, Statement, ip_version};
use crate::denials::DenialCounter;
use crate::uapi::{TCP_ACK, TCP_SYN};

pub(crate) const LOG_GROUP: u16 = 0xfa1f;
/// Its one counter has the flows that were not logged.
pub(crate) const LOG_CHAIN: &str = "log_flow";
const LOGS_PER_SECOND: u32 = 15_000;
const ANSWERS_PER_SECOND: u32 = 5_000;
pub(crate) const SOURCE_LOGS_PER_SECOND: u32 = 100;
pub(crate) const SOURCE_LOG_BURST: u32 = 200;
pub(crate) const MAX_SOURCES: u32 = 1024;
pub(crate) const ELEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// These follow the main table's chains, and the first is still ahead of SNAT.
const PASSED: (Hook, i32) = (Hook::Postrouting, 96);
const PASSED_TO_NODE: (Hook, i32) = (Hook::Input, 102);

/// What a logged packet is, as its prefix says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Logged {
    Flow { is_denied: bool, is_in_flood: bool },
    DnsAnswer,
}

impl Logged {
    pub fn prefix(self) -> &'static str {
        let Self::Flow {
            is_denied,
            is_in_flood,
        } = self
        else {
            return "answer";
        };
        match (is_denied, is_in_flood) {
            (true, false) => "denied",
            (true, true) => "denied in flood",
            (false, false) => "passed",
            (false, true) => "passed in flood",
        }
    }

    pub fn of_prefix(prefix: &str) -> Option<Self> {
        let flows =
            [(false, false), (true, false), (false, true), (true, true)].map(|(is_denied, is_in_flood)| {
                Self::Flow {
                    is_denied,
                    is_in_flood,
                }
            });
        (flows.into_iter().chain([Self::DnsAnswer])).find(|logged| logged.prefix() == prefix)
    }

    pub const fn bytes_copied(self) -> u32 {
        match self {
            // This is enough to reach the ports behind a few IPv6 extension headers.
            Self::Flow { .. } => 128,
            Self::DnsAnswer => 4096,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FlowMatch {
    /// The packet's conntrack entry is not confirmed yet, so this holds once for each connection.
    Unconfirmed,
    Untracked,
    /// Matches this many packets a second.
    Limit(u32),
    /// Matches as many packets as their source's budget allows.
    SourceLimit(Family),
    IsRecent(Family),
    /// Adds the flow to the recent ones, and matches if there was room.
    AddRecent(Family),
    /// Matches every packet, and logs it.
    Log(Logged),
}

impl fmt::Display for FlowMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = |family| {
            let [source, destination] = [End::Source, End::Destination].map(|end| address(end, family));
            format!("{source} . {destination} . meta l4proto . th dport")
        };
        let limit = |rate, burst| format!("limit rate {rate}/second burst {burst} packets");
        let timeout = format!("timeout {}s", ELEMENT_TIMEOUT.as_secs());
        match *self {
            Self::Unconfirmed => f.write_str("ct status & confirmed == 0"),
            Self::Untracked => f.write_str("ct state untracked"),
            Self::Limit(rate) => f.write_str(&limit(rate, rate)),
            Self::SourceLimit(family) => write!(
                f,
                "update @{} {{ {} {timeout} {} }}",
                source_set(family),
                address(End::Source, family),
                limit(SOURCE_LOGS_PER_SECOND, SOURCE_LOG_BURST)
            ),
            Self::IsRecent(family) => write!(f, "{} @{}", key(family), recent_set(family)),
            Self::AddRecent(family) => {
                write!(f, "add @{} {{ {} {timeout} }}", recent_set(family), key(family))
            }
            Self::Log(logged) => write!(
                f,
                "log prefix \"{}\" group {LOG_GROUP} snaplen {}",
                logged.prefix(),
                logged.bytes_copied()
            ),
        }
    }
}

pub(crate) fn recent_set(family: Family) -> String {
    format!("{LOG_CHAIN}_recent{}", ip_version(family))
}

pub(crate) fn source_set(family: Family) -> String {
    format!("{LOG_CHAIN}_sources{}", ip_version(family))
}

/// Returns whether this is [`LOG_CHAIN`] or one of its sets.
pub(crate) fn is_of_flow_log(name: &str) -> bool {
    name.starts_with(LOG_CHAIN)
}

/// Returns the chain and the sets that a counter's chain leads to. What an audit lets pass is logged as it does.
pub(super) fn needs_of(counter: &DenialCounter) -> Vec<String> {
    if counter.mode == Mode::Audit {
        return Vec::new();
    }
    let sets = Family::ALL.map(|family| [recent_set(family), source_set(family)]);
    sets.into_iter().flatten().chain([LOG_CHAIN.into()]).collect()
}

impl Ruleset {
    /// This is [`Self::denial`], with the flow logged for the record.
    pub(super) fn recorded_denial(&mut self, counter: &DenialCounter, can_count: bool) -> Vec<Rule> {
        let denial = self.denial(counter, can_count);
        if let Some(chain) = self.chains.get_mut(&counter.chain())
            && counter.mode != Mode::Audit
        {
            // Stray packets of old connections would be recorded with a client's port as the server's.
            let tcp = Match::Protocol(Protocol::Tcp);
            chain.rules.extend([
                Rule::new([Match::SentByClient(false)], Statement::Return),
                Rule::new([tcp.clone(), Match::NoSyn], Statement::Return),
                Rule::new([tcp, Match::AnyTcpFlag(TCP_ACK)], Statement::Return),
                Rule::new([], Statement::Jump(LOG_CHAIN.into())),
            ]);
            self.add_log_chain(true);
        }
        denial
    }

    /// Returns the table `inet fairlead-flows` for the pods at these addresses. With none, it is empty.
    pub(crate) fn of_recorded_pods(addresses: &BTreeSet<IpAddr>) -> Self {
        let mut table = Self::default();
        if addresses.is_empty() {
            return table;
        }
        let goto = |chain: &str| Statement::Goto(chain.into());
        let mut flows = Vec::new();
        let mut answers = Vec::new();
        for family in Family::ALL {
            let set = format!("recorded{}", ip_version(family));
            let members = addresses.iter().copied().filter(|ip| Family::of(*ip) == family);
            table
                .sets
                .insert(set.clone(), Set::Addresses(family, members.collect()));
            let recorded = |end| Match::Address(end, family, set.clone());
            flows.extend(
                [End::Source, End::Destination].map(|end| Rule::new([recorded(end)], goto(LOG_CHAIN))),
            );
            answers.push(Rule::new([recorded(End::Destination)], goto("log_answer")));
        }
        table.add_chain("new_flow", flows);
        table.add_chain("answer", answers);
        table.add_log_chain(false);

        // A node-local DNS cache often turns conntrack off.
        let untracked = Match::Flow(FlowMatch::Untracked);
        let log_answer = |is_asked_for: &[Match]| {
            let log = [
                FlowMatch::Limit(ANSWERS_PER_SECOND),
                FlowMatch::Log(Logged::DnsAnswer),
            ];
            Rule::new(
                is_asked_for.iter().cloned().chain(log.map(Match::Flow)),
                Statement::Return,
            )
        };
        let log_answers = vec![
            log_answer(&[Match::SentByClient(false)]),
            log_answer(&[untracked.clone(), Match::LocalSocket]),
        ];
        table.add_chain("log_answer", log_answers);

        let dns_port = |protocol, end| {
            [
                Match::Protocol(protocol),
                Match::PortRange(end, dns::PORT..=dns::PORT),
            ]
        };
        let first_packet = Rule::new(
            [Match::NewConnection, Match::Flow(FlowMatch::Unconfirmed)],
            goto("new_flow"),
        );
        let answer = Rule::new(dns_port(Protocol::Udp, End::Source), goto("answer"));
        table.add_base_chain("passed", PASSED, vec![first_packet.clone(), answer]);
        let query = |protocol, is_first: Option<Match>| {
            let matches = [untracked.clone()]
                .into_iter()
                .chain(dns_port(protocol, End::Destination));
            Rule::new(matches.chain(is_first), goto("new_flow"))
        };
        let to_node = vec![
            first_packet,
            query(Protocol::Udp, None),
            query(Protocol::Tcp, Some(Match::AnyTcpFlag(TCP_SYN))),
        ];
        table.add_base_chain("passed_to_node", PASSED_TO_NODE, to_node);
        table
    }

    fn add_log_chain(&mut self, is_denied: bool) {
        if self.chains.contains_key(LOG_CHAIN) {
            return;
        }
        let log = |is_in_flood| {
            FlowMatch::Log(Logged::Flow {
                is_denied,
                is_in_flood,
            })
        };
        let mut rules = vec![vec![FlowMatch::Limit(LOGS_PER_SECOND), log(false)]];
        for family in Family::ALL {
            self.sets.insert(recent_set(family), Set::RecentFlows(family));
            self.sets.insert(source_set(family), Set::FlowSources(family));
            rules.push(vec![FlowMatch::IsRecent(family)]);
            rules.push(vec![
                FlowMatch::SourceLimit(family),
                FlowMatch::AddRecent(family),
                log(true),
            ]);
        }
        let rules = rules.into_iter();
        let rules = rules.map(|matches| Rule::new(matches.into_iter().map(Match::Flow), Statement::Return));
        let count_lost = Rule::new([Match::Counter], Statement::Continue);
        self.add_chain(LOG_CHAIN, rules.chain([count_lost]).collect());
    }
}
