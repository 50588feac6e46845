//! A pod network, manifest files and an agent that enforces them.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use fairlead_testkit::pods::{Host, Outcome, PodNetwork, Probe, Topology, Traffic, send};
use fairlead_testkit::{
    Agent, AgentSpec, MissingPrerequisite, Netns, Signal, TIMEOUT, tool, wait_until, write_then_rename,
};
use serde_json::{Value, json};

use super::objects::{for_all, ingress, node};
use super::ruleset;
use crate::windows::objects::pod;

pub const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");
pub const COMMITS: &str = r#"fairlead_nft_commits_total{result="ok"}"#;
pub const FAILED_COMMITS: &str = r#"fairlead_nft_commits_total{result="error"}"#;
pub const REPAIRS: &str = "fairlead_nft_drift_repairs_total";

pub struct Fixture {
    agent: Option<Agent>,
    /// The agent finds no program in its `PATH`, and no timer of its own hides a missed event.
    pub spec: AgentSpec,
    network: PodNetwork,
    objects: BTreeMap<String, Value>,
    edits: u16,
}

impl Deref for Fixture {
    type Target = PodNetwork;

    fn deref(&self) -> &PodNetwork {
        &self.network
    }
}

impl Fixture {
    pub fn new(topology: Topology) -> Result<Self, MissingPrerequisite> {
        tool("nft")?;
        let network = PodNetwork::new(topology)?;
        let netns = network.node.netns();
        let no_programs = netns.dir().join("no-programs");
        fs::create_dir(&no_programs).unwrap();
        let spec = AgentSpec::new(netns, FAIRLEAD)
            .roles("policy")
            .flag("--resync", "1h")
            .env("PATH", no_programs);
        let mut fixture = Self {
            agent: None,
            spec,
            network,
            objects: BTreeMap::new(),
            edits: 0,
        };
        fixture.stage([node()]);
        Ok(fixture)
    }

    pub fn routed() -> Result<Self, MissingPrerequisite> {
        Self::new(Topology::Routed)
    }

    pub fn netns(&self) -> &Netns {
        self.node.netns()
    }

    pub fn agent(&self) -> &Agent {
        self.agent.as_ref().expect("a started agent")
    }

    /// A metric of the running agent. One that is absent has counted nothing.
    pub fn count(&self, selector: &str) -> u64 {
        self.agent().metric(selector).unwrap_or(0.0) as u64
    }

    pub fn manifest(&self) -> PathBuf {
        self.netns().dir().join("cluster.json")
    }

    /// Adds or replaces objects, for the next write.
    pub fn stage(&mut self, objects: impl IntoIterator<Item = Value>) {
        self.objects
            .extend(objects.into_iter().map(|object| (key(&object), object)));
    }

    pub fn unstage(&mut self, object: &Value) {
        self.objects
            .remove(&key(object))
            .expect("an object that was applied");
    }

    /// Writes the manifests, and does not wait.
    pub fn write(&self) {
        let items: Vec<_> = self.objects.values().collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        write_then_rename(self.manifest(), list.to_string());
    }

    /// Starts an agent on the manifests, and does not wait.
    pub fn launch(&mut self) {
        self.write();
        self.agent = Some(self.spec.clone().manifests(self.manifest()).start());
    }

    pub fn stop(&mut self) {
        let agent = self.agent.take().expect("a started agent");
        assert!(agent.terminate().success() && !agent.output().contains("panicked"));
    }

    /// Returns once these objects, and all that is staged, are in force. It starts an agent if none runs.
    ///
    /// A reload is one change, so an isolated pod that takes a new address with each shows when it is done.
    #[track_caller]
    pub fn apply(&mut self, objects: impl IntoIterator<Item = Value>) {
        self.edits += 1;
        let address = format!("198.19.{}.{}", self.edits / 100, 100 + self.edits % 100);
        self.stage(objects);
        self.stage([
            pod("marker/marker", &[&address]),
            for_all(ingress("marker/marker", "", json!([]))),
        ]);
        match self.agent {
            Some(_) => self.write(),
            None => self.launch(),
        }
        self.agent().wait_ready();
        wait_until("the manifests to be in force", TIMEOUT, || {
            ruleset::text(self.netns()).contains(&address)
        });
    }

    #[track_caller]
    pub fn delete(&mut self, object: &Value) {
        self.unstage(object);
        self.apply([]);
    }
}

/// Stops the agent until SIGCONT. On a busy machine, its threads can run on for a while after the signal.
#[track_caller]
pub fn suspend(agent: &Agent) {
    agent.signal(Signal::SIGSTOP);
    wait_until("every thread of the agent to stop", TIMEOUT, || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", agent.pid()))
            .unwrap()
            .flatten();
        threads.all(|thread| {
            fs::read_to_string(thread.path().join("status")).is_ok_and(|status| status.contains("(stopped)"))
        })
    });
}

fn key(object: &Value) -> String {
    format!(
        "{}/{}/{}",
        object["kind"], object["metadata"]["namespace"], object["metadata"]["name"]
    )
}

/// Probes of one port number, in each of TCP, UDP and SCTP and in both families.
pub fn on_port(client: &Host, server: &Host, port: u16) -> Vec<Probe> {
    [Traffic::Tcp, Traffic::Udp, Traffic::Sctp]
        .iter()
        .flat_map(|kind| client.probes(server, kind(port)))
        .collect()
}

pub fn tcp(client: &Host, server: &Host, port: u16) -> Vec<Probe> {
    client.probes(server, Traffic::Tcp(port))
}

pub fn udp(client: &Host, server: &Host, port: u16) -> Vec<Probe> {
    client.probes(server, Traffic::Udp(port))
}

#[track_caller]
pub fn wait_for_all(probes: &[Probe], expected: Outcome) {
    wait_until(
        &format!("{} and its like to be {expected:?}", probes[0]),
        TIMEOUT,
        || send(probes).iter().all(|outcome| *outcome == expected),
    );
}
