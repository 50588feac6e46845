//! What a NodeNetworkConfig says of pod addresses, and the ClusterSubnetState that goes with it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::FieldError;
use fairlead_model::address::{AddressError, parse_address, parse_cidr};
use fairlead_model::network::SubnetState;
use fairlead_model::nnc_status::{AssignedCidr, NncContainer, NncStatus};
use fairlead_model::pool_config::{Container, Kind, Scaling, Spec, Subnet};
use ipnet::IpNet;
use serde_json::Value;

use super::field::Field;
use super::network_config::parse_address_or_cidr;

#[cfg(test)]
mod tests;

pub fn decode(object: &Field<'_>) -> Result<NncStatus, FieldError> {
    let status = object.get("status")?;
    let mut seen = Seen::default();
    let containers = status.get("networkContainers")?.items()?;
    Ok(NncStatus {
        containers: containers
            .iter()
            .map(|item| container(item, &mut seen))
            .collect::<Result<_, _>>()?,
        scaling: scaling(&status.get("scaler")?, &object.get("spec")?)?,
    })
}

pub fn decode_subnet_state(object: &Value) -> Result<SubnetState, FieldError> {
    let object = Field::root(object);
    Ok(SubnetState {
        name: super::name_of(&object)?.name.to_string(),
        exhausted: object
            .get("status")?
            .get("exhausted")?
            .boolean()?
            .unwrap_or_default(),
    })
}

#[derive(Default)]
struct Seen {
    ids: BTreeSet<String>,
    names: BTreeSet<String>,
}

fn container(item: &Field<'_>, seen: &mut Seen) -> Result<NncContainer, FieldError> {
    let id = unique(&item.get("id")?, &mut seen.ids)?;
    let kind = kind(item)?;
    let is_static = kind != Kind::Dynamic;
    let space = item.get("subnetAddressSpace")?.parse(parse_cidr)?;
    let node_ip = optional(&item.get("nodeIP")?, parse_address)?;
    let primary_field = item.get("primaryIP")?;
    let own = primary_field.parse(|text| in_family(space, text, parse_address_part))?;
    let shown = node_ip
        .filter(|ip| kind == Kind::VnetBlock && ip.is_ipv4() == own.is_ipv4())
        .unwrap_or(own);
    let primary = subnet(shown, space, &item.get("defaultGateway")?)?;
    let primary_v6 = if own.is_ipv4() { subnet_v6(item)? } else { None };

    let mut reserved: BTreeSet<_> = node_ip.into_iter().collect();
    for subnet in [primary].iter().chain(&primary_v6) {
        reserved.extend(subnet.gateway);
        reserved.extend((!is_static).then_some(subnet.address.addr()));
    }
    let assignments = assignments(item, kind, seen)?;
    if let Some(grant) = assignments.iter().find(|grant| grant.cidr.addr().is_ipv6())
        && own.is_ipv4()
        && primary_v6.is_none()
    {
        let cause = format!(
            "is missing, but the container has the IPv6 pod addresses {}",
            grant.cidr
        );
        return Err(item.error_at("subnetAddressSpaceV6", cause));
    }
    let container = Container {
        id,
        kind,
        version: if kind == Kind::Overlay {
            0
        } else {
            version(&item.get("version")?)?
        },
        blocks: Vec::new(),
        primary,
        primary_v6: primary_v6.map(|v6| Subnet {
            gateway: v6.gateway.filter(|_| is_static),
            ..v6
        }),
        node_ip,
        mac_address: if is_static {
            text(item, "macAddress")?.into()
        } else {
            String::new()
        },
        status: text(item, "status")?.into(),
        subnet_name: text(item, "subnetName")?.into(),
        subnet_arm_id: subnet_arm_id(item)?,
    };
    let primary_block = is_static.then(|| grant(&primary_field, None)).transpose()?;
    Ok(NncContainer {
        container,
        primary_block,
        assignments,
        reserved,
    })
}

fn kind(item: &Field<'_>) -> Result<Kind, FieldError> {
    if text(item, "assignmentMode")? != "static" {
        return Ok(Kind::Dynamic);
    }
    match text(item, "type")? {
        "overlay" => Ok(Kind::Overlay),
        // Any block of a virtual network must be programmed before it is used.
        "vnetblock" | "vnet" | "" => Ok(Kind::VnetBlock),
        other => Err(item.error_at(
            "type",
            format!("must be vnet, vnetblock or overlay, not {other:?}"),
        )),
    }
}

fn assignments(item: &Field<'_>, kind: Kind, seen: &mut Seen) -> Result<Vec<AssignedCidr>, FieldError> {
    let assignment = |entry: &Field<'_>| {
        let name = (kind == Kind::Dynamic).then(|| unique(&entry.get("name")?, &mut seen.names));
        grant(&entry.get("ip")?, name.transpose()?)
    };
    item.get("ipAssignments")?
        .items()?
        .iter()
        .filter(|_| kind != Kind::Overlay)
        .map(assignment)
        .collect()
}

fn grant(field: &Field<'_>, name: Option<String>) -> Result<AssignedCidr, FieldError> {
    let cidr = field.parse(parse_address_or_cidr)?;
    if name.is_some() && cidr.prefix_len() != cidr.max_prefix_len() {
        return Err(field.error(format!("must be one address in a dynamic container, not {cidr}")));
    }
    Ok(AssignedCidr {
        field: field.path().into(),
        name,
        cidr,
    })
}

fn subnet_v6(item: &Field<'_>) -> Result<Option<Subnet>, FieldError> {
    let field = item.get("subnetAddressSpaceV6")?;
    let Some(space) = optional(&field, parse_cidr)? else {
        return Ok(None);
    };
    if space.addr().is_ipv4() {
        return Err(field.error(format!("{space} is not IPv6")));
    }
    let own = optional(&item.get("primaryIPV6")?, |text| {
        in_family(space, text, parse_address_part)
    })?;
    subnet(own.unwrap_or(space.addr()), space, &item.get("defaultGatewayV6")?).map(Some)
}

/// `address` is of the family of `space`, which gives only the prefix length.
fn subnet(address: IpAddr, space: IpNet, gateway: &Field<'_>) -> Result<Subnet, FieldError> {
    Ok(Subnet {
        address: IpNet::new(address, space.prefix_len()).unwrap_or(space),
        gateway: optional(gateway, |text| in_family(space, text, parse_address))?,
    })
}

/// The host's version starts below 0, so a negative one would pass for programmed.
fn version(field: &Field<'_>) -> Result<i64, FieldError> {
    let version = field.integer()?.unwrap_or_default();
    if version < 0 {
        Err(field.error(format!("{version} is negative")))
    } else {
        Ok(version)
    }
}

fn subnet_arm_id(item: &Field<'_>) -> Result<String, FieldError> {
    // The first key is misspelt in Azure's definition.
    let subscription = text(item, "subcriptionID")?;
    let group = text(item, "resourceGroupID")?;
    let network = text(item, "vnetID")?;
    let subnet = text(item, "subnetID")?;
    if [subscription, group, network, subnet].contains(&"") {
        return Ok(String::new());
    }
    Ok(format!(
        "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Network\
         /virtualNetworks/{network}/subnets/{subnet}"
    ))
}

fn scaling(scaler: &Field<'_>, spec: &Field<'_>) -> Result<Scaling, FieldError> {
    let number = |of: &Field<'_>, key| Ok::<_, FieldError>(of.get(key)?.integer()?.unwrap_or_default());
    let names = spec.get("ipsNotInUse")?.items()?;
    let not_in_use = names
        .iter()
        .map(|name| name.parse(str::parse::<String>))
        .collect::<Result<_, _>>()?;
    Ok(Scaling {
        batch_size: number(scaler, "batchSize")?,
        request_percent: number(scaler, "requestThresholdPercent")?,
        release_percent: number(scaler, "releaseThresholdPercent")?,
        max_count: number(scaler, "maxIPCount")?,
        spec: Spec {
            requested: number(spec, "requestedIPCount")?,
            not_in_use,
        },
    })
}

/// These are UUIDs, which Azure's services write in either case.
fn unique(field: &Field<'_>, seen: &mut BTreeSet<String>) -> Result<String, FieldError> {
    field.parse(|text| match text {
        "" => Err("is missing".into()),
        _ if !seen.insert(text.to_lowercase()) => Err(format!("{text:?} is used twice")),
        _ => Ok(text.to_owned()),
    })
}

fn text<'a>(item: &Field<'a>, key: &str) -> Result<&'a str, FieldError> {
    Ok(item.get(key)?.text()?.unwrap_or_default())
}

/// Go writes an empty string for what it lacks.
fn optional<T, E: std::fmt::Display>(
    field: &Field<'_>,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, FieldError> {
    field
        .text()?
        .filter(|text| !text.is_empty())
        .map(|_| field.parse(parse))
        .transpose()
}

fn parse_address_part(text: &str) -> Result<IpAddr, AddressError> {
    parse_address_or_cidr(text)?;
    parse_address(text.split_once('/').map_or(text, |(address, _)| address))
}

fn in_family(
    space: IpNet,
    text: &str,
    parse: fn(&str) -> Result<IpAddr, AddressError>,
) -> Result<IpAddr, String> {
    Some(parse(text).map_err(|error| error.to_string())?)
        .filter(|address| address.is_ipv4() == space.addr().is_ipv4())
        .ok_or_else(|| format!("{text} is not of the family of the address space {space}"))
}
