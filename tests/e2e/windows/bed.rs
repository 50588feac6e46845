//! A Windows node under test: the agent, its HNS, and the source of its objects.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::thread;

use fairlead_testkit::hns::{FOLDER_VARIABLE, Hns, Nic, presets};
use fairlead_testkit::{
    Agent, AgentSpec, ApiServer, Missing, Netns, TIMEOUT, Wine, wait_until, write_then_rename,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::audit;
use super::objects::{NODE_IP, node, pod};

/// What is slow to make, and so serves several beds in turn.
pub struct Site {
    wine: Wine,
    netns: Netns,
    api: Option<(ApiServer, PathBuf)>,
}

pub struct Bed {
    agent: Option<Agent>,
    pub hns: Hns,
    /// The next agent to start.
    pub spec: AgentSpec,
    /// By kind, namespace and name.
    objects: BTreeMap<String, Value>,
    dir: TempDir,
    site: Rc<Site>,
}

impl Site {
    /// A real API server, and an account with the least that the policy role should need.
    pub fn with_api_server() -> Result<Rc<Self>, Missing> {
        let mut site = Self::new()?;
        let api = ApiServer::start(&site.netns)?;
        let kubeconfig = api.kubeconfig_for("fairlead", least_rights(&["pods", "namespaces", "nodes"]));
        site.api = Some((api, kubeconfig));
        Ok(Rc::new(site))
    }

    fn new() -> Result<Self, Missing> {
        let netns = Netns::new("windows")?;
        Ok(Self {
            wine: Wine::new(&netns)?,
            netns,
            api: None,
        })
    }
}

pub fn least_rights(core_resources: &[&str]) -> Value {
    json!([
        {"apiGroups": [""], "resources": core_resources, "verbs": ["list", "watch"]},
        {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["list", "watch"]},
        {"apiGroups": ["", "events.k8s.io"], "resources": ["events"], "verbs": ["create"]},
    ])
}

impl Bed {
    /// A bed that reads manifest files.
    pub fn new() -> Result<Self, Missing> {
        Ok(Self::on(&Rc::new(Site::new()?)))
    }

    /// An empty HNS, no saved state, and no object but the Node.
    pub fn on(site: &Rc<Site>) -> Self {
        let dir = tempfile::tempdir_in(site.netns.dir()).unwrap();
        let hns = Hns::new(&dir.path().join("hns"));
        let mut bed = Self {
            agent: None,
            spec: sourceless(site, &hns, &dir),
            hns,
            objects: BTreeMap::new(),
            dir,
            site: site.clone(),
        };
        bed.spec = match &site.api {
            Some((_, kubeconfig)) => bed.spec.clone().kubeconfig(kubeconfig),
            None => bed.spec.clone().manifests(bed.manifests()),
        };
        bed.apply([node("n1", &[NODE_IP])]);
        bed
    }

    /// A second bed in the same place, for the next round of a scenario.
    pub fn renew(self) -> Self {
        let site = self.site.clone();
        drop(self);
        Self::on(&site)
    }

    pub fn api(&self) -> &ApiServer {
        &self.site.api.as_ref().expect("a bed with an API server").0
    }

    pub fn netns(&self) -> &Netns {
        &self.site.netns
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
        sourceless(&self.site, &self.hns, &self.dir)
    }

    /// That of the account with the least rights.
    pub fn kubeconfig(&self) -> String {
        std::fs::read_to_string(&self.site.api.as_ref().expect("a bed with an API server").1).unwrap()
    }

    /// For a command other than the agent, on this HNS.
    pub fn fairlead(&self) -> Command {
        let mut command = self.site.wine.fairlead();
        command.env(FOLDER_VARIABLE, self.hns.folder());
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

    /// A local pod, with an endpoint as AKS makes it.
    pub fn run_pod(&mut self, name: &str, addresses: &[&str]) -> Nic {
        let nic = self.hns.attach(addresses, presets::aks());
        self.apply([pod(name, addresses)]);
        nic
    }

    /// Creates or replaces objects. In manifests they all change at once.
    pub fn apply(&mut self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            if let Some((api, _)) = &self.site.api {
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
        if let Some((api, _)) = &self.site.api {
            api.delete(object);
        }
        self.write_manifests();
    }

    fn write_manifests(&self) {
        if self.site.api.is_none() {
            let documents: Vec<_> = self.objects.values().map(Value::to_string).collect();
            write_then_rename(self.manifests(), documents.join("\n---\n") + "\n");
        }
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        if thread::panicking() {
            return audit::print_writes(&self.hns);
        }
        if let Some(agent) = &self.agent {
            agent.assert_running();
            audit::handles_are_closed(&self.hns);
        }
        audit::history(&self.hns);
        self.stop();
        if let Some((api, _)) = &self.site.api {
            // With no controller, a namespace would never finish going.
            let objects = self
                .objects
                .values()
                .filter(|object| object["kind"] != "Namespace");
            objects.for_each(|object| api.delete(object));
        }
    }
}

/// Short periods, so that "nothing happens for several passes" takes little time.
fn sourceless(site: &Site, hns: &Hns, dir: &TempDir) -> AgentSpec {
    AgentSpec::from_command(&site.netns, &site.wine.fairlead())
        .env(FOLDER_VARIABLE, hns.folder())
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
