//! A Windows node under test: the agent, its HNS, and the source of its objects.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::thread;

use fairlead_testkit::hns::{DIR_VARIABLE, Hns, Nic, presets};
use fairlead_testkit::{
    Agent, AgentSpec, ApiServer, MissingPrerequisite, Netns, TIMEOUT, Wine, wait_until, write_then_rename,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::invariants;
use super::objects::{NODE_IP, node, pod};

/// The parts that are slow to start. Several fixtures use them in turn.
pub struct SharedSetup {
    wine: Wine,
    netns: Netns,
    api: Option<(ApiServer, PathBuf)>,
}

pub struct Fixture {
    agent: Option<Agent>,
    pub hns: Hns,
    /// The next agent is started from this.
    pub spec: AgentSpec,
    /// The key is the kind, the namespace and the name.
    objects: BTreeMap<String, Value>,
    dir: TempDir,
    setup: Rc<SharedSetup>,
}

impl SharedSetup {
    /// Starts a real API server, with an account that has only the rights that the policy role needs.
    pub fn with_api_server() -> Result<Rc<Self>, MissingPrerequisite> {
        let mut setup = Self::new()?;
        let api = ApiServer::start(&setup.netns)?;
        let kubeconfig = api.kubeconfig_for("fairlead", minimal_rbac_rules(&["pods", "namespaces", "nodes"]));
        setup.api = Some((api, kubeconfig));
        Ok(Rc::new(setup))
    }

    fn new() -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new("windows")?;
        Ok(Self {
            wine: Wine::new(&netns)?,
            netns,
            api: None,
        })
    }
}

pub fn minimal_rbac_rules(core_resources: &[&str]) -> Value {
    json!([
        {"apiGroups": [""], "resources": core_resources, "verbs": ["list", "watch"]},
        {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["list", "watch"]},
        {"apiGroups": ["", "events.k8s.io"], "resources": ["events"], "verbs": ["create"]},
    ])
}

impl Fixture {
    /// A fixture that reads manifest files.
    pub fn new() -> Result<Self, MissingPrerequisite> {
        Ok(Self::on(&Rc::new(SharedSetup::new()?)))
    }

    /// The fixture has an empty HNS, no saved state, and no object but the Node.
    pub fn on(setup: &Rc<SharedSetup>) -> Self {
        let dir = tempfile::tempdir_in(setup.netns.dir()).unwrap();
        let hns = Hns::new(&dir.path().join("hns"));
        let mut fixture = Self {
            agent: None,
            spec: base_spec(setup, &hns, &dir),
            hns,
            objects: BTreeMap::new(),
            dir,
            setup: setup.clone(),
        };
        fixture.spec = match &setup.api {
            Some((_, kubeconfig)) => fixture.spec.clone().kubeconfig(kubeconfig),
            None => fixture.spec.clone().manifests(fixture.manifests()),
        };
        fixture.apply([node("n1", &[NODE_IP])]);
        fixture
    }

    /// Returns a fresh fixture on the same setup, for the next round of a scenario.
    pub fn renew(self) -> Self {
        let setup = self.setup.clone();
        drop(self);
        Self::on(&setup)
    }

    pub fn api(&self) -> &ApiServer {
        &self.setup.api.as_ref().expect("a fixture with an API server").0
    }

    pub fn netns(&self) -> &Netns {
        &self.setup.netns
    }

    pub fn wine(&self) -> &Wine {
        &self.setup.wine
    }

    pub fn manifests(&self) -> PathBuf {
        self.dir.path().join("objects.yaml")
    }

    /// The same agent, with a kubeconfig of this content as its source.
    pub fn spec_with_kubeconfig(&self, kubeconfig: &str) -> AgentSpec {
        let path = self.dir.path().join("kubeconfig");
        write_then_rename(&path, kubeconfig);
        self.spec_with_no_source().kubeconfig(path)
    }

    pub fn spec_with_no_source(&self) -> AgentSpec {
        base_spec(&self.setup, &self.hns, &self.dir)
    }

    /// Returns the kubeconfig of the account with the least rights.
    pub fn kubeconfig(&self) -> String {
        std::fs::read_to_string(&self.setup.api.as_ref().expect("a fixture with an API server").1).unwrap()
    }

    /// Returns a `fairlead` command that uses this HNS.
    pub fn fairlead(&self) -> Command {
        let mut command = self.setup.wine.fairlead();
        command.env(DIR_VARIABLE, self.hns.dir());
        command
    }

    pub fn flag(&mut self, name: &str, value: &str) {
        self.spec = self.spec.clone().flag(name, value);
    }

    /// Kills any agent that is running, and starts one.
    pub fn start(&mut self) {
        self.stop();
        self.agent = Some(self.spec.start());
    }

    pub fn stop(&mut self) {
        self.agent = None;
    }

    pub fn agent(&self) -> &Agent {
        self.agent.as_ref().expect("a started agent")
    }

    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, value: usize) {
        wait_until(&format!("{selector} to be {value}"), TIMEOUT, || {
            self.agent().metric(selector) == Some(value as f64)
        });
    }

    #[track_caller]
    pub fn wait_for_some(&self, selector: &str) {
        wait_until(&format!("{selector} to rise"), TIMEOUT, || {
            self.agent().metric(selector) > Some(0.0)
        });
    }

    /// Adds a local pod, with an endpoint as AKS makes it.
    pub fn run_pod(&mut self, name: &str, addresses: &[&str]) -> Nic {
        let nic = self.hns.attach(addresses, presets::aks());
        self.apply([pod(name, addresses)]);
        nic
    }

    /// Creates or replaces objects. In manifests they all change at once.
    pub fn apply(&mut self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            if let Some((api, _)) = &self.setup.api {
                apply_through(api, &object);
            }
            self.objects.insert(key(&object), object);
        }
        self.write_manifests();
    }

    pub fn delete(&mut self, object: &Value) {
        self.objects
            .remove(&key(object))
            .expect("an object that was applied");
        if let Some((api, _)) = &self.setup.api {
            api.delete(object);
        }
        self.write_manifests();
    }

    fn write_manifests(&self) {
        if self.setup.api.is_none() {
            let documents: Vec<_> = self.objects.values().map(Value::to_string).collect();
            write_then_rename(self.manifests(), documents.join("\n---\n") + "\n");
        }
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if thread::panicking() {
            return invariants::print_writes(&self.hns);
        }
        if let Some(agent) = &self.agent {
            agent.assert_running();
            invariants::check_handles_are_closed(&self.hns);
        }
        invariants::check_history(&self.hns);
        self.stop();
        if let Some((api, _)) = &self.setup.api {
            // With no controller, a namespace would never finish terminating.
            let objects = self
                .objects
                .values()
                .filter(|object| object["kind"] != "Namespace");
            for object in objects {
                api.delete(object);
            }
        }
    }
}

/// The spec has no source of objects. Its periods are short, so that "nothing happens for several passes"
/// takes little time.
fn base_spec(setup: &SharedSetup, hns: &Hns, dir: &TempDir) -> AgentSpec {
    AgentSpec::from_command(&setup.netns, &setup.wine.fairlead())
        .env(DIR_VARIABLE, hns.dir())
        .flag("--state-dir", dir.path().join("state"))
        .flag("--resync", "200ms")
        .flag("--peer-coalesce", "100ms")
}

/// Only a deletion can make a pod terminating. Its status comes afterwards, so it is never seen live.
fn apply_through(api: &ApiServer, object: &Value) {
    let mut object = object.clone();
    // Server-side apply would also refuse a Node with two addresses of one type.
    let status = object.as_object_mut().unwrap().remove("status");
    let metadata = object["metadata"].as_object_mut().unwrap();
    metadata.remove("creationTimestamp");
    let is_terminating = metadata.remove("deletionTimestamp").is_some();
    api.apply(&object);
    if is_terminating {
        let [namespace, name] = ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap());
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        let options = json!({"gracePeriodSeconds": 600});
        assert_eq!(
            api.request("DELETE", &path, "application/json", &options).status,
            200
        );
    }
    if let Some(status) = status {
        api.patch_status(&object, &status);
    }
}

fn key(object: &Value) -> String {
    format!(
        "{} {} {}",
        object["kind"], object["metadata"]["namespace"], object["metadata"]["name"]
    )
}
