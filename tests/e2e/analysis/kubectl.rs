//! Kustomizations and YAML, with the real kubectl as the reference.

use std::process::Command;

use fairlead_testkit::{require, tool};
use serde_json::{Value, json};

use super::repositories::{Repository, WEB};
use super::{FAIRLEAD, Outcome, run_on};

const DB: &str = "apiVersion: v1
kind: Pod
metadata: {name: db, labels: {app: db}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
  - ports: [{port: 5432}]
";
const OPENING: &str = "resources: [../../base]
namePrefix: prod-
patches:
- target: {kind: NetworkPolicy}
  patch: '- {op: add, path: /spec/ingress/-, value: {ports: [{port: 22}]}}'
";

fn kubectl(arguments: &str, input: &str) -> Outcome {
    let mut command = Command::new("kubectl");
    command.env("KUBECONFIG", "/dev/null");
    Outcome::of(command, arguments, input.as_bytes())
}

fn with_overlay() -> Repository {
    Repository::new(&[
        ("base/kustomization.yaml", "resources: [db.yaml]"),
        ("base/db.yaml", DB),
        ("placeholder/kustomization.yaml", "resources: []"),
        ("base/forgotten.yaml", WEB),
        ("overlays/prod/kustomization.yaml", OPENING),
    ])
}

#[test]
fn a_kustomization_is_answered_as_kubectl_renders_it() {
    require!(tool("kubectl"));
    let repository = with_overlay();
    let rendered = kubectl(
        &format!("kustomize {}/overlays/prod", repository.0.path().display()),
        "",
    )
    .out;
    let connections = |matrix: Outcome| matrix.json()["connections"].take();
    let expected = connections(run_on("matrix -f - -o json", rendered));
    assert!(expected.to_string().contains("\"22\""), "{expected}");
    for path in ["@/overlays/prod", "@/overlays/prod/kustomization.yaml", "@"] {
        assert_eq!(
            connections(repository.run(&format!("matrix -o json -f {path}"))),
            expected,
            "{path}"
        );
    }

    let rule = |port: u16| {
        let explain = format!("explain -f @ --from 192.0.2.1 --to prod-db --port {port} -o json");
        let rule = repository.run(&explain).json()["ingress"]["allowedBy"][0].take();
        json!([rule["file"], rule["line"]])
    };
    assert_eq!(rule(5432), json!(["@/base/db.yaml", 11]));
    assert_eq!(rule(22), json!(["@/overlays/prod/kustomization.yaml", 1]));

    repository.write(
        "overlays/prod/kustomization.yaml",
        "resources: [../../base]\npatches: [{path: open.yaml}]",
    );
    let patch = DB.split_once("---\n").unwrap().1.replace("5432", "23");
    repository.write("overlays/prod/open.yaml", &patch);
    let change = repository.run("diff @/base @/overlays/prod --fail-on opened");
    assert!(change.code == 1 && change.out.contains("TCP 23"), "{change:?}");
    let explained = repository
        .run("explain -f @ --from 192.0.2.1 --to db --port 23")
        .out;
    assert!(explained.contains("@/overlays/prod/open.yaml:7"), "{explained}");
}

#[test]
fn a_kustomization_that_cannot_be_answered_is_refused_with_the_reason() {
    require!(tool("kubectl"));
    let repository = with_overlay();
    let assert_refused = |outcome: Outcome, reason: &str| {
        assert!(
            outcome.code == 2 && outcome.out.is_empty() && outcome.err.contains(reason),
            "{outcome:?}"
        );
    };
    let mut without_programs = Command::new(FAIRLEAD);
    without_programs.env("PATH", repository.0.path());
    assert_refused(
        repository.run_with(without_programs, "check -f @"),
        "neither kubectl nor kustomize",
    );

    repository.write(
        "overlays/dev/kustomization.yaml",
        "resources: [../../base]\nnamePrefix: prod-",
    );
    for paths in ["-f @", "-f @/overlays/dev -f @/overlays/prod"] {
        assert_refused(
            repository.run(&format!("matrix {paths}")),
            "@/overlays/dev both render",
        );
    }
    repository.write(
        "overlays/dev/kustomization.yaml",
        "resources: [../../base]\nnamespace: dev",
    );
    let both = repository.run("matrix -f @").out;
    assert!(
        both.contains("dev/db") && both.contains("default/prod-db"),
        "{both}"
    );

    repository.write(
        "extra/kustomization.yaml",
        "{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component}",
    );
    assert_eq!(
        repository.run("check -f @ -o json").json()["notRead"],
        json!(["base/forgotten.yaml", "kustomization extra"])
    );

    repository.write("base/kustomization.yaml", "resources: [absent.yaml]");
    assert_refused(repository.run("check -f @/base"), "absent.yaml");
}

#[test]
fn a_manifest_that_no_kustomization_lists_is_named() {
    require!(tool("kubectl"));
    let repository = Repository::new(&[]);
    for side in ["old", "new"] {
        repository.write(
            &format!("{side}/app/kustomization.yaml"),
            "resources: [./db.yaml]",
        );
        repository.write(&format!("{side}/app/db.yaml"), DB);
    }
    let diff = |path: &str| {
        let outcome = repository.run(&format!("diff @/old{path} @/new{path} --fail-on opened -o json"));
        (outcome.code, outcome.json()["notRead"].take())
    };
    assert_eq!(diff(""), (0, json!([])));
    repository.write("new/app/web.yaml", WEB);
    assert_eq!(diff(""), (0, json!(["app/web.yaml"])));
    repository.write("new/app/extra/open.yaml", &DB.replace("5432", "22"));
    assert_eq!(diff(""), (1, json!(["app/extra/open.yaml", "app/web.yaml"])));
    assert_eq!(diff("/app"), (0, json!(["extra/open.yaml", "web.yaml"])));
    let with_web = repository.run("check -f @/new/app -f @/new/app/web.yaml -o json");
    assert_eq!(with_web.json()["notRead"], json!(["extra/open.yaml"]));
}

#[test]
fn a_kustomization_runs_no_program_of_the_repository() {
    require!(tool("kubectl"));
    require!(tool("git"));
    let plugin = "{apiVersion: example.com/v1, kind: Plugin,
        metadata: {name: a, annotations: {config.kubernetes.io/function: 'exec: {path: ./program}'}}}";
    let repository = Repository::new(&[("plugin.yaml", plugin)]);
    let root = repository.0.path().display();
    write_script(&repository, "program", &format!("touch {root}/ran"));
    for (kustomization, reason) in [
        ("generators: [plugin.yaml]".into(), "plugins disabled"),
        ("helmCharts: [{name: a}]".into(), "--enable-helm"),
        (
            format!("resources: ['file://{root}?ref=--upload-pack={root}/program']"),
            "program",
        ),
    ] {
        repository.write("kustomization.yaml", &kustomization);
        let mut command = Command::new(FAIRLEAD);
        command.env_remove("GIT_ALLOW_PROTOCOL");
        let outcome = repository.run_with(command, "check -f @");
        assert!(outcome.code == 2 && outcome.err.contains(reason), "{outcome:?}");
        assert!(!repository.0.path().join("ran").exists(), "{kustomization}");
    }
}

/// A script stands in for kustomize.
#[test]
fn without_kubectl_kustomize_renders() {
    let repository = Repository::new(&[("app/kustomization.yaml", "resources: []")]);
    let script = format!("[ \"$1\" = build ] && [ -f \"$2/kustomization.yaml\" ] && echo '{WEB}'");
    write_script(&repository, "kustomize", &script);
    let mut command = Command::new(FAIRLEAD);
    command.env("PATH", repository.0.path());
    let matrix = repository.run_with(command, "matrix -f @/app -o json");
    assert!(
        matrix.code == 0 && matrix.out.contains("default/web"),
        "{matrix:?}"
    );
}

/// A child process writes it, since a file that this one has open while another test forks cannot be run.
fn write_script(repository: &Repository, name: &str, script: &str) {
    repository.write("script", &format!("#!/bin/sh\n{script}\n"));
    let mut install = Command::new("install");
    install.args(["script", name]).current_dir(repository.0.path());
    assert!(install.status().unwrap().success());
}

#[test]
fn yaml_that_kubectl_accepts_gives_kubectls_result() {
    require!(tool("kubectl"));
    // Each pod's labels must equal `{app: web, commit: "12e45678"}` for the policy to isolate it.
    let pod = |name: usize, metadata: &str| {
        format!("apiVersion: v1\nkind: Pod\nmetadata:\n  name: p{name}\n{metadata}\n")
    };
    let forms = [
        ("  labels: {app: web, commit: 12e45678}", true),
        (
            "  labels: {app: web, commit: 13e45678}\nbig: 123456789012345678901234",
            false,
        ),
        ("  labels: {app: db, app: web, commit: '12e45678'}", true),
        ("  labels: {app: web, app: db, commit: '12e45678'}", false),
        ("  labels: {app: web}\n  labels: {commit: '12e45678'}", false),
        (
            "  annotations: &a {app: web}\n  labels: {app: db, <<: *a, commit: '12e45678'}",
            true,
        ),
        (
            "  annotations: &a {app: web}\n  labels: {<<: *a, app: db, commit: '12e45678'}",
            false,
        ),
        (
            "  labels: {<<: [{app: web}, {app: db, commit: '12e45678'}]}",
            true,
        ),
        ("  labels: {\napp: web,\ncommit: !!str 12e45678,\n}", true),
    ];
    let mut text = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: p}\nspec:\n  podSelector: {matchLabels: {app: web, commit: 12e45678}}\n".to_owned();
    for (index, (metadata, _)) in forms.iter().enumerate() {
        text += &format!("---\n\u{feff}{}", pod(index, metadata));
    }
    let converted = kubectl("annotate --local -f - seen=yes -o json", &text);
    assert_eq!(converted.code, 0, "{converted:?}");
    for (index, (metadata, is_isolated)) in forms.into_iter().enumerate() {
        let explain = format!("explain -f - --from 192.0.2.1 --to p{index} --port 80 -o json");
        let allowed = [&text, &converted.out].map(|input| run_on(&explain, input).json()["allowed"].take());
        assert_eq!(
            allowed,
            [Value::from(!is_isolated), Value::from(!is_isolated)],
            "{metadata}"
        );
    }
}

#[test]
fn a_label_with_no_value_is_named_as_ambiguous() {
    let in_selector = run_on(
        "matrix -f -",
        DB.replace("matchLabels: {app: db}", "matchLabels: {app: db, tier: }"),
    );
    assert!(
        in_selector.code == 2 && in_selector.err.contains("matchLabels.tier: has no value"),
        "{in_selector:?}"
    );
    let on_pod = run_on(
        "check -f - --strict",
        DB.replace(" labels: {app: db}", " labels: {app: db, tier: }"),
    );
    assert!(
        on_pod.code == 1 && on_pod.out.contains(":3: warning[null-label]"),
        "{on_pod:?}"
    );
    assert_eq!(
        run_on(
            "check -f - --strict",
            DB.replace("{app: db}", "{app: db, tier: ''}")
        )
        .code,
        0
    );
}
