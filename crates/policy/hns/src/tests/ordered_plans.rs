//! The ACLs for plans with Accept, Deny and Pass rules give the verdicts of `Filter::evaluate`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use fairlead_model::address::{AddressSet, parse_cidr};
use fairlead_model::plan::{
    Action, DefaultAction, Filter, NodePlan, PeerSet, Peers, Profile, Rule, Tier, TierKind,
};
use fairlead_model::policy::{ByDirection, Direction, Origin};
use fairlead_model::ports::Ports;
use fairlead_model::{ObjectName, Uid};
use fairlead_testkit::arbitrary::plans::{self, LOCAL_PODS, Probe, Verdict};
use fairlead_testkit::arbitrary::{self, NODE_ADDRESSES};
use fairlead_testkit::hns::{self as model, ParsedEndpoint, Policy, presets};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::{compile_with, create, read, write};
use crate::acl::{Acl, Acls, Purpose};
use crate::compile::compile;
use crate::degrade::{self, Feature, Step};
use crate::evaluator::Evaluator;
use crate::initial_acls::{self, RejectionCache};
use crate::merge;

/// An endpoint's other ACLs, and whether they allow the traffic on which policy has no opinion.
fn other_acls() -> impl Strategy<Value = (Vec<Policy>, bool)> {
    select(vec![
        (presets::bare(), true),
        (presets::aks(), true),
        (presets::calico(), true),
        ([presets::aks(), presets::default_deny()].concat(), false),
    ])
}

/// One local pod of a plan, with the probes that its own filter decides.
struct Pod<'a> {
    profile: &'a Profile,
    addresses: [&'static str; 2],
    probes: Vec<Probe>,
}

fn pods(plan: &NodePlan) -> [Pod<'_>; 2] {
    let probes = plans::probes(plan);
    LOCAL_PODS.map(|(name, addresses)| {
        let uid = Uid::new(name);
        Pod {
            profile: &plan.endpoints[&uid].profile,
            addresses,
            probes: probes.iter().filter(|probe| probe.pod == uid).cloned().collect(),
        }
    })
}

impl Pod<'_> {
    fn compile(&self, plan: &NodePlan, others: &[Policy]) -> Acls {
        compile_with(
            plan,
            self.profile,
            &Acls::new(),
            &merge::allows_by_default(&read(others)),
        )
    }

    /// Returns each probe, and whether an endpoint with these policies allows it.
    fn run_probes(&self, policies: Vec<Policy>) -> impl Iterator<Item = (&Probe, bool)> {
        let endpoint = ParsedEndpoint::new(&model::pod_endpoint(&self.addresses, policies)).unwrap();
        self.probes.iter().map(move |probe| {
            let direction = match probe.direction {
                Direction::Ingress => "in",
                Direction::Egress => "out",
            };
            let service = match probe.port {
                Some((protocol, port)) => format!("{port}/{}", protocol.name().to_lowercase()),
                None => "icmp".into(),
            };
            let packet = format!("{direction} {} {service}", probe.peer);
            let verdict = endpoint.evaluate(&packet.parse().unwrap()).unwrap();
            assert_ne!(verdict, model::Verdict::Unmatched, "{probe:?}");
            (probe, verdict == model::Verdict::Allowed)
        })
    }

    #[track_caller]
    fn assert_allows_no_more(&self, policies: Vec<Policy>, allows_by_default: bool) {
        for (probe, is_allowed) in self.run_probes(policies) {
            assert!(!is_allowed || should_allow(probe, allows_by_default), "{probe:?}");
        }
    }
}

fn should_allow(probe: &Probe, allows_by_default: bool) -> bool {
    match probe.verdict {
        Verdict::Accept => true,
        Verdict::Deny => false,
        Verdict::NoOpinion => allows_by_default,
    }
}

proptest! {
    #![proptest_config(arbitrary::seeded(50))]

    #[test]
    fn acls_give_the_verdicts_of_the_plan(plan in plans::plan(), (others, allows_by_default) in other_acls()) {
        for pod in pods(&plan) {
            let compiled = pod.compile(&plan, &others);
            let policies = write(&compiled, &others);

            let mut endpoint = read(&policies);
            let wanted = merge::with_fallback(&pod.compile(&plan, &policies), &endpoint);
            assert!(merge::is_in_force(&wanted, &endpoint), "a second round must write nothing");

            let stored = model::pod_endpoint(&pod.addresses, policies.clone());
            for node in NODE_ADDRESSES.iter().filter(|_| pod.profile.ingress.can_deny()) {
                let packet = format!("in {node} 80/tcp").parse().unwrap();
                assert_eq!(model::evaluate(&stored, &packet), Ok(model::Verdict::Allowed));
            }

            endpoint.identity.addresses = pod.addresses.map(arbitrary::address).into();
            let evaluator = Evaluator(vec![endpoint]);
            for (index, (probe, is_allowed)) in pod.run_probes(policies).enumerate() {
                assert_eq!(is_allowed, should_allow(probe, allows_by_default), "{probe:?} {compiled:#?}");
                // `explain --live` parses each ACL for each packet, which is too slow for all of them.
                if let Some((protocol, port)) = probe.port && index % 7 == 0 {
                    let live = evaluator.connection(probe.source(), probe.destination(), protocol, port);
                    assert_eq!(live[probe.direction].as_ref().unwrap().allowed, Some(is_allowed), "{probe:?}");
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(arbitrary::seeded(30))]

    #[test]
    fn no_degraded_step_allows_what_the_plan_denies(
        plan in plans::plan(),
        earlier_plan in plans::plan(),
        (others, allows_by_default) in other_acls(),
        suspects in subsequence(&Feature::ALL[..], 1..=3),
    ) {
        for (pod, earlier) in pods(&plan).into_iter().zip(earlier_plan.endpoints.values()) {
            let wanted = pod.compile(&plan, &others);
            let without_suspects = Step::Without(suspects.iter().copied().collect()).payload(&wanted, &Acls::new());
            assert!(without_suspects.iter().all(|acl| suspects.iter().all(|feature| !feature.is_used_by(acl))));
            let outdated = compile(&earlier_plan, &earlier.profile, &Ports::NONE);
            for payload in [
                without_suspects,
                Step::BlocksOnly { keeps_allows: true }.payload(&wanted, &wanted),
                Step::BlocksOnly { keeps_allows: true }.payload(&wanted, &outdated),
                Step::BlocksOnly { keeps_allows: false }.payload(&wanted, &outdated),
            ] {
                pod.assert_allows_no_more(write(&payload, &others), allows_by_default);
            }
        }
    }

    #[test]
    fn initial_acls_allow_what_the_plan_accepts_and_nothing_that_it_denies(
        plan in plans::plan(),
        (conflist, allows_by_default) in other_acls(),
        suspects in subsequence(&Feature::ALL[..], 0..=2),
    ) {
        for pod in pods(&plan) {
            let compiled = compile_with(&plan, pod.profile, &Acls::new(), &ByDirection::from_fn(|_| false));
            let wanted = initial_acls::with_fallback(compiled);
            for (probe, is_allowed) in pod.run_probes(create(&wanted, &conflist)) {
                if probe.verdict != Verdict::NoOpinion || !allows_by_default {
                    assert_eq!(is_allowed, probe.verdict == Verdict::Accept, "{probe:?}");
                }
            }

            let mut rejections = RejectionCache::default();
            rejections.record(&Step::Without(suspects.iter().copied().collect()), &[], Instant::now());
            let without_suspects = initial_acls::within_limits(&wanted, &rejections);
            let blocks: Vec<_> = wanted.iter().filter(|acl| acl.purpose == Purpose::Deny).cloned().collect();
            rejections.record(&Step::BlocksOnly { keeps_allows: true }, &blocks, Instant::now());
            let without_blocks = initial_acls::within_limits(&wanted, &rejections);
            for payload in [without_suspects, without_blocks, degrade::blocks_only(&wanted)] {
                pod.assert_allows_no_more(create(&payload, &conflist), allows_by_default);
            }
        }
    }

    #[test]
    fn unsynced_peer_sets_allow_nothing_that_the_synced_plan_denies(plan in plans::plan()) {
        let mut unsynced = plan.clone();
        for set in unsynced.peer_sets.values_mut() {
            *set = PeerSet::default();
        }
        for pod in pods(&plan) {
            let others = presets::aks();
            pod.assert_allows_no_more(write(&pod.compile(&unsynced, &others), &others), true);
        }
    }
}

pub(super) fn rule(action: Action, cidrs: AddressSet, ports: &str) -> Arc<Rule> {
    Arc::new(Rule {
        action,
        peers: Peers::Only {
            cidrs,
            sets: BTreeSet::new(),
        },
        ports: ports.parse().unwrap(),
        origin: Origin {
            policy: Arc::new(ObjectName::new("default", "policy")),
            rule: 0,
        },
    })
}

pub(super) fn cidr(text: &str) -> AddressSet {
    AddressSet::from_iter(parse_cidr(text))
}

fn compile_ingress(rules: Vec<Arc<Rule>>, otherwise: DefaultAction) -> Acls {
    let tiers = vec![Tier {
        kind: TierKind::NetworkPolicy,
        policies: Vec::new(),
        rules,
    }];
    let profile = Profile {
        ingress: Filter { tiers, otherwise },
        ..Profile::default()
    };
    compile(&NodePlan::default(), &profile, &Ports::NONE)
}

fn with_priority(acl: &Acl) -> String {
    format!("{} {acl}", acl.purpose.priority().unwrap())
}

#[test]
fn denied_ports_come_before_the_allows_and_denied_addresses_after_them() {
    let rules = vec![
        rule(Action::Deny, cidr("192.0.2.0/25"), "22"),
        rule(Action::Accept, cidr("192.0.2.0/24"), "all"),
        rule(Action::Accept, cidr("203.0.113.0/24"), "53/udp"),
        rule(Action::Deny, cidr("203.0.113.0/24"), "all"),
    ];
    let acls = compile_ingress(rules, DefaultAction::NoOpinion);
    assert_eq!(
        acls.iter().map(with_priority).collect::<Vec<_>>(),
        [
            "2907 Block In protocol 6 ports 22 peers 192.0.2.0/25",
            "2910 Allow In peers 192.0.2.0/24",
            "2910 Allow In protocol 17 ports 53 peers 203.0.113.0/24",
            "2999 Block In peers 203.0.113.0/24",
        ]
    );
}

#[test]
fn a_deny_with_no_peers_writes_no_block() {
    let rules = vec![rule(Action::Deny, AddressSet::default(), "all")];
    assert_eq!(compile_ingress(rules, DefaultAction::NoOpinion), Acls::new());
}

#[test]
fn scattered_denied_addresses_are_blocked_and_the_allow_stays_wide() {
    let denied: AddressSet = (0..3)
        .flat_map(|n| parse_cidr(&format!("198.18.{n}.7/32")))
        .collect();
    let rules = vec![
        rule(Action::Deny, denied, "all"),
        rule(Action::Accept, cidr("198.18.0.0/15"), "80"),
    ];
    let acls = compile_ingress(rules, DefaultAction::Deny);
    assert_eq!(
        acls.iter().map(with_priority).collect::<Vec<_>>(),
        [
            "2907 Block In peers 198.18.0.7/32,198.18.1.7/32,198.18.2.7/32",
            "2910 Allow In protocol 6 ports 80 peers 198.18.0.0/15",
            "2999 Block In",
        ]
    );
}
