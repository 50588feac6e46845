//! The connectivity matrix says which workloads and outside addresses can connect, and on which ports.
//!
//! A matrix is what a cluster allows and an empty one does not, so the same code serves `diff`.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::AddressSet;
use fairlead_model::policy::{ByDirection, Direction};

use crate::classes::Side;
use crate::connections::{Builder, Link};
use crate::outside::Outside;
use crate::pairs::Pairs;
use crate::tiers::{Traffic, opposite, oriented, path, responsible};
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

/// Past this many unrelated pairs, a diff names only the destination's policy where both ends are responsible.
/// Each pair would otherwise need a block of its own. Unit tests have few pods, and must cover both ways.
const MAX_SINGLE_PAIRS: usize = if cfg!(test) { 4 } else { 10_000 };

/// What the workloads of a group have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Group {
    pub is_in_scope: bool,
    pub parts: BTreeSet<Part>,
    pub is_changed: bool,
}

impl Group {
    /// Only a pair with a changed end can differ.
    pub fn is_compared_with(&self, other: &Self) -> bool {
        (self.is_changed || other.is_changed) && (self.is_in_scope || other.is_in_scope)
    }
}

/// Sources and destinations whose unrelated pairs are all open on the same ports.
struct Product<'p, 'a> {
    /// An end is named by the direction that governs it.
    ends: ByDirection<&'p [usize]>,
    /// That of one pair.
    link: Link<'a>,
}

impl<'s, 'a> Comparison<'s, 'a> {
    pub fn connections(&self, namespace: Option<&str>) -> Connections<'a> {
        let (groups, members) = self.groups(namespace);
        let pairs = Pairs::of(self, &groups);
        let products = self.products(&groups, &pairs);
        let sizes = products
            .iter()
            .map(|Product { ends, .. }| ends.egress.len() * ends.ingress.len());
        let is_diff = self.before.is_some();
        let is_by_pair = is_diff && sizes.sum::<usize>() <= MAX_SINGLE_PAIRS;
        let mut builder = Builder::default();
        for direction in Direction::BOTH {
            let mut of_group = vec![Vec::new(); groups.len()];
            for product in &products {
                let by_destination = !is_by_pair
                    && product
                        .link
                        .1
                        .iter()
                        .any(|cause| cause.direction == Direction::Ingress);
                let is_listed = match direction {
                    Direction::Ingress => by_destination,
                    Direction::Egress => !(by_destination && is_diff),
                };
                for subject in product.ends[direction].iter().filter(|_| is_listed) {
                    of_group[*subject].push(product);
                }
            }
            for (subject, products) in of_group.into_iter().enumerate() {
                let link = |peer| {
                    let (from, to) = oriented(direction, subject, peer);
                    self.link(&groups[from], &groups[to])
                };
                let mut links = Vec::new();
                if direction == Direction::Egress {
                    links.extend(
                        pairs.related.egress[subject]
                            .iter()
                            .map(|to| (vec![*to], link(*to))),
                    );
                }
                for product in products {
                    let peers = Vec::from_iter(pairs.unrelated(
                        direction,
                        subject,
                        product.ends[opposite(direction)],
                    ));
                    if is_by_pair {
                        links.extend(peers.into_iter().map(|peer| (vec![peer], link(peer))));
                    } else if !self.with_causes {
                        links.push((peers, product.link.clone()));
                    } else if let Some(&peer) = peers.first() {
                        let (ports, mut causes) = link(peer);
                        causes.retain(|cause| cause.direction == direction);
                        // A matrix has these ports from the sources already.
                        let has_ports = is_diff || direction == Direction::Egress;
                        links.push((
                            peers,
                            (if has_ports { ports } else { PortTable::default() }, causes),
                        ));
                    }
                }
                if is_diff {
                    builder.add_links(direction, subject, links);
                } else {
                    builder.add_links_and_causes_apart(direction, subject, links);
                }
                let group = &groups[subject];
                if group.is_changed && group.is_in_scope {
                    for (ports, addresses) in self.outside(group, direction).groups() {
                        let causes = self.outside_causes(group, direction, ports, addresses);
                        builder.add_outside(subject, direction, addresses, (ports.clone(), causes));
                    }
                }
            }
        }
        builder.finish(members)
    }

    fn products<'p>(&self, groups: &[Group], pairs: &'p Pairs) -> Vec<Product<'p, 'a>> {
        let (changed, unchanged): (Vec<_>, Vec<_>) = pairs
            .alike
            .ingress
            .iter()
            .partition(|list| groups[list[0]].is_changed);
        let mut products = Vec::new();
        for egress in &pairs.alike.egress {
            let source = &groups[egress[0]];
            let unchanged = if source.is_changed { &unchanged[..] } else { &[] };
            for &ingress in changed.iter().chain(unchanged) {
                if !source.is_compared_with(&groups[ingress[0]]) {
                    continue;
                }
                let link = egress.iter().find_map(|from| {
                    let to = pairs.unrelated(Direction::Egress, *from, ingress).next()?;
                    Some(self.link(&groups[*from], &groups[to]))
                });
                let ends = ByDirection {
                    ingress: &ingress[..],
                    egress: &egress[..],
                };
                products.extend(
                    link.filter(|(ports, _)| !ports.is_empty())
                        .map(|link| Product { ends, link }),
                );
            }
        }
        products
    }

    /// Returns the classes of a group on both sides.
    pub fn classes(&self, group: &Group) -> impl Iterator<Item = (&'s Side<'a>, usize)> {
        let parts = group.parts.iter();
        parts.flat_map(|(class, earlier)| [(self.after, *class)].into_iter().chain(self.earlier(earlier)))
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
                is_changed: false,
            };
            let position = *positions.entry(group).or_insert_with_key(|group| {
                let is_changed = self.is_changed(group);
                groups.push((
                    Group {
                        is_changed,
                        ..group.clone()
                    },
                    Vec::new(),
                ));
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

    fn earlier(&self, classes: &BTreeSet<usize>) -> impl Iterator<Item = (&'s Side<'a>, usize)> {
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
        let met = |side: &Side<'a>, subject: usize, peer: usize| {
            let policies = side.policies_of(subject);
            let peers = side.as_peer(peer, subject).into_iter();
            Vec::from_iter(peers.flat_map(|peer| {
                path(&policies, direction, gained.clone(), |rule| {
                    side.matched_ports(rule, subject, direction, peer)
                })
            }))
        };
        let mut denying = Vec::new();
        for (before, subject) in self.earlier(&subject.1) {
            denying.extend(peer.1.iter().flat_map(|peer| met(before, subject, *peer)));
        }
        responsible(&met(self.after, subject.0, peer.0), &denying)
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
        let met = |(side, class): (&Side<'a>, usize)| {
            let traffic = Outside::single(ports.clone(), addresses);
            path(&side.policies_of(class), direction, traffic, |rule| {
                side.matched_outside(rule, class, direction)
            })
        };
        for (class, earlier) in group.parts.iter().filter(|_| self.with_causes) {
            let denying = Vec::from_iter(self.earlier(earlier).flat_map(met));
            causes.extend(responsible(&met((self.after, *class)), &denying));
        }
        causes.into_iter().collect()
    }
}
