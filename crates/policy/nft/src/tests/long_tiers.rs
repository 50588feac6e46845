//! Long cluster tiers: what namespaces share of them, what a packet costs, and their listed form.

use std::net::IpAddr;
use std::time::Instant;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::ObjectName;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, Endpoint, PeerSetName, Peers, TierKind};
use fairlead_model::ports::Protocol;
use fairlead_testkit::arbitrary::plans;
use fairlead_testkit::pods::{Host, PodNetwork, Topology, Traffic, assert_answered, assert_dropped};

use super::members::{SERVER, peer};
use super::ordered::{flow_of, selected, selector, tier, update_between};
use super::packets::enforce;
use super::tiers::{cluster_tier, lengthened, on, plan_with, short_and_long_plans};
use super::*;
use crate::ruleset::{End, Match, Statement, parent_chain, tier_of_chain};

/// Puts a pod like the plan's first in another namespace.
fn add_pod(plan: &mut NodePlan, namespace: &str, addresses: &[IpAddr]) {
    let pod = Endpoint {
        pod: ObjectName::new(namespace, "web"),
        addresses: addresses.iter().copied().collect(),
        ..plan.endpoints[&Uid::new("web")].clone()
    };
    plan.endpoints.insert(Uid::new(namespace), pod);
}

/// Each rule has a pod and an address of its own. A third are for every port, a third for 80 to 90 or for 80, and
/// the rest for a port of their own.
fn plan_with_mixed_rules(netns: &Netns, rules: u32) -> NodePlan {
    let name = |rule: u32| PeerSetName {
        selector: rule.to_string().into(),
        ..selector()
    };
    let rule = |rule: u32| {
        let action = [Action::Accept, Action::Deny, Action::Pass][rule as usize % 3];
        let peers = Peers::Only {
            cidrs: [peer(rules + rule)].into_iter().collect(),
            sets: [name(rule)].into(),
        };
        let ports = match rule / 3 % 6 {
            0 | 1 => "all".into(),
            2 => "80-90".into(),
            3 => "80".into(),
            _ => (1000 + rule).to_string(),
        };
        (action, peers, ports.parse().unwrap())
    };
    let admin = cluster_tier(TierKind::Admin, (0..rules).map(rule));
    let mut plan = plan_with(&Host::new(netns, [SERVER]), Direction::Ingress, vec![admin]);
    for rule in 0..rules {
        let members = [peer(rule)].into();
        let synced = true;
        plan.peer_sets.insert(name(rule), PeerSet { synced, members });
    }
    plan
}

/// Returns the ruleset in which every long tier is listed, since the kernel has refused something.
fn listed(plan: &NodePlan, refused: &str) -> Ruleset {
    let refused = [refused.into()].into();
    Ruleset::build(plan, &Ports::NONE, &RetainedPeers::default(), &refused)
}

#[test]
fn a_further_namespace_adds_a_few_rules_to_a_long_tier_and_the_last_takes_it_away() {
    let netns = require!(Netns::new("shared-tier"));
    let one = plan_with_mixed_rules(&netns, 600);
    let mut many = one.clone();
    for number in 0..10 {
        add_pod(&mut many, &format!("tenant-{number}"), &[peer(5000 + number)]);
    }
    let rules = |ruleset: Ruleset| -> usize { ruleset.chains.values().map(|chain| chain.rules.len()).sum() };
    let resolved = |plan| rules(Ruleset::of(plan, &Ports::NONE));
    assert!(resolved(&many) - resolved(&one) <= 10 * 20);
    assert!(rules(listed(&many, "other")) - rules(listed(&one, "other")) <= 10 * 20);

    let mut table = table(kernel(&netns), &NodePlan::default());
    commits(&mut table);
    let without = |pods: Vec<&Uid>| PlanUpdate {
        endpoints: pods.into_iter().map(|uid| (uid.clone(), None)).collect(),
        ..PlanUpdate::default()
    };
    for update in [
        update_between(&NodePlan::default(), &many),
        without(many.endpoints.keys().skip(1).collect()),
        without(many.endpoints.keys().take(1).collect()),
    ] {
        table.apply(&update);
        commits(&mut table);
        let fresh = TableState::from(&Ruleset::of(&table.plan, &Ports::NONE));
        assert!(kernel(&netns).read().map(without_loopback_rules) == Ok(fresh));
    }
}

/// Every version that is kept has a reference to the tier's first rule.
#[test]
fn edits_of_a_long_tier_leave_no_earlier_version_to_evaluate() {
    // The longer tier is loaded in steps.
    for rules in [60, 2100] {
        let netns = require!(Netns::new("tier-versions"));
        let deny = |port: u16| (Action::Deny, selected(), Ports::one(Protocol::Tcp, port..=port));
        let mut admin = cluster_tier(TierKind::Admin, (0..rules).map(|_| deny(1)));
        let mut table = table(kernel(&netns), &NodePlan::default());
        commits(&mut table);
        let mut references = BTreeSet::new();
        for port in 2..6 {
            admin.rules.extend(tier([deny(port), deny(port + 100)]).rules);
            let pod = Host::new(&netns, [SERVER]);
            let mut plan = plan_with(&pod, Direction::Ingress, vec![admin.clone()]);
            plan.peer_sets.entry(selector()).or_default().synced = true;
            table.apply(&update_between(&NodePlan::default(), &plan));
            commits(&mut table);
            references.insert(Arc::strong_count(&admin.rules[0]));
        }
        assert_eq!(references.len(), 1, "{references:?}");
    }
}

#[test]
fn namespaces_that_share_a_tier_keep_their_own_counters_and_modes() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let [enforced, audited] = [1, 2].map(|number| network.pod(number));
    let admin = |rules: [_; 1]| vec![lengthened(cluster_tier(TierKind::Admin, rules))];
    let mut plan = plan_with(&enforced, Direction::Egress, admin([on("80-81", Action::Deny)]));
    let ingress = plan_with(&enforced, Direction::Ingress, admin([on("81", Action::Deny)]));
    for (pod, other) in plan.endpoints.values_mut().zip(ingress.endpoints.values()) {
        Arc::make_mut(&mut pod.profile).ingress = other.profile.ingress.clone();
    }
    add_pod(&mut plan, "trial", audited.addresses());
    plan.modes.flag = Mode::Audit;
    plan.modes.audit_namespaces = ["trial".into()].into();
    let mut enforcer = enforce(&network, &plan);

    // The packet reaches the other pod's ingress rules with the tag of its audited egress denial.
    assert_answered(&audited.probes(&enforced, Traffic::Tcp(80)));
    assert_answered(&enforced.probes(&audited, Traffic::Tcp(82)));
    assert_dropped(&enforced.probes(&audited, Traffic::Tcp(80)));
    let counts = enforcer.take_denied_packets(BTreeSet::new(), Instant::now());
    let counted = counts.iter().filter(|(_, packets)| *packets > 0);
    let counted = Vec::from_iter(counted.map(|(counter, _)| counter.chain()));
    assert_eq!(counted, ["denied_out_shop", "audit_out_trial"]);
    assert_dropped(&audited.probes(&enforced, Traffic::Tcp(81)));
}

#[test]
fn a_peer_that_no_rule_has_takes_two_lookups_in_each_of_three_classes() {
    fn lookups(ruleset: &Ruleset, chain: &str) -> usize {
        let mut count = 0;
        for rule in &ruleset.chains[chain].rules {
            let holds = rule.matches.iter().all(|condition| match condition {
                Match::Protocol(protocol) => *protocol == Protocol::Tcp,
                Match::PortRange(End::Destination, ports) => ports.contains(&80),
                other => {
                    count += usize::from(matches!(other, Match::Address(..)));
                    false
                }
            });
            match &rule.statement {
                Statement::Jump(next) if holds => count += lookups(ruleset, next),
                Statement::Goto(next) if holds && tier_of_chain(next).is_some() => {
                    return count + lookups(ruleset, next);
                }
                _ => {}
            }
        }
        count
    }
    let netns = require!(Netns::new("tier-lookups"));
    let ruleset = Ruleset::of(&plan_with_mixed_rules(&netns, 180), &Ports::NONE);
    let pod = ruleset.chain_of(&Uid::new("web"), Direction::Ingress).unwrap();
    assert_eq!(lookups(&ruleset, &format!("{pod}_admin1")), 6);
}

#[test]
fn a_listed_tier_gives_the_evaluators_verdicts_and_no_refusal_opens_it() {
    let mut refusals = 0;
    for plan in short_and_long_plans(5).split_off(5) {
        let whole = listed(&plan, "other");
        assert!(whole.resolved.is_empty() && whole.incomplete.is_empty());
        let (allowed, denied): (Vec<_>, Vec<_>) = plans::probes(&plan)
            .into_iter()
            .partition(|probe| probe.is_delivered);
        assert!(allowed.iter().all(|probe| whole.allows(&flow_of(probe))));
        assert!(!denied.iter().any(|probe| whole.allows(&flow_of(probe))));
        let names = whole.sets.keys().map(|name| &**name);
        let names = names.chain(whole.chains.keys().map(|name| parent_chain(name)));
        for name in BTreeSet::from_iter(names.filter(|name| crate::enforcer::may_leave_out(name))) {
            let degraded = listed(&plan, name);
            assert!(!degraded.incomplete.is_empty(), "{name}");
            assert!(
                !denied.iter().any(|probe| degraded.allows(&flow_of(probe))),
                "{name}"
            );
            refusals += 1;
        }
    }
    assert!(refusals > 30, "{refusals}");
}

#[test]
fn a_deny_in_a_part_of_a_listed_tier_comes_before_a_later_accept() {
    let netns = require!(Netns::new("listed-parts"));
    let denials = (1..=60).map(|port| on(&(2 * port).to_string(), Action::Deny));
    let admin = cluster_tier(TierKind::Admin, denials.chain([on("all", Action::Accept)]));
    let plan = plan_with(&Host::new(&netns, [SERVER]), Direction::Ingress, vec![admin]);
    let state = TableState::from(&listed(&plan, "other"));
    assert!(kernel(&netns).commit(&diff::replacement(&state)).is_ok());
    for port in 1..=120 {
        let sides = Packet::new(peer(1), SERVER, Protocol::Tcp, port).walk(&state, false);
        let verdict = sides.ingress.unwrap();
        assert_eq!(verdict.allowed, Some(port % 2 == 1));
        assert_eq!(verdict.by.contains("_part"), port % 2 == 0, "{}", verdict.by);
    }
}
