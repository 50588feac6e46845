//! The ACLs for random clusters give the verdicts of the reference evaluator.

use std::collections::BTreeSet;

use super::{compile_with, create, read, write};
use crate::compile::compile;
use crate::initial_acls::{self, RejectionCache};
use crate::merge;
use fairlead_model::plan::NodePlan;
use fairlead_model::pod::Pod;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{Change, Delta};
use fairlead_policy_engine::{Cluster, Connection, TrafficPeer, evaluate};
use fairlead_testkit::arbitrary::{self, NODE, OUTSIDE_ADDRESSES, POD_ADDRESSES, World, address};
use fairlead_testkit::hns::{self as model, Verdict, presets};
use proptest::prelude::*;
use proptest::sample::select;

fn plan_of(world: &World) -> NodePlan {
    fairlead_policy_engine::compile(world.changes(), &BTreeSet::new()).unwrap()
}

fn assert_verdicts(world: &World, pod: &Pod, policies: Vec<model::Policy>, allow_to_node: &Ports) {
    let cluster = Cluster::new(world.namespaces.values(), world.policies.values())
        .allowing_to_node(allow_to_node.clone());
    let pods = world.pods();
    let stored = model::pod_endpoint(&["198.19.0.1", "2001:db8:9::1"], policies);
    let node_addresses = world.node.iter().flat_map(|node| node.addresses.iter().copied());
    let peers = POD_ADDRESSES
        .into_iter()
        .chain(OUTSIDE_ADDRESSES)
        .map(address)
        .map(TrafficPeer::Outside);
    for peer in peers.chain(node_addresses.map(|address| TrafficPeer::Node(NODE, address))) {
        let (TrafficPeer::Outside(ip) | TrafficPeer::Node(_, ip)) = peer else {
            continue;
        };
        let owners = pods.iter().filter(|other| other.addresses.contains(&ip));
        let candidates: Vec<_> = owners
            .map(|other| TrafficPeer::Pod(other, Some(ip)))
            .chain([peer])
            .collect();
        for (protocol, port) in arbitrary::services().filter(|_| !pod.addresses.contains(&ip)) {
            let own = TrafficPeer::Pod(pod, None);
            let verdict = |from, to| {
                evaluate(
                    &cluster,
                    &Connection {
                        from,
                        to,
                        protocol,
                        port,
                    },
                )
            };
            let inbound = candidates
                .iter()
                .any(|other| verdict(*other, own).ingress.allows());
            let outbound = candidates
                .iter()
                .any(|other| verdict(own, *other).egress.allows());
            for (direction, allowed) in [("in", inbound), ("out", outbound)] {
                let packet = format!("{direction} {ip} {port}/{}", protocol.name().to_lowercase());
                let expected = if allowed {
                    Verdict::Allowed
                } else {
                    Verdict::Blocked
                };
                assert_eq!(
                    model::evaluate(&stored, &packet.parse().unwrap()),
                    Ok(expected),
                    "{}: {packet}",
                    pod.uid
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(arbitrary::seeded(40))]

    #[test]
    fn stored_acls_agree_with_the_evaluator(
        world in arbitrary::world(),
        before in select(vec![presets::bare(), presets::aks(), presets::calico()]),
        allow_to_node in select(vec![Ports::NONE, Ports::one(Protocol::Udp, 80..=80), Ports::Any]),
    ) {
        let plan = plan_of(&world);
        for (uid, endpoint) in &plan.endpoints {
            let policies = write(&compile(&plan, &endpoint.profile, &allow_to_node), &before);
            assert_verdicts(&world, &world.local_pods[uid], policies, &allow_to_node);
        }
    }

    #[test]
    fn initial_acls_agree_with_the_evaluator_and_need_no_write(
        world in arbitrary::world(),
        conflist in select(vec![presets::bare(), presets::aks()]),
    ) {
        let plan = plan_of(&world);
        for (uid, pod) in plan.enforced() {
            let compiled = compile(&plan, &pod.profile, &Ports::NONE);
            let acls = initial_acls::within_limits(&initial_acls::with_fallback(compiled.clone()), &RejectionCache::default());
            let policies = create(&acls, &conflist);
            let held = read(&policies);
            assert!(merge::is_in_force(&merge::with_fallback(&compiled, &held), &held));
            assert_verdicts(&world, &world.local_pods[uid], policies, &Ports::NONE);
        }
    }
}

proptest! {
    #![proptest_config(arbitrary::seeded(200))]

    #[test]
    fn a_restart_writes_nothing_before_or_after_the_remote_pods_are_in(world in arbitrary::world(), ids_stripped: bool) {
        let mut partial = world.clone();
        partial.apply(Change::RemotePodsUnwatched);
        partial.apply(Change::Namespaces(Delta::Replace(Vec::new())));
        let whole = plan_of(&world);
        let partial = plan_of(&partial);
        for (uid, pod) in &whole.endpoints {
            let mut policies = write(&compile(&whole, &pod.profile, &Ports::NONE), &presets::aks());
            if ids_stripped {
                for policy in &mut policies {
                    policy.settings.remove("Id");
                }
            }
            let held = read(&policies);
            for plan in [&partial, &whole] {
                let wanted = compile_with(plan, &plan.endpoints[uid].profile, &held.ours, &merge::allows_by_default(&held));
                assert!(merge::is_in_force(&wanted, &held), "{wanted:#?} over {:#?}", held.ours);
            }
        }
    }
}

proptest! {
    #![proptest_config(arbitrary::seeded(20))]

    #[test]
    fn acls_that_were_written_for_other_policies_stay_only_if_they_give_the_same_verdicts(
        world in arbitrary::world(),
        left_out: prop::sample::Index,
    ) {
        let mut fewer = world.clone();
        if let Some(name) = world.policies.keys().nth(left_out.index(world.policies.len() + 1)) {
            fewer.policies.remove(name);
        }
        for (before, after) in [(&world, &fewer), (&fewer, &world)] {
            let earlier = plan_of(before);
            let plan = plan_of(after);
            for (uid, pod) in &plan.endpoints {
                let installed = compile(&earlier, &earlier.endpoints[uid].profile, &Ports::NONE);
                let acls = compile_with(&plan, &pod.profile, &installed, &merge::allows_by_default(&read(&[])));
                assert_verdicts(after, &after.local_pods[uid], write(&acls, &presets::aks()), &Ports::NONE);
            }
        }
    }
}
