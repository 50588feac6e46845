//! Cutting the node's power, and booting it again. The API server stays up.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::{IMAGE, Identity, RealNode, WORKER, script};
use crate::{ApiServer, Netns, Process, Signal, TIMEOUT, wait_until};

const KUBE_PROXY_HOLD: &str = "hold-kube-proxy";

#[derive(Debug, Default)]
pub struct Boot<'a> {
    /// A taint, as `KEY:EFFECT`. kubelet gives it only to a Node that it has to create.
    pub taint: Option<&'a str>,
    /// kube-proxy does not run until [`RealNode::start_kube_proxy`].
    pub without_kube_proxy: bool,
}

/// The node's `/var/lib`, in memory, for as long as this process holds it.
#[derive(Debug)]
pub(super) struct Disk(Process);

impl Disk {
    pub fn blank(netns: &Netns, dir: &Path) -> Self {
        let mut holder = Process::spawn("the disk", netns.command(script()).arg("disk").arg(dir));
        wait_until("the node's disk", TIMEOUT, || {
            assert_eq!(holder.exit_status(), None, "the disk has ended");
            holder.output() == "mounted\n"
        });
        Self(holder)
    }

    pub fn boot(
        &self,
        netns: &Netns,
        api: &ApiServer,
        dir: &Path,
        node: Identity,
        boot: &Boot<'_>,
    ) -> Process {
        if boot.without_kube_proxy {
            fs::write(dir.join(KUBE_PROXY_HOLD), "").expect("hold kube-proxy back");
        }
        let mut command = netns.command("nsenter");
        command
            .args(["--mount", "--target", &self.0.pid().to_string()])
            .arg(script())
            .arg("run")
            .arg(dir);
        command
            .env("API_DIR", api.dir())
            .env("NODE_IP", node.ip.to_string());
        command.envs([
            ("NODE_NAME", node.name),
            ("POD_CIDR", node.pod_cidr),
            ("IMAGE", IMAGE),
        ]);
        command.env("WORKER", if node == WORKER { "1" } else { "" });
        Process::spawn("node.sh", command.env("TAINTS", boot.taint.unwrap_or_default()))
    }
}

impl RealNode {
    /// Processes, sandboxes, rules, tracked flows and `/run` go. The kernel's boot ID does not change.
    ///
    /// Drop every [`RunningPod`](super::RunningPod) first, since it holds its sandbox.
    pub fn power_off(&mut self) {
        self.script.signal(Signal::SIGKILL);
        self.script.wait(TIMEOUT);
        let listeners = "ss -Hltn '( sport != :2379 and sport != :2380 and sport != :6443 )'";
        wait_until("the node's programs and sandboxes to go", TIMEOUT, || {
            self.netns.run(listeners).is_empty() && !self.netns.run("ip -brief link").contains("veth")
        });
        self.netns.run(
            "nft flush ruleset; conntrack -F
             for table in $(cat /proc/self/net/ip_tables_names 2>/dev/null); do
                 iptables-legacy -t $table -F; iptables-legacy -t $table -X
             done",
        );
    }

    /// Gives a powered-off node a new disk and CNI directories, and deletes the Node. Its Pods stay
    /// bound to it.
    pub fn wipe(&mut self) {
        self.disk = Disk::blank(&self.netns, &self.dir);
        fs::remove_dir_all(self.dir.join("cni")).expect("remove the node's CNI directories");
        self.api
            .delete(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name()}}));
    }

    /// Boots without waiting. The API server shows the old statuses until kubelet replaces them.
    pub fn power_on(&mut self, boot: &Boot<'_>) {
        self.script = self
            .disk
            .boot(&self.netns, &self.api, &self.dir, self.identity, boot);
    }

    pub fn start_kube_proxy(&self) {
        fs::remove_file(self.dir.join(KUBE_PROXY_HOLD)).expect("kube-proxy is held back");
    }
}
