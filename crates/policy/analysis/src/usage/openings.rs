//! What a pair is allowed, split by whether its flows used it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{Labels, Selector};
use fairlead_model::plan::Action;
use fairlead_model::policy::Direction;
use fairlead_policy_flows::End;

use super::by_pair::{Seen, has_passed};
use super::{Access, Part, Peer};
use crate::classes::Side;
use crate::tiers::{Rule, oriented, path};
use crate::traffic::{Host, Link, Place};
use crate::{Cause, Ends, Matrix, MatrixPeer, Party, PortTable};

pub(super) struct Openings<'s, 'a> {
    side: &'s Side<'a>,
    external: Vec<Opening<'s, 'a>>,
    /// Positions in `external`.
    of_workload: BTreeMap<(&'a WorkloadName, Direction), Vec<usize>>,
    rules: BTreeMap<Cause<'a>, &'s Rule<'a>>,
    /// Each pair of classes is evaluated once, however many flows it has.
    by_classes: RefCell<BTreeMap<(usize, usize), PortTable>>,
}

/// What workloads may do with addresses, or with pods that the input lacks.
struct Opening<'s, 'a> {
    party: Party<'a>,
    ports: &'s PortTable,
    has_named_ports: bool,
    causes: &'s [Cause<'a>],
}

/// Whether the end of a flow is one of a party.
#[derive(Clone, Copy, PartialEq)]
enum Fit {
    No,
    Maybe,
    Yes,
}

impl<'s, 'a> Openings<'s, 'a> {
    pub fn new(side: &'s Side<'a>, matrix: &'s Matrix<'a>) -> Self {
        let mut openings = Self {
            side,
            external: Vec::new(),
            of_workload: BTreeMap::new(),
            rules: BTreeMap::new(),
            by_classes: RefCell::default(),
        };
        for policy in &side.policies {
            for direction in Direction::BOTH {
                let rules = policy.accepts(direction);
                (openings.rules).extend(rules.map(|rule| (policy.cause(direction, Some(rule)), rule)));
            }
        }
        for block in &matrix.connections.blocks {
            let (direction, groups, addresses) = match (&block.from, &block.to) {
                (Ends::Groups(groups), Ends::Outside(addresses)) => (Direction::Egress, groups, addresses),
                (Ends::Outside(addresses), Ends::Groups(groups)) => (Direction::Ingress, groups, addresses),
                _ => continue,
            };
            let members = groups.iter().flat_map(|group| &matrix.connections.groups[*group]);
            let names = members.filter_map(|member| match *member {
                MatrixPeer::Workload(name) => Some(name),
                _ => None,
            });
            let opening = Opening {
                party: Party::Outside(addresses.clone()),
                ports: &block.ports,
                has_named_ports: false,
                causes: &block.causes,
            };
            openings.add(names, direction, opening);
        }
        for exposure in &matrix.exposure {
            let Party::Workloads(names) = &exposure.subject else {
                continue;
            };
            let has_named_ports = !exposure.named_ports.is_empty();
            for party in (exposure.peers.iter()).filter(|_| has_named_ports || !exposure.ports.is_empty()) {
                let opening = Opening {
                    party: party.clone(),
                    ports: &exposure.ports,
                    has_named_ports,
                    causes: &exposure.causes,
                };
                openings.add(names.iter().copied(), exposure.direction, opening);
            }
        }
        openings
    }

    /// Whether the policies deny a link to all its pods. Of a pod that the input lacks, too little is known to say.
    pub fn denies(&self, from: &Peer<'a>, to: &Peer<'a>, link: &Link) -> bool {
        let port = PortTable::of_flow(link.port);
        let (name, direction, host) = match (from, to) {
            (Peer::Workload(from), Peer::Workload(to)) => return !self.between(from, to).overlaps(&port),
            (Peer::Workload(name), Peer::Addresses) => (name, Direction::Egress, &link.to),
            (Peer::Addresses, Peer::Workload(name)) => (name, Direction::Ingress, &link.from),
            _ => return false,
        };
        let allows = |opening: &Opening<'_, '_>| {
            opening.ports.overlaps(&port) && fit_of_address(&opening.party, host) != Fit::No
        };
        !matches!(host, Host::Address(_, Place::OwnNode))
            && !self.with(name, direction, &Peer::Addresses).any(allows)
    }

    /// Nothing is unused unless the pair `is_recorded`.
    pub fn access(
        &self,
        from: &Peer<'a>,
        to: &Peer<'a>,
        seen: &Seen<'a>,
        is_recorded: bool,
    ) -> Vec<Access<'a>> {
        let (name, direction, peer) = match (from, to) {
            (Peer::Workload(from), Peer::Workload(to)) => {
                let is_lone_pod = from == to && from.kind == WorkloadName::POD;
                let allowed = Some(self.between(from, to)).filter(|ports| !is_lone_pod && !ports.is_empty());
                return Vec::from_iter(allowed.map(|allowed| {
                    let parts = split(&allowed, seen, is_recorded, |_, _| Fit::Yes);
                    access(None, parts, |ports| self.rules_between(from, to, ports))
                }));
            }
            (Peer::Workload(name), peer) => (name, Direction::Egress, peer),
            (peer, Peer::Workload(name)) => (name, Direction::Ingress, peer),
            _ => return Vec::new(),
        };
        let of_opening = |opening: &Opening<'_, 'a>| {
            let parts = split(opening.ports, seen, is_recorded, |link, ends| {
                let (_, (host, end)) = oriented(direction, (&link.from, ends[0]), (&link.to, ends[1]));
                self.fit(&opening.party, host, end)
            });
            let mut access = access(Some(opening.party.clone()), parts, |ports| {
                self.rules_among(opening.causes, ports)
            });
            if opening.has_named_ports {
                access.has_named_ports = true;
                access.unknown.rules = opening.causes.to_vec();
            }
            access
        };
        self.with(name, direction, peer).map(of_opening).collect()
    }

    fn add(
        &mut self,
        names: impl Iterator<Item = &'a WorkloadName>,
        direction: Direction,
        opening: Opening<'s, 'a>,
    ) {
        for name in names {
            let positions = self.of_workload.entry((name, direction)).or_default();
            positions.push(self.external.len());
        }
        self.external.push(opening);
    }

    fn with(
        &self,
        name: &'a WorkloadName,
        direction: Direction,
        peer: &Peer<'a>,
    ) -> impl Iterator<Item = &Opening<'s, 'a>> {
        let positions = self.of_workload.get(&(name, direction)).into_iter().flatten();
        let openings = positions.map(|position| &self.external[*position]);
        openings.filter(move |opening| match opening.party {
            Party::Pods(_) => *peer == Peer::OtherPods,
            _ => *peer == Peer::Addresses,
        })
    }

    fn class_pairs(&self, from: &WorkloadName, to: &WorkloadName) -> BTreeSet<(usize, usize)> {
        let classes = |name: &WorkloadName| {
            let members = self.side.workloads.get(name).into_iter();
            BTreeSet::from_iter(
                members
                    .flat_map(|members| &members.distinct)
                    .map(|member| member.class),
            )
        };
        let destinations = classes(to);
        let sources = classes(from).into_iter();
        (sources.flat_map(|from| destinations.iter().map(move |to| (from, *to)))).collect()
    }

    fn between_classes(&self, from: usize, to: usize) -> PortTable {
        let mut known = self.by_classes.borrow_mut();
        let ports = known
            .entry((from, to))
            .or_insert_with(|| self.side.ports_between(from, to));
        ports.clone()
    }

    fn between(&self, from: &WorkloadName, to: &WorkloadName) -> PortTable {
        let mut ports = PortTable::default();
        for (from, to) in self.class_pairs(from, to) {
            ports.add(&self.between_classes(from, to));
        }
        ports
    }

    fn rules_between(&self, from: &WorkloadName, to: &WorkloadName, ports: &PortTable) -> Vec<Cause<'a>> {
        let side = self.side;
        let mut rules = BTreeSet::new();
        for (from, to) in self.class_pairs(from, to) {
            let open = self.between_classes(from, to).intersection(ports);
            for direction in Direction::BOTH {
                let (subject, other) = oriented(direction, from, to);
                let policies = side.policies_of(subject);
                for peer in side.as_peer(other, subject) {
                    rules.extend(path(&policies, direction, open.clone(), |rule| {
                        side.matched_ports(rule, subject, direction, peer)
                    }));
                }
            }
        }
        Vec::from_iter(rules.into_iter().filter(|cause| cause.action == Action::Accept))
    }

    fn rules_among(&self, causes: &[Cause<'a>], ports: &PortTable) -> Vec<Cause<'a>> {
        let has_port = |rule: &&Rule<'_>| rule.ports.overlaps(ports) || !rule.named_ports.is_empty();
        let causes = causes.iter().copied();
        Vec::from_iter(causes.filter(|cause| self.rules.get(cause).is_some_and(has_port)))
    }

    /// The record keeps only some labels, so a selector that they do not satisfy may still have matched.
    fn fit(&self, party: &Party<'_>, host: &Host, end: &End) -> Fit {
        let Party::Pods(query) = party else {
            return fit_of_address(party, host);
        };
        let End::Workload { workload, labels, .. } = end else {
            return Fit::Maybe;
        };
        let labels: Labels = labels.iter().map(|(key, value)| (&**key, &**value)).collect();
        let namespace = self.side.namespace_labels(&workload.namespace);
        if query.namespaces.matches(&namespace) && query.pods.matches(&labels) {
            Fit::Yes
        } else {
            Fit::Maybe
        }
    }
}

fn fit_of_address(party: &Party<'_>, host: &Host) -> Fit {
    let Host::Address(address, place) = host else {
        return Fit::No;
    };
    match (party, place) {
        (Party::Outside(addresses), _) if !addresses.contains(*address) => Fit::No,
        // It needed no rule, but would if the pod were on another node.
        (Party::Outside(_), Place::OwnNode) => Fit::Maybe,
        (Party::Outside(_), _) => Fit::Yes,
        (Party::Domains(pattern), Place::Outside(Some(name))) if pattern.matches(name) => Fit::Yes,
        (Party::Nodes(selector), Place::Node(_)) if *selector == Selector::default() => Fit::Yes,
        (Party::Domains(_), Place::Outside(Some(_))) => Fit::No,
        // The agent does not see every lookup, and the input may not list every node.
        (Party::Domains(_) | Party::Nodes(_), _) => Fit::Maybe,
        (Party::Pods(_) | Party::Workloads(_), _) => Fit::No,
    }
}

/// Returns the used, the unused and the unknown ports. One that was only tried in vain is wanted, and so not unused.
fn split(
    allowed: &PortTable,
    seen: &Seen<'_>,
    is_recorded: bool,
    fit: impl Fn(&Link, [&End; 2]) -> Fit,
) -> [PortTable; 3] {
    let mut used = PortTable::default();
    let mut doubtful = if is_recorded { &seen.doubtful } else { allowed }.clone();
    for (link, flow) in &seen.links {
        match fit(link, [&flow.from, &flow.to]) {
            Fit::Yes if has_passed(flow) => used.add(&PortTable::of_flow(link.port)),
            Fit::Yes | Fit::Maybe => doubtful.add(&PortTable::of_flow(link.port)),
            Fit::No => {}
        }
    }
    let rest = allowed.difference(&used);
    [
        allowed.intersection(&used),
        rest.difference(&doubtful),
        rest.intersection(&doubtful),
    ]
}

fn access<'a>(
    party: Option<Party<'a>>,
    parts: [PortTable; 3],
    rules_of: impl Fn(&PortTable) -> Vec<Cause<'a>>,
) -> Access<'a> {
    let [used, unused, unknown] = parts.map(|ports| Part {
        rules: if ports.is_empty() {
            Vec::new()
        } else {
            rules_of(&ports)
        },
        ports,
    });
    Access {
        party,
        used,
        unused,
        unknown,
        has_named_ports: false,
    }
}
