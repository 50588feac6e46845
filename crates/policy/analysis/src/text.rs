//! Formats lists, IP address sets and selectors for messages.

use std::fmt::Display;

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Requirement};
use fairlead_model::policy::PodQuery;

const MAX_LISTED: usize = 4;

/// Lists the first few items, and says how many more there are.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown = items
        .by_ref()
        .take(MAX_LISTED)
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    format!("{number} {noun}{}", if number == N::from(1) { "" } else { "s" })
}

/// Describes the set by what it leaves out, if that is shorter.
pub fn addresses(set: &AddressSet) -> String {
    let everything = AddressSet::all();
    let families: AddressSet = everything
        .cidrs()
        .filter(|all| set.cidrs().any(|cidr| all.contains(&cidr)))
        .collect();
    let whole = if families == everything {
        "any address".into()
    } else {
        families.to_string()
    };
    let missing = families.difference(set);
    match missing.cidrs().count() {
        0 => whole,
        gaps if gaps + 1 < set.cidrs().count() => format!("{whole} except {}", some_of(missing.cidrs())),
        _ => some_of(set.cidrs()),
    }
}

/// Formats label requirements as `kubectl -l` takes them.
pub fn requirements<'a>(requirements: impl IntoIterator<Item = &'a Requirement>) -> String {
    let words = |Requirement { key, operator }: &Requirement| {
        let list = |values: &[String]| values.join(",");
        match operator {
            Operator::In(values) if values.len() == 1 => format!("{key}={}", list(values)),
            Operator::In(values) => format!("{key} in ({})", list(values)),
            Operator::NotIn(values) if values.len() == 1 => format!("{key}!={}", list(values)),
            Operator::NotIn(values) => format!("{key} notin ({})", list(values)),
            Operator::Exists => key.clone(),
            Operator::DoesNotExist => format!("!{key}"),
        }
    };
    requirements.into_iter().map(words).collect::<Vec<_>>().join(",")
}

pub fn workload(WorkloadName { name, kind }: &WorkloadName) -> String {
    format!("{name} ({kind})")
}

/// Describes the pods that a query matches, such as "any pod in a namespace labelled team=x".
pub fn pods(query: &PodQuery) -> String {
    let mut place = None;
    let mut others = String::new();
    let mut labels = Vec::new();
    for required in query.namespaces.requirements() {
        match (&required.operator, required.key == NAMESPACE_NAME_LABEL) {
            (Operator::In(names), true) if place.is_none() => place = Some(names.join(" or ")),
            (Operator::NotIn(names), true) => others += &format!(" other than {}", names.join(" or ")),
            _ => labels.push(required),
        }
    }
    let labelled = |labels: String| {
        if labels.is_empty() {
            labels
        } else {
            format!(" labelled {labels}")
        }
    };
    let labels = labelled(requirements(labels));
    let place = match place {
        Some(names) if labels.is_empty() && others.is_empty() => names,
        Some(names) => format!("namespace {names}{others}{labels}"),
        None if labels.is_empty() && others.is_empty() => "the cluster".into(),
        None => format!("a namespace{others}{labels}"),
    };
    format!(
        "any pod{} in {place}",
        labelled(requirements(query.pods.requirements()))
    )
}
