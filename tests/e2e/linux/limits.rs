//! A tenant whose policy is past its namespace's limits, on a real API server.

use std::process::Command;

use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped};
use fairlead_testkit::{ApiServer, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::first_packet::cni_add;
use super::fixture::{FAIRLEAD, Fixture, tcp, wait_for_all};
use super::objects::*;

const OVER_LIMIT: &str = "fairlead_policies_over_limit";

/// Lets anyone reach `web` on port 80, and on as many other ports, each by a rule of its own.
fn large(rules: u16) -> Value {
    let ports = (10_000..).take(rules.into()).chain([80]);
    let rules = ports.map(|port| json!({"ports": [{"port": port}]}));
    ingress("tenant/large", "web", rules.collect())
}

#[test]
fn a_policy_past_the_limits_isolates_is_reported_everywhere_and_holds_up_no_other_namespace() {
    let fixture = require!(Fixture::routed());
    let api = require!(ApiServer::start(fixture.netns()));
    let [web, newcomer] = [1, 2].map(|number| fixture.pod(number));
    let client = fixture.outside(1);
    api.create_namespace("tenant", &[]);
    api.apply(&local("tenant/web", &web));
    let spec = fixture.spec.clone().kubeconfig(api.kubeconfig());
    let agent = spec.start();
    agent.wait_ready();
    assert_answered(&[tcp(&client, &web, 80), tcp(&client, &newcomer, 80)].concat());

    api.apply(&large(5000));
    wait_for_all(&tcp(&client, &web, 80), Outcome::Dropped);
    api.apply(&allow("tenant/small", "web", cidr("203.0.113.0/24"), 81));
    wait_for_all(&tcp(&client, &web, 81)[..1], Outcome::Answered);
    api.apply(&deny_all());
    wait_until("the agent to have every policy", TIMEOUT, || {
        agent.metric("fairlead_policies") == Some(3.0)
    });
    cni_add(
        &spec,
        &agent,
        &api.create_pod("default/newcomer", "n1", &[], &[]),
        &newcomer,
    );
    assert_dropped(&tcp(&client, &newcomer, 80));
    assert!(agent.is_ready());
    assert_eq!(agent.metric(OVER_LIMIT), Some(1.0));
    wait_until("the policy's Event", TIMEOUT, || {
        let events = api.list("/api/v1/events");
        (events.iter())
            .any(|event| event["reason"] == "PolicyOverLimit" && event["involvedObject"]["name"] == "large")
    });

    let run = |command: &mut Command| {
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    };
    wait_until("status to name the policy", TIMEOUT, || {
        let (code, text) = run(Command::new(FAIRLEAD)
            .args(["status", "--state-dir"])
            .arg(spec.state_dir()));
        code == 1 && text.contains("degraded") && text.contains("the policy tenant/large allows nothing")
    });
    let ask = |arguments: &str| {
        let mut command = fixture.netns().command(FAIRLEAD);
        run(command
            .args(arguments.split(' '))
            .arg("--kubeconfig")
            .arg(api.kubeconfig()))
    };
    let explain = "explain --from 203.0.113.1 --to tenant/web --port 80";
    for (arguments, expected_code, words) in [
        ("check", 1, "error[over-limit]: NetworkPolicy tenant/large"),
        (explain, 1, "tenant/large, which allows nothing"),
        ("matrix -n tenant", 0, "TCP 81"),
    ] {
        let (code, text) = ask(arguments);
        assert!(
            code == expected_code && text.contains(words) && text.contains("5000 rules"),
            "{text}"
        );
        assert!(!text.contains("TCP 80"), "{text}");
    }

    api.apply(&large(10));
    wait_for_all(&tcp(&client, &web, 80), Outcome::Answered);
    wait_until("the alarm to end", TIMEOUT, || {
        agent.metric(OVER_LIMIT) == Some(0.0)
    });
    assert_eq!((ask("check").0, ask(explain).0), (0, 0));
}
