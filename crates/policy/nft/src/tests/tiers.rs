//! Cluster tiers: where the exemptions stand among them, and long tiers, whose order is resolved.

use std::net::IpAddr;
use std::time::Instant;

use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, DefaultAction, Filter, Peers, Profile, Tier, TierKind};
use fairlead_model::ports::Protocol;
use fairlead_testkit::arbitrary::plans;
use fairlead_testkit::pods::{Host, PodNetwork, Topology, Traffic, assert_answered, assert_dropped};

use super::members::{SERVER, peer};
use super::ordered::{selected, selector, tier, update_between};
use super::packets::{converge, plan_with_ingress};
use super::*;
use crate::Enforcer;

pub(super) fn cluster_tier(kind: TierKind, rules: impl IntoIterator<Item = (Action, Peers, Ports)>) -> Tier {
    Tier { kind, ..tier(rules) }
}

/// Adds enough rules that match nothing for the tier to be resolved.
pub(super) fn lengthened(mut long: Tier) -> Tier {
    let nobody = Peers::Only {
        cidrs: AddressSet::default(),
        sets: BTreeSet::new(),
    };
    let padding = std::iter::repeat_n((Action::Accept, nobody, Ports::Any), 50);
    long.rules.extend(tier(padding).rules);
    long
}

/// Returns the random plans, and as many again whose cluster tiers are long and have more rules that match.
pub(super) fn short_and_long_plans(count: u32) -> Vec<NodePlan> {
    let plans = plans::sample_plans(count);
    let mut long_plans = plans.clone();
    for pod in long_plans.iter_mut().flat_map(|plan| plan.endpoints.values_mut()) {
        let all_rules = pod.profile.iter().flat_map(|(_, filter)| &filter.tiers);
        let all_rules: Vec<_> = all_rules.flat_map(|tier| tier.rules.clone()).collect();
        pod.profile = Arc::new(Profile::from_fn(|direction| {
            let mut filter = pod.profile[direction].clone();
            if let Some(first) = filter.tiers.first_mut() {
                first.rules.extend(all_rules.iter().rev().cloned());
            }
            filter.tiers = filter.tiers.into_iter().map(lengthened).collect();
            filter
        }));
    }
    [plans, long_plans].concat()
}

pub(super) fn plan_with(pod: &Host, direction: Direction, tiers: Vec<Tier>) -> NodePlan {
    let is_isolated = tiers.iter().any(|tier| tier.kind == TierKind::NetworkPolicy);
    let otherwise = if is_isolated {
        DefaultAction::Deny
    } else {
        DefaultAction::NoOpinion
    };
    let mut plan = plan_with_ingress(pod, Filter::default());
    for endpoint in plan.endpoints.values_mut() {
        Arc::make_mut(&mut endpoint.profile)[direction] = Filter {
            tiers: tiers.clone(),
            otherwise,
        };
    }
    plan
}

pub(super) fn on(ports: &str, action: Action) -> (Action, Peers, Ports) {
    (action, Peers::Any, ports.parse().unwrap())
}

#[test]
fn allow_to_node_is_behind_the_admin_tier_and_ahead_of_the_others() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let web = network.pod(1);
    let outside = network.outside(1);
    let open = || Enforcer::open("80,81".parse().unwrap(), None, Instant::now());
    let (mut enforcer, _) = network.node.netns().enter(open).unwrap();
    for last in [TierKind::NetworkPolicy, TierKind::Baseline] {
        let admin = cluster_tier(TierKind::Admin, [on("80", Action::Deny)]);
        let deny_all = cluster_tier(
            last,
            (last == TierKind::Baseline).then(|| on("all", Action::Deny)),
        );
        enforcer.apply(&plan_with(&web, Direction::Egress, vec![admin, deny_all]).as_update());
        converge(&mut enforcer);
        assert_answered(&web.probes(&network.node, Traffic::Tcp(81)));
        let to_node = |port| web.probes(&network.node, Traffic::Tcp(port));
        assert_dropped(&[to_node(80), to_node(82), web.probes(&outside, Traffic::Tcp(81))].concat());

        let live = |server: &Host, port| {
            let evaluate = || crate::evaluate(web.addresses()[0], server.addresses()[0], Protocol::Tcp, port);
            network
                .node
                .netns()
                .enter(evaluate)
                .unwrap()
                .egress
                .unwrap()
                .allowed
                .unwrap()
        };
        assert!(live(&network.node, 81) && !live(&network.node, 80) && !live(&outside, 81));
    }
}

#[test]
fn explain_live_names_the_tier_and_a_pass_on_the_way() {
    let netns = require!(Netns::new("live-tiers"));
    for shape in [|tier| tier, lengthened] {
        let admin = cluster_tier(TierKind::Admin, [on("80", Action::Pass), on("81", Action::Deny)]);
        let baseline = cluster_tier(TierKind::Baseline, [on("80-82", Action::Deny)]);
        let plan = plan_with(
            &Host::new(&netns, [SERVER]),
            Direction::Ingress,
            vec![shape(admin), shape(baseline)],
        );
        let state = TableState::from(&Ruleset::of(&plan, &Ports::NONE));
        let by = |port| {
            let verdict = Packet::new(peer(1), SERVER, Protocol::Tcp, port)
                .walk(&state, false)
                .ingress
                .unwrap();
            assert_eq!(verdict.allowed, Some(false));
            verdict.by
        };
        assert!(
            by(80).contains("(Baseline tier), after a Pass by rule 1 of "),
            "{}",
            by(80)
        );
        for (port, tier) in [(81, "(Admin tier)"), (82, "(Baseline tier)")] {
            assert!(
                by(port).ends_with(tier) && !by(port).contains("Pass"),
                "{}",
                by(port)
            );
        }
    }
}

#[test]
fn peers_change_with_no_commit_and_leave_the_table_that_a_restart_would_write() {
    let netns = require!(Netns::new("tier-members"));
    let mut table = Table::open(kernel(&netns), NodePlan::default(), Ports::NONE).unwrap();
    let mut previous = NodePlan::default();
    let mut messages = 0;
    for (index, plan) in short_and_long_plans(12).into_iter().enumerate() {
        table.apply(&update_between(&previous, &plan));
        commits(&mut table);
        let moved = POD_ADDRESSES.into_iter().skip(index % 2).step_by(2);
        let moved: BTreeSet<IpAddr> = moved.map(arbitrary::address).collect();
        previous = plan.clone();
        for set in previous.peer_sets.values_mut() {
            set.members = &set.members ^ &moved;
        }
        let mut update = update_between(&plan, &previous);
        update.endpoints.clear();
        update.resolvers = None;
        table.apply(&update);
        let mut stats = Stats::default();
        table.write(&mut stats).unwrap();
        assert_eq!(stats.commits, 0);
        messages += stats.messages;
        let mut restarted = Table::open(kernel(&netns), previous.clone(), Ports::NONE).unwrap();
        assert_eq!(commits(&mut restarted), 0);
        let fresh = TableState::from(&Ruleset::of(&previous, &Ports::NONE));
        assert_eq!(kernel(&netns).read().map(without_loopback_rules), Ok(fresh));
    }
    assert!(messages > 100, "{messages}");
}

#[test]
fn a_domain_name_in_a_long_tier_yields_to_an_earlier_deny_and_not_to_a_later_one() {
    let netns = require!(Netns::new("tier-names"));
    let names = Peers::Domains(["example.com".parse().unwrap()].into());
    let rules = [
        on("80", Action::Deny),
        (Action::Accept, names, Ports::Any),
        on("all", Action::Deny),
    ];
    let admin = lengthened(cluster_tier(TierKind::Admin, rules));
    let plan = plan_with(&Host::new(&netns, [SERVER]), Direction::Egress, vec![admin]);
    commits(&mut table(kernel(&netns), &plan));
    let ruleset = Ruleset::of(&plan, &Ports::NONE);
    let allows = |port, was_learned| {
        ruleset.allows(&FlowTuple {
            client: SERVER,
            server: peer(1),
            protocol: Protocol::Tcp.number(),
            port,
            was_learned,
        })
    };
    assert!(allows(443, true) && !allows(80, true) && !allows(443, false));
}

/// Every rule has all the peers and a port of its own, so each class has a copy of them.
fn plan_with_a_class_for_each_port(netns: &Netns, ports: u16, peers: u32) -> NodePlan {
    let rule = |port| (Action::Deny, selected(), Ports::one(Protocol::Tcp, port..=port));
    let admin = cluster_tier(TierKind::Admin, (1..=ports).map(rule));
    let mut plan = plan_with(&Host::new(netns, [SERVER]), Direction::Ingress, vec![admin]);
    let members = (0..peers).map(peer).collect();
    plan.peer_sets.insert(
        selector(),
        PeerSet {
            synced: true,
            members,
        },
    );
    plan
}

#[test]
fn a_tier_stays_a_list_if_resolving_it_would_copy_too_many_peers() {
    let netns = require!(Netns::new("tier-limit"));
    for (peers, is_resolved) in [(10, true), (2600, false)] {
        let ruleset = Ruleset::of(&plan_with_a_class_for_each_port(&netns, 100, peers), &Ports::NONE);
        assert_eq!(!ruleset.resolved.is_empty(), is_resolved);
        let flow = |port| FlowTuple {
            client: peer(1),
            server: SERVER,
            protocol: Protocol::Tcp.number(),
            port,
            was_learned: false,
        };
        assert!(!ruleset.allows(&flow(100)) && ruleset.allows(&flow(101)));
    }
}

#[test]
fn peers_that_change_while_a_long_tier_loads_in_steps_reach_its_sets() {
    let netns = require!(Netns::new("tier-steps"));
    let mut table = table(kernel(&netns), &NodePlan::default());
    commits(&mut table);
    let plan = plan_with_a_class_for_each_port(&netns, 600, 2);
    table.apply(&update_between(&NodePlan::default(), &plan));
    let mut steps = 0;
    while steps == 0 || table.has_steps_left() {
        table.write(&mut Stats::default()).unwrap();
        steps += 1;
        if table.has_steps_left() {
            table.apply(&super::members::members_change(
                steps + 1..steps + 2,
                steps - 1..steps,
            ));
        }
    }
    assert!(steps > 3, "{steps}");
    let fresh = TableState::from(&Ruleset::of(&table.plan, &Ports::NONE));
    assert!(kernel(&netns).read().map(without_loopback_rules) == Ok(fresh));
}
