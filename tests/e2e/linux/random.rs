//! Seeded random clusters and edits, on one running agent. After each edit, packets and the HNS ACLs for
//! the same manifests agree with the plain evaluator, and the table is what a fresh compile gives.
//!
//! `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose other clusters, and more of them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_model::labels::Labels;
use fairlead_model::pod::{Lifecycle, Namespace, PeerNode, Pod};
use fairlead_model::ports::Protocol;
use fairlead_model::{Change, Delta, ObjectName, Uid};
use fairlead_policy_engine::{Cluster, Connection, Reason, TrafficPeer, evaluate};
use fairlead_testkit::arbitrary::{self, NODE, World};
use fairlead_testkit::hns::{self, Endpoint, Verdict as AclVerdict};
use fairlead_testkit::pods::{Host, Outcome, Probe, Topology, Traffic, send};
use fairlead_testkit::{Netns, require, run};
use proptest::collection::vec;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use serde_json::Value;

use super::fixture::{FAILED_COMMITS, FAIRLEAD, Fixture, REPAIRS};
use super::{manifests, ruleset};

const CLUSTERS: u32 = 10;
const CLUSTERS_WITH_TIERS: u32 = 12;
const EDITS: usize = 2;
/// Each comparison sends one in so many of all the probes, and the next moves on by one.
const STRIDE: usize = 5;
/// In and beside the blocks that random policies have.
const LOCAL_PODS: [u8; 5] = [1, 2, 3, 4, 130];

#[test]
fn routed_packets_and_hns_acls_agree_with_the_evaluator() {
    check(require!(Fixture::new(Topology::Routed)), 0);
}

#[test]
fn bridged_packets_and_hns_acls_agree_with_the_evaluator() {
    check(require!(Fixture::new(Topology::Bridged)), 1);
}

#[test]
fn routed_packets_and_hns_acls_agree_with_the_evaluator_on_tiers() {
    check_tiers(require!(Fixture::new(Topology::Routed)), 0);
}

#[test]
fn bridged_packets_and_hns_acls_agree_with_the_evaluator_on_tiers() {
    check_tiers(require!(Fixture::new(Topology::Bridged)), 1);
}

/// Every other cluster has long tiers.
fn check_tiers(fixture: Fixture, share: usize) {
    let mut runner = TestRunner::new(arbitrary::seeded(CLUSTERS_WITH_TIERS));
    let mut comparison = Comparison::new(fixture);
    for case in 0..runner.config().cases {
        let cluster = || (history(), arbitrary::tiers::world());
        let ((mut world, edits), tiers) =
            [cluster(), cluster()].new_tree(&mut runner).unwrap().current()[share].clone();
        world.policies = tiers.policies;
        world.cluster_policies = tiers.cluster_policies;
        for policy in world.cluster_policies.values_mut() {
            // The agent takes no file that has an unreadable rule.
            for rules in [&mut policy.rules.ingress, &mut policy.rules.egress] {
                rules.retain(|rule| rule.peers.is_some());
            }
        }
        world.nodes = tiers.nodes;
        comparison.has_long_tiers = case % 2 == 1;
        comparison.compare(&world);
        for change in edits.into_iter().flatten() {
            world.apply(change);
        }
        comparison.compare(&world);
    }
    // Two families, two directions, and an Accept or a Deny.
    let by_tiers = comparison
        .verdict_counts
        .keys()
        .filter(|kind| kind.contains("tier"));
    assert_eq!(by_tiers.count(), 8, "{:#?}", comparison.verdict_counts);
    assert_eq!(
        comparison.fixture.count(FAILED_COMMITS) + comparison.fixture.count(REPAIRS),
        0
    );
}

/// `share` gives each test clusters of its own from the one seed.
fn check(fixture: Fixture, share: usize) {
    let mut runner = TestRunner::new(arbitrary::seeded(CLUSTERS));
    let mut comparison = Comparison::new(fixture);
    for _ in 0..runner.config().cases {
        let (mut world, edits) =
            [history(), history()].new_tree(&mut runner).unwrap().current()[share].clone();
        comparison.compare(&world);
        for changes in edits {
            for change in changes {
                world.apply(change);
            }
            comparison.compare(&world);
        }
    }
    println!("{} probes agreed", comparison.sent);
    // Two families, three protocols, two directions, and a rule that allows or none that does.
    assert_eq!(
        comparison.verdict_counts.len(),
        24,
        "too plain to test every kind of verdict: {:#?}",
        comparison.verdict_counts
    );
    assert_eq!(
        (
            comparison.fixture.count(FAILED_COMMITS),
            comparison.fixture.count(REPAIRS)
        ),
        (0, 0)
    );
}

/// A crowded cluster and its edits, leaving out the changes that would mostly empty it.
fn history() -> impl Strategy<Value = (World, Vec<Vec<Change>>)> {
    let of_policy = |change: &Change| matches!(change, Change::Policies(Delta::Put(_) | Delta::Delete(_)));
    let of_one_object = move |change: &Change| {
        of_policy(change)
            || matches!(
                change,
                Change::Namespaces(Delta::Put(_))
                    | Change::LocalPods(Delta::Put(_) | Delta::Delete(_))
                    | Change::RemotePods(Delta::Put(_) | Delta::Delete(_))
            )
    };
    let one = move || arbitrary::change().prop_filter("a change of one object", of_one_object);
    let world = (arbitrary::world(), vec(one(), 30)).prop_map(|(mut world, more)| {
        for change in more {
            world.apply(change);
        }
        world
    });
    let edit = (
        vec(one(), 3),
        arbitrary::change().prop_filter("a change of policy", of_policy),
    );
    (
        world,
        vec(
            edit.prop_map(|(changes, policy)| [changes, vec![policy]].concat()),
            EDITS,
        ),
    )
}

struct Comparison {
    fixture: Fixture,
    /// The host of each pod that a random cluster can have. Without its pod, it is a stranger.
    pod_hosts: BTreeMap<Uid, Host>,
    /// This host is the node `n2`, if the cluster has it.
    outside: Host,
    has_long_tiers: bool,
    probes: Vec<(Probe, Protocol)>,
    applied: Vec<Value>,
    /// The links of the local hosts stay, so a pod that has gone is left as a finished one.
    past_pods: BTreeMap<ObjectName, Pod>,
    scratch: Netns,
    /// How many probes each kind of verdict has decided.
    verdict_counts: BTreeMap<String, usize>,
    sent: usize,
}

impl Comparison {
    fn new(fixture: Fixture) -> Self {
        let local = LOCAL_PODS.map(|number| fixture.pod(number));
        let remote = [1, 2, 3, 4, 5].map(|number| fixture.remote_pod(number));
        let outside = fixture.outside(9);
        let others = [&remote[..], &[outside.clone(), fixture.node.clone()]].concat();
        let mut pairs = Vec::new();
        for pod in &local {
            pairs.extend(
                local
                    .iter()
                    .filter(|other| other.addresses() != pod.addresses())
                    .map(|other| (pod, other)),
            );
            pairs.extend(others.iter().flat_map(|other| [(pod, other), (other, pod)]));
        }
        let mut probes = Vec::new();
        for (client, server) in pairs {
            for (protocol, port) in arbitrary::services() {
                probes.extend(
                    client
                        .probes(server, Traffic::new(protocol, port))
                        .into_iter()
                        .map(|probe| (probe, protocol)),
                );
            }
        }
        let pod_hosts = [(NODE, local), ("n2", remote)]
            .into_iter()
            .flat_map(|(node, hosts)| {
                hosts
                    .into_iter()
                    .enumerate()
                    .map(move |(number, host)| (Uid::new(&format!("{node}-{number}")), host))
            });
        let scratch = Netns::new("scratch").unwrap();
        Self {
            fixture,
            pod_hosts: pod_hosts.collect(),
            outside,
            has_long_tiers: false,
            probes,
            applied: Vec::new(),
            past_pods: BTreeMap::new(),
            scratch,
            verdict_counts: BTreeMap::new(),
            sent: 0,
        }
    }

    fn compare(&mut self, world: &World) {
        let pods: Vec<_> = world
            .local_pods
            .values()
            .chain(world.remote_pods.values())
            .map(|pod| self.assign_host(pod))
            .collect();
        let undeclared = |name| Namespace::new(name, &Labels::default());
        let namespaces = ["a", "b"].map(|name| {
            world
                .namespaces
                .get(name)
                .cloned()
                .unwrap_or_else(|| undeclared(name))
        });
        for object in self.applied.drain(..) {
            self.fixture.unstage(&object);
        }
        self.applied.extend(namespaces.iter().map(manifests::namespace));
        self.applied.extend(pods.iter().map(manifests::pod));
        let gone = self
            .past_pods
            .values()
            .filter(|past| pods.iter().all(|pod| pod.name != past.name));
        self.applied.extend(gone.map(manifests::pod));
        for pod in pods.iter().filter(|pod| pod.node.as_deref() == Some(NODE)) {
            let finished = Pod {
                lifecycle: Lifecycle::Finished,
                ..pod.clone()
            };
            self.past_pods.insert(pod.name.clone(), finished);
        }
        self.applied
            .extend(world.policies.values().filter_map(manifests::policy));
        self.applied
            .extend(world.cluster_policies.values().map(manifests::cluster_policy));
        if self.has_long_tiers {
            self.applied.extend(["Admin", "Baseline"].map(manifests::padding));
        }
        let nodes = [(NODE, &self.fixture.node), ("n2", &self.outside)].map(|(name, host)| PeerNode {
            name: name.into(),
            labels: world
                .nodes
                .get(name)
                .map(|node| node.labels.clone())
                .unwrap_or_default(),
            addresses: host.addresses().iter().copied().collect(),
            is_unreadable: false,
        });
        self.applied.extend(nodes.iter().map(manifests::node));
        self.fixture.apply(self.applied.clone());

        ruleset::nft(
            &self.scratch,
            &format!("flush ruleset\n{}", self.compile(&["nftables"])),
        );
        ruleset::assert_same_contents(self.fixture.netns(), &self.scratch);
        let cluster = Cluster::new(&namespaces, world.policies.values())
            .with_cluster_policies(world.cluster_policies.values())
            .with_nodes(&nodes);
        self.compare_verdicts(&cluster, &pods);
    }

    fn compare_verdicts(&mut self, cluster: &Cluster<'_>, pods: &[Pod]) {
        let endpoints = self.hns_endpoints();
        let traffic_peer = |address: IpAddr| match pods.iter().find(|pod| pod.addresses.contains(&address)) {
            Some(pod) => TrafficPeer::Pod(pod, Some(address)),
            None if self.fixture.node.addresses().contains(&address) => TrafficPeer::Node(NODE, address),
            None => TrafficPeer::Outside(address),
        };
        let is_local = |address| {
            endpoints
                .iter()
                .find(|endpoint| endpoint.addresses.contains(&address))
        };
        self.probes.rotate_left(1);
        let (probes, protocols): (Vec<_>, Vec<_>) = self.probes.iter().step_by(STRIDE).cloned().unzip();
        self.sent += probes.len();
        for ((probe, protocol), outcome) in probes.iter().zip(protocols).zip(send(&probes)) {
            let from = traffic_peer(probe.source);
            let to = traffic_peer(probe.destination);
            let verdict = evaluate(
                cluster,
                &Connection {
                    from,
                    to,
                    protocol,
                    port: probe.traffic.port(),
                },
            );
            let context = || format!("{probe}\n{verdict:?}\n{}", Value::from(self.applied.clone()));
            // A remote pod's own end is its own node's to evaluate.
            let ends = [
                ("out", probe.source, probe.destination, &verdict.egress),
                ("in", probe.destination, probe.source, &verdict.ingress),
            ];
            let mut allowed = true;
            for (direction, own, peer, reason) in ends {
                if pods
                    .iter()
                    .any(|pod| pod.addresses.contains(&own) && pod.node.as_deref() != Some(NODE))
                {
                    continue;
                }
                allowed &= reason.allows();
                let by_acls =
                    is_local(own).is_none_or(|endpoint| acls_allow(endpoint, direction, peer, probe.traffic));
                assert_eq!(by_acls, reason.allows(), "the ACLs of {own}, on {}", context());
                if matches!(reason, Reason::Cluster(_)) {
                    let kind = format!(
                        "v6={} tier {direction} allowed={}",
                        own.is_ipv6(),
                        reason.allows()
                    );
                    *self.verdict_counts.entry(kind).or_default() += 1;
                }
                if matches!(reason, Reason::Allowed(_) | Reason::Denied(_)) {
                    let kind = format!(
                        "v6={} {protocol} {direction} allowed={}",
                        own.is_ipv6(),
                        reason.allows()
                    );
                    *self.verdict_counts.entry(kind).or_default() += 1;
                }
            }
            assert_eq!(
                outcome,
                if allowed {
                    Outcome::Answered
                } else {
                    Outcome::Dropped
                },
                "{}",
                context()
            );
        }
    }

    /// Gives a pod its host's addresses, and a name of its own.
    fn assign_host(&self, pod: &Pod) -> Pod {
        let addresses = if pod.host_network {
            &[]
        } else {
            self.pod_hosts[&pod.uid].addresses()
        };
        let name = ObjectName::new(&pod.name.namespace, &pod.uid.to_string());
        Pod {
            name,
            addresses: addresses.into(),
            ..pod.clone()
        }
    }

    fn compile(&self, target: &[&str]) -> String {
        let mut command = self.scratch.command(FAIRLEAD);
        run(command
            .args(["compile", "--node", NODE, "-f"])
            .arg(self.fixture.manifest())
            .arg("--target")
            .args(target))
    }

    fn hns_endpoints(&self) -> Vec<Endpoint> {
        let compiled: Value = serde_json::from_str(&self.compile(&["hns", "-o", "json"])).unwrap();
        let endpoint = |pod: &Value| {
            let addresses: Vec<_> = pod["addresses"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(Value::as_str)
                .collect();
            hns::pod_endpoint(
                &addresses,
                serde_json::from_value(pod["policies"].clone()).unwrap(),
            )
        };
        compiled["endpoints"]
            .as_array()
            .unwrap()
            .iter()
            .map(endpoint)
            .collect()
    }
}

fn acls_allow(endpoint: &Endpoint, direction: &str, peer: IpAddr, traffic: Traffic) -> bool {
    match hns::evaluate(
        endpoint,
        &format!("{direction} {peer} {traffic}").parse().unwrap(),
    )
    .unwrap()
    {
        AclVerdict::Allowed => true,
        AclVerdict::Blocked => false,
        // The direction is not isolated, and `compile` does not show the fallback that keeps it open.
        AclVerdict::Unmatched => true,
    }
}
