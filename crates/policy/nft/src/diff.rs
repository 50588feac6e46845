//! Computes the operations that turn one table state into another, in an order that the kernel accepts.

use std::fmt;

use crate::packed::PackedRule;
use crate::state::{BaseChain, Element, SetDefinition, SetState, TableState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Operation<'a> {
    AddTable,
    DeleteTable,
    AddChain(&'a str, Option<&'a BaseChain>),
    FlushChain(&'a str),
    DeleteChain(&'a str),
    AddRule(&'a str, &'a PackedRule),
    AddSet(&'a str, SetDefinition),
    FlushSet(&'a str),
    DeleteSet(&'a str),
    AddElements(&'a str, Vec<&'a Element>),
    DeleteElements(&'a str, Vec<&'a Element>),
}

impl<'a> Operation<'a> {
    /// Returns the chain or set that the operation adds to.
    pub fn adds_to(&self) -> Option<&'a str> {
        match self {
            Self::AddChain(name, _)
            | Self::AddRule(name, _)
            | Self::AddSet(name, _)
            | Self::AddElements(name, _) => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddTable => f.write_str("add the nftables table"),
            Self::DeleteTable => f.write_str("replace the nftables table"),
            Self::AddChain(name, _) => write!(f, "add the nftables chain {name}"),
            Self::AddRule(name, _) => write!(f, "add a rule to the nftables chain {name}"),
            Self::FlushChain(name) | Self::DeleteChain(name) => write!(f, "clear the nftables chain {name}"),
            Self::AddSet(name, _) | Self::AddElements(name, _) => write!(f, "fill the nftables set {name}"),
            Self::FlushSet(name) | Self::DeleteSet(name) | Self::DeleteElements(name, _) => {
                write!(f, "remove from the nftables set {name}")
            }
        }
    }
}

/// Edits only what differs, unless the kernel cannot change that in place.
pub(crate) fn difference<'a>(have: &'a TableState, want: &'a TableState) -> Vec<Operation<'a>> {
    let same_chains = want
        .chains
        .iter()
        .all(|(name, chain)| have.chains.get(name).is_none_or(|old| old.base == chain.base));
    let same_sets = want.sets.iter().all(|(name, set)| {
        have.sets
            .get(name)
            .is_none_or(|old| old.definition == set.definition)
    });
    if have.flags == want.flags && same_chains && same_sets {
        edits(Some(have), want)
    } else {
        replacement(want)
    }
}

/// Replaces the table, whatever is there. It happens within one batch, so no packet sees the gap.
pub(crate) fn replacement(want: &TableState) -> Vec<Operation<'_>> {
    [
        vec![Operation::AddTable, Operation::DeleteTable, Operation::AddTable],
        edits(None, want),
    ]
    .concat()
}

/// Returns the edits. The caller must know that no chain's hook and no set's definition differs.
pub(crate) fn edits<'a>(have: Option<&'a TableState>, want: &'a TableState) -> Vec<Operation<'a>> {
    let old_chain = |name| have?.chains.get(name);
    let old_set = |name| have?.sets.get(name);
    let new_chains = want.chains.iter().filter(|(name, _)| old_chain(*name).is_none());
    let mut operations: Vec<_> = new_chains
        .map(|(name, chain)| Operation::AddChain(name, chain.base.as_ref()))
        .collect();
    for (name, set) in &want.sets {
        edit_set(name, old_set(name), set, &mut operations);
    }
    for (name, chain) in &want.chains {
        match old_chain(name) {
            Some(old) if old.rules == chain.rules => continue,
            Some(_) => operations.push(Operation::FlushChain(name)),
            None => {}
        }
        operations.extend(chain.rules.iter().map(|rule| Operation::AddRule(name, rule)));
    }

    // Rules refer to sets, and maps refer to chains, which fixes the order of deletion.
    let stale_chains = || {
        have.into_iter()
            .flat_map(|have| have.chains.keys())
            .filter(|name| !want.chains.contains_key(*name))
    };
    let stale_sets = have
        .into_iter()
        .flat_map(|have| have.sets.keys())
        .filter(|name| !want.sets.contains_key(*name));
    operations.extend(stale_chains().map(|name| Operation::FlushChain(name)));
    operations.extend(stale_sets.map(|name| Operation::DeleteSet(name)));
    operations.extend(stale_chains().map(|name| Operation::DeleteChain(name)));
    operations
}

fn edit_set<'a>(
    name: &'a str,
    old: Option<&'a SetState>,
    set: &'a SetState,
    operations: &mut Vec<Operation<'a>>,
) {
    let added: Vec<_> = match old {
        Some(old) if old.elements == set.elements => return,
        // The two ends of an interval cannot be changed apart.
        Some(old) if set.definition.flags & SetDefinition::INTERVAL == 0 => {
            let removed: Vec<_> = old.elements.difference(&set.elements).collect();
            if !removed.is_empty() {
                operations.push(Operation::DeleteElements(name, removed));
            }
            set.elements.difference(&old.elements).collect()
        }
        _ => {
            operations.push(if old.is_some() {
                Operation::FlushSet(name)
            } else {
                Operation::AddSet(name, set.definition)
            });
            // Where one interval ends and the next begins, the end must come first.
            let mut elements: Vec<_> = set.elements.iter().collect();
            elements.sort_by_key(|element| (&element.key, std::cmp::Reverse(element.flags)));
            elements
        }
    };
    if !added.is_empty() {
        operations.push(Operation::AddElements(name, added));
    }
}
