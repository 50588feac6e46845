//! What `diff` and `test` say of pods and namespaces that the input lacks.

use std::net::IpAddr;

use fairlead_model::labels::{Labels, Operator, Requirement, Selector};
use fairlead_model::pod::{Namespace, PeerNode, Pod};
use fairlead_model::policy::{self, ByDirection, Direction, NetworkPolicy, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, Ports, Protocol};
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::{Connection, Lookup, TrafficPeer, evaluate_after};
use fairlead_testkit::arbitrary::{self, OUTSIDE_ADDRESSES, address};
use proptest::prelude::*;

use super::tiers::{self, cluster_change};
use super::{Input, Peer, is_allowed, world};
use crate::assertions::{Assertion, Checker, Selection, Selections};
use crate::{Diff, Example, ExampleEnd, PortTable};

/// A cluster before and after one small edit. Most large edits open something obvious, and would prove little.
fn change() -> impl Strategy<Value = (Input, Input)> {
    prop_oneof![namespaced_change(), cluster_change()]
}

fn namespaced_change() -> impl Strategy<Value = (Input, Input)> {
    (world(), arbitrary::world(), 0..8, 0..4_usize).prop_map(|(old, other, edit, pods)| {
        let mut old = Input::of(&old);
        old.pods.truncate(pods);
        let other = Input::of(&other);
        if old.policies.is_empty() {
            old.policies.extend(other.policies.last().cloned());
        }
        let mut new = old.clone();
        let spare = NetworkPolicy {
            name: new.policies[0].name.clone(),
            ..other.policies[0].clone()
        };
        match (edit, new.pods.first_mut().zip(other.pods.first())) {
            (0, _) => new.policies[0].rules.ingress = spare.rules.ingress,
            (1, _) => new.policies[0].rules.egress = spare.rules.egress,
            (2, _) => new.policies[0].pod_selector = spare.pod_selector,
            (3, _) => drop(new.policies.remove(0)),
            (4, Some((pod, other))) => pod.labels = other.labels.clone(),
            (5, Some((pod, other))) => pod.named_ports = other.named_ports.clone(),
            (6, _) => {
                new.namespaces = other.namespaces;
                new.undeclared = other.undeclared;
            }
            _ => new.policies.push(NetworkPolicy {
                name: ObjectName::new("a", "added"),
                ..spare
            }),
        }
        (old, new)
    })
}

/// Pods in every kind of namespace, with every value of the labels that selectors read, and labels for namespaces.
fn additions() -> impl Strategy<Value = (Vec<Pod>, Vec<Labels>)> {
    let labels = || {
        let value = || prop::option::of(prop::sample::select(&["1", "2", "a", "else"][..]));
        (value(), value())
            .prop_map(|(x, y)| Labels::from_iter([Some("x").zip(x), Some("y").zip(y)].into_iter().flatten()))
    };
    let name = prop::sample::select(
        &[
            ("web", Protocol::Tcp),
            ("web", Protocol::Udp),
            ("admin", Protocol::Tcp),
        ][..],
    );
    let port = (name, 80..83_u16).prop_map(|((name, protocol), port)| {
        (
            PortName {
                name: name.into(),
                protocol,
            },
            port,
        )
    });
    let pod = (
        prop::sample::select(&["a", "a", "b", "b", "1", "new"][..]),
        labels(),
        prop::sample::subsequence(&arbitrary::POD_ADDRESSES[..], 0..=1),
        prop::collection::vec(port, 0..3),
    );
    let pods = prop::collection::vec(pod, 12).prop_map(|pods| {
        let pod = |(number, (namespace, labels, addresses, ports)): (usize, (_, _, Vec<_>, Vec<_>))| Pod {
            addresses: addresses.into_iter().map(address).collect(),
            named_ports: ports.into(),
            ..Pod::planned(
                Uid::new(&number.to_string()),
                ObjectName::new(namespace, &number.to_string()),
                labels,
            )
        };
        pods.into_iter().enumerate().map(pod).collect()
    });
    (pods, prop::collection::vec(labels(), 4))
}

/// Adds a Namespace object to every side, unless one of them has it.
fn declare(sides: &mut [Input], name: &str, labels: &Labels) {
    let has = |side: &Input| side.namespaces.iter().any(|namespace| *namespace.name == *name);
    if sides
        .iter()
        .all(|side| !has(side) || side.undeclared.contains(name))
    {
        for side in sides {
            side.namespaces.retain(|namespace| *namespace.name != *name);
            side.namespaces.push(Namespace::new(name, labels));
        }
    }
}

fn declare_all(sides: &mut [Input], labels: &[Labels]) {
    for (name, labels) in ["a", "b", "1", "new"].into_iter().zip(labels) {
        declare(sides, name, labels);
    }
}

fn node(address: IpAddr, labels: &Labels) -> PeerNode {
    PeerNode {
        name: "new".into(),
        labels: labels.clone(),
        addresses: [address].into(),
        is_unreadable: false,
    }
}

/// Returns the evaluator's verdict on an example, for each side.
fn verdicts<const N: usize>(example: &Example, mut sides: [Input; N]) -> [bool; N] {
    for end in [&example.from, &example.to] {
        if let ExampleEnd::Pod(end) = end {
            declare(&mut sides, &end.pod.name.namespace, &end.namespace_labels);
        }
    }
    sides.map(|mut side| {
        // The evaluator knows only protocols with ports. No rule that lists ports matches any other.
        for policy in side.policies.iter_mut().filter(|_| example.port.is_none()) {
            for rules in [&mut policy.rules.ingress, &mut policy.rules.egress]
                .into_iter()
                .flatten()
            {
                rules.retain(|rule| rule.ports == Ports::Any);
            }
        }
        for policy in side
            .cluster_policies
            .iter_mut()
            .filter(|_| example.port.is_none())
        {
            for rules in [&mut policy.rules.ingress, &mut policy.rules.egress] {
                rules.retain(|rule| rule.ports == Ports::Any);
            }
        }
        if let (Some(labels), ExampleEnd::Outside(address)) = (&example.node_labels, &example.to) {
            side.nodes.push(node(*address, labels));
        }
        let (protocol, port) = example.port.unwrap_or((Protocol::Tcp, 1));
        let [from, to] = [&example.from, &example.to].map(|end| match end {
            ExampleEnd::Outside(address) => TrafficPeer::Outside(*address),
            ExampleEnd::Pod(end) => {
                let own = side.pods.iter().find(|pod| pod.uid == end.pod.uid);
                TrafficPeer::Pod(own.unwrap_or(&end.pod), end.address)
            }
        });
        evaluate_after(
            &side.cluster(),
            &Connection {
                from,
                to,
                protocol,
                port,
            },
            Lookup {
                domain_name: example.domain_name.as_deref(),
                ..Lookup::default()
            },
        )
        .allowed()
    })
}

/// Says the same in other words: one policy for each peer of each rule, and each list of values split up.
fn rewritten(policies: &[NetworkPolicy]) -> Vec<NetworkPolicy> {
    let mut parts = Vec::new();
    for policy in policies {
        let isolating =
            ByDirection::from_fn(|direction| policy.rules[direction].as_ref().map(|_| Vec::new()));
        let mut add = |rules| {
            let name = ObjectName::new(&policy.name.namespace, &format!("part-{}", parts.len()));
            parts.push(NetworkPolicy {
                name,
                rules,
                ..policy.clone()
            });
        };
        add(isolating.clone());
        for (direction, rule) in policy.all_rules() {
            let peers = match &rule.peers {
                None => vec![None],
                Some(peers) => peers
                    .iter()
                    .flat_map(halves)
                    .map(|peer| Some(vec![peer]))
                    .collect(),
            };
            for peers in peers {
                let mut rules = isolating.clone();
                rules[direction] = Some(vec![PolicyRule {
                    index: 0,
                    peers,
                    ..rule.clone()
                }]);
                add(rules);
            }
        }
    }
    parts
}

/// Splits a selector by whether a pod has some label, so that neither half covers the whole.
fn halves(peer: &policy::Peer) -> Vec<policy::Peer> {
    let policy::Peer::Pods(query) = peer else {
        return vec![peer.clone()];
    };
    let half = |operator| {
        let pods = query.pods.requirements().cloned().chain([Requirement {
            key: "y".into(),
            operator,
        }]);
        policy::Peer::Pods(PodQuery {
            pods: pods.collect(),
            ..query.clone()
        })
    };
    vec![half(Operator::Exists), half(Operator::DoesNotExist)]
}

proptest! {
    #![proptest_config(arbitrary::seeded(400))]

    #[test]
    fn diff_reports_an_opening_if_more_pods_or_namespaces_would_reveal_one((old, new) in change(), (pods, labels) in additions()) {
        let [before, after] = [old.side(), new.side()];
        if Diff::new(&before, &after, None).unwrap().opened.is_empty() {
            let mut sides = [old.clone(), new.clone()];
            declare_all(&mut sides, &labels);
            for side in &mut sides {
                side.nodes.push(node(address(OUTSIDE_ADDRESSES[2]), &labels[0]));
            }
            let named = arbitrary::tiers::DOMAIN_NAMES.map(|name| Peer::Named(address(OUTSIDE_ADDRESSES[1]), name));
            let outside = OUTSIDE_ADDRESSES.map(|text| Peer::Outside(address(text)));
            let [old_peers, new_peers] = sides.each_ref().map(|side| Vec::from_iter(side.pods.iter().chain(&pods).map(Peer::Pod).chain(outside).chain(named)));
            let [old, new] = sides.each_ref().map(Input::cluster);
            for (i, j) in (0..new_peers.len()).flat_map(|i| (0..new_peers.len()).map(move |j| (i, j))) {
                for service in arbitrary::services() {
                    let is_opened = is_allowed(&new, new_peers[i], new_peers[j], service) && !is_allowed(&old, old_peers[i], old_peers[j], service);
                    prop_assert!(!is_opened, "{:?} {:?} {service:?}", new_peers[i], new_peers[j]);
                }
            }
        }
    }

    #[test]
    fn the_evaluator_confirms_the_example_of_every_exposure((old, new) in change()) {
        let [before, after] = [old.side(), new.side()];
        let diff = Diff::new(&before, &after, None).unwrap();
        for (exposure, expected) in [(&diff.opened.exposure, [false, true]), (&diff.closed.exposure, [true, false])] {
            for (position, entry) in exposure.iter().enumerate() {
                let example = entry.example.as_ref().unwrap();
                prop_assert_eq!(verdicts(example, [old.clone(), new.clone()]), expected, "{}", example);
                let is_repeated = exposure[..position].iter().any(|other| {
                    (other.direction, &other.causes, &other.subject, other.ports_text()) == (entry.direction, &entry.causes, &entry.subject, entry.ports_text())
                });
                prop_assert!(!is_repeated);
            }
        }
    }

    #[test]
    fn an_equivalent_rewrite_reports_nothing(world in world()) {
        let old = Input::of(&world);
        let new = Input { policies: rewritten(&old.policies), cluster_policies: tiers::rewritten(&old.cluster_policies), ..old.clone() };
        let [before, after] = [old.side(), new.side()];
        let diff = Diff::new(&before, &after, None).unwrap();
        prop_assert!(diff.opened.is_empty() && diff.closed.is_empty(), "{:?} {:?}", diff.opened.exposure, diff.closed.exposure);
    }

    #[test]
    fn never_reaches_fails_with_a_true_example_or_holds_for_every_pod(world in world(), (pods, labels) in additions()) {
        let input = Input::of(&world);
        let view = input.view();
        let checker = Checker::new(&view, Some(fairlead_model::address::AddressSet::all()));
        for target in input.pods.iter().filter(|pod| !pod.addresses.is_empty()) {
            let assertion = Assertion {
                must_reach: false,
                from: Selections { included: vec![Selection::Anyone], excluded: Vec::new() },
                to: Selections { included: vec![Selection::Named([target.uid.clone()].into())], excluded: Vec::new() },
                ports: PortTable::from(&Ports::one(Protocol::Tcp, 80..=80)),
            };
            let mut sides = [input.clone()];
            if let Some(failure) = checker.check(&assertion).unwrap() {
                prop_assert_eq!(verdicts(&failure.example, sides), [true], "{}", failure.example);
                continue;
            }
            declare_all(&mut sides, &labels);
            for pod in pods.iter().filter(|pod| !pod.addresses.is_empty()) {
                prop_assert!(!is_allowed(&sides[0].cluster(), Peer::Pod(pod), Peer::Pod(target), (Protocol::Tcp, 80)));
            }
        }
    }
}

fn admitting(selectors: Vec<Selector>) -> Input {
    let peers = selectors
        .into_iter()
        .map(|pods| policy::Peer::Pods(PodQuery::in_namespace("a", pods)));
    let mut rules = ByDirection::default();
    rules[Direction::Ingress] = Some(vec![PolicyRule {
        index: 0,
        peers: Some(peers.collect()),
        ports: Ports::Any,
        named_ports: Vec::new(),
    }]);
    let policy = NetworkPolicy {
        name: ObjectName::new("a", "p"),
        uid: Uid::new("p"),
        pod_selector: Selector::default(),
        rules,
        faults: Vec::new(),
        is_oversized: false,
    };
    Input {
        namespaces: vec![Namespace::new("a", &Labels::default())],
        policies: vec![policy],
        ..Input::default()
    }
}

/// Selectors that together match every pod, for a reason that takes exponential time to find: a pod's labels
/// would otherwise put each pigeon in a hole of its own, with one hole too few.
fn pigeonhole(holes: usize) -> Input {
    let label = |pigeon, hole, operator| Requirement {
        key: format!("p{pigeon}-h{hole}"),
        operator,
    };
    let mut selectors = Vec::new();
    for pigeon in 0..=holes {
        selectors.push(
            (0..holes)
                .map(|hole| label(pigeon, hole, Operator::DoesNotExist))
                .collect(),
        );
    }
    for (pigeon, other) in (0..=holes).flat_map(|pigeon| (0..pigeon).map(move |other| (pigeon, other))) {
        selectors.extend((0..holes).map(|hole| {
            [pigeon, other]
                .map(|pigeon| label(pigeon, hole, Operator::Exists))
                .into_iter()
                .collect()
        }));
    }
    admitting(selectors)
}

#[test]
fn a_search_that_is_too_hard_is_an_error_and_not_an_all_clear() {
    let everyone = admitting(vec![Selector::default()]);
    let new = everyone.side();
    let is_equivalent = |holes| {
        let old = pigeonhole(holes);
        let old = old.side();
        Diff::new(&old, &new, None).map(|diff| diff.opened.is_empty() && diff.closed.is_empty())
    };
    assert!(is_equivalent(3).unwrap());
    assert!(
        is_equivalent(12)
            .unwrap_err()
            .to_string()
            .contains("through NetworkPolicy a/p")
    );
}
