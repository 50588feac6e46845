//! What each file of `examples/guardrails` allows and denies.

use std::fs;

use fairlead_testkit::{ApiServer, Netns, require, upstream_data};

use super::super::run;
use super::{assert_answer, example, policy};

const EXAMPLES: [&str; 4] = [
    "default-deny",
    "no-cloud-metadata",
    "saas-allow-list",
    "tenant-isolation",
];

fn allow_all() -> String {
    policy("in", "Ingress", "{}") + &policy("out", "Egress", "{}")
}

#[test]
fn each_passes_a_strict_check_alone_with_pods_and_with_the_others() {
    let files = EXAMPLES.map(|name| format!("/{name}.yaml"));
    for file in files.iter().map(String::as_str).chain([""]) {
        for more in ["", " -f tenants.yaml"] {
            let outcome = run(&format!(
                "check --strict -f ../../../examples/guardrails{file}{more}"
            ));
            assert_eq!(outcome.code, 0, "{file}{more}: {outcome:?}");
        }
    }
}

#[test]
fn the_api_server_stores_each_as_it_is_written() {
    let definitions = require!(upstream_data("cnp/crds"));
    let netns = require!(Netns::new("examples"));
    let api = require!(ApiServer::start(&netns));
    api.apply_yaml(&fs::read_to_string(definitions.join("experimental.yaml")).unwrap());
    for name in EXAMPLES {
        let written: Vec<serde_json::Value> = serde_saphyr::from_multiple(&example(name)).unwrap();
        for object in written {
            assert_eq!(api.apply(&object)["spec"], object["spec"], "{name}");
        }
    }
}

#[test]
fn default_deny_leaves_dns_and_the_system_working() {
    let guardrail = example("default-deny");
    for (query, code, words) in [
        ("shop/web kube-system/coredns 53/udp", 0, "\"dns\""),
        ("shop/web kube-system/coredns 53/tcp", 0, "\"dns\""),
        ("shop/web 169.254.20.10 53/udp", 0, "the node's DNS cache"),
        ("kube-system/coredns 192.0.2.53 53/udp", 0, "no policy isolates"),
        ("kube-system/konnectivity shop/web 8443", 0, "\"from-system\""),
        ("192.0.2.1 shop/web 80", 0, "no policy isolates"),
        ("shop/web kube-system/coredns 9153", 1, "\"everything-else\""),
        ("shop/web 192.0.2.1 443", 1, "\"everything-else\""),
        ("shop/web shop/db 5432", 1, "\"from-other-pods\""),
    ] {
        assert_answer(&guardrail, query, code, words);
    }
    assert_answer(&(guardrail + &allow_all()), "shop/web shop/db 5432", 0, "shop/in");
}

#[test]
fn tenants_reach_only_themselves_and_shared_namespaces() {
    let objects = example("tenant-isolation") + &allow_all();
    for (query, code, words) in [
        ("shop/web shop/db 5432", 0, "shop/in"),
        ("shop/web kube-system/coredns 53/udp", 0, "shop/out"),
        (
            "kube-system/konnectivity bank/ledger 443",
            0,
            "no policy isolates",
        ),
        ("shop/web bank/ledger 443", 1, "tenant-blue spec.egress[0]"),
        ("bank/ledger shop/web 443", 1, "tenant-blue spec.ingress[0]"),
    ] {
        assert_answer(&objects, query, code, words);
    }
}

#[test]
fn only_the_system_reaches_the_metadata_address() {
    let objects = example("no-cloud-metadata") + &allow_all();
    assert_answer(&objects, "shop/web 169.254.169.254 80", 1, "\"metadata\"");
    assert_answer(&objects, "shop/web 192.0.2.1 80", 0, "shop/out");
    assert_answer(
        &objects,
        "kube-system/coredns 169.254.169.254 80",
        0,
        "no policy isolates",
    );
}

#[test]
fn a_restricted_namespace_reaches_only_the_listed_hosts() {
    let objects = example("saas-allow-list") + &allow_all();
    for (query, code, words) in [
        ("shop/web api.example.com 443", 0, "\"saas\""),
        ("shop/web a.b.storage.example.com 443", 0, "\"saas\""),
        ("shop/web kube-system/coredns 53/udp", 0, "\"dns\""),
        ("shop/web 169.254.20.10 53/udp", 0, "\"dns\""),
        ("shop/web shop/db 5432", 0, "shop/out"),
        ("bank/ledger www.example.com 443", 0, "no policy isolates"),
        ("shop/web api.example.com 80", 1, "\"everything-else\""),
        ("shop/web storage.example.com 443", 1, "\"everything-else\""),
        ("shop/web 192.0.2.1 443", 1, "\"everything-else\""),
    ] {
        assert_answer(&objects, query, code, words);
    }
}
