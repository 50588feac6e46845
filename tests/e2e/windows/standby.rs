//! Standing by for Azure NPM, whose stand-in is a pod's status and edits of the endpoints.

use std::fs;

use fairlead_testkit::hns::{AZURE_NETWORK, Network, Nic, Policy, presets};
use fairlead_testkit::{TIMEOUT, wait_until};

use super::fixture::Fixture;
use super::invariants::ours;
use super::lifecycle::{start_with_no_api_server, state_file};
use super::objects::*;
use crate::npm::stand_in::{crashed_npm, running_npm, wait_standing_by};

const A_DAY: u64 = 86400;

super::on_manifests!(
    standing_by_writes_nothing_until_npm_is_gone,
    npms_windows_label_makes_us_stand_by,
    the_agent_enforces_while_npm_starts_and_stands_by_once_its_acls_are_there,
    a_stand_by_that_may_be_out_of_date_removes_no_acl,
    a_restart_of_npm_that_the_cluster_does_not_show_is_covered,
);

fn with_npm() -> Vec<Policy> {
    [presets::aks(), presets::npm_rules(NODE_IP)].concat()
}

/// A pod that NPM isolates, with an agent that stands by.
fn beside_npm(fixture: &mut Fixture) -> Nic {
    fixture.hns.put_network(Network {
        policies: presets::npm_sets(),
        ..fixture.hns.network(AZURE_NETWORK)
    });
    let web = fixture.hns.attach(&[WEB], with_npm());
    fixture.apply([pod("web", &[WEB]), for_all(allow_http("any")), running_npm(A_DAY)]);
    fixture.start();
    wait_standing_by(fixture.agent(), true);
    wait_until("that to be saved", TIMEOUT, || {
        !fixture.spec.state_dir().join("policy.behind").exists()
    });
    web
}

fn standing_by_writes_nothing_until_npm_is_gone(mut fixture: Fixture) {
    fixture.flag("--npm-grace", "2s");
    // NPM has dropped its policy.
    let db = fixture.run_pod("db", &[DB]);
    let web = beside_npm(&mut fixture);
    let with_manifests = fixture.spec.clone();
    start_with_no_api_server(&mut fixture);
    db.wait_for_reads(5);
    fixture.spec = with_manifests;
    fixture.start();
    wait_standing_by(fixture.agent(), true);
    db.wait_for_reads(3);
    assert_eq!((web.writes().len(), db.writes().len()), (0, 0));
    assert_eq!(fixture.hns.network(AZURE_NETWORK).policies, presets::npm_sets());

    fixture.apply([crashed_npm()]);
    fixture
        .agent()
        .wait_for_log(&["taking over", "has not come back"]);
    web.wait_for(&HTTP_ONLY);
    db.wait_for(&HTTP_ONLY);
    wait_until("NPM's sets to go", TIMEOUT, || {
        fixture.hns.network(AZURE_NETWORK).policies.is_empty()
    });
    assert_eq!((web.writes().len(), db.writes().len()), (1, 1));
}

fn npms_windows_label_makes_us_stand_by(mut fixture: Fixture) {
    let web = fixture.hns.attach(&[WEB], with_npm());
    let mut npm = running_npm(A_DAY);
    npm["metadata"]["labels"]["k8s-app"] = "azure-npm-win".into();
    fixture.hns.put_network(Network {
        policies: presets::npm_sets(),
        ..fixture.hns.network(AZURE_NETWORK)
    });
    fixture.apply([pod("web", &[WEB]), for_all(allow_http("any")), npm]);
    fixture.start();
    wait_standing_by(fixture.agent(), true);
    web.wait_for_reads(3);
    assert_eq!(web.writes().len(), 0);
    assert_eq!(fixture.hns.network(AZURE_NETWORK).policies, presets::npm_sets());
}

fn the_agent_enforces_while_npm_starts_and_stands_by_once_its_acls_are_there(mut fixture: Fixture) {
    let web = beside_npm(&mut fixture);
    fixture.apply([running_npm(0)]);
    wait_standing_by(fixture.agent(), false);
    web.wait_for_reads(3);
    assert_eq!(web.writes(), [], "its old ACLs still isolate the pod");
    web.edit(|endpoint| endpoint.policies = presets::aks());
    web.wait_for(&HTTP_ONLY);

    // NPM is late with its ACLs. The new pod shows when the agent has seen that.
    fixture.apply([running_npm(A_DAY)]);
    let db = fixture.run_pod("db", &[DB]);
    db.wait_for(&HTTP_ONLY);
    wait_standing_by(fixture.agent(), false);
    web.assert(&HTTP_ONLY);

    web.edit(|endpoint| endpoint.policies.extend(presets::npm_rules(NODE_IP)));
    wait_standing_by(fixture.agent(), true);
    wait_until("our ACLs to go", TIMEOUT, || {
        ours(&[web.policies(), db.policies()].concat()).is_empty()
    });
    web.wait_for_reads(3);
    assert_eq!((web.policies(), web.writes().len()), (with_npm(), 2));
    assert_eq!(fixture.hns.network(AZURE_NETWORK).policies, presets::npm_sets());
}

fn a_restart_of_npm_that_the_cluster_does_not_show_is_covered(mut fixture: Fixture) {
    fixture.flag("--npm-grace", "1s");
    let web = beside_npm(&mut fixture);
    web.wait_for_reads(3);
    web.edit(|endpoint| endpoint.policies = presets::aks());
    web.wait_for(&HTTP_ONLY);
    fixture
        .agent()
        .wait_for_log(&["taking over", "is not seen to enforce"]);
}

fn a_stand_by_that_may_be_out_of_date_removes_no_acl(mut fixture: Fixture) {
    fixture.flag("--npm-grace", "0s");
    let web = beside_npm(&mut fixture);
    let standing_by = fs::read(state_file(&fixture)).unwrap();
    fixture.delete(&running_npm(0));
    web.wait_for(&HTTP_ONLY);

    // This simulates an agent that was killed after taking over, but before saving its mode.
    fixture.stop();
    fs::write(state_file(&fixture), standing_by).unwrap();
    fs::write(fixture.spec.state_dir().join("policy.behind"), "").unwrap();
    start_with_no_api_server(&mut fixture);
    web.wait_for_reads(5);
    web.assert(&HTTP_ONLY);
}
