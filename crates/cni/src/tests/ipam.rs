//! The IPAM plugin's commands.

use fairlead_model::{ObjectName, Uid};
use serde_json::json;

use super::{Call, StandIn, attachment, leased};
use crate::missed::MissedDels;
use crate::wire::{Allocate, Reply, Request};

#[test]
fn the_result_has_the_shape_of_its_version() {
    let agent = StandIn::willing();
    let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0", "gw": "2001:db8::1", "mtu": 1400}]);
    let call = Call::from_ptp(&agent.socket).with("ipam routes", routes.clone());
    let add = |version| {
        call.clone()
            .with("cniVersion", version)
            .run("ADD")
            .output
            .unwrap()
    };
    let mut ips =
        json!([{"address": "198.18.0.5/24", "gateway": "198.18.0.1"}, {"address": "2001:db8::5/64"}]);
    for version in ["1.0.0", "1.1.0"] {
        assert_eq!(
            add(json!(version)),
            json!({"cniVersion": version, "ips": ips, "routes": routes, "dns": {}})
        );
    }
    (ips[0]["version"], ips[1]["version"]) = ("4".into(), "6".into());
    for version in ["0.3.0", "0.3.1", "0.4.0"] {
        assert_eq!(
            add(json!(version)),
            json!({"cniVersion": version, "ips": ips, "routes": routes, "dns": {}})
        );
    }
    let ip4 = json!({"ip": "198.18.0.5/24", "gateway": "198.18.0.1", "routes": [routes[0]]});
    let ip6 = json!({"ip": "2001:db8::5/64", "routes": [routes[1]]});
    for (given, version) in [(json!("0.2.0"), "0.2.0"), (json!(null), "0.1.0")] {
        assert_eq!(
            add(given),
            json!({"cniVersion": version, "ip4": ip4, "ip6": ip6, "dns": {}})
        );
    }
}

#[test]
fn a_route_of_a_missing_family_and_host_locals_ranges_are_left_out() {
    let agent = StandIn::answering(|_| leased(&[("198.18.0.5/24", "198.18.0.1")]));
    let call =
        Call::from_ptp(&agent.socket).with("ipam routes", json!([{"dst": "::/0"}, {"dst": "0.0.0.0/0"}]));
    let outcome = call.with("ipam subnet", json!("192.0.2.0/24")).run("ADD");
    assert_eq!(outcome.output.unwrap()["routes"], json!([{"dst": "0.0.0.0/0"}]));
    assert!(outcome.success && outcome.warning.unwrap().contains("subnet"));
}

#[test]
fn the_agent_hears_the_pod_and_every_requested_address() {
    let agent = StandIn::willing();
    let call = Call::from_ptp(&agent.socket);
    call.run("ADD");
    call.with("runtimeConfig ips", json!(["198.18.0.5/24"]))
        .with("args cni ips", json!(["2001:db8::5", "198.18.0.5"]))
        .env("CNI_ARGS", "K8S_POD_NAME=podmans;IP=198.18.0.6,198.18.0.7/24")
        .run("ADD");
    let plain = Allocate {
        attachment: attachment(),
        network: "pods".into(),
        pod: Some(ObjectName::new("shop", "web-0")),
        uid: Some(Uid::new("u1")),
        netns: None,
        desired: vec![],
    };
    let desired = ["198.18.0.5", "198.18.0.6", "198.18.0.7", "2001:db8::5"].map(|ip| ip.parse().unwrap());
    let picky = Allocate {
        pod: None,
        uid: None,
        desired: desired.into(),
        ..plain.clone()
    };
    assert_eq!(agent.received(), [plain, picky].map(Request::Allocate));
}

#[test]
fn bad_input_names_its_cause_and_takes_no_address() {
    let agent = StandIn::willing();
    let call = Call::from_ptp(&agent.socket);
    let with = |path, value| call.clone().with(path, value);
    for (call, code, words) in [
        (with("cniVersion", json!("2.0.0")), 1, "2.0.0"),
        (with("name", json!(null)), 7, "name"),
        (with("ipam socket", json!(1)), 7, "ipam.socket"),
        (with("ipam routes", json!([{"dst": "default"}])), 7, "ipam.routes"),
        (
            with("runtimeConfig ips", json!(["198.18.0.5/33"])),
            7,
            "runtimeConfig.ips",
        ),
        (with("args cni ips", json!("198.18.0.5")), 7, "args.cni.ips"),
        (call.clone().env("CNI_ARGS", "IP=x"), 4, "IP in CNI_ARGS"),
        (call.clone().env("CNI_CONTAINERID", "a/b"), 4, "CNI_CONTAINERID"),
        (call.clone().env("CNI_NETNS", ""), 4, "CNI_NETNS"),
    ] {
        call.fails("ADD", code, words);
    }
    assert_eq!(agent.received(), []);
}

#[test]
fn a_refusal_or_an_answer_with_no_address_fails() {
    let agent = StandIn::answering(|_| Reply::Refused {
        reason: "the pool is full".into(),
    });
    Call::from_ptp(&agent.socket).fails("ADD", 11, "the pool is full");
    Call::from_ptp(&agent.socket).fails("CHECK", 101, "the pool is full");
    for reply in [Reply::Done, leased(&[])] {
        let agent = StandIn::answering(move |_| reply.clone());
        Call::from_ptp(&agent.socket).fails("ADD", 11, "does not fit");
    }
}

#[test]
fn check_compares_the_lease_with_the_result() {
    let agent = StandIn::answering(|_| leased(&[("198.18.0.5/24", "")]));
    let holding = |ip| Call::from_ptp(&agent.socket).with("prevResult ips", json!([{"address": ip}]));
    holding("198.18.0.5/24").succeeds("CHECK");
    holding("198.18.0.6/24").fails("CHECK", 101, "198.18.0.5");
}

#[test]
fn each_role_of_one_conflist_sends_its_own_requests() {
    let agent = StandIn::willing();
    let valid = json!([{"containerID": "c1", "ifname": "eth0"}]);
    let ipam = (Call::from_ptp(&agent.socket).with("cni.dev/valid-attachments", valid))
        .with("prevResult ips", json!([{"address": "198.18.0.5/24"}]));
    let chained = ipam
        .clone()
        .with("type", json!("fairlead"))
        .with("socket", json!(agent.socket));
    for command in ["CHECK", "GC", "DEL", "STATUS"] {
        ipam.succeeds(command);
        chained.succeeds(command);
    }
    let network = || "pods".to_owned();
    let valid = || [attachment()].into();
    let wanted = [
        Request::CheckLease {
            attachment: attachment(),
        },
        Request::Check {
            attachment: attachment(),
            addresses: [[198, 18, 0, 5].into()].into(),
        },
        Request::GcLeases {
            network: network(),
            valid: valid(),
        },
        Request::Gc {
            network: network(),
            valid: valid(),
        },
        Request::Release {
            attachment: attachment(),
        },
        Request::Del {
            attachment: attachment(),
        },
    ];
    assert_eq!(agent.received(), wanted);
}

#[test]
fn with_the_agent_down_a_del_is_left_for_it_until_the_id_is_used_again() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("agent.sock");
    let call = Call::from_ptp(&socket);
    let leases = MissedDels::of_leases(&socket);
    call.fails("STATUS", 50, "has not started");
    call.clone()
        .with("type", json!("fairlead"))
        .with("socket", json!(socket))
        .succeeds("DEL");
    assert!(leases.list().is_empty());
    call.succeeds("DEL");
    assert_eq!(leases.list(), [attachment()].into());
    call.fails("ADD", 11, "cannot reach");
    assert!(leases.list().is_empty());
    assert_eq!(MissedDels::beside(&socket).list(), [attachment()].into());
}
