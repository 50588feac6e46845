//! `fairlead test`

use std::fs;

use insta::assert_snapshot;
use serde_json::json;

use super::exposure::{FROM_API, deployment, shop};
use super::{Outcome, run, run_on, transcript};

/// The assertions start on line 2.
pub fn test(assertions: &str, manifests: &str, options: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("assertions:\n- {assertions}\n")).unwrap();
    run_on(
        &format!("test {} -f -{options}", file.path().display()),
        manifests,
    )
}

#[test]
fn the_example_holds_for_the_shop_and_fails_without_its_policies() {
    assert_snapshot!(transcript(
        &[
            "test ../../../examples/assertions.yaml -f ../../../examples/shop",
            "test ../../../examples/assertions.yaml -f ../../../examples/shop/app.yaml",
        ],
        ""
    ));
    assert_eq!(run("test absent.yaml -f shop").code, 2);
}

#[test]
fn each_kind_of_end_can_pass_and_fail() {
    let office = "{from: [{ipBlock: {cidr: 192.0.2.0/24}}], ports: [{port: 22}]}";
    let manifests = shop(&[FROM_API, office]) + &deployment("tools", "cli");
    for (assertion, code) in [
        ("{from: shop/api, reaches: shop/deploy/db, ports: 5432}", 0),
        ("{from: shop/api, reaches: shop/db, ports: [5432, 53/udp]}", 1),
        ("{from: shop/*, reaches: shop/db, ports: 5432}", 1),
        (
            "{from: shop/*, exceptFrom: shop/db, reaches: shop/db, ports: 5432}",
            0,
        ),
        ("{from: 192.0.2.128/25, reaches: shop/db, ports: 22}", 0),
        ("{from: 192.0.2.0/23, reaches: shop/db, ports: 22}", 1),
        ("{from: shop/api, reaches: internet, ports: all}", 0),
        ("{from: internet, neverReaches: shop/db}", 1),
        ("{from: internet, neverReaches: shop/db, ports: 5432}", 0),
        (
            "{from: internet, exceptFrom: 192.0.2.0/24, neverReaches: {labels: {app: db}, namespace: shop}}",
            0,
        ),
        (
            "{from: internet, exceptFrom: 192.0.2.0/24, neverReaches: {labels: {app: db}}}",
            1,
        ),
        ("{from: tools/*, neverReaches: shop/db}", 0),
        ("{from: [tools/cli, shop/api], neverReaches: shop/db}", 1),
    ] {
        let outcome = test(assertion, &manifests, "");
        assert_eq!(outcome.code, code, "{assertion}: {outcome:?}");
    }
}

#[test]
fn never_holds_against_pods_that_the_input_lacks() {
    let assertion =
        "{from: anyone, exceptFrom: {namespace: shop, labels: {app: api}}, neverReaches: shop/db}";
    assert_eq!(test(assertion, &shop(&[FROM_API]), "").code, 0);
    let wider = shop(&[
        FROM_API,
        "{from: [{podSelector: {matchLabels: {role: debug}}}], ports: [{port: 22}]}",
    ]);
    let text = test(assertion, &wider, "").out;
    assert!(
        text.contains("role=debug") && text.contains("shop/db spec.ingress[1] allows it (standard input:9)"),
        "{text}"
    );
    let json = test(assertion, &wider, " -o json").json();
    let failed = &json["assertions"][0];
    assert_eq!(
        (&json["passed"], &failed["line"], &failed["causes"][0]["line"]),
        (&json!(false), &json!(2), &json!(9))
    );
    assert_eq!(
        failed["counterExample"]["from"]["labels"],
        json!({"role": "debug"})
    );
    assert!(test(assertion, &wider, " -o github").out.starts_with("::error"));
    assert_eq!(
        test(assertion, &wider, " -o sarif").json()["runs"][0]["results"][0]["ruleId"],
        "assertion-failed"
    );
}

#[test]
fn an_assertion_that_is_mistyped_or_matches_nothing_is_an_error() {
    for (assertion, words) in [
        (
            "{from: internet, neverReaches: shop/bd}",
            "no pod, workload or Service shop/bd",
        ),
        ("{from: internet, neverReaches: shpo/*}", "any pod in shpo"),
        ("{from: {labels: {app: wbe}}, neverReaches: shop/db}", "app=wbe"),
        ("{from: [], neverReaches: shop/db}", "no connection"),
        ("{from: internet, neverReaches: 192.0.2.1}", "no connection"),
        (
            "{from: shop/*, exceptFrom: shop/*, neverReaches: shop/db}",
            "no connection",
        ),
        (
            "{from: anyone, exceptFrom: shop/api, neverReaches: shop/db}",
            "labels",
        ),
        ("{from: shop/api, reaches: shop/db}", "needs `ports`"),
        ("{from: shop/api, reaches: shop/db, ports: 99999}", "99999"),
        ("{from: shop/api}", "either"),
        ("{from: internet, neverReaches: shop/db, port: 80}", "`port`"),
        ("{from: {lables: {app: api}}, neverReaches: shop/db}", "`lables`"),
    ] {
        let Outcome { code, err, .. } = test(assertion, &shop(&[FROM_API]), "");
        assert!(
            code == 2 && err.contains(words) && (err.contains(":2: ") || err.contains("line 2")),
            "{assertion}: {err}"
        );
    }
}

#[test]
fn never_fails_where_something_unread_may_allow_the_connection() {
    let with_release = |namespace: &str, options: &str| {
        let release = json!({
            "apiVersion": "helm.toolkit.fluxcd.io/v2",
            "kind": "HelmRelease",
            "metadata": {"name": "app", "namespace": namespace},
            "spec": {"chart": {"spec": {"chart": "app"}}},
        });
        let manifests = format!("{}---\n{release}\n", shop(&[FROM_API]));
        test("{from: internet, neverReaches: shop/db}", &manifests, options)
    };
    let beside = with_release("shop", "");
    assert!(
        beside.code == 1 && beside.out.contains("what was not read may allow it"),
        "{beside:?}"
    );
    assert_eq!(with_release("shop", " --ignore-unread").code, 0);
    assert_eq!(with_release("tools", "").code, 0);
}
