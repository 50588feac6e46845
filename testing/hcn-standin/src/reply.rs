//! Stored objects, as the JSON that a read returns.

use ipnet::Ipv4Net;
use serde_json::{Map, Value, json};

use crate::faults::Quirk;
use crate::node::{Endpoint, Layout, LoadBalancer, Network, Policy};

const LISTS: [&str; 4] = ["LocalAddresses", "RemoteAddresses", "LocalPorts", "RemotePorts"];

pub(crate) fn endpoint(endpoint: &Endpoint, quirks: &[Quirk]) -> Value {
    let addresses = endpoint.addresses.iter().map(
        |address| json!({"IpAddress": address, "PrefixLength": if address.is_ipv4() { 24 } else { 64 }}),
    );
    let flags = match (quirks.contains(&Quirk::FlagsByName), endpoint.remote) {
        (true, true) => json!("RemoteEndpoint"),
        (true, false) => json!("None"),
        (false, remote) => json!(u32::from(remote)),
    };
    let mut reply = object(&endpoint.id, &endpoint.name, &endpoint.policies, quirks);
    reply["Flags"] = flags;
    reply["HostComputeNetwork"] = guid(&endpoint.network, quirks).into();
    reply["IpConfigurations"] = addresses.collect();
    if let Some(namespace) = &endpoint.namespace {
        reply["HostComputeNamespace"] = guid(namespace, quirks).into();
    }
    if !quirks.contains(&Quirk::NoState) {
        reply["State"] = endpoint.state.into();
    }
    respell_keys(reply, quirks)
}

pub(crate) fn network(network: &Network, layout: &Layout, quirks: &[Quirk]) -> Value {
    let mut reply = object(&network.id, &network.name, &network.policies, quirks);
    let routes = json!([{"NextHop": layout.gateway, "DestinationPrefix": "0.0.0.0/0"}]);
    reply["Type"] = layout.kind.as_str().into();
    reply["Ipams"] = json!([{"Subnets": [{"IpAddressPrefix": layout.subnet, "Routes": routes}]}]);
    respell_keys(reply, quirks)
}

pub(crate) fn namespace(id: &str, endpoints: &[&Endpoint], quirks: &[Quirk]) -> Value {
    let resource = |kind, id| json!({"Type": kind, "Data": {"Id": id}});
    let endpoints = endpoints
        .iter()
        .map(|endpoint| resource("Endpoint", guid(&endpoint.id, quirks)));
    let resources: Vec<_> = [resource("Container", "pause".into())]
        .into_iter()
        .chain(endpoints)
        .collect();
    respell_keys(json!({"ID": guid(id, quirks), "Resources": resources}), quirks)
}

pub(crate) fn load_balancer(balancer: &LoadBalancer, quirks: &[Quirk]) -> Value {
    let flags = |is_set: bool, bit: u32, name: &str| match (quirks.contains(&Quirk::FlagsByName), is_set) {
        (true, true) => json!(name),
        (true, false) => json!("None"),
        (false, _) => json!(bit * u32::from(is_set)),
    };
    let mapping = json!({
        "Protocol": 6, "InternalPort": 8080, "ExternalPort": 80,
        "Flags": flags(balancer.external, 16, "VipExternalIP"),
    });
    let reply = json!({
        "ID": guid(&balancer.id, quirks),
        "FrontendVIPs": balancer.frontend.as_slice(),
        "PortMappings": [mapping],
        "Flags": flags(balancer.direct_server_return, 1, "EnableDirectServerReturn"),
    });
    respell_keys(reply, quirks)
}

pub(crate) fn guid(id: &str, quirks: &[Quirk]) -> String {
    if quirks.contains(&Quirk::OtherCase) {
        id.to_uppercase()
    } else {
        id.to_owned()
    }
}

/// Whether `sent` is `stored`, as it was written or as a read shows it.
pub(crate) fn is_echo(sent: &Policy, stored: &Policy, quirks: &[Quirk]) -> bool {
    let as_read = || respell_keys(normalise(stored, quirks).settings.into(), quirks);
    sent == stored
        || (!quirks.is_empty() && sent.kind == stored.kind && as_read().as_object() == Some(&sent.settings))
}

fn object(id: &str, name: &str, policies: &[Policy], quirks: &[Quirk]) -> Value {
    let mut reply = json!({"ID": guid(id, quirks), "Name": name, "SchemaVersion": {"Major": 2, "Minor": 0}});
    let mut policies: Vec<_> = policies.iter().map(|policy| normalise(policy, quirks)).collect();
    if quirks.contains(&Quirk::Reordered) {
        policies.reverse();
    }
    if !policies.is_empty() {
        reply["Policies"] = json!(policies);
    }
    reply
}

fn normalise(stored: &Policy, quirks: &[Quirk]) -> Policy {
    let mut policy = stored.clone();
    if !policy.is_acl() {
        return policy;
    }
    for key in LISTS.into_iter().filter(|key| stored.settings.contains_key(*key)) {
        let mut items: Vec<_> = stored.list(key).map(|item| respell_item(item, quirks)).collect();
        if quirks.contains(&Quirk::Reordered) {
            items.reverse();
        }
        policy.settings.insert(key.to_owned(), items.join(",").into());
    }
    if quirks.contains(&Quirk::DefaultsFilled) {
        for (key, value) in defaults() {
            policy.settings.entry(key).or_insert(value);
        }
    }
    policy
}

fn defaults() -> impl Iterator<Item = (&'static str, Value)> {
    let empty = LISTS
        .into_iter()
        .chain(["Id", "ServiceName"])
        .map(|key| (key, json!("")));
    let zero = ["Priority", "LocalPort", "RemotePort", "InternalPort", "Scope"].map(|key| (key, json!(0)));
    empty
        .chain(zero)
        .chain([("Protocols", json!("256")), ("RuleType", json!("Switch"))])
}

fn respell_item(item: &str, quirks: &[Quirk]) -> String {
    let host_prefix = if item.contains(':') { "/128" } else { "/32" };
    match (item.strip_suffix(host_prefix), item.parse::<Ipv4Net>()) {
        (Some(host), _) if quirks.contains(&Quirk::HostPrefixDropped) => host.to_owned(),
        (None, Ok(cidr)) if quirks.contains(&Quirk::Netmasks) => {
            format!("{}/{}", cidr.addr(), cidr.netmask())
        }
        _ => item.to_owned(),
    }
}

fn respell_keys(value: Value, quirks: &[Quirk]) -> Value {
    if !quirks.contains(&Quirk::OtherCase) {
        return value;
    }
    let other_case = |key: &str| match key {
        "ID" => "Id".to_owned(),
        "Id" => "ID".to_owned(),
        "IpConfigurations" | "IpAddress" => key.replacen("Ip", "IP", 1),
        _ => key.to_lowercase(),
    };
    match value {
        Value::Array(items) => items.into_iter().map(|item| respell_keys(item, quirks)).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (other_case(&key), respell_keys(value, quirks)))
            .collect::<Map<_, _>>()
            .into(),
        scalar => scalar,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{ENDPOINT, allow, nat, node};

    fn read(quirks: &[Quirk]) -> Value {
        let node = node([
            nat(),
            allow(json!({"RemoteAddresses": "192.0.2.0/24,198.18.0.1/32"})),
        ]);
        endpoint(&node.endpoints[ENDPOINT], quirks)
    }

    #[test]
    fn each_quirk_shows_in_the_reply() {
        let peers = "/Policies/1/Settings/RemoteAddresses";
        assert_eq!(read(&[]).pointer(peers).unwrap(), "192.0.2.0/24,198.18.0.1/32");
        for (quirk, pointer, expected) in [
            (
                Quirk::Reordered,
                "/Policies/0/Settings/RemoteAddresses",
                Some("198.18.0.1/32,192.0.2.0/24"),
            ),
            (Quirk::HostPrefixDropped, peers, Some("192.0.2.0/24,198.18.0.1")),
            (
                Quirk::Netmasks,
                peers,
                Some("192.0.2.0/255.255.255.0,198.18.0.1/32"),
            ),
            (
                Quirk::DefaultsFilled,
                "/Policies/1/Settings/RuleType",
                Some("Switch"),
            ),
            (
                Quirk::OtherCase,
                "/IPConfigurations/0/IPAddress",
                Some("198.18.1.6"),
            ),
            (Quirk::OtherCase, "/policies/1/settings/action", Some("Allow")),
            (Quirk::FlagsByName, "/Flags", Some("None")),
            (Quirk::NoState, "/State", None),
        ] {
            assert_eq!(
                read(&[quirk]).pointer(pointer),
                expected.map(Value::from).as_ref(),
                "{quirk:?}"
            );
            assert_ne!(
                read(&[quirk]).pointer(pointer),
                read(&[]).pointer(pointer),
                "{quirk:?}"
            );
        }
    }
}
