//! Subjects and peers. A selector term that cannot be read is left out, and added to `terms`.

use fairlead_model::FieldError;
use fairlead_model::address::parse_cidr;
use fairlead_model::cluster_policy::ClusterPeer;
use fairlead_model::labels::Selector;
use fairlead_model::plan::Action;
use fairlead_model::policy::{Direction, PodQuery};

use super::{keep, one_of, some_items};
use crate::decode::field::Field;
use crate::decode::selector;

const POD_KEYS: &[&str] = &["namespaces", "pods"];
const EGRESS_KEYS: &[&str] = &["namespaces", "pods", "networks", "nodes", "domainNames"];

pub(super) fn subject(field: &Field<'_>, terms: &mut Vec<FieldError>) -> Result<PodQuery, FieldError> {
    let (key, field) = one_of(field, POD_KEYS)?;
    pod_query(key, &field, terms)
}

pub(super) fn peer(
    entry: &Field<'_>,
    direction: Direction,
    action: Action,
    terms: &mut Vec<FieldError>,
) -> Result<ClusterPeer, FieldError> {
    let known = match direction {
        Direction::Ingress => POD_KEYS,
        Direction::Egress => EGRESS_KEYS,
    };
    let (key, field) = one_of(entry, known)?;
    match key {
        "networks" => (some_items(&field)?.iter())
            .map(|cidr| cidr.parse(parse_cidr))
            .collect::<Result<_, _>>()
            .map(ClusterPeer::Networks),
        "domainNames" if action != Action::Accept => Err(field.error("only an Accept may have domain names")),
        "domainNames" => (some_items(&field)?.iter())
            .map(|name| name.parse(str::parse))
            .collect::<Result<_, _>>()
            .map(ClusterPeer::Domains),
        "nodes" => Ok(ClusterPeer::Nodes(readable_terms(&field, terms))),
        _ => pod_query(key, &field, terms).map(ClusterPeer::Pods),
    }
}

fn pod_query(key: &str, field: &Field<'_>, terms: &mut Vec<FieldError>) -> Result<PodQuery, FieldError> {
    if key == "namespaces" {
        return Ok(PodQuery {
            namespaces: readable_terms(field, terms),
            pods: Selector::default(),
        });
    }
    let pods = field.get("podSelector")?;
    if pods.is_absent() {
        terms.push(pods.error("is missing; write {} for every pod"));
    }
    terms.extend(unknown_fields(field, ["podSelector", "namespaceSelector"]));
    Ok(PodQuery {
        // Unlike in a NetworkPolicy, an absent selector is every namespace.
        namespaces: readable_terms(&field.get("namespaceSelector")?, terms),
        pods: readable_terms(&pods, terms),
    })
}

fn readable_terms(field: &Field<'_>, terms: &mut Vec<FieldError>) -> Selector {
    terms.extend(unknown_fields(field, ["matchLabels", "matchExpressions"]));
    let all = keep(selector::terms(field), terms).into_iter().flatten();
    all.filter_map(|term| keep(term, terms)).collect()
}

/// Ignoring such a field, as v1alpha1's `namespaceSelector` under `namespaces`, would select everything.
fn unknown_fields(mapping: &Field<'_>, known: [&str; 2]) -> Vec<FieldError> {
    let entries = mapping.entries().into_iter().flatten();
    (entries.filter(|(key, _)| !known.contains(key)))
        .map(|(_, field)| field.error(format!("unknown field; known here: {}", known.join(", "))))
        .collect()
}
