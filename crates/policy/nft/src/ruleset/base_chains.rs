//! The base chains that every node has, and the maps by which they find a pod's own chain.
//!
//! `from_pod` filters the source pod's egress and `to_pod` the destination pod's ingress. `pod_to_node`
//! filters egress to the node itself.
//!
//! Each first accepts open connections and their ICMP errors, IPv6 neighbour discovery, and anything from the
//! node. These come before every rule of the plan, unlike the [other exemptions](super::exemptions). A packet
//! that no pod's address matches goes on to the rules of [`super::link_chains`].

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::address::Family;
use fairlead_model::policy::{ByDirection, Direction};

use super::reply_check::reply_name;
use super::{
    End, Hook, Match, PodEntries, Rule, Ruleset, Set, Statement, direction_prefix, ip_version, link_chains,
    reply_check,
};
use crate::NodeAddresses;

/// The first release terminated a flow with this conntrack mark. It holds until a sweep puts the label in
/// its place.
pub(crate) const LEGACY_TERMINATED_MARK: u32 = 0xfa1e_dead;
/// These run after DNAT and just ahead of SNAT (100), so that both real ends show. IPVS skips the forward
/// hook.
const FROM_POD: (Hook, i32) = (Hook::Postrouting, 94);
const TO_POD: (Hook, i32) = (Hook::Postrouting, 95);
/// This runs after IPVS has taken the packets that are for its Services.
const POD_TO_NODE: (Hook, i32) = (Hook::Input, 101);
pub(crate) const TO_POD_CHAIN: &str = "to_pod";

pub(crate) fn isolated_set(direction: Direction, family: Family) -> String {
    format!("isolated_{}", dispatch_map(direction, family))
}

pub(super) fn dispatch_map(direction: Direction, family: Family) -> String {
    format!("{}{}", direction_prefix(direction), ip_version(family))
}

pub(super) fn hairpin_set(family: Family) -> String {
    format!("hairpin{}", ip_version(family))
}

pub(super) fn node_set(family: Family) -> String {
    format!("node{}", ip_version(family))
}

fn node_prefix_set(family: Family) -> String {
    format!("node_prefixes{}", ip_version(family))
}

fn ipvs_service_set(family: Family) -> String {
    format!("ipvs_services{}", ip_version(family))
}

/// A node process that calls an IPVS Service takes the Service's address as its source.
pub(super) fn from_ipvs_service() -> impl Iterator<Item = Match> {
    Family::ALL
        .into_iter()
        .map(|family| Match::Address(End::Source, family, ipvs_service_set(family)))
}

/// A packet from one of the node's own addresses meets one of these matches.
pub(super) fn from_node() -> impl Iterator<Item = Match> {
    Family::ALL.into_iter().flat_map(|family| {
        [node_set(family), node_prefix_set(family)].map(|set| Match::Address(End::Source, family, set))
    })
}

impl PodEntries {
    /// Returns the sets and maps that hold the addresses and links of these pods.
    pub(super) fn address_sets(&self) -> BTreeMap<String, Set> {
        let mut sets = self.link_sets();
        for family in Family::ALL {
            let isolated = |direction| {
                let pods = self
                    .0
                    .values()
                    .filter_map(move |pod| Some((pod, pod.chains[direction].as_ref()?)));
                pods.flat_map(|(pod, chain)| pod.addresses.iter().map(move |ip| (*ip, pod, &chain.name)))
                    .filter(move |(ip, ..)| Family::of(*ip) == family)
            };
            let hairpins = Direction::BOTH.into_iter().flat_map(isolated).map(|(ip, ..)| ip);
            sets.insert(hairpin_set(family), Set::Hairpins(family, hairpins.collect()));
            for direction in Direction::BOTH {
                let jumps = |name: fn(&str) -> String| {
                    Set::Jumps(
                        family,
                        isolated(direction)
                            .map(|(ip, _, chain)| (ip, name(chain)))
                            .collect(),
                    )
                };
                let map = dispatch_map(direction, family);
                sets.insert(reply_name(&map), jumps(reply_name));
                sets.insert(map, jumps(str::to_owned));
                let enforced = isolated(direction)
                    .filter(|(_, pod, _)| !pod.is_audited)
                    .map(|(ip, ..)| ip);
                sets.insert(
                    isolated_set(direction, family),
                    Set::Addresses(family, enforced.collect()),
                );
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

    /// Returns only the sets of the node's addresses. Single addresses are in a hash set, which can change
    /// one element at a time.
    pub(crate) fn of_node_addresses(node: &NodeAddresses) -> Self {
        let mut sets = BTreeMap::new();
        for family in Family::ALL {
            let hosts = |addresses: &BTreeSet<IpAddr>| {
                let members = addresses
                    .iter()
                    .copied()
                    .filter(|address| Family::of(*address) == family);
                Set::Addresses(family, members.collect())
            };
            sets.insert(node_set(family), hosts(&node.hosts));
            sets.insert(ipvs_service_set(family), hosts(&node.ipvs_services));
            let prefixes = node
                .prefixes
                .cidrs()
                .filter(|cidr| Family::of(cidr.addr()) == family);
            sets.insert(node_prefix_set(family), Set::Cidrs(family, prefixes.collect()));
        }
        Self {
            sets,
            ..Self::default()
        }
    }

    pub(super) fn add_base_chains(&mut self) {
        self.sets.extend(self.pods.address_sets());
        self.sets
            .extend(Self::of_node_addresses(&NodeAddresses::default()).sets);
        let mut exempt = vec![
            // Setting the label again changes nothing, but only such a rule makes room for labels in new entries.
            Rule::new([Match::Terminated, Match::SetTerminated], Statement::Drop),
            Rule::new([Match::ConnectionMark(LEGACY_TERMINATED_MARK)], Statement::Drop),
            Rule::new([Match::EstablishedOrRelated], Statement::Accept),
            Rule::new([Match::NeighbourDiscovery], Statement::Accept),
        ];
        exempt.extend(from_node().map(|source| Rule::new([source], Statement::Accept)));
        let mut dispatch = ByDirection::<Vec<Rule>>::default();
        let mut replies = Vec::new();
        for family in Family::ALL {
            for direction in Direction::BOTH {
                let map = dispatch_map(direction, family);
                let isolated = isolated_set(direction, family);
                let pod = End::of_pod(direction);
                replies.push(Rule::new(
                    [],
                    Statement::Dispatch(pod.other(), family, reply_name(&map)),
                ));
                dispatch[direction].push(Rule::new([], Statement::Dispatch(pod, family, map)));
                // A pod's chain always decides, but one that is being committed can briefly read as empty.
                dispatch[direction].push(Rule::new(
                    [Match::Address(pod, family, isolated)],
                    Statement::Drop,
                ));
            }
        }

        let exemptions = || vec![Rule::new([], Statement::Jump("exempt".into()))];
        // The socket rules out a forged source and a client that IPVS forwards. The address rules out a
        // transparent proxy, which sends from its client's address.
        let ipvs_callers = from_ipvs_service()
            .map(|source| Rule::new([source, Match::LocalSocket], Statement::Accept))
            .collect();
        for (name, hook, first, direction, last) in [
            // The reply check comes before the exemptions, because the server may be the node.
            (
                "from_pod",
                FROM_POD,
                [
                    reply_check::postrouting_rules(),
                    exemptions(),
                    link_chains::on_link_exemptions(),
                ]
                .concat(),
                Direction::Egress,
                link_chains::egress_rules(),
            ),
            (
                TO_POD_CHAIN,
                TO_POD,
                [exemptions(), ipvs_callers].concat(),
                Direction::Ingress,
                link_chains::ingress_rules(),
            ),
            (
                "pod_to_node",
                POD_TO_NODE,
                [
                    vec![reply_check::server_rule()],
                    exemptions(),
                    link_chains::to_node_exemptions(),
                ]
                .concat(),
                Direction::Egress,
                link_chains::egress_rules(),
            ),
        ] {
            self.add_base_chain(name, hook, [first, dispatch[direction].clone(), last].concat());
        }
        self.add_chain("exempt", exempt);
        self.add_reply_check(replies);
        self.add_link_chains();
    }
}
