//! A stand-in for containerd and Azure CNI on an AKS node. It runs the installed plugin as our conflist says.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use fairlead_testkit::hns::node::CREATED;
use fairlead_testkit::hns::{Endpoint, Nic, pod_endpoint, presets};
use serde_json::{Value, json};

use crate::cni::fixture::Answer;
use crate::windows::fixture::Fixture;
use crate::windows::objects::pod;

pub const REAL_CONFLIST: &str = "netconf/10-azure.conflist";
pub const OUR_CONFLIST: &str = "netconf/00-policy.fairlead.conflist";
pub const PLUGIN: &str = "bin/fairlead.exe";

/// Returns a path under `C:\k\azurecni`.
pub fn cni_path(fixture: &Fixture, name: &str) -> PathBuf {
    fixture.wine().drive_c().join("k/azurecni").join(name)
}

pub fn our_conflist(fixture: &Fixture) -> Option<Value> {
    Some(serde_json::from_slice(&fs::read(cni_path(fixture, OUR_CONFLIST)).ok()?).unwrap())
}

pub struct Sandbox {
    pub nic: Nic,
    pub netns: String,
    /// How long an ADD waits for an agent that is down.
    pub wait_seconds: u8,
    container: String,
    arguments: String,
    address: String,
}

impl Sandbox {
    /// Creates a Pod that reports no address, and an endpoint that no container has attached.
    pub fn new(fixture: &mut Fixture, name: &str, app: &str, address: &str) -> Self {
        let mut object = pod(name, &[address]);
        object["metadata"]["labels"]["app"] = app.into();
        object["status"] = json!({"phase": "Pending"});
        fixture.apply([object.clone()]);
        let metadata = &fixture.api().get(&object).unwrap()["metadata"];
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| metadata[key].as_str().unwrap());
        let nic = fixture.hns.add(Endpoint {
            state: CREATED,
            ..pod_endpoint(&[address], presets::aks())
        });
        Self {
            netns: nic.endpoint().namespace.unwrap().to_uppercase(),
            nic,
            wait_seconds: 0,
            container: format!("sandbox-of-{name}"),
            arguments: format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"),
            address: address.into(),
        }
    }

    pub fn spawn(&self, fixture: &Fixture, command: &str) -> Child {
        let conflist = our_conflist(fixture).unwrap();
        let mut config = conflist["plugins"][1].clone();
        config["name"] = conflist["name"].clone();
        config["cniVersion"] = conflist["cniVersion"].clone();
        config["waitSeconds"] = self.wait_seconds.into();
        config["prevResult"] = self.result();
        let mut plugin = (fixture.wine().program(&cni_path(fixture, PLUGIN)))
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", &self.container)
            .env("CNI_IFNAME", "eth0")
            .env("CNI_NETNS", &self.netns)
            .env("CNI_ARGS", &self.arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = plugin.stdin.take().unwrap();
        input.write_all(config.to_string().as_bytes()).unwrap();
        plugin
    }

    pub fn run(&self, fixture: &Fixture, command: &str) -> Answer {
        self.settle(fixture, finish(self.spawn(fixture, command)))
    }

    /// Repeats an ADD, as the kubelet does, if only a slow machine has made the agent refuse it.
    fn settle(&self, fixture: &Fixture, mut answer: Answer) -> Answer {
        let is_late = |answer: &Answer| {
            let message = answer.output["msg"].as_str().unwrap_or_default();
            [
                "knows no pod",
                "has not listed",
                "in force after",
                "bindings in time",
            ]
            .iter()
            .any(|words| message.contains(words))
        };
        for _ in 0..10 {
            if is_late(&answer) {
                answer = finish(self.spawn(fixture, "ADD"));
            }
        }
        answer
    }

    #[track_caller]
    pub fn assert_starts(&self, fixture: &Fixture, add: Child) {
        let answer = self.settle(fixture, finish(add));
        assert!(answer.success && answer.output == self.result(), "{answer:?}");
    }

    #[track_caller]
    pub fn start(&self, fixture: &Fixture) {
        self.assert_starts(fixture, self.spawn(fixture, "ADD"));
    }

    /// Azure CNI's result names no endpoint.
    fn result(&self) -> Value {
        json!({
            "cniVersion": "0.3.0",
            "interfaces": [{"name": "eth0"}],
            "ips": [{"version": "4", "address": format!("{}/16", self.address)}],
        })
    }
}

pub fn finish(plugin: Child) -> Answer {
    let ended = plugin.wait_with_output().unwrap();
    Answer {
        success: ended.status.success(),
        output: serde_json::from_slice(&ended.stdout).unwrap_or_default(),
        stderr: String::from_utf8_lossy(&ended.stderr).into(),
    }
}
