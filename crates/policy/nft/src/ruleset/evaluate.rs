//! Evaluates an open flow against the pods' chains, in order to revalidate it.

use std::cell::Cell;
use std::net::IpAddr;

use fairlead_model::address::Family;
use fairlead_model::policy::Direction;

use super::base_chains::{dispatch_map, from_ipvs_service, from_node};
use super::{End, LinkKey, Match, Ruleset, Set, Statement};
use crate::conntrack::FlowTuple;
use crate::dns::Learned;

impl Ruleset {
    pub(crate) fn with_learned(self, learned: Option<Learned>) -> Self {
        Self { learned, ..self }
    }

    /// This ignores the exemption for the node's own traffic, which never reaches these chains.
    pub(crate) fn allows(&self, flow: &FlowTuple) -> bool {
        Direction::BOTH
            .into_iter()
            .all(|direction| self.side_allows(direction, flow, false))
    }

    /// Returns whether the flow would be allowed if its server were the node.
    pub(crate) fn allows_to_node(&self, flow: &FlowTuple) -> bool {
        self.side_allows(Direction::Egress, flow, true)
    }

    /// Conntrack does not record sockets, so every flow from an IPVS Service's address counts as the node's.
    pub(crate) fn is_from_node(&self, flow: &FlowTuple) -> bool {
        from_node()
            .chain(from_ipvs_service())
            .any(|source| self.holds(&source, flow))
    }

    fn side_allows(&self, direction: Direction, flow: &FlowTuple, to_node: bool) -> bool {
        let pod = address(End::of_pod(direction), flow);
        let Some(Set::Jumps(_, jumps)) = self.sets.get(&dispatch_map(direction, Family::of(pod))) else {
            return true;
        };
        jumps
            .get(&pod)
            .is_none_or(|chain| self.accepts(chain, flow, to_node, &Cell::new(0)) == Some(true))
    }

    /// Returns `None` if the chain gives no verdict.
    fn accepts(&self, chain: &str, flow: &FlowTuple, to_node: bool, tag: &Cell<u32>) -> Option<bool> {
        let holds = |condition: &Match| match condition {
            Match::ToNode => to_node,
            Match::Link(LinkKey::Tag, wanted) => tag.get() == *wanted,
            _ => self.holds(condition, flow),
        };
        let rules = self.chains.get(chain)?.rules.iter();
        for rule in rules.filter(|rule| rule.matches.iter().all(holds)) {
            match &rule.statement {
                Statement::Accept => return Some(true),
                Statement::Drop => return Some(false),
                Statement::Return => return None,
                Statement::SetTag(new) => tag.set(*new),
                Statement::Goto(next) => return self.accepts(next, flow, to_node, tag),
                Statement::Jump(next) => {
                    if let Some(verdict) = self.accepts(next, flow, to_node, tag) {
                        return Some(verdict);
                    }
                }
                _ => {}
            }
        }
        None
    }

    fn holds(&self, condition: &Match, flow: &FlowTuple) -> bool {
        match condition {
            Match::Hairpin(..) => flow.client == flow.server,
            Match::Protocol(protocol) => protocol.number() == flow.protocol,
            Match::PortRange(End::Destination, range) => range.contains(&flow.port),
            Match::PortSet(End::Destination, name) => {
                matches!(self.sets.get(name), Some(Set::Ports(ports)) if ports.contains(flow.port))
            }
            Match::NotAddress(end, family, name) => {
                Family::of(address(*end, flow)) == *family
                    && !self.holds(&Match::Address(*end, *family, name.clone()), flow)
            }
            Match::Address(end, _, name) => match self.sets.get(name) {
                Some(Set::Addresses(_, members) | Set::Peers(_, members)) => {
                    members.contains(&address(*end, flow))
                }
                Some(Set::Cidrs(_, cidrs)) => cidrs.contains(address(*end, flow)),
                _ => false,
            },
            // A connection outlives the address that admitted it.
            Match::Learned(_, family, set) => {
                let is_learned = |learned: &Learned| learned.set_has(set, flow.client, flow.server);
                Family::of(flow.server) == *family
                    && (flow.was_learned || self.learned.as_ref().is_some_and(is_learned))
            }
            Match::SetLearnedLabel => true,
            _ => false,
        }
    }
}

fn address(end: End, flow: &FlowTuple) -> IpAddr {
    match end {
        End::Source => flow.client,
        End::Destination => flow.server,
    }
}
