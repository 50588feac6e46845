//! Who can reach whom, on which ports.

use std::collections::BTreeMap;

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, Peer, PolicyRule};

use super::{PortTable, Scene, address_pairs};
use crate::Party;
use crate::evaluate::has_peer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End<'a> {
    Workload(&'a WorkloadName),
    /// Addresses that no pod has.
    Outside(&'a AddressSet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reach<'a> {
    pub from: End<'a>,
    pub to: End<'a>,
    pub ports: &'a PortTable,
}

/// Two workloads are connected on a port if any pod of one can reach any pod of the other on it.
#[derive(Debug, Default)]
pub struct Matrix {
    between: BTreeMap<(WorkloadName, WorkloadName), PortTable>,
    outside: BTreeMap<(WorkloadName, Direction), Outside>,
}

/// A pod, with its rules for each direction in which it is isolated.
struct Member<'a> {
    pod: &'a Pod,
    rules: ByDirection<Option<Vec<&'a PolicyRule>>>,
}

impl Matrix {
    /// With a `namespace`, only what starts or ends in it.
    pub fn of(scene: &Scene<'_>, namespace: Option<&str>) -> Self {
        let members = |pods: &[_]| {
            Vec::from_iter(scene.distinct(pods.iter().copied()).into_iter().map(|pod| Member::of(pod, scene)))
        };
        let groups: Vec<_> = scene.groups.iter().map(|(name, group)| (name, members(&group.pods))).collect();
        let is_asked =
            |name: &WorkloadName| namespace.is_none_or(|namespace| *namespace == *name.name.namespace);
        let mut matrix = Self::default();
        for (from, sources) in &groups {
            for (to, destinations) in groups.iter().filter(|(to, _)| is_asked(from) || is_asked(to)) {
                // A controller's pods are judged as two replicas; a lone pod has no other.
                if from == to && from.kind == WorkloadName::POD {
                    continue;
                }
                let mut ports = PortTable::default();
                for source in sources {
                    destinations
                        .iter()
                        .for_each(|destination| ports.add(&source.ports_to(destination, scene)));
                }
                matrix.between.extend((!ports.is_empty()).then(|| (((*from).clone(), (*to).clone()), ports)));
            }
            for direction in Direction::BOTH.into_iter().filter(|_| is_asked(from)) {
                let outside = matrix.outside.entry(((*from).clone(), direction)).or_default();
                sources.iter().for_each(|member| member.add_outside(direction, outside));
            }
        }
        matrix
    }

    /// What this one allows and `other` does not.
    pub fn without(&self, other: &Self) -> Self {
        let between = self.between.iter().map(|(pair, ports)| {
            (
                pair.clone(),
                other.between.get(pair).map_or_else(|| ports.clone(), |theirs| ports.difference(theirs)),
            )
        });
        let outside = self.outside.iter().map(|(key, outside)| {
            let mut rest = outside.clone();
            for (ports, addresses) in other.outside.get(key).into_iter().flat_map(|theirs| &theirs.0) {
                rest.change(addresses, |before| before.difference(ports));
            }
            (key.clone(), rest)
        });
        Self { between: between.filter(|(_, ports)| !ports.is_empty()).collect(), outside: outside.collect() }
    }

    /// In order of source, then destination.
    pub fn reaches(&self) -> Vec<Reach<'_>> {
        let between = self.between.iter().map(|((from, to), ports)| Reach {
            from: End::Workload(from),
            to: End::Workload(to),
            ports,
        });
        let outside = self.outside.iter().flat_map(|((name, direction), outside)| {
            outside.0.iter().map(move |(ports, addresses)| match direction {
                Direction::Ingress => Reach { from: End::Outside(addresses), to: End::Workload(name), ports },
                Direction::Egress => Reach { from: End::Workload(name), to: End::Outside(addresses), ports },
            })
        });
        let mut reaches: Vec<_> = between.chain(outside).collect();
        reaches.sort();
        reaches
    }
}

impl<'a> Member<'a> {
    fn of(pod: &'a Pod, scene: &Scene<'a>) -> Self {
        let rules = ByDirection::from_fn(|direction| {
            let mut policies = scene.cluster.isolating(pod, direction).peekable();
            policies.peek().is_some().then(|| policies.flat_map(|(_, rules)| rules).collect())
        });
        Self { pod, rules }
    }

    fn ports_to(&self, other: &Self, scene: &Scene<'_>) -> PortTable {
        let destination = Some(other.pod).filter(|pod| pod.is_on_pod_network());
        let side = |rules: &Option<Vec<&PolicyRule>>, peer| {
            let Some(rules) = rules else { return PortTable::all() };
            let mut ports = PortTable::default();
            let matching = rules.iter().filter(|rule| has_peer(&scene.cluster, rule, peer));
            matching.for_each(|rule| ports.add(&PortTable::of(rule, destination)));
            ports
        };
        let mut ports = PortTable::default();
        for (from, to) in address_pairs(&self.pod.addresses, &other.pod.addresses) {
            let egress = side(&self.rules.egress, Party::Pod(other.pod, to));
            ports.add(&egress.intersection(&side(&other.rules.ingress, Party::Pod(self.pod, from))));
        }
        ports
    }

    fn add_outside(&self, direction: Direction, outside: &mut Outside) {
        let Some(rules) = &self.rules[direction] else {
            return outside.add(&AddressSet::all(), &PortTable::all());
        };
        for rule in rules {
            let mut addresses = if rule.peers.is_none() { AddressSet::all() } else { AddressSet::default() };
            for peer in rule.peers.iter().flatten() {
                let Peer::Block(block) = peer else { continue };
                addresses.insert_all(block);
            }
            outside
                .add(&addresses, &PortTable::of(rule, (direction == Direction::Ingress).then_some(self.pod)));
        }
    }
}

/// Outside addresses, grouped by the ports that are open for them. No address is in two groups.
#[derive(Clone, Debug, Default)]
struct Outside(BTreeMap<PortTable, AddressSet>);

impl Outside {
    fn add(&mut self, addresses: &AddressSet, ports: &PortTable) {
        self.change(addresses, |before| {
            let mut after = before.clone();
            after.add(ports);
            after
        });
    }

    fn change(&mut self, addresses: &AddressSet, change: impl Fn(&PortTable) -> PortTable) {
        let mut ungrouped = addresses.clone();
        let mut parts = Vec::new();
        for (ports, group) in &mut self.0 {
            let shared = group.intersection(addresses);
            if !shared.is_empty() {
                (*group, ungrouped) = (group.difference(&shared), ungrouped.difference(&shared));
                parts.push((change(ports), shared));
            }
        }
        parts.push((change(&PortTable::default()), ungrouped));
        parts.into_iter().for_each(|(ports, part)| self.0.entry(ports).or_default().insert_all(&part));
        self.0.retain(|ports, group| !ports.is_empty() && !group.is_empty());
    }
}
