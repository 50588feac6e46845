//! Repositories as they are: custom workloads, charts, operators and files that are no manifests.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{FAIRLEAD, Outcome, run_on};

pub const WEB: &str = "{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {app: web}}}\n";

pub struct Repository(pub TempDir);

impl Repository {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let repository = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            repository.write(name, text);
        }
        repository
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// An `@` in the arguments and in the output stands for the repository's directory.
    pub fn run_with(&self, command: Command, arguments: &str) -> Outcome {
        let root = self.0.path().to_str().unwrap();
        let Outcome { code, out, err } = Outcome::of(command, &arguments.replace('@', root), b"");
        Outcome {
            code,
            out: out.replace(root, "@"),
            err: err.replace(root, "@"),
        }
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.run_with(Command::new(FAIRLEAD), arguments)
    }
}

fn isolating(labels: &Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p"},
        "spec": {"podSelector": {"matchLabels": labels}}})
}

#[test]
fn any_kind_with_a_pod_template_is_a_workload() {
    let app = json!({"app": "db"});
    let template = json!({"metadata": {"labels": app}, "spec": {"containers": [{"name": "main"}]}});
    let usual = json!({"selector": {"matchLabels": app}, "template": template});
    let object = |api_version: &str, kind: &str, spec: &Value| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "db"}, "spec": spec});
    let rollout = object("argoproj.io/v1alpha1", "Rollout", &usual);
    let by_reference = json!({"apiVersion": "v1", "kind": "List", "items": [
        object("argoproj.io/v1alpha1", "Rollout", &json!({"workloadRef": {"kind": "Deployment", "name": "db"}})),
        object("apps/v1", "Deployment", &usual)]});
    let config = object("apps.openshift.io/v1", "DeploymentConfig", &usual);
    let parameterised: Value =
        serde_json::from_str(&config.to_string().replace("\"db\"", "\"${NAME}\"")).unwrap();
    let machine = json!({"template": {"spec": {"domain": {}}}});
    for (workload, name, labels) in [
        (rollout.clone(), "rollout/db", app.clone()),
        (
            json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "RolloutList", "items": [rollout]}),
            "ro/db",
            app.clone(),
        ),
        (by_reference, "rollout/db", app.clone()),
        (config, "dc/db", json!({"deploymentconfig": "db"})),
        (
            json!({"apiVersion": "template.openshift.io/v1", "kind": "Template", "objects": [parameterised],
                "parameters": [{"name": "NAME", "value": "db"}]}),
            "dc/db",
            app.clone(),
        ),
        (
            object("kubevirt.io/v1", "VirtualMachine", &machine),
            "vm/db",
            json!({"vm.kubevirt.io/name": "db"}),
        ),
        (
            object(
                "serving.knative.dev/v1",
                "Service",
                &json!({"template": template}),
            ),
            "ksvc/db",
            json!({"serving.knative.dev/service": "db"}),
        ),
        (
            object("apps.kruise.io/v1beta1", "StatefulSet", &usual),
            "sts/db",
            app.clone(),
        ),
        (
            object("example.com/v1", "Shard", &json!({"groups": [usual, usual]})),
            "shard/db",
            app.clone(),
        ),
    ] {
        let ask =
            |arguments: &str, policy: &str| run_on(arguments, format!("{WEB}---\n{workload}\n---\n{policy}"));
        let explain = format!("explain -f - --from web --to {name} --port 80");
        let policy = isolating(&labels).to_string();
        assert_eq!(
            [ask(&explain, "").code, ask(&explain, &policy).code],
            [0, 1],
            "{workload}"
        );
        let check = ask("check -f - --strict", &policy);
        assert_eq!(check.code, 0, "{workload}: {check:?}");
    }

    let pattern = object(
        "kyverno.io/v1",
        "Policy",
        &json!({"rules": [{"validate": {"pattern": {"spec": usual}}}]}),
    );
    assert_eq!(
        run_on("matrix -f -", format!("{WEB}---\n{pattern}")),
        run_on("matrix -f -", WEB)
    );
}

#[test]
fn an_operators_pods_are_named_and_their_policy_is_not_called_idle() {
    let policy = isolating(&json!({"app": "prometheus"}));
    for (kind, spec, code) in [
        ("Prometheus", "{}", "skipped"),
        ("Database", "{instances: 3}", "skipped"),
        ("Search", "{podTemplate: {metadata: {labels: {a: b}}}}", "skipped"),
        (
            "Rollout",
            "{workloadRef: {kind: Deployment, name: absent}}",
            "skipped",
        ),
        ("ServiceMonitor", "{endpoints: []}", "selects-nothing"),
    ] {
        let object =
            format!("{{apiVersion: example.com/v1, kind: {kind}, metadata: {{name: a}}, spec: {spec}}}");
        let report = run_on("check -f - -o json", format!("{WEB}---\n{object}\n---\n{policy}")).json();
        let codes: Vec<_> = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|found| &found["code"])
            .collect();
        assert_eq!(codes, [code], "{kind}");
    }
}

#[test]
fn files_that_are_no_manifests_are_named_and_stop_nothing() {
    let repository = Repository::new(&[
        ("app/web.yaml", WEB),
        ("app/disabled.yaml", "# apiVersion: v1\n"),
        ("package.json", "{\"name\": \"a\"}"),
        ("tsconfig.json", "{ // a comment\n}"),
        ("grafana.yaml", "apiVersion: 1\ndatasources: []"),
        ("chart/Chart.yaml", "name: a"),
        ("chart/templates/policy.yaml", "apiVersion: {{ .Values.a }\n"),
    ]);
    let link = |name: &str, target: &str| symlink(target, repository.0.path().join(name)).unwrap();
    link("bazel-out", "not-built");
    link("app/self", ".");
    let matrix = repository.run("matrix -f @");
    assert!(
        matrix.code == 0
            && matrix.out.contains("default/web")
            && matrix.err.contains("grafana.yaml, package.json, tsconfig.json"),
        "{matrix:?}"
    );
    assert_eq!(
        repository.run("check -f @ -o json").json()["notRead"],
        json!(["Helm chart chart"])
    );
    assert_eq!(
        ["@", "@/app"].map(|path| repository.run(&format!("check --strict -f {path}")).code),
        [1, 0]
    );
    let chart = repository.run("matrix -f @/chart");
    assert!(
        chart.code == 2 && chart.err.contains("helm template"),
        "{chart:?}"
    );

    link("app/policy.yaml", "absent.yaml");
    assert_eq!(repository.run("matrix -f @").code, 2);
    // This writes the link's target.
    repository.write("app/policy.yaml", "apiVersion: networking.k8s.io/v1\nkind: [\n");
    assert_eq!(repository.run("matrix -f @").code, 2);
}

#[test]
fn diff_fails_when_something_that_it_cannot_read_changes() {
    let release = "{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: a},
        spec: {values: {open: no}, valuesFrom: [{kind: ConfigMap, name: values}]}}";
    let values = "{apiVersion: v1, kind: ConfigMap, metadata: {name: values}, data: {open: 'no'}}";
    let operated = "{apiVersion: example.com/v1, kind: Database, metadata: {name: a}, spec: {replicas: 1, podLabels: {open: 'no'}}}";
    let replaced = "{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {open: 'no'}}}";
    let files = [
        ("chart/templates/policy.yaml", "{{ if no }}", "Helm chart chart"),
        ("values-prod.yaml", "open: no", "values-prod.yaml"),
        (
            "logs-values.yaml",
            "kind: DaemonSet\nopen: no",
            "logs-values.yaml",
        ),
        ("environments/prod.yaml", "public: no", "environments/prod.yaml"),
        ("policy.jsonnet", "networkPolicy.new(no)", "policy.jsonnet"),
        ("dev/release.yaml", release, "HelmRelease default/a"),
        ("prod/release.yaml", release, "HelmRelease default/a"),
        ("prod/settings.yaml", values, "HelmRelease default/a"),
        ("database.yaml", operated, "Database default/a"),
        ("dev/web.yaml", replaced, "the earlier Pod default/web"),
    ];
    let repository = Repository::new(&[]);
    for side in ["old", "new"] {
        repository.write(&format!("{side}/web.yaml"), WEB);
        repository.write(&format!("{side}/chart/Chart.yaml"), "name: a");
        repository.write(&format!("{side}/chart/values.yaml"), "public: no");
        for (file, text, _) in files {
            repository.write(&format!("{side}/{file}"), text);
        }
    }
    let diff = |options: &str| repository.run(&format!("diff @/old @/new {options}"));
    repository.write(
        "new/database.yaml",
        &operated.replace("replicas: 1", "replicas: 2"),
    );
    let same = diff("--fail-on any");
    assert!(
        same.code == 0 && same.out.contains("Helm chart chart"),
        "{same:?}"
    );
    for (file, text, name) in files {
        repository.write(&format!("new/{file}"), &text.replace("no", "yes"));
        let change = diff("--fail-on opened -o json");
        assert_eq!(
            (change.code, &change.json()["changedNotRead"]),
            (1, &json!([name])),
            "{file}"
        );
        repository.write(&format!("new/{file}"), text);
    }
    repository.write("new/values-prod.yaml", "open: yes");
    for format in ["text", "markdown", "sarif", "github"] {
        let change = diff(&format!("--fail-on opened -o {format}"));
        assert!(
            change.code == 1 && change.out.contains("may have changed"),
            "{change:?}"
        );
    }
    assert_eq!(diff("--fail-on none").code, 0);
}
