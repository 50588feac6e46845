use fairlead_model::{ObjectName, Uid};

use super::Platform::{Linux, Windows};
use super::Presence::{Absent, Settled, Terminating, Young};
use super::*;

const ACTIVE: Evidence = Evidence::Seen(Rules::Active);
const IDLE: Evidence = Evidence::Seen(Rules::Idle);
const MISSING: Evidence = Evidence::Seen(Rules::Missing);
const GRACE: Duration = Duration::from_secs(30);
const RESYNC: Duration = Duration::from_secs(5);

fn sight(presence: Presence, evidence: Evidence) -> Sight {
    Sight {
        presence,
        evidence,
        has_isolated_pods: true,
        isolation_changed: false,
    }
}

/// Each step is a second, what is seen then, and what must follow.
#[track_caller]
fn replay(platform: Platform, stood_by: Option<bool>, steps: &[(u64, Sight, Npm)]) {
    let (mut standby, start) = (Standby::new(platform, GRACE, RESYNC, stood_by), Instant::now());
    for (second, sight, expected) in steps {
        assert_eq!(
            standby.step(*sight, start + Duration::from_secs(*second)),
            *expected,
            "at {second} s"
        );
    }
}

#[test]
fn with_no_history_only_a_settled_npm_gets_the_node() {
    for platform in [Linux, Windows] {
        for (presence, expected) in [
            (Absent, Npm::Away),
            (Terminating, Npm::Starting),
            (Young, Npm::Starting),
            (Settled, Npm::Enforcing),
        ] {
            replay(platform, None, &[(0, sight(presence, ACTIVE), expected)]);
        }
    }
}

#[test]
fn we_step_back_only_for_rules_that_are_seen_for_a_minute() {
    for platform in [Linux, Windows] {
        for evidence in [IDLE, MISSING, Evidence::Awaited, Evidence::Unreadable] {
            let steps = [
                (0, sight(Settled, ACTIVE), Npm::Starting),
                (99, sight(Settled, evidence), Npm::Starting),
                (100, sight(Settled, ACTIVE), Npm::Starting),
                (159, sight(Settled, ACTIVE), Npm::Starting),
                (160, sight(Settled, ACTIVE), Npm::Enforcing),
            ];
            replay(platform, Some(false), &steps);
        }
        let nothing_to_protect = Sight {
            has_isolated_pods: false,
            ..sight(Settled, IDLE)
        };
        replay(platform, Some(false), &[(0, nothing_to_protect, Npm::Enforcing)]);
    }
    replay(Linux, None, &[(0, sight(Settled, IDLE), Npm::Starting)]);
    replay(Windows, None, &[(0, sight(Settled, IDLE), Npm::Enforcing)]);
}

#[test]
fn a_rolling_update_is_sat_out_on_linux_and_covered_on_windows() {
    let update = [
        (0, Terminating, ACTIVE),
        (5, Absent, ACTIVE),
        (28, Young, IDLE),
        (29, Young, ACTIVE),
    ];
    let steps = |young| {
        let expected = |presence| if presence == Young { young } else { Npm::Enforcing };
        let steps = update
            .into_iter()
            .chain([(89, Settled, ACTIVE), (500, Absent, ACTIVE)]);
        Vec::from_iter(steps.map(|(second, pod, rules)| (second, sight(pod, rules), expected(pod))))
    };
    replay(Linux, Some(true), &steps(Npm::Enforcing));
    replay(Windows, Some(true), &steps(Npm::Starting));
}

#[test]
fn no_doubt_lasts() {
    for (first, last, limit, then) in [
        (sight(Absent, ACTIVE), sight(Absent, ACTIVE), 30, Npm::Away),
        (sight(Absent, ACTIVE), sight(Young, ACTIVE), 90, Npm::Starting),
        (sight(Young, IDLE), sight(Young, IDLE), 30, Npm::Starting),
        (sight(Young, ACTIVE), sight(Absent, ACTIVE), 30, Npm::Away),
        (
            sight(Settled, IDLE),
            sight(Settled, Evidence::Unreadable),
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
    let (with, without) = (sight(Settled, ACTIVE), sight(Settled, IDLE));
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
    let no_pod = Sight {
        has_isolated_pods: false,
        ..without
    };
    let steps = [(0, with), (1, no_pod), (2, without), (500, without)];
    replay(
        Windows,
        Some(true),
        &steps.map(|(second, sight)| (second, sight, Npm::Enforcing)),
    );
}

#[test]
fn an_open_pod_gets_no_grace() {
    let changed = |presence| Sight {
        isolation_changed: true,
        ..sight(presence, ACTIVE)
    };
    for (sight, expected) in [
        (changed(Absent), Npm::Away),
        (changed(Terminating), Npm::Starting),
        (changed(Young), Npm::Enforcing),
        (sight(Absent, IDLE), Npm::Away),
        (sight(Settled, MISSING), Npm::Starting),
    ] {
        replay(Linux, Some(true), &[(0, sight, expected)]);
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
    let young = Pod {
        running_since: Some(941),
        ..npm.clone()
    };
    let presence = |platform, pods: &[&Pod]| {
        Standby::new(platform, GRACE, RESYNC, None)
            .presence(pods.iter().copied(), UNIX_EPOCH + Duration::from_secs(1000))
    };
    assert_eq!(
        [presence(Linux, &[&npm]), presence(Windows, &[&npm])],
        [Settled, Young]
    );
    assert_eq!(presence(Linux, &[&young, &npm]), Young);
    assert_eq!(
        presence(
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
        assert_eq!(presence(Linux, &[&other]), Absent, "{other:?}");
    }
}
