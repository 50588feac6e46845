//! The connectivity matrix says which workloads and outside addresses can connect, and on which ports.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, PolicyRule};
use fairlead_policy_engine::TrafficPeer;
use fairlead_policy_engine::{blocks_of, has_peer};

use crate::cluster_view::address_pairs;
use crate::outside::Outside;
use crate::{ClusterView, PortTable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatrixPeer<'a> {
    Workload(&'a WorkloadName),
    /// Addresses that no pod has.
    Outside(&'a AddressSet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AllowedConnection<'a> {
    pub from: MatrixPeer<'a>,
    pub to: MatrixPeer<'a>,
    pub ports: &'a PortTable,
}

/// Two workloads are connected on a port if any pod of one can reach any pod of the other on it.
#[derive(Debug, Default)]
pub struct Matrix {
    between: BTreeMap<(WorkloadName, WorkloadName), Union<(Class, Class), PortTable>>,
    outside: BTreeMap<(WorkloadName, Direction), Union<Class, Outside>>,
    classes: BTreeMap<WorkloadName, BTreeMap<ObjectName, Class>>,
}

/// Numbers a set of one workload's pods that no policy can tell apart.
type Class = usize;

/// What is open for any of a workload's pods and, where they differ, for each class of them.
#[derive(Debug)]
struct Union<K, T> {
    whole: T,
    parts: BTreeMap<K, T>,
}

impl<K: Ord, T> Union<K, T> {
    fn of(whole: T) -> Self {
        Self {
            whole,
            parts: BTreeMap::new(),
        }
    }

    fn part(&self, key: Option<K>) -> &T {
        key.and_then(|key| self.parts.get(&key)).unwrap_or(&self.whole)
    }
}

/// A pod, with its rules for each direction in which it is isolated.
struct Member<'a> {
    pod: &'a Pod,
    rules: ByDirection<Option<Vec<&'a PolicyRule>>>,
}

impl Matrix {
    /// With a `namespace`, only connections that start or end in it are included.
    pub fn of(view: &ClusterView<'_>, namespace: Option<&str>) -> Self {
        let mut matrix = Self::default();
        let mut groups = Vec::new();
        for (name, group) in &view.groups {
            let classes = view.classes(group.pods.iter().copied());
            groups.push((
                name,
                Vec::from_iter(classes.iter().map(|class| Member::of(class[0], view))),
            ));
            let pods = classes.iter().enumerate();
            let pods = pods.flat_map(|(class, pods)| pods.iter().map(move |pod| (pod.name.clone(), class)));
            matrix.classes.insert(name.clone(), pods.collect());
        }
        let in_scope =
            |name: &WorkloadName| namespace.is_none_or(|namespace| *namespace == *name.name.namespace);
        for (from, sources) in &groups {
            for (to, destinations) in groups.iter().filter(|(to, _)| in_scope(from) || in_scope(to)) {
                // A controller's pods are evaluated as two replicas; a lone pod has no other.
                if from == to && from.kind == WorkloadName::POD {
                    continue;
                }
                let mut ports = Union::of(PortTable::default());
                for (i, source) in sources.iter().enumerate() {
                    for (j, destination) in destinations.iter().enumerate() {
                        let part = source.ports_to(destination, view);
                        ports.whole.add(&part);
                        if sources.len() * destinations.len() > 1 {
                            ports.parts.insert((i, j), part);
                        }
                    }
                }
                if !ports.whole.is_empty() {
                    matrix.between.insert(((*from).clone(), (*to).clone()), ports);
                }
            }
            for direction in Direction::BOTH.into_iter().filter(|_| in_scope(from)) {
                let parts = sources.iter().map(|member| member.outside(direction));
                let parts: BTreeMap<_, _> = parts.enumerate().collect();
                let groups = parts.values().flat_map(Outside::groups);
                let whole = Outside::of(groups.map(|(ports, addresses)| (ports.clone(), addresses.clone())));
                let outside = Union { whole, parts };
                matrix.outside.insert(((*from).clone(), direction), outside);
            }
        }
        matrix
    }

    /// Returns what this allows and `other` does not. A pod that both have is compared with itself, and any
    /// other with its whole workload.
    pub fn without(&self, other: &Self) -> Self {
        let counterparts = |(name, pods): (_, &BTreeMap<ObjectName, Class>)| {
            let theirs = |pod| other.classes.get(name)?.get(pod).copied();
            (
                name,
                BTreeSet::from_iter(pods.iter().map(|(pod, class)| (*class, theirs(pod)))),
            )
        };
        let counterparts: BTreeMap<_, _> = self.classes.iter().map(counterparts).collect();
        let classes = |name| counterparts.get(name).into_iter().flatten().copied();

        let mut rest = Self::default();
        let no_ports = Union::of(PortTable::default());
        for (pair @ (from, to), ours) in &self.between {
            let theirs = other.between.get(pair).unwrap_or(&no_ports);
            let mut ports = PortTable::default();
            for (source, their_source) in classes(from) {
                for (destination, their_destination) in classes(to) {
                    let before = theirs.part(their_source.zip(their_destination));
                    ports.add(&ours.part(Some((source, destination))).difference(before));
                }
            }
            if !ports.is_empty() {
                rest.between.insert(pair.clone(), Union::of(ports));
            }
        }
        let nowhere = Union::of(Outside::default());
        for (key @ (name, _), ours) in &self.outside {
            let theirs = other.outside.get(key).unwrap_or(&nowhere);
            let gained = classes(name)
                .flat_map(|(class, their_class)| ours.part(Some(class)).without(theirs.part(their_class)));
            rest.outside.insert(key.clone(), Union::of(Outside::of(gained)));
        }
        rest
    }

    /// Returns the allowed connections, sorted by source and then by destination.
    pub fn connections(&self) -> Vec<AllowedConnection<'_>> {
        let between = self.between.iter().map(|((from, to), ports)| AllowedConnection {
            from: MatrixPeer::Workload(from),
            to: MatrixPeer::Workload(to),
            ports: &ports.whole,
        });
        let outside = self.outside.iter().flat_map(|((name, direction), outside)| {
            outside
                .whole
                .groups()
                .map(move |(ports, addresses)| match direction {
                    Direction::Ingress => AllowedConnection {
                        from: MatrixPeer::Outside(addresses),
                        to: MatrixPeer::Workload(name),
                        ports,
                    },
                    Direction::Egress => AllowedConnection {
                        from: MatrixPeer::Workload(name),
                        to: MatrixPeer::Outside(addresses),
                        ports,
                    },
                })
        });
        let mut connections: Vec<_> = between.chain(outside).collect();
        connections.sort();
        connections
    }
}

impl<'a> Member<'a> {
    fn of(pod: &'a Pod, view: &ClusterView<'a>) -> Self {
        let rules = ByDirection::from_fn(|direction| {
            let mut policies = view.cluster.isolating(pod, direction).peekable();
            policies
                .peek()
                .is_some()
                .then(|| policies.flat_map(|(_, rules)| rules).collect())
        });
        Self { pod, rules }
    }

    fn ports_to(&self, other: &Self, view: &ClusterView<'_>) -> PortTable {
        let destination = Some(other.pod).filter(|pod| pod.is_on_pod_network());
        let side = |rules: &Option<Vec<&PolicyRule>>, peer| {
            let Some(rules) = rules else {
                return PortTable::all();
            };
            let mut ports = PortTable::default();
            let matching = rules.iter().filter(|rule| has_peer(&view.cluster, rule, peer));
            for rule in matching {
                ports.add(&PortTable::of(rule, destination));
            }
            ports
        };
        let mut ports = PortTable::default();
        for (from, to) in address_pairs(&self.pod.addresses, &other.pod.addresses) {
            let egress = side(&self.rules.egress, TrafficPeer::Pod(other.pod, to));
            ports.add(&egress.intersection(&side(&other.rules.ingress, TrafficPeer::Pod(self.pod, from))));
        }
        ports
    }

    fn outside(&self, direction: Direction) -> Outside {
        let Some(rules) = &self.rules[direction] else {
            return Outside::of([(PortTable::all(), AddressSet::all())]);
        };
        let destination = (direction == Direction::Ingress).then_some(self.pod);
        Outside::of(rules.iter().map(|rule| {
            let addresses = match rule.peers {
                None => AddressSet::all(),
                Some(_) => blocks_of(rule),
            };
            (PortTable::of(rule, destination), addresses)
        }))
    }
}
