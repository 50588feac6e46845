//! The hook of `helm uninstall`, where it must change nothing or cannot finish. No controller runs here, so the test
//! starts the Job's command itself, and writes the DaemonSets' statuses.

use fairlead_testkit::{ApiServer, Netns, require};
use serde_json::{Value, json};

use super::helm::{Helm, Rendered};
use super::{FAIRLEAD, texts};

struct Fixture {
    helm: Helm,
    api: ApiServer,
    netns: Netns,
}

#[test]
fn a_chart_that_is_only_rendered_has_no_hook() {
    let chart = require!(Helm::offline()).render("", &json!({}));
    assert!(!json!(chart.0).to_string().contains("helm.sh/hook"));
}

#[test]
fn the_hook_acts_only_during_an_uninstall_and_fails_until_every_node_is_clean() {
    let netns = require!(Netns::new("hook"));
    let api = require!(ApiServer::start(&netns));
    let helm = require!(Helm::on(&netns, &api.kubeconfig()));
    let fixture = Fixture { helm, api, netns };
    let helm = &fixture.helm;
    helm.apply("", &json!({"linux": {"roles": ["policy", "snat"]}}));
    let agents = fixture.specs();
    fixture.assert_hook_fails("shows that Helm is uninstalling fairlead, so nothing was changed");
    assert_eq!(fixture.specs(), agents);

    fixture.begin_uninstall();
    fixture.assert_hook_fails("fairlead-linux has not begun");
    let [linux, windows] = fixture.specs();
    for spec in [&linux, &windows] {
        assert_eq!(args(spec)[0], "uninstall");
        assert_eq!(spec["updateStrategy"]["rollingUpdate"]["maxUnavailable"], "100%");
    }
    assert!(args(&linux).contains(&"--keep-snat"));

    // One Windows node is down and still has its old pod, which may even count as ready.
    fixture.report("linux", [3, 3, 3]);
    for status in [[2, 1, 2], [2, 2, 1]] {
        fixture.report("windows", status);
        fixture.assert_hook_fails("error: fairlead-windows has cleaned 1 of 2 nodes");
    }
    fixture.assert_hook_fails("helm -n kube-system rollback fairlead 1");
    fixture.report("windows", [2, 2, 2]);
    assert_eq!(fixture.run_hook(), Ok(()));

    helm.run("helm rollback fairlead 1");
    assert_eq!(fixture.specs(), agents);
    fixture.assert_hook_fails("so nothing was changed");

    helm.apply("", &json!({"windows": {"roles": ["policy", "ipam"]}}));
    let agents = fixture.specs();
    fixture.begin_uninstall();
    fixture.assert_hook_fails("first run: helm -n kube-system rollback fairlead 3");
    assert_eq!(fixture.specs(), agents);
    helm.run("helm rollback fairlead 3");
    helm.apply("--reuse-values", &json!({"uninstall": {"enabled": true}}));
    fixture.begin_uninstall();
    for os in ["linux", "windows"] {
        fixture.report(os, [1, 1, 1]);
    }
    assert_eq!(fixture.run_hook(), Ok(()));
}

impl Fixture {
    /// Helm gives up on the Job, which never runs.
    fn begin_uninstall(&self) {
        let mut uninstall = self.helm.command("helm uninstall fairlead --timeout 1s");
        assert!(!uninstall.output().unwrap().status.success());
    }

    fn run_hook(&self) -> Result<(), String> {
        let hooks = Rendered(serde_saphyr::from_multiple(&self.helm.run("helm get hooks fairlead")).unwrap());
        let mut command = self.netns.command(FAIRLEAD);
        command.args(args(&hooks.get("Job", "fairlead-pre-delete")["spec"]));
        command
            .args(["--timeout=0s", "--kubeconfig"])
            .arg(self.api.kubeconfig());
        let output = command.output().unwrap();
        let error = || String::from_utf8_lossy(&output.stderr).into();
        output.status.success().then_some(()).ok_or_else(error)
    }

    #[track_caller]
    fn assert_hook_fails(&self, words: &str) {
        let error = self.run_hook().unwrap_err();
        assert!(error.contains(words), "{error}");
    }

    fn specs(&self) -> [Value; 2] {
        ["linux", "windows"].map(|os| self.api.get(&daemon_set(os)).unwrap()["spec"].take())
    }

    fn report(&self, os: &str, [nodes, updated, ready]: [u32; 3]) {
        let set = self.api.get(&daemon_set(os)).unwrap();
        let status = json!({
            "observedGeneration": set["metadata"]["generation"],
            "desiredNumberScheduled": nodes, "updatedNumberScheduled": updated, "numberReady": ready,
        });
        self.api.patch_status(&set, &status);
    }
}

fn args(spec: &Value) -> Vec<&str> {
    texts(&spec["template"]["spec"]["containers"][0]["args"])
}

fn daemon_set(os: &str) -> Value {
    let metadata = json!({"namespace": "kube-system", "name": format!("fairlead-{os}")});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata})
}
