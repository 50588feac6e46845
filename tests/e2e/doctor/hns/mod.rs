//! `fairlead.exe doctor --hns` under Wine, against the stand-in for `computenetwork.dll`. They show that
//! the report follows what the stand-in is set to do, and say nothing of what real HNS does.

mod answers;
mod safety;

use std::cell::Cell;
use std::process::Command;

use fairlead_testkit::hns::{
    AZURE_NETWORK, Behaviour, DIR_VARIABLE, Endpoint, Entry, Hns, Mark, Nic, Verb, node, pod_endpoint,
    presets,
};
use fairlead_testkit::{MissingPrerequisite, Netns, Wine};
use serde_json::Value;

use super::Doctor;
use crate::windows::objects::WEB;

const SCRATCH: &str = "fairlead-doctor-scratch";
const REMOTE: &str = "198.18.7.7";

struct Fixture {
    wine: Wine,
    netns: Netns,
    nodes: Cell<u32>,
}

/// A node with one pod, and one of kube-proxy's remote endpoints.
struct Node<'a> {
    fixture: &'a Fixture,
    hns: Hns,
    pod: Nic,
    remote: Nic,
}

struct Run {
    code: i32,
    report: Value,
    errors: String,
}

impl Fixture {
    fn new() -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new("hns-probe")?;
        Ok(Self {
            wine: Wine::new(&netns)?,
            netns,
            nodes: Cell::new(0),
        })
    }

    fn node(&self, behaviour: Behaviour) -> Node<'_> {
        let hns = Hns::new(
            &self
                .netns
                .dir()
                .join(format!("hns-{}", self.nodes.replace(self.nodes.get() + 1))),
        );
        hns.set_behaviour(behaviour);
        let remote = Endpoint {
            remote: true,
            namespace: None,
            state: node::CREATED,
            ..pod_endpoint(&[REMOTE], vec![])
        };
        Node {
            fixture: self,
            pod: hns.attach(&[WEB], presets::aks()),
            remote: hns.add(remote),
            hns,
        }
    }
}

impl Node<'_> {
    fn fairlead(&self) -> Command {
        let mut command = self.fixture.wine.fairlead();
        command.env(DIR_VARIABLE, self.hns.dir());
        command
    }

    fn command(&self, arguments: &str) -> Command {
        Doctor::through(self.fairlead(), &format!("--hns -o json {arguments}")).0
    }

    /// With a timeout so long that no size is passed over on a busy machine.
    #[track_caller]
    fn run(&self, arguments: &str) -> Run {
        let run = Run::of(self.command(&format!("--hns-timeout 5m {arguments}")));
        self.assert_as_found();
        run
    }

    /// What is held under the scratch name: the endpoints, and the number of networks.
    fn scratch(&self) -> (Vec<Endpoint>, usize) {
        self.hns.inspect(|node, _| {
            let endpoints = node
                .endpoints
                .values()
                .filter(|endpoint| endpoint.name == SCRATCH)
                .cloned();
            (
                endpoints.collect(),
                node.networks
                    .values()
                    .filter(|network| network.name == SCRATCH)
                    .count(),
            )
        })
    }

    fn is_stalled(&self, verb: Verb) -> bool {
        self.hns.inspect(|_, all| {
            all.iter()
                .any(|entry| matches!(entry, Entry::Stalled(call) if call.verb == verb))
        })
    }

    fn count(&self, verb: Verb) -> usize {
        self.hns
            .calls_since(Mark::START, |finished| finished.call.verb == verb)
            .len()
    }

    #[track_caller]
    fn assert_as_found(&self) {
        assert_eq!(self.scratch(), (vec![], 0), "something is left");
        let theirs = [&self.pod.id, &self.remote.id, AZURE_NETWORK];
        let changes = self.hns.calls_since(Mark::START, |finished| {
            theirs
                .iter()
                .any(|id| finished.call.is(Verb::Modify, id) || finished.call.is(Verb::Delete, id))
        });
        assert_eq!(changes, []);
        assert_eq!(self.pod.policies(), presets::aks());
    }
}

impl Run {
    fn of(mut command: Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            report: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            errors: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    #[track_caller]
    fn exits(&self, code: i32, words: &str) -> &Self {
        assert!(
            self.code == code && self.errors.contains(words),
            "{}: {}\n{:#}",
            self.code,
            self.errors,
            self.report
        );
        self
    }

    fn question(&self, number: usize) -> &Value {
        &self.report["questions"][number - 1]
    }

    #[track_caller]
    fn has(&self, number: usize, verdict: &str, words: &str) -> &Self {
        let is_it =
            |seen: &Value| seen["verdict"] == verdict && seen["found"].as_str().unwrap().contains(words);
        let evidence = self.question(number)["evidence"].as_array().unwrap();
        assert!(
            evidence.iter().any(is_it),
            "no {verdict} with {words:?} in {:#}",
            self.question(number)
        );
        self
    }
}

#[test]
fn on_linux_it_is_an_error_and_its_options_need_each_other() {
    let text = |arguments| Doctor::through(Command::new(super::FAIRLEAD), arguments).text();
    assert_eq!(
        text("--hns"),
        "error: only Windows has HNS: run this on a Windows node\n[exit 2]"
    );
    for (arguments, words) in [
        ("--hns --hns-network azure", "--hns-address"),
        ("--hns --hns-address 198.18.0.9", "--hns-network"),
        ("--hns-timeout 5s", "required"),
        ("--hns --hns-timeout 0s", "from 1s to 5m"),
    ] {
        let text = text(arguments);
        assert!(
            text.contains(words) && text.ends_with("[exit 2]"),
            "{arguments}: {text}"
        );
    }
}
