//! Which IP addresses are allocated, and how allocations survive a takeover or a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{fs, thread};

use fairlead_testkit::cns::overlay_container;
use fairlead_testkit::hns::presets;
use fairlead_testkit::{TIMEOUT, Wine, wait_until};
use serde_json::{Value, json};

use super::*;
use crate::ipam::fixture::{ip, ips};
use crate::ipam::takeover::{endpoints, vnet_state};

on_manifests!(
    an_overlay_reserves_its_ends_and_its_gateway,
    a_vnet_block_reserves_its_very_first_and_very_last_address,
    with_no_wireserver_the_host_interface_is_the_nodes_own,
    the_owners_in_azure_vnets_file_are_taken_over,
    the_owners_in_cnss_file_are_taken_over_and_the_file_is_kept_up,
    kills_amid_requests_and_releases_lose_no_acknowledged_assignment,
);

fn an_overlay_reserves_its_ends_and_its_gateway(mut fixture: Fixture) {
    let vnet = with_containers(&mut fixture, "ipam", &[overlay_container("a", "198.18.0.8/29")]);
    serve(&mut fixture);
    assert_eq!(vnet.api.drain(), ips(10..=14));
    let reply = vnet.api.raw_request("drain0", "drain-0").unwrap();
    let network = &reply["podIPInfo"][0]["NetworkContainerPrimaryIPConfig"];
    assert_eq!(
        (&network["GatewayIPAddress"], &network["IPSubnet"]["PrefixLength"]),
        (&json!(ip(9)), &json!(16))
    );
}

fn a_vnet_block_reserves_its_very_first_and_very_last_address(mut fixture: Fixture) {
    let mut container = overlay_container("a", "198.18.0.8/30");
    container["type"] = "vnetblock".into();
    container["defaultGateway"] = "198.18.255.1".into();
    container["ipAssignments"] =
        json!([{"name": "b", "ip": "198.18.0.16/30"}, {"name": "c", "ip": "198.18.0.24/30"}]);
    let vnet = with_containers(&mut fixture, "ipam", &[container]);
    serve(&mut fixture);
    assert_eq!(vnet.api.drain(), ips((9..=11).chain(16..=19).chain(24..=26)));
}

fn with_no_wireserver_the_host_interface_is_the_nodes_own(mut fixture: Fixture) {
    fixture.netns().run(
        "ip link add eth0 type veth peer name other && ip addr add 198.51.100.4/26 dev eth0 && \
         ip link set eth0 up && ip link set other up",
    );
    fixture.spec = fixture.spec.clone().env("WINEDLLOVERRIDES", Wine::WITH_SERVICES);
    let vnet = with_pool(&mut fixture, "ipam", [5]);
    serve(&mut fixture);
    assert_eq!(
        vnet.api.raw_request("c1", "web").unwrap()["podIPInfo"][0]["HostPrimaryIPInfo"],
        json!({"PrimaryIP": "198.51.100.4", "Subnet": "198.51.100.0/26", "Gateway": "198.51.100.1"})
    );
}

fn the_owners_in_azure_vnets_file_are_taken_over(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, "ipam", 5..=8);
    let state = vnet_state("3f813b02aa", 5);
    fs::write(azure_file(&fixture, "azure-vnet.json"), &state).unwrap();
    // No state file records this endpoint.
    fixture.hns.attach(&[&ip(6)], presets::aks());
    serve(&mut fixture);
    assert_eq!(vnet.api.drain(), ips([7, 8]));
    vnet.api.release("3f813b02aa");
    assert_eq!(vnet.api.request("c1", "web"), ip(5));
    assert_eq!(
        fs::read_to_string(azure_file(&fixture, "azure-vnet.json")).unwrap(),
        state
    );
}

fn the_owners_in_cnss_file_are_taken_over_and_the_file_is_kept_up(mut fixture: Fixture) {
    let mut vnet = with_pool(&mut fixture, "ipam", 5..=7);
    go_stateless(&mut fixture, &mut vnet);
    fs::write(
        azure_file(&fixture, "azure-endpoints.json"),
        endpoints(&[("a", 5), ("b", 6)]),
    )
    .unwrap();
    serve(&mut fixture);
    let web = vnet.add("c1", "web");
    assert_eq!((web.address(), vnet.api.drain()), (ip(7), BTreeSet::new()));
    vnet.api.release("a");
    let records = records(&fixture);
    assert_eq!(records.keys().collect::<Vec<_>>(), ["b", "c1"]);
    assert_eq!(records["c1"]["IfnameToIPMap"]["eth0"]["HnsEndpointID"], web.id);
}

fn kills_amid_requests_and_releases_lose_no_acknowledged_assignment(mut fixture: Fixture) {
    let mut vnet = with_pool(&mut fixture, "ipam", 5..=250);
    go_stateless(&mut fixture, &mut vnet);
    // This maps each acknowledged address to its container. A client keeps its second, and releases the rest.
    let kept = Mutex::new(BTreeMap::new());
    let answers = AtomicU32::new(0);
    let client = |name: String| {
        for index in 0..1000 {
            let container = format!("{name}x{index}");
            let Some(answer) = vnet.api.try_request(&container, "web") else {
                return;
            };
            let address = answer.unwrap().remove(0);
            let mut kept = kept.lock().unwrap();
            assert_eq!(kept.get(&address), None, "{address} was given to {container} too");
            answers.fetch_add(1, Relaxed);
            if index == 1 {
                kept.insert(address, container);
            } else {
                drop(kept);
                vnet.api.try_release(&container);
            }
        }
    };
    serve(&mut fixture);
    for kill in 0..20 {
        let enough = answers.load(Relaxed) + 4 + kill % 5;
        thread::scope(|scope| {
            for number in 0..3 {
                scope.spawn(move || client(format!("k{kill}c{number}")));
            }
            wait_until("some answers", TIMEOUT, || answers.load(Relaxed) >= enough);
            fixture.agent().kill();
        });
        let on_disk = records(&fixture);
        serve(&mut fixture);
        let owners = vnet.api.owners();
        for (address, container) in &*kept.lock().unwrap() {
            assert_eq!(owners.get(address), Some(container), "lost at kill {kill}");
            assert!(
                on_disk.contains_key(container),
                "not in CNS's file at kill {kill}"
            );
        }
    }
    assert!(kept.lock().unwrap().len() >= 20);
}

fn records(fixture: &Fixture) -> serde_json::Map<String, Value> {
    let file: Value =
        serde_json::from_slice(&fs::read(azure_file(fixture, "azure-endpoints.json")).unwrap()).unwrap();
    file["Endpoints"].as_object().unwrap().clone()
}
