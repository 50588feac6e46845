//! A node with both back ends, on which `fairlead` runs with its iptables calls recorded.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use fairlead_testkit::iptables::{Iptables, NODE_IP, POD_IP, POD_SUBNET, snat_rules};
use fairlead_testkit::{
    Agent, AgentSpec, DNS_IP, IMDS_IP, MissingPrerequisite, Netns, repo_root, write_then_rename,
};
use serde_json::{Value, json};

pub const CHAIN: &str = "SWIFT-POSTROUTING";
pub const JUMP: &str = "-j SWIFT-POSTROUTING";
/// The source address in rules that an older writer left.
pub const OLD_SOURCE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

pub struct Node {
    pub netns: Netns,
    /// The back end under test.
    pub active: Iptables,
    pub other: Iptables,
}

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Node {
    /// A node whose kubelet uses `backend`.
    pub fn new(backend: &'static str) -> Result<Self, MissingPrerequisite> {
        let node = Self::before_kubelet(backend)?;
        node.active.add_kubelet_hint();
        Ok(node)
    }

    /// A node with no rules at all, and a manifest with one container.
    pub fn before_kubelet(backend: &'static str) -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new(backend)?;
        let other = Iptables::new(&netns, if backend == "nft" { "legacy" } else { "nft" })?;
        let node = Self {
            active: Iptables::new(&netns, backend)?,
            other,
            netns,
        };
        node.install(&["iptables-nft", "iptables-legacy"]);
        node.describe(&[container()]);
        Ok(node)
    }

    /// Makes these programs, with their `-restore`, the only ones that fairlead finds.
    pub fn install(&self, programs: &[&str]) {
        let _ = fs::remove_dir_all(self.spy_dir());
        fs::create_dir(self.spy_dir()).unwrap();
        for name in programs
            .iter()
            .flat_map(|name| [name.to_string(), format!("{name}-restore")])
        {
            symlink(
                repo_root().join("tests/e2e/snat/spy.sh"),
                self.spy_dir().join(name),
            )
            .unwrap();
        }
    }

    /// Runs shell code ahead of each of fairlead's iptables calls. See `spy.sh` for its variables.
    pub fn interfere(&self, script: &str) {
        write_then_rename(self.spy_dir().join("hook"), script);
    }

    /// fairlead's iptables command lines so far.
    pub fn calls(&self) -> Vec<String> {
        fs::read_to_string(self.spy_dir().join("calls"))
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }

    /// The back end of each transaction that fairlead has attempted.
    pub fn writes(&self) -> Vec<String> {
        let backend = |call: &String| {
            Some(
                call.strip_prefix("iptables-")?
                    .split_once("-restore")?
                    .0
                    .to_owned(),
            )
        };
        self.calls().iter().filter_map(backend).collect()
    }

    pub fn manifest(&self) -> PathBuf {
        self.netns.dir().join("nnc.json")
    }

    pub fn describe(&self, containers: &[Value]) {
        write_then_rename(self.manifest(), network_config(containers).to_string());
    }

    /// Runs `fairlead snat ARGUMENTS` on the manifest, with the stand-in addresses.
    pub fn snat(&self, arguments: &str) -> Outcome {
        Outcome::of(self.snat_without_file(arguments).arg("-f").arg(self.manifest()))
    }

    pub fn snat_without_file(&self, arguments: &str) -> Command {
        let mut command = self.netns.command(env!("CARGO_BIN_EXE_fairlead"));
        command
            .envs(self.spy_env())
            .env("KUBECONFIG", self.netns.dir().join("no-kubeconfig"));
        command.arg("snat").args(arguments.split(' '));
        command.args(["--dns-ip", &DNS_IP.to_string(), "--imds-ip", &IMDS_IP.to_string()]);
        command
    }

    #[track_caller]
    pub fn apply(&self) -> Outcome {
        self.snat("apply").expect(0)
    }

    /// An agent with no source yet.
    pub fn agent(&self) -> AgentSpec {
        let spec = AgentSpec::new(&self.netns, env!("CARGO_BIN_EXE_fairlead")).roles("snat");
        self.spy_env()
            .into_iter()
            .fold(spec, |spec, (name, value)| spec.env(name, value))
    }

    #[track_caller]
    pub fn ready_agent(&self) -> Agent {
        let agent = self.agent().manifests(self.manifest()).start();
        agent.wait_ready();
        agent
    }

    /// Whether the default container's rules and a jump to them are in the back end under test.
    pub fn is_programmed(&self) -> bool {
        is_programmed(&self.active)
    }

    fn spy_dir(&self) -> PathBuf {
        self.netns.dir().join("spy")
    }

    fn spy_env(&self) -> [(&'static str, OsString); 2] {
        [
            ("PATH", self.spy_dir().into()),
            ("SPY_REAL_PATH", env::var_os("PATH").unwrap()),
        ]
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn expect_error(self, words: &[&str]) {
        let stderr = self.expect(2).stderr;
        assert!(
            words.iter().all(|word| stderr.contains(word)),
            "{words:?} are not all in: {stderr}"
        );
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub fn is_programmed(iptables: &Iptables) -> bool {
    iptables.rules(CHAIN) == wanted() && iptables.rules("POSTROUTING").iter().any(|rule| rule == JUMP)
}

/// The rules for [`container`].
pub fn wanted() -> Vec<String> {
    snat_rules(POD_SUBNET, NODE_IP)
}

/// Restore lines that declare a chain and fill it.
pub fn chain_of(name: &str, rules: &[impl AsRef<str>]) -> Vec<String> {
    [vec![format!(":{name} - [0:0]")], appended(name, rules)].concat()
}

pub fn appended(chain: &str, rules: &[impl AsRef<str>]) -> Vec<String> {
    rules
        .iter()
        .map(|rule| format!("-A {chain} {}", rule.as_ref()))
        .collect()
}

/// Leaves what older writers would: both chains with outdated rules, and the given POSTROUTING.
pub fn seed(iptables: &Iptables, postrouting: &[&str]) {
    let old = snat_rules(POD_SUBNET, OLD_SOURCE);
    let flush = vec!["-F POSTROUTING".to_owned()];
    let lines = [
        chain_of("SWIFT", &old),
        chain_of(CHAIN, &old),
        flush,
        appended("POSTROUTING", postrouting),
    ];
    iptables.commit("nat", &lines.concat());
}

pub fn container() -> Value {
    container_in(POD_SUBNET, &POD_IP.to_string())
}

pub fn container_in(subnet: &str, pod_address: &str) -> Value {
    json!({
        "id": format!("nc-{pod_address}"), "assignmentMode": "dynamic", "type": "vnet",
        "primaryIP": OLD_SOURCE, "subnetAddressSpace": subnet, "nodeIP": NODE_IP,
        "ipAssignments": [{"name": "first", "ip": pod_address}],
    })
}

pub fn network_config(containers: &[Value]) -> Value {
    json!({
        "apiVersion": "acn.azure.com/v1alpha", "kind": "NodeNetworkConfig",
        "metadata": {"name": "n1", "namespace": "kube-system"},
        "status": {"networkContainers": containers},
    })
}
