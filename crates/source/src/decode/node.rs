//! The cluster-scoped kinds: nodes and namespaces.

use fairlead_model::address::parse_address;
use fairlead_model::mode::MODE_LABEL;
use fairlead_model::pod::{Namespace, Node};
use fairlead_model::{FieldError, Uid};
use serde_json::Value;

use super::field::Field;

pub(crate) fn decode(object: &Value) -> Result<Node, FieldError> {
    let object = Field::root(object);
    let mut node = Node {
        name: super::name_of(&object)?.name.to_string(),
        uid: object.get("metadata")?.get("uid")?.text()?.map(Uid::new),
        addresses: Default::default(),
        mode: None,
    };
    let label = object.get("metadata")?.get("labels")?.get(MODE_LABEL)?;
    // YAML reads a bare `off` as false, which is an error in the file and not in the label's value.
    if label.text()?.is_some() {
        let mode = label
            .parse(str::parse)
            .inspect_err(|error| tracing::error!(node = node.name, %error, "ignoring the label"));
        node.mode = mode.ok();
    }
    for entry in object.get("status")?.get("addresses")?.items()? {
        if matches!(entry.get("type")?.text()?, Some("InternalIP" | "ExternalIP")) {
            // The API server stores these unchecked, and one bad entry must not hide the others.
            match entry.get("address")?.parse(parse_address) {
                Ok(address) => _ = node.addresses.insert(address),
                Err(error) => tracing::warn!(node = node.name, %error, "ignoring an address of the node"),
            }
        }
    }
    Ok(node)
}

pub(crate) fn decode_namespace(object: &Value) -> Result<Namespace, FieldError> {
    let object = Field::root(object);
    let labels = object.get("metadata")?.get("labels")?.entries()?;
    let labels = labels.iter().map(|(key, value)| Ok((*key, value.text()?.unwrap_or_default())));
    Ok(Namespace::new(&super::name_of(&object)?.name, &labels.collect::<Result<_, FieldError>>()?))
}
