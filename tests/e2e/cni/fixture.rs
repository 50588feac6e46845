//! A node whose `web` pods admit only `client` pods, and calls to the plugin as a runtime makes them.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use fairlead_testkit::pods::{Host, NODE_V4, PodNetwork, Probe, Topology, Traffic};
use fairlead_testkit::{Agent, AgentSpec, MissingPrerequisite, write_then_rename};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_fairlead");
pub const EXEMPT: &str = "kube-system";
pub const TRY_AGAIN: u64 = 11;

pub struct Fixture {
    pub network: PodNetwork,
    pub spec: AgentSpec,
    pub stranger: Host,
    topology: Topology,
}

pub struct CniDirs {
    pub bin: PathBuf,
    pub conf: PathBuf,
}

impl Fixture {
    pub fn new(topology: Topology) -> Result<Self, MissingPrerequisite> {
        let network = PodNetwork::new(topology)?;
        let spec = AgentSpec::new(network.node.netns(), BINARY);
        Ok(Self {
            stranger: network.outside(1),
            network,
            spec,
            topology,
        })
    }

    pub fn dir(&self) -> &Path {
        self.network.node.netns().dir()
    }

    /// Each pod is `(name, app)`, in `shop`, with the UID `uid-NAME` and no address.
    pub fn write_manifests(&self, pods: &[(&str, &str)]) -> PathBuf {
        self.write_objects(pods.iter().map(|(name, app)| pending_pod(name, app)))
    }

    /// Writes these objects, with the Node and the policy.
    pub fn write_objects(&self, objects: impl IntoIterator<Item = Value>) -> PathBuf {
        let objects: Vec<_> = [node(), policy()]
            .into_iter()
            .chain(objects)
            .map(|one| one.to_string())
            .collect();
        let path = self.dir().join("cluster.yaml");
        write_then_rename(&path, objects.join("\n---\n"));
        path
    }

    /// Creates the agent's CNI directories, with a network of this plugin but not its binary.
    pub fn write_network(&self, plugin: &str) -> CniDirs {
        let [bin, conf] = ["cni/bin", "cni/net.d"].map(|name| self.dir().join(name));
        std::fs::create_dir_all(&bin)
            .and_then(|()| std::fs::create_dir_all(&conf))
            .unwrap();
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": plugin}]});
        write_then_rename(conf.join("10-real.conflist"), network.to_string());
        CniDirs { bin, conf }
    }

    /// Starts an agent on these pods, and waits until it is ready and listens.
    pub fn start(&self, pods: &[(&str, &str)]) -> Agent {
        serving(self.spec.clone().manifests(self.write_manifests(pods)).start())
    }

    /// Wires a sandbox for the pod `shop/NAME`, as the plugins before ours would.
    pub fn sandbox(&self, container: &str, name: &str, number: u8) -> (Host, Call) {
        let host = self.network.pod(number);
        let mut call = Call::new(&self.spec.cni_socket(), container, name);
        // Like Azure CNI's, a routed result does not name the node's end of the link.
        let mut interfaces = vec![json!({"name": "eth0", "sandbox": call.environment["CNI_NETNS"]})];
        if self.topology == Topology::Bridged {
            let links = self.network.node.netns().run("ip -json link show master cni0");
            let links: Vec<Value> = serde_json::from_str(&links).unwrap();
            interfaces.extend([
                json!({"name": "cni0"}),
                json!({"name": links.last().unwrap()["ifname"]}),
            ]);
        }
        let ips = (host.addresses().iter())
            .map(|address| json!({"address": format!("{address}/24"), "interface": 0}));
        call.config["stateDir"] = json!(self.spec.state_dir());
        call.config["prevResult"] = json!({"interfaces": interfaces, "ips": ips.collect::<Vec<_>>()});
        (host, call)
    }

    /// An agent whose source cannot be read, as when the API server is down.
    pub fn without_source(&self) -> AgentSpec {
        self.spec.clone().manifests(self.dir().join("absent"))
    }

    /// The exit code of `fairlead status` on the node, and all that it printed.
    pub fn status(&self) -> (i32, String) {
        self.status_by(self.network.node.netns().command(BINARY))
    }

    pub fn status_by(&self, mut binary: Command) -> (i32, String) {
        let output = binary
            .args(["status", "--state-dir"])
            .arg(self.spec.state_dir())
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    #[track_caller]
    pub fn wait_for_status(&self, code: i32, words: &[&str]) {
        fairlead_testkit::wait_until(
            &format!("status to exit {code} with {words:?}"),
            fairlead_testkit::TIMEOUT,
            || {
                let (actual, text) = self.status();
                actual == code && words.iter().all(|word| text.contains(word))
            },
        );
    }

    /// Waits until the plugin could start a pod of this namespace without the agent.
    #[track_caller]
    pub fn wait_until_listed(&self, namespace: &str) {
        let file = |name| self.spec.state_dir().join(name);
        fairlead_testkit::wait_until("the state to be saved", fairlead_testkit::TIMEOUT, || {
            let list = std::fs::read_to_string(file("namespaces.json")).unwrap_or_default();
            list.contains(&format!("{namespace:?}"))
                && file("policy.json").exists()
                && !file("policy.behind").exists()
        });
    }

    pub fn intrusion(&self, pod: &Host) -> Vec<Probe> {
        http(&self.stranger, pod)
    }
}

pub fn serving(agent: Agent) -> Agent {
    agent.wait_ready();
    wait_metric(&agent, "serving", 1);
    agent
}

pub fn http(client: &Host, server: &Host) -> Vec<Probe> {
    client.probes(server, Traffic::Tcp(80))
}

#[track_caller]
pub fn metric(agent: &Agent, name: &str) -> u64 {
    agent.metric(&format!("fairlead_cni_{name}")).unwrap() as u64
}

#[track_caller]
pub fn wait_metric(agent: &Agent, name: &str, value: u64) {
    fairlead_testkit::wait_until(
        &format!("{name} to be {value}"),
        fairlead_testkit::TIMEOUT,
        || agent.metric(&format!("fairlead_cni_{name}")) == Some(value as f64),
    );
}

pub fn node() -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"},
        "status": {"addresses": [{"type": "InternalIP", "address": NODE_V4}]}})
}

pub fn pending_pod(name: &str, app: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": "n1"}, "metadata":
        {"namespace": "shop", "name": name, "uid": format!("uid-{name}"), "labels": {"app": app}}})
}

pub fn policy() -> Value {
    let app = |name| json!({"matchLabels": {"app": name}});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"podSelector": app("web"), "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"from": [{"podSelector": app("client")}]}]}})
}

#[derive(Clone)]
pub struct Call {
    pub environment: BTreeMap<&'static str, String>,
    pub config: Value,
}

#[derive(Debug)]
pub struct Answer {
    pub success: bool,
    /// Null if it printed nothing.
    pub output: Value,
    pub stderr: String,
}

impl Call {
    pub fn new(socket: &Path, container: &str, name: &str) -> Self {
        let result = json!({"cniVersion": "1.1.0", "ips": [{"address": "198.18.0.200/24"}], "later": [1]});
        let call = Self {
            environment: BTreeMap::new(),
            config: json!({"cniVersion": "1.1.0", "name": "pods", "type": "fairlead", "socket": socket,
                "exemptNamespaces": [EXEMPT], "waitSeconds": 0, "prevResult": result}),
        };
        call.env("CNI_CONTAINERID", container)
            .env("CNI_IFNAME", "eth0")
            .env("CNI_NETNS", &format!("/nowhere/{container}"))
            .pod("shop", name, &format!("uid-{name}"))
    }

    pub fn env(mut self, name: &'static str, value: &str) -> Self {
        self.environment.insert(name, value.into());
        self
    }

    pub fn pod(self, namespace: &str, name: &str, uid: &str) -> Self {
        let arguments =
            format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}");
        self.env("CNI_ARGS", &arguments)
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    pub fn run(&self, command: &str) -> Answer {
        self.run_on(Path::new(BINARY), command, &self.config.to_string())
    }

    pub fn run_on(&self, binary: &Path, command: &str, input: &str) -> Answer {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin
            .write_all(input.as_bytes())
            .and_then(|()| stdin.rewind())
            .unwrap();
        let mut plugin = Command::new(binary);
        let ended = plugin
            .env_clear()
            .envs(&self.environment)
            .env("CNI_COMMAND", command)
            .stdin(stdin)
            .output();
        let ended = ended.unwrap();
        let output = if ended.stdout.is_empty() {
            b"null"
        } else {
            &ended.stdout[..]
        };
        Answer {
            success: ended.status.success(),
            output: serde_json::from_slice(output).unwrap(),
            stderr: String::from_utf8(ended.stderr).unwrap(),
        }
    }

    /// An ADD that must bind, and pass the result on.
    #[track_caller]
    pub fn add(&self) {
        let answer = self.run("ADD");
        assert_eq!(answer.output, self.config["prevResult"]);
        assert!(answer.success && answer.stderr.is_empty(), "{answer:?}");
    }

    /// An ADD that must pass the result on though no agent answers, and a CHECK after it.
    #[track_caller]
    pub fn starts_without_the_agent(&self) {
        let answer = self.run("ADD");
        assert!(
            answer.success && answer.stderr.contains("cannot reach"),
            "{answer:?}"
        );
        assert_eq!(answer.output, self.config["prevResult"]);
        self.succeeds("CHECK");
    }

    #[track_caller]
    pub fn succeeds(&self, command: &str) {
        let answer = self.run(command);
        assert!(answer.success && answer.output.is_null(), "{answer:?}");
    }
}

impl Answer {
    #[track_caller]
    pub fn assert_error(&self, code: u64, words: &str) {
        assert!(!self.success && self.output["code"] == code, "{self:?}");
        assert!(self.output["msg"].as_str().unwrap().contains(words), "{self:?}");
        assert!(self.output["cniVersion"].is_string(), "{self:?}");
    }
}
