//! The table as typed sets, chains and rules, which can be printed, encoded for the kernel, or evaluated.

mod base_chains;
mod bridge_chains;
mod build;
mod evaluate;
mod exemptions;
mod filter_chains;
pub(crate) mod flow_chains;
pub(crate) mod flow_log;
mod link_chains;
mod long_tiers;
mod node_local_dns;
mod pod_chains;
mod port_tree;
mod reply_check;
mod resolved;
mod resolved_chains;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use fairlead_model::Uid;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};

pub(crate) use self::base_chains::{LEGACY_TERMINATED_MARK, TO_POD_CHAIN, isolated_set};
pub(crate) use self::bridge_chains::BridgePort;
pub(crate) use self::filter_chains::{is_deny_chain, parent_chain, tier_of_chain};
pub(crate) use self::pod_chains::{Hold, PodEntries, RefCounts};
pub(crate) use self::resolved::{MAX_ELEMENTS, ResolvedTier};
use crate::dns::Learned;

#[derive(Clone, Debug, Default)]
pub struct Ruleset {
    pub(crate) sets: BTreeMap<String, Set>,
    pub(crate) chains: BTreeMap<String, Chain>,
    pub(crate) pods: PodEntries,
    /// These pods lack rules, because the kernel refused them.
    pub(crate) incomplete: BTreeSet<Uid>,
    /// Flows are evaluated with this in place of the learned sets' elements.
    learned: Option<Learned>,
    /// These sets of pods belong to a resolved tier, which gives their members.
    pub(crate) resolved: BTreeMap<String, Arc<ResolvedTier>>,
    /// These tell a reader of the text what a set selects, and whose a chain is.
    comments: BTreeMap<String, BTreeSet<String>>,
}

impl Ruleset {
    /// Returns the chain that filters a pod's traffic, if it has one in that direction.
    pub fn chain_of(&self, pod: &Uid, direction: Direction) -> Option<&str> {
        Some(&self.pods.0.get(pod)?.chains[direction].as_ref()?.name)
    }

    fn add_base_chain(&mut self, name: &str, hook: (Hook, i32), rules: Vec<Rule>) {
        let hook = Some(hook);
        self.chains.insert(name.into(), Chain { hook, rules });
    }

    fn add_chain(&mut self, name: &str, rules: Vec<Rule>) {
        self.chains.insert(name.into(), Chain { hook: None, rules });
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Set {
    /// This is a hash set, since pods come and go and an interval set is slow to change.
    Addresses(Family, BTreeSet<IpAddr>),
    /// This hash set is dynamic, so that its members can change with no commit.
    Peers(Family, BTreeSet<IpAddr>),
    /// Each address is paired with itself.
    Hairpins(Family, BTreeSet<IpAddr>),
    Jumps(Family, BTreeMap<IpAddr, String>),
    Cidrs(Family, AddressSet),
    Ports(PortSet),
    /// It holds TCP connections by their addresses and ports, the client first. Packets fill it, and the
    /// agent does not.
    Connections(Family),
    /// It pairs pods' addresses with those that they have learned for one domain pattern. DNS answers fill it.
    Learned(Family),
    /// Packets fill it while there are too many flows to log.
    Flood(flow_log::FloodSet, Family),
    /// Each link is paired with every address that may come from it.
    LinkSources(LinkKey, Family, BTreeSet<(u32, IpAddr)>),
    LinkJumps(LinkKey, BTreeMap<u32, String>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Chain {
    /// A base chain has a hook and a priority.
    pub hook: Option<(Hook, i32)>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
pub(crate) enum Hook {
    Prerouting,
    Input,
    Postrouting,
    /// This and the next are the `netdev` hooks of the named link.
    Ingress(String),
    Egress(String),
}

/// How a rule tells a packet's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkKey {
    Input,
    Output,
    /// The `inet` hooks see a bridge and not its ports, so a port puts a tag in its packets' priority.
    Tag,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub matches: Vec<Match>,
    pub statement: Statement,
}

impl Rule {
    fn new(matches: impl IntoIterator<Item = Match>, statement: Statement) -> Self {
        Self {
            matches: matches.into_iter().collect(),
            statement,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Match {
    Address(End, Family, String),
    /// The address is of this family, and not in the set.
    NotAddress(End, Family, String),
    Hairpin(Family, String),
    /// The pod at the other end has learned the address at this one.
    Learned(End, Family, String),
    /// Matches every packet, and labels its connection as one that a name admitted. This must come last.
    SetLearnedLabel,
    /// This is [`Self::Address`] for the source, in a table of the `netdev` family.
    FrameSource(Family, String),
    /// The packet has no output interface, so it is for the node itself.
    ToNode,
    Protocol(Protocol),
    /// The protocol is none of TCP, UDP and SCTP.
    OtherProtocol,
    PortRange(End, RangeInclusive<u16>),
    PortSet(End, String),
    ConnectionMark(u32),
    /// The connection has our conntrack label.
    Terminated,
    /// Matches every packet, and sets that label.
    SetTerminated,
    /// The packet goes in conntrack's original direction, or in its reply direction if this is `false`.
    SentByClient(bool),
    /// The set has this connection, with the source as its client.
    Connection(Family, String),
    /// The packet comes from a socket in the node's own network namespace.
    LocalSocket,
    EstablishedOrRelated,
    NewConnection,
    /// This must follow a match on TCP.
    NoSyn,
    /// This must follow a match on TCP.
    AnyTcpFlag(u8),
    NeighbourDiscovery,
    /// An MLD message of one of these ICMPv6 types.
    Mld(RangeInclusive<u8>),
    Igmp,
    Link(LinkKey, u32),
    /// The packet has a priority, which may be a tag.
    HasTag,
    /// The set has this link with this source address.
    LinkSource(LinkKey, Family, String),
    ToBridge,
    /// The frame came as a broadcast or a multicast, so it is never routed.
    NotUnicast,
    EtherType(u16),
    /// The packet came in by the bridge port of this name. This is the xtables match `physdev`.
    PhysdevIn(String),
    /// Matches every packet, and counts it.
    Counter,
    /// Matches only as many packets as may be logged.
    LogLimit,
    Flow(flow_chains::FlowMatch),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    Accept,
    Drop,
    Return,
    Continue,
    /// Logs the packet with this prefix, and the chain goes on.
    Log(String),
    Jump(String),
    Goto(String),
    /// Jumps to the chain that a map has for the address, if it has one.
    Dispatch(End, Family, String),
    DispatchLink(LinkKey, String),
    /// Sets the packet's priority, and the chain goes on.
    SetTag(u32),
    /// Adds the connection, whose client is at this end, to a set, or renews it; the chain goes on.
    UpdateConnection(End, Family, String, Duration),
    DeleteConnection(End, Family, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Source,
    Destination,
}

impl End {
    /// Returns where the pod is in the first packet of a connection.
    fn of_pod(direction: Direction) -> Self {
        match direction {
            Direction::Ingress => Self::Destination,
            Direction::Egress => Self::Source,
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }
}

pub(crate) fn direction_prefix(direction: Direction) -> &'static str {
    match direction {
        Direction::Ingress => "in",
        Direction::Egress => "out",
    }
}

pub(crate) fn ip_version(family: Family) -> char {
    match family {
        Family::V4 => '4',
        Family::V6 => '6',
    }
}
