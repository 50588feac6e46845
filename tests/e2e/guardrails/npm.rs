//! Guardrails beside a stand-in for Azure NPM, which ignores them, and in each mode.

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped};
use fairlead_testkit::{AgentSpec, require};
use serde_json::json;

use super::fixture::wait_for_status;
use super::objects::*;
use crate::linux::fixture::{FAIRLEAD, Fixture, udp, wait_for_all};
use crate::linux::objects::{egress, local, node, with};
use crate::npm::stand_in::{running_npm, wait_standing_by};

const NPM_RULES: [&str; 3] = [
    ":AZURE-NPM - [0:0]",
    "-A FORWARD -m conntrack --ctstate NEW -j AZURE-NPM",
    "-A AZURE-NPM -p udp --dport 81 -j DROP",
];

#[test]
fn a_guardrail_is_enforced_beside_npm_and_obeys_the_mode() {
    let mut fixture = require!(Fixture::routed());
    require!(Iptables::new(fixture.netns(), "nft")).commit("filter", &NPM_RULES);
    let web = fixture.pod(1);
    let site = fixture.outside(1);
    let denied = udp(&web, &site, 82);
    // NPM knows only IPv4.
    let denied_by_npm = &udp(&web, &site, 81)[..1];
    fixture.stage([local("web", &web), running_npm(86400)]);
    fixture.write();
    let spec = AgentSpec::new(fixture.netns(), FAIRLEAD)
        .flag("--resync", "200ms")
        .manifests(fixture.manifest());
    let agent = spec.start();
    wait_standing_by(&agent, true);
    assert_answered(&denied);

    let fence = guardrail(
        "fence",
        "Admin",
        1,
        json!({"egress": [on_udp(to("Deny", networks(&site)), 82)]}),
    );
    fixture.stage([fence.clone()]);
    fixture.write();
    wait_for_all(&denied, Outcome::Dropped);
    wait_standing_by(&agent, false);
    assert_answered(&udp(&web, &site, 80));
    assert_dropped(denied_by_npm);
    wait_for_status(fixture.netns(), &spec, 0, "in force");

    let pinhole = admin_egress("pinhole", "Accept", networks(&site));
    let isolation = egress("isolation", "web", json!([]));
    fixture.stage([pinhole.clone(), isolation.clone()]);
    fixture.write();
    wait_for_status(
        fixture.netns(),
        &spec,
        1,
        "pinhole: An Accept cannot override NetworkPolicy",
    );
    agent.wait_for_log(&["AcceptOverridden", "pinhole"]);
    assert_eq!(agent.metric("fairlead_cluster_policies_unenforced"), Some(1.0));
    fixture.unstage(&pinhole);
    fixture.unstage(&isolation);

    for (mode, state, outcome) in [
        ("audit", "audit only", Outcome::Answered),
        ("off", "mode: off", Outcome::Answered),
        ("enforce", "in force", Outcome::Dropped),
    ] {
        fixture.stage([with(node(), "metadata/labels", json!({"fairlead/mode": mode}))]);
        fixture.write();
        wait_for_status(fixture.netns(), &spec, 0, state);
        wait_for_all(&denied, outcome);
    }
    agent.wait_for_log(&["would deny", "fence"]);

    fixture.unstage(&fence);
    fixture.write();
    wait_standing_by(&agent, true);
}
