//! A rule's `protocols`.

use std::ops::RangeInclusive;

use fairlead_model::FieldError;
use fairlead_model::ports::{Ports, Protocol};

use super::{keep, one_of, some_items};
use crate::decode::field::Field;
use crate::decode::policy::port_number;

/// Returns the numbered and the named ports, or `None` if an entry cannot be read.
pub(super) fn decode(rule: &Field<'_>, faults: &mut Vec<FieldError>) -> Option<(Ports, Vec<Box<str>>)> {
    let entries = keep(entries(rule), faults)?;
    let mut ports = if entries.is_empty() {
        Ports::Any
    } else {
        Ports::NONE
    };
    let mut names = Vec::new();
    let earlier_faults = faults.len();
    for entry in &entries {
        keep(add(entry, &mut ports, &mut names), faults);
    }
    (faults.len() == earlier_faults).then_some((ports, names))
}

fn entries<'a>(rule: &Field<'a>) -> Result<Vec<Field<'a>>, FieldError> {
    let ports = rule.get("ports")?;
    if !ports.is_absent() {
        return Err(ports.error(
            "is from v1alpha1, and an API server that drops it applies the rule to every port; write protocols",
        ));
    }
    let list = rule.get("protocols")?;
    if list.is_absent() {
        return Ok(Vec::new());
    }
    some_items(&list)
}

fn add(entry: &Field<'_>, ports: &mut Ports, names: &mut Vec<Box<str>>) -> Result<(), FieldError> {
    let (key, field) = one_of(entry, &["tcp", "udp", "sctp", "destinationNamedPort"])?;
    let protocol = match key {
        "tcp" => Protocol::Tcp,
        "udp" => Protocol::Udp,
        "sctp" => Protocol::Sctp,
        _ => {
            // The API server accepts an empty name. No port has it, but it marks a DNS pod's unnamed ones.
            names.extend(field.text()?.filter(|name| !name.is_empty()).map(Into::into));
            return Ok(());
        }
    };
    let (_, port) = one_of(&field, &["destinationPort"])?;
    ports.insert(protocol, range(&port)?);
    Ok(())
}

fn range(port: &Field<'_>) -> Result<RangeInclusive<u16>, FieldError> {
    let number = |field: &Field<'_>| port_number(field)?.ok_or_else(|| field.error("is missing"));
    let (key, field) = one_of(port, &["number", "range"])?;
    if key == "number" {
        return number(&field).map(|number| number..=number);
    }
    let start = number(&field.get("start")?)?;
    let end = number(&field.get("end")?)?;
    if start >= end {
        return Err(field.error(format!("start {start} must be less than end {end}")));
    }
    Ok(start..=end)
}
