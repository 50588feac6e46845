//! What the Windows agent says of guardrails that it does not enforce. Wine and a DLL stand in for Windows.

use fairlead_testkit::hns::presets;
use fairlead_testkit::require;
use serde_json::json;

use super::objects::*;
use crate::npm::stand_in::{crashed_npm, running_npm, wait_standing_by};
use crate::windows::fixture::Fixture;
use crate::windows::objects::{NODE_IP, WEB, pod};

#[test]
fn standby_and_domain_names_are_reported() {
    let mut fixture = require!(Fixture::new());
    fixture.flag("--npm-grace", "0s");
    let web = fixture
        .hns
        .attach(&[WEB], [presets::aks(), presets::npm_rules(NODE_IP)].concat());
    let rules = json!({"egress": [
        to("Accept", json!({"domainNames": ["example.com"]})),
        to("Deny", json!({"networks": ["203.0.113.0/24"]})),
    ]});
    fixture.apply([
        pod("web", &[WEB]),
        guardrail("saas", "Admin", 1, rules),
        running_npm(86400),
    ]);
    fixture.start();
    wait_standing_by(fixture.agent(), true);
    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    fixture.wait_for_metric("fairlead_cluster_policies_unenforced", 1);
    fixture
        .agent()
        .wait_for_log(&["NotEnforced", "saas", "Azure NPM"]);

    fixture.apply([crashed_npm()]);
    web.wait_for(&["block out 203.0.113.1 443/tcp", "allow out 192.0.2.1 443/tcp"]);
    fixture.agent().wait_for_log(&["DomainNamesUnsupported", "saas"]);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
    fixture.agent().wait_ready();
}
