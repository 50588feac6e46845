//! Two nodes with routed pods and one real API server. They have no kubelet, so tests write each status.
//!
//! ```text
//! pods ─ routes ─ n1 198.51.100.4 ─── veth ─── n2 198.51.100.5 ─ routes ─ pods
//!                    2001:db8:f::4                2001:db8:f::5
//! ```

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;

use crate::pods::{Host, Outcome, Traffic, send};
use crate::{AgentSpec, ApiServer, MissingPrerequisite, Netns, Process, TIMEOUT, tool, wait_until};

const POD_CIDR: &str = "198.18.0.0/16";
const GATEWAY_V4: &str = "198.18.0.254";
const GATEWAY_V6: &str = "fe80::1";
/// Duplicate detection would hold up neighbour discovery for a second or two.
const NO_DAD: &str = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad";

/// The nodes are `n1` and `n2`. Neither has a default route.
#[derive(Debug)]
pub struct TwoNodes {
    api: ApiServer,
    nodes: [Node; 2],
    links: AtomicU32,
}

#[derive(Debug)]
struct Node {
    netns: Netns,
    ipv4: Ipv4Addr,
    ipv6: IpAddr,
}

impl TwoNodes {
    pub fn start() -> Result<Self, MissingPrerequisite> {
        let nodes = [Node::new("n1", 4)?, Node::new("n2", 5)?];
        let [first, second] = &nodes;
        first.netns.link(
            ("eth0", &format!("{}/24", first.ipv4)),
            &second.netns,
            ("eth0", &format!("{}/24", second.ipv4)),
        );
        let api = ApiServer::start_at(&first.netns, first.ipv4)?;
        for Node { netns, ipv4, ipv6 } in &nodes {
            netns.run(&format!("ip addr add {ipv6}/64 dev eth0 nodad"));
            let addresses =
                json!([{"type": "InternalIP", "address": ipv4}, {"type": "InternalIP", "address": ipv6}]);
            let node =
                api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": netns.name()}}));
            api.patch_status(&node, &json!({"addresses": addresses}));
        }
        Ok(Self {
            api,
            nodes,
            links: AtomicU32::new(0),
        })
    }

    pub fn api(&self) -> &ApiServer {
        &self.api
    }

    pub fn node_ip(&self, node: &str) -> Ipv4Addr {
        self.node(node).ipv4
    }

    pub fn agent(&self, node: &str, binary: impl AsRef<OsStr>) -> AgentSpec {
        AgentSpec::new(&self.node(node).netns, binary)
            .flag("--node", node)
            .kubeconfig(self.api.kubeconfig())
    }

    /// Creates the default service account, which pods need and which no controller is here to create.
    pub fn create_default_account(&self, namespace: &str) {
        self.api.apply(&json!({
            "apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": namespace, "name": "default"},
            "automountServiceAccountToken": false,
        }));
    }

    /// A host on a veth of `node`, to which both nodes have a route. It is a pod once a Pod has its address.
    pub fn attach(&self, node: &str, address: IpAddr) -> Host {
        let node = self.node(node);
        let host = Host::new(&Netns::new("pod").expect("one more namespace"), [address]);
        let link = format!("veth{}", self.links.fetch_add(1, Ordering::Relaxed));
        let (gateway, prefix, next_hop) = match address {
            IpAddr::V4(_) => (GATEWAY_V4, 32, node.ipv4.into()),
            IpAddr::V6(_) => (GATEWAY_V6, 64, node.ipv6),
        };
        host.netns().run(NO_DAD);
        node.netns.link(
            (&link, &format!("{gateway}/{prefix}")),
            host.netns(),
            ("eth0", &address.to_string()),
        );
        host.netns()
            .run(&format!("ip route add default via {gateway} dev eth0 onlink"));
        for other in &self.nodes {
            let path = if other.ipv4 == node.ipv4 {
                format!("dev {link}")
            } else {
                format!("via {next_hop}")
            };
            other.netns.run(&format!("ip route add {address} {path}"));
        }
        // A new link carries nothing until the kernel has noticed its carrier.
        let pings = Host::new(&node.netns, [next_hop]).probes(&host, Traffic::Ping);
        wait_until("the node to reach a new host", TIMEOUT, || {
            send(&pings) == [Outcome::Answered]
        });
        host
    }

    /// Starts the real kube-proxy in nftables mode, and does not wait for it.
    pub fn start_kube_proxy(&self, node: &str) -> Result<Process, MissingPrerequisite> {
        let netns = &self.node(node).netns;
        // With only `nft` in its `PATH`, it cannot run `modprobe` as it cleans up after its other modes.
        let programs = netns.dir().join("kube-proxy-path");
        fs::create_dir(&programs).expect("create a directory");
        symlink(tool("nft")?, programs.join("nft")).expect("link to nft");

        let mut command = netns.command(tool("kube-proxy")?);
        command
            .env_clear()
            .env("PATH", programs)
            .arg("--kubeconfig")
            .arg(self.api.kubeconfig());
        command.args([
            "--proxy-mode=nftables",
            "--hostname-override",
            node,
            "--cluster-cidr",
            POD_CIDR,
        ]);
        command.args([
            "--healthz-bind-address=127.0.0.1:10256",
            "--metrics-bind-address=127.0.0.1:10249",
        ]);
        // By default it resizes the whole machine's conntrack table, and exempts itself from the OOM killer.
        command.args([
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
            "--oom-score-adj=0",
        ]);
        Ok(Process::spawn(&format!("kube-proxy on {node}"), &mut command))
    }

    fn node(&self, name: &str) -> &Node {
        self.nodes
            .iter()
            .find(|node| node.netns.name() == name)
            .expect("the node n1 or n2")
    }
}

impl Node {
    fn new(name: &str, number: u8) -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new(name)?;
        netns.run(&format!(
            "{NO_DAD}; cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding"
        ));
        let ipv6 = format!("2001:db8:f::{number}").parse().expect("an IP address");
        Ok(Self {
            netns,
            ipv4: Ipv4Addr::new(198, 51, 100, number),
            ipv6,
        })
    }
}
