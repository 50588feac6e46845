//! The rules that log new flows for the flow record.
//!
//! The main table and that of the bridges' ports log the flows that they deny. The table `inet fairlead-flows` logs
//! those of recorded pods that pass, and copies the DNS answers to these pods. Each table has one
//! [chain](super::flow_log) for that.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use fairlead_model::address::Family;
use fairlead_model::dns;
use fairlead_model::mode::Mode;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;

use super::flow_log::{BUDGET_BURST, BUDGET_PER_SECOND, ELEMENT_TIMEOUT, FloodSet};
use super::{End, Hook, Match, Rule, Ruleset, Set, Statement, ip_version, isolated_set};
use crate::denials::DenialCounter;
use crate::uapi::{TCP_ACK, TCP_SYN};

pub(crate) const LOG_GROUP: u16 = 0xfa1f;
/// Answers have their own group, so that a gap in the numbers of the first counts only flows.
pub(crate) const ANSWER_LOG_GROUP: u16 = 0xfa20;
/// Its counters have the flows that were not logged.
pub(crate) const LOG_CHAIN: &str = "log_flow";
const ANSWERS_PER_SECOND: u32 = 5_000;
/// These follow the main table's chains, and the first is still ahead of SNAT.
const PASSED: (Hook, i32) = (Hook::Postrouting, 96);
const PASSED_TO_NODE: (Hook, i32) = (Hook::Input, 102);

/// How much the rules tell of a denial. Policy is enforced with less if the kernel refuses a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reporting {
    Nothing,
    Counters,
    CountersAndFlows,
}

impl Reporting {
    pub fn without(refused: &BTreeSet<String>) -> Self {
        if refused.iter().any(|name| DenialCounter::of_chain(name).is_some()) {
            Self::Nothing
        } else if refused.iter().any(|name| is_of_flow_log(name)) {
            Self::Counters
        } else {
            Self::CountersAndFlows
        }
    }

    pub fn can_count(self) -> bool {
        self != Self::Nothing
    }

    /// What an audit lets pass is logged as it passes.
    fn logs_flows_of(self, counter: &DenialCounter) -> bool {
        self == Self::CountersAndFlows && counter.mode != Mode::Audit
    }
}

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

    pub fn group(self) -> u16 {
        match self {
            Self::Flow { .. } => LOG_GROUP,
            Self::DnsAnswer => ANSWER_LOG_GROUP,
        }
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
    Family(Family),
    /// This is [`Self::Family`] in a table of the `netdev` family.
    FrameFamily(Family),
    /// This and the next three must follow a test of the family.
    In(FloodSet, Family),
    NotIn(FloodSet, Family),
    /// Matches if there was room.
    Add(FloodSet, Family),
    /// Takes from the budget in the packet's element, and matches if that is spent. A full set matches no new key.
    OverBudget(FloodSet, Family),
    /// Matches every packet, and logs it.
    Log(Logged),
}

impl fmt::Display for FlowMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = |set: FloodSet, family| {
            format!("{} timeout {}s", set.key_text(family), ELEMENT_TIMEOUT.as_secs())
        };
        match *self {
            Self::Unconfirmed => f.write_str("ct status & confirmed == 0"),
            Self::Untracked => f.write_str("ct state untracked"),
            Self::Limit(rate) => write!(f, "limit rate {rate}/second burst {rate} packets"),
            Self::Family(family) => write!(f, "meta nfproto ipv{}", ip_version(family)),
            Self::FrameFamily(Family::V4) => f.write_str("meta protocol ip"),
            Self::FrameFamily(Family::V6) => f.write_str("meta protocol ip6"),
            Self::In(set, family) => write!(f, "{} @{}", set.key_text(family), set.name(family)),
            Self::NotIn(set, family) => write!(f, "{} != @{}", set.key_text(family), set.name(family)),
            Self::Add(set, family) => write!(f, "add @{} {{ {} }}", set.name(family), element(set, family)),
            Self::OverBudget(set, family) => write!(
                f,
                "update @{} {{ {} limit rate over {BUDGET_PER_SECOND}/second burst {BUDGET_BURST} packets }}",
                set.name(family),
                element(set, family),
            ),
            Self::Log(logged) => write!(
                f,
                "log prefix \"{}\" group {} snaplen {}",
                logged.prefix(),
                logged.group(),
                logged.bytes_copied()
            ),
        }
    }
}

/// Which flows a [`LOG_CHAIN`] gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flows {
    Passed,
    Denied,
    DeniedAtBridgePort,
}

impl Flows {
    /// A flow from any other source is to a local pod.
    pub fn local_sources(self, family: Family) -> Option<String> {
        match self {
            Self::Passed => Some(recorded_set(family)),
            Self::Denied => Some(isolated_set(Direction::Egress, family)),
            Self::DeniedAtBridgePort => None,
        }
    }
}

fn recorded_set(family: Family) -> String {
    format!("recorded{}", ip_version(family))
}

/// Returns whether this is [`LOG_CHAIN`] or one of its sets.
fn is_of_flow_log(name: &str) -> bool {
    name.starts_with(LOG_CHAIN)
}

/// Returns whether this set or chain only tells of denials, so that policy is whole without it.
pub(crate) fn is_for_reporting(name: &str) -> bool {
    is_of_flow_log(name) || DenialCounter::of_chain(name).is_some()
}

/// Returns the chains and sets in the main table that report a counter's denials.
pub(super) fn needs_of(counter: &DenialCounter, reporting: Reporting) -> Vec<String> {
    let mut names = Vec::from_iter(reporting.can_count().then(|| counter.chain()));
    if reporting.logs_flows_of(counter) {
        names.push(LOG_CHAIN.into());
        for set in FloodSet::ALL {
            names.extend(Family::ALL.map(|family| set.name(family)));
        }
    }
    names
}

impl Ruleset {
    /// This is [`Self::denial`], with the flow logged for the record.
    pub(super) fn recorded_denial(
        &mut self,
        counter: &DenialCounter,
        reporting: Reporting,
        flows: Flows,
    ) -> Vec<Rule> {
        let denial = self.denial(counter, reporting.can_count());
        if let Some(chain) = self.chains.get_mut(&counter.chain())
            && reporting.logs_flows_of(counter)
        {
            // Stray packets of old connections would be recorded with a client's port as the server's.
            let tcp = Match::Protocol(Protocol::Tcp);
            let has_conntrack = flows != Flows::DeniedAtBridgePort;
            let reply = has_conntrack.then(|| Rule::new([Match::SentByClient(false)], Statement::Return));
            chain.rules.extend(reply.into_iter().chain([
                Rule::new([tcp.clone(), Match::NoSyn], Statement::Return),
                Rule::new([tcp, Match::AnyTcpFlag(TCP_ACK)], Statement::Return),
                Rule::new([], Statement::Jump(LOG_CHAIN.into())),
            ]));
            self.add_log_chain(flows);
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
            let set = recorded_set(family);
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
        table.add_log_chain(Flows::Passed);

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
}
