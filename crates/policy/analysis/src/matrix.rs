//! The connectivity matrix says which workloads and outside addresses can connect, and on which ports.
//!
//! A matrix is what a cluster allows and an empty one does not, so the same code serves `diff`.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::AddressSet;
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_policy_engine::{TrafficPeer, has_peer};

use crate::classes::Side;
use crate::cluster_view::address_pairs;
use crate::connections::{Builder, Link};
use crate::outside::Outside;
use crate::tiers::{Rule, Traffic, allowed, oriented};
use crate::{Block, Cause, ClusterView, Connections, Exposure, MatrixPeer, PortTable, exposure};

pub struct Matrix<'a> {
    pub connections: Connections<'a>,
    pub exposure: Vec<Exposure<'a>>,
}

impl<'a> Matrix<'a> {
    /// With a `namespace`, only connections that start or end in it are included.
    pub fn of(view: &'a ClusterView<'a>, namespace: Option<&str>) -> Self {
        Self::new(view, namespace, false)
    }

    /// As [`Self::of`], with the allowing rules. A block with outside addresses has its own. Those between
    /// workloads are returned apart, as overlapping blocks with one cause and no ports.
    pub fn with_rules(view: &'a ClusterView<'a>, namespace: Option<&str>) -> (Self, Vec<Block<'a>>) {
        let mut matrix = Self::new(view, namespace, true);
        let blocks = &mut matrix.connections.blocks;
        let rules = blocks.extract_if(.., |block| block.ports.is_empty()).collect();
        (matrix, rules)
    }

    fn new(view: &'a ClusterView<'a>, namespace: Option<&str>, with_causes: bool) -> Self {
        let [side] = Side::all([view]);
        let comparison = Comparison {
            after: &side,
            before: None,
            with_causes,
        };
        Self {
            connections: comparison.connections(namespace),
            exposure: exposure::listed(&side, namespace),
        }
    }
}

/// Finds what `after` allows and `before` does not.
pub(crate) struct Comparison<'s, 'a> {
    pub after: &'s Side<'a>,
    pub before: Option<&'s Side<'a>>,
    pub with_causes: bool,
}

/// A class of `after`, with the classes of `before` that its pods are compared with.
type Part = (usize, BTreeSet<usize>);

/// What the workloads of a group have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    is_in_scope: bool,
    parts: BTreeSet<Part>,
}

impl<'a> Comparison<'_, 'a> {
    pub fn connections(&self, namespace: Option<&str>) -> Connections<'a> {
        let (groups, members) = self.groups(namespace);
        let mut of_class = vec![Vec::new(); self.after.classes.len()];
        for (position, group) in groups.iter().enumerate() {
            for (class, _) in &group.parts {
                of_class[*class].push(position);
            }
        }
        let neighbours = |group: &Group, direction| {
            let classes = group
                .parts
                .iter()
                .flat_map(|(class, _)| self.after.neighbours(*class, direction));
            let mut found: Vec<_> = classes.flat_map(|class| &of_class[class]).copied().collect();
            found.retain(|other| group.is_in_scope || groups[*other].is_in_scope);
            found.sort_unstable();
            found.dedup();
            found
        };
        // Only a pair with a changed end can differ, so only such groups look for their neighbours.
        let is_changed: Vec<_> = groups.iter().map(|group| self.is_changed(group)).collect();
        let mut changed_destinations = vec![Vec::new(); groups.len()];
        if is_changed.contains(&false) {
            for (to, group) in groups.iter().enumerate().filter(|(to, _)| is_changed[*to]) {
                for from in neighbours(group, Direction::Ingress)
                    .into_iter()
                    .filter(|from| !is_changed[*from])
                {
                    changed_destinations[from].push(to);
                }
            }
        }
        let mut builder = Builder::default();
        for (from, (group, mut destinations)) in groups.iter().zip(changed_destinations).enumerate() {
            if is_changed[from] {
                destinations = neighbours(group, Direction::Egress);
            }
            let links = destinations
                .into_iter()
                .map(|to| (to, self.link(group, &groups[to])));
            if self.before.is_none() {
                builder.add_links_and_causes_apart(from, links);
            } else {
                builder.add_links(from, links);
            }
            if is_changed[from] && group.is_in_scope {
                for direction in Direction::BOTH {
                    for (ports, addresses) in self.outside(group, direction).groups() {
                        let causes = self.outside_causes(group, direction, ports, addresses);
                        builder.add_outside(from, direction, addresses, (ports.clone(), causes));
                    }
                }
            }
        }
        builder.finish(members)
    }

    fn groups(&self, namespace: Option<&str>) -> (Vec<Group>, Vec<Vec<MatrixPeer<'a>>>) {
        let mut positions = BTreeMap::new();
        let mut groups = Vec::new();
        for (&name, members) in &self.after.workloads {
            let parts = members.pods.iter().map(|member| {
                let before = self
                    .before
                    .iter()
                    .flat_map(|before| before.counterparts(name, member.pod));
                (member.class, before.map(|member| member.class).collect())
            });
            let group = Group {
                is_in_scope: namespace.is_none_or(|namespace| *namespace == *name.name.namespace),
                parts: parts.collect(),
            };
            let position = *positions.entry(group).or_insert_with_key(|group| {
                groups.push((group.clone(), Vec::new()));
                groups.len() - 1
            });
            groups[position].1.push(MatrixPeer::Workload(name));
        }
        groups.into_iter().unzip()
    }

    fn is_changed(&self, group: &Group) -> bool {
        !group.parts.iter().all(|(class, earlier)| {
            self.earlier(earlier)
                .any(|(before, other)| self.after.is_unchanged(*class, before, other))
        })
    }

    fn earlier(&self, classes: &BTreeSet<usize>) -> impl Iterator<Item = (&Side<'a>, usize)> {
        classes.iter().filter_map(|class| Some((self.before?, *class)))
    }

    fn link(&self, from: &Group, to: &Group) -> Link<'a> {
        let mut ports = PortTable::default();
        let mut causes = BTreeSet::new();
        for source in &from.parts {
            for destination in &to.parts {
                let mut gained = self.after.ports_between(source.0, destination.0);
                for (before, source) in self.earlier(&source.1) {
                    for destination in &destination.1 {
                        gained = gained.difference(&before.ports_between(source, *destination));
                    }
                }
                if self.with_causes && !gained.is_empty() {
                    causes.extend(self.causes(Direction::Egress, source, destination, &gained));
                    causes.extend(self.causes(Direction::Ingress, destination, source, &gained));
                }
                ports.add(&gained);
            }
        }
        (ports, causes.into_iter().collect())
    }

    /// An end that allowed the ports before is not responsible for them.
    fn causes(
        &self,
        direction: Direction,
        subject: &Part,
        peer: &Part,
        gained: &PortTable,
    ) -> Vec<Cause<'a>> {
        let mut gained = gained.clone();
        for (before, subject) in self.earlier(&subject.1) {
            for peer in &peer.1 {
                for peer in before.as_peer(*peer, subject) {
                    gained = gained.difference(&before.ports_with(subject, direction, peer));
                }
            }
        }
        if gained.is_empty() {
            return Vec::new();
        }
        let peers = self.after.as_peer(peer.0, subject.0);
        self.responsible(subject, direction, |rule| {
            let mut ports = peers
                .iter()
                .filter_map(|peer| self.after.matched_ports(rule, subject.0, direction, *peer));
            ports.any(|ports| ports.overlaps(&gained))
        })
    }

    /// Returns the rules that allow something or, failing those, the policies that denied it before.
    fn responsible(
        &self,
        (class, earlier): &Part,
        direction: Direction,
        allows: impl Fn(&Rule<'_>) -> bool,
    ) -> Vec<Cause<'a>> {
        let mut causes = Vec::new();
        for policy in self.after.policies_of(*class) {
            let rules = policy.accepts(direction).filter(|rule| allows(rule));
            causes.extend(rules.map(|rule| policy.cause(direction, Some(rule))));
        }
        if causes.is_empty() {
            let policies = self
                .earlier(earlier)
                .flat_map(|(before, class)| before.policies_of(class));
            let restricting = policies.filter(|policy| policy.restricts(direction));
            causes.extend(restricting.map(|policy| policy.cause(direction, None)));
        }
        causes
    }

    fn outside(&self, group: &Group, direction: Direction) -> Outside {
        Outside::union(group.parts.iter().map(|(class, earlier)| {
            let before = self
                .earlier(earlier)
                .map(|(before, class)| before.outside(class, direction));
            self.after
                .outside(*class, direction)
                .minus(Outside::union(before))
        }))
    }

    fn outside_causes(
        &self,
        group: &Group,
        direction: Direction,
        ports: &PortTable,
        addresses: &AddressSet,
    ) -> Vec<Cause<'a>> {
        let mut causes = BTreeSet::new();
        for part in group.parts.iter().filter(|_| self.with_causes) {
            causes.extend(self.responsible(part, direction, |rule| {
                !rule.addresses.intersection(addresses).is_empty()
                    && self
                        .after
                        .rule_ports(rule, part.0, direction, None)
                        .overlaps(ports)
            }));
        }
        causes.into_iter().collect()
    }
}

impl<'a> Side<'a> {
    fn ports_between(&self, from: usize, to: usize) -> PortTable {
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
    fn as_peer(&self, class: usize, subject: usize) -> Vec<TrafficPeer<'a>> {
        let pod = self.classes[class].pod;
        let pairs = address_pairs(&pod.addresses, &self.classes[subject].pod.addresses);
        pairs
            .into_iter()
            .map(|(address, _)| TrafficPeer::Pod(pod, address))
            .collect()
    }

    fn ports_with(&self, class: usize, direction: Direction, peer: TrafficPeer<'_>) -> PortTable {
        allowed(
            &self.policies_of(class),
            direction,
            |_| PortTable::all(),
            |_, rule| self.matched_ports(rule, class, direction, peer),
        )
    }

    fn matched_ports(
        &self,
        rule: &Rule<'_>,
        class: usize,
        direction: Direction,
        peer: TrafficPeer<'_>,
    ) -> Option<PortTable> {
        has_peer(&self.view.cluster, rule.source, peer)
            .then(|| self.rule_ports(rule, class, direction, peer.selectable_pod()))
    }

    /// Named ports are looked up on the destination.
    pub(crate) fn rule_ports(
        &self,
        rule: &Rule<'_>,
        class: usize,
        direction: Direction,
        peer: Option<&Pod>,
    ) -> PortTable {
        let (_, destination) = oriented(direction, Some(self.classes[class].pod), peer);
        PortTable::of(rule.source, destination)
    }

    fn outside(&self, class: usize, direction: Direction) -> Outside {
        allowed(
            &self.policies_of(class),
            direction,
            |_| Outside::everything(),
            |_, rule| {
                Some(Outside::single(
                    self.rule_ports(rule, class, direction, None),
                    &rule.addresses,
                ))
            },
        )
    }
}
