//! The rules of a pod's chain that no policy spells out.

use fairlead_dataplane::{ServiceSet, services};
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::plan::{Action, DefaultAction, Filter, Peers, Rule};
use fairlead_model::policy::Direction;

use super::base_chains::hairpin_set;
use super::build::Builder;
use super::filter_chains::MatchGroup;
use super::link_chains::{LINK_LOCAL, LINK_LOCAL_SET, multicast};
use super::{End, Match};

impl Builder<'_> {
    /// Returns what passes once the Admin tier has had its say: the ports of `--allow-to-node`, and a pod that
    /// NetworkPolicy isolates when it reaches itself through a Service.
    pub(super) fn exemptions(&mut self, filter: &Filter, direction: Direction) -> MatchGroup {
        let mut entries = Vec::new();
        if direction == Direction::Egress {
            let to_node = services(self.allow_to_node).into_iter();
            entries.extend(to_node.filter_map(|service| self.matches(Some(Match::ToNode), &service)));
        }
        if filter.otherwise == DefaultAction::Deny {
            entries.extend(Family::ALL.map(|family| vec![Match::Hairpin(family, hairpin_set(family))]));
        }
        MatchGroup {
            action: Action::Accept,
            entries,
        }
    }

    /// Pods on a bridge reach each other at link-local addresses, and by broadcast and multicast, which no selector's
    /// set has. Returns the rules that deny such a peer whatever a Deny for selected pods might, or `None` if the
    /// kernel refused their sets.
    pub(super) fn link_local_denials(
        &mut self,
        filter: &Filter,
        direction: Direction,
    ) -> Option<Vec<MatchGroup>> {
        let denies_pods = |rule: &Rule| rule.action == Action::Deny && rule.peers.sets().next().is_some();
        if !filter.rules().any(denies_pods) {
            return Some(Vec::new());
        }
        let link_local = AddressSet::from_iter([LINK_LOCAL]);
        let denied = ServiceSet::denied_by(filter, |rule| match &rule.peers {
            Peers::Any => Some(true),
            Peers::Only { cidrs, .. } if cidrs.intersection(&link_local) == link_local => Some(true),
            Peers::Only { sets, .. } if !sets.is_empty() => None,
            Peers::Only { .. } | Peers::Domains(_) => Some(false),
        });
        if denied.is_empty() {
            return Some(Vec::new());
        }
        let peer = Match::Address(End::of_pod(direction).other(), Family::V6, LINK_LOCAL_SET.into());
        let mut services = vec![Vec::new()];
        if denied != ServiceSet::all() {
            let with_ports = denied.with_ports().into_iter();
            services = with_ports
                .map(|service| self.matches(None, &service))
                .collect::<Option<_>>()?;
            services.extend(denied.other_protocols.then(|| vec![Match::OtherProtocol]));
        }
        let mut peers = vec![peer.clone()];
        if direction == Direction::Egress {
            peers.push(Match::NotUnicast);
            // A raw socket can put a group's address in a unicast frame.
            for family in Family::ALL {
                let set = self.cidr_set(family, multicast(family).collect())?;
                peers.push(Match::Address(End::Destination, family, set));
            }
        }
        let on_bridge = peers.iter().flat_map(|peer| {
            let with_service =
                move |service: &Vec<_>| [vec![Match::ToBridge, peer.clone()], service.clone()].concat();
            services.iter().map(with_service)
        });
        let from_node = (direction == Direction::Ingress).then(|| vec![peer.clone(), Match::LocalSocket]);
        Some(vec![
            MatchGroup {
                action: Action::Accept,
                entries: Vec::from_iter(from_node),
            },
            MatchGroup {
                action: Action::Deny,
                entries: on_bridge.collect(),
            },
        ])
    }
}
