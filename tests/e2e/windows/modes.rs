//! Audit and off, through the Node's label and through the flag.

use std::fs;

use fairlead_testkit::hns::{AZURE_NETWORK, Network, presets};
use fairlead_testkit::{TIMEOUT, wait_until};

use super::bed::Bed;
use super::lifecycle::{converge, start_with_no_api_server, state_file};
use super::objects::*;

pub const OPEN: [&str; 2] = ["allow in 192.0.2.1 81/tcp", "allow in 198.51.100.1 80/tcp"];
const AUDIT_LINE: &str = "would write these ACLs";

super::on_manifests!(
    the_label_switches_a_running_agent_and_only_enforcing_touches_npm,
    off_needs_no_api_server_as_a_flag_or_as_a_saved_label,
    a_saved_label_that_may_be_out_of_date_removes_no_acl,
);

fn the_label_switches_a_running_agent_and_only_enforcing_touches_npm(mut bed: Bed) {
    bed.hns.put_network(Network {
        policies: presets::npm_sets(),
        ..bed.hns.network(AZURE_NETWORK)
    });
    let npms = [
        presets::bare(),
        presets::npm_base_rules(),
        presets::npm_rules(NODE_IP),
    ]
    .concat();
    let web = bed.hns.attach(&[WEB], npms.clone());
    let db = bed.run_pod("db", &[DB]);
    bed.apply([pod("web", &[WEB]), for_all(allow_http("any"))]);
    bed.flag("--mode", "audit");
    bed.start();
    bed.agent().wait_ready();
    bed.agent().wait_for_log(&[
        AUDIT_LINE,
        "default/web",
        "Allow In protocol 6 ports 80 peers 192.0.2.0/24",
    ]);
    web.wait_for_reads(5);
    assert_eq!(
        bed.agent().output().matches(AUDIT_LINE).count(),
        2,
        "one line for each pod"
    );
    assert_eq!(
        (web.policies(), web.writes().len(), db.writes().len()),
        (npms, 0, 0)
    );
    assert_eq!(bed.hns.network(AZURE_NETWORK).policies, presets::npm_sets());
    bed.wait_for_metric("fairlead_pods_unenforced", 0);

    label(&mut bed, "enforce");
    web.wait_for(&HTTP_ONLY);
    db.wait_for(&HTTP_ONLY);
    wait_until("NPM's sets to go", TIMEOUT, || {
        bed.hns.network(AZURE_NETWORK).policies.is_empty()
    });

    label(&mut bed, "off");
    web.wait_for(&OPEN);
    db.wait_for(&OPEN);
    db.wait_for_reads(3);
    assert_eq!(
        (db.policies(), db.writes().len(), web.writes().len()),
        (presets::aks(), 2, 2)
    );
}

fn off_needs_no_api_server_as_a_flag_or_as_a_saved_label(mut bed: Bed) {
    let web = converge(&mut bed);
    let with_manifests = bed.spec.clone();
    start_with_no_api_server(&mut bed);
    let with_no_api_server = bed.spec.clone();
    bed.flag("--mode", "off");
    bed.start();
    web.wait_for(&OPEN);
    assert_eq!((web.policies(), web.writes().len()), (presets::aks(), 2));

    bed.spec = with_manifests;
    bed.start();
    web.wait_for(&HTTP_ONLY);
    label(&mut bed, "off");
    wait_until("the label to be saved", TIMEOUT, || {
        fs::read_to_string(state_file(&bed)).is_ok_and(|state| state.contains("\"off\""))
    });

    // A reboot makes every endpoint anew.
    bed.stop();
    web.remove();
    let web = bed.hns.attach(&[WEB], presets::aks());
    bed.spec = with_no_api_server;
    bed.start();
    web.wait_for_reads(5);
    assert_eq!(web.writes(), []);
}

fn label(bed: &mut Bed, mode: &str) {
    let mut node = node("n1", &[NODE_IP]);
    node["metadata"]["labels"]["fairlead/mode"] = mode.into();
    bed.apply([node]);
}

fn a_saved_label_that_may_be_out_of_date_removes_no_acl(mut bed: Bed) {
    let web = converge(&mut bed);
    bed.stop();
    let mut saved: serde_json::Value = serde_json::from_slice(&fs::read(state_file(&bed)).unwrap()).unwrap();
    saved["state"]["mode"] = "off".into();
    fs::write(state_file(&bed), saved.to_string()).unwrap();
    fs::write(bed.spec.state_dir().join("policy.behind"), "").unwrap();
    start_with_no_api_server(&mut bed);
    web.wait_for_reads(5);
    web.assert(&HTTP_ONLY);
}
