//! `--cns-config`, and the options that are refused.

use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::*;
use crate::linux::objects::{node, with};

#[test]
fn what_cannot_work_is_refused_at_start_by_name() {
    let fixture = require!(Fixture::new([5])).with_cns_config(json!({"EnableSwiftV2": true}));
    let refusal = |flag, value| {
        fixture
            .spec
            .clone()
            .manifests(fixture.path("cluster.json"))
            .flag(flag, value)
            .startup_error()
    };
    for (flag, value, words) in [
        ("--roles", "ipam", "EnableSwiftV2"),
        ("--roles", "snat", "--cns-config needs the ipam role"),
        ("--ipam-listen", "198.51.100.4:10090", "loopback only"),
        ("--ipam-listen", "0.0.0.0:10090", "loopback only"),
        (
            "--ipam-pool",
            "pod-cidrs",
            "--cns-config is for --ipam-pool azure",
        ),
        ("--ipam-grace", "0s", "at least 1s"),
    ] {
        let message = refusal(flag, value);
        assert!(message.contains(words), "{flag} {value}: {message}");
    }
}

#[test]
fn a_node_labelled_for_swift_v2_gets_no_addresses() {
    let fixture = require!(Fixture::new([5]));
    let labels = json!({"kubernetes.azure.com/podnetwork-multi-tenancy-enabled": "true"});
    fixture.write_manifests([with(node(), "metadata/labels", labels)]);
    let agent = fixture.launch();
    wait_until("the reason", TIMEOUT, || {
        agent.get("/readyz").body.contains("SwiftV2")
    });
    assert!(
        fixture
            .request_error("c1", "web")
            .contains("no address is handed out yet")
    );
}

#[test]
fn program_snat_iptables_turns_the_snat_role_on() {
    let fixture = require!(Fixture::new([5]))
        .with_cns_config(json!({"ProgramSNATIPTables": true}))
        .flag("--iptables", "nft");
    let agent = fixture.start();
    assert!(agent.get("/readyz").body.contains("snat: ready"));
    assert!(
        fixture
            .netns()
            .run("iptables-nft -t nat -S SWIFT-POSTROUTING")
            .contains("-s 198.18.0.0/16")
    );
}
