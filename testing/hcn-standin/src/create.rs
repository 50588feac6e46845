//! New networks and endpoints. Each function returns the object's GUID, and the entry that adds it.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{self, Failure};
use crate::modify::unproven;
use crate::node::{CREATED, Endpoint, Entry, Layout, Network, Node, Policy};
use crate::query::SchemaVersion;

const PRIVATE: &str = "Private";
const NON_PERSISTENT: u32 = 8;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct NewNetwork {
    schema_version: SchemaVersion,
    name: String,
    r#type: String,
    #[serde(default)]
    flags: u32,
    ipams: [Ipam; 1],
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Ipam {
    r#type: String,
    subnets: [Subnet; 1],
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Subnet {
    ip_address_prefix: Ipv4Net,
    routes: [Route; 1],
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Route {
    next_hop: Ipv4Addr,
    destination_prefix: Ipv4Net,
}

/// The address is required: without one, HNS would pick any of the subnet's.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct NewEndpoint {
    schema_version: SchemaVersion,
    name: String,
    host_compute_network: String,
    ip_configurations: [IpConfiguration; 1],
    #[serde(default)]
    policies: Vec<Policy>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct IpConfiguration {
    ip_address: Ipv4Addr,
    prefix_length: u8,
}

pub(crate) fn network(node: &Node, settings: &str) -> Result<(String, Entry), Failure> {
    let new: NewNetwork = parse(settings)?;
    new.schema_version.check()?;
    let [ipam] = new.ipams;
    let [
        Subnet {
            ip_address_prefix: subnet,
            routes: [route],
        },
    ] = ipam.subnets;
    // A network of any other type takes over one of the node's adapters, or adds one.
    if new.r#type != PRIVATE || ipam.r#type != "Static" || new.flags & !NON_PERSISTENT != 0 {
        return Err(unproven("this type of network on a node that is in use"));
    }
    if route.destination_prefix != Ipv4Net::default() || !subnet.contains(&route.next_hop) {
        return Err(unproven("a subnet with no default gateway"));
    }
    if node.networks.values().any(|network| network.name == new.name) {
        return Err(Failure::new(error::NETWORK_EXISTS, new.name));
    }
    let network = Network {
        id: new_guid(node),
        name: new.name,
        policies: Vec::new(),
    };
    let layout = Layout {
        kind: new.r#type,
        subnet,
        gateway: route.next_hop,
    };
    Ok((network.id.clone(), Entry::NetworkCreated(network, layout)))
}

/// It does not refuse an address that is in use: nothing promises that HNS does.
pub(crate) fn endpoint(node: &Node, network: &str, settings: &str) -> Result<(String, Entry), Failure> {
    let new: NewEndpoint = parse(settings)?;
    new.schema_version.check()?;
    if !node.networks.contains_key(network) || !new.host_compute_network.eq_ignore_ascii_case(network) {
        return Err(Failure::new(error::NETWORK_NOT_FOUND, new.host_compute_network));
    }
    let layout = node.layout(network);
    let [asked] = new.ip_configurations;
    if node.behaviour.private_takes_no_policy && layout.kind == PRIVATE && !new.policies.is_empty() {
        return Err(Failure::new(
            error::INVALID_POLICY_TYPE,
            "set to refuse policies on a private network",
        ));
    }
    if !layout.subnet.contains(&asked.ip_address) || asked.prefix_length != layout.subnet.prefix_len() {
        return Err(Failure::misuse(
            error::INVALID_IP,
            format!("the subnet is {}", layout.subnet),
        ));
    }
    let is_free = |address: &IpAddr| {
        *address != layout.gateway
            && node
                .endpoints
                .values()
                .all(|other| !other.addresses.contains(address))
    };
    let picked = if node.behaviour.picks_addresses {
        layout.subnet.hosts().map(IpAddr::V4).find(is_free)
    } else {
        None
    };
    let endpoint = Endpoint {
        id: new_guid(node),
        name: new.name,
        network: network.to_owned(),
        state: CREATED,
        addresses: vec![picked.unwrap_or(asked.ip_address.into())],
        policies: new.policies,
        ..Endpoint::default()
    };
    Ok((endpoint.id.clone(), Entry::Endpoint(endpoint)))
}

fn parse<T: DeserializeOwned>(settings: &str) -> Result<T, Failure> {
    serde_json::from_str(settings)
        .map_err(|cause| Failure::misuse(error::INVALID_JSON, format!("settings: {cause}")))
}

fn new_guid(node: &Node) -> String {
    format!("{:08x}-5c7a-4e21-9d3b-1f60a2b4c8d7", node.entries_applied)
}
