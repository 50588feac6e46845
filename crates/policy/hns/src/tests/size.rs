//! The bytes that HNS is sent grow with the verdicts, and not with the policies that state them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{
    Action, DefaultAction, Filter, NodePlan, PeerPort, PeerSet, PeerSetName, Peers, Profile, Rule, Tier,
    TierKind,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_testkit::hns::{self as model, Verdict, presets};

use super::write;
use crate::compile::compile;

const PEERS: u32 = 5000;

/// No two are adjacent, so none merge into a CIDR.
fn peer(index: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + 2 * index).into()
}

/// Returns the endpoint of a pod that has an ingress rule for each selector, given as its members and its port.
fn endpoint(selectors: impl Iterator<Item = (Vec<u32>, u16)>) -> model::Endpoint {
    let mut plan = NodePlan::default();
    let mut rules = Vec::new();
    for (index, (members, port)) in selectors.enumerate() {
        let name = PeerSetName {
            selector: format!("selector {index}").into(),
            port: PeerPort::Irrelevant,
        };
        let members = members.into_iter().map(peer).collect();
        plan.peer_sets.insert(
            name.clone(),
            PeerSet {
                synced: true,
                members,
            },
        );
        rules.push(Arc::new(Rule {
            action: Action::Accept,
            peers: Peers::Only {
                cidrs: AddressSet::default(),
                sets: [name].into(),
            },
            ports: Ports::one(Protocol::Tcp, port..=port),
            origin: Origin {
                policy: Arc::new(ObjectName::new("default", "policy")),
                rule: 0,
            },
        }));
    }
    let ingress = Filter {
        tiers: vec![Tier {
            kind: TierKind::NetworkPolicy,
            policies: Vec::new(),
            rules,
        }],
        otherwise: DefaultAction::Deny,
    };
    let profile = Profile {
        ingress,
        ..Profile::default()
    };
    let policies = write(&compile(&plan, &profile, &Ports::NONE), &presets::aks());
    model::pod_endpoint(&["198.19.0.1"], policies)
}

fn bytes(endpoint: &model::Endpoint) -> usize {
    serde_json::to_vec(&endpoint.policies).unwrap().len()
}

fn admits(endpoint: &model::Endpoint, index: u32, port: u16) -> bool {
    let packet = format!("in {} {port}/tcp", peer(index));
    model::evaluate(endpoint, &packet.parse().unwrap()).unwrap() == Verdict::Allowed
}

#[test]
fn a_hundred_overlapping_selectors_take_at_most_three_times_the_bytes_of_one() {
    let one = bytes(&endpoint([((0..PEERS).collect(), 1000)].into_iter()));
    // Each selector lacks a hundredth of the peers, so that no two have the same members.
    let members = |selector: u16| {
        (0..PEERS)
            .filter(|index| index % 100 != u32::from(selector))
            .collect()
    };
    for port_step in [0, 2] {
        let many = endpoint((0..100).map(|selector| (members(selector), 1000 + port_step * selector)));
        assert!(bytes(&many) <= 3 * one, "{} bytes against {one}", bytes(&many));
        assert!(admits(&many, 7, 1000) && !admits(&many, 7, 1001) && !admits(&many, PEERS, 1000));
        assert_eq!(admits(&many, 100, 1000), port_step == 0);
    }
}

#[test]
fn ten_times_the_selectors_take_at_most_twelve_times_the_bytes() {
    // Grouping by pod would repeat the ports of the selectors that match everyone, for each of the others.
    let bytes_for = |count: u16| {
        let shared = (0..count).map(|index| ((0..u32::from(count)).collect(), 1000 + 2 * index));
        let own = (0..count).map(|index| (vec![u32::from(index)], 10_000 + 2 * index));
        bytes(&endpoint(shared.chain(own)))
    };
    let [small, large] = [30, 300].map(bytes_for);
    assert!(large <= 12 * small, "{large} bytes against {small}");
}
