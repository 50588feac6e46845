//! Replaces sets and chains that are in use, when one batch cannot.
//!
//! The kernel can neither rename a set nor change its definition, and a large set or chain takes several
//! batches to refill. So the table first switches to copies under other names. Nothing then refers to the
//! old objects, and they can be deleted, built anew and switched back to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::state::{ChainState, Element, Expression, SetState, TableState, Value, Verdict};
use crate::uapi::{NFTA_DYNSET_SET_NAME, NFTA_LOOKUP_SET};

const SUFFIX: &str = "_copy";

/// Returns `want` with new names for the `replaced` objects, and for all that lead to them from the base
/// chains. Copies that an interrupted change has left in `have` may be in use, so their names are avoided.
pub(crate) fn with_copies<'a>(
    have: &TableState,
    want: &'a TableState,
    replaced: impl IntoIterator<Item = &'a str>,
) -> TableState {
    let is_free = |suffix: &String| !have.names().any(|name| name.ends_with(suffix));
    let suffix = (0_u64..)
        .map(|number| format!("{SUFFIX}{number}"))
        .find(is_free)
        .unwrap_or_default();

    let users = users(want);
    let mut copied = BTreeSet::new();
    let mut pending = Vec::from_iter(replaced);
    while let Some(name) = pending.pop() {
        if copied.insert(name) {
            let users = users.get(name).into_iter().flatten();
            pending.extend(users.filter(|user| !want.is_base_chain(user)));
        }
    }

    let rename = |name: &str| match copied.contains(name) {
        true => format!("{name}{suffix}"),
        false => name.to_owned(),
    };
    let sets = want.sets.iter().map(|(name, set)| {
        let is_changed = set.is_map() && copied.contains(&**name);
        let set = if is_changed {
            renamed_map(set, rename)
        } else {
            set.clone()
        };
        (rename(name), set)
    });
    let chains = want.chains.iter().map(|(name, chain)| {
        let is_changed = chain.base.is_some() || copied.contains(&**name);
        let chain = if is_changed {
            renamed_chain(chain, rename)
        } else {
            chain.clone()
        };
        (rename(name), chain)
    });
    TableState {
        flags: want.flags,
        sets: sets.collect(),
        chains: chains.collect(),
    }
}

/// Returns the name of the object of which this is a copy. Any other name is returned as it is.
pub(crate) fn original_name(name: &str) -> &str {
    name.rsplit_once(SUFFIX).map_or(name, |(original, _)| original)
}

/// Returns the chains and maps that refer to each object.
fn users(state: &TableState) -> BTreeMap<String, BTreeSet<&str>> {
    let mut users = BTreeMap::<_, BTreeSet<_>>::new();
    for (user, set) in state.sets.iter().filter(|(_, set)| set.is_map()) {
        let targets = set
            .elements
            .iter()
            .filter_map(|element| element.verdict.as_ref()?.chain.clone());
        for name in targets {
            users.entry(name).or_default().insert(&**user);
        }
    }
    for (user, chain) in &state.chains {
        for mut expression in chain.rules.iter().flat_map(|rule| rule.expressions()) {
            visit_names(&mut expression, |name| {
                users.entry(name.clone()).or_default().insert(&**user);
            });
        }
    }
    users
}

fn renamed_map(map: &SetState, rename: impl Fn(&str) -> String) -> SetState {
    let elements = map.elements.iter().cloned().map(|mut element: Element| {
        if let Some(chain) = element
            .verdict
            .as_mut()
            .and_then(|verdict| verdict.chain.as_mut())
        {
            *chain = rename(chain);
        }
        element
    });
    SetState {
        definition: map.definition,
        elements: Arc::new(elements.collect()),
    }
}

fn renamed_chain(chain: &ChainState, rename: impl Fn(&str) -> String) -> ChainState {
    let rules = chain.rules.iter().map(|rule| {
        let mut expressions = rule.expressions();
        for expression in &mut expressions {
            visit_names(expression, |name| *name = rename(name));
        }
        expressions.into_iter().collect()
    });
    ChainState {
        base: chain.base.clone(),
        rules: Arc::new(rules.collect()),
    }
}

/// Calls `visit` with the name of each set and chain that the expression refers to.
fn visit_names(expression: &mut Expression, mut visit: impl FnMut(&mut String)) {
    for (attribute, value) in &mut expression.attributes {
        match (&*expression.name, *attribute, value) {
            (
                ..,
                Value::Verdict(Verdict {
                    chain: Some(name), ..
                }),
            ) => visit(name),
            ("lookup", NFTA_LOOKUP_SET, Value::Plain(text))
            | ("dynset", NFTA_DYNSET_SET_NAME, Value::Plain(text)) => {
                let mut name = String::from_utf8_lossy(text).trim_end_matches('\0').to_owned();
                visit(&mut name);
                *text = name.bytes().chain([0]).collect();
            }
            _ => {}
        }
    }
}
