//! Random cluster histories, for property tests. Every value comes from a handful, so that selectors
//! match, addresses are reused and ports overlap.

pub mod plans;
pub mod tiers;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use fairlead_model::address::{AddressSet, parse_address, parse_cidr};
use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::labels::{Labels, NAMESPACE_NAME_LABEL, Operator, Requirement, Selector};
use fairlead_model::pod::{Binding, Lifecycle, Namespace, Node, PeerNode, Pod};
use fairlead_model::policy::{ByDirection, NetworkPolicy, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, PortSet, Ports, Protocol};
use fairlead_model::{Change, Delta, ObjectName, Uid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

pub const NODE: &str = "n1";
pub const NODE_ADDRESSES: [&str; 2] = ["192.0.2.1", "2001:db8:f::1"];
pub const POD_ADDRESSES: [&str; 9] = [
    "198.18.0.1",
    "198.18.0.2",
    "198.18.0.3",
    "198.18.0.130",
    "198.18.1.1",
    "198.18.1.2",
    "2001:db8::1",
    "2001:db8::2",
    "2001:db8:1::1",
];
pub const OUTSIDE_ADDRESSES: [&str; 4] = ["198.18.0.200", "203.0.113.9", "2001:db8::99", "2001:db8:e::9"];
/// These ports lie on, inside and beside the edges of every range that a rule can have.
pub const PORTS: [u16; 6] = [1, 79, 80, 81, 82, 65535];
const NAMESPACES: [&str; 2] = ["a", "b"];
const BLOCKS: [(&str, &[&str]); 6] = [
    ("0.0.0.0/0", &["198.18.0.0/24"]),
    ("198.18.0.0/24", &["198.18.0.128/25", "198.18.0.2/32"]),
    ("198.18.0.0/15", &[]),
    ("198.18.0.2/31", &[]),
    ("::/0", &["2001:db8::/64"]),
    ("2001:db8::/64", &["2001:db8::2/128"]),
];

/// A fixed seed and `cases` cases, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` ask for others.
pub fn seeded(cases: u32) -> ProptestConfig {
    let asked = ProptestConfig::default();
    ProptestConfig {
        cases: std::env::var_os("PROPTEST_CASES").map_or(cases, |_| asked.cases),
        rng_seed: std::env::var_os("PROPTEST_RNG_SEED").map_or(RngSeed::Fixed(1), |_| asked.rng_seed),
        failure_persistence: None,
        ..asked
    }
}

pub fn address(text: &str) -> IpAddr {
    parse_address(text).expect("an address")
}

/// The state of the cluster after a history of changes. It is a simple model to test the index against.
#[derive(Clone, Debug, Default)]
pub struct World {
    pub node: Option<Node>,
    pub namespaces: BTreeMap<Arc<str>, Namespace>,
    pub policies: BTreeMap<ObjectName, NetworkPolicy>,
    pub cluster_policies: BTreeMap<ObjectName, ClusterNetworkPolicy>,
    pub nodes: BTreeMap<Arc<str>, PeerNode>,
    pub local_pods: BTreeMap<Uid, Pod>,
    pub remote_pods: BTreeMap<Uid, Pod>,
    pub bindings: BTreeMap<Arc<str>, Binding>,
    pub remote_pods_synced: bool,
    pub nodes_synced: bool,
}

impl World {
    pub fn apply(&mut self, change: Change) {
        fn apply<K: Ord, T>(map: &mut BTreeMap<K, T>, delta: Delta<K, T>, key: fn(&T) -> K) {
            match delta {
                Delta::Put(object) => drop(map.insert(key(&object), object)),
                Delta::Delete(key) => drop(map.remove(&key)),
                Delta::Replace(objects) => {
                    *map = objects.into_iter().map(|object| (key(&object), object)).collect()
                }
            }
        }
        match change {
            Change::Node(node) => self.node = node,
            Change::NetworkConfig(_)
            | Change::SubnetStates(_)
            | Change::DnsPods(_)
            | Change::DnsService(_) => {}
            Change::ClusterPolicies(delta) => {
                apply(&mut self.cluster_policies, delta, |policy| policy.name.clone())
            }
            Change::Nodes(delta) => {
                self.nodes_synced |= matches!(delta, Delta::Replace(_));
                apply(&mut self.nodes, delta, |node| node.name.clone());
            }
            Change::NodesUnwatched => {
                self.nodes.clear();
                self.nodes_synced = false;
            }
            Change::Namespaces(delta) => {
                apply(&mut self.namespaces, delta, |namespace| namespace.name.clone())
            }
            Change::Policies(delta) => apply(&mut self.policies, delta, |policy| policy.name.clone()),
            Change::LocalPods(delta) => apply(&mut self.local_pods, delta, |pod| pod.uid.clone()),
            Change::RemotePods(delta) => {
                self.remote_pods_synced |= matches!(delta, Delta::Replace(_));
                apply(&mut self.remote_pods, delta, |pod| pod.uid.clone());
            }
            Change::RemotePodsUnwatched => {
                self.remote_pods.clear();
                self.remote_pods_synced = false;
            }
            Change::Bindings(delta) => apply(&mut self.bindings, delta, |binding| binding.sandbox.clone()),
        }
    }

    /// The shortest history that adds up to this world.
    pub fn changes(&self) -> Vec<Change> {
        fn all<K, T: Clone>(map: &BTreeMap<K, T>) -> Delta<K, T> {
            Delta::Replace(map.values().cloned().collect())
        }
        let mut changes = vec![
            Change::Node(self.node.clone()),
            Change::Namespaces(all(&self.namespaces)),
            Change::Policies(all(&self.policies)),
            Change::ClusterPolicies(all(&self.cluster_policies)),
            Change::LocalPods(all(&self.local_pods)),
            Change::Bindings(all(&self.bindings)),
            Change::DnsPods(Delta::Replace(Vec::new())),
        ];
        if self.nodes_synced {
            changes.push(Change::Nodes(all(&self.nodes)));
        } else {
            changes.extend(self.nodes.values().cloned().map(Delta::Put).map(Change::Nodes));
        }
        if self.remote_pods_synced {
            changes.push(Change::RemotePods(all(&self.remote_pods)));
        } else {
            changes.extend(
                self.remote_pods
                    .values()
                    .map(|pod| Change::RemotePods(Delta::Put(pod.clone()))),
            );
        }
        changes
    }

    /// The pods as they really are: a binding outranks every status, and outlives its Pod.
    pub fn pods(&self) -> Vec<Pod> {
        let mut pods = self.remote_pods.clone();
        pods.extend(self.local_pods.clone());
        // A pod on the host's network has no address of its own, whatever a binding says.
        let is_bound = |address| {
            self.bindings
                .values()
                .filter(|binding| {
                    self.local_pods
                        .get(&binding.pod.uid)
                        .is_none_or(|pod| !pod.host_network)
                })
                .any(|binding| binding.addresses.contains(&address))
        };
        for pod in pods.values_mut() {
            pod.addresses = pod
                .addresses
                .iter()
                .copied()
                .filter(|address| !is_bound(*address))
                .collect();
        }
        for binding in self.bindings.values().rev() {
            let uid = &binding.pod.uid;
            let sandboxes = self.bindings.values().filter(|other| other.pod.uid == *uid);
            let addresses = sandboxes.flat_map(|sandbox| sandbox.addresses.clone()).collect();
            let pod = self.local_pods.get(uid).unwrap_or(&binding.pod).clone();
            pods.insert(
                uid.clone(),
                Pod {
                    addresses,
                    lifecycle: Lifecycle::Active,
                    ..pod
                },
            );
        }
        pods.into_values().collect()
    }
}

/// A populated cluster in which every list is synced.
pub fn world() -> impl Strategy<Value = World> {
    let lists = (
        vec(namespace(), 0..4),
        vec(policy(), 1..5),
        vec(pod(NODE), 1..5),
        vec(pod("n2"), 0..5),
    );
    (node(), lists).prop_map(|(node, (namespaces, policies, local, remote))| {
        let mut world = World {
            node: Some(node),
            ..World::default()
        };
        world.apply(Change::Namespaces(Delta::Replace(namespaces)));
        world.apply(Change::Policies(Delta::Replace(policies)));
        world.apply(Change::LocalPods(Delta::Replace(local)));
        world.apply(Change::RemotePods(Delta::Replace(remote)));
        world
    })
}

pub fn change() -> impl Strategy<Value = Change> {
    let binding =
        (select(&["s1", "s2", "s3"][..]), pod(NODE), addresses(1)).prop_map(|(sandbox, pod, addresses)| {
            Binding {
                sandbox: sandbox.into(),
                pod: Pod {
                    host_network: false,
                    ..pod
                },
                addresses,
                links: Default::default(),
                is_discovered: false,
            }
        });
    prop_oneof![
        1 => prop::option::weighted(0.9, node()).prop_map(Change::Node),
        3 => delta(namespace(), |namespace| namespace.name).prop_map(Change::Namespaces),
        6 => delta(policy(), |policy| policy.name).prop_map(Change::Policies),
        6 => delta(pod(NODE), |pod| pod.uid).prop_map(Change::LocalPods),
        6 => delta(pod("n2"), |pod| pod.uid).prop_map(Change::RemotePods),
        1 => Just(Change::RemotePodsUnwatched),
        3 => delta(binding, |binding| binding.sandbox).prop_map(Change::Bindings),
    ]
}

fn delta<K: Debug + 'static, T: Debug + 'static>(
    object: impl Strategy<Value = T> + 'static,
    key: fn(T) -> K,
) -> impl Strategy<Value = Delta<K, T>> {
    let object = object.boxed();
    prop_oneof![
        6 => object.clone().prop_map(Delta::Put),
        2 => object.clone().prop_map(move |object| Delta::Delete(key(object))),
        1 => vec(object, 0..4).prop_map(Delta::Replace),
    ]
}

fn node() -> impl Strategy<Value = Node> {
    subsequence(&NODE_ADDRESSES[..], 0..=2).prop_map(|texts| Node {
        name: NODE.into(),
        addresses: texts.into_iter().map(address).collect(),
        ..Node::default()
    })
}

fn labels() -> impl Strategy<Value = Labels> {
    vec((select(&["x", "y"][..]), select(&["1", "2"][..])), 0..3).prop_map(Labels::from_iter)
}

fn namespace() -> impl Strategy<Value = Namespace> {
    (select(&NAMESPACES[..]), labels()).prop_map(|(name, labels)| Namespace::new(name, &labels))
}

fn addresses(at_least: usize) -> impl Strategy<Value = Box<[IpAddr]>> {
    subsequence(&POD_ADDRESSES[..], at_least..=2).prop_map(|texts| texts.into_iter().map(address).collect())
}

fn port_name() -> impl Strategy<Value = PortName> {
    select(
        &[
            ("web", Protocol::Tcp),
            ("web", Protocol::Udp),
            ("admin", Protocol::Tcp),
        ][..],
    )
    .prop_map(|(name, protocol)| PortName {
        name: name.into(),
        protocol,
    })
}

fn pod(node: &'static str) -> impl Strategy<Value = Pod> {
    use Lifecycle::{Active, Finished, Terminating};
    let lifecycle = select(&[Active, Active, Active, Active, Terminating, Finished][..]);
    let named_ports = vec((port_name(), 80..83_u16), 0..3);
    (
        0..5_usize,
        labels(),
        addresses(0),
        named_ports,
        prop::bool::weighted(0.1),
        lifecycle,
        0..3_i64,
    )
        .prop_map(
            move |(number, labels, addresses, named_ports, host_network, lifecycle, created)| Pod {
                uid: Uid::new(&format!("{node}-{number}")),
                // Two UIDs share each name, as the old and new pod of a StatefulSet do.
                name: ObjectName::new(NAMESPACES[number % 2], "web-0"),
                labels,
                node: Some(node.into()),
                addresses: if host_network { Box::default() } else { addresses },
                host_addresses: Box::default(),
                named_ports: named_ports.into(),
                host_network,
                lifecycle,
                created,
                mirror_of: None,
                controller: None,
                running_since: None,
                is_unreadable: false,
            },
        )
}

fn selector(keys: &'static [&'static str]) -> impl Strategy<Value = Selector> {
    let values =
        || subsequence(&["1", "2", "a"][..], 1..=2).prop_map(|v| v.into_iter().map(String::from).collect());
    let operator = prop_oneof![
        values().prop_map(Operator::In),
        values().prop_map(Operator::NotIn),
        Just(Operator::Exists),
        Just(Operator::DoesNotExist),
    ];
    let requirement = (select(keys), operator).prop_map(|(key, operator)| Requirement {
        key: key.into(),
        operator,
    });
    prop_oneof![3 => vec(requirement.clone(), 0..2), 1 => vec(requirement, 2)].prop_map(Selector::from_iter)
}

fn ip_block() -> impl Strategy<Value = AddressSet> {
    select(&BLOCKS[..]).prop_map(|(cidr, except)| {
        let mut addresses = AddressSet::from_iter(parse_cidr(cidr));
        for cidr in except.iter().flat_map(|cidr| parse_cidr(cidr)) {
            addresses.remove(cidr);
        }
        addresses
    })
}

fn port_range() -> impl Strategy<Value = (Protocol, RangeInclusive<u16>)> {
    let range = select(vec![80..=80, 81..=81, 80..=81, 82..=65535, PortSet::EVERY_PORT]);
    (select(&Protocol::ALL[..]), range)
}

fn peer() -> impl Strategy<Value = Peer> {
    let block = ip_block().prop_map(Peer::Block);
    prop_oneof![1 => block, 2 => pod_query().prop_map(Peer::Pods)]
}

fn pod_query() -> impl Strategy<Value = PodQuery> {
    (selector(&["x", NAMESPACE_NAME_LABEL]), selector(&["x", "y"]))
        .prop_map(|(namespaces, pods)| PodQuery { namespaces, pods })
}

fn rules() -> impl Strategy<Value = Vec<PolicyRule>> {
    let listed = (vec(port_range(), 0..3), vec(port_name(), 0..2)).prop_map(|(ranges, names)| {
        let mut ports = Ports::NONE;
        for (protocol, range) in ranges {
            ports.insert(protocol, range);
        }
        (ports, names)
    });
    let ports = prop_oneof![1 => Just((Ports::Any, Vec::new())), 5 => listed];
    vec((prop::option::weighted(0.85, vec(peer(), 0..3)), ports), 0..3).prop_map(|rules| {
        let rule = |(index, (peers, (ports, named_ports)))| PolicyRule {
            index,
            peers,
            ports,
            named_ports,
        };
        rules.into_iter().enumerate().map(rule).collect()
    })
}

fn policy() -> impl Strategy<Value = NetworkPolicy> {
    let direction = || prop::option::weighted(0.7, rules());
    (
        select(&NAMESPACES[..]),
        select(&["p", "q", "r"][..]),
        selector(&["x", "y"]),
        direction(),
        direction(),
    )
        .prop_map(|(namespace, name, pod_selector, ingress, egress)| NetworkPolicy {
            name: ObjectName::new(namespace, name),
            uid: Uid::new(name),
            pod_selector,
            rules: ByDirection { ingress, egress },
            faults: Vec::new(),
            is_oversized: false,
        })
}

/// Every protocol with every port of [`PORTS`].
pub fn services() -> impl Iterator<Item = (Protocol, u16)> {
    Protocol::ALL
        .into_iter()
        .flat_map(|protocol| PORTS.map(|port| (protocol, port)))
}
