//! The chains on bridged pods' ports, which the `inet` hooks cannot tell apart.
//!
//! Packets carry what each side needs of the other in their priority. A veth clears that field, so no pod can
//! set it. The packet mark would do too, but kube-proxy and others act on its bits.
//!
//! | Chain | Does |
//! |---|---|
//! | `from_N` | Tags the packets that come from the link N, for the source check and the pod's egress rules |
//! | `to_N` | Drops the packets that the main table has tagged as unfiltered, if the pod's rules could deny them |
//!
//! A tc redirect to an ifb device takes a packet past both chains. Other tables then tag it, if it is IP.
//!
//! Without the main table's part, as after a rollback, no IP packet is dropped here.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_dataplane::{RetainedPeers, ServiceSet};
use fairlead_model::Uid;
use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{DefaultAction, Filter, NodePlan, Peers, Rule as PlanRule};
use fairlead_model::policy::Direction;
use fairlead_netlink::route::Link;

use super::flow_chains::{Flows, Reporting};
use super::link_chains::{LINK_LOCAL, SOURCE_CHECK, UNFILTERED_TAG, multicast, port_tag};
use super::{End, Hook, LinkKey, Match, Rule, Ruleset, Set, Statement, ip_version};
use crate::denials::DenialCounter;
use crate::uapi::{ETH_P_8021AD, ETH_P_8021Q};

/// This runs just after `to_pod`.
const TO_BRIDGE: (Hook, i32) = (Hook::Postrouting, 96);
/// br_netfilter calls this hook while it still knows the port.
const TAG_REDIRECTED: (Hook, i32) = (Hook::Prerouting, SOURCE_CHECK.1 - 1);
const UNFILTERED: Match = Match::Link(LinkKey::Tag, UNFILTERED_TAG);

/// A pod's link that is a port of a bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BridgePort {
    pub pod: Uid,
    pub link: u32,
    name: String,
    bridge: u32,
    /// A tc filter takes the pod's packets past the port's hook.
    pub is_redirected: bool,
    namespace: String,
    mode: Mode,
    checks_sources: bool,
    pub addresses: BTreeSet<IpAddr>,
    /// This is `None` if the pod's policies admit everything.
    closed: Option<Closed>,
}

/// What still reaches a pod at an address that is not its own, such as a multicast group's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Closed {
    /// No peer can be denied these.
    open_services: ServiceSet,
    /// These bridged pods are denied nothing. It is `None` if NetworkPolicy isolates the pod.
    open_senders: Option<BTreeSet<IpAddr>>,
}

impl Closed {
    fn of(
        filter: &Filter,
        senders: &BTreeSet<IpAddr>,
        plan: &NodePlan,
        retained: &RetainedPeers,
    ) -> Option<Self> {
        let filter = retained.degrade(plan, filter, |_| false);
        let denied = ServiceSet::denied_by(&filter, |rule| (rule.peers == Peers::Any).then_some(true));
        if denied.is_empty() {
            return None;
        }
        if filter.otherwise == DefaultAction::Deny {
            return Some(Self::default());
        }
        let has_peer = |rule: &PlanRule, peer: IpAddr| match &rule.peers {
            Peers::Any => true,
            Peers::Only { cidrs, sets } => {
                cidrs.contains(peer) || sets.iter().any(|name| retained.is_member(plan, name, peer))
            }
            Peers::Domains(_) => false,
        };
        let is_open =
            |peer: &IpAddr| ServiceSet::denied_by(&filter, |rule| Some(has_peer(rule, *peer))).is_empty();
        Some(Self {
            open_services: ServiceSet::all().difference(&denied),
            open_senders: Some(senders.iter().copied().filter(is_open).collect()),
        })
    }
}

impl BridgePort {
    /// Returns the ports of the plan's pods. `links` are all the node's links.
    pub fn all(plan: &NodePlan, retained: &RetainedPeers, links: &[Link]) -> Vec<Self> {
        let bridges: BTreeSet<_> = links
            .iter()
            .filter(|link| link.is_bridge())
            .map(|link| link.index)
            .collect();
        let port = |link: &Link| {
            let bridge = link
                .master
                .filter(|master| link.is_paired() && bridges.contains(master))?;
            let (uid, pod) = plan
                .endpoints
                .iter()
                .find(|(_, pod)| pod.links.contains(&link.index))?;
            Some(Self {
                pod: uid.clone(),
                link: link.index,
                name: link.name.clone(),
                bridge,
                is_redirected: false,
                namespace: pod.pod.namespace.to_string(),
                mode: Some(plan.mode_of(pod)).filter(|mode| *mode != Mode::Off)?,
                checks_sources: plan.modes.checks_sources(&pod.pod.namespace),
                addresses: pod.addresses.clone(),
                closed: None,
            })
        };
        let mut ports: Vec<_> = links.iter().filter_map(port).collect();
        let senders = ports.iter().flat_map(|port| port.addresses.clone()).collect();
        let mut by_filter = BTreeMap::new();
        for port in &mut ports {
            let filter = &plan.endpoints[&port.pod].profile.ingress;
            let closed = by_filter
                .entry(filter)
                .or_insert_with(|| Closed::of(filter, &senders, plan, retained));
            port.closed.clone_from(closed);
        }
        ports
    }

    pub fn depends_on_peers(&self) -> bool {
        self.closed
            .as_ref()
            .is_some_and(|closed| closed.open_senders.is_some())
    }

    pub fn is_enforced(&self) -> bool {
        self.mode == Mode::Enforce
    }

    pub fn checks_sources(&self) -> bool {
        self.checks_sources
    }

    pub fn is_its_chain(name: &str) -> bool {
        let index = name.strip_prefix("from_").or_else(|| name.strip_prefix("to_"));
        index.is_some_and(|index| index.parse::<u32>().is_ok())
    }
}

impl Ruleset {
    /// Builds the `netdev` table. A hook may follow its link's name to a new link, so each rule tests the index.
    pub(crate) fn of_bridge_ports(ports: &[BridgePort], has_egress_hook: bool, reporting: Reporting) -> Self {
        let mut ruleset = Self::default();
        for port in ports {
            let from_port = Match::Link(LinkKey::Input, port.link);
            let mut rules = vec![Rule::new(
                [from_port.clone()],
                Statement::SetTag(port_tag(port.link)),
            )];
            // br_netfilter skips a frame with a VLAN header, yet its receiver takes VLAN 0 for no header at all.
            if port.checks_sources {
                let counter = DenialCounter::of_spoofing(&port.namespace, port.mode);
                let denial = ruleset.denial(&counter, reporting.can_count());
                for kind in [ETH_P_8021Q, ETH_P_8021AD] {
                    rules.extend(only_if([from_port.clone(), Match::EtherType(kind)], &denial));
                }
            }
            let hook = Hook::Ingress(port.name.clone());
            ruleset.add_base_chain(&format!("from_{}", port.link), (hook, 0), rules);

            if let Some(closed) = port.closed.as_ref().filter(|_| has_egress_hook) {
                let counter = DenialCounter {
                    namespace: port.namespace.clone(),
                    direction: Direction::Ingress,
                    mode: port.mode,
                    is_spoofed: false,
                };
                let mut rules = ruleset.openings(closed);
                let denial = ruleset.recorded_denial(&counter, reporting, Flows::DeniedAtBridgePort);
                rules.extend(only_if(
                    [UNFILTERED, Match::Link(LinkKey::Output, port.link)],
                    &denial,
                ));
                let hook = Hook::Egress(port.name.clone());
                ruleset.add_base_chain(&format!("to_{}", port.link), (hook, 0), rules);
            }
        }
        ruleset
    }

    /// Builds the `ip` or `ip6` table, which tags the packets that miss their `from_N` chain.
    pub(crate) fn of_redirected_ports(ports: &[BridgePort]) -> Self {
        let tag = |port: &BridgePort| {
            Rule::new(
                [Match::PhysdevIn(port.name.clone())],
                Statement::SetTag(port_tag(port.link)),
            )
        };
        let rules: Vec<_> = ports.iter().filter(|port| port.is_redirected).map(tag).collect();
        let mut ruleset = Self::default();
        if !rules.is_empty() {
            ruleset.add_base_chain("tag_redirected", TAG_REDIRECTED, rules);
        }
        ruleset
    }

    /// Builds the table that takes the place of the `to_N` chains before Linux 5.16, which has no egress hook.
    /// It cannot tell the ports apart, so it closes each bridge that has an isolated pod for all its pods.
    pub(crate) fn of_closed_bridges(ports: &[BridgePort]) -> Self {
        let closed = ports
            .iter()
            .filter(|port| port.closed.is_some() && port.is_enforced());
        let bridges: BTreeSet<_> = closed.map(|port| port.bridge).collect();
        let mut ruleset = Self::default();
        if bridges.is_empty() {
            return ruleset;
        }
        let mut is_on_link = vec![Match::NotUnicast];
        for family in Family::ALL {
            let networks = multicast(family).chain((family == Family::V6).then_some(LINK_LOCAL));
            let set = format!("on_link{}", ip_version(family));
            ruleset
                .sets
                .insert(set.clone(), Set::Cidrs(family, networks.collect()));
            is_on_link.push(Match::Address(End::Destination, family, set));
        }
        let rules = bridges.into_iter().flat_map(|bridge| {
            is_on_link.iter().map(move |on_link| {
                let to_bridge = Match::Link(LinkKey::Output, bridge);
                Rule::new(
                    [UNFILTERED, to_bridge, on_link.clone(), Match::Counter],
                    Statement::Drop,
                )
            })
        });
        ruleset.add_base_chain("to_bridge", TO_BRIDGE, rules.collect());
        ruleset
    }

    /// These rules list what is open, so that a frame which the kernel cannot parse at this hook is denied.
    fn openings(&mut self, closed: &Closed) -> Vec<Rule> {
        let mut entries = Vec::new();
        for family in Family::ALL {
            let senders = closed.open_senders.iter().flatten().copied();
            let senders: BTreeSet<_> = senders.filter(|sender| Family::of(*sender) == family).collect();
            if !senders.is_empty() {
                let set = format!(
                    "senders{}_{}",
                    ip_version(family),
                    Digest::of(&format!("{senders:?}"))
                );
                self.sets.insert(set.clone(), Set::Addresses(family, senders));
                entries.push(vec![Match::FrameSource(family, set)]);
            }
        }
        for (protocol, ports) in closed.open_services.with_ports().into_iter().flatten() {
            let set = format!("ports_{}", Digest::of(&ports.to_string()));
            self.sets.insert(set.clone(), Set::Ports(ports));
            entries.push(vec![
                Match::Protocol(protocol),
                Match::PortSet(End::Destination, set),
            ]);
        }
        entries.extend(
            closed
                .open_services
                .other_protocols
                .then(|| vec![Match::OtherProtocol]),
        );
        let accept = |matches| Rule::new([vec![UNFILTERED], matches].concat(), Statement::Accept);
        entries.into_iter().map(accept).collect()
    }
}

fn only_if(matches: [Match; 2], rules: &[Rule]) -> impl Iterator<Item = Rule> {
    (rules.iter()).map(move |rule| Rule::new(matches.clone(), rule.statement.clone()))
}
