//! The cluster-scoped kinds: nodes and namespaces.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::address::{parse_address, parse_cidr};
use fairlead_model::labels::Labels;
use fairlead_model::mode::MODE_LABEL;
use fairlead_model::pod::{Namespace, Node, PeerNode, SWIFT_V2_LABEL};
use fairlead_model::{FieldError, Uid};
use ipnet::IpNet;
use serde_json::Value;

use super::field::Field;

pub fn decode(object: &Value) -> Result<Node, FieldError> {
    let object = Field::root(object);
    let mut node = Node {
        name: super::name_of(&object)?.name.to_string(),
        uid: object.get("metadata")?.get("uid")?.text()?.map(Uid::new),
        swift_v2: !object
            .get("metadata")?
            .get("labels")?
            .get(SWIFT_V2_LABEL)?
            .is_absent(),
        ..Node::default()
    };
    // One invalid CIDR discards both, or `ipam` would start dual-stack pods with only one IP address.
    node.pod_cidrs = pod_cidrs(&object)
        .inspect_err(|error| tracing::error!(node = node.name, %error, "ignoring the node's pod CIDRs"))
        .unwrap_or_default();
    let label = object.get("metadata")?.get("labels")?.get(MODE_LABEL)?;
    // YAML reads a bare `off` as false, which is an error in the file and not in the label's value.
    if label.text()?.is_some() {
        let mode = label
            .parse(str::parse)
            .inspect_err(|error| tracing::error!(node = node.name, %error, "ignoring the label"));
        node.mode = mode.ok();
    }
    node.addresses = addresses(&object, &node.name)?;
    Ok(node)
}

pub fn decode_peer(object: &Value) -> Result<PeerNode, FieldError> {
    let object = Field::root(object);
    let name = super::name_of(&object)?.name;
    Ok(PeerNode {
        labels: labels(&object)?,
        addresses: addresses(&object, &name)?,
        name,
        is_unreadable: false,
    })
}

/// What stands in for a node that cannot be read, with its IP addresses if those can.
pub fn unreadable_peer(name: &str, object: &Value) -> PeerNode {
    PeerNode {
        name: name.into(),
        labels: Labels::default(),
        addresses: addresses(&Field::root(object), name).unwrap_or_default(),
        is_unreadable: true,
    }
}

fn addresses(object: &Field<'_>, node: &str) -> Result<BTreeSet<IpAddr>, FieldError> {
    let mut addresses = BTreeSet::new();
    for entry in object.get("status")?.get("addresses")?.items()? {
        if matches!(entry.get("type")?.text()?, Some("InternalIP" | "ExternalIP")) {
            // The API server stores these unchecked, and one bad entry must not hide the others.
            match entry.get("address")?.parse(parse_address) {
                Ok(address) => _ = addresses.insert(address),
                Err(error) => tracing::warn!(node, %error, "ignoring an address of the node"),
            }
        }
    }
    Ok(addresses)
}

fn pod_cidrs(object: &Field<'_>) -> Result<Vec<IpNet>, FieldError> {
    let spec = object.get("spec")?;
    let mut fields = spec.get("podCIDRs")?.items()?;
    let first = spec.get("podCIDR")?;
    if fields.is_empty() && first.text()?.is_some_and(|text| !text.is_empty()) {
        fields.push(first);
    }
    fields.iter().map(|field| field.parse(parse_cidr)).collect()
}

pub fn decode_namespace(object: &Value) -> Result<Namespace, FieldError> {
    let object = Field::root(object);
    Ok(Namespace::new(&super::name_of(&object)?.name, &labels(&object)?))
}

fn labels(object: &Field<'_>) -> Result<Labels, FieldError> {
    let labels = object.get("metadata")?.get("labels")?.entries()?;
    (labels.iter())
        .map(|(key, value)| Ok((*key, value.text()?.unwrap_or_default())))
        .collect()
}
