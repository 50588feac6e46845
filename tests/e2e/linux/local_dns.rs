//! A node-local DNS cache, with default settings. The cache is a stand-in: its addresses and NOTRACK rules.

use std::net::IpAddr;
use std::process::Command;

use fairlead_testkit::pods::{Host, NODE_V4, Outcome, Probe, Topology, assert_answered, assert_dropped};
use fairlead_testkit::{ApiServer, require};
use serde_json::{Value, json};

use super::fixture::{FAIRLEAD, Fixture, on_port, tcp, udp, wait_for_all};
use super::neighbours::add_node_local_dns;
use super::objects::*;
use super::ruleset::{TABLE, nft, writes_during};

/// A pod on another node that has the label of the DNS pods, and listens on 1053.
fn dns_pod(name: &str, host: &Host) -> Value {
    let mut pod = with(remote(name, host), "metadata/labels/k8s-app", "kube-dns");
    pod["spec"]["containers"][0]["ports"] = json!([
        {"name": "dns", "containerPort": 1053, "protocol": "UDP"},
        {"name": "dns-tcp", "containerPort": 1053, "protocol": "TCP"},
    ]);
    pod
}

fn allow_egress(app: &str, to: Value, ports: Value) -> Value {
    egress(app, app, json!([{"to": to, "ports": ports}]))
}

fn queries(client: &Host, server: &Host) -> Vec<Probe> {
    [udp(client, server, 53), tcp(client, server, 53)].concat()
}

fn explain(mut command: Command, arguments: &str) -> (bool, String) {
    let output = command
        .arg("explain")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn a_pod_reaches_the_cache_exactly_where_it_may_reach_the_dns_pods_and_explain_agrees() {
    let mut fixture = require!(Fixture::routed());
    let cache = add_node_local_dns(&fixture);
    let coredns = fixture.remote_pod(1);
    let labelled_as_dns = json!({"matchLabels": {"k8s-app": "kube-dns"}});
    let system = json!({"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}});
    let kube_dns = json!([{"namespaceSelector": system, "podSelector": labelled_as_dns}]);
    let by_name = json!([{"port": "dns", "protocol": "UDP"}]);
    let its_block = json!([cidr(&format!("{}/32", coredns.addresses()[0]))]);
    // Each client has a rule, and is expected to reach the cache by UDP and by TCP, or not.
    let clients = [
        (
            "selector",
            kube_dns.clone(),
            in_every_protocol(1053),
            [true, true],
        ),
        (
            "name",
            json!([{"namespaceSelector": system}]),
            by_name,
            [true, false],
        ),
        ("block", its_block, json!([{"port": 1053}]), [false, true]),
        ("port", json!([]), in_every_protocol(1053), [true, true]),
        ("wrong-port", kube_dns, in_every_protocol(53), [false, false]),
        (
            "resolver",
            json!([cidr("203.0.113.0/24")]),
            in_every_protocol(53),
            [false, false],
        ),
        (
            "tenant",
            json!([{"podSelector": labelled_as_dns}]),
            json!([]),
            [false, false],
        ),
    ];
    let hosts: Vec<_> = (1..)
        .take(clients.len())
        .map(|number| fixture.pod(number))
        .collect();
    for ((name, to, ports, _), host) in clients.iter().zip(&hosts) {
        fixture.stage([local(name, host), allow_egress(name, to.clone(), ports.clone())]);
    }
    let impostor = dns_pod("impostor", &fixture.remote_pod(2));
    fixture.apply([dns_pod("kube-system/coredns", &coredns), impostor, deny_all()]);

    let manifest = fixture.manifest().display().to_string();
    let mut allowed = Vec::new();
    let mut denied = Vec::new();
    for ((name, .., expected), host) in clients.iter().zip(&hosts) {
        let protocols = [("udp", udp(host, &cache, 53)), ("tcp", tcp(host, &cache, 53))];
        for ((protocol, probes), is_allowed) in protocols.into_iter().zip(*expected) {
            if is_allowed { &mut allowed } else { &mut denied }.extend(probes);
            let [from, to] = [host, &cache].map(|host| host.addresses()[0]);
            let connection = format!("--from {from} --to {to} --port 53/{protocol}");
            let offline = format!("-f {manifest} --node-local-dns {to} {connection}");
            let answers = [
                explain(Command::new(FAIRLEAD), &offline).0,
                explain(fixture.netns().command(FAIRLEAD), &format!("--live {connection}")).0,
            ];
            assert_eq!(answers, [is_allowed; 2], "{name} {protocol}");
        }
    }
    let client = &hosts[0];
    denied.extend([queries(client, &fixture.node), on_port(client, &cache, 54)].concat());
    denied.extend(queries(client, &fixture.outside(1)));
    assert_answered(&allowed);
    assert_dropped(&denied);

    // These addresses are only ever text: `explain` sends nothing.
    let to = |address: &str| {
        let arguments = format!("-f {manifest} --from selector --to {address} --port 53/udp");
        explain(Command::new(FAIRLEAD), &arguments)
    };
    let (is_allowed, text) = to("169.254.20.10");
    assert!(
        is_allowed && text.contains("default/selector spec.egress[0]"),
        "{text}"
    );
    assert!(!to("169.254.169.253").0 && !to(&NODE_V4.to_string()).0);
    let (is_allowed, text) = to("192.0.2.53");
    assert!(
        !is_allowed && text.contains("pass --node-local-dns 192.0.2.53"),
        "{text}"
    );

    fixture.apply([with(local("selector", client), "spec/os/name", "windows")]);
    assert!(!to("169.254.20.10").0, "Windows has no such rule");

    fixture.delete(&deny_all());
    for (name, to, ports, _) in clients {
        fixture.unstage(&allow_egress(name, to, ports));
    }
    fixture.apply([]);
    assert_answered(&denied);
}

/// A bridge stands in for kube-proxy's dummy link.
#[test]
fn the_cache_is_neither_an_ipvs_service_nor_anywhere_on_a_node_whose_addresses_are_unknown() {
    let mut fixture = require!(Fixture::new(Topology::Bridged));
    let cache = add_node_local_dns(&fixture);
    fixture
        .netns()
        .run("ip link add kube-ipvs0 up type bridge; ip addr add 192.0.2.80/32 dev kube-ipvs0");
    let service = Host::new(fixture.netns(), [IpAddr::from([192, 0, 2, 80])]);
    let web = fixture.pod(1);
    let to_service = queries(&web, &service);
    assert_answered(&to_service);
    let anywhere = json!([{"namespaceSelector": {}}]);
    fixture.unstage(&node());
    fixture.apply([
        local("web", &web),
        deny_all(),
        allow_egress("web", anywhere, in_every_protocol(53)),
    ]);
    assert_dropped(&[queries(&web, &cache), queries(&web, &fixture.node)].concat());

    fixture.apply([node()]);
    assert_answered(&queries(&web, &cache));
    assert_dropped(&[to_service, queries(&web, &fixture.node)].concat());
}

#[test]
fn the_cache_outlasts_the_dns_pods_and_a_restart_and_needs_no_watch_of_all_pods() {
    let fixture = require!(Fixture::routed());
    let api = require!(ApiServer::start(fixture.netns()));
    let cache = add_node_local_dns(&fixture);
    let [web, other] = [1, 2].map(|number| fixture.pod(number));
    let coredns = fixture.remote_pod(1);
    let its_block = json!([cidr(&format!("{}/32", coredns.addresses()[0]))]);
    let coredns = dns_pod("kube-system/coredns", &coredns);
    // Server-side apply cannot take two addresses of one type.
    api.patch_status(&api.apply(&with(node(), "status", json!({}))), &node()["status"]);
    let to_dns = allow_egress("web", its_block, in_every_protocol(1053));
    for object in [local("web", &web), local("other", &other), deny_all(), to_dns] {
        api.apply(&object);
    }
    let spec = fixture.spec.clone().kubeconfig(api.kubeconfig());
    let agent = spec.start();
    agent.wait_ready();
    let allowed = queries(&web, &cache);
    assert_dropped(&allowed);
    api.apply(&coredns);
    wait_for_all(&allowed, Outcome::Answered);
    assert_eq!(agent.metric("fairlead_peer_watch_active"), Some(0.0));

    assert!(agent.terminate().success());
    let writes = writes_during(fixture.netns(), || {
        let agent = spec.start();
        agent.wait_ready();
        api.delete(&coredns);
        assert!(agent.terminate().success());
    });
    assert_eq!(writes, [""; 0]);

    nft(fixture.netns(), &format!("delete table {TABLE}"));
    assert_answered(&queries(&other, &cache));
    let _without_a_cluster = spec.kubeconfig(fixture.netns().dir().join("missing")).start();
    wait_for_all(&queries(&other, &cache), Outcome::Dropped);
    assert_answered(&allowed);
}
