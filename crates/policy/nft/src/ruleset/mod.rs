//! The table as typed rules.

mod base_chains;
mod build;
mod evaluate;
mod filter_chains;
mod pod_chains;
mod port_tree;
mod reply_check;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use fairlead_model::Uid;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};

pub(crate) use self::base_chains::{LEGACY_TERMINATED_MARK, TO_POD_CHAIN, isolated_set};
pub(crate) use self::filter_chains::parent_chain;
pub(crate) use self::pod_chains::{PodEntries, RefCounts};

#[derive(Clone, Debug, Default)]
pub struct Ruleset {
    pub(crate) sets: BTreeMap<String, Set>,
    pub(crate) chains: BTreeMap<String, Chain>,
    pub(crate) pods: PodEntries,
    /// The pods that lack allows, because the kernel refused them.
    pub(crate) incomplete: BTreeSet<Uid>,
    /// For a reader of the text: what a set selects, and whose a chain is.
    comments: BTreeMap<String, BTreeSet<String>>,
}

impl Ruleset {
    /// The chain that evaluates a pod, if it is isolated in that direction.
    pub fn chain_of(&self, pod: &Uid, direction: Direction) -> Option<&str> {
        Some(&self.pods.0.get(pod)?.chains[direction].as_ref()?.name)
    }

    fn add_chain(&mut self, name: &str, rules: Vec<Rule>) {
        self.chains.insert(name.into(), Chain { hook: None, rules });
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Set {
    /// A hash, since pods come and go and an interval set is slow to change.
    Addresses(Family, BTreeSet<IpAddr>),
    /// Each address paired with itself.
    Hairpins(Family, BTreeSet<IpAddr>),
    Jumps(Family, BTreeMap<IpAddr, String>),
    Cidrs(Family, AddressSet),
    Ports(PortSet),
    /// TCP connections by their addresses and ports, the client first. Packets fill it, and the agent does not.
    Connections(Family),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Chain {
    /// With its priority.
    pub hook: Option<(Hook, i32)>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Hook {
    Input,
    Postrouting,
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
    Hairpin(Family, String),
    Protocol(Protocol),
    PortRange(End, RangeInclusive<u16>),
    PortSet(End, String),
    ConnectionMark(u32),
    /// The connection has our conntrack label.
    Terminated,
    /// Matches every packet, and sets that label.
    SetTerminated,
    /// Whether the packet goes in conntrack's original direction.
    SentByClient(bool),
    /// The set has this connection, with the source as its client.
    Connection(Family, String),
    /// The packet comes from a socket in the node's own network namespace.
    LocalSocket,
    EstablishedOrRelated,
    NewConnection,
    /// Follows a match on TCP.
    NoSyn,
    /// Follows a match on TCP.
    AnyTcpFlag(u8),
    NeighbourDiscovery,
    /// Matches every packet, and counts it.
    Counter,
    /// Matches only as many packets as may be logged.
    LogLimit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    Accept,
    Drop,
    Return,
    Continue,
    /// With this prefix; the chain goes on.
    Log(String),
    Jump(String),
    Goto(String),
    /// Jumps to the chain that a map has for the address, if it has one.
    Dispatch(End, Family, String),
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
    /// Where the pod is, in the first packet of a connection.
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
