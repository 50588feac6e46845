//! NodeNetworkConfig, `acn.azure.com/v1alpha`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use fairlead_model::FieldError;
use fairlead_model::address::{AddressError, parse_address, parse_cidr};
use fairlead_model::network::{NetworkConfig, NetworkContainer, PodSubnet};
use ipnet::{IpNet, Ipv4Net};
use serde_json::Value;

use super::field::Field;
use super::name_of;

pub fn decode(object: &Value) -> Result<NetworkConfig, FieldError> {
    let object = Field::root(object);
    let name = name_of(&object)?;
    let metadata = object.get("metadata")?;
    Ok(NetworkConfig {
        name: name.name.to_string(),
        namespace: name.namespace.to_string(),
        uid: metadata.get("uid")?.value().as_str().map(str::to_owned),
        owner_uid: controller_uid(&metadata)?,
        deleting: !metadata.get("deletionTimestamp")?.is_absent(),
        containers: containers(&object.get("status")?)?,
        status: super::nnc_status::decode(&object).map(Into::into),
    })
}

fn controller_uid(metadata: &Field<'_>) -> Result<Option<String>, FieldError> {
    for owner in metadata.get("ownerReferences")?.items()? {
        if owner.get("controller")?.value() == true {
            return Ok(owner.get("uid")?.text()?.map(str::to_owned));
        }
    }
    Ok(None)
}

fn containers(status: &Field<'_>) -> Result<Option<Vec<NetworkContainer>>, FieldError> {
    let list = status.get("networkContainers")?;
    let mut containers: Vec<NetworkContainer> = Vec::new();
    for item in list.items()? {
        let container = container(&item)?;
        check_one_source_per_pod(&item, &container, &containers)?;
        containers.push(container);
    }
    // Go leaves out an empty list, so only the overall status tells "none" from "none yet".
    let is_final = status
        .get("status")?
        .text()?
        .map_or(!list.is_absent(), |status| status == "Updated");
    Ok((is_final || !containers.is_empty()).then_some(containers))
}

fn container(container: &Field<'_>) -> Result<NetworkContainer, FieldError> {
    let id = container.get("id")?.text()?.unwrap_or_default().to_owned();
    let space_field = container.get("subnetAddressSpace")?;
    let space = space_field.parse(parse_cidr)?;
    let mut blocks = ipv4_pod_blocks(container)?;
    let space = match (space, blocks.first()) {
        (IpNet::V4(space), _) => space,
        (IpNet::V6(_), None) => {
            return Ok(NetworkContainer {
                id,
                pod_subnets: BTreeSet::new(),
            });
        }
        (IpNet::V6(_), Some(block)) => {
            return Err(space_field.error(format!(
                "is IPv6, but the container has the IPv4 pod addresses {block}"
            )));
        }
    };
    refuse_everything(&space_field, space)?;
    let node_ip = container.get("nodeIP")?.parse(parse_node_ip)?;
    blocks.retain(|block| *block != Ipv4Net::from(node_ip));
    if blocks.is_empty() {
        // The first pod's first query must already find its rules.
        blocks.push(space);
    }
    let subnet_of = |block: Ipv4Net| {
        let cidr = Ipv4Net::new(block.addr(), space.prefix_len().min(block.prefix_len())).unwrap_or(block);
        PodSubnet {
            cidr: cidr.trunc(),
            node_ip,
        }
    };
    Ok(NetworkContainer {
        id,
        pod_subnets: blocks.into_iter().map(subnet_of).collect(),
    })
}

/// The blocks from which pods get IPv4 addresses. A single address is a block of one.
fn ipv4_pod_blocks(container: &Field<'_>) -> Result<Vec<Ipv4Net>, FieldError> {
    let mut blocks = Vec::new();
    let mut add = |field: Field<'_>, parse: fn(&str) -> Result<IpNet, AddressError>| {
        if let IpNet::V4(block) = field.parse(parse)? {
            refuse_everything(&field, block)?;
            blocks.push(block);
        }
        Ok::<(), FieldError>(())
    };
    let mode = container.get("assignmentMode")?;
    match mode.text()? {
        // Here the primary address is the container's own, and never a pod's.
        None | Some("" | "dynamic") => {}
        Some("static") => add(container.get("primaryIP")?, parse_cidr)?,
        Some(other) => return Err(mode.error(format!("must be dynamic or static, not {other:?}"))),
    }
    for assignment in container.get("ipAssignments")?.items()? {
        add(assignment.get("ip")?, parse_address_or_cidr)?;
    }
    Ok(blocks)
}

pub fn parse_address_or_cidr(text: &str) -> Result<IpNet, AddressError> {
    if text.contains('/') {
        parse_cidr(text)
    } else {
        parse_address(text).map(IpNet::from)
    }
}

fn parse_node_ip(text: &str) -> Result<Ipv4Addr, String> {
    match parse_address(text).map_err(|error| error.to_string())? {
        IpAddr::V6(ip) => Err(format!(
            "{ip} is IPv6, but an IPv4 container needs the node's IPv4 address"
        )),
        IpAddr::V4(ip)
            if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || ip.is_broadcast() =>
        {
            Err(format!("{ip} cannot be a node's address"))
        }
        IpAddr::V4(ip) => Ok(ip),
    }
}

fn refuse_everything(field: &Field<'_>, block: Ipv4Net) -> Result<(), FieldError> {
    if block.prefix_len() == 0 {
        Err(field.error("a /0 would make every address a pod's"))
    } else {
        Ok(())
    }
}

/// Subnets with different node IPs may not overlap, or the order of the rules would decide a pod's source address.
fn check_one_source_per_pod(
    field: &Field<'_>,
    container: &NetworkContainer,
    earlier: &[NetworkContainer],
) -> Result<(), FieldError> {
    for theirs in earlier.iter().flat_map(|other| &other.pod_subnets) {
        let overlaps =
            |ours: &PodSubnet| ours.cidr.contains(&theirs.cidr) || theirs.cidr.contains(&ours.cidr);
        if let Some(ours) = container
            .pod_subnets
            .iter()
            .find(|ours| overlaps(ours) && ours.node_ip != theirs.node_ip)
        {
            return Err(field.get("nodeIP")?.error(format!(
                "is {}, but an earlier container has {} for the overlapping subnet {}",
                ours.node_ip, theirs.node_ip, theirs.cidr
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_status(status: Value) -> Result<NetworkConfig, FieldError> {
        decode(&json!({"metadata": {"name": "n1", "namespace": "kube-system"}, "status": status}))
    }

    /// A dynamic container in 198.18.0.0/16, with some fields replaced.
    fn container_with(fields: Value) -> Value {
        let mut container = json!({"subnetAddressSpace": "198.18.0.0/16", "nodeIP": "198.51.100.4"});
        container
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        container
    }

    fn subnets(fields: Value) -> Vec<String> {
        let config = with_status(json!({"networkContainers": [container_with(fields)]})).unwrap();
        config
            .pod_subnets(None)
            .unwrap()
            .iter()
            .map(|subnet| subnet.cidr.to_string())
            .collect()
    }

    #[test]
    fn a_subnet_is_a_pod_address_under_the_prefix_length_of_the_address_space() {
        let assigned = json!([{"ip": "2001:db8::5"}, {"ip": "198.19.0.5"}, {"ip": "198.19.7.5"}]);
        assert_eq!(
            subnets(json!({"primaryIP": "203.0.113.9", "ipAssignments": assigned})),
            ["198.19.0.0/16"]
        );
        let overlay = json!({"assignmentMode": "static", "type": "overlay", "primaryIP": "198.19.1.0/24"});
        assert_eq!(subnets(overlay), ["198.19.0.0/16"]);
    }

    #[test]
    fn the_nodes_own_address_makes_no_pod_subnet() {
        let block = json!({
            "assignmentMode": "static", "type": "vnetblock",
            "primaryIP": "198.51.100.4/32", "ipAssignments": [{"ip": "198.18.0.16/28"}],
        });
        assert_eq!(subnets(block), ["198.18.0.0/16"]);
    }

    #[test]
    fn a_container_with_no_addresses_yet_has_its_address_space() {
        assert_eq!(subnets(json!({})), ["198.18.0.0/16"]);
    }

    #[test]
    fn an_ipv6_container_has_no_subnet_and_needs_no_node_address() {
        let overlay = json!({
            "assignmentMode": "static", "primaryIP": "2001:db8:0:1::/120",
            "subnetAddressSpace": "2001:db8::/56", "nodeIP": null,
        });
        assert_eq!(subnets(overlay), [""; 0]);
    }

    #[test]
    fn no_containers_yet_differs_from_no_containers() {
        for (status, containers) in [
            (Value::Null, None),
            (json!({"assignedIPCount": 0, "scaler": {"batchSize": 16}}), None),
            (json!({"status": "Updating", "networkContainers": []}), None),
            (json!({"status": "Error"}), None),
            (json!({"status": "Updated"}), Some(vec![])),
            (json!({"networkContainers": []}), Some(vec![])),
        ] {
            assert_eq!(
                with_status(status.clone()).unwrap().containers,
                containers,
                "{status}"
            );
        }
    }

    #[test]
    fn the_owner_is_the_controller() {
        let owners = json!([{"uid": "other"}, {"uid": "node", "controller": true}]);
        let metadata =
            json!({"name": "n1", "ownerReferences": owners, "deletionTimestamp": "2026-01-01T00:00:00Z"});
        let config = decode(&json!({"metadata": metadata})).unwrap();
        assert_eq!(
            (config.owner_uid.as_deref(), config.deleting),
            (Some("node"), true)
        );
    }

    #[test]
    fn a_fault_is_named_by_field_and_cause() {
        for (fields, message) in [
            (json!({"nodeIP": null}), "nodeIP: is missing"),
            (json!({"nodeIP": ""}), r#"nodeIP: "" is not an IP address"#),
            (json!({"nodeIP": "0.0.0.0"}), "nodeIP: 0.0.0.0 cannot be"),
            (json!({"nodeIP": "2001:db8::4"}), "nodeIP: 2001:db8::4 is IPv6"),
            (
                json!({"nodeIP": "198.51.100.5"}),
                "nodeIP: is 198.51.100.5, but an earlier container has",
            ),
            (
                json!({"subnetAddressSpace": "198.18.0.0/33"}),
                "subnetAddressSpace: \"198.18.0.0/33\" needs",
            ),
            (
                json!({"subnetAddressSpace": "0.0.0.0/0"}),
                "subnetAddressSpace: a /0",
            ),
            (
                json!({"subnetAddressSpace": "2001:db8::/64", "ipAssignments": [{"ip": "198.18.0.5"}]}),
                "subnetAddressSpace: is IPv6",
            ),
            (
                json!({"assignmentMode": "manual"}),
                "assignmentMode: must be dynamic or static",
            ),
            (
                json!({"assignmentMode": "static", "primaryIP": "198.18.1.0"}),
                "primaryIP: \"198.18.1.0\" has no prefix",
            ),
            (
                json!({"ipAssignments": [{"ip": "198.18.0"}]}),
                "ipAssignments[0].ip: \"198.18.0\" is not",
            ),
        ] {
            let containers = [container_with(json!({})), container_with(fields)];
            let error = with_status(json!({"networkContainers": containers}))
                .unwrap_err()
                .to_string();
            assert!(
                error.starts_with(&format!("status.networkContainers[1].{message}")),
                "{error}"
            );
        }
    }
}
