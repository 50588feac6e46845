//! `check`'s suppressions and `--unisolated`, and the formats for code review.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{FAIRLEAD, run_on};

/// A policy that cuts off DNS.
fn deny_egress(name: &str, annotations: Value) -> String {
    let metadata = json!({"name": name, "namespace": name, "annotations": annotations});
    policy(metadata, json!({"podSelector": {}, "policyTypes": ["Egress"]}))
}

fn policy(metadata: Value, spec: Value) -> String {
    document("networking.k8s.io/v1", "NetworkPolicy", metadata, spec)
}

fn document(api_version: &str, kind: &str, metadata: Value, spec: Value) -> String {
    format!("---\napiVersion: {api_version}\nkind: {kind}\nmetadata: {metadata}\nspec: {spec}\n")
}

/// The code and object of each finding.
fn listed(findings: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let findings = findings.as_array().unwrap().iter();
    findings
        .map(|found| format!("{} {}", text(&found["code"]), text(&found["object"])))
        .collect()
}

fn output_in(dir: &Path, arguments: &[&str]) -> String {
    let output = Command::new(FAIRLEAD).args(arguments).current_dir(dir).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

fn sarif_results(dir: &Path, arguments: &[&str]) -> Value {
    let log = output_in(dir, &[arguments, &["-o", "sarif"]].concat());
    serde_json::from_str::<Value>(&log).unwrap()["runs"][0]["results"].take()
}

#[test]
fn an_annotation_suppresses_one_warning_on_its_own_object() {
    let quiet = deny_egress("a", json!({"fairlead/ignore-no-dns": "It uses addresses."}));
    let outcome = run_on("check -f - --strict", &quiet);
    assert_eq!(
        outcome.out,
        "1 policy checked: 0 errors, 0 warnings, 1 suppressed.\n"
    );
    assert_eq!(outcome.code, 0);

    let both = quiet + &deny_egress("b", json!({"fairlead/ignore-legacy-cidr": "Another code."}));
    let outcome = run_on("check -f - --strict -o json", &both);
    let report = outcome.json();
    assert_eq!(outcome.code, 1);
    assert_eq!(listed(&report["findings"]), ["no-dns NetworkPolicy b/b"]);
    assert_eq!(listed(&report["suppressed"]), ["no-dns NetworkPolicy a/a"]);
    assert_eq!(report["suppressed"][0]["reason"], "It uses addresses.");

    let log = run_on("check -f - --strict -o sarif", &both).json();
    let results = &log["runs"][0]["results"];
    assert_eq!(results[0]["level"], "error");
    assert_eq!(results[0]["suppressions"], json!([]));
    assert_eq!(results[1]["level"], "note");
    assert_eq!(
        results[1]["suppressions"],
        json!([{"kind": "inSource", "justification": "It uses addresses."}])
    );
    let annotations = run_on("check -f - -o github", &both).out;
    assert!(
        annotations.contains("b/b") && !annotations.contains("a/a"),
        "{annotations}"
    );
}

#[test]
fn a_bad_suppression_is_an_error_and_suppresses_nothing() {
    for (annotations, message) in [
        (json!({"fairlead/ignore-no-dns": " "}), "needs a reason"),
        (json!({"fairlead/ignore-no-dsn": "A typo."}), "no known code"),
        (json!({"fairlead/ignore": "no-dns"}), "no known code"),
        (
            json!({"fairlead/ignore-bad-suppression": "Why not?"}),
            "only warnings",
        ),
    ] {
        let outcome = run_on("check -f -", deny_egress("a", annotations));
        assert_eq!(outcome.code, 1);
        for part in ["error[bad-suppression]", message, "warning[no-dns]"] {
            assert!(outcome.out.contains(part), "{outcome:?}");
        }
    }
    let invalid = policy(
        json!({"name": "a", "annotations": {"fairlead/ignore-invalid": "Later."}}),
        json!({"podSelector": {}, "ingress": [{"ports": [{"port": 0}]}]}),
    );
    assert!(run_on("check -f -", invalid).out.contains("error[invalid]"));
}

#[test]
fn unisolated_workloads_and_namespaces_are_reported_on_request() {
    let pod = |namespace: &str, name: &str, annotations: Value| {
        let metadata = json!({"name": name, "namespace": namespace, "labels": {"app": name}, "annotations": annotations});
        document("v1", "Pod", metadata, json!({"hostNetwork": name == "host"}))
    };
    let selector = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["db", "host"]}]});
    let input = [
        document("v1", "Namespace", json!({"name": "bare"}), json!({})),
        pod("bare", "one", json!({})),
        pod("bare", "two", json!({})),
        policy(
            json!({"name": "db", "namespace": "shop"}),
            json!({"podSelector": selector}),
        ),
        pod("shop", "db", json!({})),
        pod("shop", "api", json!({})),
        pod("shop", "host", json!({})),
        pod(
            "shop",
            "web",
            json!({"fairlead/ignore-unisolated-ingress": "It is public."}),
        ),
        pod("undeclared", "job", json!({})),
    ]
    .concat();
    let check = |flags: &str| run_on(&format!("check -f - -o json{flags}"), &input).json();

    assert_eq!(check("")["findings"], json!([]));
    let ingress = check(" --unisolated=ingress");
    assert_eq!(
        listed(&ingress["findings"]),
        [
            "Namespace bare",
            "Pod shop/api",
            "Pod shop/host",
            "Pod undeclared/job"
        ]
        .map(|object| format!("unisolated-ingress {object}"))
    );
    assert_eq!(ingress["findings"][1]["line"], 27);
    assert_eq!(
        listed(&ingress["suppressed"]),
        ["unisolated-ingress Pod shop/web"]
    );

    let shop = listed(&check(" --unisolated -n shop")["findings"]);
    assert_eq!(shop.len(), 6, "{shop:?}");
    assert!(shop.contains(&"unisolated-egress Pod shop/web".into()));
    let typo = run_on("check -f - --unisolated -n shpo", pod("shop", "db", json!({})));
    assert_eq!(typo.code, 2);
}

#[test]
fn paths_are_relative_to_the_repository_and_fingerprints_survive_a_move() {
    let temporary = tempfile::tempdir().unwrap();
    let repository = temporary.path().join("repository");
    let deploy = repository.join("my deploy");
    fs::create_dir_all(repository.join(".git")).unwrap();
    fs::create_dir(&deploy).unwrap();
    let file = deploy.join("a#1,é:%.yaml");
    fs::write(&file, deny_egress("a", json!({}))).unwrap();

    let results = sarif_results(&repository, &["check", "-f", "my deploy"]);
    assert_eq!(
        results[0]["locations"][0]["physicalLocation"],
        json!({
            "artifactLocation": {"uri": "my%20deploy/a%231%2C%C3%A9%3A%25.yaml", "uriBaseId": "%SRCROOT%"},
            "region": {"startLine": 2},
        })
    );
    for (dir, path) in [
        (&*repository, "./my deploy/"),
        (&*deploy, "../my deploy"),
        (temporary.path(), file.to_str().unwrap()),
    ] {
        assert_eq!(sarif_results(dir, &["check", "-f", path]), results, "{path}");
    }
    let annotations = output_in(&deploy, &["check", "-f", ".", "-o", "github"]);
    let start =
        "::warning title=fairlead no-dns,file=my deploy/a#1%2Cé%3A%25.yaml,line=2::NetworkPolicy a/a: ";
    assert!(annotations.starts_with(start), "{annotations}");

    fs::remove_file(file).unwrap();
    let both = deny_egress("b", json!({})) + &deny_egress("a", json!({}));
    fs::write(deploy.join("moved.yaml"), both).unwrap();
    let moved = sarif_results(&repository, &["check", "-f", "."]);
    assert_ne!(moved[0]["partialFingerprints"], results[0]["partialFingerprints"]);
    assert_eq!(moved[1]["partialFingerprints"], results[0]["partialFingerprints"]);
}

#[test]
fn names_stay_text_in_annotations_and_sarif() {
    let name = "a%0A\r\u{1b}[0m\n::error::[b](c){0}";
    let input = policy(json!({"name": name}), json!({"podSelector": {}}));

    let outcome = run_on("check -f - -o github", &input);
    let lines: Vec<_> = outcome.out.lines().collect();
    assert_eq!(outcome.code, 1);
    assert_eq!(lines.len(), 2, "{outcome:?}");
    let start = r"::error title=fairlead invalid::standard input:4: NetworkPolicy default/a%250A\r\u{1b}[0m%0A::error";
    assert!(lines[0].starts_with(start), "{outcome:?}");

    let log = run_on("check -f - -o sarif", &input).json();
    let run = &log["runs"][0];
    let result = &run["results"][0];
    assert!(
        result["message"]["text"]
            .as_str()
            .unwrap()
            .contains("[b] (c){{0}}")
    );
    assert_eq!(run["tool"]["driver"]["rules"][0]["id"], result["ruleId"]);
    assert_eq!(
        result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"],
        "standard%20input"
    );
}
