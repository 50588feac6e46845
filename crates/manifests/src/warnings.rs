//! Finds what is wrong with an object that can still be read, such as a misspelled field.

use fairlead_k8s::decode::field::Field;
use fairlead_k8s::decode::selector::{NULL_LABEL, is_dns_subdomain, is_label_value, label_value};
use fairlead_model::FieldError;
use fairlead_model::address::parse_cidr;
use fairlead_model::policy::NetworkPolicy;
use serde_json::Value;

use crate::DiagnosticKind;

pub(crate) type Warning = (DiagnosticKind, FieldError);

/// A typo in a pod's metadata can hide it from a policy.
pub(crate) fn on_metadata(object: &Field<'_>) -> Vec<Warning> {
    let Ok(metadata) = object.get("metadata") else {
        return Vec::new();
    };
    let rejected = rejected_entries(&metadata)
        .into_iter()
        .map(|error| (DiagnosticKind::Rejected, error));
    unknown_fields(&metadata, "metadata")
        .into_iter()
        .chain(rejected)
        .chain(metadata.get("labels").iter().flat_map(null_labels))
        .collect()
}

pub(crate) fn null_labels(labels: &Field<'_>) -> Vec<Warning> {
    let entries = labels.entries().into_iter().flatten();
    entries
        .filter(|(_, value)| value.is_absent())
        .map(|(_, value)| (DiagnosticKind::NullLabel, value.error(NULL_LABEL)))
        .collect()
}

fn rejected_entries(metadata: &Field<'_>) -> Vec<FieldError> {
    let entries = |key| {
        metadata
            .get(key)
            .and_then(|field| field.entries())
            .unwrap_or_default()
            .into_iter()
    };
    let labels = entries("labels").filter_map(|(key, field)| label_value(key, &field).err());
    labels
        .chain(entries("annotations").filter_map(|(_, field)| field.text().err()))
        .collect()
}

pub(crate) fn on_policy(object: &Value, policy: &NetworkPolicy) -> Vec<Warning> {
    let metadata = Field::root(object).get("metadata");
    let rejected = metadata.iter().flat_map(rejected_entries);
    let mut warnings: Vec<_> = rejected.map(|error| (DiagnosticKind::Rejected, error)).collect();
    warnings.extend(on_policy_name(&policy.name.name));
    for (key, kind, rules) in [
        ("ingress", "Ingress", &policy.rules.ingress),
        ("egress", "Egress", &policy.rules.egress),
    ] {
        if rules.is_none()
            && object["spec"][key]
                .as_array()
                .is_some_and(|listed| !listed.is_empty())
        {
            let cause = format!("these rules have no effect, since policyTypes does not list {kind}");
            warnings.push((
                DiagnosticKind::IgnoredRules,
                FieldError::new(format!("spec.{key}"), cause),
            ));
        }
    }
    walk(&Field::root(object), "", &mut |field, name| {
        warnings.extend(unknown_fields(field, name));
        warnings.extend(legacy_value(field, name));
    });
    warnings
}

pub(crate) fn on_policy_name(name: &str) -> Option<Warning> {
    let cause = "may have only a-z, 0-9, and inner '-' and '.', up to 253 in all";
    (!is_dns_subdomain(name)).then(|| (DiagnosticKind::Rejected, FieldError::new("metadata.name", cause)))
}

pub(crate) fn has_except(policy: &Value) -> bool {
    let mut found = false;
    walk(&Field::root(policy), "", &mut |field, name| {
        found |= name == "except" && field.value().is_string()
    });
    found
}

/// Visits each known field with its key. A list is visited item by item.
fn walk(field: &Field<'_>, name: &str, visit: &mut impl FnMut(&Field<'_>, &str)) {
    if field.value().is_array() {
        for item in field.items().unwrap_or_default() {
            walk(&item, name, visit);
        }
        return;
    }
    visit(field, name);
    let Some(known) = known_fields(name) else { return };
    let children = field
        .entries()
        .into_iter()
        .flatten()
        .filter(|(key, _)| contains_word(known, key));
    for (key, child) in children {
        walk(&child, key, visit);
    }
}

fn unknown_fields(field: &Field<'_>, name: &str) -> Vec<Warning> {
    known_fields(name).map_or_else(Vec::new, |known| fields_other_than(field, known))
}

/// `known` is a list of words.
pub(crate) fn fields_other_than(field: &Field<'_>, known: &str) -> Vec<Warning> {
    let unknown = field
        .entries()
        .into_iter()
        .flatten()
        .filter(|(key, _)| !contains_word(known, key));
    let warning = |(key, child): (&str, Field<'_>)| {
        // JSON documents that `---` separates are read as YAML, where a comment joins the next key.
        // Ignoring that key could take a rule's `from` away.
        if (key.starts_with("//") || key.starts_with("/*")) && key.ends_with('"') {
            return (
                DiagnosticKind::Unreadable,
                child.error("this line has a comment, and JSON allows none; remove it"),
            );
        }

        let likely = known
            .split(' ')
            .filter(|candidate| strsim::damerau_levenshtein(candidate, key) <= 2);
        let hint = match likely.min_by_key(|candidate| strsim::damerau_levenshtein(candidate, key)) {
            Some(likely) => format!("did you mean {likely}?"),
            None => format!("known here: {}", known.replace(' ', ", ")),
        };
        (
            DiagnosticKind::UnknownField,
            child.error(format!("unknown field, ignored; {hint}")),
        )
    };
    unknown.map(warning).collect()
}

/// Reports a value that only an older API server would have stored.
fn legacy_value(field: &Field<'_>, name: &str) -> Option<Warning> {
    let text = field.value().as_str()?;
    match name {
        "cidr" | "except" => {
            let cidr = parse_cidr(text).ok().filter(|cidr| text.parse() != Ok(*cidr))?;
            Some((
                DiagnosticKind::LegacyCidr,
                field.error(format!("{text:?} is read as {cidr}; newer API servers refuse it")),
            ))
        }
        "values" if !is_label_value(text) => Some((
            DiagnosticKind::Rejected,
            field.error(format!("{text:?} is not a valid label value")),
        )),
        _ => None,
    }
}

fn contains_word(words: &str, word: &str) -> bool {
    words.split(' ').any(|candidate| candidate == word)
}

fn known_fields(parent: &str) -> Option<&'static str> {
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
