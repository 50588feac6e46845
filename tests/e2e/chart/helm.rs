//! Running helm and kubectl, for the release `fairlead` in `kube-system`.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use fairlead_testkit::{MissingPrerequisite, Netns, repo_root, run, run_with_input, tool};
use serde_json::Value;

use super::{items, texts};

pub const CHART: &str = "charts/fairlead";

pub struct Helm {
    netns: Netns,
    kubeconfig: PathBuf,
}

impl Helm {
    /// Returns a helm that has no cluster, and so can only render.
    pub fn offline() -> Result<Self, MissingPrerequisite> {
        Self::on(&Netns::new("helm")?, Path::new("/nonexistent"))
    }

    pub fn on(netns: &Netns, kubeconfig: &Path) -> Result<Self, MissingPrerequisite> {
        tool("helm")?;
        tool("kubectl")?;
        Ok(Self {
            netns: netns.clone(),
            kubeconfig: kubeconfig.to_owned(),
        })
    }

    /// A line such as `helm rollback fairlead`, which must succeed. It runs at the root of the checkout.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run(&mut self.command(line))
    }

    /// Installs or upgrades, and returns the notes. It does not wait for the pods.
    #[track_caller]
    pub fn apply(&self, options: &str, values: &Value) -> String {
        let line = format!("helm upgrade --install fairlead {CHART} {options} --values -");
        run_with_input(&mut self.command(&line), &values.to_string())
    }

    #[track_caller]
    pub fn wait_for_rollout(&self) {
        self.run("kubectl rollout status daemonset/fairlead-linux --timeout 180s");
    }

    #[track_caller]
    pub fn render(&self, options: &str, values: &Value) -> Rendered {
        self.try_render(options, values)
            .unwrap_or_else(|refusal| panic!("{values}: {refusal}"))
    }

    #[track_caller]
    pub fn assert_refuses(&self, values: &Value, words: &str) {
        let refusal = self
            .try_render("", values)
            .err()
            .unwrap_or_else(|| panic!("{values} was accepted"));
        assert!(refusal.contains(words), "{values}: {refusal}");
    }

    fn try_render(&self, options: &str, values: &Value) -> Result<Rendered, String> {
        let mut input = tempfile::tempfile().unwrap();
        write!(input, "{values}").and_then(|()| input.rewind()).unwrap();
        let mut helm = self.command(&format!("helm template fairlead {CHART} {options} --values -"));
        let output = helm.stdin(input).output().unwrap();
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        Ok(Rendered(
            serde_saphyr::from_multiple(&String::from_utf8(output.stdout).unwrap()).unwrap(),
        ))
    }

    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.netns.command(words.next().unwrap());
        // The developer's own plugins, caches and proxy are no part of the test.
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", self.netns.dir())
            .env("KUBECONFIG", &self.kubeconfig)
            .current_dir(repo_root());
        command.arg("--namespace=kube-system").args(words);
        command
    }
}

pub struct Rendered(pub Vec<Value>);

impl Rendered {
    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self
            .0
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    pub fn pod(&self, os: &str) -> &Value {
        &self.get("DaemonSet", &format!("fairlead-{os}"))["spec"]["template"]["spec"]
    }

    pub fn container(&self, os: &str) -> &Value {
        &self.pod(os)["containers"][0]
    }

    /// Those of the Linux pod.
    pub fn host_paths(&self) -> Vec<&str> {
        let volumes = items(&self.pod("linux")["volumes"]).iter();
        volumes
            .filter_map(|volume| volume["hostPath"]["path"].as_str())
            .collect()
    }

    pub fn args(&self, os: &str) -> Vec<&str> {
        texts(&self.container(os)["args"])
    }
}
