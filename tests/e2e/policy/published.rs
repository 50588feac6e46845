//! The evaluator against the connectivity results that np-guard's netpol-analyzer publishes.
//!
//! The analyser ignores `hostNetwork` and the phase, never matches a pod by `ipBlock`, and groups
//! pods under their controller. So each of its peers is given to us as one plain pod with no address.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::Path;

use fairlead_manifests::{Reader, Snapshot};
use fairlead_model::inventory::Inventory;
use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::ports::{PortSet, Ports, Protocol};
use fairlead_policy_analysis::{ClusterView, Matrix, MatrixPeer};
use fairlead_policy_engine::{Cluster, Connection, TrafficPeer, blocks_of, evaluate, networks_of};
use fairlead_testkit::{require, upstream_data};
use serde_json::{Value, json};

#[test]
fn the_evaluator_agrees_with_all_40_published_results() {
    check_all(&require!(upstream_data("policy/connectivity")), 40, false);
}

#[test]
fn the_evaluator_and_the_matrix_agree_with_all_47_published_results_for_tiers() {
    check_all(&require!(upstream_data("cnp/connectivity")), 47, true);
}

fn check_all(root: &Path, count: usize, with_matrix: bool) {
    let cases: Vec<_> = fs::read_dir(root)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert_eq!(cases.len(), count);
    for case in &cases {
        check(case, with_matrix);
    }
}

type Span = RangeInclusive<u32>;

/// What the analyser allows: for each pair of workloads, and between each workload and outside ranges.
#[derive(Default)]
struct Expected {
    between: BTreeMap<(String, String), Ports>,
    /// Keyed by workload, and by whether it is the source.
    outside: BTreeMap<(String, bool), Vec<(Span, Ports)>>,
}

fn check(case: &Path, with_matrix: bool) {
    let snapshot = fairlead_manifests::load(&[case.join("manifests")]).unwrap();
    let workloads = workloads(&case.join("manifests"), &snapshot);
    let expected = expected(&fs::read_to_string(case.join("expected.txt")).unwrap());
    let mentioned = expected
        .between
        .keys()
        .flat_map(|(a, b)| [a, b])
        .chain(expected.outside.keys().map(|(w, _)| w));
    for name in mentioned {
        assert!(
            workloads.contains_key(name),
            "{}: no workload {name}",
            case.display()
        );
    }

    let cluster = Cluster::new(&snapshot.namespaces, &snapshot.policies)
        .with_cluster_policies(&snapshot.cluster_policies);
    let pods = Vec::from_iter(workloads.values().cloned());
    let inventory = Inventory::default();
    let view = ClusterView::new(
        &snapshot.namespaces,
        &snapshot.policies,
        &pods,
        &inventory,
        Ports::NONE,
    )
    .with_cluster_policies(&snapshot.cluster_policies, &[]);
    let matrix = with_matrix.then(|| Matrix::of(&view, None).connections);
    let is = |end, peer| match (end, peer) {
        (MatrixPeer::Workload(workload), TrafficPeer::Pod(pod, _)) => workload.name == pod.name,
        (MatrixPeer::Outside(addresses), TrafficPeer::Outside(address)) => addresses.contains(address),
        _ => false,
    };
    let (services, addresses) = edges(&snapshot, &workloads, &expected);
    let compare = |from, to, ports: Option<&Ports>, label: &dyn Fn() -> String| {
        let listed = matrix
            .as_ref()
            .map(|matrix| matrix.pairs().find(|pair| is(pair.from, from) && is(pair.to, to)));
        for &(protocol, port) in &services {
            let verdict = evaluate(
                &cluster,
                &Connection {
                    from,
                    to,
                    protocol,
                    port,
                },
            );
            let wanted = ports.is_some_and(|ports| ports.contains(protocol, port));
            if let Some(listed) = listed {
                let is_listed = listed.is_some_and(|pair| pair.ports.contains(protocol, port));
                assert_eq!(
                    is_listed,
                    wanted,
                    "{}: {} {port}/{protocol}",
                    case.display(),
                    label()
                );
            }
            assert_eq!(
                verdict.allowed(),
                wanted,
                "{}: {} {port}/{protocol}: {verdict:?}",
                case.display(),
                label()
            );
        }
    };
    for (name, pod) in &workloads {
        let party = TrafficPeer::Pod(pod, None);
        for (other_name, other) in workloads.iter().filter(|(other, _)| *other != name) {
            let ports = expected.between.get(&(name.clone(), other_name.clone()));
            compare(party, TrafficPeer::Pod(other, None), ports, &|| {
                format!("{name} => {other_name}")
            });
        }
        for outbound in [true, false] {
            let ranges = expected
                .outside
                .get(&(name.clone(), outbound))
                .map_or(&[][..], Vec::as_slice);
            // Where no policy isolates the workload, the address plays no part and a few will do.
            let is_isolated = !snapshot.cluster_policies.is_empty()
                || snapshot.policies.iter().any(|policy| policy.selects(pod));
            for &address in addresses.iter().take(if is_isolated { usize::MAX } else { 3 }) {
                let ports = ranges
                    .iter()
                    .find(|(range, _)| range.contains(&address))
                    .map(|(_, ports)| ports);
                let outside = TrafficPeer::Outside(Ipv4Addr::from(address).into());
                let (from, to) = if outbound {
                    (party, outside)
                } else {
                    (outside, party)
                };
                compare(from, to, ports, &|| {
                    format!("{name}, outbound {outbound}, {outside:?}")
                });
            }
        }
    }
}

/// Both sides' verdicts are constant between these ports and addresses.
fn edges(
    snapshot: &Snapshot,
    pods: &BTreeMap<String, Pod>,
    expected: &Expected,
) -> (Vec<(Protocol, u16)>, Vec<u32>) {
    let rules = || {
        snapshot
            .policies
            .iter()
            .flat_map(|p| p.rules.iter())
            .flat_map(|(_, rules)| rules.iter().flatten())
    };
    let cluster_rules = || {
        snapshot
            .cluster_policies
            .iter()
            .flat_map(|policy| policy.all_rules().map(|(_, rule)| rule))
    };
    let outside = || expected.outside.values().flatten();
    let mut ranges = Vec::from_iter(Protocol::ALL.map(|protocol| (protocol, PortSet::EVERY_PORT)));
    for ports in rules()
        .map(|rule| &rule.ports)
        .chain(cluster_rules().map(|rule| &rule.ports))
        .chain(expected.between.values())
        .chain(outside().map(|(_, p)| p))
    {
        if let Ports::Only(protocols) = ports {
            ranges.extend(
                protocols
                    .iter()
                    .flat_map(|(protocol, set)| set.ranges().map(|range| (*protocol, range))),
            );
        }
    }
    for name in rules().flat_map(|rule| &rule.named_ports) {
        ranges.extend(
            pods.values()
                .flat_map(|pod| pod.port_numbers(name))
                .map(|port| (name.protocol, port..=port)),
        );
    }
    for name in cluster_rules().flat_map(|rule| &rule.named_ports) {
        let declared = pods
            .values()
            .flat_map(|pod| pod.named_ports.iter())
            .filter(|(port, _)| port.name == *name);
        ranges.extend(declared.map(|(port, number)| (port.protocol, *number..=*number)));
    }
    let services = ranges
        .iter()
        .flat_map(|(p, range)| [(*p, *range.start()), (*p, range.end().saturating_add(1))]);

    let mut spans: Vec<_> = outside()
        .map(|(range, _)| range.clone())
        .chain([0..=u32::MAX])
        .collect();
    for block in rules().map(blocks_of).chain(cluster_rules().map(networks_of)) {
        let number = |address: std::net::IpAddr| address.to_string().parse::<Ipv4Addr>().ok().map(u32::from);
        spans.extend(
            block
                .cidrs()
                .filter_map(|cidr| Some(number(cidr.network())?..=number(cidr.broadcast())?)),
        );
    }
    let addresses = spans
        .iter()
        .flat_map(|span| [*span.start(), span.end().saturating_add(1)]);
    (
        Vec::from_iter(BTreeSet::from_iter(services)),
        Vec::from_iter(BTreeSet::from_iter(addresses)),
    )
}

/// One pod for each of the analyser's peers, by the name that it prints.
fn workloads(dir: &Path, snapshot: &Snapshot) -> BTreeMap<String, Pod> {
    let texts = fs::read_dir(dir)
        .unwrap()
        .map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap());
    let parse = |text: String| {
        serde_json::from_str(&text)
            .map(|value| vec![value])
            .unwrap_or_else(|_| serde_saphyr::from_str_multiple(&text).unwrap())
    };
    let objects = texts
        .flat_map(parse)
        .flat_map(|doc: Value| doc["items"].as_array().cloned().unwrap_or(vec![doc]));
    let mut workloads = BTreeMap::new();
    for object in objects {
        let metadata = &object["metadata"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let namespace = metadata["namespace"].as_str().unwrap_or("default");
        let (name, kind, pod) = if object["kind"] == "Deployment" || object["kind"] == "StatefulSet" {
            let mut pod = object["spec"]["template"].clone();
            pod["apiVersion"] = json!("v1");
            pod["kind"] = json!("Pod");
            pod["metadata"]["name"] = metadata["name"].clone();
            pod["metadata"]["namespace"] = json!(namespace);
            let mut reader = Reader::default();
            reader.read_text("template", &pod.to_string());
            (
                text(&metadata["name"]),
                text(&object["kind"]),
                reader.finish().unwrap().pods.remove(0),
            )
        } else if object["spec"]["containers"].is_array() {
            let is_it =
                |pod: &&Pod| &*pod.name.namespace == namespace && *pod.name.name == text(&metadata["name"]);
            let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
            let owner = owners.find(|owner| owner["controller"] == true && owner["kind"] != "Node");
            let kind = owner
                .and_then(|owner| owner["kind"].as_str())
                .unwrap_or("Pod")
                .to_owned();
            (
                text(&owner.unwrap_or(metadata)["name"]),
                kind,
                snapshot.pods.iter().find(is_it).unwrap().clone(),
            )
        } else {
            continue;
        };
        let pod = Pod {
            host_network: false,
            lifecycle: Lifecycle::Active,
            ..pod
        };
        workloads.insert(format!("{namespace}/{name}[{kind}]"), pod);
    }
    workloads
}

fn expected(text: &str) -> Expected {
    let range = |peer: &str| {
        let (first, last) = peer.strip_suffix("[External]")?.split_once('-')?;
        Some(first.parse::<Ipv4Addr>().unwrap().into()..=last.parse::<Ipv4Addr>().unwrap().into())
    };
    let mut expected = Expected::default();
    for line in text.lines().take_while(|line| !line.is_empty()) {
        let (pair, connections) = line.split_once(" : ").unwrap();
        let (from, to) = pair.split_once(" => ").unwrap();
        let ports = ports(connections);
        match (range(from), range(to)) {
            (Some(range), _) => expected
                .outside
                .entry((to.into(), false))
                .or_default()
                .push((range, ports)),
            (_, Some(range)) => expected
                .outside
                .entry((from.into(), true))
                .or_default()
                .push((range, ports)),
            _ => drop(expected.between.insert((from.into(), to.into()), ports)),
        }
    }
    expected
}

fn ports(text: &str) -> Ports {
    if text == "All Connections" {
        return Ports::Any;
    }
    let mut ports = Ports::NONE;
    let mut protocol = Protocol::Tcp;
    for mut item in text.split(',') {
        if let Some((name, range)) = item.split_once(' ') {
            protocol = name.parse().unwrap();
            item = range;
        }
        for range in item.parse::<PortSet>().unwrap().ranges() {
            ports.insert(protocol, range);
        }
    }
    ports
}
