//! `explain --live`, on ACLs of the agent's and of others'.

use fairlead_testkit::hns::{Verb, presets};
use serde_json::{Value, json};

use super::bed::Bed;
use super::objects::*;

super::on_manifests!(
    explain_live_judges_by_what_the_endpoints_hold,
    explain_live_reads_hns_once_for_all_pairs
);

fn explain_live_judges_by_what_the_endpoints_hold(mut bed: Bed) {
    let web = bed.run_pod("web", &[WEB]);
    bed.apply([allow_http("web")]);
    bed.start();
    bed.agent().wait_ready();
    bed.stop();
    let db = bed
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
        let output = bed.fairlead().args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(answer["ingress"]["allowed"], allowed, "{answer}");
        assert!(answer["ingress"]["by"].as_str().unwrap().contains(by), "{answer}");
        assert_eq!(answer["egress"]["by"].is_null(), from == "192.0.2.1", "{answer}");
    }
    assert_eq!((web.writes().len(), db.writes().len()), (1, 0));
}

fn explain_live_reads_hns_once_for_all_pairs(mut bed: Bed) {
    bed.run_pod("web", &[WEB, "2001:db8::6"]);
    bed.apply([remote_pod("client", "client", &["198.18.2.1", "2001:db8:2::1"])]);
    let mark = bed.hns.mark();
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
    let output = bed
        .fairlead()
        .args(arguments)
        .arg(bed.manifests())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(
        bed.hns
            .calls_since(mark, |finished| finished.call.verb == Verb::Query)
            .len(),
        1
    );
}
