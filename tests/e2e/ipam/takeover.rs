//! Starting on a node whose pods already have addresses, and giving it back.

use std::fs;
use std::net::TcpListener;

use fairlead_testkit::cns::dynamic_container;
use fairlead_testkit::pods::Topology;
use fairlead_testkit::{TIMEOUT, require, wait_for, wait_until};
use serde_json::{Value, json};

use super::fixture::*;

const STATE: &str = "state/ipam.json";
const ENDPOINTS: &str = "azure/azure-endpoints.json";
const VNET: &str = "azure/azure-vnet.json";

pub fn endpoints(owners: &[(&str, u8)]) -> String {
    let record = |(id, host): &(&str, u8)| {
        let interface = json!({"IPv4": [{"IP": ip(*host), "Mask": "//8AAA=="}], "NICType": ""});
        (
            id.to_string(),
            json!({"PodName": id, "PodNamespace": "shop", "IfnameToIPMap": {"eth0": interface}}),
        )
    };
    json!({"Endpoints": Value::from_iter(owners.iter().map(record))}).to_string()
}

pub fn vnet_state(container: &str, host: u8) -> String {
    let id = format!("{}-eth0", &container[..8]);
    let endpoint = json!({"Id": id, "ContainerID": container, "PODName": "old", "PODNameSpace": "shop",
        "IPAddresses": [{"IP": ip(host), "Mask": "//8AAA=="}]});
    json!({"Network": {"ExternalInterfaces": {"eth0": {"Networks": {"azure": {"Endpoints": {id: endpoint}}}}}}}).to_string()
}

#[test]
fn azure_vnets_owners_keep_their_addresses_and_can_release_them() {
    for is_migrating in [false, true] {
        let fixture =
            require!(Fixture::new(5..=7)).with_cns_config(json!({"ManageEndpointState": is_migrating}));
        fs::write(fixture.path(VNET), vnet_state("3f813b02aa", 5)).unwrap();
        let _agent = fixture.start();
        assert_eq!(fixture.drain(), ips([6, 7]));
        if is_migrating {
            assert_eq!(
                fixture.read(ENDPOINTS)["Endpoints"]["3f813b02aa"]["PodName"],
                "old"
            );
        }
        assert_eq!(fixture.request("3f813b02aa", "old"), ip(5));
        fixture.release("3f813b02aa");
        assert_eq!(fixture.request("c1", "web"), ip(5));
        assert_eq!(
            fs::read_to_string(fixture.path(VNET)).unwrap(),
            vnet_state("3f813b02aa", 5)
        );
    }
}

#[test]
fn an_address_with_two_owners_in_the_file_is_withheld_until_both_are_gone() {
    let fixture = require!(Fixture::new(5..=6)).managing_endpoints();
    fs::write(fixture.path(ENDPOINTS), endpoints(&[("a", 5), ("b", 5)])).unwrap();
    let agent = fixture.start();
    assert_eq!(
        (fixture.drain(), agent.metric(&doubtful("contested"))),
        (ips([6]), Some(1.0))
    );
    fixture.release("a");
    fixture.request_error("c1", "web");
    fixture.release("b");
    assert_eq!(fixture.request("c1", "web"), ip(5));
}

#[test]
fn whatever_became_of_the_state_no_address_in_use_is_handed_out() {
    let fixture = require!(Fixture::with_topology(
        Topology::Bridged,
        &[dynamic_container(1, 5..=9)]
    ))
    .managing_endpoints();
    let agent = fixture.start();
    let outdated = [STATE, ENDPOINTS].map(|name| fs::read(fixture.path(name)).unwrap());
    assert_eq!(
        ["shown", "unshown"].map(|name| fixture.request(name, name)),
        [ip(5), ip(6)]
    );
    agent.kill();
    // One is known only by its Pod, and the other only by the node's network.
    fixture.write_manifests([pod("shown", &[&ip(5)])]);
    let _sandbox = fixture.network.pod_at(&[&ip(6)]);

    let current = [STATE, ENDPOINTS].map(|name| fs::read(fixture.path(name)).unwrap());
    let each = |change: fn(&[u8]) -> Vec<u8>| Some(current.each_ref().map(|bytes| change(bytes)));
    for (fate, contents, is_damage) in [
        ("present", Some(current.clone()), false),
        ("missing", None, false),
        ("out of date", Some(outdated), false),
        ("empty", each(|_| Vec::new()), true),
        ("zero-filled", each(|bytes| vec![0; bytes.len()]), true),
        ("cut short", each(|bytes| bytes[..bytes.len() / 2].into()), true),
    ] {
        for (index, name) in [STATE, ENDPOINTS].into_iter().enumerate() {
            fs::remove_file(fixture.path(name)).unwrap();
            if let Some(contents) = &contents {
                fs::write(fixture.path(name), &contents[index]).unwrap();
            }
        }
        let agent = fixture.launch();
        // The requests start as soon as the port is open.
        wait_for("an address", TIMEOUT, || {
            fixture.try_request("drain0", "drain-0")?.ok()
        });
        assert_eq!(fixture.drain(), ips(7..=9), "{fate}");
        assert_eq!(
            agent.output().matches("set aside as").count(),
            if is_damage { 2 } else { 0 },
            "{fate}"
        );
        agent.kill();
    }
}

#[test]
fn a_damaged_file_of_azure_vnets_is_reported_and_left() {
    let fixture = require!(Fixture::new(5..=6));
    fs::write(fixture.path(VNET), [0; 64]).unwrap();
    fixture.write_manifests([pod("web", &[&ip(5)])]);
    let agent = fixture.start();
    agent.wait_for_log(&["azure-vnet.json is damaged", "left as it is"]);
    assert_eq!(
        (fixture.drain(), fs::read(fixture.path(VNET)).unwrap()),
        (ips([6]), vec![0; 64])
    );
}

#[test]
fn with_a_newer_versions_state_nothing_is_handed_out_or_written() {
    let fixture = require!(Fixture::new([5]));
    let newer = r#"{"version":2,"state":{}}"#;
    fs::create_dir(fixture.spec.state_dir())
        .and_then(|()| fs::write(fixture.path(STATE), newer))
        .unwrap();
    let agent = fixture.launch();
    wait_until("the reason", TIMEOUT, || {
        agent.get("/readyz").body.contains("that this version can use")
    });
    assert_eq!(
        (
            fixture.raw_request("c1", "web"),
            fs::read_to_string(fixture.path(STATE)).unwrap()
        ),
        (None, newer.into())
    );
}

#[test]
fn the_role_stands_by_for_cns_and_the_node_passes_back_and_forth() {
    let fixture = require!(Fixture::new(5..=8)).managing_endpoints();
    let bind = || fixture.netns().enter(|| TcpListener::bind("127.0.0.1:10090"));
    fixture.write_manifests([cns_pod()]);
    let agent = fixture.start();
    let stands_by = |words| wait_until(words, TIMEOUT, || agent.get("/readyz").body.contains(words));
    stands_by("ipam: standing by: Azure CNS");
    assert!(!fixture.path(ENDPOINTS).exists());

    // Its pod has gone from the API, and its process is still at work.
    let cns = bind().unwrap();
    fixture.write_manifests([]);
    stands_by("another program listens");
    fs::write(fixture.path(ENDPOINTS), endpoints(&[("a", 5)])).unwrap();
    drop(cns);
    stands_by("ipam: ready");
    assert_eq!(fixture.request("c1", "web"), ip(6));

    fixture.write_manifests([cns_pod()]);
    let cns = wait_for("the port", TIMEOUT, || bind().ok());
    assert_eq!(
        fixture.read(ENDPOINTS)["Endpoints"]
            .as_object()
            .unwrap()
            .keys()
            .collect::<Vec<_>>(),
        ["a", "c1"]
    );
    fs::write(
        fixture.path(ENDPOINTS),
        endpoints(&[("a", 5), ("c1", 6), ("b", 7)]),
    )
    .unwrap();
    drop(cns);
    fixture.write_manifests([]);
    stands_by("ipam: ready");
    assert_eq!(fixture.drain(), ips([8]));
}

#[test]
fn an_owner_that_was_reclaimed_stays_gone_though_azure_vnet_still_lists_it() {
    let fixture = require!(Fixture::new([5])).flag("--ipam-grace", "1s");
    fs::write(fixture.path(VNET), vnet_state("3f813b02aa", 5)).unwrap();
    fixture.write_manifests([pod("web", &[])]);
    let agent = fixture.start();
    wait_metric(&agent, &released("abandoned"), 1);
    assert_eq!(fixture.request("c1", "web"), ip(5));
    agent.kill();
    let agent = fixture.flag("--ipam-grace", "1h").start();
    assert_eq!(agent.metric(&doubtful("contested")), Some(0.0));
}

#[test]
fn the_file_for_cns_never_omits_an_address_in_use_nor_names_one_twice() {
    let mut fixture = require!(Fixture::new(5..=6)).managing_endpoints();
    let agent = fixture.start();
    fixture.request("ours", "web");
    agent.kill();
    fs::remove_file(fixture.path(ENDPOINTS)).unwrap();
    fs::write(fixture.path(VNET), vnet_state("3f813b02aa", 5)).unwrap();
    let usable = fixture.config["status"].take();
    let pods = [pod("old", &[&ip(5)])];
    fixture.write_manifests(pods.clone());
    let agent = fixture.launch();
    agent.wait_for_log(&["handing out this node's addresses"]);
    assert!(!fixture.path(ENDPOINTS).exists());

    fixture.config["status"] = usable;
    fixture.write_manifests(pods);
    agent.wait_ready();
    let recorded = || {
        fixture.read(ENDPOINTS)["Endpoints"]
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect::<Vec<_>>()
    };
    assert_eq!(recorded(), ["3f813b02aa"]);
    fixture.release("3f813b02aa");
    assert_eq!(recorded(), ["ours"]);
}
