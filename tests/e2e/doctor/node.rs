//! The checks of the node itself, with no cluster.

use std::net::{TcpListener, UdpSocket};

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{AgentSpec, Netns, repo_root, require, tool};

use super::{Doctor, FAIRLEAD, add_bridge_without_bridge_nf};

#[test]
fn it_changes_nothing_on_a_bare_node_or_beside_an_agent() {
    let netns = require!(Netns::new("doctor"));
    require!(tool("nft"));
    let state = || netns.run("nft --handle list ruleset; cat /proc/net/ip_tables_names 2>&1 || true");
    let passes_and_changes_nothing = || {
        let before = state();
        Doctor::on(&netns, "--roles policy,snat")
            .report()
            .has("kernel", "ok", "")
            .has("conntrack", "ok", "")
            .has("iptables", "ok", "")
            .has("rbac", "skipped", "no kubeconfig");
        assert_eq!(state(), before);
    };
    passes_and_changes_nothing();

    let manifests = repo_root().join("tests/e2e/analysis/shop");
    let node = netns.dir().join("node.yaml");
    std::fs::write(&node, "{apiVersion: v1, kind: Node, metadata: {name: n1}}").unwrap();
    let agent = AgentSpec::new(&netns, FAIRLEAD)
        .manifests(manifests)
        .manifests(node)
        .start();
    agent.wait_ready();
    assert!(state().contains("table inet fairlead"));
    passes_and_changes_nothing();
    assert_eq!(agent.metric("fairlead_nft_drift_repairs_total"), Some(0.0));
}

#[test]
fn a_missing_capability_is_one_failure_and_not_four() {
    let netns = require!(Netns::new("doctor"));
    let mut unprivileged = netns.command(require!(tool("setpriv")));
    unprivileged.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin", FAIRLEAD]);
    let report = Doctor::through(unprivileged, "--roles policy,snat").report();
    report
        .has("capability", "failure", "NET_ADMIN")
        .has("bridges", "ok", "")
        .has("rivals", "skipped", "");
    for name in ["kernel", "conntrack", "iptables"] {
        report.has(name, "skipped", "CAP_NET_ADMIN");
    }
}

#[test]
fn iptables_follows_kubelet_and_is_a_failure_only_for_snat() {
    let netns = require!(Netns::new("doctor"));
    require!(Iptables::new(&netns, "legacy")).add_kubelet_hint();
    Doctor::on(&netns, "--roles snat")
        .report()
        .has("iptables", "ok", "legacy: it holds the chain KUBE-IPTABLES-HINT")
        .has("kernel", "skipped", "policy role");
    for (roles, status) in [("--roles snat", "failure"), ("--roles policy", "warning")] {
        let mut doctor = Doctor::on(&netns, roles);
        doctor.0.env("PATH", netns.dir());
        doctor.report().has("iptables", status, "not installed");
    }
}

#[test]
fn a_bridge_with_ports_needs_bridge_nf() {
    let netns = require!(Netns::new("doctor"));
    let report = || Doctor::on(&netns, "").report();
    add_bridge_without_bridge_nf(&netns);
    report()
        .has("bridges", "failure", "bridge-nf-call-iptables=1")
        .has("bridges", "warning", "ip6tables=1");
    netns.run("ip link set pod0 nomaster");
    report().has("bridges", "ok", "");
    netns.run("ip link set pod0 master cni0; echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables");
    report().has("bridges", "ok", "");
}

#[test]
fn node_local_dns_is_a_warning_only_where_policies_would_cut_it_off() {
    let netns = require!(Netns::new("doctor"));
    let dns = |arguments, status, words| {
        Doctor::on(&netns, arguments)
            .report()
            .has("node-local-dns", status, words);
    };
    netns.run("ip addr add 198.18.0.10/32 dev lo; ip addr add 2001:db8::10/128 dev lo nodad");
    let bind = |address| netns.enter(move || UdpSocket::bind(address).unwrap());
    let _not_for_pods = [bind("127.0.0.53:53"), bind("198.18.0.10:5353")];
    dns("", "ok", "no DNS");

    let udp = bind("198.18.0.10:53");
    let tcp = netns.enter(|| TcpListener::bind("[2001:db8::10]:53").unwrap());
    dns(
        "",
        "ok",
        "2001:db8::10, and pods that may reach the cluster's DNS pods",
    );
    dns("--allow-to-node all", "ok", "lets every pod");

    drop((udp, tcp));
    netns.run("ip link add nodelocaldns type veth peer name unused");
    dns("", "ok", "the interface nodelocaldns");
    let _on_every_address = netns.enter(|| TcpListener::bind("0.0.0.0:53").unwrap());
    dns("--allow-to-node 53/udp", "warning", "add 53/tcp to");
    dns("--allow-to-node 53/tcp", "ok", "at 0.0.0.0");
}

#[test]
fn conflicting_agents_are_known_by_their_rules_in_either_back_end() {
    let netns = require!(Netns::new("doctor"));
    require!(tool("nft"));
    Doctor::on(&netns, "")
        .report()
        .has("rivals", "skipped", "its pods were not read");
    require!(Iptables::new(&netns, "legacy"))
        .commit("filter", &[":AZURE-NPM - [0:0]", ":cali-FORWARD - [0:0]"]);
    require!(Iptables::new(&netns, "nft")).commit(
        "filter",
        &[":KUBE-ROUTER-FORWARD - [0:0]", ":ANTREA-FORWARD - [0:0]"],
    );
    netns.run("nft 'add table inet kube-network-policies; add chain inet kube-network-policies postrouting'");
    Doctor::on(&netns, "")
        .report()
        .has("rivals", "warning", "Azure NPM has the chain AZURE-NPM")
        .has("rivals", "failure", "Calico has the chain cali-FORWARD")
        .has("rivals", "failure", "kube-router has the chain")
        .has("rivals", "failure", "Antrea has the chain")
        .has("rivals", "failure", "the nftables table kube-network-policies");
    assert_eq!(
        Doctor::on(&netns, "--roles snat")
            .report()
            .has("rivals", "skipped", "")
            .count("rivals"),
        1
    );
}
