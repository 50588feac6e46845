use std::collections::BTreeSet;
use std::sync::Arc;

use fairlead_model::plan::{
    Action, DefaultAction, Endpoint, Filter, MemberChange, NodePlan, PeerPort, PeerSet, PeerSetName, Peers,
    PlanUpdate, Rule, Tier, TierKind,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{PortSet, Ports, Protocol};
use fairlead_model::{ObjectName, Uid};
use fairlead_testkit::arbitrary::address;
use fairlead_testkit::arbitrary::plans::{self, Probe, Verdict};

use crate::{RetainedPeers, Revocations, RuleGroup, Service, merge_rules, selector_digest};

const LOCAL: &str = "198.18.1.7";
const REMOTE: &str = "198.18.2.7";

fn group_matches(group: &RuleGroup, plan: &NodePlan, probe: &Probe) -> bool {
    let has_port = |service: &Service| match (service, probe.port) {
        (None, _) => true,
        (Some((protocol, ports)), Some(port)) => *protocol == port.0 && ports.contains(port.1),
        (Some(_), None) => false,
    };
    let is_member = |name| plan.peer_sets[name].members.contains(&probe.peer);
    group.any_peer.iter().any(has_port)
        || group
            .cidrs
            .iter()
            .any(|(service, cidrs)| has_port(service) && cidrs.contains(probe.peer))
        || group
            .peer_sets
            .iter()
            .any(|(name, service)| has_port(service) && is_member(name))
}

#[test]
fn merged_rules_give_the_verdicts_of_the_plan() {
    for plan in plans::sample_plans(60) {
        for probe in plans::probes(&plan).iter().step_by(3) {
            let filter = &plan.endpoints[&probe.pod].profile[probe.direction];
            let action = merge_rules(filter)
                .iter()
                .filter_map(|tier| tier.iter().find(|group| group_matches(group, &plan, probe)))
                .map(|group| group.action)
                .find(|action| *action != Action::Pass);
            let verdict = match (action, filter.otherwise) {
                (Some(Action::Accept), _) => Verdict::Accept,
                (None, DefaultAction::NoOpinion) => Verdict::NoOpinion,
                _ => Verdict::Deny,
            };
            assert_eq!(verdict, probe.verdict, "{probe:?} in {filter:?}");
        }
    }
}

#[test]
fn the_order_and_number_of_rules_with_one_action_do_not_show() {
    for plan in plans::sample_plans(60) {
        for endpoint in plan.endpoints.values() {
            let mut filter = endpoint.profile.ingress.clone();
            for tier in &mut filter.tiers {
                let groups = tier.rules.chunk_by(|first, second| first.action == second.action);
                tier.rules = groups
                    .flat_map(|rules| rules.iter().rev().chain(rules))
                    .cloned()
                    .collect();
            }
            assert_eq!(merge_rules(&filter), merge_rules(&endpoint.profile.ingress));
        }
    }
}

fn set(port: PeerPort) -> PeerSetName {
    PeerSetName {
        selector: "clients".into(),
        port,
    }
}

fn change(synced: bool, added: &[&str], removed: &[&str]) -> Option<MemberChange> {
    Some(MemberChange {
        synced,
        added: added.iter().copied().map(address).collect(),
        removed: removed.iter().copied().map(address).collect(),
    })
}

fn local_pod() -> Endpoint {
    Endpoint {
        pod: ObjectName::new("shop", "client"),
        addresses: [address(LOCAL)].into(),
        links: BTreeSet::new(),
        node_local_dns: Default::default(),
        profile: Arc::default(),
    }
}

/// A checkpoint with one local pod and one peer set.
fn saved(port: PeerPort, synced: bool, members: &[&str]) -> RetainedPeers {
    let members = members.iter().copied().map(address).collect();
    RetainedPeers::from_saved(&NodePlan {
        peer_sets: [(set(port), PeerSet { synced, members })].into(),
        endpoints: [(Uid::new("client"), local_pod())].into(),
        ..NodePlan::default()
    })
}

struct Restarted {
    retained: RetainedPeers,
    plan: NodePlan,
}

impl Restarted {
    /// The first live plan has these unsynced sets, with their known members.
    fn new(mut retained: RetainedPeers, sets: &[(PeerPort, &[&str])]) -> Self {
        let mut plan = NodePlan::default();
        let first = PlanUpdate {
            peer_sets: sets
                .iter()
                .map(|(port, known)| (set(*port), change(false, known, &[])))
                .collect(),
            endpoints: [(Uid::new("client"), Some(local_pod()))].into(),
            ..PlanUpdate::default()
        };
        retained.apply(&mut plan, &first);
        Self { retained, plan }
    }

    fn change_set(&mut self, port: PeerPort, change: Option<MemberChange>) -> Revocations {
        let update = PlanUpdate {
            peer_sets: [(set(port), change)].into(),
            ..PlanUpdate::default()
        };
        self.retained.apply(&mut self.plan, &update)
    }

    #[track_caller]
    fn assert_members(&self, port: PeerPort, expected: &[&str]) {
        let members: BTreeSet<_> = self.retained.members(&self.plan, &set(port)).collect();
        assert_eq!(members, expected.iter().copied().map(address).collect());
        for peer in [LOCAL, REMOTE] {
            assert_eq!(
                self.retained.is_member(&self.plan, &set(port), address(peer)),
                expected.contains(&peer)
            );
        }
    }
}

#[test]
fn a_set_keeps_its_saved_members_until_it_is_synced() {
    let port = PeerPort::Irrelevant;
    let mut node = Restarted::new(saved(port, true, &[LOCAL, REMOTE]), &[(port, &[LOCAL])]);
    node.assert_members(port, &[LOCAL, REMOTE]);
    let revocations = node.change_set(port, change(true, &[], &[]));
    node.assert_members(port, &[LOCAL]);
    assert_eq!(revocations.stale_members, [address(REMOTE)].into());
    assert!(node.retained.is_empty());
}

#[test]
fn installed_members_replace_saved_ones() {
    let port = PeerPort::Irrelevant;
    let mut retained = saved(port, true, &[LOCAL]);
    retained.adopt(
        selector_digest(&set(port)),
        [(port, [address(REMOTE)].into())].into(),
    );
    Restarted::new(retained, &[(port, &[])]).assert_members(port, &[REMOTE]);
}

#[test]
fn a_relabelled_local_member_is_dropped_even_if_its_named_port_set_is_removed() {
    let port = PeerPort::Number(80);
    for update in [change(false, &[], &[LOCAL]), None] {
        let sets: [(_, &[&str]); 2] = [(port, &[LOCAL]), (PeerPort::Unknown, &[])];
        let mut node = Restarted::new(saved(port, true, &[LOCAL, REMOTE]), &sets);
        assert!(node.change_set(port, update).affects_unsynced_sets);
        node.assert_members(port, &[REMOTE]);
        assert_eq!(node.retained.revoked(), [address(LOCAL)].into_iter().collect());
    }
}

#[test]
fn a_membership_does_not_pass_to_the_next_pod_at_an_address() {
    let port = PeerPort::Irrelevant;
    let mut node = Restarted::new(saved(port, true, &[LOCAL, REMOTE]), &[(port, &[])]);
    node.assert_members(port, &[LOCAL, REMOTE]);
    let update = PlanUpdate {
        endpoints: [(Uid::new("client"), None), (Uid::new("next"), Some(local_pod()))].into(),
        ..PlanUpdate::default()
    };
    assert!(node.retained.apply(&mut node.plan, &update).affects_unsynced_sets);
    node.assert_members(port, &[REMOTE]);
    assert!(node.retained.revoked().contains(address(LOCAL)));
}

#[test]
fn an_unsynced_set_is_in_doubt_unless_an_earlier_run_had_its_members() {
    let port = PeerPort::Irrelevant;
    let installed = |mut retained: RetainedPeers, members: &[&str]| {
        let members = members.iter().copied().map(address).collect();
        retained.adopt(selector_digest(&set(port)), [(port, members)].into());
        retained
    };
    for (retained, expected) in [
        (RetainedPeers::default(), true),
        (saved(port, true, &[REMOTE]), false),
        (saved(port, true, &[]), false),
        (saved(port, false, &[LOCAL]), true),
        (installed(saved(port, true, &[]), &[REMOTE]), false),
        (installed(RetainedPeers::default(), &[LOCAL]), true),
        (installed(RetainedPeers::default(), &[]), true),
        (installed(saved(port, false, &[LOCAL]), &[LOCAL]), true),
    ] {
        let mut node = Restarted::new(retained, &[(port, &[LOCAL])]);
        assert_eq!(
            node.retained.is_in_doubt(&node.plan, &set(port)),
            expected,
            "{:?}",
            node.retained
        );
        node.change_set(port, change(true, &[], &[]));
        assert!(!node.retained.is_in_doubt(&node.plan, &set(port)));
    }
}

#[test]
fn a_rule_for_unknown_port_numbers_gets_the_retained_numbers_or_fails_closed() {
    let rule = |action, port: Option<PeerPort>, ports: Ports| Rule {
        action,
        peers: port.map_or(Peers::Any, |port| Peers::Only {
            cidrs: Default::default(),
            sets: [set(port)].into(),
        }),
        ports,
        origin: Origin {
            policy: Arc::new(ObjectName::new("shop", "p")),
            rule: 0,
        },
    };
    let all_tcp = || Ports::one(Protocol::Tcp, PortSet::EVERY_PORT);
    for action in [Action::Accept, Action::Deny, Action::Pass] {
        let filter = Filter {
            tiers: vec![Tier {
                kind: TierKind::NetworkPolicy,
                policies: Vec::new(),
                rules: vec![Arc::new(rule(action, Some(PeerPort::Unknown), all_tcp()))],
            }],
            otherwise: DefaultAction::NoOpinion,
        };
        let degrade = |retained, is_refused| {
            let node = Restarted::new(retained, &[(PeerPort::Unknown, &[])]);
            let degraded = node.retained.degrade(&node.plan, &filter, |_| is_refused);
            degraded.rules().cloned().collect::<Vec<_>>()
        };
        let denial = |ports| match action {
            Action::Accept => Vec::new(),
            Action::Deny | Action::Pass => vec![rule(Action::Deny, None, ports)],
        };
        let port = PeerPort::Number(80);
        let numbered = rule(action, Some(port), Ports::one(Protocol::Tcp, 80..=80));
        assert_eq!(degrade(saved(port, true, &[REMOTE]), false), [numbered]);
        assert_eq!(degrade(RetainedPeers::default(), false), denial(all_tcp()));
        assert_eq!(degrade(saved(port, true, &[REMOTE]), true), denial(Ports::Any));
    }
}
