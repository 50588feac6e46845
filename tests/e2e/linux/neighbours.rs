//! Others that write to the node's netfilter: kube-proxy, a node-local DNS server and our own SNAT role.
//! The first two are stand-ins: rules of their shape, written with the real iptables.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::pods::{
    Flow, Host, NODE_V4, Outcome, Probe, Topology, assert_answered, assert_dropped,
};
use fairlead_testkit::{DNS_IP, TIMEOUT, repo_root, require, run_with_input, wait_until};
use serde_json::{Value, json};

use super::fixture::{Fixture, on_port, tcp, udp, wait_for_all};
use super::objects::*;

const SERVICE: [&str; 2] = ["192.0.2.80", "2001:db8:5::80"];
const SERVICE_PORT: u16 = 8000;
const PROGRAMS: [&str; 2] = ["iptables-nft-restore", "ip6tables-nft-restore"];

fn restore(fixture: &Fixture, family: usize, table: &str, lines: &str) {
    let lines: String = lines.lines().map(|line| format!("{}\n", line.trim())).collect();
    run_with_input(
        fixture.netns().command(PROGRAMS[family]).arg("--noflush"),
        &format!("*{table}\n{lines}COMMIT\n"),
    );
}

/// A Service with one endpoint. Callers are masqueraded if they are that endpoint, or no pod.
pub fn add_service(fixture: &Fixture, endpoint: &Host, port: u16) {
    for (family, address) in endpoint.addresses().iter().enumerate() {
        let service = SERVICE[family];
        let target = SocketAddr::new(*address, port);
        let pod_range = ["198.18.0.0/16", "2001:db8::/47"][family];
        let mut lines = format!(
            ":KUBE-SERVICES - [0:0]
             :KUBE-SVC - [0:0]
             -A PREROUTING -j KUBE-SERVICES
             -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
             -A KUBE-SVC ! -s {pod_range} -j MARK --or-mark 0x4000
             -A KUBE-SVC -s {address} -j MARK --or-mark 0x4000"
        );
        for protocol in ["tcp", "udp", "sctp"] {
            lines += &format!(
                "\n-A KUBE-SERVICES -d {service} -p {protocol} --dport {SERVICE_PORT} -j KUBE-SVC
                 -A KUBE-SVC -p {protocol} -j DNAT --to-destination {target}"
            );
        }
        restore(fixture, family, "nat", &lines);
    }
}

pub fn via_service(mut probes: Vec<Probe>) -> Vec<Probe> {
    for probe in &mut probes {
        let service = SERVICE[usize::from(probe.source.is_ipv6())];
        probe.via = Some(SocketAddr::new(service.parse().unwrap(), SERVICE_PORT));
    }
    probes
}

fn a_service_is_evaluated_by_its_endpoint_and_the_real_caller(topology: Topology) {
    let mut fixture = require!(Fixture::new(topology));
    let [web, client, unwanted, confined] = [1, 2, 3, 4].map(|number| fixture.pod(number));
    let friend = fixture.outside(1);
    let stranger = fixture.outside(2);
    add_service(&fixture, &web, 80);
    if topology == Topology::Bridged {
        fixture
            .netns()
            .run("for port in 0 1 2 3; do bridge link set dev veth$port hairpin on; done");
    }
    let call = |client| via_service(on_port(client, &web, 80));
    assert_answered(
        &[&web, &client, &unwanted, &confined, &friend, &stranger]
            .map(call)
            .concat(),
    );

    let callers = json!([
        cidr("203.0.113.1/32"),
        cidr("2001:db8:e::1/128"),
        pods("confined")
    ]);
    fixture.stage([
        local("web", &web),
        local("client", &client),
        local("confined", &confined),
        deny_all(),
    ]);
    fixture.stage(link("client", "web", 80));
    fixture.apply([
        ingress(
            "callers",
            "web",
            json!([{"from": callers, "ports": in_every_protocol(80)}]),
        ),
        // The Service's own address and port are not what a policy sees.
        egress(
            "service",
            "confined",
            json!([{"ports": in_every_protocol(SERVICE_PORT)}]),
        ),
    ]);
    assert_answered(&[&web, &client, &friend].map(call).concat());
    assert_dropped(&[&unwanted, &confined, &stranger].map(call).concat());
    for probe in via_service(tcp(&friend, &web, 80)) {
        assert_ne!(
            Flow::open(&probe).client_address().ip(),
            probe.source,
            "the caller is not masqueraded"
        );
    }
}

#[test]
fn services_and_hairpin_with_routed_pods() {
    a_service_is_evaluated_by_its_endpoint_and_the_real_caller(Topology::Routed);
}

#[test]
fn services_and_hairpin_with_bridged_pods() {
    a_service_is_evaluated_by_its_endpoint_and_the_real_caller(Topology::Bridged);
}

/// Its addresses are on a device of the node, and the Node object does not list them.
pub fn add_node_local_dns(fixture: &Fixture) -> Host {
    let addresses: [IpAddr; 2] = [DNS_IP.into(), "2001:db8:5::53".parse().unwrap()];
    for (family, address) in addresses.iter().enumerate() {
        fixture
            .netns()
            .run(&format!("ip addr add {address} dev lo {}", ["", "nodad"][family]));
        let rules = ["tcp", "udp"].map(|protocol| {
            format!(
                "-A PREROUTING -d {address} -p {protocol} --dport 53 -j NOTRACK
                 -A OUTPUT -s {address} -p {protocol} --sport 53 -j NOTRACK"
            )
        });
        restore(fixture, family, "raw", &rules.join("\n"));
    }
    Host::new(fixture.netns(), addresses)
}

#[test]
fn a_pod_reaches_its_node_by_egress_policy_or_by_allow_to_node() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut fixture = require!(Fixture::new(topology));
        let web = fixture.pod(1);
        let permitted = fixture.pod(2);
        let far = fixture.outside(1);
        let node = fixture.node.clone();
        let dns = add_node_local_dns(&fixture);
        let queries = |pod| [udp(pod, &dns, 53), tcp(pod, &dns, 53)].concat();
        let anywhere = json!([{"to": [cidr("0.0.0.0/0"), cidr("::/0")], "ports": in_every_protocol(53)}]);
        fixture.stage([local("web", &web), local("permitted", &permitted), deny_all()]);
        fixture.apply([egress("dns", "permitted", anywhere)]);
        assert_answered(&[queries(&permitted), on_port(&permitted, &node, 53)].concat());
        assert_dropped(
            &[
                queries(&web),
                on_port(&web, &node, 53),
                on_port(&permitted, &node, 80),
            ]
            .concat(),
        );

        fixture.stop();
        fixture.spec = fixture.spec.clone().flag("--allow-to-node", "53/udp,80/tcp");
        fixture.apply([]);
        assert_answered(&[udp(&web, &dns, 53), udp(&web, &node, 53), tcp(&web, &node, 80)].concat());
        assert_dropped(&[tcp(&web, &dns, 53), udp(&web, &node, 80), udp(&web, &far, 53)].concat());

        fixture.stop();
        fixture.spec = fixture.spec.clone().flag("--allow-to-node", "all");
        fixture.apply([]);
        assert_answered(&[queries(&web), on_port(&web, &node, 81)].concat());
        assert_dropped(&[on_port(&web, &far, 53), on_port(&web, &permitted, 53)].concat());
    }
}

#[test]
fn both_roles_run_together_and_a_held_xtables_lock_delays_no_policy() {
    let mut fixture = require!(Fixture::routed());
    require!(Iptables::new(fixture.netns(), "legacy")).add_kubelet_hint();
    let web = fixture.pod(1);
    let confined = fixture.pod(2);
    let dns = fixture.remote_at(&[&DNS_IP.to_string()]);
    let config = std::fs::read_to_string(repo_root().join("examples/node-network-config.yaml")).unwrap();
    fixture.stage([serde_saphyr::from_str::<Value>(&config).unwrap(), deny_all()]);
    fixture.stage([local("web", &web), local("confined", &confined)]);
    fixture.spec = fixture
        .spec
        .clone()
        .roles("policy,snat")
        .env("PATH", std::env::var_os("PATH").unwrap());

    let lock = File::open(fixture.netns().xtables_lock()).unwrap();
    lock.lock().unwrap();
    fixture.launch();
    wait_for_all(&udp(&web, &dns, 53), Outcome::Dropped);
    fixture.stage([egress("dns", "web", json!([{"ports": in_every_protocol(53)}]))]);
    fixture.write();
    wait_for_all(&udp(&web, &dns, 53), Outcome::Answered);
    wait_until("/readyz to blame the lock", TIMEOUT, || {
        fixture.agent().get("/readyz").body.contains("xtables lock")
    });
    assert_eq!(fixture.count(r#"fairlead_ready{role="policy"}"#), 1);

    lock.unlock().unwrap();
    fixture.agent().wait_ready();
    assert_eq!(Flow::open(&udp(&web, &dns, 53)[0]).client_address().ip(), NODE_V4);
    // SNAT makes a pod look like its node, which must not lend it the node's exemption.
    assert_dropped(&udp(&confined, &dns, 53));
}
