//! How long a binding lasts.

use std::fs;

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::{Agent, TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::{Call, Fixture, TRY_AGAIN, http, metric, wait_metric};

const PODS: [(&str, &str); 3] = [("web-0", "web"), ("web-1", "web"), ("client-0", "client")];

fn ended(agent: &Agent, reason: &str) -> u64 {
    metric(agent, &format!("bindings_ended_total{{reason=\"{reason}\"}}"))
}

#[test]
fn a_late_del_leaves_the_sandbox_that_took_over_the_address() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&PODS);
    let (pod, old) = fixture.sandbox("old", "client-0", 1);
    old.add();
    assert_answered(&fixture.intrusion(&pod));
    let new = old
        .clone()
        .env("CNI_CONTAINERID", "new")
        .pod("shop", "web-0", "uid-web-0");
    new.add();
    old.succeeds("DEL");
    new.succeeds("CHECK");
    assert_dropped(&fixture.intrusion(&pod));
    assert_eq!((ended(&agent, "superseded"), ended(&agent, "del")), (1, 0));
}

#[test]
fn each_interface_is_bound_by_itself_and_gc_keeps_to_its_network() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&PODS);
    let (first, eth0) = fixture.sandbox("c1", "web-0", 1);
    let (second, net1) = fixture.sandbox("c1", "web-0", 2);
    let net1 = net1.env("CNI_IFNAME", "net1").with("name", json!("storage"));
    let (stale, stale_call) = fixture.sandbox("c2", "web-1", 3);
    for call in [&eth0, &net1, &stale_call] {
        call.add();
    }
    assert_dropped(
        &[&first, &second, &stale]
            .map(|pod| fixture.intrusion(pod))
            .concat(),
    );

    eth0.succeeds("GC");
    assert_eq!(ended(&agent, "gc"), 0);
    eth0.clone()
        .with(
            "cni.dev/valid-attachments",
            json!([{"containerID": "c1", "ifname": "eth0"}]),
        )
        .succeeds("GC");
    net1.succeeds("CHECK");
    assert_answered(&fixture.intrusion(&stale));
    net1.succeeds("DEL");
    eth0.succeeds("CHECK");
    assert_answered(&fixture.intrusion(&second));
    assert_dropped(&fixture.intrusion(&first));
}

#[test]
fn a_sandbox_outlives_its_pod_with_the_labels_last_seen() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&[("pod", "other"), ("client-0", "client")]);
    let (pod, call) = fixture.sandbox("c1", "pod", 1);
    let (client, client_call) = fixture.sandbox("c2", "client-0", 2);
    for call in [&call, &client_call] {
        call.add();
    }
    assert_answered(&fixture.intrusion(&pod));
    fixture.write_manifests(&[("pod", "web"), ("client-0", "client")]);
    let file = fixture.spec.state_dir().join("bindings.json");
    wait_until("the label to be saved", TIMEOUT, || {
        fs::read_to_string(&file).unwrap().contains("\"web\"")
    });
    agent.kill();

    let _agent = fixture.start(&[("unrelated", "other")]);
    call.succeeds("CHECK");
    assert_dropped(&fixture.intrusion(&pod));
    assert_answered(&http(&client, &pod));
}

#[test]
fn a_del_that_the_agent_missed_counts_when_it_returns() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&PODS);
    let (gone, gone_call) = fixture.sandbox("c1", "web-0", 1);
    let (back, back_call) = fixture.sandbox("c2", "web-1", 2);
    for call in [&gone_call, &back_call] {
        call.add();
    }
    agent.kill();
    for call in [&gone_call, &back_call] {
        call.succeeds("DEL");
    }
    back_call.run("ADD").assert_error(TRY_AGAIN, "cannot reach");

    let agent = fixture.start(&PODS);
    assert_eq!((ended(&agent, "del"), metric(&agent, "bindings")), (1, 1));
    assert_answered(&fixture.intrusion(&gone));
    assert_dropped(&fixture.intrusion(&back));
    let notes = fixture.spec.cni_socket().with_added_extension("missed");
    wait_until("the note to be cleared", TIMEOUT, || {
        notes.read_dir().unwrap().next().is_none()
    });
}

#[test]
fn a_pod_known_only_from_the_plugin_keeps_its_rules_if_the_bindings_file_is_damaged() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let fixture = require!(Fixture::new(topology));
        let agent = fixture.start(&PODS);
        let (web, web_call) = fixture.sandbox("c1", "web-0", 1);
        let (client, client_call) = fixture.sandbox("c2", "client-0", 2);
        for call in [&web_call, &client_call] {
            call.add();
        }
        assert!(agent.terminate().success());
        fs::write(fixture.spec.state_dir().join("bindings.json"), "{").unwrap();

        let agent = fixture.start(&PODS);
        assert_dropped(&fixture.intrusion(&web));
        assert_answered(&http(&client, &web));
        fixture.network.unplug(&client);
        wait_metric(&agent, "bindings", 1);
    }
}

#[test]
fn a_vanished_link_ends_a_binding_and_a_vanished_route_or_file_does_not() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let fixture = require!(Fixture::new(topology));
        let agent = fixture.start(&PODS);
        let netns = fixture.dir().join("netns-c1");
        fs::write(&netns, "").unwrap();
        let (_alive, alive_call) = fixture.sandbox("c1", "web-0", 1);
        let (gone, gone_call) = fixture.sandbox("c2", "web-1", 2);
        let alive_call = alive_call.env("CNI_NETNS", netns.to_str().unwrap());
        for call in [&alive_call, &gone_call] {
            call.add();
        }

        fs::remove_file(netns).unwrap();
        fixture
            .network
            .node
            .netns()
            .run("ip route flush dev veth0; ip -6 route flush dev veth0");
        fixture.network.unplug(&gone);
        wait_metric(&agent, r#"bindings_ended_total{reason="gone"}"#, 1);
        alive_call.succeeds("CHECK");
        gone_call.run("CHECK").assert_error(100, "no binding");
    }
}

#[test]
fn after_a_reboot_a_dead_pods_saved_rules_do_not_apply_to_the_next_owner_of_its_address() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&PODS);
    let (pod, call) = fixture.sandbox("c1", "web-0", 1);
    call.add();
    let file = fixture.spec.state_dir().join("policy.json");
    let address = pod.addresses()[0].to_string();
    wait_until("the plan to be saved", TIMEOUT, || {
        fs::read_to_string(&file).unwrap().contains(&address)
    });
    assert!(agent.terminate().success());

    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for (boot, assert_outcome) in [
        (boot_id.trim(), assert_dropped as fn(&[_])),
        ("earlier", assert_answered),
    ] {
        fs::write(
            &file,
            fs::read_to_string(&file).unwrap().replace(boot_id.trim(), boot),
        )
        .unwrap();
        fixture.network.node.netns().run("nft delete table inet fairlead");
        let agent = fixture
            .spec
            .clone()
            .manifests(fixture.dir().join("unreadable"))
            .start();
        agent.wait_for_log(&["it is restored"]);
        assert_outcome(&fixture.intrusion(&pod));
    }
}

#[test]
fn without_a_link_the_namespace_file_decides_and_a_reboot_ends_all() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&PODS);
    let (pod, call) = fixture.sandbox("c1", "web-0", 1);
    let netns = fixture.dir().join("netns-c2");
    fs::write(&netns, "").unwrap();
    let linkless =
        Call::new(&fixture.spec.cni_socket(), "c2", "web-1").env("CNI_NETNS", netns.to_str().unwrap());
    for call in [&call, &linkless] {
        call.add();
    }
    agent.kill();
    fs::remove_file(netns).unwrap();
    let agent = fixture.start(&PODS);
    assert_eq!((ended(&agent, "gone"), metric(&agent, "bindings")), (1, 1));
    assert_dropped(&fixture.intrusion(&pod));

    // An edited boot ID stands in for a reboot.
    agent.kill();
    let file = fixture.spec.state_dir().join("bindings.json");
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    fs::write(
        &file,
        fs::read_to_string(&file)
            .unwrap()
            .replace(boot_id.trim(), "earlier"),
    )
    .unwrap();
    let agent = fixture.start(&PODS);
    assert_eq!(metric(&agent, "bindings"), 0);
    assert_answered(&fixture.intrusion(&pod));
}
