//! Properties of the ACLs for random clusters. They are judged by the lab, which parses them as the
//! stand-in DLL does and shares no code with this crate.

use std::collections::BTreeSet;

use fairlead_model::plan::NodePlan;
use fairlead_model::pod::Pod;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{Change, Delta};
use fairlead_policy_engine::{Cluster, Connection, TrafficPeer, evaluate};
use fairlead_testkit::arbitrary::{self, NODE, OUTSIDE_ADDRESSES, POD_ADDRESSES, World, address};
use fairlead_testkit::hns::{self as lab, Verdict, presets};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::acl::{Acl, Acls, Purpose, Traffic};
use crate::compile::{compile, compile_over};
use crate::endpoint::Endpoint;
use crate::negotiate::Negotiator;
use crate::retained::Retained;
use crate::{birth, merge};

fn plan_of(world: &World) -> NodePlan {
    fairlead_policy_engine::compile(world.changes(), &BTreeSet::new()).unwrap()
}

/// The policies of an endpoint that held `before`, once `compiled` is written to it.
fn write(compiled: &Acls, before: &[lab::Policy]) -> Vec<lab::Policy> {
    let endpoint = read(before);
    let request = merge::update_request(&merge::with_fallback(compiled, &endpoint), &endpoint);
    serde_json::from_value(serde_json::from_str::<Value>(&request).unwrap()["Settings"]["Policies"].take())
        .unwrap()
}

fn read(policies: &[lab::Policy]) -> Endpoint {
    Endpoint::parse(&json!({"Policies": policies}))
}

fn assert_verdicts(world: &World, pod: &Pod, policies: Vec<lab::Policy>, allow_to_node: &Ports) {
    let cluster = Cluster::new(world.namespaces.values(), world.policies.values())
        .allowing_to_node(allow_to_node.clone());
    let (pods, stored) = (
        world.pods(),
        lab::pod_endpoint(&["198.19.0.1", "2001:db8:9::1"], policies),
    );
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
        let claimants = pods.iter().filter(|other| other.addresses.contains(&ip));
        let parties: Vec<_> = claimants
            .map(|other| TrafficPeer::Pod(other, Some(ip)))
            .chain([peer])
            .collect();
        for (protocol, port) in arbitrary::services().filter(|_| !pod.addresses.contains(&ip)) {
            let (own, judge) = (TrafficPeer::Pod(pod, None), |from, to| {
                evaluate(
                    &cluster,
                    &Connection {
                        from,
                        to,
                        protocol,
                        port,
                    },
                )
            });
            let inbound = parties.iter().any(|other| judge(*other, own).ingress.allows());
            let outbound = parties.iter().any(|other| judge(own, *other).egress.allows());
            for (way, allowed) in [("in", inbound), ("out", outbound)] {
                let packet = format!("{way} {ip} {port}/{}", protocol.name().to_lowercase());
                let expected = if allowed {
                    Verdict::Allowed
                } else {
                    Verdict::Blocked
                };
                assert_eq!(
                    lab::evaluate(&stored, &packet.parse().unwrap()),
                    Ok(expected),
                    "{}: {packet}",
                    pod.uid
                );
            }
        }
    }
}

/// One ACL to each entry of its port list, since a list may be installed in parts.
fn port_by_port(acl: &Acl) -> Vec<Acl> {
    let Some(ports) = &acl.traffic.ports else {
        return vec![acl.clone()];
    };
    let only = |range| Traffic {
        ports: Some([range].into_iter().collect()),
        ..acl.traffic.clone()
    };
    ports.ranges().map(|range| acl.with(only(range))).collect()
}

/// What some HNS might refuse.
const OBJECTIONS: [fn(&Acl) -> bool; 3] = [
    |acl| acl.traffic.protocol == Some(Protocol::Sctp.number()),
    |acl| {
        acl.traffic
            .addresses
            .iter()
            .flat_map(|set| set.cidrs())
            .any(|cidr| cidr.addr().is_ipv6())
    },
    |acl| {
        acl.traffic
            .addresses
            .iter()
            .flat_map(|set| set.cidrs())
            .any(|cidr| cidr.to_string() == "198.18.0.1/32")
    },
];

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
    fn acls_at_birth_agree_with_the_evaluator_and_need_no_write(
        world in arbitrary::world(),
        conflist in select(vec![presets::bare(), presets::aks()]),
    ) {
        let plan = plan_of(&world);
        for (uid, pod) in plan.enforced() {
            let compiled = compile(&plan, &pod.profile, &Ports::NONE);
            let acls = birth::within_limits(&birth::wanted(compiled.clone()), &birth::Refused::default());
            let policy = |settings| serde_json::from_value(json!({"Type": "ACL", "Settings": settings})).unwrap();
            let policies: Vec<_> = conflist.iter().cloned().chain(birth::settings(&acls).into_iter().map(policy)).collect();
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
        let (whole, partial) = (plan_of(&world), plan_of(&partial));
        for (uid, pod) in &whole.endpoints {
            let mut policies = write(&compile(&whole, &pod.profile, &Ports::NONE), &presets::aks());
            policies.iter_mut().filter(|_| ids_stripped).for_each(|policy| _ = policy.settings.remove("Id"));
            let held = read(&policies);
            for plan in [&partial, &whole] {
                let wanted = compile_over(plan, &plan.endpoints[uid].profile, &Ports::NONE, &held.ours, &Retained::default());
                assert!(merge::is_in_force(&wanted, &held), "{wanted:#?} over {:#?}", held.ours);
            }
        }
    }

    #[test]
    fn negotiation_keeps_the_blocks_and_every_acl_that_hns_would_take(
        world in arbitrary::world(),
        objects_to in select(&OBJECTIONS[..]),
    ) {
        let plan = plan_of(&world);
        for pod in plan.endpoints.values() {
            let wanted = compile(&plan, &pod.profile, &Ports::NONE);
            let (mut negotiator, mut held) = (Negotiator::default(), Acls::new());
            for _ in 0..140 {
                let proposal = negotiator.proposal(&wanted);
                assert!(wanted.iter().all(|acl| acl.purpose != Purpose::Block || proposal.contains(acl)));
                assert!(proposal.iter().all(|part| wanted.iter().any(|acl| acl.covers(part))));
                if proposal.iter().any(objects_to) {
                    negotiator.rejected(&held).unwrap();
                } else {
                    held = proposal;
                    negotiator.accepted();
                }
            }
            assert_eq!(negotiator.proposal(&wanted), held, "it must come to rest");
            for part in wanted.iter().filter(|acl| !objects_to(acl)).flat_map(port_by_port) {
                assert!(held.iter().any(|have| have.covers(&part)), "{part} is lost");
            }
            assert_eq!(negotiator.refused().next().is_some(), wanted.iter().any(objects_to));
        }
    }
}
