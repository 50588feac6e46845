//! The workflow that users copy. A local Git repository and bash stand in for GitHub's runner.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use fairlead_testkit::{repo_root, require, run, run_with_input, tool};
use serde_json::Value;

use super::Page;

fn workflow() -> String {
    Page::read("docs/pull-requests.md").blocks().remove(0).1
}

#[test]
fn it_passes_actionlint() {
    let actionlint = require!(tool("actionlint"));
    run_with_input(Command::new(actionlint).arg("-"), &workflow());
}

/// Runs the steps that call fairlead on the last commit. Returns whether all passed, their log and the summary.
fn run_steps(repository: &Path) -> (bool, String, String) {
    let runner = tempfile::tempdir().unwrap();
    let summary = runner.path().join("summary.md");
    let bin = Path::new(env!("CARGO_BIN_EXE_fairlead")).parent().unwrap();
    let workflow: Value = serde_saphyr::from_str(&workflow()).unwrap();
    let steps = workflow["jobs"]["fairlead"]["steps"].as_array().unwrap();
    let scripts = steps.iter().filter_map(|step| step["run"].as_str());
    let mut passed = true;
    let mut log = String::new();
    for script in scripts.filter(|script| !script.contains("cargo install")) {
        let output = Command::new("bash")
            .args(["-e", "-c", script])
            .current_dir(repository)
            .env("PATH", format!("{}:{}", bin.display(), env::var("PATH").unwrap()))
            .env("RUNNER_TEMP", runner.path())
            .env("GITHUB_STEP_SUMMARY", &summary)
            .output()
            .unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        passed &= output.status.success();
        log += &String::from_utf8(output.stdout).unwrap();
    }
    (passed, log, fs::read_to_string(summary).unwrap())
}

#[test]
fn it_passes_a_harmless_change_and_annotates_one_that_opens_a_connection() {
    require!(tool("git"));
    let repository = tempfile::tempdir().unwrap();
    let repository = repository.path();
    let commit = |change: &str| {
        let git = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false";
        let script = format!("{change}; git add -A; {git} commit -qm change");
        let mut shell = Command::new("sh");
        shell.args(["-ec", &script]).current_dir(repository);
        run(shell.env("EXAMPLES", repo_root().join("examples")));
    };
    let shop = r#"git init -q; cp -r "$EXAMPLES/shop" deploy; cp "$EXAMPLES/assertions.yaml" ."#;
    let dns = r#"{kind: NetworkPolicy, apiVersion: networking.k8s.io/v1, metadata: {name: dns, namespace: shop},
        spec: {podSelector: {}, policyTypes: [Egress], egress: [{ports: [{port: 53, protocol: UDP}, {port: 53}],
        to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]}]}}"#;
    commit(&format!("{shop}; echo '{dns}' > deploy/dns.yaml"));

    commit("echo '# A comment.' >> deploy/policies.yaml");
    let (passed, log, _) = run_steps(repository);
    assert!(passed && !log.contains("::"), "{log}");

    commit("echo '    - ports: [{port: 9187}]' >> deploy/policies.yaml");
    let (passed, log, summary) = run_steps(repository);
    assert!(!passed);
    assert!(
        log.contains("::error ") && log.contains("file=deploy/policies.yaml,line=60::"),
        "{log}"
    );
    assert!(log.contains("only the API reaches the database"), "{log}");
    assert!(
        summary.contains("shop/db") && summary.contains("9187"),
        "{summary}"
    );

    commit("echo '{kind: Pod, apiVersion: v1, metadata: {name: stray}}' > deploy/stray.yaml");
    let (passed, log, _) = run_steps(repository);
    assert!(!passed && log.contains("opened,file=deploy::"), "{log}");

    // The policies that are responsible are now only in the base branch's checkout.
    commit("git rm -q deploy/policies.yaml deploy/dns.yaml");
    let (passed, log, _) = run_steps(repository);
    assert!(
        !passed && log.contains("file=deploy/policies.yaml,line="),
        "{log}"
    );
}
