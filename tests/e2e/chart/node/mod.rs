//! The chart's whole life on a real node, in the real image and under its own service account.

mod addresses;
mod boot;
mod default_deny;
mod fail_closed;
mod removal;
mod upgrade;
mod workloads;
mod workstation;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use fairlead_testkit::kubelet::{NODE_IP, RealNode, is_ready};
use fairlead_testkit::{IMDS_IP, MissingPrerequisite, TIMEOUT, repo_root, require, run, tool, wait_until};
use serde_json::{Value, json};

use self::workloads::{OUTSIDE, Workloads};
use super::helm::{CHART, Helm};
use super::{FAIRLEAD, items, publish_network_config};

/// The tag of the chart's default image.
const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Fixture {
    helm: Helm,
    node: RealNode,
}

#[test]
fn the_chart_installs_upgrades_rolls_back_reboots_and_uninstalls() {
    let mut fixture = require!(Fixture::start());
    let start = Instant::now();
    let passed = |step: &str| println!("{step}: passed after {:.0?}", start.elapsed());
    fixture.import(VERSION, Path::new(FAIRLEAD));
    removal::add_others_rules(&fixture);
    let mut workloads = require!(Workloads::start(&fixture));
    let before = removal::snapshot(&fixture);
    workloads.expect_open(&fixture);
    assert_eq!(
        fail_closed::forged_datagrams_arrive(&fixture, &workloads),
        [true; 2]
    );
    passed("open without the agent");

    fixture.helm.run(&format!("helm install fairlead {CHART}"));
    wait_until("the agent, and its conflist", 2 * TIMEOUT, || {
        fixture.pods("kube-system").iter().any(is_ready) && names_in(&fixture.node.cni_conf_dir()).len() == 2
    });
    workloads.expect_enforced(&fixture);
    passed("plain install");
    assert_eq!(
        fail_closed::forged_datagrams_arrive(&fixture, &workloads),
        [false; 2]
    );
    passed("forged source");
    fail_closed::a_pod_with_a_post_start_hook_is_isolated(&fixture, &workloads);
    passed("postStart hook");
    fail_closed::a_force_deleted_pod_stays_isolated(&fixture, &workloads);
    passed("force delete");
    fail_closed::a_dead_agent_holds_only_the_pods_that_need_it(&fixture, &workloads);
    passed("dead agent");
    removal::a_plain_uninstall_cleans_the_node(&fixture, &workloads, &before);
    passed("plain uninstall");

    install(&fixture);
    workloads.expects_snat = true;
    workloads.expect_enforced(&fixture);
    passed("install");
    upgrade::no_packet_is_leaked_or_lost(&fixture);
    passed("upgrade and roll back");
    boot::a_blank_node_takes_no_workload_before_the_agent(&mut fixture, &workloads);
    passed("blank node");
    boot::after_a_reboot_the_plugin_holds_the_workloads(&mut fixture, &workloads);
    passed("reboot");
    removal::the_node_is_as_it_was(&fixture, &workloads, &before);
    passed("removal");
}

fn install(fixture: &Fixture) {
    // Reading the legacy tables is what takes NET_RAW.
    fixture
        .node
        .netns()
        .run("iptables-legacy -N AZURE-NPM; iptables-legacy -A FORWARD -j AZURE-NPM");
    assert!(fixture.install().contains("It leaves the SNAT rules"));
    wait_until("NPM's leftovers to go", TIMEOUT, || {
        !fixture
            .node
            .netns()
            .run("iptables-legacy -S")
            .contains("AZURE-NPM")
    });

    fixture.exec("status");
    fixture.assert_doctor_passes(
        "--roles policy,snat",
        &["capability", "kernel", "conntrack", "iptables", "rbac"],
    );
}

impl Fixture {
    fn start() -> Result<Self, MissingPrerequisite> {
        tool("jq")?;
        let node = RealNode::start(&[])?;
        publish_network_config(node.api(), &NODE_IP.to_string());
        Ok(Self {
            helm: Helm::on(node.netns(), &node.api().kubeconfig())?,
            node,
        })
    }

    /// Builds `localhost/fairlead:TAG` around the binary, and gives it to the node.
    fn import(&self, tag: &str, binary: &Path) {
        let mut build = self.node.netns().command(repo_root().join("scripts/image.sh"));
        run(build
            .arg("linux")
            .arg(binary)
            .arg(self.archive(tag))
            .arg(format!("localhost/fairlead:{tag}")));
        self.node.import_image(&self.archive(tag));
    }

    fn archive(&self, tag: &str) -> PathBuf {
        self.node.netns().dir().join(format!("{tag}.tar"))
    }

    /// Installs the policy and snat roles. Returns the notes, once the agent is ready.
    fn install(&self) -> String {
        let values = json!({
            "image": {"pullPolicy": "Never"},
            "linux": {"roles": ["policy", "snat"]},
            "snat": {"dnsIP": OUTSIDE, "imdsIP": IMDS_IP},
            "cni": {"binDir": self.node.cni_bin_dir(), "confDir": self.node.cni_conf_dir()},
            "rollout": {"minReadySeconds": 0},
        });
        let notes = self.helm.apply("", &values);
        self.helm.wait_for_rollout();
        notes
    }

    fn upgrade(&self, values: &Value) {
        self.helm.apply("--reuse-values", values);
        self.helm.wait_for_rollout();
    }

    fn exec(&self, command: &str) -> String {
        self.helm.run(&format!(
            "kubectl exec daemonset/fairlead-linux -- fairlead {command}"
        ))
    }

    /// Runs a command in the agent's pod.
    fn assert_doctor_passes(&self, options: &str, checks: &[&str]) {
        let report: Value = serde_json::from_str(&self.exec(&format!("doctor {options} -o json"))).unwrap();
        for name in checks {
            let is_ok = |check: &Value| check["name"] == *name && check["status"] == "ok";
            assert!(items(&report["checks"]).iter().any(is_ok), "{name} in {report:#}");
        }
    }

    fn pods(&self, namespace: &str) -> Vec<Value> {
        self.node
            .api()
            .list(&format!("/api/v1/namespaces/{namespace}/pods"))
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for line in [
            "get pods --all-namespaces -o wide",
            "get events",
            "logs daemonset/fairlead-linux --tail 60",
        ] {
            let output = self.helm.command(&format!("kubectl {line}")).output().unwrap();
            eprintln!("--- kubectl {line}\n{}", String::from_utf8_lossy(&output.stdout));
        }
    }
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}
