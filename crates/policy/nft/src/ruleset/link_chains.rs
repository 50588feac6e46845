//! The rules that know a pod by its link: the source check, and the isolation of packets that do not bear
//! the pod's address, such as link-local ones, broadcasts and multicasts.
//!
//! A routed pod's link is the packet's input or output interface. A bridged pod's is a tag that
//! [`super::bridge_chains`] sets. Every link is in the sets of both kinds, and only one of them ever matches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::address::Family;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;
use ipnet::{IpNet, Ipv6Net};

use super::pod_chains::{PodChain, PodEntry};
use super::{
    End, Hook, LinkKey, Match, PodEntries, Rule, Ruleset, Set, Statement, direction_prefix, ip_version,
};
use crate::denials::DenialCounter;
use crate::uapi::{ICMPV6_MLD2_REPORT, MLD_LISTENER_QUERY, MLD_LISTENER_REDUCTION};

/// This runs ahead of reassembly (-400) and conntrack, so that a spoofed packet disturbs neither.
pub(super) const SOURCE_CHECK: (Hook, i32) = (Hook::Prerouting, -450);
/// The tag of a new packet that leaves by a bridge, and that no pod's ingress rules have seen.
pub(super) const UNFILTERED_TAG: u32 = 0x6000_0000;
const PORT_TAGS: u32 = 0x7000_0000;
const DENIED_TAGS: u32 = 0x5000_0000;
pub(super) const LINK_LOCAL: IpNet = IpNet::V6(Ipv6Net::new_assert(
    Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0),
    10,
));
/// These are the client's and the server's port, in DHCP and in DHCPv6.
const DHCP_PORTS: [(u16, u16); 2] = [(68, 67), (546, 547)];

const SENDER_KEYS: [LinkKey; 2] = [LinkKey::Input, LinkKey::Tag];
pub(super) const LINK_LOCAL_SET: &str = "link_local6";
const BRIDGED_CHECK_CHAIN: &str = "bridged_source_check";
const SHARED_SOURCES_CHAIN: &str = "shared_sources";
const CONTROL_OUT_CHAIN: &str = "link_control_out";
const CONTROL_IN_CHAIN: &str = "link_control_in";

/// Returns a family's multicast networks, with IPv4's limited broadcast.
pub(super) fn multicast(family: Family) -> impl Iterator<Item = IpNet> {
    let networks = [
        IpNet::new_assert(Ipv4Addr::new(224, 0, 0, 0).into(), 4),
        IpAddr::from(Ipv4Addr::BROADCAST).into(),
        IpNet::new_assert(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0).into(), 8),
    ];
    networks
        .into_iter()
        .filter(move |network| Family::of(network.addr()) == family)
}

/// Queueing disciplines choose a band by a priority's low four bits, which a tag therefore leaves zero.
pub(super) fn port_tag(link: u32) -> u32 {
    PORT_TAGS | (link << 8 >> 4)
}

/// Returns the tag of a packet that a [long tier](super::long_tiers) has denied. An audited packet goes on with
/// its tag, so each direction has its own.
pub(super) fn denied_tag(direction: Direction) -> u32 {
    match direction {
        Direction::Ingress => DENIED_TAGS | 0x10,
        Direction::Egress => DENIED_TAGS | 0x20,
    }
}

impl LinkKey {
    fn value(self, link: u32) -> u32 {
        if self == Self::Tag { port_tag(link) } else { link }
    }

    fn noun(self) -> &'static str {
        if self == Self::Tag { "tag" } else { "link" }
    }

    fn source_set(self, family: Family) -> String {
        format!("{}_sources{}", self.noun(), ip_version(family))
    }

    fn source_check_map(self) -> String {
        format!("checked_{}s", self.noun())
    }

    fn filter_map(self) -> String {
        format!("{}s_{}", self.noun(), direction_prefix(self.direction()))
    }

    fn direction(self) -> Direction {
        match self {
            Self::Input | Self::Tag => Direction::Egress,
            Self::Output => Direction::Ingress,
        }
    }

    fn filter_rule(self) -> Rule {
        Rule::new([], Statement::DispatchLink(self, self.filter_map()))
    }

    fn source_check_rules(self) -> Vec<Rule> {
        let own = |family| {
            Rule::new(
                [Match::LinkSource(self, family, self.source_set(family))],
                Statement::Accept,
            )
        };
        let others = Rule::new([], Statement::DispatchLink(self, self.source_check_map()));
        Family::ALL.map(own).into_iter().chain([others]).collect()
    }
}

impl PodEntries {
    /// Returns the sets and maps that hold the links of these pods.
    pub(super) fn link_sets(&self) -> BTreeMap<String, Set> {
        let links = |key: LinkKey| {
            let pods = self.0.values();
            pods.flat_map(move |pod| pod.links.iter().map(move |link| (key.value(*link), pod)))
        };
        let jumps = |key, chain: &dyn Fn(&PodEntry) -> Option<&PodChain>| {
            let jumps = links(key).filter_map(|(link, pod)| Some((link, chain(pod)?.name.clone())));
            Set::LinkJumps(key, jumps.collect())
        };
        let mut sets = BTreeMap::new();
        for key in [LinkKey::Input, LinkKey::Output, LinkKey::Tag] {
            sets.insert(
                key.filter_map(),
                jumps(key, &|pod| pod.chains[key.direction()].as_deref()),
            );
        }
        for key in SENDER_KEYS {
            sets.insert(
                key.source_check_map(),
                jumps(key, &|pod| pod.source_check.as_deref()),
            );
            for family in Family::ALL {
                let sources = links(key)
                    .flat_map(|(link, pod)| pod.addresses.iter().map(move |address| (link, *address)))
                    .filter(|(_, address)| Family::of(*address) == family);
                sets.insert(
                    key.source_set(family),
                    Set::LinkSources(key, family, sources.collect()),
                );
            }
        }
        sets
    }
}

/// Returns what comes before a pod's egress rules in postrouting, where it must open nothing that is routed.
pub(super) fn on_link_exemptions() -> Vec<Rule> {
    vec![jump([Match::NotUnicast], CONTROL_OUT_CHAIN)]
}

pub(super) fn to_node_exemptions() -> Vec<Rule> {
    vec![jump([], CONTROL_OUT_CHAIN)]
}

/// Returns the rules for a packet whose source address is no isolated pod's.
pub(super) fn egress_rules() -> Vec<Rule> {
    // The node's own MLD reports have the link by which they leave for their input interface.
    let control = jump([], CONTROL_OUT_CHAIN);
    [control]
        .into_iter()
        .chain(SENDER_KEYS.map(LinkKey::filter_rule))
        .collect()
}

/// Returns the rules for a packet whose destination address is no isolated pod's.
pub(super) fn ingress_rules() -> Vec<Rule> {
    vec![
        jump([], CONTROL_IN_CHAIN),
        LinkKey::Output.filter_rule(),
        Rule::new([Match::ToBridge], Statement::SetTag(UNFILTERED_TAG)),
    ]
}

impl Ruleset {
    pub(super) fn add_link_chains(&mut self) {
        let mut check = LinkKey::Input.source_check_rules();
        check.push(jump([Match::HasTag], BRIDGED_CHECK_CHAIN));
        self.add_base_chain("source_check", SOURCE_CHECK, check);
        self.add_chain(BRIDGED_CHECK_CHAIN, LinkKey::Tag.source_check_rules());

        let link_local = Set::Cidrs(Family::V6, [LINK_LOCAL].into_iter().collect());
        self.sets.insert(LINK_LOCAL_SET.into(), link_local);
        let from_link_local = Match::Address(End::Source, Family::V6, LINK_LOCAL_SET.into());
        let mut shared = vec![accept([from_link_local.clone()])];
        // An interface that has no address yet sends from these.
        for address in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()] {
            let family = Family::of(address);
            let set = format!("unspecified{}", ip_version(family));
            self.sets
                .insert(set.clone(), Set::Addresses(family, BTreeSet::from([address])));
            shared.push(jump(
                [Match::Address(End::Source, family, set)],
                CONTROL_OUT_CHAIN,
            ));
        }
        self.add_chain(SHARED_SOURCES_CHAIN, shared);

        let group_membership = [
            Match::Mld(MLD_LISTENER_QUERY..=MLD_LISTENER_REDUCTION),
            Match::Mld(ICMPV6_MLD2_REPORT..=ICMPV6_MLD2_REPORT),
            Match::Igmp,
        ];
        let mut outgoing = group_membership.map(|message| accept([message])).to_vec();
        let mut incoming = outgoing.clone();
        outgoing.push(accept([Match::NeighbourDiscovery]));
        // No set has the node's link-local addresses.
        incoming.push(accept([from_link_local, Match::LocalSocket]));
        for (client, server) in DHCP_PORTS {
            let to = |port| {
                vec![
                    Match::Protocol(Protocol::Udp),
                    Match::PortRange(End::Destination, port..=port),
                    Match::PortRange(End::Source, client.min(server)..=client.max(server)),
                ]
            };
            outgoing.push(accept(to(server)));
            // A pod is no DHCP server to an isolated neighbour.
            incoming.push(accept([to(client), vec![Match::Link(LinkKey::Tag, 0)]].concat()));
        }
        self.add_chain(CONTROL_OUT_CHAIN, outgoing);
        self.add_chain(CONTROL_IN_CHAIN, incoming);
    }

    /// Adds the chain for the packets that a namespace's pods send from other addresses than their own.
    pub(super) fn add_source_check(&mut self, counter: &DenialCounter, can_count: bool) -> PodChain {
        let name = format!("check_{}", counter.chain());
        let rules = [
            vec![jump([], SHARED_SOURCES_CHAIN)],
            self.denial(counter, can_count),
        ]
        .concat();
        self.add_chain(&name, rules);
        let needs = can_count
            .then(|| counter.chain())
            .into_iter()
            .chain([name.clone()]);
        PodChain {
            name,
            is_complete: true,
            needs: needs.map(Into::into).collect(),
        }
    }
}

fn accept(matches: impl IntoIterator<Item = Match>) -> Rule {
    Rule::new(matches, Statement::Accept)
}

fn jump(matches: impl IntoIterator<Item = Match>, chain: &str) -> Rule {
    Rule::new(matches, Statement::Jump(chain.into()))
}
