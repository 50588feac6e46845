//! The checks of the ipam role.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;

use fairlead_testkit::cns::{dynamic_container, network_config, overlay_container};
use fairlead_testkit::{AgentSpec, ApiServer, Netns, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::cluster::{host_pod, rule};
use super::{Doctor, FAIRLEAD};
use crate::chart::define;

/// The default paths would be this machine's own.
fn doctor(netns: &Netns, arguments: &str) -> Doctor {
    let dir = netns.dir().display();
    let paths = format!(
        "--cns-endpoints-file {dir}/cns.json --azure-vnet-file {dir}/vnet.json --state-dir {dir}/state"
    );
    Doctor::on(netns, &format!("--node n1 --roles ipam {paths} {arguments}"))
}

/// Returns the option that names it.
fn cns_config(netns: &Netns, config: &Value) -> String {
    let path = netns.dir().join("cns_config.json");
    fs::write(&path, config.to_string()).unwrap();
    format!("--cns-config {}", path.display())
}

#[test]
fn the_pool_the_rights_and_azure_cns_are_checked_against_a_real_api_server() {
    let netns = require!(Netns::new("doctor"));
    let api = require!(ApiServer::start(&netns));
    let node = api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}));
    let reader = api.kubeconfig_for(
        "reader",
        json!([rule("", &["nodes", "pods"], &["list", "watch"])]),
    );
    let of_cidrs = || doctor(&netns, "--ipam-pool pod-cidrs").kubeconfig(&reader);
    wait_until("the binding to take effect", TIMEOUT, || {
        of_cidrs().text().contains("all 4 rights")
    });
    of_cidrs()
        .report()
        .has("pool", "failure", "spec.podCIDRs")
        .has("azure-state", "skipped", "only for");
    api.patch(
        &node,
        &json!({"spec": {"podCIDR": "198.18.0.0/24", "podCIDRs": ["198.18.0.0/24", "2001:db8::/64"]}}),
    );
    of_cidrs()
        .report()
        .has("pool", "ok", "253 IPv4 and over 4294967295 IPv6")
        .has("iptables", "skipped", "");

    let scarcity = cns_config(
        &netns,
        &json!({"ChannelMode": "CRD", "EnableSubnetScarcity": true}),
    );
    (doctor(&netns, &scarcity).kubeconfig(&reader).report())
        .has("rbac", "failure", "list or watch clustersubnetstates")
        .has("rbac", "failure", "list or patch or watch nodenetworkconfigs");

    let of_azure = || doctor(&netns, "").kubeconfig(api.kubeconfig()).report();
    of_azure().has("pool", "failure", "404");
    define(&api, "acn.azure.com", "v1alpha", "NodeNetworkConfig");
    let mut config = network_config(&[]);
    config["metadata"]["name"] = "n2".into();
    api.apply(&config);
    of_azure().has("pool", "failure", "wait for this node's NodeNetworkConfig");
    for (containers, status, words) in [
        (
            vec![dynamic_container(1, [])],
            "warning",
            "no address for pods yet",
        ),
        (vec![overlay_container("a", "198.18.1.0")], "failure", "primaryIP"),
        (vec![dynamic_container(1, 5..=20)], "ok", "has 16 IPv4 addresses"),
    ] {
        let config = network_config(&containers);
        api.apply(&config);
        api.patch_status(&config, &config["status"]);
        of_azure().has("pool", status, words).has("rivals", "ok", "");
    }

    api.apply(&host_pod("azure-cns-9fj4d", "n1", ("k8s-app", "azure-cns")));
    assert_eq!(
        of_azure()
            .has("rivals", "warning", "the ipam role stands by")
            .count("rivals"),
        1
    );
    of_cidrs().report().has("rivals", "ok", "");
    let snat = cns_config(
        &netns,
        &json!({"ChannelMode": "CRD", "ProgramSNATIPTables": true}),
    );
    doctor(&netns, &snat)
        .kubeconfig(api.kubeconfig())
        .report()
        .has("rivals", "warning", "same SNAT chain");
}

#[test]
fn the_node_is_examined_and_left_as_it_was() {
    let netns = require!(Netns::new("doctor"));
    let report = |arguments: &str| doctor(&netns, arguments).report();
    (report("").has("survey", "ok", "hold: 0").has(
        "ipam-listen",
        "ok",
        "nothing listens on 127.0.0.1:10090",
    ))
    .has("azure-state", "skipped", "there is no")
    .has("pool", "skipped", "no kubeconfig");
    let lacking = cns_config(&netns, &json!({"ChannelMode": "CRD", "EnableSwiftV2": true}));
    report(&lacking).has("cns-config", "failure", "EnableSwiftV2");
    report("--cns-config /nonexistent").has("cns-config", "failure", "cannot be read");
    let text = Doctor::on(&netns, &lacking).text();
    assert!(
        text.contains("needs the ipam role") && text.ends_with("[exit 2]"),
        "{text}"
    );

    let sandbox = require!(Netns::new("sandbox"));
    netns.link(("veth0", "198.18.0.1/24"), &sandbox, ("eth0", "198.18.0.5/24"));
    let wireserver = netns.enter(|| TcpListener::bind("127.0.0.1:0").unwrap());
    let address = wireserver.local_addr().unwrap();
    let config = cns_config(
        &netns,
        &json!({"ChannelMode": "CRD", "ManageEndpointState": true, "WireserverIP": address}),
    );
    let endpoints = netns.dir().join("cns.json");
    let vnet = netns.dir().join("vnet.json");
    fs::write(&endpoints, "{")
        .and_then(|()| fs::create_dir(&vnet))
        .unwrap();
    (report(&config)
        .has("cns-config", "ok", "")
        .has("survey", "ok", "hold: 1"))
    .has("azure-state", "warning", "cns.json is damaged")
    .has("azure-state", "failure", "vnet.json cannot be read");
    assert_eq!(fs::read_to_string(&endpoints).unwrap(), "{");
    wireserver.set_nonblocking(true).unwrap();
    assert_eq!(wireserver.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let interface = json!({"IPv4": [{"IP": "198.18.0.5", "Mask": "//8AAA=="}]});
    fs::write(
        &endpoints,
        json!({"Endpoints": {"c1": {"IfnameToIPMap": {"eth0": interface}}}}).to_string(),
    )
    .unwrap();
    (report(&format!("--ipam-listen {address}")).has("azure-state", "ok", "names 1 owner")).has(
        "ipam-listen",
        "warning",
        "another program",
    );

    let examples = fairlead_testkit::repo_root().join("examples");
    let agent = AgentSpec::new(&netns, FAIRLEAD)
        .roles("ipam")
        .manifests(examples)
        .start();
    agent.wait_ready();
    wait_until("the agent's status", TIMEOUT, || {
        doctor(&netns, "").text().contains("the running agent hands out")
    });

    // A frozen agent still holds the port.
    netns.run(&format!("kill -STOP {}", agent.pid()));
    report("")
        .has("ipam-listen", "warning", "possibly by the agent")
        .has("agent", "failure", "stale");
}
