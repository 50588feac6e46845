//! The chains that every node has, and the maps by which they find a pod's own.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use fairlead_model::address::Family;
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Protocol;

use super::build::as_tcp_reply;
use super::{Chain, End, Hook, Match, Rule, Ruleset, Set, Shares, Then, digit, way};
use crate::NodeAddresses;

/// The whole conntrack mark of a flow that we have cut. One bit might be somebody else's too.
pub(crate) const CUT_MARK: u32 = 0xfa1e_dead;
/// After DNAT and just ahead of SNAT (100), so that both real ends show; IPVS skips the forward hook.
const FROM_POD: (Hook, i32) = (Hook::Postrouting, 94);
const TO_POD: (Hook, i32) = (Hook::Postrouting, 95);
/// After IPVS has taken the packets that are for its Services.
const POD_TO_NODE: (Hook, i32) = (Hook::Input, 101);
pub(crate) const TO_POD_CHAIN: &str = "to_pod";
const SERVER_PORTS: RangeInclusive<u16> = 1..=32767;
const CLIENT_PORTS: RangeInclusive<u16> = 32768..=65535;

pub(crate) fn isolated_set(direction: Direction, family: Family) -> String {
    format!("isolated_{}", dispatch_map(direction, family))
}

pub(super) fn dispatch_map(direction: Direction, family: Family) -> String {
    format!("{}{}", way(direction), digit(family))
}

/// The twin of a chain or map that reads a packet as a reply.
pub(super) fn reply(name: &str) -> String {
    format!("{name}_reply")
}

fn hairpin_set(family: Family) -> String {
    format!("hairpin{}", digit(family))
}

fn node_set(family: Family) -> String {
    format!("node{}", digit(family))
}

fn node_prefix_set(family: Family) -> String {
    format!("node_prefixes{}", digit(family))
}

/// A packet from the node meets one of these.
pub(super) fn from_node() -> impl Iterator<Item = Match> {
    Family::ALL.into_iter().flat_map(|family| {
        [node_set(family), node_prefix_set(family)].map(|set| Match::Address(End::Source, family, set))
    })
}

impl Shares {
    /// The sets and maps that hold the addresses of these pods.
    pub(super) fn address_sets(&self) -> BTreeMap<String, Set> {
        let mut sets = BTreeMap::new();
        for family in Family::ALL {
            let isolated = |direction| {
                let pods =
                    self.0.values().filter_map(move |pod| Some((pod, pod.chains[direction].as_ref()?)));
                pods.flat_map(|(pod, chain)| pod.addresses.iter().map(move |ip| (*ip, pod, &chain.name)))
                    .filter(move |(ip, ..)| Family::of(*ip) == family)
            };
            let hairpins = Direction::BOTH.into_iter().flat_map(isolated).map(|(ip, ..)| ip);
            sets.insert(hairpin_set(family), Set::Hairpins(family, hairpins.collect()));
            for direction in Direction::BOTH {
                let jumps = |name: fn(&str) -> String| {
                    Set::Jumps(family, isolated(direction).map(|(ip, _, chain)| (ip, name(chain))).collect())
                };
                let map = dispatch_map(direction, family);
                sets.insert(reply(&map), jumps(reply));
                sets.insert(map, jumps(str::to_owned));
                let enforced = isolated(direction).filter(|(_, pod, _)| !pod.is_audited).map(|(ip, ..)| ip);
                sets.insert(isolated_set(direction, family), Set::Addresses(family, enforced.collect()));
            }
        }
        sets
    }
}

impl Ruleset {
    /// Fills the sets of the node's addresses, which are otherwise empty. A table with no rules has none.
    #[must_use]
    pub fn with_node_addresses(mut self, node: &NodeAddresses) -> Self {
        if !self.chains.is_empty() {
            self.sets.extend(Self::of_node_addresses(node).sets);
        }
        self
    }

    /// Those sets alone. Single addresses are in a hash, which can change one element at a time.
    pub(crate) fn of_node_addresses(node: &NodeAddresses) -> Self {
        let mut sets = BTreeMap::new();
        for family in Family::ALL {
            let hosts = node.hosts.iter().copied().filter(|address| Family::of(*address) == family);
            sets.insert(node_set(family), Set::Addresses(family, hosts.collect()));
            let prefixes = node.prefixes.cidrs().filter(|cidr| Family::of(cidr.addr()) == family);
            sets.insert(node_prefix_set(family), Set::Cidrs(family, prefixes.collect()));
        }
        Self { sets, ..Self::default() }
    }

    /// `to_node` accepts what may always reach the node.
    pub(super) fn add_frame(&mut self, to_node: Vec<Rule>) {
        self.sets.extend(self.shares.address_sets());
        self.sets.extend(Self::of_node_addresses(&NodeAddresses::default()).sets);
        let mut exempt = vec![
            Rule::new([Match::ConnectionMark(CUT_MARK)], Then::Drop),
            Rule::new([Match::EstablishedOrRelated], Then::Accept),
            Rule::new([Match::NeighbourDiscovery], Then::Accept),
        ];
        exempt.extend(from_node().map(|source| Rule::new([source], Then::Accept)));
        let mut judge = ByDirection::<Vec<Rule>>::default();
        let mut replies = Vec::new();
        for Rule { matches, then } in to_node.iter().filter_map(as_tcp_reply) {
            let from = |source| Rule::new([vec![source], matches.clone()].concat(), then.clone());
            replies.extend(from_node().map(from));
        }
        for family in Family::ALL {
            exempt.push(Rule::new([Match::Hairpin(family, hairpin_set(family))], Then::Accept));
            for direction in Direction::BOTH {
                let (map, isolated) = (dispatch_map(direction, family), isolated_set(direction, family));
                let pod = End::of_pod(direction);
                replies.push(Rule::new([], Then::Dispatch(pod.other(), family, reply(&map))));
                judge[direction].push(Rule::new([], Then::Dispatch(pod, family, map)));
                // A pod's chain always decides, but one that is being committed can briefly read as empty.
                judge[direction].push(Rule::new([Match::Address(pod, family, isolated)], Then::Drop));
            }
        }

        // Conntrack adopts a TCP flow that it has not seen as if the first to speak had opened it. If
        // that is the server, a forbidden client would get in, so such a packet must pass as a reply too.
        let server_speaks_first = [
            Match::NewConnection,
            Match::Protocol(Protocol::Tcp),
            Match::NoSyn,
            Match::PortRange(End::Source, SERVER_PORTS),
            Match::PortRange(End::Destination, CLIENT_PORTS),
        ];
        let adopted = Rule::new(server_speaks_first, Then::Jump("adopted".into()));
        let exemptions = || vec![Rule::new([], Then::Jump("exempt".into()))];
        for (name, hook, first, direction) in [
            // Ahead of the exemptions, because that server may be the node.
            ("from_pod", FROM_POD, [vec![adopted], exemptions()].concat(), Direction::Egress),
            (TO_POD_CHAIN, TO_POD, exemptions(), Direction::Ingress),
            ("pod_to_node", POD_TO_NODE, [exemptions(), to_node].concat(), Direction::Egress),
        ] {
            let rules = [first, judge[direction].clone()].concat();
            self.chains.insert(name.into(), Chain { hook: Some(hook), rules });
        }
        self.chains.insert("exempt".into(), Chain { hook: None, rules: exempt });
        self.chains.insert("adopted".into(), Chain { hook: None, rules: replies });
    }
}
