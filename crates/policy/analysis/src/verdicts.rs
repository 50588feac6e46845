//! The ports that one side allows between two classes, and between a class and outside addresses.

use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_policy_engine::TrafficPeer;

use crate::PortTable;
use crate::classes::Side;
use crate::cluster_view::address_pairs;
use crate::outside::{EVERY_ADDRESS, Outside};
use crate::tiers::{Rule, Traffic, allowed, oriented};

impl<'a> Side<'a> {
    pub fn ports_between(&self, from: usize, to: usize) -> PortTable {
        let mut ports = PortTable::default();
        for (source, destination) in self.as_peer(from, to).into_iter().zip(self.as_peer(to, from)) {
            let egress = self.ports_with(from, Direction::Egress, destination);
            if !egress.is_empty() {
                ports.add(&egress.intersection(&self.ports_with(to, Direction::Ingress, source)));
            }
        }
        ports
    }

    /// Returns a class as `subject` sees it, in each IP family that the two share.
    pub fn as_peer(&self, class: usize, subject: usize) -> Vec<TrafficPeer<'a>> {
        let pod = self.classes[class].pod;
        let pairs = address_pairs(&pod.addresses, &self.classes[subject].pod.addresses);
        pairs
            .into_iter()
            .map(|(address, _)| TrafficPeer::Pod(pod, address))
            .collect()
    }

    pub fn ports_with(&self, class: usize, direction: Direction, peer: TrafficPeer<'_>) -> PortTable {
        allowed(
            &self.policies_of(class),
            direction,
            |_| PortTable::all(),
            |_, rule| self.matched_ports(rule, class, direction, peer),
        )
    }

    pub fn matched_ports(
        &self,
        rule: &Rule<'_>,
        class: usize,
        direction: Direction,
        peer: TrafficPeer<'_>,
    ) -> Option<PortTable> {
        let pod = peer.selectable_pod();
        let by_address = match peer {
            TrafficPeer::Pod(pod, Some(address)) => rule.addresses_of(pod).contains(address),
            // A pod with no address lies only in networks that leave none out.
            _ => rule.networks == *EVERY_ADDRESS,
        };
        let by_labels = |pod| {
            rule.queries()
                .any(|query| self.view.cluster.is_selected(query, pod))
        };
        (by_address || pod.is_some_and(by_labels)).then(|| self.rule_ports(rule, class, direction, pod))
    }

    /// Named ports are looked up on the destination.
    pub fn rule_ports(
        &self,
        rule: &Rule<'_>,
        class: usize,
        direction: Direction,
        peer: Option<&Pod>,
    ) -> PortTable {
        let (_, destination) = oriented(direction, Some(self.classes[class].pod), peer);
        rule.ports.clone().with_names(&rule.named_ports, destination)
    }

    pub fn outside(&self, class: usize, direction: Direction) -> Outside {
        allowed(
            &self.policies_of(class),
            direction,
            |_| Outside::everything(),
            |_, rule| self.matched_outside(rule, class, direction),
        )
    }

    pub fn matched_outside(&self, rule: &Rule<'_>, class: usize, direction: Direction) -> Option<Outside> {
        (!rule.addresses.is_empty())
            .then(|| Outside::single(self.rule_ports(rule, class, direction, None), &rule.addresses))
    }
}
