//! Starting, stopping and starting again, with saved state that is good, damaged or too new.

use std::fs;
use std::path::PathBuf;

use fairlead_testkit::hns::{Effect, Fault, Nic, Verb, presets};
use fairlead_testkit::{Signal, TIMEOUT, wait_until, write_then_rename};
use serde_json::{Value, json};

use super::fixture::Fixture;
use super::objects::*;

const STATE_ERRORS: &str = "fairlead_state_errors_total";
const CLIENT_IS_ALLOWED: &str = "allow in 198.18.2.7 443/tcp";

super::on_manifests!(
    ctrl_c_is_a_clean_exit_even_while_a_call_hangs,
    a_second_copy_is_refused_until_the_first_is_killed,
    saved_state_is_enforced_with_no_api_server,
    damaged_state_is_set_aside_and_removes_no_rule,
    state_from_a_newer_version_is_refused_and_left_untouched,
    a_broken_manifest_leaves_the_rules_as_they_were,
);

fn ctrl_c_is_a_clean_exit_even_while_a_call_hangs(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    let db = fixture.run_pod("db", &[DB]);
    fixture
        .hns
        .set_faults([Fault::on(Verb::Modify, &db.id, Effect::Hang)]);
    fixture.apply([allow_http("db")]);
    wait_until("the write to hang", TIMEOUT, || db.stalled(Verb::Modify) == 1);

    // Wine turns SIGINT into a console's Ctrl-C.
    fixture.agent().signal(Signal::SIGINT);
    assert_eq!(fixture.agent().wait_exit().code(), Some(0));
    fixture.stop();
    web.assert(&HTTP_ONLY);
    assert_eq!(web.writes().len(), 1);
}

fn a_second_copy_is_refused_until_the_first_is_killed(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    let second = fixture.spec.start();
    assert_eq!(second.wait_exit().code(), Some(2));
    assert!(second.output().contains("lock"), "{}", second.output());
    assert!(fixture.agent().is_ready());

    fixture.start();
    fixture.agent().wait_ready();
    assert_eq!(web.writes().len(), 1);
}

fn saved_state_is_enforced_with_no_api_server(mut fixture: Fixture) {
    let unselected = fixture.run_pod("db", &[DB]);
    let web = converge(&mut fixture);
    start_with_no_api_server(&mut fixture);
    web.wait_for_reads(5);
    assert_eq!(web.writes().len(), 1, "a restart changes nothing");
    web.assert(&[CLIENT_IS_ALLOWED]);
    web.edit(|endpoint| endpoint.policies = presets::aks());
    web.wait_for(&HTTP_ONLY);

    // A reboot makes every endpoint anew.
    fixture.stop();
    web.remove();
    unselected.remove();
    fixture.start();
    let [web, unselected] = [WEB, DB].map(|address| fixture.hns.attach(&[address], presets::aks()));
    web.wait_for(&[&HTTP_ONLY[..], &[NODE_IS_ALLOWED]].concat());
    web.wait_for_reads(3);
    assert_eq!((web.writes().len(), unselected.writes().len()), (1, 0));
    assert_eq!(fixture.agent().get("/healthz").status, 200);
}

fn damaged_state_is_set_aside_and_removes_no_rule(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    let with_manifests = fixture.spec.clone();
    let good = fs::read(state_file(&fixture)).unwrap();
    for damaged in [vec![0; good.len()], good[..good.len() / 2].to_vec(), vec![]] {
        fixture.stop();
        fs::write(state_file(&fixture), &damaged).unwrap();
        start_with_no_api_server(&mut fixture);
        fixture.wait_for_metric(STATE_ERRORS, 1);
        fixture.agent().wait_for_log(&["policy.json"]);
        let files = fs::read_dir(fixture.spec.state_dir())
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut renamed = files.filter(|path| path.to_string_lossy().contains("policy.json."));
        assert!(renamed.any(|path| fs::read(path).unwrap() == damaged));
        assert!(!fixture.agent().is_ready());
    }

    fixture.spec = with_manifests;
    fixture.start();
    fixture.agent().wait_ready();
    wait_until("the state to be saved anew", TIMEOUT, || has_saved(&fixture, WEB));
    web.wait_for_reads(3);
    assert_eq!(web.writes().len(), 1);
}

fn state_from_a_newer_version_is_refused_and_left_untouched(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    fixture.stop();
    let mut state: Value = serde_json::from_slice(&fs::read(state_file(&fixture)).unwrap()).unwrap();
    state["version"] = json!(state["version"].as_u64().unwrap() + 1);
    fs::write(state_file(&fixture), state.to_string()).unwrap();

    fixture.apply([allow("more", "web", cidr("192.0.2.0/24"), 81)]);
    fixture.start();
    fixture.wait_for_some(STATE_ERRORS);
    fixture.agent().wait_for_log(&["policy.json", "version"]);
    web.wait_for(&["allow in 192.0.2.1 81/tcp", "block in 192.0.2.1 82/tcp"]);
    fixture.agent().signal(Signal::SIGINT);
    fixture.agent().wait_exit();
    fixture.stop();
    assert_eq!(
        fs::read_to_string(state_file(&fixture)).unwrap(),
        state.to_string()
    );
}

fn a_broken_manifest_leaves_the_rules_as_they_were(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    write_then_rename(fixture.manifests(), "kind: [NetworkPolicy\n");
    fixture.agent().wait_for_log(&["objects.yaml:1:"]);
    web.wait_for_reads(3);
    assert_eq!(web.writes().len(), 1);

    fixture.apply([allow("more", "web", cidr("192.0.2.0/24"), 81)]);
    web.wait_for(&["allow in 192.0.2.1 81/tcp", "block in 192.0.2.1 82/tcp"]);
}

/// Isolates one pod, with a CIDR and a pod as peers, and waits until that is in force and saved.
pub fn converge(fixture: &mut Fixture) -> Nic {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web"), allow("clients", "web", pods("client"), 443)]);
    fixture.apply([remote_pod("client", "client", &["198.18.2.7"])]);
    fixture.start();
    fixture.agent().wait_ready();
    web.assert(&[&HTTP_ONLY[..], &[CLIENT_IS_ALLOWED]].concat());
    wait_until("the state to be saved", TIMEOUT, || has_saved(fixture, WEB));
    web
}

/// Nothing listens at this address in the test's namespace.
pub fn start_with_no_api_server(fixture: &mut Fixture) {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "down",
        "clusters": [{"name": "down", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
        "users": [{"name": "down", "user": {"token": "unused"}}],
        "contexts": [{"name": "down", "context": {"cluster": "down", "user": "down"}}],
    });
    fixture.spec = fixture.spec_with_kubeconfig(&kubeconfig.to_string());
    fixture.start();
    fixture.wait_for_some("fairlead_source_errors_total");
}

fn has_saved(fixture: &Fixture, address: &str) -> bool {
    fs::read_to_string(state_file(fixture)).is_ok_and(|state| state.contains(address))
}

pub fn state_file(fixture: &Fixture) -> PathBuf {
    fixture.spec.state_dir().join("policy.json")
}
