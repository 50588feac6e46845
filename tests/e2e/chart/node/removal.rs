//! Removing the chart, with `helm uninstall` alone and in the steps that its notes give.

use std::collections::BTreeSet;

use fairlead_testkit::{TIMEOUT, wait_until};
use serde_json::json;

use super::workloads::{NAMESPACE, Workloads};
use super::{Fixture, names_in};

const KINDS: &str = "daemonsets,jobs,pods,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,\
                     validatingadmissionpolicies,validatingadmissionpolicybindings,secrets";

/// Adds another program's rules in each place where the agent writes or removes rules.
pub fn add_others_rules(fixture: &Fixture) {
    fixture.node.netns().run(
        "nft 'table inet other { chain guard { type filter hook forward priority 0; ip saddr 203.0.113.1 drop; }; }'
         iptables-nft -t nat -N SWIFT; iptables-nft -t nat -A POSTROUTING -j SWIFT
         iptables-legacy -A FORWARD -s 203.0.113.2 -j DROP",
    );
}

/// Every table, chain and rule, and every file where ours go. A reboot changes the order of chains.
pub fn snapshot(fixture: &Fixture) -> BTreeSet<String> {
    let netns = fixture.node.netns();
    wait_until("the rules of kube-proxy and kubelet", TIMEOUT, || {
        let rules = netns.run("iptables-nft-save; ip6tables-nft-save");
        let is_in_both = |text| rules.matches(text).count() == 2;
        rules.contains("-A KUBE-SEP-") && is_in_both(":KUBE-IPTABLES-HINT") && is_in_both(":KUBE-POSTROUTING")
    });
    // nft does not always print the same text for one rule of iptables'.
    let rules = netns.run(
        "nft list tables; nft list table inet other; iptables-legacy -S | sed 's/^/legacy /'
         for table in filter nat mangle; do
             for program in iptables-nft ip6tables-nft; do $program -t $table -S | sed \"s/^/$program $table /\"; done
         done",
    );
    let mut found: BTreeSet<_> = rules.lines().map(String::from).collect();
    let ours = ["/var/lib/fairlead", "/run/fairlead"].map(|path| fixture.node.path(path));
    for dir in ours
        .into_iter()
        .chain([fixture.node.cni_bin_dir(), fixture.node.cni_conf_dir()])
    {
        found.extend(names_in(&dir).into_iter().map(|name| format!("the file {name}")));
    }
    found
}

pub fn a_plain_uninstall_cleans_the_node(
    fixture: &Fixture,
    workloads: &Workloads,
    before: &BTreeSet<String>,
) {
    uninstall(fixture);
    // Some running pods started through the plugin, so its binary stays for them.
    assert_eq!(changes(fixture, before), ["the file fairlead"]);
    workloads.expect_open(fixture);
}

pub fn the_node_is_as_it_was(fixture: &Fixture, workloads: &Workloads, before: &BTreeSet<String>) {
    fixture.upgrade(&json!({"uninstall": {"enabled": true}}));
    assert_eq!(changes(fixture, before), ["the file fairlead"]);
    workloads.expect_open(fixture);

    fixture.helm.run(&format!(
        "kubectl delete pods --all --namespace {NAMESPACE} --timeout 120s"
    ));
    workloads.expect_open(fixture);
    fixture
        .helm
        .run("kubectl rollout restart daemonset/fairlead-linux");
    uninstall(fixture);
    assert_eq!(changes(fixture, before), [""; 0]);
}

fn uninstall(fixture: &Fixture) {
    fixture.helm.run("helm uninstall fairlead");
    wait_until("the release's objects to go", TIMEOUT, || {
        !fixture
            .helm
            .run(&format!("kubectl get {KINDS} --output name"))
            .contains("fairlead")
    });
}

fn changes(fixture: &Fixture, before: &BTreeSet<String>) -> Vec<String> {
    snapshot(fixture).symmetric_difference(before).cloned().collect()
}
