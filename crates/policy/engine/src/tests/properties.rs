//! The index against a fresh compile, and both against the reference evaluator.

use std::collections::BTreeSet;

use fairlead_model::Change;
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, Peer, PolicyRule};
use fairlead_testkit::arbitrary::{self, NODE, OUTSIDE_ADDRESSES, POD_ADDRESSES, World, address};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{Cluster, Connection, Index, TrafficPeer, compile, evaluate};

/// A history in which some events come twice, with a flag on each for a flush after it.
fn history() -> impl Strategy<Value = Vec<(Change, bool)>> {
    (
        vec((arbitrary::change(), any::<bool>()), 0..25),
        vec(any::<prop::sample::Index>(), 0..6),
    )
        .prop_map(|(mut steps, repeats)| {
            for repeat in repeats.iter().take(steps.len()) {
                steps.push(repeat.get(&steps).clone());
            }
            steps
        })
        .prop_shuffle()
}

proptest! {
    #![proptest_config(arbitrary::seeded(300))]

    #[test]
    fn summed_updates_equal_a_fresh_compile_and_agree_with_the_evaluator(
        (mut world, lists) in arbitrary::world().prop_flat_map(|w| (Just(w.clone()), Just(w.changes()).prop_shuffle())),
        history in history(),
    ) {
        let mut index = Index::default();
        let mut plan = NodePlan::default();
        for list in lists {
            index.apply(list);
            flush(&mut index, &mut plan);
        }
        assert_agrees_with_evaluator(&plan, &world);
        for (change, flush_now) in history {
            world.apply(change.clone());
            index.apply(change);
            if flush_now {
                flush(&mut index, &mut plan);
                assert_equals_fresh_compile(&plan, &world);
            }
        }
        flush(&mut index, &mut plan);
        assert_equals_fresh_compile(&plan, &world);
        assert_agrees_with_evaluator(&plan, &world);
        assert_eq!(index.wants_remote_pods(), needs_remote_pods(&world));

        for list in world.changes() {
            index.apply(list);
        }
        assert_eq!(index.flush(), None, "a relist that changes nothing must cause no update");
    }
}

fn needs_remote_pods(world: &World) -> bool {
    let needs = |pod: &Pod, direction, rule: &PolicyRule| {
        let has_selector = rule
            .peers
            .iter()
            .flatten()
            .any(|peer| matches!(peer, Peer::Pods(_)));
        let has_named_port = match direction {
            Direction::Ingress => {
                has_selector
                    && rule
                        .named_ports
                        .iter()
                        .any(|name| pod.port_numbers(name).count() > 0)
            }
            Direction::Egress => !rule.named_ports.is_empty() && rule.peers != Some(Vec::new()),
        };
        has_named_port || (has_selector && !rule.ports.is_empty())
    };
    world
        .pods()
        .iter()
        .filter(|pod| pod.is_on_pod_network() && pod.node.as_deref() == Some(NODE))
        .any(|pod| {
            (world
                .policies
                .values()
                .filter(|policy| policy.selects(pod))
                .flat_map(|policy| policy.rules.iter()))
            .any(|(direction, rules)| rules.iter().flatten().any(|rule| needs(pod, direction, rule)))
        })
}

pub fn cluster_of(world: &World) -> Cluster<'_> {
    Cluster::new(world.namespaces.values(), world.policies.values())
        .with_cluster_policies(world.cluster_policies.values())
        .with_nodes(world.nodes.values())
}

pub fn flush(index: &mut Index, plan: &mut NodePlan) {
    if let Some(update) = index.flush() {
        assert_is_minimal(&update, plan);
        plan.apply(&update);
    }
}

fn assert_is_minimal(update: &PlanUpdate, plan: &NodePlan) {
    assert_eq!(update.revision, plan.revision + 1);
    for (uid, endpoint) in &update.endpoints {
        assert_ne!(plan.endpoints.get(uid), endpoint.as_ref());
    }
    for (name, change) in &update.peer_sets {
        let before = plan.peer_sets.get(name);
        let was_member = |address| before.is_some_and(|set| set.members.contains(address));
        match change {
            None => assert!(before.is_some()),
            Some(change) => {
                assert!(change.removed.iter().all(was_member) && !change.added.iter().any(was_member))
            }
        }
    }
}

pub fn assert_equals_fresh_compile(plan: &NodePlan, world: &World) {
    let fresh = compile(world.changes(), &BTreeSet::new()).unwrap();
    assert_eq!(
        *plan,
        NodePlan {
            revision: plan.revision,
            ..fresh
        }
    );

    let named: BTreeSet<_> = plan
        .endpoints
        .values()
        .flat_map(|endpoint| endpoint.profile.peer_sets())
        .collect();
    assert_eq!(named, plan.peer_sets.keys().collect());
    for (name, set) in &plan.peer_sets {
        let is_of_nodes = name.selector.starts_with("nodes(");
        assert_eq!(
            set.synced,
            if is_of_nodes {
                world.nodes_synced
            } else {
                world.remote_pods_synced
            }
        );
    }
    let addresses: Vec<_> = plan
        .endpoints
        .values()
        .flat_map(|endpoint| &endpoint.addresses)
        .collect();
    assert_eq!(
        addresses.len(),
        BTreeSet::from_iter(&addresses).len(),
        "an address has two owners"
    );
}

fn assert_agrees_with_evaluator(plan: &NodePlan, world: &World) {
    let cluster = cluster_of(world);
    let pods: Vec<Pod> = world.pods().into_iter().filter(Pod::is_on_pod_network).collect();
    let local: Vec<_> = pods
        .iter()
        .filter(|pod| pod.node.as_deref() == Some(NODE))
        .collect();
    assert!(local.iter().map(|pod| &pod.uid).eq(plan.endpoints.keys()));
    let owned: BTreeSet<_> = plan
        .endpoints
        .values()
        .flat_map(|endpoint| &endpoint.addresses)
        .collect();
    assert_eq!(owned, local.iter().flat_map(|pod| &pod.addresses).collect());

    for (pod, peer) in local.iter().flat_map(|pod| {
        POD_ADDRESSES
            .iter()
            .chain(&OUTSIDE_ADDRESSES)
            .map(move |a| (pod, address(a)))
    }) {
        if pod.addresses.contains(&peer) {
            continue;
        }
        // An address that two pods report passes if either of them would.
        let claimants = pods.iter().filter(|other| other.addresses.contains(&peer));
        let peers: Vec<_> = claimants
            .map(|other| TrafficPeer::Pod(other, Some(peer)))
            .chain([TrafficPeer::Outside(peer)])
            .collect();
        for ((protocol, port), direction) in
            arbitrary::services().flat_map(|s| Direction::BOTH.map(|d| (s, d)))
        {
            let own = TrafficPeer::Pod(pod, None);
            let expected = peers.iter().any(|other| match direction {
                Direction::Ingress => evaluate(
                    &cluster,
                    &Connection {
                        from: *other,
                        to: own,
                        protocol,
                        port,
                    },
                )
                .ingress
                .allows(),
                Direction::Egress => evaluate(
                    &cluster,
                    &Connection {
                        from: own,
                        to: *other,
                        protocol,
                        port,
                    },
                )
                .egress
                .allows(),
            });
            let filter = &plan.endpoints[&pod.uid].profile[direction];
            let planned = !plan.evaluate(filter, peer, Some((protocol, port))).is_denied();
            assert_eq!(
                planned, expected,
                "{} {direction:?} {peer} {port}/{protocol}",
                pod.uid
            );
        }
    }
}
