//! Decides which conflist of ours the runtime's configuration directory should hold.
//!
//! A runtime takes the first `.conf`, `.conflist` or `.json` file by name. Ours goes ahead of the
//! node's real one, and mirrors it. Other tools do the same to whatever they find first, and two that
//! mirror each other never end, so ours goes behind those and lets them wrap it.

mod mirror;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde_json::Value;

pub use self::mirror::Settings;
use self::mirror::{MirrorError, is_our_plugin};
use crate::SOURCE_KEY;

/// Every file with this suffix counts as ours.
const SUFFIX: &str = ".fairlead.conflist";
/// This sorts just behind `00-multus.conf`, and ahead of the names that network plugins use.
const USUAL_STEM: &str = "00-policy";
const EARLIER_STEMS: [&str; 3] = ["00-0", "0+", "!"];

/// The files that a runtime would consider, by name, each with its content or why it has none.
pub type ConfigDir = BTreeMap<String, Result<Value, Arc<io::Error>>>;

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The write comes before the removals, so that the directory always has a conflist of ours.
    pub write: Option<(String, Value)>,
    pub remove: Vec<String>,
    /// Why new pods may still not go through an up-to-date conflist of ours.
    pub problem: Option<Problem>,
    /// The real file is gone and nothing has got ahead of ours. It may be back in a moment, so wait.
    pub source_vanished: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("there is no network configuration to chain to")]
    NoNetwork,
    #[error("{file} cannot be mirrored: {cause}")]
    Unusable { file: String, cause: String },
    #[error("{file} comes first and does not use {ours}; restart Multus, or make that its default network")]
    Bypassed { file: String, ours: String },
}

pub fn is_candidate(name: &str) -> bool {
    [".conf", ".conflist", ".json"]
        .iter()
        .any(|extension| name.ends_with(extension))
}

pub fn is_ours(name: &str) -> bool {
    name.ends_with(SUFFIX)
}

pub fn plan(dir: &ConfigDir, settings: &Settings) -> Plan {
    let ours: Vec<_> = dir.keys().filter(|name| is_ours(name)).cloned().collect();
    let current = ours
        .first()
        .and_then(|name| Some((name, dir[name].as_ref().ok()?)));
    let mut others = dir.iter().filter(|(name, _)| !is_ours(name)).peekable();
    let wrappers: Vec<_> =
        std::iter::from_fn(|| others.next_if(|(_, content)| content.as_ref().is_ok_and(is_wrapper)))
            .collect();
    let real = others.next();
    let source_vanished = current.is_some_and(|(name, content)| {
        mirror::source(content).is_some_and(|source| !dir.contains_key(source))
            && real.is_none_or(|(real, _)| name < real)
    });
    let give_up = |problem, remove| Plan {
        write: None,
        remove,
        problem: Some(problem),
        source_vanished,
    };

    let Some((file, content)) = real else {
        return give_up(Problem::NoNetwork, ours.clone());
    };
    let unusable = |cause: &dyn ToString| Problem::Unusable {
        file: file.clone(),
        cause: cause.to_string(),
    };
    let content = match content {
        Ok(content) => content,
        // The file is most likely half written, so the last good mirror stays.
        Err(cause) => return give_up(unusable(cause), Vec::new()),
    };
    let wanted = match mirror::build(file, content, settings, current.map(|(_, content)| content)) {
        Ok(wanted) => wanted,
        Err(cause) => return give_up(unusable(&cause), Vec::new()),
    };
    // IPAM's reply already waits for the rules, so our conflist stays only for tools that build on it.
    if wrappers.is_empty() && mirror::adds_nothing(&wanted, settings) {
        return Plan {
            remove: ours.clone(),
            source_vanished,
            ..Plan::default()
        };
    }
    let Some(name) = name_between(wrappers.last().map(|(name, _)| name.as_str()), file, &ours) else {
        return give_up(unusable(&MirrorError::NoFileName), Vec::new());
    };
    let bypassing = wrappers
        .first()
        .filter(|(_, content)| !content.as_ref().is_ok_and(uses_ours));
    let in_place = matches!(dir.get(&name), Some(Ok(found)) if *found == wanted);
    Plan {
        remove: ours.iter().filter(|other| **other != name).cloned().collect(),
        problem: bypassing.map(|(file, _)| Problem::Bypassed {
            file: (*file).clone(),
            ours: name.clone(),
        }),
        write: (!in_place).then_some((name, wanted)),
        source_vanished,
    }
}

/// A name that we already have is kept if it will do, since a wrapper may refer to it.
fn name_between(after: Option<&str>, before: &str, present: &[String]) -> Option<String> {
    let stems = [USUAL_STEM].into_iter().chain(after).chain(EARLIER_STEMS);
    (present
        .iter()
        .cloned()
        .chain(stems.map(|stem| format!("{stem}{SUFFIX}"))))
    .find(|name| after.is_none_or(|after| after < name.as_str()) && name.as_str() < before)
}

/// Multus counts even before it uses ours: when it next starts, it takes the first file but its own.
fn is_wrapper(config: &Value) -> bool {
    let is_multus = |value: &Value| matches!(value["type"].as_str(), Some("multus" | "multus-shim"));
    uses_ours(config) || anywhere(config, &is_multus)
}

/// Whether it holds a copy of our conflist, or its path.
pub fn uses_ours(config: &Value) -> bool {
    anywhere(config, &|value| {
        value.as_str().is_some_and(is_ours) || is_our_plugin(value) && value.get(SOURCE_KEY).is_some()
    })
}

/// Whether it runs our plugin, be that through our conflist or chained by hand.
pub fn calls_our_plugin(config: &Value) -> bool {
    uses_ours(config) || anywhere(config, &is_our_plugin)
}

/// Whether a network in it has `"ipam": {"type": "fairlead"}`.
pub fn takes_our_addresses(config: &Value) -> bool {
    anywhere(config, &|value| is_our_plugin(&value["ipam"]))
}

/// Multus does not name its delegates.
pub fn may_call_our_plugin(config: &Value) -> bool {
    is_wrapper(config) || calls_our_plugin(config)
}

fn anywhere(value: &Value, test: &dyn Fn(&Value) -> bool) -> bool {
    test(value)
        || match value {
            Value::Array(items) => items.iter().any(|item| anywhere(item, test)),
            Value::Object(fields) => fields.values().any(|field| anywhere(field, test)),
            _ => false,
        }
}
