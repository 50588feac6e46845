//! A pod's rules last as long as its sandbox, and a sandbox that they cannot reach is reported.

use fairlead_testkit::pods::{
    Datagram, Host, Outcome, Topology, assert_answered, assert_dropped, assert_lost,
};
use fairlead_testkit::{ApiServer, Netns, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::first_packet::cni_add;
use super::fixture::{FAIRLEAD, Fixture, udp, wait_for_all};
use super::objects::*;
use super::ruleset;

pub const UNENFORCED: &str = "fairlead_pods_unenforced";

#[test]
fn a_force_deleted_pod_is_isolated_until_its_sandbox_is_gone() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut fixture = require!(Fixture::new(topology));
        let [found, added] = [1, 2].map(|number| fixture.pod(number));
        let outside = fixture.outside(1);
        let both_ways = |pod| [udp(pod, &outside, 80), udp(&outside, pod, 80)].concat();
        let pending = with(
            with(local("added", &added), "metadata/uid", "u1"),
            "status",
            json!({}),
        );
        assert_answered(&[&found, &added].map(both_ways).concat());
        fixture.apply([local("found", &found), pending.clone(), deny_all()]);
        cni_add(&fixture.spec, fixture.agent(), &pending, &added);

        fixture.unstage(&pending);
        fixture.delete(&local("found", &found));
        for restarts in [false, true] {
            if restarts {
                fixture.stop();
                fixture.apply([]);
            }
            assert_dropped(&[&found, &added].map(both_ways).concat());
            assert_lost(
                &[&found, &added].map(|pod| Datagram::new(pod, "2001:db8::99", &outside, "2001:db8:e::1")),
            );
        }

        fixture.unplug(&found);
        fixture.unplug(&added);
        wait_until("the rules to go", TIMEOUT, || {
            let table = ruleset::text(fixture.netns());
            !table.contains("198.18.0.1 ") && !table.contains("198.18.0.2 ")
        });
        assert_answered(&both_ways(&fixture.pod(1)));
    }
}

#[test]
fn a_new_pod_that_has_an_old_links_name_or_index_has_its_own_rules() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut fixture = require!(Fixture::new(topology));
        let netns = fixture.netns().clone();
        let outside = fixture.outside(1);
        let other = fixture.pod(9);
        fixture.apply([local("other", &other), deny_all()]);
        for (number, index) in [(1, 500), (2, 500), (3, 501)] {
            let address = format!("2001:db8::{number}");
            let pod = Host::new(&Netns::new("pod").unwrap(), [address.parse().unwrap()]);
            let attach = match topology {
                Topology::Routed => {
                    format!("ip addr add fe80::1/64 dev cali0 nodad; ip route add {address} dev cali0")
                }
                Topology::Bridged => "ip link set cali0 master cni0".into(),
            };
            pod.netns()
                .run("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
            netns.run(&format!(
                "ip link add cali0 index {index} type veth peer name eth0 netns {}",
                pod.netns().pid()
            ));
            pod.netns().run(&format!(
                "ip addr add {address} dev eth0 nodad; ip link set eth0 up; ip route add default via fe80::1 dev eth0"
            ));
            netns.run(&format!("ip link set cali0 up; {attach}"));
            // Its Pod is not known yet, so nothing of its predecessor's may hold it.
            wait_for_all(&udp(&pod, &outside, 80), Outcome::Answered);

            let object = local(&format!("lab/pod-{number}"), &pod);
            fixture.apply([object.clone()]);
            let spoofed = Datagram::new(&pod, "2001:db8::99", &outside, "2001:db8:e::1");
            wait_until("the source check", TIMEOUT, || !spoofed.arrives());
            assert_answered(&udp(&pod, &outside, 80));
            fixture.delete(&object);
            fixture.unplug(&pod);
        }
    }
}

/// A pod whose only interface is a child of the node's uplink, with the address `198.51.100.N`.
pub fn pod_on_uplink(fixture: &Fixture, kind: &str, number: u8) -> Host {
    let address = format!("198.51.100.{number}");
    let pod = Host::new(&Netns::new("pod").unwrap(), [address.parse().unwrap()]);
    (fixture.netns()).run(&format!(
        "ip link add link eth0 name net0 netns {} type {kind}",
        pod.netns().pid()
    ));
    pod.netns().run(&format!(
        "ip addr add {address}/24 dev net0; ip link set net0 up; ip route add default via 198.51.100.1"
    ));
    pod
}

#[test]
fn an_isolated_pod_on_macvlan_is_reported_as_unenforced() {
    let fixture = require!(Fixture::routed());
    let api = require!(ApiServer::start(fixture.netns()));
    let outside = fixture.outside(1);
    let web = fixture.pod(1);
    let [alone, beside_veth, unselected] =
        [50, 51, 52].map(|number| pod_on_uplink(&fixture, "macvlan", number));
    // Some plugins add a veth, by which only the node and Services are reached.
    (fixture.netns()).link(
        ("side0", "fe80::1/64"),
        beside_veth.netns(),
        ("side0", "fe80::2/64"),
    );
    fixture.netns().run("ip route add 198.51.100.51 dev side0");
    api.apply(&with(node(), "status", json!({})));
    api.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "lab"}}));
    let pods = [
        ("web", &web),
        ("alone", &alone),
        ("beside-veth", &beside_veth),
        ("lab/unselected", &unselected),
    ];
    for (name, host) in pods {
        api.apply(&local(name, host));
    }
    api.apply(&deny_all());
    let agent = fixture.spec.clone().kubeconfig(api.kubeconfig()).start();
    agent.wait_ready();
    assert_dropped(&udp(&web, &outside, 80));
    assert_answered(&[udp(&alone, &outside, 80), udp(&beside_veth, &outside, 80)].concat());

    let reported = |pods: &mut dyn Iterator<Item = &Value>| {
        let mut names: Vec<_> = pods.map(|name| name.as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    };
    wait_until("an Event for each", TIMEOUT, || {
        let events = api.list("/api/v1/namespaces/default/events");
        let events = events.iter().filter(|event| event["reason"] == "NotEnforced");
        let events = events.inspect(|event| assert!(event["message"].as_str().unwrap().contains("macvlan")));
        reported(&mut events.map(|event| &event["involvedObject"]["name"])) == ["alone", "beside-veth"]
    });
    assert_eq!(agent.metric(UNENFORCED), Some(2.0));
    let mut status = fixture.netns().command(FAIRLEAD);
    let status = status
        .args(["status", "-o", "json", "--state-dir"])
        .arg(fixture.spec.state_dir())
        .output()
        .unwrap();
    assert_eq!(status.status.code(), Some(1));
    let status: Value = serde_json::from_slice(&status.stdout).unwrap();
    let open = status["policy"]["pods"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|pod| pod["state"] == "unenforced");
    assert_eq!(
        reported(&mut open.map(|pod| &pod["pod"])),
        ["default/alone", "default/beside-veth"],
        "{status}"
    );
}
