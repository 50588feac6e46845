//! A node with an API server, and an agent's account whose rights can change.

use std::fs;
use std::path::PathBuf;

use fairlead_testkit::{
    AgentSpec, ApiServer, MissingPrerequisite, Netns, TIMEOUT, upstream_data, wait_until,
};
use serde_json::{Value, json};

use crate::linux::fixture::{FAIRLEAD, Fixture};
use crate::linux::objects::{node, with};
use crate::windows::fixture::minimal_rbac_rules;

pub const POLICIES: &str = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";

pub struct Cluster {
    pub fixture: Fixture,
    pub api: ApiServer,
    /// Its account starts with the rights of version 0.1.
    pub spec: AgentSpec,
    kubeconfig: PathBuf,
    definitions: PathBuf,
}

impl Cluster {
    pub fn new() -> Result<Self, MissingPrerequisite> {
        let definitions = upstream_data("cnp/crds")?;
        let fixture = Fixture::routed()?;
        let api = ApiServer::start(fixture.netns())?;
        // Server-side apply cannot take two addresses of one type.
        api.patch_status(&api.apply(&with(node(), "status", json!({}))), &node()["status"]);
        let kubeconfig = api.kubeconfig_for("fairlead", released_rights());
        Ok(Self {
            spec: fixture.spec.clone().kubeconfig(&kubeconfig),
            fixture,
            api,
            kubeconfig,
            definitions,
        })
    }

    /// Installs or replaces the definition, and returns it. `channel` is `standard` or `experimental`.
    pub fn install(&self, channel: &str) -> Value {
        let yaml = fs::read_to_string(self.definitions.join(format!("{channel}.yaml"))).unwrap();
        self.api.apply_yaml(&yaml).remove(0)
    }

    pub fn set_guardrail_rights(&self, are_granted: bool) {
        self.grant(if are_granted {
            &["clusternetworkpolicies", "services"]
        } else {
            &[]
        });
    }

    /// Gives the account the rights of version 0.1, and those for these resources.
    pub fn grant(&self, resources: &[&str]) {
        let mut rights = released_rights();
        let verbs = ["list", "watch"];
        let more = [
            json!({"apiGroups": ["policy.networking.k8s.io"], "resources": ["clusternetworkpolicies"], "verbs": verbs}),
            json!({"apiGroups": [""], "resources": ["services"], "resourceNames": ["kube-dns"], "verbs": verbs}),
        ];
        let is_granted = |rule: &Value| resources.iter().any(|name| rule["resources"][0] == *name);
        rights
            .as_array_mut()
            .unwrap()
            .extend(more.into_iter().filter(is_granted));
        self.api.kubeconfig_for("fairlead", rights);
    }

    #[track_caller]
    pub fn wait_for_status(&self, code: i32, words: &str) {
        wait_for_status(self.fixture.netns(), &self.spec, code, words);
    }

    /// Returns all that `compile` prints for the node, with the agent's rights.
    pub fn compile(&self) -> String {
        let mut compile = self.fixture.netns().command(FAIRLEAD);
        compile.args(["compile", "--target", "hns", "--node", "n1", "--kubeconfig"]);
        let output = compile.arg(&self.kubeconfig).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    /// Waits for a finding of the check `cluster-policy`.
    #[track_caller]
    pub fn wait_for_doctor(&self, status: &str, words: &str) {
        wait_until(&format!("doctor to give {status}: {words}"), TIMEOUT, || {
            let mut doctor = self.fixture.netns().command(FAIRLEAD);
            doctor
                .args(["doctor", "-o", "json", "--kubeconfig"])
                .arg(&self.kubeconfig);
            let report: Value = serde_json::from_slice(&doctor.output().unwrap().stdout).unwrap();
            assert_eq!(report["unsupportedPolicies"][0], Value::Null);
            report["checks"].as_array().unwrap().iter().any(|check| {
                check["name"] == "cluster-policy"
                    && check["status"] == status
                    && check["found"].as_str().unwrap().contains(words)
            })
        });
    }
}

fn released_rights() -> Value {
    minimal_rbac_rules(&["pods", "namespaces", "nodes"])
}

#[track_caller]
pub fn wait_for_status(netns: &Netns, spec: &AgentSpec, code: i32, words: &str) {
    wait_until(&format!("status to exit {code} with {words:?}"), TIMEOUT, || {
        let mut status = netns.command(FAIRLEAD);
        let output = status
            .args(["status", "--state-dir"])
            .arg(spec.state_dir())
            .output()
            .unwrap();
        output.status.code() == Some(code) && String::from_utf8_lossy(&output.stdout).contains(words)
    });
}
