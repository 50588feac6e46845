//! Seeded damage to good input, and seeded histories of the endpoint file.

use std::collections::BTreeMap;
use std::fs;

use fairlead_cns::config::Config;
use fairlead_cns::state::{Endpoints, vnet_owners};
use fairlead_testkit::arbitrary::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::fake::{Api, http_ok, ip_request, lease, runtime, sandbox, wireserver};
use crate::state::{of_cns, read, update, v4};

const FRAGMENTS: [&str; 14] = [
    "",
    "null",
    "[]",
    "{}",
    "[null]",
    "\"\"",
    "\"é€\"",
    "\"////////\"",
    "\"::\"",
    "-1",
    "1e99",
    "true",
    "\0",
    "<a>",
];

/// Replaces quoted strings, which often leaves JSON of the wrong shape, and sometimes one byte.
fn damaged(good: impl ToString) -> impl Strategy<Value = Vec<u8>> {
    let good = good.to_string();
    let edits = (
        vec((any::<Index>(), select(&FRAGMENTS[..])), 0..3),
        proptest::option::weighted(0.2, any::<(Index, u8)>()),
    );
    edits.prop_map(move |(scraps, byte)| {
        let mut text = good.clone();
        for (index, scrap) in scraps {
            let quotes: Vec<_> = text.match_indices('"').map(|(at, _)| at).collect();
            let pair = 2 * index.index(quotes.len() / 2);
            text.replace_range(quotes[pair]..=quotes[pair + 1], scrap);
        }
        let mut bytes = text.into_bytes();
        if let Some((index, byte)) = byte {
            *index.get_mut(&mut bytes) = byte;
        }
        bytes
    })
}

fn any_body() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        damaged(crate::api::request_body()),
        damaged(of_cns()["Endpoints"]["77777777bb"]["IfnameToIPMap"].take()),
        damaged(json!({"IPConfigStateFilter": ["Assigned", "Available"]})),
    ]
}

fn any_file() -> impl Strategy<Value = Vec<u8>> {
    let config = json!({"ChannelMode": "CRD", "WireserverIP": "a:1", "MetricsBindAddress": ":1", "IPv6PrefixClamp": 121});
    let endpoint = json!({"ContainerID": "c", "PODName": "p", "IPAddresses": v4("198.18.0.5")});
    prop_oneof![
        damaged(of_cns()),
        damaged(config.clone()),
        damaged(format!(
            "kind: ConfigMap\ndata:\n  cns_config.json: |\n    {config}\n"
        )),
        damaged(
            json!({"Network": {"ExternalInterfaces": {"eth0": {"Networks": {"azure": {"Endpoints": {"c-eth0": endpoint}}}}}}})
        ),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn every_route_answers_any_body(body in any_body(), managed: bool, method in select(&["GET", "POST", "PATCH", "DELETE"][..])) {
        let api = Api::new(managed);
        let paths = ["requestipconfigs", "requestipconfig", "releaseipconfigs", "releaseipconfig", "endpoints/%ff/..", "endpoints/a"];
        for path in paths.map(|path| format!("/network/{path}")).into_iter().chain(["/debug/ipaddresses".into()]) {
            let answer = api.send(method, &path, body.clone());
            let is_json = serde_json::from_str::<Value>(&answer.text).is_ok();
            prop_assert_eq!(answer.status, if is_json { 200 } else { 400 });
        }
        prop_assert!(!api.state().releases.contains(&sandbox("", "")));
    }

    #[test]
    fn a_file_is_read_or_called_damaged(bytes in any_file()) {
        match read(&bytes) {
            Ok(endpoints) => prop_assert_eq!(read(json!(endpoints).to_string()).unwrap(), endpoints),
            Err(error) => prop_assert!(error.is_damage()),
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        prop_assert!(vnet_owners(&file).err().is_none_or(|error| error.is_damage()));
        prop_assert!(Config::read(&file).ok().is_none_or(|config| (120..=128).contains(&config.ipv6_prefix_clamp)));
    }

    #[test]
    fn the_wireserver_may_say_anything(xml in damaged(crate::wireserver::INTERFACES), json in damaged(crate::wireserver::VERSIONS)) {
        let (host, versions) = runtime().block_on(async {
            (wireserver(http_ok(&xml)).await.0.host_interface().await, wireserver(http_ok(&json)).await.0.versions().await)
        });
        prop_assert!(host.ok().is_none_or(|host| host.subnet.contains(&host.gateway)));
        prop_assert!(versions.unwrap_or_default().keys().all(|id| *id == id.to_lowercase()));
    }

    /// CNS does not start from a file that has an address twice, or two of a family for one owner.
    #[test]
    fn no_history_loses_an_assignment_or_keeps_cns_from_starting(
        steps in vec((0..3, 0..3, 1..4, select(&["", "eth0", "eth1"][..]), select(&["InfraNIC", "FrontendNIC"][..])), 1..25),
    ) {
        let mut endpoints = Endpoints::default();
        let mut pool = BTreeMap::new();
        for (action, container, host, name, nic_type) in steps {
            let id = format!("sandbox{container}");
            let address = format!("198.18.0.{host}");
            match action {
                0 if pool.contains_key(&id) || pool.values().all(|held| *held != address) => {
                    endpoints.assign(&ip_request(&id, ""), name, &[lease(pool.entry(id.clone()).or_insert(address))]);
                }
                1 if !name.is_empty() => endpoints.update(&id, update(&json!({name: {"NICType": nic_type, "IPv4": v4(&address)}}))),
                _ => {
                    endpoints.release(&sandbox(&id, ""));
                    pool.remove(&id);
                }
            }
            let mut on_file = BTreeMap::new();
            for (id, record) in json!(endpoints)["Endpoints"].as_object().unwrap() {
                let infra = record["IfnameToIPMap"].as_object().unwrap().values().filter(|it| it["NICType"] != "FrontendNIC");
                for network in infra.filter_map(|it| it["IPv4"].as_array()).flatten() {
                    let address = network["IP"].as_str().unwrap().to_owned();
                    prop_assert!(on_file.values().all(|other| *other != address), "{address} is there twice");
                    prop_assert_eq!(on_file.insert(id.clone(), address), None);
                }
            }
            prop_assert!(pool.iter().all(|(id, address)| on_file.get(id) == Some(address)), "{pool:?} {on_file:?}");
        }
    }
}
