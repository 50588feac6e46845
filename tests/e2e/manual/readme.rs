//! The README's examples, run as they are written, from the root of the checkout.

use std::path::Path;
use std::process::Output;
use std::{env, fs};

use fairlead_testkit::kubelet::RealNode;
use fairlead_testkit::{ApiServer, Netns, repo_root, require, run, tool};
use serde_json::json;

use super::Page;

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");

/// Every example that no test here runs, and why.
const NOT_RUN: [(&str, &str); 5] = [
    ("cargo install --locked --path .", "it is a release build"),
    ("make demo", "it builds; tests/e2e/demo.rs runs what it builds"),
    ("make test", "it runs this test"),
    (
        "make dist",
        "it is a release build; tests/e2e/packages runs its later steps",
    ),
    (
        "skopeo copy oci-archive:dist/fairlead-image-linux-amd64.tar docker://registry.example/fairlead:0.1.0",
        "it needs a registry; the node imports an image of that name instead",
    ),
];

#[derive(Debug, PartialEq)]
enum Needs {
    Files,
    ApiServer,
    Node,
    /// `chart/node` runs these as the steps of the guide to default deny.
    Traffic,
}

struct Example {
    line: String,
    /// What a `console` block shows after it.
    shown: Option<String>,
}

impl Example {
    fn needs(&self) -> Option<Needs> {
        match self.line.split(' ').next().unwrap() {
            _ if guide_steps().contains(&self.line) => Some(Needs::Traffic),
            "fairlead" if self.shown.is_some() => Some(Needs::Files),
            "fairlead" if self.line.contains(" --cluster") => Some(Needs::Node),
            "fairlead" => Some(Needs::ApiServer),
            "helm" | "kubectl" => Some(Needs::Node),
            _ => None,
        }
    }

    /// `no` is an exit code that is an answer, and not a failure.
    #[track_caller]
    fn run(&self, netns: &Netns, kubeconfig: &Path, no: Option<i32>) -> String {
        let path = format!(
            "{}:{}",
            Path::new(FAIRLEAD).parent().unwrap().display(),
            env::var("PATH").unwrap()
        );
        let mut shell = netns.command("timeout");
        shell
            .args(["180", "sh", "-c", &self.line])
            .current_dir(repo_root());
        shell
            .env_clear()
            .env("PATH", path)
            .env("HOME", netns.dir())
            .env("KUBECONFIG", kubeconfig);
        let Output {
            status,
            stdout,
            stderr,
        } = shell.output().unwrap();
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let has_answered = status.success() || (no.is_some() && status.code() == no);
        assert!(
            has_answered && !out.is_empty(),
            "`{}`: {status}\n{out}{err}",
            self.line
        );
        out
    }
}

fn examples() -> Vec<Example> {
    let mut examples = Vec::new();
    for (language, text) in Page::read("README.md").blocks() {
        match language.as_str() {
            "sh" => examples.extend(text.lines().map(|line| {
                let command = line.split(" #").next().unwrap();
                Example {
                    line: command.trim().to_owned(),
                    shown: None,
                }
            })),
            "console" => {
                let sessions = text
                    .strip_prefix("$ ")
                    .expect("a console block starts with a prompt");
                examples.extend(sessions.split("\n$ ").map(|session| {
                    let (line, shown) = session.split_once('\n').unwrap_or((session, ""));
                    Example {
                        line: line.to_owned(),
                        shown: Some(shown.to_owned()),
                    }
                }));
            }
            other => panic!("no test runs a block of `{other}`"),
        }
    }
    examples
}

fn guide_steps() -> Vec<String> {
    let blocks = Page::read("docs/default-deny.md").blocks().into_iter();
    blocks.take(3).map(|(_, text)| text.trim().to_owned()).collect()
}

fn examples_needing(needs: Needs) -> Vec<Example> {
    let found: Vec<_> = examples()
        .into_iter()
        .filter(|example| example.needs().as_ref() == Some(&needs))
        .collect();
    assert!(!found.is_empty(), "no example needs {needs:?}");
    found
}

#[test]
fn each_example_is_run_or_listed() {
    let unrun = examples().into_iter().filter(|example| example.needs().is_none());
    assert_eq!(
        unrun.map(|example| example.line).collect::<Vec<_>>(),
        NOT_RUN.map(|(line, _why)| line)
    );
}

#[test]
fn the_way_to_default_deny_is_the_guides() {
    let shown = examples_needing(Needs::Traffic).into_iter();
    assert_eq!(Vec::from_iter(shown.map(|example| example.line)), guide_steps());
}

#[test]
fn examples_on_files_print_what_is_shown() {
    let netns = require!(Netns::new("readme"));
    for example in examples_needing(Needs::Files) {
        let printed = example.run(&netns, Path::new("/nonexistent"), Some(1));
        assert_eq!(
            printed.trim_end(),
            example.shown.unwrap().trim_end(),
            "{}",
            example.line
        );
    }
}

#[test]
fn the_analysis_commands_read_a_cluster_and_the_chart_installs() {
    require!(tool("helm"));
    let netns = require!(Netns::new("readme"));
    let api = require!(ApiServer::start(&netns));
    for file in ["cluster.yaml", "shop/app.yaml", "shop/policies.yaml"] {
        api.apply_yaml(&fs::read_to_string(repo_root().join("examples").join(file)).unwrap());
    }
    for example in examples_needing(Needs::ApiServer) {
        let answer = example.run(&netns, &api.kubeconfig(), Some(1));
        assert!(
            answer.contains("shop/") || answer.contains("production/"),
            "{}: {answer}",
            example.line
        );
    }

    // A machine that cannot host the real node still gets this far.
    for example in examples_needing(Needs::Node)
        .iter()
        .filter(|example| example.line.starts_with("helm "))
    {
        example.run(&netns, &api.kubeconfig(), None);
    }
    let metadata = json!({"namespace": "kube-system", "name": "fairlead-linux"});
    let agents = api
        .get(&json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata}))
        .unwrap();
    assert_eq!(
        agents["spec"]["template"]["spec"]["containers"][0]["image"],
        pushed_image()
    );
}

#[test]
fn the_steps_for_a_cluster_end_in_a_ready_agent() {
    for name in ["helm", "kubectl", "jq"] {
        require!(tool(name));
    }
    let node = require!(RealNode::start(&[]));
    let archive = node.netns().dir().join("image.tar");
    let mut build = node.netns().command(repo_root().join("scripts/image.sh"));
    run(build.args(["linux", FAIRLEAD]).arg(&archive).arg(pushed_image()));
    node.import_image(&archive);

    let steps = examples_needing(Needs::Node);
    let printed = steps
        .iter()
        .map(|example| example.run(node.netns(), &node.api().kubeconfig(), None));
    let printed: String = printed.collect();
    assert!(
        printed.contains("successfully rolled out") && printed.contains("1 of 1 node healthy"),
        "{printed}"
    );
}

/// The name under which the README's steps push the Linux image.
fn pushed_image() -> String {
    examples()
        .iter()
        .find_map(|example| Some(example.line.split_once("docker://")?.1.to_owned()))
        .unwrap()
}
