//! Kubernetes objects to model types, by the same code for the API server and for files.

pub mod cluster_policy;
pub mod field;
pub mod network_config;
pub mod nnc_status;
pub mod node;
pub mod pod;
pub mod policy;
pub mod selector;
pub mod service;

use fairlead_model::{FieldError, ObjectName, Uid};

use self::field::Field;
pub use self::selector::check_key;

const DEFAULT_NAMESPACE: &str = "default";

fn object_name(namespace: Option<&str>, name: Option<&str>) -> Result<ObjectName, FieldError> {
    let name = name
        .filter(|name| !name.is_empty())
        .ok_or_else(|| FieldError::new("metadata.name", "is missing"))?;
    Ok(ObjectName::new(
        namespace
            .filter(|namespace| !namespace.is_empty())
            .unwrap_or(DEFAULT_NAMESPACE),
        name,
    ))
}

pub fn name_of(object: &Field<'_>) -> Result<ObjectName, FieldError> {
    let metadata = object.get("metadata")?;
    object_name(metadata.get("namespace")?.text()?, metadata.get("name")?.text()?)
}

/// A misspelt namespace would keep a policy from selecting its pods, so the name is validated.
pub fn check_namespace(field: &str, name: &str) -> Result<(), FieldError> {
    let cause = || format!("{name:?} is not a namespace name: up to 63 of a-z, 0-9 and inner hyphens");
    (name.len() <= 63 && selector::is_dns_label(name))
        .then_some(())
        .ok_or_else(|| FieldError::new(field, cause()))
}

/// A manifest seldom has a UID, and there the name is unique.
pub fn uid_or_name(uid: Option<&str>, name: &ObjectName) -> Uid {
    uid.filter(|uid| !uid.is_empty())
        .map_or_else(|| Uid::new(&name.to_string()), Uid::new)
}
