//! The checks that ask an API server.

use std::fs;
use std::net::{TcpListener, UdpSocket};

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{ApiServer, Netns, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::{Doctor, add_bridge_without_bridge_nf};

const BOTH: &str = "--node n1 --roles policy,snat";

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

pub fn host_pod(name: &str, node: &str, (key, value): (&str, &str)) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "kube-system", "name": name, "labels": {key: value}},
        "spec": {"nodeName": node, "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]},
    })
}

#[test]
fn rights_the_node_and_its_pods_are_checked_against_a_real_api_server() {
    let netns = require!(Netns::new("doctor"));
    let api = require!(ApiServer::start(&netns));
    require!(Iptables::new(&netns, "nft")).add_kubelet_hint();
    api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}));
    let read = ["list", "watch"];
    let [core, policies, configs, events] = [
        rule("", &["nodes", "namespaces", "pods"], &read),
        rule("networking.k8s.io", &["networkpolicies"], &read),
        rule("acn.azure.com", &["nodenetworkconfigs"], &read),
        rule("", &["events"], &["create"]),
    ];
    let nothing = api.kubeconfig_for("nothing", json!([]));
    let silent = api.kubeconfig_for("silent", json!([core, policies]));
    let partial = api.kubeconfig_for(
        "partial",
        json!([core, events, rule("networking.k8s.io", &["*"], &["list"])]),
    );
    let enough = api.kubeconfig_for("enough", json!([core, policies, configs, events]));
    let doctor = |arguments| Doctor::on(&netns, arguments).kubeconfig(&enough);
    wait_until("the last binding to take effect", TIMEOUT, || {
        doctor(BOTH).text().ends_with("[exit 0]")
    });

    // Neither is a conflicting agent here: one is on another node, and the other only bears the label.
    api.apply(&host_pod("calico-elsewhere", "n2", ("k8s-app", "calico-node")));
    api.create_pod(
        "default/web",
        "n1",
        &[("k8s-app", "calico-node")],
        &["198.18.0.5"],
    );
    insta::assert_snapshot!("healthy", doctor(BOTH).text());

    Doctor::on(&netns, "--node n1").kubeconfig(&silent).report().has(
        "rbac",
        "warning",
        "may not create events",
    );
    Doctor::on(&netns, "--node n1 --roles snat")
        .kubeconfig(&nothing)
        .report()
        .has(
            "rbac",
            "failure",
            "may not list or watch nodes, nor list or watch nodenetworkconfigs",
        )
        .has("node", "skipped", "403")
        .has("rivals", "skipped", "403");
    doctor("--node n1 --remove-taint fairlead/not-ready")
        .report()
        .has("rbac", "failure", "may not patch nodes");
    doctor("--node n9")
        .report()
        .has("node", "failure", "no Node named n9");
    doctor("")
        .report()
        .has("rbac", "ok", "")
        .has("node", "skipped", "--node");

    let labelled = json!({"name": "off", "labels": {"fairlead/mode": "off"}});
    api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": labelled}));
    doctor("--node off")
        .report()
        .has("node", "warning", "fairlead/mode=off");
    let status = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.7"}]});
    api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "w1"}, "status": status}));
    doctor("--node w1")
        .report()
        .has("node", "warning", "another network");
    api.apply(&host_pod(
        "azure-npm-win-4k8d2",
        "w1",
        ("k8s-app", "azure-npm-win"),
    ));
    doctor("--node w1").report().has(
        "rivals",
        "warning",
        "Azure NPM has the pod kube-system/azure-npm-win",
    );
    netns.run("ip addr add 192.0.2.7/32 dev lo");
    let dns = netns.enter(|| UdpSocket::bind("192.0.2.7:53").unwrap());
    doctor("--node w1")
        .report()
        .has("node", "ok", "")
        .has("node-local-dns", "warning", "add 53/udp to");
    drop(dns);

    add_bridge_without_bridge_nf(&netns);
    api.create_pod("default/routed", "n2", &[], &["198.18.1.5"]);
    doctor("--node n2")
        .report()
        .has("bridges", "warning", "IPv4 traffic");

    api.apply(&host_pod("azure-npm-x7k2p", "n1", ("k8s-app", "azure-npm")));
    api.apply(&host_pod("azure-cns-9fj4d", "n1", ("k8s-app", "azure-cns")));
    api.apply(&host_pod("calico-node-b5wq8", "n1", ("k8s-app", "calico-node")));
    netns.run("ip link add cilium_host type veth peer name cilium_net; ip addr add 198.18.2.10/32 dev lo");
    let _cache = netns.enter(|| UdpSocket::bind("198.18.2.10:53").unwrap());
    insta::assert_snapshot!("unhealthy", Doctor::on(&netns, BOTH).kubeconfig(&partial).text());

    api.apply(&host_pod("router", "n1", ("k8s-app", "kube-router")));
    api.apply(&host_pod("policies", "n1", ("app", "kube-network-policies")));
    api.apply(&host_pod("antrea", "n1", ("component", "antrea-agent")));
    let policy = doctor("--node n1").report();
    policy
        .has("rivals", "warning", "the pod kube-system/router")
        .has("rivals", "failure", "the pod kube-system/policies")
        .has("rivals", "failure", "the pod kube-system/antrea");
    let snat = doctor("--node n1 --roles snat").report();
    assert_eq!(
        (
            policy.count("rivals"),
            snat.has("rivals", "warning", "Azure CNS").count("rivals")
        ),
        (5, 1)
    );

    let stranger = netns.dir().join("stranger");
    fs::write(
        &stranger,
        fs::read_to_string(&enough)
            .unwrap()
            .replace("token: \"", "token: \"x"),
    )
    .unwrap();
    Doctor::on(&netns, "")
        .kubeconfig(stranger)
        .report()
        .has("api-server", "failure", "401");
}

#[test]
fn a_server_that_is_silent_or_gone_is_a_failure_and_a_bad_kubeconfig_an_error() {
    let netns = require!(Netns::new("doctor"));
    let path = netns.dir().join("kubeconfig");
    let doctor = || Doctor::on(&netns, "--node n1").kubeconfig(&path);
    let text = doctor().text();
    assert!(
        text.starts_with("error: cannot use kubeconfig") && text.ends_with("[exit 2]"),
        "{text}"
    );

    let mut in_pod = Doctor::on(&netns, "");
    in_pod
        .0
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", "6443");
    in_pod.0.env("CONTAINER_SANDBOX_MOUNT_POINT", netns.dir());
    in_pod.report().has("api-server", "failure", "service account");

    let silent = netns.enter(|| TcpListener::bind("127.0.0.1:0").unwrap());
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", silent.local_addr().unwrap())}}],
    });
    fs::write(&path, kubeconfig.to_string()).unwrap();
    doctor()
        .report()
        .has("api-server", "failure", "did not answer")
        .has("kernel", "ok", "");
    drop(silent);
    doctor()
        .report()
        .has("api-server", "failure", "refused")
        .has("rbac", "skipped", "");
}
