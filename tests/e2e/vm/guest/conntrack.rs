//! Open flows, on a kernel whose conntrack may be older than that of the machine that runs the tests.

use fairlead_testkit::pods::{Flow, Host, Probe};
use fairlead_testkit::{Signal, TIMEOUT, wait_until};
use serde_json::json;

use super::ipvs::{Service, TARGET_PORT};
use super::{routed_node, tcp_and_udp};
use crate::cni::fixture::{Call, wait_metric};
use crate::linux::fixture::{suspend, udp};
use crate::linux::objects::*;

fn open(probes: &[Probe]) -> Vec<Flow> {
    probes.iter().map(Flow::open).collect()
}

#[track_caller]
fn assert_open(flows: &[Flow]) {
    for flow in flows {
        assert!(flow.reaches_client(), "the server is not heard on {flow}");
        assert!(flow.reaches_server(), "the client is not heard on {flow}");
    }
}

#[track_caller]
fn wait_until_dropped(flows: &[Flow]) {
    for flow in flows {
        wait_until(&format!("{flow} to be dropped"), TIMEOUT, || {
            !flow.reaches_server()
        });
    }
}

/// The server speaks first, because conntrack could take its packet for the start of an allowed flow.
#[track_caller]
fn assert_terminated(flows: &[Flow]) {
    for flow in flows {
        assert!(!flow.reaches_client(), "the server is still heard on {flow}");
        assert!(!flow.reaches_server(), "the client is still heard on {flow}");
    }
}

/// The sockets stay, and stand for the new pod's. Only a leftover entry would let their packets pass.
#[test]
#[ignore = "runs in the virtual machine"]
fn a_reused_address_loses_its_flows() {
    let mut fixture = routed_node();
    let web = fixture.pod(1);
    let db = fixture.pod(2);
    let client = fixture.remote_pod(1);
    Service::start_proxy(fixture.netns());
    let service = Service::cluster_ip(fixture.netns(), 80, &web);
    fixture.stage(
        [
            link("client", "web", TARGET_PORT),
            link("client", "db", 80),
            link("web", "db", 80),
        ]
        .concat(),
    );
    fixture.apply([
        local("web", &web),
        local("db", &db),
        remote("client", &client),
        deny_all(),
    ]);
    let to_web = udp(&client, &web, TARGET_PORT);
    let stale = open(&[service.route(to_web.clone()), to_web, udp(&web, &db, 80)].concat());
    let unrelated = open(&tcp_and_udp(&client, &db, 80));

    fixture.unstage(&local("web", &web));
    fixture.apply([local("successor", &web)]);
    wait_until_dropped(&stale);
    assert_open(&unrelated);
}

/// For an IPv4 address the agent asks the kernel to delete by filter. Before Linux 6.12, it has to list the flows.
#[test]
#[ignore = "runs in the virtual machine"]
fn a_new_sandbox_inherits_no_flow_once_its_add_returns() {
    let mut fixture = routed_node();
    let web = fixture.pod_at(&["198.18.0.1"]);
    let db = fixture.pod(2);
    let client = fixture.remote_pod(1);
    let pending = with(local("web", &web), "status", json!({"phase": "Pending"}));
    fixture.stage([
        with(pending, "metadata/uid", "web"),
        ingress("closed", "web", json!([])),
    ]);
    fixture.stage(link("client", "db", 80));
    fixture.apply([local("db", &db), remote("client", &client)]);
    let stale = Flow::open(&udp(&client, &web, 80)[0]);
    let unrelated = open(&tcp_and_udp(&client, &db, 80));

    wait_metric(fixture.agent(), "serving", 1);
    Call::new(&fixture.spec.cni_socket(), "web", "web")
        .pod("default", "web", "web")
        .env("CNI_NETNS", web.netns().dir().to_str().unwrap())
        .with(
            "prevResult",
            json!({"cniVersion": "1.1.0", "ips": [{"address": "198.18.0.1/32"}]}),
        )
        .add();
    assert!(!stale.reaches_server());
    // The entry was deleted and not terminated, so the pod can open a flow of its own on the same ports.
    assert!(stale.reaches_client());
    assert_open(&unrelated);
}

#[test]
#[ignore = "runs in the virtual machine"]
fn a_terminated_flow_stays_terminated() {
    let mut fixture = routed_node();
    let web = fixture.pod(1);
    let client = fixture.remote_pod(1);
    let stranger = fixture.outside(1);
    Service::start_proxy(fixture.netns());
    let service = Service::cluster_ip(fixture.netns(), 80, &web);
    let flows_from = |client: &Host| {
        let direct = tcp_and_udp(client, &web, TARGET_PORT);
        open(&[service.route(direct.clone()), direct].concat())
    };
    fixture.stage(link("client", "web", TARGET_PORT));
    fixture.apply([remote("client", &client)]);

    // These start before the agent knows the pod's address.
    let mut allowed = flows_from(&client);
    let mut denied = flows_from(&stranger);
    fixture.apply([local("web", &web)]);
    wait_until_dropped(&denied);
    assert_terminated(&denied);
    assert_open(&allowed);

    // These start while the table is gone.
    suspend(fixture.agent());
    fixture.netns().run("nft delete table inet fairlead");
    allowed.extend(flows_from(&client));
    denied.extend(flows_from(&stranger));
    fixture.agent().signal(Signal::SIGCONT);
    fixture.apply([]);
    wait_until_dropped(&denied);
    assert_terminated(&denied);

    fixture.stop();
    fixture.apply([ingress(
        "another-port",
        "web",
        json!([{"ports": in_every_protocol(81)}]),
    )]);
    assert_terminated(&denied);
    assert_open(&allowed);
}
