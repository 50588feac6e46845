//! The chained plugin. The scenarios share one node, and each starts where the last one ends.

mod install;
mod runtime;

use std::fs;

use fairlead_testkit::hns::node::{ATTACHED_SHARING, CREATED};
use fairlead_testkit::hns::{Behaviour, Effect, Endpoint, Fault, Mark, Verb, pod_endpoint};
use fairlead_testkit::{TIMEOUT, require, tool, wait_until};
use serde_json::json;

use self::runtime::Sandbox;
use super::fixture::{Fixture, SharedSetup};
use super::objects::*;
use crate::cni::fixture::TRY_AGAIN;

const COMPILER: &str = "x86_64-w64-mingw32-gcc";
const BINDINGS: &str = "fairlead_cni_bindings";
/// The kubelet makes an Event of the plugin's error.
const HOW_TO_TURN_OFF: &str = "windows.cni.enabled=false";

#[test]
fn an_endpoint_has_its_acls_before_its_first_container_starts() {
    require!(tool(COMPILER));
    let mut fixture = Fixture::on(&require!(SharedSetup::with_api_server()));
    fixture.spec = fixture
        .spec
        .clone()
        .without("--cni-bin-dir")
        .without("--cni-conf-dir");
    fixture.apply([namespace("open", json!({})), allow_http("web")]);
    install::it_is_installed_by_default_even_over_a_running_plugin(&mut fixture);
    install::only_an_administrator_can_call_the_agent(&fixture);
    an_add_returns_once_hns_shows_the_acls(&mut fixture);
    an_endpoint_outside_the_namespace_is_found_by_its_address(&mut fixture);
    only_an_enforced_and_isolated_pod_is_held_for_hns(&mut fixture);
    a_killed_agent_stops_only_the_pods_that_need_it(&mut fixture);
    install::it_is_turned_off_and_then_uninstalled(&mut fixture);
}

fn an_add_returns_once_hns_shows_the_acls(fixture: &mut Fixture) {
    let remote = fixture.hns.add(Endpoint {
        remote: true,
        state: CREATED,
        namespace: None,
        ..pod_endpoint(&["198.18.2.7"], vec![])
    });
    let web = Sandbox::new(fixture, "web", "web", WEB);
    fixture.wait_for_metric(r#"fairlead_pods_watched{scope="local"}"#, 1);
    web.nic.assert(&["allow in 192.0.2.1 81/tcp"]);
    fixture
        .hns
        .set_faults([Fault::on(Verb::Modify, &web.nic.id, Effect::Hang)]);
    let mut add = web.spawn(fixture, "ADD");
    wait_until("the write to hang", TIMEOUT, || {
        web.nic.stalled(Verb::Modify) == 1
    });
    // Other pods start meanwhile.
    let others: Vec<_> = (0..3)
        .map(|n| Sandbox::new(fixture, &format!("web-{n}"), "web", &format!("198.18.3.{n}")))
        .collect();
    let adds: Vec<_> = others.iter().map(|other| other.spawn(fixture, "ADD")).collect();
    for (other, add) in others.iter().zip(adds) {
        other.assert_starts(fixture, add);
        other.nic.assert(&HTTP_ONLY);
    }
    assert_eq!(add.try_wait().unwrap(), None);

    fixture.hns.set_faults([]);
    web.assert_starts(fixture, add);
    web.nic.assert(&HTTP_ONLY);
    assert_eq!(
        fixture
            .hns
            .calls_since(Mark::START, |done| done.call.is(Verb::Open, &remote.id)),
        []
    );

    web.nic.edit(|endpoint| endpoint.state = ATTACHED_SHARING);
    fixture.apply([pod("web", &[WEB])]);
    web.nic.wait_for_reads(3);
    assert_eq!(web.nic.writes().len(), 1);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);

    assert!(others[0].run(fixture, "DEL").success);
    assert_eq!(fixture.agent().metric(BINDINGS), Some(3.0));
}

fn an_endpoint_outside_the_namespace_is_found_by_its_address(fixture: &mut Fixture) {
    let mut web = Sandbox::new(fixture, "by-address", "web", "198.18.1.10");
    web.nic.edit(|endpoint| endpoint.namespace = None);
    web.netns = "none".into();
    web.start(fixture);
    web.nic.assert(&HTTP_ONLY);
    web.nic.remove();
    assert!(web.run(fixture, "DEL").success);
}

fn only_an_enforced_and_isolated_pod_is_held_for_hns(fixture: &mut Fixture) {
    fixture.hns.set_behaviour(Behaviour {
        unattached_takes_no_write: true,
        ..Behaviour::default()
    });
    let held = Sandbox::new(fixture, "held", "web", "198.18.1.11");
    let refusal = held.run(fixture, "ADD");
    refusal.assert_error(TRY_AGAIN, "0x803B0034");
    refusal.assert_error(TRY_AGAIN, HOW_TO_TURN_OFF);
    Sandbox::new(fixture, "unselected", "other", "198.18.1.12").start(fixture);

    for mode in ["audit", "off", "enforce"] {
        let mut node = node("n1", &[NODE_IP]);
        node["metadata"]["labels"] = json!({"fairlead/mode": mode});
        fixture.apply([node]);
        fixture.wait_for_metric(&format!(r#"fairlead_policy_mode{{mode="{mode}"}}"#), 1);
        if mode != "enforce" {
            held.start(fixture);
        }
    }
    fixture.hns.set_behaviour(Behaviour::default());
    held.nic.wait_for(&HTTP_ONLY);
}

fn a_killed_agent_stops_only_the_pods_that_need_it(fixture: &mut Fixture) {
    let leaver = Sandbox::new(fixture, "leaver", "web", "198.18.1.20");
    leaver.start(fixture);
    let saved = |name: &str| fs::read_to_string(fixture.spec.state_dir().join(name)).unwrap_or_default();
    wait_until("the namespaces to be saved", TIMEOUT, || {
        saved("namespaces.json").contains("\"open\"")
    });
    let bindings = fixture.agent().metric(BINDINGS).unwrap() as usize;
    fixture.stop();

    let open = Sandbox::new(fixture, "open/api", "web", "198.18.1.21");
    open.start(fixture);
    let mut web = Sandbox::new(fixture, "waiting", "web", "198.18.1.22");
    web.run(fixture, "ADD").assert_error(TRY_AGAIN, HOW_TO_TURN_OFF);
    assert!(leaver.run(fixture, "DEL").success);

    web.wait_seconds = 120;
    let add = web.spawn(fixture, "ADD");
    fixture.start();
    web.assert_starts(fixture, add);
    web.nic.assert(&HTTP_ONLY);
    fixture.wait_for_metric(r#"fairlead_cni_bindings_ended_total{reason="del"}"#, 1);
    fixture.wait_for_metric(BINDINGS, bindings + 1);

    // Its Pod still reports no address, and no container has attached its endpoint.
    fixture.apply([allow("open/http", "web", cidr("192.0.2.0/24"), 80)]);
    open.nic.wait_for(&HTTP_ONLY);
}
