use fairlead_model::{ObjectName, Uid};

use super::Platform::{Linux, Windows};
use super::PodState::{Absent, JustStarted, Running, Terminating};
use super::*;

const ACTIVE: RuleState = RuleState::Known(Rules::Active);
const EMPTY: RuleState = RuleState::Known(Rules::Empty);
const MISSING: RuleState = RuleState::Known(Rules::Missing);
const GRACE: Duration = Duration::from_secs(30);
const RESYNC: Duration = Duration::from_secs(5);

fn observation(pod_state: PodState, rule_state: RuleState) -> Observation {
    Observation {
        pod_state,
        rule_state,
        has_isolated_pods: true,
        isolation_changed: false,
        has_cluster_policies: false,
    }
}

/// Each step is a second, what is seen then, and what must follow.
#[track_caller]
fn replay(platform: Platform, stood_by: Option<bool>, steps: &[(u64, Observation, Npm)]) {
    let mut standby = Standby::new(platform, GRACE, RESYNC, stood_by);
    let start = Instant::now();
    for (second, observation, expected) in steps {
        assert_eq!(
            standby.step(*observation, start + Duration::from_secs(*second)),
            *expected,
            "at {second} s"
        );
    }
}

#[test]
fn with_no_saved_state_we_stand_by_only_for_an_npm_that_has_finished_starting() {
    for platform in [Linux, Windows] {
        for (pod_state, expected) in [
            (Absent, Npm::Absent),
            (Terminating, Npm::Starting),
            (JustStarted, Npm::Starting),
            (Running, Npm::Enforcing),
        ] {
            replay(platform, None, &[(0, observation(pod_state, ACTIVE), expected)]);
        }
    }
}

#[test]
fn we_stand_by_only_after_rules_are_active_for_a_minute() {
    for platform in [Linux, Windows] {
        for rule_state in [EMPTY, MISSING, RuleState::NotReadYet, RuleState::Unreadable] {
            let steps = [
                (0, observation(Running, ACTIVE), Npm::Starting),
                (99, observation(Running, rule_state), Npm::Starting),
                (100, observation(Running, ACTIVE), Npm::Starting),
                (159, observation(Running, ACTIVE), Npm::Starting),
                (160, observation(Running, ACTIVE), Npm::Enforcing),
            ];
            replay(platform, Some(false), &steps);
        }
        let nothing_to_protect = Observation {
            has_isolated_pods: false,
            ..observation(Running, EMPTY)
        };
        replay(platform, Some(false), &[(0, nothing_to_protect, Npm::Enforcing)]);
    }
    replay(Linux, None, &[(0, observation(Running, EMPTY), Npm::Starting)]);
    replay(Windows, None, &[(0, observation(Running, EMPTY), Npm::Enforcing)]);
}

#[test]
fn a_rolling_update_causes_a_takeover_on_windows_but_not_on_linux() {
    let update = [
        (0, Terminating, ACTIVE),
        (5, Absent, ACTIVE),
        (28, JustStarted, EMPTY),
        (29, JustStarted, ACTIVE),
    ];
    let steps = |just_started| {
        let expected = |pod_state| {
            if pod_state == JustStarted {
                just_started
            } else {
                Npm::Enforcing
            }
        };
        let steps = update
            .into_iter()
            .chain([(89, Running, ACTIVE), (500, Absent, ACTIVE)]);
        Vec::from_iter(steps.map(|(second, pod, rules)| (second, observation(pod, rules), expected(pod))))
    };
    replay(Linux, Some(true), &steps(Npm::Enforcing));
    replay(Windows, Some(true), &steps(Npm::Starting));
}

#[test]
fn every_grace_period_ends_in_a_takeover() {
    for (first, last, limit, then) in [
        (
            observation(Absent, ACTIVE),
            observation(Absent, ACTIVE),
            30,
            Npm::Absent,
        ),
        (
            observation(Absent, ACTIVE),
            observation(JustStarted, ACTIVE),
            90,
            Npm::Starting,
        ),
        (
            observation(JustStarted, EMPTY),
            observation(JustStarted, EMPTY),
            30,
            Npm::Starting,
        ),
        (
            observation(JustStarted, ACTIVE),
            observation(Absent, ACTIVE),
            30,
            Npm::Absent,
        ),
        (
            observation(Running, EMPTY),
            observation(Running, RuleState::Unreadable),
            30,
            Npm::Starting,
        ),
    ] {
        replay(
            Linux,
            Some(true),
            &[
                (0, first, Npm::Enforcing),
                (limit - 1, last, Npm::Enforcing),
                (limit, last, then),
            ],
        );
    }
}

#[test]
fn on_windows_the_loss_of_every_acl_ends_the_stand_by() {
    let with = observation(Running, ACTIVE);
    let without = observation(Running, EMPTY);
    let lost = [
        (1, without, Npm::Enforcing),
        (30, without, Npm::Enforcing),
        (31, without, Npm::Starting),
    ];
    replay(
        Windows,
        Some(true),
        &[&[(0, with, Npm::Enforcing)], &lost[..]].concat(),
    );

    // They went with their pod, and NPM drops the policy of the next.
    let no_pod = Observation {
        has_isolated_pods: false,
        ..without
    };
    let steps = [(0, with), (1, no_pod), (2, without), (500, without)];
    replay(
        Windows,
        Some(true),
        &steps.map(|(second, observation)| (second, observation, Npm::Enforcing)),
    );
}

#[test]
fn an_open_pod_gets_no_grace() {
    let changed = |pod_state| Observation {
        isolation_changed: true,
        ..observation(pod_state, ACTIVE)
    };
    for (observation, expected) in [
        (changed(Absent), Npm::Absent),
        (changed(Terminating), Npm::Starting),
        (changed(JustStarted), Npm::Enforcing),
        (observation(Absent, EMPTY), Npm::Absent),
        (observation(Running, MISSING), Npm::Starting),
    ] {
        replay(Linux, Some(true), &[(0, observation, expected)]);
    }
}

#[test]
fn only_npms_own_running_pod_is_present_under_either_label() {
    for app in ["azure-npm", "azure-npm-win"] {
        assert_only_npm_is_present(app);
    }
}

fn assert_only_npm_is_present(app: &str) {
    let labels = [("k8s-app", app)].into_iter().collect();
    let planned = Pod::planned(Uid::new("u"), ObjectName::new("kube-system", "npm"), labels);
    let npm = Pod {
        host_network: true,
        running_since: Some(940),
        ..planned
    };
    let just_started = Pod {
        running_since: Some(941),
        ..npm.clone()
    };
    let pod_state = |platform, pods: &[&Pod]| {
        Standby::new(platform, GRACE, RESYNC, None)
            .pod_state(pods.iter().copied(), UNIX_EPOCH + Duration::from_secs(1000))
    };
    assert_eq!(
        [pod_state(Linux, &[&npm]), pod_state(Windows, &[&npm])],
        [Running, JustStarted]
    );
    assert_eq!(pod_state(Linux, &[&just_started, &npm]), JustStarted);
    assert_eq!(
        pod_state(
            Linux,
            &[&Pod {
                lifecycle: Lifecycle::Terminating,
                ..npm.clone()
            }]
        ),
        Terminating
    );
    for other in [
        Pod {
            name: ObjectName::new("tenant", "npm"),
            ..npm.clone()
        },
        Pod {
            host_network: false,
            ..npm.clone()
        },
        Pod {
            labels: Default::default(),
            ..npm.clone()
        },
        Pod {
            lifecycle: Lifecycle::Finished,
            ..npm.clone()
        },
        Pod {
            running_since: None,
            ..npm.clone()
        },
    ] {
        assert_eq!(pod_state(Linux, &[&other]), Absent, "{other:?}");
    }
}

#[test]
fn a_cluster_policy_ends_the_stand_by_on_linux_only() {
    let without = observation(Running, ACTIVE);
    let with = Observation {
        has_cluster_policies: true,
        ..without
    };
    for stood_by in [None, Some(true), Some(false)] {
        let steps = [
            (0, with, Npm::Starting),
            (500, with, Npm::Starting),
            (501, without, Npm::Enforcing),
        ];
        replay(Linux, stood_by, &steps);
    }
    replay(Windows, None, &[(0, with, Npm::Enforcing)]);
}
