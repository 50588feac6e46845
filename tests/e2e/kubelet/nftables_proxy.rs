//! Services of each type through the real kube-proxy in nftables mode, on two nodes with an agent each.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use fairlead_testkit::kubelet::TwoNodes;
use fairlead_testkit::pods::Host;
use fairlead_testkit::{ApiServer, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::{peers, selector};

const WEB: &str = "198.18.2.10";
const WEB_PORT: u16 = 8080;
const SERVICE_PORT: u16 = 80;
const LOAD_BALANCER: &str = "192.0.2.80";
const CUSTOMER: &str = "203.0.113.10";
const INTRUDER: &str = "203.0.113.20";

#[test]
fn policy_holds_through_every_service_type_with_kube_proxy_in_nftables_mode() {
    let cluster = require!(TwoNodes::start());
    let _proxies = [
        require!(cluster.start_kube_proxy("n1")),
        require!(cluster.start_kube_proxy("n2")),
    ];
    let agents = ["n1", "n2"].map(|node| {
        cluster
            .agent(node, env!("CARGO_BIN_EXE_fairlead"))
            .roles("policy")
            .start()
    });
    let api = cluster.api();
    cluster.create_default_account("default");
    let pod = |app: &str, node, address: &str| {
        api.create_pod(&format!("default/{app}"), node, &[("app", app)], &[address]);
        cluster.attach(node, ip(address))
    };
    let web = pod("web", "n2", WEB);
    let _listener = web
        .netns()
        .enter(|| TcpListener::bind((ip(WEB), WEB_PORT)))
        .unwrap();
    let client = pod("client", "n1", "198.18.1.10");
    let stranger = pod("stranger", "n1", "198.18.1.11");
    let confined = pod("confined", "n1", "198.18.1.12");
    let customer = cluster.attach("n2", ip(CUSTOMER));
    let intruder = cluster.attach("n2", ip(INTRUDER));

    let internal = create_service(api, "internal", json!({"type": "ClusterIP"}));
    let cluster_ip = SocketAddr::new(ip(internal["spec"]["clusterIP"].as_str().unwrap()), SERVICE_PORT);
    let node_port = |service: &Value, node| {
        let port = serde_json::from_value(service["spec"]["ports"][0]["nodePort"].clone()).unwrap();
        SocketAddr::new(cluster.node_ip(node).into(), port)
    };
    let masqueraded = create_service(api, "masqueraded", json!({"type": "NodePort"}));
    let local = create_service(
        api,
        "local",
        json!({"type": "NodePort", "externalTrafficPolicy": "Local"}),
    );
    let balanced = create_service(api, "balanced", json!({"type": "LoadBalancer"}));
    api.patch_status(
        &balanced,
        &json!({"loadBalancer": {"ingress": [{"ip": LOAD_BALANCER}]}}),
    );

    // Each has a destination, a client that the policies allow, and one that they deny.
    let paths = [
        ("ClusterIP, by ingress", cluster_ip, &client, &stranger),
        ("ClusterIP, by egress", cluster_ip, &client, &confined),
        ("NodePort", node_port(&masqueraded, "n2"), &customer, &intruder),
        (
            "NodePort with a Local traffic policy",
            node_port(&local, "n2"),
            &customer,
            &intruder,
        ),
        (
            "LoadBalancer",
            SocketAddr::new(ip(LOAD_BALANCER), SERVICE_PORT),
            &customer,
            &intruder,
        ),
    ];
    // The first node masquerades this one, so the second sees that node's address and not the client's.
    let across_nodes = node_port(&masqueraded, "n1");
    for (name, to, allowed, denied) in paths {
        wait_until(&format!("{name} to work before any policy"), TIMEOUT, || {
            connect(allowed, to).is_ok() && connect(denied, to).is_ok()
        });
    }
    wait_until("the other node's NodePort to work", TIMEOUT, || {
        connect(&client, across_nodes).is_ok()
    });

    let ports = json!([{"port": WEB_PORT}]);
    let admit_to_web = |address: &str| {
        let block = json!([{"ipBlock": {"cidr": format!("{address}/32")}}]);
        let rules =
            [peers("client"), peers("confined"), block].map(|from| json!({"from": from, "ports": ports}));
        apply_policy(api, "web", json!({"policyTypes": ["Ingress"], "ingress": rules}));
    };
    let to_web = json!([{"to": peers("web"), "ports": ports}]);
    apply_policy(
        api,
        "client",
        json!({"policyTypes": ["Egress"], "egress": to_web}),
    );
    apply_policy(api, "confined", json!({"policyTypes": ["Egress"]}));
    admit_to_web(CUSTOMER);
    for agent in &agents {
        wait_until("an agent to have the policies", TIMEOUT, || {
            agent.metric("fairlead_policies") == Some(3.0) && agent.is_ready()
        });
    }
    for (name, to, allowed, denied) in paths {
        wait_until(
            &format!("{name} to drop one client and serve the other"),
            TIMEOUT,
            || connect(denied, to) == Err(ErrorKind::TimedOut) && connect(allowed, to).is_ok(),
        );
    }
    assert_eq!(connect(&client, across_nodes), Err(ErrorKind::TimedOut));
    admit_to_web(&cluster.node_ip("n1").to_string());
    wait_until("the first node's address to be admitted", TIMEOUT, || {
        connect(&client, across_nodes).is_ok()
    });
}

/// A Service in front of web, with the EndpointSlice that a controller would write.
fn create_service(api: &ApiServer, name: &str, mut spec: Value) -> Value {
    api.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4", "ports": [{"name": "http", "port": WEB_PORT}],
        "endpoints": [{"addresses": [WEB], "nodeName": "n2", "conditions": {"ready": true}}],
    }));
    spec["ports"] = json!([{"name": "http", "port": SERVICE_PORT, "targetPort": WEB_PORT}]);
    api.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}))
}

fn apply_policy(api: &ApiServer, app: &str, mut spec: Value) {
    spec["podSelector"] = selector(app);
    api.apply(&json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": app}, "spec": spec,
    }));
}

/// The kernel alone completes the handshake, so a short wait tells a drop from a busy machine.
fn connect(from: &Host, to: SocketAddr) -> Result<(), ErrorKind> {
    let stream = from
        .netns()
        .enter(|| TcpStream::connect_timeout(&to, Duration::from_millis(500)));
    stream.map(drop).map_err(|error| error.kind())
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}
