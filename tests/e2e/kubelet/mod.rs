//! The policy role and the CNI plugin on a real node: kubelet, containerd, runc and kube-proxy.

mod churn;
mod first_packet;
mod nftables_proxy;
mod services;

use std::path::Path;
use std::time::Instant;

use fairlead_testkit::kubelet::RealNode;
use fairlead_testkit::{Agent, require};
use serde_json::{Value, json};

type Scenario = fn(&mut Fixture);

struct Fixture {
    agent: Agent,
    node: RealNode,
}

/// The scenarios share one test, since starting the node costs more than most of them.
#[test]
fn policy_holds_on_a_real_node() {
    let binary = Path::new(env!("CARGO_BIN_EXE_fairlead"));
    let mut fixture = Fixture::on(require!(RealNode::start(&[binary])), binary);
    let scenarios: [(&str, Scenario); 5] = [
        (
            "services",
            services::pods_services_and_probes_work_under_default_deny,
        ),
        ("kube-proxy", services::syncs_of_kube_proxy_cause_no_write),
        ("churn", churn::services_keep_updating_while_peers_change),
        ("first packet", first_packet::no_forbidden_first_packet_arrives),
        (
            "static pod",
            first_packet::a_static_pod_is_isolated_from_its_first_packet,
        ),
    ];
    for (name, scenario) in scenarios {
        let start = Instant::now();
        scenario(&mut fixture);
        println!("{name}: passed in {:.1?}", start.elapsed());
    }
}

impl Fixture {
    fn on(node: RealNode, binary: &Path) -> Self {
        let spec = node
            .agent(binary)
            .roles("policy")
            .switch("--install-cni")
            .flag("--cni-bin-dir", node.cni_bin_dir())
            .flag("--cni-conf-dir", node.cni_conf_dir());
        let agent = node.start_agent(&spec);
        agent.wait_ready();
        Self { agent, node }
    }

    /// Isolates the pods labelled `app`, or all pods, both ways, and allows what `rules` lists.
    fn apply_policy(&self, name: &str, app: Option<&str>, mut rules: Value) {
        let (namespace, name) = name.split_once('/').unwrap();
        rules["podSelector"] = app.map_or(json!({}), selector);
        rules["policyTypes"] = json!(["Ingress", "Egress"]);
        self.node.api().apply(&json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": namespace, "name": name}, "spec": rules,
        }));
    }
}

fn selector(app: &str) -> Value {
    json!({"matchLabels": {"app": app}})
}

fn peers(app: &str) -> Value {
    json!([{"podSelector": selector(app)}])
}
