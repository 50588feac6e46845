//! Many policies on one pod.

use std::net::{IpAddr, Ipv4Addr};

use fairlead_dataplane::RetainedPeers;
use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{
    Action, DefaultAction, Endpoint, Filter, PeerPort, PeerSetName, Peers, Profile, Rule, Tier, TierKind,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::Protocol;
use proptest::sample::select;

use super::*;
use crate::ruleset::{Match, RefCounts, Statement};

/// One pod, with a policy for each entry: a peer of its own, on those ports.
fn plan_with_policies(ports: &[Ports]) -> NodePlan {
    let mut plan = NodePlan::default();
    let rules = ports.iter().enumerate().map(|(number, ports)| {
        let name = PeerSetName {
            selector: number.to_string().into(),
            port: PeerPort::Irrelevant,
        };
        plan.peer_sets.insert(
            name.clone(),
            PeerSet {
                synced: true,
                members: [peer(number)].into(),
            },
        );
        let origin = Origin {
            policy: Arc::new(ObjectName::new("shop", &name.selector)),
            rule: 0,
        };
        let peers = Peers::Only {
            cidrs: AddressSet::default(),
            sets: [name].into(),
        };
        Arc::new(Rule {
            action: Action::Accept,
            peers,
            ports: ports.clone(),
            origin,
        })
    });
    let tiers = vec![Tier {
        kind: TierKind::NetworkPolicy,
        policies: Vec::new(),
        rules: rules.collect(),
    }];
    let profile = Profile {
        ingress: Filter {
            tiers,
            otherwise: DefaultAction::Deny,
        },
        ..Profile::default()
    };
    let pod = Endpoint {
        pod: ObjectName::new("shop", "web"),
        addresses: [SERVER].into(),
        links: Default::default(),
        node_local_dns: Default::default(),
        profile: profile.into(),
    };
    plan.endpoints.insert(Uid::new("web"), pod);
    plan
}

const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));

fn peer(number: usize) -> IpAddr {
    [198, 19, (number / 256) as u8, number as u8].into()
}

#[test]
fn a_divided_chain_loads_and_allows_just_what_the_plan_does() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("parts")));
    let range = (
        select(&Protocol::ALL[..2]),
        1..40_u16,
        select(&[0, 0, 0, 3, 65_000][..]),
    );
    let ports = vec(range, 0..3).prop_map(|ranges| {
        let mut ports = if ranges.is_empty() {
            Ports::Any
        } else {
            Ports::NONE
        };
        for (protocol, low, more) in ranges {
            ports.insert(protocol, low..=low + more);
        }
        ports
    });
    let flows = vec(
        (
            any::<prop::sample::Index>(),
            select(&Protocol::ALL[..]),
            1..45_u16,
        ),
        150,
    );
    proptest!(arbitrary::seeded(3), |(policies in vec(ports, 80..400), flows in flows)| {
        let ruleset = Ruleset::of(&plan_with_policies(&policies), &Ports::NONE);
        assert!(ruleset.chains.keys().any(|name| name.contains("_part")));
        let state = TableState::from(&ruleset);
        assert!(kernel(&netns).commit(&diff::replacement(&state)).is_ok());
        assert_eq!(diff::difference(&kernel(&netns).read().unwrap(), &state), []);
        for (number, ports) in policies.iter().enumerate().step_by(16) {
            for (protocol, port) in Protocol::ALL.into_iter().flat_map(|protocol| (1..45).map(move |port| (protocol, port))) {
                let ends = FlowTuple { client: peer(number), server: SERVER, protocol: protocol.number(), port, was_learned: false };
                assert_eq!(ruleset.allows(&ends), ports.contains(protocol, port), "{ends:?}");
            }
        }
        for (index, protocol, port) in flows {
            let number = index.index(policies.len());
            let verdict = Packet::new(peer(number), SERVER, protocol, port).walk(&state, false).ingress;
            assert_eq!(verdict.unwrap().allowed, Some(policies[number].contains(protocol, port)));
        }
    });
    let ruleset = Ruleset::of(&plan_with_policies(&one_port_each(40)), &Ports::NONE);
    run_with_input(netns.command("nft").args(["-f", "-"]), &ruleset.to_string());
    assert_eq!(
        diff::difference(&kernel(&netns).read().unwrap(), &TableState::from(&ruleset)),
        []
    );
}

fn one_port_each(policies: u16) -> Vec<Ports> {
    (1..=policies)
        .map(|port| Ports::one(Protocol::Udp, port..=port))
        .collect()
}

#[test]
fn a_packet_meets_few_rules_of_a_thousand_policies_on_distinct_ports() {
    fn met(ruleset: &Ruleset, chain: &str, port: u16) -> usize {
        let cost = |rule: &crate::ruleset::Rule| match (&rule.matches[..], &rule.statement) {
            ([_, Match::PortRange(_, range)], Statement::Jump(part)) if range.contains(&port) => {
                1 + met(ruleset, part, port)
            }
            _ => 1,
        };
        ruleset.chains[chain].rules.iter().map(cost).sum()
    }
    let ruleset = Ruleset::of(&plan_with_policies(&one_port_each(1000)), &Ports::NONE);
    let chain = ruleset.chain_of(&Uid::new("web"), Direction::Ingress).unwrap();
    assert!((1..=1001).all(|port| met(&ruleset, chain, port) <= 100));
}

#[test]
fn a_refused_part_costs_the_pod_its_allows_and_not_its_isolation() {
    let plan = plan_with_policies(&one_port_each(40));
    let web = Uid::new("web");
    let whole = Ruleset::of(&plan, &Ports::NONE);
    let refused = whole
        .chains
        .keys()
        .filter(|name| name.contains("_part"))
        .take(1)
        .cloned()
        .collect();
    let ruleset = Ruleset::build(&plan, &Ports::NONE, &RetainedPeers::default(), &refused);
    let ends = FlowTuple {
        client: peer(0),
        server: SERVER,
        protocol: Protocol::Udp.number(),
        port: 1,
        was_learned: false,
    };
    assert!(whole.allows(&ends) && !ruleset.allows(&ends) && ruleset.incomplete.contains(&web));
    assert!(ruleset.chains.keys().all(|name| !name.contains("_part")));
}

#[test]
fn a_second_pod_is_built_without_the_chains_and_sets_of_the_first() {
    let mut plan = plan_with_policies(&one_port_each(40));
    let first = Ruleset::of(&plan, &Ports::NONE);
    let mut installed = TableState::from(&first);
    let mut ref_counts = RefCounts::from(first.pods.clone());
    let pod = ObjectName::new("other", "web");
    let addresses = [peer(999)].into();
    let second = Endpoint {
        pod,
        addresses,
        ..plan.endpoints[&Uid::new("web")].clone()
    };
    plan.endpoints.insert(Uid::new("second"), second);

    let changed = [Uid::new("second")].into();
    let ruleset = Ruleset::of_pods(&changed, &plan, &Ports::NONE, &installed);
    let first = first.chain_of(&Uid::new("web"), Direction::Ingress).unwrap();
    let [had, wanted] = ref_counts.replace_pods(&changed, ruleset, &installed);
    for part in [&had, &wanted] {
        assert!(!part.chains.keys().any(|name| name.starts_with(first)));
        assert!(!part.sets.keys().any(|name| name.starts_with("pods")));
    }
    installed.apply_edit(had, wanted);
    assert_eq!(installed, TableState::from(&Ruleset::of(&plan, &Ports::NONE)));
}
