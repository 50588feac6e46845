//! Policies of kinds that we do not enforce, as manifests have them.

use fairlead_model::digest::Digest;
use fairlead_model::unsupported::{PolicyKind, UnsupportedPolicy};
use serde_json::Value;

pub(super) const NOT_ENFORCED: &str =
    "this policy is of another API; fairlead does not enforce it, and no answer takes it into account";

/// It never fails, because a fault in another project's object must not stop ours from loading.
pub(super) fn identify(kind: PolicyKind, object: &Value, default_namespace: &str) -> UnsupportedPolicy {
    let text = |key| object["metadata"][key].as_str().filter(|text| !text.is_empty());
    UnsupportedPolicy {
        kind,
        namespace: kind
            .is_namespaced
            .then(|| text("namespace").unwrap_or(default_namespace).into()),
        name: text("name")
            .or(text("generateName"))
            .unwrap_or("(unnamed)")
            .into(),
    }
}

/// Covers every field but `metadata` and `status`, since not all kinds keep their rules in `spec`.
pub(super) fn digest(object: &Value) -> Digest {
    let mut content = object.clone();
    if let Some(fields) = content.as_object_mut() {
        fields.retain(|key, _| !["apiVersion", "kind", "metadata", "status"].contains(&key.as_str()));
    }
    content.sort_all_objects();
    Digest::of(&content.to_string())
}
