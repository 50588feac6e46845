//! Random clusters with tiers: the index against a fresh compile and the evaluator, and with less to go on.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::labels::Labels;
use fairlead_model::plan::{Decision, Filter, NodePlan, Peers};
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::Direction;
use fairlead_model::{Change, Delta};
use fairlead_testkit::arbitrary::tiers::{self, DOMAIN_NAMES};
use fairlead_testkit::arbitrary::{self, OUTSIDE_ADDRESSES, POD_ADDRESSES, World, address};
use proptest::collection::vec;
use proptest::prelude::*;

use super::properties::{assert_equals_fresh_compile, cluster_of, flush};
use crate::{
    Connection, Index, Lookup, Reason, TrafficPeer, Unenforceable, compile, evaluate_after, fail_closed,
};

proptest! {
    #![proptest_config(arbitrary::seeded(200))]

    #[test]
    fn summed_updates_equal_a_fresh_compile_and_agree_with_the_evaluator(
        (mut world, lists) in tiers::world().prop_flat_map(|w| (Just(w.clone()), Just(w.changes()).prop_shuffle())),
        history in vec((tiers::change(), prop::bool::weighted(0.1), any::<bool>()), 0..25),
    ) {
        let mut index = Index::default();
        let mut plan = NodePlan::default();
        for list in lists {
            index.apply(list);
            flush(&mut index, &mut plan);
        }
        assert_agrees_with_evaluator(&plan, &world);
        for (mut change, is_unreadable, flush_now) in history {
            match &mut change {
                Change::LocalPods(Delta::Put(pod)) | Change::RemotePods(Delta::Put(pod)) if is_unreadable => {
                    make_unreadable(pod);
                }
                Change::Nodes(Delta::Put(node)) => node.is_unreadable = is_unreadable,
                _ => {}
            }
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
        for list in world.changes() {
            index.apply(list);
        }
        assert_eq!(index.flush(), None, "a relist that changes nothing must cause no update");
    }

    #[test]
    fn no_plan_from_less_knowledge_allows_what_the_full_plan_denies(
        mut world in tiers::world(),
        hidden in vec(prop::bool::weighted(0.3), 32),
    ) {
        for name in ["a", "b"] {
            world.namespaces.entry(name.into()).or_insert_with(|| Namespace::new(name, &Labels::default()));
        }
        let mut partial = world.clone();
        let mut hidden = hidden.into_iter().cycle();
        let mut hides = || hidden.next() == Some(true);
        partial.namespaces.retain(|_, _| !hides());
        for pod in partial.local_pods.values_mut().chain(partial.remote_pods.values_mut()) {
            if hides() {
                make_unreadable(pod);
            }
        }
        for node in partial.nodes.values_mut() {
            node.is_unreadable = hides();
        }
        if hides() {
            partial.apply(Change::RemotePodsUnwatched);
        }
        if hides() {
            partial.apply(Change::NodesUnwatched);
        }
        let [full, degraded] = [&world, &partial].map(|world| compile(world.changes(), &BTreeSet::new()).unwrap());
        let pods = world.pods();
        for (uid, endpoint) in &full.endpoints {
            for (direction, filter) in endpoint.profile.iter() {
                let installed = as_installed(&degraded, &degraded.endpoints[uid].profile[direction]);
                for (peer, _) in peers(&pods) {
                    for port in arbitrary::services().map(Some).chain([None]) {
                        let is_opened = full.evaluate(filter, peer, port).is_denied()
                            && !degraded.evaluate(&installed, peer, port).is_denied();
                        prop_assert!(!is_opened, "{uid} {direction:?} {peer} {port:?}");
                    }
                }
            }
        }
    }
}

fn make_unreadable(pod: &mut Pod) {
    pod.is_unreadable = true;
    pod.labels = Labels::default();
    pod.named_ports = [].into();
}

fn as_installed(plan: &NodePlan, filter: &Filter) -> Filter {
    fail_closed(filter, |rule| {
        let is_unsynced = rule.peers.sets().any(|name| !plan.peer_sets[name].synced);
        is_unsynced.then_some(Unenforceable::MissingPeers)
    })
}

/// Returns the addresses that at most one pod reports, each with what is there.
fn peers(pods: &[Pod]) -> impl Iterator<Item = (IpAddr, TrafficPeer<'_>)> {
    let addresses = POD_ADDRESSES
        .iter()
        .chain(&OUTSIDE_ADDRESSES)
        .map(|text| address(text));
    addresses.filter_map(|address| {
        let mut claimants =
            (pods.iter()).filter(|pod| pod.is_on_pod_network() && pod.addresses.contains(&address));
        match (claimants.next(), claimants.next()) {
            (None, _) => Some((address, TrafficPeer::Outside(address))),
            (Some(pod), None) => Some((address, TrafficPeer::Pod(pod, Some(address)))),
            (Some(_), Some(_)) => None,
        }
    })
}

fn assert_agrees_with_evaluator(plan: &NodePlan, world: &World) {
    let cluster = cluster_of(world);
    let pods = world.pods();
    for pod in pods.iter().filter(|pod| plan.endpoints.contains_key(&pod.uid)) {
        let own = TrafficPeer::Pod(pod, None);
        for (peer, other) in peers(&pods).filter(|(peer, _)| !pod.addresses.contains(peer)) {
            let names = DOMAIN_NAMES.map(Some).into_iter().chain([None]).cycle();
            for ((protocol, port), domain_name) in arbitrary::services().zip(names) {
                for (direction, filter) in plan.endpoints[&pod.uid].profile.iter() {
                    let (from, to) = match direction {
                        Direction::Ingress => (other, own),
                        Direction::Egress => (own, other),
                    };
                    let lookup = Lookup {
                        domain_name,
                        ..Lookup::default()
                    };
                    let verdict = evaluate_after(
                        &cluster,
                        &Connection {
                            from,
                            to,
                            protocol,
                            port,
                        },
                        lookup,
                    );
                    let reason = match direction {
                        Direction::Ingress => verdict.ingress,
                        Direction::Egress => verdict.egress,
                    };
                    let planned = filter.evaluate(|rule| {
                        let has_name = |name| rule.peers.domains().any(|pattern| pattern.matches(name));
                        rule.ports.contains(protocol, port)
                            && (domain_name.is_some_and(has_name) || has_address(plan, &rule.peers, peer))
                    });
                    let is_same = match (&reason, planned) {
                        (Reason::Cluster(found), Decision::Accept(rule) | Decision::Deny(rule)) => {
                            (&found.origin, found.action) == (&rule.origin, rule.action)
                        }
                        (Reason::Allowed(origins), Decision::Accept(rule)) => origins.contains(&rule.origin),
                        (Reason::Denied(_) | Reason::NotIsolated, Decision::Default(_)) => {
                            reason.allows() != planned.is_denied()
                        }
                        _ => false,
                    };
                    assert!(
                        is_same,
                        "{} {direction:?} {peer} {port}/{protocol}: {reason:?}, {planned:?}",
                        pod.uid
                    );
                }
            }
        }
    }
}

fn has_address(plan: &NodePlan, peers: &Peers, address: IpAddr) -> bool {
    match peers {
        Peers::Any => true,
        Peers::Only { cidrs, sets } => {
            cidrs.contains(address)
                || sets
                    .iter()
                    .any(|name| plan.peer_sets[name].members.contains(&address))
        }
        Peers::Domains(_) => false,
    }
}
