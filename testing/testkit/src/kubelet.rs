//! A real node: kubelet, containerd, runc, CNI plugins and kube-proxy, with a control plane of its own.
//!
//! `scripts/node.sh` runs it in namespaces that isolate it from the host's settings and files. It has
//! no DNS and no registry, and accepts resource limits without enforcing them. Never run a `privileged`
//! pod there: it would mount a writable `/proc/sys` and `/sys`, which reach the host.

mod pods;
mod power;
mod two_nodes;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use nix::sched::{CloneFlags, setns};
use serde_json::json;

pub use self::pods::{RunningPod, is_ready, pod};
pub use self::power::Boot;
use self::power::Disk;
pub use self::two_nodes::TwoNodes;
use crate::process::print_tail;
use crate::{
    Agent, AgentSpec, ApiServer, MissingPrerequisite, Netns, Process, TIMEOUT, repo_root, run, tool,
    wait_until,
};

pub const NODE_NAME: &str = "n1";
pub const NODE_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const POD_CIDR: &str = "198.18.0.0/24";
/// The default of `scripts/apiserver.sh`.
pub const SERVICE_CIDR: &str = "198.19.0.0/24";
/// The image that the node starts with. It holds busybox, and sleeps.
pub const IMAGE: &str = "localhost/busybox:1";

/// What tells the nodes of one cluster apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Identity {
    name: &'static str,
    ip: Ipv4Addr,
    pod_cidr: &'static str,
}

const CONTROL_PLANE: Identity = Identity {
    name: NODE_NAME,
    ip: NODE_IP,
    pod_cidr: POD_CIDR,
};

const WORKER: Identity = Identity {
    name: "n2",
    ip: Ipv4Addr::new(192, 0, 2, 2),
    pod_cidr: "198.18.1.0/24",
};

const DAEMONS: [&str; 4] = [
    "kubelet",
    "kube-proxy",
    "kube-scheduler",
    "kube-controller-manager",
];

/// A running node. It ends, with every pod and mount, when it is dropped or the test process dies.
///
/// Starting takes some 10 s, so put several scenarios on one node.
#[derive(Debug)]
pub struct RealNode {
    /// The `unshare` that holds the node's namespaces.
    script: Process,
    disk: Disk,
    api: Arc<ApiServer>,
    netns: Netns,
    dir: PathBuf,
    identity: Identity,
}

impl RealNode {
    /// Returns once the node can run pods. `programs` are further files that must be visible inside it.
    pub fn start(programs: &[&Path]) -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new("kubelet")?;
        check_machine(&netns, programs)?;
        add_node_address(&netns, NODE_IP);
        let api = ApiServer::start_at(&netns, NODE_IP)?;
        let node = Self::register(netns, Arc::new(api), CONTROL_PLANE);
        node.create_namespace("default");
        Ok(node)
    }

    /// Starts the cluster's second node, `n2`. Each node gets a route to the other's pods.
    pub fn add_worker(&self) -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new("worker")?;
        add_node_address(&netns, WORKER.ip);
        let peer = netns.pid();
        self.netns.run(&format!(
            "ip link add uplink type veth peer name uplink netns {peer}"
        ));
        for (node, other) in [(&self.netns, WORKER), (&netns, CONTROL_PLANE)] {
            node.run(&format!(
                "ip link set uplink master node0 up; ip route add {} via {}",
                other.pod_cidr, other.ip
            ));
        }
        Ok(Self::register(netns, Arc::clone(&self.api), WORKER))
    }

    fn register(netns: Netns, api: Arc<ApiServer>, identity: Identity) -> Self {
        let dir = netns.dir().join("node");
        let disk = Disk::blank(&netns, &dir);
        let script = disk.boot(&netns, &api, &dir, identity, &Boot::default());
        let mut node = Self {
            script,
            disk,
            api,
            netns,
            dir,
            identity,
        };

        let object = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": identity.name}});
        wait_until("the node to be ready", 2 * TIMEOUT, || {
            assert_eq!(node.script.exit_status(), None, "the node has ended");
            node.api
                .get(&object)
                .is_some_and(|node| is_ready(&node) && node["spec"]["taints"].is_null())
        });
        node
    }

    pub fn name(&self) -> &'static str {
        self.identity.name
    }

    pub fn api(&self) -> &ApiServer {
        &self.api
    }

    /// The node's network. Commands started through it see this machine's files, not the node's.
    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    /// The node sees it as `/opt/cni/bin`.
    pub fn cni_bin_dir(&self) -> PathBuf {
        self.dir.join("cni/bin")
    }

    /// The node's `/etc/cni/net.d`. It starts with one conflist: `ptp`, with `host-local` addresses.
    pub fn cni_conf_dir(&self) -> PathBuf {
        self.dir.join("cni/net.d")
    }

    /// Returns once pods can be created in it, which takes its service account.
    #[track_caller]
    pub fn create_namespace(&self, name: &str) {
        self.api.create_namespace(name, &[]);
        let metadata = json!({"namespace": name, "name": "default"});
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
        wait_until(&format!("the service account of {name}"), TIMEOUT, || {
            self.api.get(&account).is_some()
        });
    }

    /// An agent with the node's files and network, and the administrator's kubeconfig.
    /// Start it with [`Self::start_agent`].
    pub fn agent(&self, binary: impl AsRef<OsStr>) -> AgentSpec {
        let mut enter = Command::new("nsenter");
        enter
            .args(["--mount", "--uts", "--target", &self.script.pid().to_string()])
            .arg(binary);
        AgentSpec::from_command(&self.netns, &enter).kubeconfig(self.api.kubeconfig())
    }

    /// Starts the agent in the node's PID namespace, since the node's `/proc` otherwise has no `self` for it.
    pub fn start_agent(&self, spec: &AgentSpec) -> Agent {
        let path = format!("/proc/{}/ns/pid_for_children", self.script.pid());
        let processes = File::open(path).expect("the node is running");
        // nsenter would do this by forking, and the test's signals would then miss the agent.
        self.netns.enter(|| {
            setns(&processes, CloneFlags::CLONE_NEWPID).expect("enter the node's PID namespace");
            spec.start()
        })
    }

    /// Adds the images of an archive to the node's, as a pull would.
    #[track_caller]
    pub fn import_image(&self, archive: &Path) {
        let runtime = env::var_os("FAIRLEAD_NODE_RUNTIME").expect("the node has a runtime");
        let mut ctr = Command::new(Path::new(&runtime).join("bin/ctr"));
        ctr.arg("--address")
            .arg(self.path("/run/containerd/containerd.sock"));
        run(ctr
            .args(["--namespace", "k8s.io", "images", "import"])
            .arg(archive));
    }

    /// Where this process finds what the node sees at an absolute `path`.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.script.pid()).into()
    }
}

impl Drop for RealNode {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        for name in ["containerd", "kubelet", "kube-proxy"] {
            let log = fs::read_to_string(self.dir.join(format!("logs/{name}.log"))).unwrap_or_default();
            print_tail(name, &log);
        }
    }
}

fn add_node_address(netns: &Netns, ip: Ipv4Addr) {
    // A bridge otherwise takes the MAC address of a port that joins it.
    let mac = format!("02:00:00:00:00:{:02x}", ip.octets()[3]);
    netns.run(&format!(
        "ip link add node0 address {mac} up type bridge; ip addr add {ip}/24 dev node0
         ip route add {SERVICE_CIDR} dev node0; echo 1 >/proc/sys/net/ipv4/ip_forward"
    ));
}

fn script() -> PathBuf {
    repo_root().join("scripts/node.sh")
}

fn check_machine(netns: &Netns, programs: &[&Path]) -> Result<(), MissingPrerequisite> {
    let can_host = |visible: &[PathBuf]| {
        let output = Command::new(script())
            .arg("check")
            .args(visible)
            .output()
            .expect("run node.sh");
        let obstacle = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        if output.status.success() {
            Ok(())
        } else {
            Err(MissingPrerequisite(obstacle))
        }
    };
    // This comes first, since the kubelet is not installed on a machine that cannot host it.
    can_host(&[])?;
    let runtime = env::var_os("FAIRLEAD_NODE_RUNTIME")
        .map(PathBuf::from)
        .filter(|dir| dir.is_dir());
    let runtime = runtime.ok_or_else(|| {
        MissingPrerequisite("FAIRLEAD_NODE_RUNTIME names no directory; `make test` unpacks one".into())
    })?;
    let mut visible = vec![script(), runtime, netns.dir().to_owned()];
    visible.extend(programs.iter().map(PathBuf::from));
    for name in DAEMONS
        .into_iter()
        .chain(["xtables-nft-multi", "nsenter", "conntrack"])
    {
        visible.push(tool(name)?);
    }
    can_host(&visible)
}
