//! Addresses whose release never came.

use std::fs;
use std::time::Duration;

use fairlead_testkit::cns::{dynamic_container, overlay_container};
use fairlead_testkit::pods::Wiring;
use fairlead_testkit::{TIMEOUT, holds_for, require, wait_until};
use serde_json::json;

use super::bed::*;

#[test]
fn a2_a12_dead_sandboxes_lose_their_addresses_and_a_live_one_never_does() {
    let bed = require!(Bed::wired(
        Wiring::Routed,
        &[overlay_container("a", "198.18.0.64/26")]
    ))
    .flag("--ipam-grace", "8s");
    bed.declare([pod("web", &[])]);
    let agent = bed.start();
    let live = bed.request("live", "web");
    let _sandbox = bed.network.pod_at(&[&live]);
    (0..63).for_each(|index| _ = bed.request(&format!("c{index}"), "web"));
    wait_until("the leak to be named", TIMEOUT, || {
        bed.refusal("late", "db").contains("look leaked")
    });
    assert!(agent.metric(&requests("leaked")) >= Some(1.0));

    // The newest may yet start, for as long as its Pod is there.
    wait_metric(&agent, &released("abandoned"), 62);
    assert_eq!(bed.owners().into_values().collect::<Vec<_>>(), ["c62", "live"]);
    bed.declare([]);
    wait_metric(&agent, &released("abandoned"), 63);
    assert_eq!(bed.owners(), [(live, "live".into())].into());

    bed.declare((0..63).map(|index| pod(&format!("drain-{index}"), &[])));
    assert_eq!(bed.drain().len(), 63);
    wait_until("a truly full pool", TIMEOUT, || {
        bed.refusal("late", "db")
            .contains("all 64 IPv4 addresses are in use")
    });
    assert!(agent.metric(&requests("pool-full")) >= Some(1.0));
}

#[test]
fn a_vanished_link_is_proof_and_a_lost_address_or_pod_is_not() {
    for wiring in [Wiring::Routed, Wiring::Bridged] {
        let bed = require!(Bed::wired(wiring, &[dynamic_container(1, [5])])).flag("--ipam-grace", "1s");
        bed.declare([pod("web", &[])]);
        let agent = bed.start();
        let sandbox = bed.network.pod_at(&[&bed.request("c1", "web")]);
        wait_until("its link to be known", TIMEOUT, || {
            bed.read("state/ipam.json")["state"]["owners"][0]["links"] != json!([])
        });
        // As gVisor does.
        sandbox.netns().run("ip addr flush dev eth0");
        bed.netns().run(&format!("ip route flush exact {}/32", ip(5)));
        bed.declare([]);
        holds_for("the owner stays", Duration::from_secs(3), || {
            bed.owners().len() == 1
        });
        bed.network.unplug(&sandbox);
        wait_metric(&agent, &released("gone"), 1);
        assert_eq!(bed.request("c2", "db"), ip(5));
    }
}

#[test]
fn an_address_that_the_node_still_shows_waits_and_is_free_as_soon_as_that_ends() {
    let bed = require!(Bed::new([5]));
    let leftover = bed.network.pod_at(&[&ip(5)]);
    let agent = bed.start();
    bed.refusal("c1", "web");
    assert_eq!(agent.metric(&doubtful("withheld")), Some(1.0));
    bed.network.unplug(&leftover);
    assert_eq!(bed.request("c1", "web"), ip(5));
}

#[test]
fn a_reboot_frees_a_full_pool_though_the_pods_still_show_their_addresses() {
    let bed = require!(Bed::new([5]));
    let agent = bed.start();
    bed.declare([pod("web", &[&bed.request("c1", "web")])]);
    agent.kill();
    let mut state = bed.read("state/ipam.json");
    state["state"]["bootId"] = "an earlier boot".into();
    fs::write(bed.path("state/ipam.json"), state.to_string()).unwrap();
    let agent = bed.start();
    assert_eq!(
        (bed.request("c2", "web"), agent.metric(&released("reboot"))),
        (ip(5), Some(1.0))
    );
}

#[test]
fn a8_an_async_delete_frees_its_address_whenever_it_was_written() {
    for is_managed in [false, true] {
        let bed = require!(Bed::new(5..=8)).with_cns_config(json!({"ManageEndpointState": is_managed}));
        let agent = bed.start();
        let file = |container: &str| bed.path(&format!("azure/deleteIDs/{container}"));
        _ = ["before", "empty", "filled", "kept"].map(|name| bed.request(name, name));
        agent.kill();
        fs::write(file("before"), "before-eth0").unwrap();
        let agent = bed.start();
        fs::write(file("empty"), "")
            .and_then(|()| fs::write(file("filled"), "filled-eth0"))
            .unwrap();
        wait_until("the files to go", TIMEOUT, || {
            fs::read_dir(file("")).unwrap().next().is_none()
        });
        assert_eq!(bed.owners().into_values().collect::<Vec<_>>(), ["kept"]);
        assert_eq!(agent.metric(&released("missed-release")), Some(3.0));
    }
}
