//! Audit and off, through the Node's label and through the flag.

use std::fs;

use fairlead_testkit::hns::{AZURE_NETWORK, Network, presets};
use fairlead_testkit::{TIMEOUT, wait_until};

use super::fixture::Fixture;
use super::lifecycle::{converge, start_with_no_api_server, state_file};
use super::objects::*;

pub const OPEN: [&str; 2] = ["allow in 192.0.2.1 81/tcp", "allow in 198.51.100.1 80/tcp"];
const AUDIT_LINE: &str = "would write these ACLs";

super::on_manifests!(
    the_label_switches_a_running_agent_and_only_enforcing_touches_npm,
    off_needs_no_api_server_as_a_flag_or_as_a_saved_label,
    a_saved_label_that_may_be_out_of_date_removes_no_acl,
);

fn the_label_switches_a_running_agent_and_only_enforcing_touches_npm(mut fixture: Fixture) {
    fixture.hns.put_network(Network {
        policies: presets::npm_sets(),
        ..fixture.hns.network(AZURE_NETWORK)
    });
    let npms = [
        presets::bare(),
        presets::npm_base_rules(),
        presets::npm_rules(NODE_IP),
    ]
    .concat();
    let web = fixture.hns.attach(&[WEB], npms.clone());
    let db = fixture.run_pod("db", &[DB]);
    fixture.apply([pod("web", &[WEB]), for_all(allow_http("any"))]);
    fixture.flag("--mode", "audit");
    fixture.start();
    fixture.agent().wait_ready();
    fixture.agent().wait_for_log(&[
        AUDIT_LINE,
        "default/web",
        "Allow In protocol 6 ports 80 peers 192.0.2.0/24",
    ]);
    web.wait_for_reads(5);
    assert_eq!(
        fixture.agent().output().matches(AUDIT_LINE).count(),
        2,
        "one line for each pod"
    );
    assert_eq!(
        (web.policies(), web.writes().len(), db.writes().len()),
        (npms, 0, 0)
    );
    assert_eq!(fixture.hns.network(AZURE_NETWORK).policies, presets::npm_sets());
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);

    label(&mut fixture, "enforce");
    web.wait_for(&HTTP_ONLY);
    db.wait_for(&HTTP_ONLY);
    wait_until("NPM's sets to go", TIMEOUT, || {
        fixture.hns.network(AZURE_NETWORK).policies.is_empty()
    });

    label(&mut fixture, "off");
    web.wait_for(&OPEN);
    db.wait_for(&OPEN);
    db.wait_for_reads(3);
    assert_eq!(
        (db.policies(), db.writes().len(), web.writes().len()),
        (presets::aks(), 2, 2)
    );
}

fn off_needs_no_api_server_as_a_flag_or_as_a_saved_label(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    let with_manifests = fixture.spec.clone();
    start_with_no_api_server(&mut fixture);
    let with_no_api_server = fixture.spec.clone();
    fixture.flag("--mode", "off");
    fixture.start();
    web.wait_for(&OPEN);
    assert_eq!((web.policies(), web.writes().len()), (presets::aks(), 2));

    fixture.spec = with_manifests;
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    label(&mut fixture, "off");
    wait_until("the label to be saved", TIMEOUT, || {
        fs::read_to_string(state_file(&fixture)).is_ok_and(|state| state.contains("\"off\""))
    });

    // A reboot makes every endpoint anew.
    fixture.stop();
    web.remove();
    let web = fixture.hns.attach(&[WEB], presets::aks());
    fixture.spec = with_no_api_server;
    fixture.start();
    web.wait_for_reads(5);
    assert_eq!(web.writes(), []);
}

fn label(fixture: &mut Fixture, mode: &str) {
    let mut node = node("n1", &[NODE_IP]);
    node["metadata"]["labels"]["fairlead/mode"] = mode.into();
    fixture.apply([node]);
}

fn a_saved_label_that_may_be_out_of_date_removes_no_acl(mut fixture: Fixture) {
    let web = converge(&mut fixture);
    fixture.stop();
    let mut saved: serde_json::Value =
        serde_json::from_slice(&fs::read(state_file(&fixture)).unwrap()).unwrap();
    saved["state"]["mode"] = "off".into();
    fs::write(state_file(&fixture), saved.to_string()).unwrap();
    fs::write(fixture.spec.state_dir().join("policy.behind"), "").unwrap();
    start_with_no_api_server(&mut fixture);
    web.wait_for_reads(5);
    web.assert(&HTTP_ONLY);
}
