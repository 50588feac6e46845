//! Plans with Accept, Deny and Pass.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use fairlead_dataplane::{RestoredPlan, RetainedPeers};
use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{
    Action, DefaultAction, Filter, MemberChange, PeerPort, PeerSetName, Peers, PlanUpdate, Rule, Tier,
    TierKind,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::Protocol;
use fairlead_testkit::arbitrary::plans::{self, LOCAL_PODS};
use fairlead_testkit::pods::{
    Flow, Host, Outcome, PodNetwork, Probe, Topology, Traffic, assert_answered, assert_dropped, send,
};

use super::packets::{converge, enforce, open_flows, plan_with_ingress};
use super::tiers::short_and_long_plans;
use super::*;
use crate::{DenialLog, Enforcer};

const ICMP: u8 = 1;

pub(super) fn flow_of(probe: &plans::Probe) -> FlowTuple {
    FlowTuple {
        client: probe.source(),
        server: probe.destination(),
        protocol: probe.port.map_or(ICMP, |(protocol, _)| protocol.number()),
        port: probe.port.map_or(0, |(_, port)| port),
        was_learned: false,
    }
}

/// Returns the update that changes only what differs, so that the table is edited and not rebuilt.
pub(super) fn update_between(old: &NodePlan, new: &NodePlan) -> PlanUpdate {
    let mut update = PlanUpdate {
        modes: None,
        node_addresses: None,
        ..new.as_update()
    };
    for (name, set) in &old.peer_sets {
        if let Some(change) = update.peer_sets.entry(name.clone()).or_default() {
            change.removed = set
                .members
                .difference(&new.peer_sets[name].members)
                .copied()
                .collect();
        }
    }
    update
}

pub(super) fn selector() -> PeerSetName {
    PeerSetName {
        selector: "app=blocked".into(),
        port: PeerPort::Irrelevant,
    }
}

pub(super) fn selected() -> Peers {
    Peers::Only {
        cidrs: AddressSet::default(),
        sets: [selector()].into(),
    }
}

pub(super) fn tier(rules: impl IntoIterator<Item = (Action, Peers, Ports)>) -> Tier {
    let policy = Arc::new(ObjectName::new("shop", "policy"));
    let rules = rules
        .into_iter()
        .enumerate()
        .map(|(rule, (action, peers, ports))| {
            let origin = Origin {
                policy: policy.clone(),
                rule,
            };
            Arc::new(Rule {
                action,
                peers,
                ports,
                origin,
            })
        });
    Tier {
        kind: TierKind::NetworkPolicy,
        rules: rules.collect(),
        policies: vec![policy],
    }
}

fn tcp_port(port: u16) -> Ports {
    Ports::one(Protocol::Tcp, port..=port)
}

/// The pod is open, except that port 80 denies the `members` of [`selector`].
fn plan_that_denies(pod: &Host, members: &[IpAddr], synced: bool) -> NodePlan {
    let tiers = vec![tier([(Action::Deny, selected(), tcp_port(80))])];
    let mut plan = plan_with_ingress(
        pod,
        Filter {
            tiers,
            otherwise: DefaultAction::NoOpinion,
        },
    );
    let members = members.iter().copied().collect();
    plan.peer_sets.insert(selector(), PeerSet { synced, members });
    plan
}

fn join(members: &[IpAddr]) -> PlanUpdate {
    let change = MemberChange {
        synced: true,
        added: members.into(),
        removed: Vec::new(),
    };
    PlanUpdate {
        peer_sets: [(selector(), Some(change))].into(),
        ..PlanUpdate::default()
    }
}

#[test]
fn real_packets_get_the_evaluators_verdicts_on_random_plans_with_all_three_actions() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let mut hosts = BTreeMap::new();
    for (_, addresses) in LOCAL_PODS {
        let pod = network.pod_at(&addresses);
        hosts.extend(addresses.map(|address| (arbitrary::address(address), pod.clone())));
    }
    for address in POD_ADDRESSES.into_iter().chain(OUTSIDE_ADDRESSES) {
        hosts
            .entry(arbitrary::address(address))
            .or_insert_with(|| network.remote_at(&[address]));
    }
    let mut enforcer = enforce(&network, &NodePlan::default());
    let mut reader = kernel(network.node.netns());
    let mut previous = NodePlan::default();
    let mut verdicts = BTreeMap::<_, usize>::new();
    for (index, plan) in short_and_long_plans(10).into_iter().enumerate() {
        enforcer.apply(&update_between(&previous, &plan));
        converge(&mut enforcer);
        // Each plan gets a third of the probes, and the next plan another third.
        let expected: Vec<_> = plans::probes(&plan)
            .into_iter()
            .skip(index % 3)
            .step_by(3)
            .collect();
        let packet = |probe: &plans::Probe| Probe {
            client: hosts[&probe.source()].clone(),
            source: probe.source(),
            server: hosts[&probe.destination()].clone(),
            destination: probe.destination(),
            traffic: probe
                .port
                .map_or(Traffic::Ping, |(protocol, port)| Traffic::new(protocol, port)),
            via: None,
        };
        let packets: Vec<_> = expected.iter().map(packet).collect();
        for (probe, outcome) in expected.iter().zip(send(&packets)) {
            let wanted = if probe.is_delivered {
                Outcome::Answered
            } else {
                Outcome::Dropped
            };
            assert_eq!(outcome, wanted, "{probe:?}\n{}", Ruleset::of(&plan, &Ports::NONE));
            *verdicts.entry(format!("{:?}", probe.verdict)).or_default() += 1;
        }
        let fresh = TableState::from(&Ruleset::of(&plan, &Ports::NONE));
        assert_eq!(
            without_loopback_rules(reader.read().unwrap()).chains,
            fresh.chains
        );
        // A later probe must not pass as part of an earlier plan's flow.
        enforcer.delete_flows(&Vec::from_iter(plan.owners().into_keys()));
        previous = plan;
    }
    println!("probes by verdict: {verdicts:?}");
    assert!(
        verdicts.len() == 3 && verdicts.values().all(|count| *count > 100),
        "{verdicts:?}"
    );
    assert_eq!(enforcer.take_stats().failed_commits, 0);
}

#[test]
fn revalidation_and_explain_live_give_the_evaluators_verdicts_and_an_audit_drops_nothing() {
    for mut plan in short_and_long_plans(12) {
        let ruleset = Ruleset::of(&plan, &Ports::NONE);
        let state = TableState::from(&ruleset);
        plan.modes.flag = Mode::Audit;
        let audit = Ruleset::of(&plan, &Ports::NONE);
        for probe in plans::probes(&plan) {
            assert_eq!(
                ruleset.allows(&flow_of(&probe)),
                probe.is_delivered,
                "{probe:?}\n{ruleset}"
            );
            assert!(audit.allows(&flow_of(&probe)), "{probe:?}\n{audit}");
            let Some((protocol, port)) = probe.port else {
                continue;
            };
            let sides = Packet::new(probe.source(), probe.destination(), protocol, port).walk(&state, false);
            let allowed = sides[probe.direction]
                .as_ref()
                .is_none_or(|side| side.allowed.unwrap());
            assert_eq!(
                allowed,
                probe.verdict != plans::Verdict::Deny,
                "{probe:?}\n{ruleset}"
            );
        }
    }
}

#[test]
fn the_text_of_an_ordered_plan_loads_as_the_very_same_expressions() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("ordered-text")));
    for plan in short_and_long_plans(5) {
        let ruleset = Ruleset::of(&plan, &"53/udp,80,443".parse().unwrap());
        run_with_input(netns.command("nft").args(["-f", "-"]), &ruleset.to_string());
        let loaded = kernel(&netns).read().unwrap();
        assert_eq!(diff::difference(&loaded, &TableState::from(&ruleset)), []);
    }
}

#[test]
fn no_refused_set_or_chain_allows_what_the_full_plan_denies() {
    let mut refusals = 0;
    for plan in plans::sample_plans(15) {
        let full = Ruleset::of(&plan, &Ports::NONE);
        let denied: Vec<_> = plans::probes(&plan)
            .into_iter()
            .filter(|probe| !probe.is_delivered)
            .collect();
        let names = full.sets.keys().chain(full.chains.keys());
        for name in names.filter(|name| crate::enforcer::may_leave_out(name)) {
            let refused = [name.clone()].into();
            let degraded = Ruleset::build(&plan, &Ports::NONE, &RetainedPeers::default(), &refused);
            assert!(!degraded.incomplete.is_empty(), "{name}");
            for probe in &denied {
                assert!(
                    !degraded.allows(&flow_of(probe)),
                    "without {name}: {probe:?}\n{degraded}"
                );
            }
            refusals += 1;
        }
    }
    assert!(refusals > 100, "{refusals}");
}

#[test]
fn dividing_by_port_keeps_the_order_of_rules_with_different_actions() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let web = network.pod(1);
    let client = network.outside(1);
    let every = |step: usize, action| {
        (1..=200)
            .step_by(step)
            .map(move |port| (action, Peers::Any, tcp_port(port)))
    };
    let first = every(5, Action::Deny)
        .chain(every(4, Action::Pass))
        .chain(every(3, Action::Accept));
    let filter = Filter {
        tiers: vec![tier(first), tier(every(2, Action::Deny))],
        otherwise: DefaultAction::NoOpinion,
    };
    let plan = plan_with_ingress(&web, filter.clone());
    assert!(
        Ruleset::of(&plan, &Ports::NONE)
            .chains
            .keys()
            .any(|name| name.contains("_part"))
    );
    let _enforcer = enforce(&network, &plan);
    let probes: Vec<_> = (1..=201)
        .flat_map(|port| client.probes(&web, Traffic::Tcp(port)))
        .collect();
    for (probe, outcome) in probes.iter().zip(send(&probes)) {
        let decision = plan.evaluate(&filter, probe.source, Some((Protocol::Tcp, probe.traffic.port())));
        assert_eq!(outcome == Outcome::Dropped, decision.is_denied(), "{probe}");
    }
}

#[test]
fn a_deny_rule_is_counted_and_logged_and_in_an_audit_drops_nothing() {
    for (mode, outcome) in [
        (Mode::Enforce, Outcome::Dropped),
        (Mode::Audit, Outcome::Answered),
    ] {
        let network = require!(PodNetwork::new(Topology::Routed));
        let web = network.pod(1);
        let blocked = network.remote_pod(1);
        let mut plan = plan_that_denies(&web, blocked.addresses(), true);
        plan.modes.flag = mode;
        let mut enforcer = enforce(&network, &plan);
        let mut log = network.node.netns().enter(DenialLog::open).unwrap();
        assert_answered(&blocked.probes(&web, Traffic::Tcp(81)));
        assert_eq!(send(&blocked.probes(&web, Traffic::Tcp(80))), [outcome; 2]);

        let counted = enforcer.take_denied_packets(BTreeSet::new(), Instant::now());
        let [(counter, 2..)] = &counted[..] else {
            panic!("{counted:?}")
        };
        assert_eq!((counter.mode, counter.direction), (mode, Direction::Ingress));
        let logged = log.wait().unwrap().remove(0);
        assert_eq!((&logged.counter, &*logged.service), (counter, "80/tcp"));
    }
}

#[test]
fn a_peer_that_joins_a_deny_set_loses_its_flows_and_a_new_deny_rule_terminates_none() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let web = network.pod(1);
    let old_peer = network.remote_pod(1);
    let new_peer = network.remote_pod(2);
    let mut enforcer = enforce(&network, &plan_with_ingress(&web, Filter::default()));
    let older = open_flows(&old_peer, &web, 80);
    let plan = plan_that_denies(&web, old_peer.addresses(), true);
    enforcer.apply(&plan.as_update());
    converge(&mut enforcer);
    assert_dropped(&old_peer.probes(&web, Traffic::Tcp(80)));

    let escaped = open_flows(&new_peer, &web, 80);
    let allowed = open_flows(&new_peer, &web, 81);
    enforcer.apply(&join(new_peer.addresses()));
    converge(&mut enforcer);
    assert!(!escaped.iter().any(Flow::reaches_server));
    assert!(allowed.iter().chain(&older).all(Flow::reaches_server));
}

#[test]
fn an_unsynced_deny_set_denies_every_peer_unless_a_restart_finds_its_members() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let web = network.pod(1);
    let blocked = network.remote_pod(1);
    let friend = network.remote_pod(2);
    let unsynced = plan_that_denies(&web, &[], false);
    let mut enforcer = enforce(&network, &unsynced);
    assert_dropped(&friend.probes(&web, Traffic::Tcp(80)));
    assert_answered(&friend.probes(&web, Traffic::Tcp(81)));

    enforcer.apply(&join(blocked.addresses()));
    converge(&mut enforcer);
    assert_answered(&friend.probes(&web, Traffic::Tcp(80)));
    assert_dropped(&blocked.probes(&web, Traffic::Tcp(80)));

    let saved = RestoredPlan {
        plan: plan_that_denies(&web, blocked.addresses(), true),
        is_latest: true,
        is_written_alike: true,
    };
    let open = || Enforcer::open(Ports::NONE, Some(saved), Instant::now());
    let (mut restarted, _) = network.node.netns().enter(open).unwrap();
    restarted.apply(&unsynced.as_update());
    converge(&mut restarted);
    assert_eq!(restarted.take_stats().commits, 0);
}

/// Conntrack takes the server for the client if the server speaks first on a connection that it has not seen.
#[test]
fn the_reply_check_follows_pass_and_deny_on_connections_that_began_untracked() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let web = network.pod(1);
    let client = network.outside(1);
    let [passed, denied, denied_later] = [80, 81, 82].map(|port| {
        let probes = client.probes(&web, Traffic::Tcp(port));
        Flow::open_from(&probes[0], 40_000 + port)
    });
    let tiers = vec![
        tier([
            (Action::Pass, Peers::Any, tcp_port(80)),
            (Action::Pass, Peers::Any, tcp_port(82)),
            (Action::Deny, Peers::Any, Ports::Any),
        ]),
        tier([(Action::Deny, Peers::Any, tcp_port(82))]),
    ];
    let filter = Filter {
        tiers,
        otherwise: DefaultAction::NoOpinion,
    };
    let _enforcer = enforce(&network, &plan_with_ingress(&web, filter));
    assert!(passed.reaches_client());
    assert!(!denied.reaches_client() && !denied_later.reaches_client());
}
