//! Kubernetes objects to model types, by the same code for the API server and for files.

pub(crate) mod field;
pub(crate) mod network_config;
pub(crate) mod node;
pub(crate) mod pod;
pub(crate) mod policy;
mod selector;

use fairlead_model::{FieldError, ObjectName, Uid};

use self::field::Field;

const DEFAULT_NAMESPACE: &str = "default";

fn object_name(namespace: Option<&str>, name: Option<&str>) -> Result<ObjectName, FieldError> {
    let name =
        name.filter(|name| !name.is_empty()).ok_or_else(|| FieldError::new("metadata.name", "is missing"))?;
    Ok(ObjectName::new(
        namespace.filter(|namespace| !namespace.is_empty()).unwrap_or(DEFAULT_NAMESPACE),
        name,
    ))
}

pub(crate) fn name_of(object: &Field<'_>) -> Result<ObjectName, FieldError> {
    let metadata = object.get("metadata")?;
    object_name(metadata.get("namespace")?.text()?, metadata.get("name")?.text()?)
}

/// A manifest seldom has a UID, and there the name is unique.
pub(crate) fn uid_or_name(uid: Option<&str>, name: &ObjectName) -> Uid {
    uid.filter(|uid| !uid.is_empty()).map_or_else(|| Uid::new(&name.to_string()), Uid::new)
}
