//! ClusterNetworkPolicy. A fault never fails the whole object, and leaving out a Deny or a Pass could open
//! traffic, so each fault is recorded and fails closed:
//!
//! | Unreadable | Accept | Deny or Pass |
//! |---|---|---|
//! | A peer, a protocol, or `domainNames` outside an Accept | Matches nothing | Denies everything |
//! | The action | | Denies everything |
//! | A selector term, or the subject | Is false | Is true, and the rule denies |
//! | The tier or the priority | As a term of the subject, and the policy comes first | The same |

mod peers;
mod protocols;
mod rejections;
#[cfg(test)]
mod tests;

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule, ClusterTier};
use fairlead_model::plan::Action;
use fairlead_model::policy::{ByDirection, Direction, PodQuery};
use fairlead_model::ports::Ports;
use fairlead_model::{FieldError, ObjectName, Uid};
use serde_json::Value;

pub use self::rejections::rejections;
use super::field::Field;

const MAX_PRIORITY: u16 = 1000;

/// Fails only for an object without a name or a `spec`, which no API server sends.
pub fn decode(object: &Value) -> Result<ClusterNetworkPolicy, FieldError> {
    let object = Field::root(object);
    let name = ObjectName::cluster_scoped(&super::name_of(&object)?.name);
    let uid = super::uid_or_name(object.get("metadata")?.get("uid")?.text()?, &name);
    let spec = object.get("spec")?;
    if spec.is_absent() {
        return Err(spec.error("is missing"));
    }
    let mut faults = Vec::new();

    let tier = keep(tier(&spec.get("tier")?), &mut faults);
    let priority = keep(priority(&spec.get("priority")?), &mut faults);
    let (tier, priority) = match tier.zip(priority) {
        Some((tier, priority)) => (tier, Some(priority)),
        None => (ClusterTier::Admin, None),
    };
    let subject = peers::subject(&spec.get("subject")?, &mut faults);
    let subject = keep(subject, &mut faults).unwrap_or_default();
    let is_subject_in_doubt = !faults.is_empty();
    let rules = ByDirection::from_fn(|direction| {
        let rules = rules(&spec, direction, &mut faults).into_iter();
        rules
            .filter_map(|rule| {
                if is_subject_in_doubt {
                    without_grant(rule)
                } else {
                    Some(rule)
                }
            })
            .collect()
    });
    Ok(ClusterNetworkPolicy {
        name,
        uid,
        tier,
        priority,
        subject,
        rules,
        faults,
    })
}

/// What stands in for a policy of which only the name is known. It could have been any, so it denies everything.
pub fn unreadable(name: &ObjectName, uid: Uid, fault: FieldError) -> ClusterNetworkPolicy {
    ClusterNetworkPolicy {
        name: ObjectName::cluster_scoped(&name.name),
        uid,
        tier: ClusterTier::Admin,
        priority: None,
        subject: PodQuery::default(),
        rules: ByDirection::from_fn(|_| vec![deny_all(0, None)]),
        faults: vec![fault],
    }
}

fn keep<T>(result: Result<T, FieldError>, faults: &mut Vec<FieldError>) -> Option<T> {
    result.map_err(|fault| faults.push(fault)).ok()
}

fn tier(field: &Field<'_>) -> Result<ClusterTier, FieldError> {
    field.parse(|text| match text {
        "Admin" => Ok(ClusterTier::Admin),
        "Baseline" => Ok(ClusterTier::Baseline),
        _ => Err(format!("{text:?} is not Admin or Baseline")),
    })
}

fn priority(field: &Field<'_>) -> Result<u16, FieldError> {
    let number = field.integer()?.ok_or_else(|| field.error("is missing"))?;
    let priority = u16::try_from(number)
        .ok()
        .filter(|number| *number <= MAX_PRIORITY);
    priority.ok_or_else(|| field.error(format!("{number} is not from 0 to {MAX_PRIORITY}")))
}

fn action(rule: &Field<'_>) -> Result<Action, FieldError> {
    rule.get("action")?.parse(|text| match text {
        "Accept" => Ok(Action::Accept),
        "Deny" => Ok(Action::Deny),
        "Pass" => Ok(Action::Pass),
        "Allow" => Err("\"Allow\" is from v1alpha1; write Accept".into()),
        _ => Err(format!("{text:?} is not Accept, Deny or Pass")),
    })
}

fn peers_key(direction: Direction) -> &'static str {
    match direction {
        Direction::Ingress => "from",
        Direction::Egress => "to",
    }
}

fn rules(spec: &Field<'_>, direction: Direction, faults: &mut Vec<FieldError>) -> Vec<ClusterRule> {
    let Some(listed) = keep(spec.get(direction.name()).and_then(|list| list.items()), faults) else {
        return vec![deny_all(0, None)];
    };
    let listed = listed.iter().enumerate();
    listed
        .filter_map(|(index, field)| rule(index, field, direction, faults))
        .collect()
}

/// Returns `None` for an Accept that matches nothing because of a fault.
fn rule(
    index: usize,
    field: &Field<'_>,
    direction: Direction,
    faults: &mut Vec<FieldError>,
) -> Option<ClusterRule> {
    // A name that is no string changes no verdict, so only `rejections` reports it.
    let name = field.value()["name"].as_str().filter(|name| !name.is_empty());
    let Some(mut action) = keep(action(field), faults) else {
        return Some(deny_all(index, name));
    };
    let listed = field.get(peers_key(direction)).and_then(|list| some_items(&list));
    let listed = keep(listed, faults);
    let mut is_readable = listed.is_some();
    let mut has_unreadable_term = false;
    let mut peers: Vec<ClusterPeer> = Vec::new();
    for entry in listed.iter().flatten() {
        let mut terms = Vec::new();
        match keep(peers::peer(entry, direction, action, &mut terms), faults) {
            None => is_readable = false,
            Some(peer) if terms.is_empty() || action != Action::Accept => peers.push(peer),
            Some(_) => {}
        }
        has_unreadable_term |= !terms.is_empty();
        faults.append(&mut terms);
    }
    let Some((ports, named_ports)) = protocols::decode(field, faults).filter(|_| is_readable) else {
        return (action != Action::Accept).then(|| deny_all(index, name));
    };
    if has_unreadable_term && action == Action::Pass {
        action = Action::Deny;
    }
    Some(ClusterRule {
        index,
        name: name.map(Into::into),
        action,
        peers: Some(peers),
        ports,
        named_ports,
    })
}

/// Returns the rule for pods that the policy only may select.
fn without_grant(rule: ClusterRule) -> Option<ClusterRule> {
    (rule.action != Action::Accept).then_some(ClusterRule {
        action: Action::Deny,
        ..rule
    })
}

fn deny_all(index: usize, name: Option<&str>) -> ClusterRule {
    ClusterRule {
        index,
        name: name.map(Into::into),
        action: Action::Deny,
        peers: None,
        ports: Ports::Any,
        named_ports: Vec::new(),
    }
}

fn some_items<'a>(list: &Field<'a>) -> Result<Vec<Field<'a>>, FieldError> {
    let items = list.items()?;
    if items.is_empty() {
        return Err(list.error("needs at least one entry"));
    }
    Ok(items)
}

/// Returns the only field of a mapping, which must be one of `known`.
fn one_of<'a>(mapping: &Field<'a>, known: &[&str]) -> Result<(&'a str, Field<'a>), FieldError> {
    let mut entries = mapping.entries()?;
    entries.retain(|(_, field)| !field.is_absent());
    let known_here = known.join(", ");
    if let Some((_, field)) = entries.iter().find(|(key, _)| !known.contains(key)) {
        return Err(field.error(format!("unknown field; known here: {known_here}")));
    }
    let only = entries.pop().filter(|_| entries.is_empty());
    only.ok_or_else(|| mapping.error(format!("needs exactly one of: {known_here}")))
}
