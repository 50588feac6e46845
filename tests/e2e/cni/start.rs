//! What is true when ADD returns. No pod here ever shows an address in its status.

use std::{fs, thread};

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};

use super::fixture::{EXEMPT, Fixture, TRY_AGAIN, http, metric, wait_metric};

#[test]
fn the_pods_rules_and_its_peers_sets_are_in_force() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let fixture = require!(Fixture::new(topology));
        let agent = fixture.start(&[("web-0", "web"), ("client-0", "client")]);
        let (web, web_call) = fixture.sandbox("c1", "web-0", 1);
        let (client, client_call) = fixture.sandbox("c2", "client-0", 2);
        let forbidden = [fixture.intrusion(&web), http(&web, &fixture.stranger)].concat();
        assert_answered(&forbidden);
        web_call.run("CHECK").assert_error(100, "no binding");

        web_call.add();
        assert_dropped(&forbidden);
        assert_dropped(&http(&client, &web));
        client_call.add();
        assert_answered(&http(&client, &web));
        web_call.succeeds("CHECK");
        assert_eq!(metric(&agent, r#"requests_total{command="add",result="ok"}"#), 2);
        assert_eq!(metric(&agent, "add_duration_seconds_count"), 2);

        client_call.succeeds("DEL");
        web_call.succeeds("CHECK");
        assert_dropped(&http(&client, &web));
    }
}

#[test]
fn many_pods_at_once_are_all_saved_before_their_replies() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let names: Vec<_> = (1..=8).map(|number| format!("web-{number}")).collect();
    let pods: Vec<_> = names.iter().map(|name| (name.as_str(), "web")).collect();
    let agent = fixture.start(&pods);
    let sandboxes: Vec<_> = names
        .iter()
        .zip(1..)
        .map(|(name, number)| fixture.sandbox(name, name, number))
        .collect();
    let forbidden: Vec<_> = sandboxes
        .iter()
        .flat_map(|(pod, _)| fixture.intrusion(pod))
        .collect();
    assert_answered(&forbidden);
    thread::scope(|scope| {
        for (_, call) in &sandboxes {
            scope.spawn(|| call.add());
        }
    });
    agent.kill();
    assert_dropped(&forbidden);

    // A plan drawn without them would open the pods, as none has an address in its status.
    let agent = fixture.start(&pods);
    assert_dropped(&forbidden);
    assert_eq!(metric(&agent, "bindings"), 8);
}

#[test]
fn an_unknown_pod_is_awaited_and_then_refused_unless_it_is_exempt() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let _agent = fixture.start(&[("client-0", "client")]);
    let (late, late_call) = fixture.sandbox("c1", "web-0", 1);
    let (_namesake, namesake_call) = fixture.sandbox("c2", "client-0", 2);
    let (client, client_call) = fixture.sandbox("c3", "client-0", 3);
    client_call.add();
    let exempt_call = client_call.env("CNI_CONTAINERID", "c4").pod(EXEMPT, "dns", "u4");
    thread::scope(|scope| {
        scope.spawn(|| late_call.add());
        scope.spawn(|| {
            namesake_call
                .pod("shop", "client-0", "newer")
                .run("ADD")
                .assert_error(TRY_AGAIN, "UID newer")
        });
        scope.spawn(|| {
            let answer = exempt_call.run("ADD");
            assert!(
                answer.success && answer.stderr.contains("knows no pod"),
                "{answer:?}"
            );
        });
        fixture.write_manifests(&[("client-0", "client"), ("web-0", "web")]);
    });
    assert_dropped(&fixture.intrusion(&late));
    // The exempt pod took the client's address, and not its rights.
    assert_dropped(&http(&client, &late));
}

#[test]
fn add_fails_while_the_binding_cannot_be_saved() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let _agent = fixture.start(&[("web-0", "web")]);
    let (_web, call) = fixture.sandbox("c1", "web-0", 1);
    let in_the_way = fixture.spec.state_dir().join("bindings.json");
    fs::create_dir(&in_the_way).unwrap();
    call.run("ADD")
        .assert_error(TRY_AGAIN, "bindings.json: Is a directory");
    fs::remove_dir(&in_the_way).unwrap();
    call.add();
    assert!(fs::read_to_string(in_the_way).unwrap().contains("uid-web-0"));
}

#[test]
fn a_stalled_agent_fails_the_add_and_does_not_act_on_it_later() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&[("web-0", "web")]);
    let (_web, call) = fixture.sandbox("c1", "web-0", 1);
    agent.signal(Signal::SIGSTOP);
    call.run("ADD").assert_error(TRY_AGAIN, "no answer within 5s");
    agent.signal(Signal::SIGCONT);
    wait_metric(&agent, r#"requests_total{command="add",result="refused"}"#, 1);
    assert_eq!(metric(&agent, "bindings"), 0);
    wait_until("the agent to take a new ADD", TIMEOUT, || call.run("ADD").success);
}
