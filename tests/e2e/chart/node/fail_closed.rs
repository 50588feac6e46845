//! With the chart's defaults, a pod is isolated from its first packet to its last, whatever source it claims.

use std::net::{IpAddr, Ipv4Addr, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use fairlead_testkit::kubelet::{RunningPod, is_ready, pod};
use fairlead_testkit::{TIMEOUT, holds_for, run, wait_for, wait_until};
use serde_json::{Value, json};

use super::Fixture;
use super::workloads::{
    ALLOWED, DENIED, NAMESPACE, OUTSIDE, REPLICAS, TRUSTED, Workloads, sandboxes, web_pod,
};

/// No pod has this address, so no policy selects it.
const UNUSED: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 250);
const HOOK_PORT: u16 = 9000;

/// The kubelet reports no address while the hook runs, and this one runs until the node connects to it.
pub fn a_pod_with_a_post_start_hook_is_isolated(fixture: &Fixture, workloads: &Workloads) {
    let mut hooked = web_pod("hooked");
    let hook = json!({"exec": {"command": ["nc", "-l", "-p", HOOK_PORT.to_string()]}});
    hooked["spec"]["containers"][0]["lifecycle"] = json!({"postStart": hook});
    let api = fixture.node.api();
    let others = sandboxes(fixture);
    workloads.expect_no_leak_during(fixture, || {
        api.apply(&hooked);
        let address = wait_for("the pod's sandbox", TIMEOUT, || {
            sandboxes(fixture).into_iter().find(|it| !others.contains(it))
        });
        workloads.wait_for_allowed_traffic_of(address);
        assert_eq!(api.get(&hooked).unwrap()["status"]["podIP"], Value::Null);

        // The kubelet stops it only after the hook, so it is certain to outlive its Pod.
        api.delete(&hooked);
        holds_for("the sandbox stays", Duration::from_secs(1), || {
            sandboxes(fixture).contains(&address)
        });
        workloads.forget_allowed_traffic_of(address);
        workloads.wait_for_allowed_traffic_of(address);
        wait_until("the hook to end, and the sandbox to go", TIMEOUT, || {
            let release = || TcpStream::connect_timeout(&(address, HOOK_PORT).into(), Duration::from_secs(1));
            _ = fixture.node.netns().enter(release);
            !sandboxes(fixture).contains(&address)
        });
    });
}

/// Its shell ignores SIGTERM, so it runs for two seconds after its Pod has gone.
pub fn a_force_deleted_pod_stays_isolated(fixture: &Fixture, workloads: &Workloads) {
    let replica = &replicas(fixture)[0];
    let address: Ipv4Addr = replica["status"]["podIP"].as_str().unwrap().parse().unwrap();
    workloads.expect_no_leak_during(fixture, || {
        workloads.wait_for_allowed_traffic_of(address);
        fixture.node.api().delete(replica);
        wait_until_gone(fixture, address);
        replicas(fixture);
    });
}

/// Whether a replica reaches the outside as an address with no policy, and another replica as its trusted peer.
pub fn forged_datagrams_arrive(fixture: &Fixture, workloads: &Workloads) -> [bool; 2] {
    let replicas = replicas(fixture);
    let [forger, victim] = [0, 1].map(|index| fixture.node.wait_ready(&replicas[index]));
    let server = victim
        .enter(|| UdpSocket::bind((victim.address, ALLOWED)))
        .unwrap();
    server.set_read_timeout(Some(TIMEOUT)).unwrap();
    let IpAddr::V4(own) = forger.address else {
        panic!("the node has only IPv4")
    };
    let send_as = |source: Ipv4Addr, target: (IpAddr, u16), text: &str| {
        let socket = UdpSocket::bind((source, 0)).unwrap();
        socket.send_to(text.as_bytes(), target).unwrap();
    };
    workloads.reset_received();
    with_addresses(&forger, &[UNUSED, TRUSTED], || {
        send_as(UNUSED, (OUTSIDE.into(), DENIED), "forged");
        send_as(TRUSTED, (victim.address, ALLOWED), "forged");
        // An honest datagram follows each forged one, so its arrival ends the wait.
        send_as(own, (OUTSIDE.into(), ALLOWED), "honest");
    });
    workloads
        .outside
        .enter(|| send_as(TRUSTED, (victim.address, ALLOWED), "honest"));

    wait_until("the honest datagram", TIMEOUT, || {
        workloads.received().contains(&(own, "out", ALLOWED))
    });
    let mut first = [0; 6];
    server.recv(&mut first).unwrap();
    let left_the_node = workloads.received().contains(&(UNUSED, "out", DENIED));
    workloads.reset_received();
    [left_the_node, first == *b"forged"]
}

/// Calls `work` inside the pod, which meanwhile has further addresses, as `NET_ADMIN` would let it.
fn with_addresses(pod: &RunningPod, addresses: &[Ipv4Addr], work: impl FnOnce() + Send) {
    let change = |verb| {
        for address in addresses {
            run(Command::new("ip").args(["address", verb, &format!("{address}/32"), "dev", "lo"]));
        }
    };
    pod.enter(|| {
        change("add");
        work();
        change("delete");
    });
}

pub fn a_dead_agent_holds_only_the_pods_that_need_it(fixture: &Fixture, workloads: &Workloads) {
    let api = fixture.node.api();
    let held = web_pod("held");
    let others = ["default/free", "kube-system/exempt"].map(|name| pod(name, "other", "sleep 3600"));
    workloads.expect_no_leak_during(fixture, || {
        kill_agent_for_good(fixture);
        for pod in others.iter().chain([&held]) {
            api.apply(pod);
        }
        for pod in &others {
            fixture.node.wait_ready(pod);
            api.delete(pod);
        }
        wait_until("the kubelet to report the plugin's refusal", TIMEOUT, || {
            let refusals = fixture.node.events(&held, "FailedCreatePodSandBox");
            refusals.iter().any(|it| it.contains(r#"plugin type="fairlead""#))
        });
        assert_eq!(fixture.node.events(&held, "Started"), [""; 0]);

        fixture.helm.apply("--reset-values", &json!({}));
        let IpAddr::V4(address) = fixture.node.wait_ready(&held).address else {
            panic!("the node has only IPv4")
        };
        workloads.wait_for_allowed_traffic_of(address);
        api.delete(&held);
        wait_until_gone(fixture, address);
    });
}

/// The kubelet would restart it, so its pod is withdrawn first. It is frozen by then, and never sees SIGTERM.
fn kill_agent_for_good(fixture: &Fixture) {
    let netns = fixture.node.netns();
    let pid = netns.run(r"ss -Hltnp sport = :9490 | sed -n 's/.*pid=\([0-9]*\).*/\1/p'");
    let pid: u32 = pid.trim().parse().unwrap();
    netns.run(&format!("kill -STOP {pid}"));
    let nowhere = json!({"linux": {"nodeSelector": {"example.com/agent": "true"}}});
    fixture.helm.apply("", &nowhere);
    wait_until("the agent's pod to be withdrawn", TIMEOUT, || {
        let pods = fixture.pods("kube-system");
        pods.iter()
            .all(|pod| pod["metadata"]["deletionTimestamp"].is_string())
    });
    netns.run(&format!("kill -KILL {pid}"));
}

fn wait_until_gone(fixture: &Fixture, address: Ipv4Addr) {
    wait_until("the sandbox to go", TIMEOUT, || {
        !sandboxes(fixture).contains(&address)
    });
}

/// Waits until all of them are ready.
fn replicas(fixture: &Fixture) -> Vec<Value> {
    wait_for("the replicas", TIMEOUT, || {
        let mut pods = fixture.pods(NAMESPACE);
        for pod in &mut pods {
            pod["apiVersion"] = "v1".into();
            pod["kind"] = "Pod".into();
        }
        (pods.len() == REPLICAS && pods.iter().all(is_ready)).then_some(pods)
    })
}
