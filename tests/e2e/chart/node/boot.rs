//! Booting with workloads that wait, and with no kube-proxy.

use std::time::Duration;

use fairlead_testkit::kubelet::{Boot, NODE_IP, NODE_NAME, is_ready};
use fairlead_testkit::{TIMEOUT, holds_for, wait_until};
use serde_json::json;

use super::workloads::{NAMESPACE, Workloads, sandboxes};
use super::{Fixture, VERSION, names_in, removal};
use crate::chart::{TAINT, items};

/// The old pods are still bound to the node's name, which is why the effect is NoExecute.
pub fn a_blank_node_takes_no_workload_before_the_agent(fixture: &mut Fixture, workloads: &Workloads) {
    fixture.upgrade(
        &json!({"apiServer": {"url": format!("https://{NODE_IP}:6443")}, "startupTaint": {"key": TAINT}}),
    );
    fixture.node.power_off();
    fixture.node.wipe();
    workloads.reset_received();
    fixture.node.power_on(&Boot {
        taint: Some(&format!("{TAINT}:NoExecute")),
        without_kube_proxy: true,
    });

    let fixture = &*fixture;
    workloads.expect_no_leak_during(fixture, || {
        // The agent's image is withheld, as during a slow pull.
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}});
        wait_until("a ready node with our taint alone", 2 * TIMEOUT, || {
            fixture
                .node
                .api()
                .get(&node)
                .filter(is_ready)
                .is_some_and(|node| {
                    items(&node["spec"]["taints"])
                        .iter()
                        .map(|taint| &taint["key"])
                        .eq([TAINT])
                })
        });
        wait_until("workloads that wait for a node", TIMEOUT, || {
            fixture
                .pods(NAMESPACE)
                .iter()
                .any(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
        });
        holds_for("no sandbox starts", Duration::from_secs(2), || {
            sandboxes(fixture).is_empty()
        });
        assert_eq!(names_in(&fixture.node.cni_conf_dir()), ["10-pods.conflist"]);
        assert_eq!(names_in(&fixture.node.path("/var/lib/fairlead")), [""; 0]);
        fixture.node.import_image(&fixture.archive(VERSION));
    });
    assert_no_kube_proxy(fixture);
}

/// The Node is still there, so it gets no taint, and kubelet starts every pod at once.
pub fn after_a_reboot_the_plugin_holds_the_workloads(fixture: &mut Fixture, workloads: &Workloads) {
    fixture.node.power_off();
    removal::add_others_rules(fixture);
    workloads.reset_received();
    fixture.node.power_on(&Boot {
        taint: None,
        without_kube_proxy: true,
    });
    workloads.expect_no_leak_during(fixture, || {});
    assert_no_kube_proxy(fixture);
    fixture.node.start_kube_proxy();
}

fn assert_no_kube_proxy(fixture: &Fixture) {
    assert!(
        !fixture
            .node
            .netns()
            .run("iptables-nft -t nat -S")
            .contains("KUBE-SERVICES")
    );
}
