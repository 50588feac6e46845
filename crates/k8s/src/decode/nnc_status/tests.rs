//! From a NodeNetworkConfig's text to its supply.

use std::collections::BTreeSet;

use fairlead_model::network::{NetworkConfig, NotInEffect, PoolConfigError, PoolConfigRules};
use fairlead_model::pool_config::{Container, Kind, PoolConfig, Scaling, Spec, Subnet};
use fairlead_testkit::arbitrary;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::decode::network_config;

const LINUX: PoolConfigRules = PoolConfigRules {
    windows: false,
    ipv6_prefix_clamp: 120,
};
const WINDOWS: PoolConfigRules = PoolConfigRules {
    windows: true,
    ..LINUX
};

fn with(mut container: Value, fields: Value) -> Value {
    container
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    container
}

fn dynamic() -> Value {
    json!({"id": "dyn", "version": 3, "nodeIP": "198.51.100.4", "primaryIP": "198.18.0.4",
        "subnetAddressSpace": "198.18.0.0/16", "defaultGateway": "198.18.0.1", "macAddress": "00:00:5e:00:53:01",
        "ipAssignments": [{"name": "a", "ip": "198.18.0.5"}, {"name": "b", "ip": "198.18.0.9"}]})
}

fn overlay() -> Value {
    let fields = json!({"id": "over", "assignmentMode": "static", "type": "overlay",
        "primaryIP": "198.18.1.0/24", "defaultGateway": ""});
    with(dynamic(), fields)
}

fn vnetblock() -> Value {
    let fields = json!({"id": "block", "assignmentMode": "static", "type": "vnetblock",
        "primaryIP": "198.18.2.16/28", "ipAssignments": [{"ip": "198.18.2.64/28"}, {"ip": "198.18.2.32/28"}]});
    with(dynamic(), fields)
}

fn config(containers: &[Value]) -> NetworkConfig {
    let object = json!({
        "metadata": {"name": "n1", "uid": "u1", "ownerReferences": [{"uid": "node", "controller": true}]},
        "spec": {"requestedIPCount": 16, "ipsNotInUse": ["b"]},
        "status": {"networkContainers": containers, "scaler": {"batchSize": 16, "maxIPCount": 250,
            "requestThresholdPercent": 50}},
    });
    network_config::decode(&object).unwrap()
}

fn pool_config(containers: &[Value], rules: PoolConfigRules) -> PoolConfig {
    config(containers).pool_config(Some("node"), rules).unwrap()
}

fn only(container: Value, rules: PoolConfigRules) -> Container {
    (*pool_config(&[container], rules).containers[0]).clone()
}

fn blocks(container: &Container) -> Vec<String> {
    let blocks = container.blocks.iter();
    blocks
        .map(|block| format!("{}{:?}", block.name.as_deref().unwrap_or(""), block.addresses))
        .collect()
}

fn subnet(address: &str, gateway: &str) -> Subnet {
    Subnet {
        address: address.parse().unwrap(),
        gateway: gateway.parse().ok(),
    }
}

#[test]
fn a_dynamic_container_has_named_addresses_and_scales() {
    let labels = json!({"subcriptionID": "s", "resourceGroupID": "g", "vnetID": "v", "subnetID": "n",
        "subnetName": "pods", "status": "NCUpdateSubnetFullError", "type": "overlay"});
    for rules in [LINUX, WINDOWS] {
        let PoolConfig { containers, scaling } = pool_config(&[with(dynamic(), labels.clone())], rules);
        let one = &containers[0];
        assert_eq!(
            blocks(one),
            ["a198.18.0.5..=198.18.0.5", "b198.18.0.9..=198.18.0.9"]
        );
        assert_eq!((one.kind, one.version, &*one.mac_address), (Kind::Dynamic, 3, ""));
        assert_eq!(one.primary, subnet("198.18.0.4/16", "198.18.0.1"));
        assert_eq!(
            (&*one.status, &*one.subnet_name),
            ("NCUpdateSubnetFullError", "pods")
        );
        let arm_id =
            "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n";
        assert_eq!(one.subnet_arm_id, arm_id);
        let spec = Spec {
            requested: 16,
            not_in_use: ["b".into()].into(),
        };
        let wanted = Scaling {
            batch_size: 16,
            request_percent: 50,
            release_percent: 0,
            max_count: 250,
            spec,
        };
        assert_eq!(scaling, Some(wanted));
    }
    assert_eq!(pool_config(&[overlay(), vnetblock()], LINUX).scaling, None);
}

#[test]
fn an_overlay_is_its_primary_block_less_what_windows_needs() {
    let linux = only(overlay(), LINUX);
    assert_eq!(blocks(&linux), ["198.18.1.0..=198.18.1.255"]);
    assert_eq!((linux.primary, linux.version), (subnet("198.18.1.0/16", ""), 0));
    let windows = only(overlay(), WINDOWS);
    assert_eq!(blocks(&windows), ["198.18.1.2..=198.18.1.254"]);
    assert_eq!(windows.primary, subnet("198.18.1.0/16", "198.18.1.1"));
    assert_eq!(
        (&*linux.mac_address, &*windows.mac_address),
        ("00:00:5e:00:53:01", "")
    );
    let with_gateway = with(overlay(), json!({"defaultGateway": "198.18.0.1"}));
    assert_eq!(
        blocks(&only(with_gateway, WINDOWS)),
        ["198.18.1.1..=198.18.1.254"]
    );
}

#[test]
fn a_vnetblock_is_all_its_blocks_under_the_nodes_address() {
    let linux = only(vnetblock(), LINUX);
    let all = [
        "198.18.2.16..=198.18.2.31",
        "198.18.2.32..=198.18.2.47",
        "198.18.2.64..=198.18.2.79",
    ];
    assert_eq!(blocks(&linux), all);
    assert_eq!(
        (linux.primary, linux.version),
        (subnet("198.51.100.4/16", "198.18.0.1"), 3)
    );
    let trimmed = ["198.18.2.17..=198.18.2.31", "198.18.2.32..=198.18.2.46", all[2]];
    assert_eq!(blocks(&only(vnetblock(), WINDOWS)), trimmed);
}

#[test]
fn dual_stack_is_one_container_or_two_and_only_assignments_are_clamped() {
    let v6 = json!({"subnetAddressSpaceV6": "2001:db8::/56", "primaryIPV6": "2001:db8::4",
        "defaultGatewayV6": "2001:db8::1", "ipAssignments": [{"name": "c", "ip": "2001:db8:0:2::/64"}]});
    let both = only(with(vnetblock(), v6.clone()), LINUX);
    assert_eq!(
        blocks(&both),
        ["198.18.2.16..=198.18.2.31", "2001:db8:0:2::..=2001:db8:0:2::ff"]
    );
    assert_eq!(both.primary_v6, Some(subnet("2001:db8::4/56", "2001:db8::1")));
    let named = with(v6, json!({"ipAssignments": [{"name": "c", "ip": "2001:db8::5"}]}));
    assert_eq!(
        only(with(dynamic(), named), LINUX).primary_v6,
        Some(subnet("2001:db8::4/56", ""))
    );

    let second = json!({"id": "v6", "ipAssignments": [],
        "primaryIP": "2001:db8:0:1::/64", "subnetAddressSpace": "2001:db8::/56"});
    let two = pool_config(&[overlay(), with(overlay(), second)], LINUX).containers;
    assert_eq!(
        blocks(&two[1]),
        ["2001:db8:0:1::..=2001:db8:0:1:ffff:ffff:ffff:ffff"]
    );
    assert_eq!(
        (two[1].primary, two[1].primary_v6),
        (subnet("2001:db8:0:1::/56", ""), None)
    );
}

#[test]
fn a5_only_a_config_in_effect_has_a_pool_config() {
    let config = config(&[dynamic()]);
    assert_eq!(config.uid.as_deref(), Some("u1"));
    let foreign = config.pool_config(Some("successor"), LINUX);
    assert!(matches!(
        foreign,
        Err(PoolConfigError::NotInEffect(NotInEffect::OtherOwner { .. }))
    ));
    assert!(
        NetworkConfig {
            deleting: true,
            ..config.clone()
        }
        .pool_config(None, LINUX)
        .is_err()
    );
    assert!(
        NetworkConfig {
            containers: None,
            ..config
        }
        .pool_config(None, LINUX)
        .is_err()
    );
}

#[test]
fn a_fault_in_the_addresses_is_named_and_leaves_snat_alone() {
    let assigned = |name: &str, ip: &str| json!({"ipAssignments": [{"name": name, "ip": ip}]});
    let other = || {
        with(
            with(dynamic(), json!({"id": "other"})),
            assigned("c", "198.18.0.20"),
        )
    };
    let twice = json!([{"name": "c", "ip": "198.18.0.20"}, {"name": "d", "ip": "198.18.0.20"}]);
    for (base, fields, message) in [
        (other(), json!({"id": null}), "id: is missing"),
        (other(), json!({"id": "DYN"}), "id: \"DYN\" is used twice"),
        (other(), json!({"version": -1}), "version: -1 is negative"),
        (
            other(),
            json!({"version": "1"}),
            "version: must be a whole number",
        ),
        (other(), json!({"primaryIP": null}), "primaryIP: is missing"),
        (
            other(),
            json!({"primaryIP": "2001:db8::4"}),
            "primaryIP: 2001:db8::4 is not of the family",
        ),
        (
            other(),
            json!({"defaultGateway": "x"}),
            "defaultGateway: \"x\" is not",
        ),
        (
            other(),
            json!({"subnetAddressSpaceV6": "192.0.2.0/24"}),
            "subnetAddressSpaceV6: 192.0.2.0/24 is not",
        ),
        (
            other(),
            assigned("c", "2001:db8::5"),
            "subnetAddressSpaceV6: is missing",
        ),
        (
            other(),
            assigned("", "198.18.0.20"),
            "ipAssignments[0].name: is missing",
        ),
        (
            other(),
            assigned("a", "198.18.0.20"),
            "ipAssignments[0].name: \"a\" is used twice",
        ),
        (
            other(),
            assigned("c", "198.18.0.32/28"),
            "ipAssignments[0].ip: must be one address",
        ),
        (
            other(),
            assigned("c", "127.0.0.1"),
            "ipAssignments[0].ip: 127.0.0.1/32 has addresses that no pod",
        ),
        (
            other(),
            assigned("c", "198.18.0.5"),
            "ipAssignments[0].ip: 198.18.0.5/32 overlaps 198.18.0.5/32 in",
        ),
        (
            other(),
            json!({"ipAssignments": twice}),
            "ipAssignments[1].ip: 198.18.0.20/32 overlaps",
        ),
        (
            overlay(),
            json!({"type": "underlay"}),
            "type: must be vnet, vnetblock or overlay",
        ),
    ] {
        let config = config(&[dynamic(), with(base, fields)]);
        assert!(config.pod_subnets(None).is_ok());
        let error = config.pool_config(None, LINUX).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("status.networkContainers[1].{message}")),
            "{error}"
        );
    }
}

proptest! {
    #![proptest_config(arbitrary::seeded(400))]

    /// Against a listing of the last octets of 198.18.0.0/26.
    #[test]
    fn every_offered_address_is_in_one_block_unless_it_is_the_nodes_or_a_gateways(
        offers in vec((vec((0..64_u8, 28..=32_u8), 1..4), 0..64_u8), 1..4),
        node in 0..64_u8,
    ) {
        let ip = |octet: u8| format!("198.18.0.{octet}");
        let container = |index: usize| {
            let (cidrs, gateway) = &offers[index];
            let cidrs: Vec<_> = cidrs.iter().map(|(at, bits)| json!({"ip": format!("{}/{bits}", ip(*at))})).collect();
            with(vnetblock(), json!({"id": index.to_string(), "nodeIP": ip(node), "defaultGateway": ip(*gateway),
                "primaryIP": cidrs[0]["ip"], "ipAssignments": cidrs[1..]}))
        };
        let covers = |cidrs: &[(u8, u8)], octet: u8| cidrs.iter().any(|(at, bits)| (at ^ octet) >> (32 - bits) == 0);
        let owners = |octet| (0..offers.len()).filter(|index| covers(&offers[*index].0, octet)).collect::<Vec<_>>();
        let reserved: BTreeSet<_> = offers.iter().map(|(_, gateway)| *gateway).chain([node]).collect();

        let supply = config(&(0..offers.len()).map(container).collect::<Vec<_>>()).pool_config(None, LINUX);
        assert_eq!(supply.is_err(), (0..64).any(|octet| owners(octet).len() > 1));
        let Ok(PoolConfig { containers, .. }) = supply else { return Ok(()) };
        let blocks = || containers.iter().enumerate().flat_map(|(index, one)| one.blocks.iter().map(move |block| (index, block)));
        assert!(blocks().all(|(_, block)| !block.addresses.is_empty()));
        for octet in 0..=64 {
            let address: std::net::IpAddr = ip(octet).parse().unwrap();
            let found: Vec<_> = blocks().filter(|(_, block)| block.addresses.contains(&address)).map(|(index, _)| index).collect();
            assert_eq!(found, if reserved.contains(&octet) { vec![] } else { owners(octet) }, "{address}");
        }
    }
}
