//! The API client against a real API server that is behind a proxy, fails, or holds odd objects.

mod agents;
mod explain;
mod objects;
mod outages;
mod proxies;
mod relay;

use std::ffi::OsStr;
use std::process::Output;

use fairlead_testkit::pods::{Host, Probe, assert_answered};
use fairlead_testkit::{AgentSpec, ApiServer, MissingPrerequisite};
use serde_json::{Value, json};

use crate::linux::fixture::{FAIRLEAD, Fixture, tcp};
use crate::linux::objects::{ingress, local, node, with};

/// A node with the pod `web`, which no policy selects yet.
struct Cluster {
    fixture: Fixture,
    api: ApiServer,
    web: Host,
    /// From outside the cluster to `web`.
    probes: Vec<Probe>,
}

impl Cluster {
    fn start() -> Result<Self, MissingPrerequisite> {
        let fixture = Fixture::routed()?;
        let api = ApiServer::start(fixture.netns())?;
        let web = fixture.pod(1);
        api.apply(&with(node(), "status", json!({})));
        api.apply(&local("web", &web));
        let probes = tcp(&fixture.outside(1), &web, 80);
        assert_answered(&probes);
        Ok(Self {
            fixture,
            api,
            web,
            probes,
        })
    }

    fn agent(&self) -> AgentSpec {
        self.fixture.spec.clone().kubeconfig(self.api.kubeconfig())
    }

    /// The exit code and the JSON of `fairlead status`.
    fn status(&self) -> (Option<i32>, Value) {
        let state_dir = self.fixture.spec.state_dir();
        let output = self.fairlead(
            &["status", "-o", "json", "--state-dir", state_dir.to_str().unwrap()],
            &[],
        );
        (
            output.status.code(),
            serde_json::from_slice(&output.stdout).unwrap(),
        )
    }

    fn fairlead(&self, arguments: &[&str], env: &[(&str, &OsStr)]) -> Output {
        let mut command = self.fixture.netns().command(FAIRLEAD);
        command
            .args(arguments)
            .env("KUBECONFIG", self.api.kubeconfig())
            .envs(env.iter().copied());
        command.output().unwrap()
    }
}

fn deny_web() -> Value {
    ingress("deny-web", "web", json!([]))
}
