//! Pods, Services and kubelet's probes, beside the real kube-proxy.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use fairlead_testkit::kubelet::{RunningPod, pod};
use fairlead_testkit::{TIMEOUT, holds_for, wait_until};
use serde_json::{Value, json};

use super::{Fixture, peers};
use crate::linux::fixture::COMMITS;

const WEB_PORT: u16 = 8080;
const SERVICE_PORT: u16 = 80;
const PAGE: &str = "served by web";
/// This is longer than the agent may take to notice a change to the ruleset.
const QUIET: Duration = Duration::from_secs(2);

pub fn pods_services_and_probes_work_under_default_deny(fixture: &mut Fixture) {
    fixture.node.create_namespace("shop");
    let idle = |name| pod(&format!("shop/{name}"), name, "sleep 3600");
    let manifests = [web_pod("shop/web", "web"), idle("client"), idle("stranger")];
    let [web, client, stranger] = manifests
        .map(|pod| fixture.node.api().apply(&pod))
        .map(|pod| fixture.node.wait_ready(&pod));
    let direct = SocketAddr::new(web.address, WEB_PORT);
    let service = SocketAddr::new(create_service(fixture, "web"), SERVICE_PORT);
    for (from, to) in [
        (&client, direct),
        (&client, service),
        (&stranger, direct),
        (&stranger, service),
    ] {
        wait_until(&format!("{to} to answer before any policy"), TIMEOUT, || {
            fetches(from, to)
        });
    }

    fixture.apply_policy("shop/default-deny", None, json!({}));
    wait_until("default deny", TIMEOUT, || !fetches(&client, direct));
    assert!(!fetches(&client, service));
    wait_until("web to reach itself through its Service", TIMEOUT, || {
        fetches(&web, service)
    });
    // The pod starts isolated, so it can be ready only if kubelet's probe gets through.
    let late = fixture
        .node
        .wait_ready(&fixture.node.api().apply(&web_pod("shop/late", "late")));
    assert!(!fetches(&client, SocketAddr::new(late.address, WEB_PORT)));

    // The stranger may send, so it is web's ingress that must see its address through the Service.
    let ports = json!([{"port": WEB_PORT}]);
    for app in ["stranger", "client"] {
        let egress = json!({"egress": [{"to": peers("web"), "ports": ports}]});
        fixture.apply_policy(&format!("shop/{app}"), Some(app), egress);
    }
    fixture.apply_policy(
        "shop/web",
        Some("web"),
        json!({"ingress": [{"from": peers("client"), "ports": ports}]}),
    );
    for to in [direct, service] {
        wait_until(&format!("{to} to answer the client"), TIMEOUT, || {
            fetches(&client, to)
        });
        assert!(!fetches(&stranger, to), "{to} answered the stranger");
    }
}

/// Follows the scenario above, whose pods and policies are still there.
pub fn syncs_of_kube_proxy_cause_no_write(fixture: &mut Fixture) {
    let commits = || {
        fixture
            .agent
            .metric(COMMITS)
            .expect("the agent has written its rules")
    };
    let before = commits();
    for index in 0..3 {
        wait_for_service_rules(fixture, create_service(fixture, &format!("extra-{index}")));
    }
    holds_for("the agent writes nothing", QUIET, || commits() == before);

    fixture.apply_policy(
        "shop/late",
        Some("late"),
        json!({"ingress": [{"ports": [{"port": WEB_PORT}]}]}),
    );
    wait_until("a policy's write to be counted", TIMEOUT, || commits() > before);
}

fn web_pod(name: &str, app: &str) -> Value {
    let mut web = pod(
        name,
        app,
        &format!("echo {PAGE} >/index.html; exec httpd -f -p {WEB_PORT} -h /"),
    );
    web["spec"]["containers"][0]["readinessProbe"] =
        json!({"httpGet": {"port": WEB_PORT}, "periodSeconds": 1, "timeoutSeconds": 30});
    web
}

/// Returns the address of a new Service in front of web.
pub fn create_service(fixture: &Fixture, name: &str) -> IpAddr {
    let service = fixture.node.api().apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": name},
        "spec": {"selector": {"app": "web"}, "ports": [{"port": SERVICE_PORT, "targetPort": WEB_PORT}]},
    }));
    service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap()
}

#[track_caller]
pub fn wait_for_service_rules(fixture: &Fixture, address: IpAddr) {
    wait_until("kube-proxy to write the Service's rules", TIMEOUT, || {
        let rules = fixture.node.netns().run("iptables-nft -t nat -S KUBE-SERVICES");
        rules.contains(&format!("{address}/32"))
    });
}

/// The kernel alone completes the handshake, so a short wait tells a drop from a busy machine.
fn fetches(from: &RunningPod, to: SocketAddr) -> bool {
    let Ok(mut stream) = from.enter(|| TcpStream::connect_timeout(&to, Duration::from_millis(500))) else {
        return false;
    };
    let mut reply = String::new();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.contains(PAGE), "{to} answered: {reply}");
    true
}
