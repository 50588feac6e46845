//! No degraded plan allows what the full plan denies, and the obvious shortcuts do.

use std::collections::BTreeSet;
use std::sync::Arc;

use fairlead_model::plan::{
    Action, DefaultAction, Filter, NodePlan, PeerPort, PeerSetName, Peers, Rule, Tier,
};
use fairlead_model::ports::{PortSet, Ports, Protocol};
use fairlead_testkit::arbitrary::plans::{self, Verdict};
use fairlead_testkit::arbitrary::{self, POD_ADDRESSES, address};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::{TestError, TestRunner};

use crate::{Unenforceable, fail_closed};

type Degrade = fn(&Filter, &dyn Fn(&Rule) -> Option<Unenforceable>) -> Filter;

/// A full plan, and what the agent does not know about it.
#[derive(Clone, Debug)]
struct Case {
    full: NodePlan,
    unsynced_selectors: BTreeSet<Arc<str>>,
    /// The unsynced sets lack these members.
    unseen_pods: Vec<&'static str>,
    /// The positions in each tier of the rules that are unreadable or refused.
    unusable: Vec<usize>,
}

fn case() -> impl Strategy<Value = Case> {
    let unseen_pods = subsequence(&POD_ADDRESSES[..], 0..=POD_ADDRESSES.len());
    (
        plans::plan(),
        vec(any::<bool>(), 5),
        unseen_pods,
        vec(0..4_usize, 0..2),
    )
        .prop_map(|(full, is_unsynced, unseen_pods, unusable)| {
            let unsynced = full
                .peer_sets
                .keys()
                .zip(is_unsynced)
                .filter(|(_, is_unsynced)| *is_unsynced);
            Case {
                unsynced_selectors: unsynced.map(|(name, _)| name.selector.clone()).collect(),
                full,
                unseen_pods,
                unusable,
            }
        })
}

impl Case {
    fn is_unsynced(&self, name: &PeerSetName) -> bool {
        self.unsynced_selectors.contains(&name.selector)
    }

    fn doubt(&self, rule: &Rule) -> Option<Unenforceable> {
        if self.unusable.contains(&rule.origin.rule) {
            Some(Unenforceable::Unusable)
        } else if rule.peers.sets().any(|name| self.is_unsynced(name)) {
            Some(Unenforceable::MissingPeers)
        } else {
            None
        }
    }

    /// Returns the plan that the agent would install.
    fn degraded(&self, degrade: Degrade) -> NodePlan {
        let mut plan = self.full.clone();
        for (_, set) in plan
            .peer_sets
            .iter_mut()
            .filter(|(name, _)| self.is_unsynced(name))
        {
            set.members
                .retain(|member| !self.unseen_pods.iter().any(|pod| address(pod) == *member));
        }
        for endpoint in plan.endpoints.values_mut() {
            let profile = Arc::make_mut(&mut endpoint.profile);
            for filter in [&mut profile.ingress, &mut profile.egress] {
                let known = map_rules(filter, |rule| Some(self.as_known(rule)));
                *filter = degrade(&known, &|rule| self.doubt(rule));
            }
        }
        plan
    }

    /// The agent has seen no pod that gives an unsynced named port the number 81.
    fn as_known(&self, rule: &Rule) -> Rule {
        let is_unseen = |name: &&PeerSetName| name.port == PeerPort::Number(81) && self.is_unsynced(name);
        let Some(name) = rule.peers.sets().find(is_unseen) else {
            return rule.clone();
        };
        let unknown = PeerSetName {
            port: PeerPort::Unknown,
            ..name.clone()
        };
        Rule {
            peers: Peers::Only {
                cidrs: Default::default(),
                sets: [unknown].into(),
            },
            ports: Ports::one(Protocol::Tcp, PortSet::EVERY_PORT),
            ..rule.clone()
        }
    }
}

fn map_rules(filter: &Filter, map: impl Fn(&Rule) -> Option<Rule>) -> Filter {
    let tiers = filter.tiers.iter().map(|tier| Tier {
        kind: tier.kind,
        policies: tier.policies.clone(),
        rules: tier
            .rules
            .iter()
            .filter_map(|rule| map(rule))
            .map(Arc::new)
            .collect(),
    });
    Filter {
        tiers: tiers.collect(),
        otherwise: filter.otherwise,
    }
}

/// Searches the seeded cases for a connection that the degraded plan treats more openly than the full one.
fn find_opening(degrade: Degrade, max_shrink_iters: u32) -> Option<TestError<Case>> {
    // An Accept is more open than no opinion, because it overrides another program's default deny.
    let openness = |verdict| match verdict {
        Verdict::Deny => 0,
        Verdict::NoOpinion => 1,
        Verdict::Accept => 2,
    };
    let config = ProptestConfig {
        max_shrink_iters,
        ..arbitrary::seeded(300)
    };
    TestRunner::new(config)
        .run(&case(), |case| {
            let degraded = plans::probes(&case.degraded(degrade));
            for (full, degraded) in plans::probes(&case.full).iter().zip(degraded) {
                prop_assert!(
                    openness(degraded.verdict) <= openness(full.verdict),
                    "opened: {full:?}"
                );
            }
            Ok(())
        })
        .err()
}

#[track_caller]
fn assert_opens_something(degrade: Degrade) {
    let result = find_opening(degrade, 0);
    assert!(
        matches!(&result, Some(TestError::Fail(reason, _)) if reason.message().starts_with("opened")),
        "{result:?}"
    );
}

#[test]
fn no_degraded_plan_allows_what_the_full_plan_denies() {
    let opening = find_opening(|filter, doubt| fail_closed(filter, doubt), 1000);
    assert!(opening.is_none(), "{opening:?}");
}

#[test]
fn leaving_a_doubtful_rule_out_opens_traffic() {
    assert_opens_something(|filter, doubt| {
        map_rules(filter, |rule| doubt(rule).is_none().then(|| rule.clone()))
    });
}

#[test]
fn taking_an_unsynced_set_as_complete_opens_traffic() {
    assert_opens_something(|filter, doubt| {
        fail_closed(filter, |rule| {
            doubt(rule).filter(|doubt| *doubt == Unenforceable::Unusable)
        })
    });
}

#[test]
fn widening_a_doubtful_pass_opens_traffic() {
    assert_opens_something(|filter, doubt| {
        let is_pass = |rule: &Rule| rule.action == Action::Pass;
        let widened = map_rules(filter, |rule| {
            let mut rule = rule.clone();
            if is_pass(&rule) && doubt(&rule).is_some() {
                rule.peers = Peers::Any;
            }
            Some(rule)
        });
        fail_closed(&widened, |rule| doubt(rule).filter(|_| !is_pass(rule)))
    });
}

/// Denying everything would also open nothing, so this shows that the pass closes no more than it must.
#[test]
fn missing_peers_close_only_the_ports_of_deny_and_pass_rules() {
    for plan in plans::sample_plans(50) {
        for probe in plans::probes(&plan).iter().step_by(7) {
            let filter = &plan.endpoints[&probe.pod].profile[probe.direction];
            assert_eq!(fail_closed(filter, |_| None), *filter);
            let has_port = |rule: &Rule| match probe.port {
                Some((protocol, port)) => rule.ports.contains(protocol, port),
                None => rule.ports == Ports::Any,
            };
            if !filter
                .rules()
                .any(|rule| rule.action != Action::Accept && has_port(rule))
            {
                let degraded = fail_closed(filter, |_| Some(Unenforceable::MissingPeers));
                assert_eq!(
                    Verdict::from(plan.evaluate(&degraded, probe.peer, probe.port)),
                    probe.verdict
                );
            }
        }
    }
}

#[test]
fn a_filter_that_denies_anything_once_degraded_counts_as_isolating() {
    let mut without_default_deny = 0;
    for plan in plans::sample_plans(50) {
        for endpoint in plan.endpoints.values() {
            for (_, filter) in endpoint.profile.iter() {
                let degraded = fail_closed(filter, |_| Some(Unenforceable::Unusable));
                let denies = degraded.evaluate(|_| true).is_denied();
                assert_eq!(filter.can_deny(), denies);
                assert!(!denies || endpoint.profile.is_isolated());
                without_default_deny += usize::from(denies && filter.otherwise == DefaultAction::NoOpinion);
            }
        }
    }
    assert!(without_default_deny > 0);
}
