//! `explain --live`, on ACLs of the agent's and of others'.

use fairlead_testkit::hns::{Verb, presets};
use serde_json::{Value, json};

use super::fixture::Fixture;
use super::objects::*;

super::on_manifests!(
    explain_live_evaluates_what_the_endpoints_hold,
    explain_live_reads_hns_once_for_all_pairs
);

fn explain_live_evaluates_what_the_endpoints_hold(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    fixture.agent().wait_ready();
    fixture.stop();
    let db = fixture
        .hns
        .attach(&[DB], [presets::aks(), presets::npm_rules(NODE_IP)].concat());

    for (from, to, port, code, allowed, by) in [
        (
            "192.0.2.1",
            WEB,
            "80",
            0,
            json!(true),
            "azure-acl.fairlead-in-cidrs-1",
        ),
        (DB, WEB, "80", 1, json!(false), "azure-acl.fairlead-in-block-1"),
        (WEB, DB, "9090", 2, Value::Null, "NPM's sets"),
    ] {
        let arguments = [
            "explain", "--live", "--from", from, "--to", to, "--port", port, "-o", "json",
        ];
        let output = fixture.fairlead().args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(answer["ingress"]["allowed"], allowed, "{answer}");
        assert!(answer["ingress"]["by"].as_str().unwrap().contains(by), "{answer}");
        assert_eq!(answer["egress"]["by"].is_null(), from == "192.0.2.1", "{answer}");
    }
    assert_eq!((web.writes().len(), db.writes().len()), (1, 0));
}

fn explain_live_reads_hns_once_for_all_pairs(mut fixture: Fixture) {
    fixture.run_pod("web", &[WEB, "2001:db8::6"]);
    fixture.apply([remote_pod("client", "client", &["198.18.2.1", "2001:db8:2::1"])]);
    let mark = fixture.hns.mark();
    let arguments = [
        "explain",
        "--live",
        "--from",
        "default/client",
        "--to",
        "default/web",
        "--port",
        "80",
        "-f",
    ];
    let output = fixture
        .fairlead()
        .args(arguments)
        .arg(fixture.manifests())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(
        fixture
            .hns
            .calls_since(mark, |finished| finished.call.verb == Verb::Query)
            .len(),
        1
    );
}
