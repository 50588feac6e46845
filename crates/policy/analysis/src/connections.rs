//! Connections between groups of workloads. A cluster of thousands needs few blocks, and pairs are made on demand.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::Direction;

use crate::outside::Outside;
use crate::tiers::oriented;
use crate::{Cause, PortTable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatrixPeer<'a> {
    Workload(&'a WorkloadName),
    Namespace(&'a str),
    /// Addresses that no pod has.
    Outside(&'a AddressSet),
}

impl MatrixPeer<'_> {
    /// A controller's pods are evaluated as two replicas; a lone pod has no other.
    fn is_lone_pod(self) -> bool {
        matches!(self, Self::Workload(name) if name.kind == WorkloadName::POD)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AllowedConnection<'a> {
    pub from: MatrixPeer<'a>,
    pub to: MatrixPeer<'a>,
    pub ports: &'a PortTable,
    pub causes: &'a [Cause<'a>],
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ends {
    /// Positions in [`Connections::groups`], in order.
    Groups(Vec<usize>),
    Outside(AddressSet),
}

impl Ends {
    fn groups(&self) -> &[usize] {
        match self {
            Self::Groups(groups) => groups,
            Self::Outside(_) => &[],
        }
    }
}

/// Each of `from` reaches each of `to`.
#[derive(Debug)]
pub struct Block<'a> {
    pub from: Ends,
    pub to: Ends,
    pub ports: PortTable,
    pub causes: Vec<Cause<'a>>,
}

/// Two workloads are connected on a port if any pod of one can reach any pod of the other on it.
#[derive(Debug, Default)]
pub struct Connections<'a> {
    /// No policy can tell the members of a group apart.
    pub groups: Vec<Vec<MatrixPeer<'a>>>,
    /// A pair of groups is in one block at most.
    pub blocks: Vec<Block<'a>>,
}

/// What is open between two ends, and why.
pub(crate) type Link<'a> = (PortTable, Vec<Cause<'a>>);

/// Merges the groups that have the same links into blocks.
#[derive(Default)]
pub(crate) struct Builder<'a>(BTreeMap<(Direction, Ends, Link<'a>), Vec<usize>>);

impl<'a> Builder<'a> {
    /// In each direction, the subjects must be added in order.
    pub fn add_links(
        &mut self,
        direction: Direction,
        subject: usize,
        links: impl IntoIterator<Item = (Vec<usize>, Link<'a>)>,
    ) {
        self.add(
            direction,
            subject,
            links.into_iter().filter(|(_, (ports, _))| !ports.is_empty()),
        );
    }

    /// Gives each cause blocks of its own. Where each workload has its own policy, no two pairs have the same
    /// causes, and there would otherwise be a block for every pair.
    pub fn add_links_and_causes_apart(
        &mut self,
        direction: Direction,
        subject: usize,
        links: Vec<(Vec<usize>, Link<'a>)>,
    ) {
        let mut by_cause = Vec::new();
        let bare = links.into_iter().map(|(peers, (ports, causes))| {
            for cause in causes {
                by_cause.push((peers.clone(), (PortTable::default(), vec![cause])));
            }
            (peers, (ports, Vec::new()))
        });
        self.add_links(direction, subject, bare);
        self.add(direction, subject, by_cause);
    }

    fn add(
        &mut self,
        direction: Direction,
        subject: usize,
        links: impl IntoIterator<Item = (Vec<usize>, Link<'a>)>,
    ) {
        let mut by_link = BTreeMap::<_, Vec<_>>::new();
        for (peers, link) in links.into_iter().filter(|(peers, _)| !peers.is_empty()) {
            by_link.entry(link).or_default().extend(peers);
        }
        for (link, mut peers) in by_link {
            peers.sort();
            self.0
                .entry((direction, Ends::Groups(peers), link))
                .or_default()
                .push(subject);
        }
    }

    pub fn add_outside(
        &mut self,
        group: usize,
        direction: Direction,
        addresses: &AddressSet,
        link: Link<'a>,
    ) {
        let key = (direction, Ends::Outside(addresses.clone()), link);
        self.0.entry(key).or_default().push(group);
    }

    pub fn finish(self, groups: Vec<Vec<MatrixPeer<'a>>>) -> Connections<'a> {
        let mut blocks = Vec::new();
        let mut by_link = BTreeMap::<_, Vec<_>>::new();
        for ((direction, peers, link), subjects) in self.0 {
            if let Ends::Groups(peers) = peers {
                by_link
                    .entry(link)
                    .or_default()
                    .push(oriented(direction, subjects, peers));
                continue;
            }
            let (from, to) = oriented(direction, Ends::Groups(subjects), peers);
            let (ports, causes) = link;
            blocks.push(Block {
                from,
                to,
                ports,
                causes,
            });
        }
        for ((ports, causes), by_source) in by_link {
            blocks.extend(shortest(by_source).into_iter().map(|(from, to)| Block {
                from: Ends::Groups(from),
                to: Ends::Groups(to),
                ports: ports.clone(),
                causes: causes.clone(),
            }));
        }
        let mut connections = Connections {
            groups,
            blocks: Vec::new(),
        };
        blocks.retain(|block| connections.count_of(block) > 0);
        blocks.sort_by(|a, b| (&a.from, &a.to).cmp(&(&b.from, &b.to)));
        connections.blocks = blocks;
        connections
    }
}

/// Sources, each of which reaches each of the destinations.
type Product = (Vec<usize>, Vec<usize>);

/// Regroups by destination if that is shorter. It is where each source reaches everything open, and a few more.
fn shortest(by_source: Vec<Product>) -> Vec<Product> {
    if by_source.len() == 1 {
        return by_source;
    }
    let mut reached_by = BTreeMap::<_, Vec<_>>::new();
    for (position, (_, destinations)) in by_source.iter().enumerate() {
        for destination in destinations {
            reached_by.entry(*destination).or_default().push(position);
        }
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (destination, positions) in reached_by {
        alike.entry(positions).or_default().push(destination);
    }
    let by_destination = alike.into_iter().map(|(positions, destinations)| {
        let sources = positions.into_iter().flat_map(|position| &by_source[position].0);
        (
            Vec::from_iter(BTreeSet::from_iter(sources.copied())),
            destinations,
        )
    });
    let by_destination: Vec<_> = by_destination.collect();
    let length = |products: &[Product]| {
        products
            .iter()
            .map(|(from, to)| from.len() + to.len())
            .sum::<usize>()
    };
    if length(&by_destination) <= length(&by_source) {
        by_destination
    } else {
        by_source
    }
}

impl<'a> Connections<'a> {
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// The number of [`Self::pairs`].
    pub fn count(&self) -> usize {
        self.blocks.iter().map(|block| self.count_of(block)).sum()
    }

    pub fn count_of(&self, block: &Block<'_>) -> usize {
        let size = |ends: &Ends| match ends {
            Ends::Groups(groups) => groups.iter().map(|group| self.groups[*group].len()).sum(),
            Ends::Outside(_) => 1,
        };
        let from = block.from.groups().iter();
        let at_both_ends = from.filter(|group| block.to.groups().binary_search(group).is_ok());
        let members = at_both_ends.flat_map(|group| &self.groups[*group]);
        size(&block.from) * size(&block.to) - members.filter(|member| member.is_lone_pod()).count()
    }

    /// Returns the members of one end of a block, sorted.
    pub fn members<'s>(&'s self, ends: &'s Ends) -> Vec<MatrixPeer<'s>> {
        let mut members: Vec<_> = match ends {
            Ends::Groups(groups) => groups
                .iter()
                .flat_map(|group| &self.groups[*group])
                .copied()
                .collect(),
            Ends::Outside(addresses) => vec![MatrixPeer::Outside(addresses)],
        };
        members.sort_unstable();
        members
    }

    /// Returns every connection, sorted by source and then by destination. Only one source's are held at a time.
    pub fn pairs(&self) -> impl Iterator<Item = AllowedConnection<'_>> {
        let mut of_group = vec![Vec::new(); self.groups.len()];
        let mut sources = BTreeMap::new();
        for block in &self.blocks {
            for group in block.from.groups() {
                of_group[*group].push(block);
            }
            if let Ends::Outside(addresses) = &block.from {
                let position = sources
                    .entry(MatrixPeer::Outside(addresses))
                    .or_insert(of_group.len());
                of_group.resize_with(of_group.len().max(*position + 1), Vec::new);
                of_group[*position].push(block);
            }
        }
        for (group, members) in self.groups.iter().enumerate() {
            sources.extend(members.iter().map(|member| (*member, group)));
        }
        sources.into_iter().flat_map(move |(from, group)| {
            let mut row = Vec::new();
            for block in &of_group[group] {
                let destinations = self.members(&block.to).into_iter();
                row.extend(
                    destinations
                        .filter(|to| !(from.is_lone_pod() && *to == from))
                        .map(|to| AllowedConnection {
                            from,
                            to,
                            ports: &block.ports,
                            causes: &block.causes,
                        }),
                );
            }
            row.sort();
            row
        })
    }

    /// Two namespaces are connected on a port if any workload of one reaches any of the other on it.
    pub fn by_namespace(&self) -> Self {
        // Each group that a namespace has a part in is flagged if that part is one lone pod.
        let mut contents = BTreeMap::<&'a str, BTreeMap<usize, bool>>::new();
        for (group, members) in self.groups.iter().enumerate() {
            for member in members {
                if let MatrixPeer::Workload(WorkloadName { name, .. }) = *member {
                    let entry = contents.entry(&name.namespace).or_default().entry(group);
                    entry
                        .and_modify(|is_lone| *is_lone = false)
                        .or_insert(member.is_lone_pod());
                }
            }
        }
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (namespace, parts) in contents {
            // A lone pod reaches its like in another namespace, and nothing in its own.
            let apart = parts.values().any(|is_lone| *is_lone).then_some(namespace);
            alike
                .entry((parts, apart))
                .or_default()
                .push(MatrixPeer::Namespace(namespace));
        }
        let mut alike = Vec::from_iter(alike);
        alike.sort_by_key(|(_, namespaces)| namespaces[0]);

        let mut homes = vec![Vec::new(); self.groups.len()];
        for (home, ((parts, _), _)) in alike.iter().enumerate() {
            for group in parts.keys() {
                homes[*group].push(home);
            }
        }
        let mut of_group = vec![Vec::new(); self.groups.len()];
        for block in &self.blocks {
            let (direction, subjects, peers) = match block.from {
                Ends::Groups(_) => (Direction::Egress, &block.from, &block.to),
                Ends::Outside(_) => (Direction::Ingress, &block.to, &block.from),
            };
            for group in subjects.groups() {
                of_group[*group].push((direction, peers, &block.ports));
            }
        }

        let mut builder = Builder::default();
        for (home, ((parts, _), _)) in alike.iter().enumerate() {
            let mut links = BTreeMap::<usize, BTreeSet<&PortTable>>::new();
            let mut outside = BTreeMap::<_, Vec<_>>::new();
            for (group, is_lone) in parts {
                for (direction, peers, ports) in &of_group[*group] {
                    if let Ends::Outside(addresses) = peers {
                        outside
                            .entry(*direction)
                            .or_default()
                            .push(((*ports).clone(), addresses.clone()));
                    }
                    for peer in peers.groups() {
                        let is_itself = |to: &&usize| *is_lone && peer == group && **to == home;
                        for to in homes[*peer].iter().filter(|to| !is_itself(to)) {
                            links.entry(*to).or_default().insert(ports);
                        }
                    }
                }
            }
            let links = links.into_iter();
            builder.add_links(
                Direction::Egress,
                home,
                links.map(|(to, ports)| (vec![to], (PortTable::sum(ports), Vec::new()))),
            );
            for (direction, entries) in outside {
                for (ports, addresses) in Outside::of(entries).groups() {
                    builder.add_outside(home, direction, addresses, (ports.clone(), Vec::new()));
                }
            }
        }
        builder.finish(alike.into_iter().map(|(_, namespaces)| namespaces).collect())
    }
}
