//! Addresses whose release never came.

use std::fs;
use std::time::Duration;

use fairlead_testkit::cns::{dynamic_container, overlay_container};
use fairlead_testkit::pods::Topology;
use fairlead_testkit::{TIMEOUT, holds_for, require, wait_until};
use serde_json::json;

use super::fixture::*;

#[test]
fn dead_sandboxes_lose_their_addresses_and_a_live_one_never_does() {
    let fixture = require!(Fixture::with_topology(
        Topology::Routed,
        &[overlay_container("a", "198.18.0.64/26")]
    ))
    .flag("--ipam-grace", "8s");
    fixture.write_manifests([pod("web", &[])]);
    let agent = fixture.start();
    let live = fixture.request("live", "web");
    let _sandbox = fixture.network.pod_at(&[&live]);
    for index in 0..63 {
        fixture.request(&format!("c{index}"), "web");
    }
    wait_until("the leak to be named", TIMEOUT, || {
        fixture.request_error("late", "db").contains("look leaked")
    });
    assert!(agent.metric(&requests("leaked")) >= Some(1.0));

    // The newest sandbox may yet start, for as long as its Pod is there.
    wait_metric(&agent, &released("abandoned"), 62);
    assert_eq!(
        fixture.owners().into_values().collect::<Vec<_>>(),
        ["c62", "live"]
    );
    fixture.write_manifests([]);
    wait_metric(&agent, &released("abandoned"), 63);
    assert_eq!(fixture.owners(), [(live, "live".into())].into());

    fixture.write_manifests((0..63).map(|index| pod(&format!("drain-{index}"), &[])));
    assert_eq!(fixture.drain().len(), 63);
    wait_until("a truly full pool", TIMEOUT, || {
        fixture
            .request_error("late", "db")
            .contains("all 64 IPv4 addresses are in use")
    });
    assert!(agent.metric(&requests("pool-full")) >= Some(1.0));
}

#[test]
fn a_deleted_link_frees_the_address_and_a_lost_address_or_pod_does_not() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let fixture = require!(Fixture::with_topology(topology, &[dynamic_container(1, [5])]))
            .flag("--ipam-grace", "1s");
        fixture.write_manifests([pod("web", &[])]);
        let agent = fixture.start();
        let sandbox = fixture.network.pod_at(&[&fixture.request("c1", "web")]);
        wait_until("its link to be known", TIMEOUT, || {
            fixture.read("state/ipam.json")["state"]["owners"][0]["links"] != json!([])
        });
        // gVisor also removes the address from the pod's link.
        sandbox.netns().run("ip addr flush dev eth0");
        fixture.netns().run(&format!("ip route flush exact {}/32", ip(5)));
        fixture.write_manifests([]);
        holds_for("the owner stays", Duration::from_secs(3), || {
            fixture.owners().len() == 1
        });
        fixture.network.unplug(&sandbox);
        wait_metric(&agent, &released("gone"), 1);
        assert_eq!(fixture.request("c2", "db"), ip(5));
    }
}

#[test]
fn an_address_that_the_node_still_shows_waits_and_is_free_as_soon_as_that_ends() {
    let fixture = require!(Fixture::new([5]));
    let leftover = fixture.network.pod_at(&[&ip(5)]);
    let agent = fixture.start();
    fixture.request_error("c1", "web");
    assert_eq!(agent.metric(&doubtful("withheld")), Some(1.0));
    fixture.network.unplug(&leftover);
    assert_eq!(fixture.request("c1", "web"), ip(5));
}

#[test]
fn a_reboot_frees_a_full_pool_though_the_pods_still_show_their_addresses() {
    let fixture = require!(Fixture::new([5]));
    let agent = fixture.start();
    fixture.write_manifests([pod("web", &[&fixture.request("c1", "web")])]);
    agent.kill();
    let mut state = fixture.read("state/ipam.json");
    state["state"]["bootId"] = "an earlier boot".into();
    fs::write(fixture.path("state/ipam.json"), state.to_string()).unwrap();
    let agent = fixture.start();
    assert_eq!(
        (fixture.request("c2", "web"), agent.metric(&released("reboot"))),
        (ip(5), Some(1.0))
    );
}

#[test]
fn an_async_delete_frees_its_address_whenever_it_was_written() {
    for is_managed in [false, true] {
        let fixture =
            require!(Fixture::new(5..=8)).with_cns_config(json!({"ManageEndpointState": is_managed}));
        let agent = fixture.start();
        let file = |container: &str| fixture.path(&format!("azure/deleteIDs/{container}"));
        _ = ["before", "empty", "filled", "kept"].map(|name| fixture.request(name, name));
        agent.kill();
        fs::write(file("before"), "before-eth0").unwrap();
        let agent = fixture.start();
        fs::write(file("empty"), "")
            .and_then(|()| fs::write(file("filled"), "filled-eth0"))
            .unwrap();
        wait_until("the files to go", TIMEOUT, || {
            fs::read_dir(file("")).unwrap().next().is_none()
        });
        assert_eq!(fixture.owners().into_values().collect::<Vec<_>>(), ["kept"]);
        assert_eq!(agent.metric(&released("missed-release")), Some(3.0));
    }
}
