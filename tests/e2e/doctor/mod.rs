//! `fairlead doctor`, as a user runs it. Links, sockets, chains and pods of the right names stand in
//! for Cilium, a DNS cache and the conflicting agents.

mod agent;
mod cluster;
mod hns;
mod ipam;
mod node;
mod windows;

use std::ffi::OsStr;
use std::process::Command;

use fairlead_testkit::Netns;
use serde_json::Value;

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");

struct Doctor(Command);

impl Doctor {
    fn on(netns: &Netns, arguments: &str) -> Self {
        Self::through(netns.command(FAIRLEAD), arguments)
    }

    /// With no cluster but the one that the test names.
    fn through(mut command: Command, arguments: &str) -> Self {
        command
            .env("KUBECONFIG", "/nonexistent")
            .env_remove("KUBERNETES_SERVICE_HOST")
            .env_remove("NODE_NAME");
        command.arg("doctor").args(arguments.split_whitespace());
        Self(command)
    }

    fn kubeconfig(mut self, path: impl AsRef<OsStr>) -> Self {
        self.0.arg("--kubeconfig").arg(path);
        self
    }

    fn text(mut self) -> String {
        let output = self.0.output().unwrap();
        let out = String::from_utf8_lossy(&output.stdout);
        let err = String::from_utf8_lossy(&output.stderr);
        format!("{err}{out}[exit {}]", output.status.code().unwrap())
    }

    /// Also checks what holds for every report.
    #[track_caller]
    fn report(mut self) -> Report {
        let output = self.0.args(["-o", "json"]).output().unwrap();
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let checks = json["checks"].as_array().unwrap().clone();
        let failures = checks.iter().filter(|check| check["status"] == "failure").count();
        assert_eq!(
            (output.status.code(), &json["failures"]),
            (Some((failures > 0).into()), &failures.into())
        );
        for check in &checks {
            let is_fault = check["status"] == "failure" || check["status"] == "warning";
            assert_eq!(check["mend"].is_string(), is_fault, "{check}");
        }
        Report(checks)
    }
}

struct Report(Vec<Value>);

impl Report {
    /// `words` are in what it found, or in how to fix it.
    #[track_caller]
    fn has(&self, name: &str, status: &str, words: &str) -> &Self {
        assert!(
            self.contains(name, status, words),
            "no {status} of {name} with {words:?} in {:#?}",
            self.0
        );
        self
    }

    fn contains(&self, name: &str, status: &str, words: &str) -> bool {
        self.0.iter().any(|check| {
            check["name"] == name && check["status"] == status && check.to_string().contains(words)
        })
    }

    fn count(&self, name: &str) -> usize {
        self.0.iter().filter(|check| check["name"] == name).count()
    }
}

/// A bridge with one veth port, on which pods in 198.18.0.0/24 would be.
fn add_bridge_without_bridge_nf(netns: &Netns) {
    netns.run(
        "ip link add cni0 up type bridge; ip addr add 198.18.0.1/24 dev cni0
         ip link add pod0 up master cni0 type veth peer name pod0-peer; ip link set pod0-peer up
         for sysctl in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $sysctl ] || echo 0 >$sysctl; done",
    );
}
