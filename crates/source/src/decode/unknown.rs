//! Fields that the API server would drop. A typo there often widens a policy, or hides a pod from one.

use fairlead_model::FieldError;
use serde_json::Value;

use super::field::Field;

/// Those in any object's metadata and, for a policy, anywhere.
pub(crate) fn fields(object: &Value, is_policy: bool) -> Vec<FieldError> {
    let (object, mut found) = (Field::root(object), Vec::new());
    if is_policy {
        walk(&object, "", &mut found);
    } else if let Ok(metadata) = object.get("metadata") {
        walk(&metadata, "metadata", &mut found);
    }
    found
}

fn walk(field: &Field<'_>, name: &str, found: &mut Vec<FieldError>) {
    let Some(known) = known_in(name) else { return };
    field.items().into_iter().flatten().for_each(|item| walk(&item, name, found));
    for (key, child) in field.entries().into_iter().flatten() {
        if known.split(' ').any(|candidate| candidate == key) {
            walk(&child, key, found);
        } else {
            found.push(child.error(format!("unknown field, ignored; known here: {known}")));
        }
    }
}

fn known_in(parent: &str) -> Option<&'static str> {
    Some(match parent {
        "" => "apiVersion kind metadata spec status",
        "metadata" => {
            "name namespace labels annotations generateName uid resourceVersion generation creationTimestamp \
             deletionTimestamp deletionGracePeriodSeconds ownerReferences finalizers managedFields selfLink"
        }
        "spec" => "podSelector policyTypes ingress egress",
        "ingress" => "from ports",
        "egress" => "to ports",
        "from" | "to" => "podSelector namespaceSelector ipBlock",
        "ports" => "protocol port endPort",
        "ipBlock" => "cidr except",
        "podSelector" | "namespaceSelector" => "matchLabels matchExpressions",
        "matchExpressions" => "key operator values",
        _ => return None,
    })
}
