//! What the API server refuses in a policy whose meaning is clear all the same.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::FieldError;
use fairlead_model::address::parse_cidr;
use fairlead_model::policy::Direction;
use serde_json::Value;

use super::peers_key;
use crate::decode::field::Field;

/// Every list in the schema has this limit.
const MAX_ITEMS: usize = 25;
const MAX_RULE_NAME_LENGTH: usize = 100;
const MAX_CIDR_LENGTH: usize = 43;

/// Returns the violations of the CustomResourceDefinition that are not among a decoded policy's faults.
pub fn rejections(object: &Value) -> Vec<FieldError> {
    let mut found = Rejections::default();
    let Ok(spec) = Field::root(object).get("spec") else {
        return found.errors;
    };
    for direction in Direction::BOTH {
        for rule in found.list(&spec, direction.name()) {
            found.check_rule(&rule, direction);
        }
    }
    if found.needs_experimental_channel {
        found.errors.append(&mut found.in_experimental_channel);
    }
    found.errors
}

#[derive(Default)]
struct Rejections {
    errors: Vec<FieldError>,
    /// The standard channel accepts these.
    in_experimental_channel: Vec<FieldError>,
    needs_experimental_channel: bool,
}

impl Rejections {
    fn list<'a>(&mut self, parent: &Field<'a>, key: &str) -> Vec<Field<'a>> {
        let items = parent.get(key).and_then(|list| list.items()).unwrap_or_default();
        if items.len() > MAX_ITEMS {
            let cause = format!("has {} entries, and may have {MAX_ITEMS} at most", items.len());
            self.errors.push(parent.error_at(key, cause));
        }
        items
    }

    /// Returns the strings of a list that may have no duplicates.
    fn set<'a>(&mut self, parent: &Field<'a>, key: &str) -> Vec<(&'a str, Field<'a>)> {
        let items = self.list(parent, key).into_iter();
        let items: Vec<_> = items
            .filter_map(|item| Some((item.value().as_str()?, item)))
            .collect();
        let mut seen = BTreeSet::new();
        for (text, item) in &items {
            if !seen.insert(text) {
                self.errors.push(item.error(format!("{text:?} is listed twice")));
            }
        }
        items
    }

    fn check_rule(&mut self, rule: &Field<'_>, direction: Direction) {
        match rule.get("name").map(|name| name.text()) {
            Ok(Ok(Some(name))) if name.chars().count() > MAX_RULE_NAME_LENGTH => {
                let cause = format!("may have {MAX_RULE_NAME_LENGTH} characters at most");
                self.errors.push(rule.error_at("name", cause));
            }
            Ok(Err(error)) => self.errors.push(error),
            _ => {}
        }
        let has = |field: &Field<'_>, key: &str| !field.value()[key].is_null();
        let mut has_peer_without_ports = false;
        for peer in self.list(rule, peers_key(direction)) {
            for (text, cidr) in self.set(&peer, "networks") {
                self.errors
                    .extend(lenient_cidr(text).map(|cause| cidr.error(cause)));
            }
            self.set(&peer, "domainNames");
            let is_experimental = has(&peer, "nodes") || has(&peer, "domainNames");
            self.needs_experimental_channel |= is_experimental;
            has_peer_without_ports |= is_experimental || has(&peer, "networks");
        }
        for entry in self.list(rule, "protocols") {
            if has_peer_without_ports && has(&entry, "destinationNamedPort") {
                let cause = "a rule with networks, nodes or domainNames may have no named port";
                self.in_experimental_channel.push(entry.error(cause));
            }
        }
    }
}

/// The decoder reads leading zeros and IPv4-mapped addresses, which `isCIDR` refuses. Both accept host bits.
fn lenient_cidr(text: &str) -> Option<String> {
    let cidr = parse_cidr(text).ok()?;
    let (address, length) = text.split_once('/')?;
    let address = address.parse::<IpAddr>().ok();
    let is_strict = text.len() <= MAX_CIDR_LENGTH
        && address.is_some_and(|address| address == address.to_canonical())
        && length == cidr.prefix_len().to_string();
    (!is_strict).then(|| format!("{text:?} is not a strict CIDR; write {cidr}"))
}
