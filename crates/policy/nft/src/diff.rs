//! Computes the operations that turn one table state into another, in an order that the kernel accepts.

use std::fmt;
use std::sync::Arc;

use crate::packed::PackedRule;
use crate::state::{BaseChain, ChainState, Element, SetDefinition, SetState, TableState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Operation<'a> {
    AddTable,
    DeleteTable,
    AddChain(&'a str, Option<&'a BaseChain>),
    FlushChain(&'a str),
    /// A batch may have only one of these for a chain.
    DeleteFirstRules(&'a str, usize),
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

    /// Returns the chain or set that the operation changes.
    pub fn object(&self) -> Option<&'a str> {
        match self {
            Self::FlushChain(name)
            | Self::DeleteFirstRules(name, _)
            | Self::DeleteChain(name)
            | Self::FlushSet(name)
            | Self::DeleteSet(name)
            | Self::DeleteElements(name, _) => Some(name),
            _ => self.adds_to(),
        }
    }

    /// Returns the set, and the elements that the operation adds to it or deletes.
    pub fn elements(&self) -> Option<(&'a str, &[&'a Element])> {
        match self {
            Self::AddElements(set, elements) | Self::DeleteElements(set, elements) => Some((set, elements)),
            _ => None,
        }
    }

    /// Does to `state` what the kernel does to its table.
    pub fn apply_to(&self, state: &mut TableState) {
        let name = self.object().unwrap_or_default();
        match (self, state.chains.get_mut(name), state.sets.get_mut(name)) {
            (Self::AddTable, ..) => _ = state.flags.get_or_insert(0),
            (Self::DeleteTable, ..) => *state = TableState::default(),
            (Self::AddChain(_, base), ..) => {
                let chain = ChainState {
                    base: base.cloned(),
                    rules: Arc::default(),
                };
                state.chains.insert(name.into(), chain);
            }
            (Self::AddRule(_, rule), Some(chain), _) => Arc::make_mut(&mut chain.rules).push((*rule).clone()),
            (Self::FlushChain(_), Some(chain), _) => chain.rules = Arc::default(),
            (Self::DeleteFirstRules(_, count), Some(chain), _) => {
                chain.rules = Arc::new(chain.rules.iter().skip(*count).cloned().collect());
            }
            (Self::DeleteChain(_), ..) => _ = state.chains.remove(name),
            (Self::AddSet(_, definition), ..) => {
                let set = SetState {
                    definition: *definition,
                    elements: Arc::default(),
                };
                state.sets.insert(name.into(), set);
            }
            (Self::AddElements(_, elements), _, Some(set)) => {
                Arc::make_mut(&mut set.elements).extend(elements.iter().copied().cloned());
            }
            (Self::DeleteElements(_, elements), _, Some(set)) => {
                for element in elements {
                    Arc::make_mut(&mut set.elements).remove(*element);
                }
            }
            (Self::FlushSet(_), _, Some(set)) => set.elements = Arc::default(),
            (Self::DeleteSet(_), ..) => _ = state.sets.remove(name),
            _ => {}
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
            Self::FlushChain(name) | Self::DeleteFirstRules(name, _) | Self::DeleteChain(name) => {
                write!(f, "clear the nftables chain {name}")
            }
            Self::AddSet(name, _) | Self::AddElements(name, _) => write!(f, "fill the nftables set {name}"),
            Self::FlushSet(name) | Self::DeleteSet(name) | Self::DeleteElements(name, _) => {
                write!(f, "remove from the nftables set {name}")
            }
        }
    }
}

/// Returns whether the kernel can make the change in place.
pub(crate) fn is_editable(have: &TableState, want: &TableState) -> bool {
    have.flags == want.flags && redefined(have, want).next().is_none()
}

/// Returns the chains whose hook differs, and the sets whose definition does.
pub(crate) fn redefined<'a>(have: &'a TableState, want: &'a TableState) -> impl Iterator<Item = &'a str> {
    let chains = want.chains.iter();
    let chains =
        chains.filter(|(name, chain)| have.chains.get(*name).is_some_and(|old| old.base != chain.base));
    let sets = want.sets.iter().filter(|(name, set)| {
        have.sets
            .get(*name)
            .is_some_and(|old| old.definition != set.definition)
    });
    let names = chains.map(|(name, _)| name).chain(sets.map(|(name, _)| name));
    names.map(String::as_str)
}

/// Edits only what differs, unless the kernel cannot change that in place.
pub(crate) fn difference<'a>(have: &'a TableState, want: &'a TableState) -> Vec<Operation<'a>> {
    if is_editable(have, want) {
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

/// Returns the edits. The caller must know that the table [`is_editable`].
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
    let old_sets = have.into_iter().flat_map(|have| &have.sets);
    operations.extend(stale_chains().map(|name| Operation::FlushChain(name)));
    for (name, set) in old_sets.filter(|(name, _)| !want.sets.contains_key(*name)) {
        // Older kernels keep a deleted map's references to chains until after the batch.
        if set.is_map() && !set.elements.is_empty() {
            operations.push(Operation::DeleteElements(name, set.elements.iter().collect()));
        }
        operations.push(Operation::DeleteSet(name));
    }
    operations.extend(stale_chains().map(|name| Operation::DeleteChain(name)));
    operations
}

/// Returns the operations that finish loading the objects of `want`. `have` has a first part of each, or
/// nothing of it.
pub(crate) fn remainder<'a>(have: &TableState, want: &'a TableState) -> Vec<Operation<'a>> {
    let new_chains = want.chains.keys().filter(|name| !have.has(name));
    let mut operations: Vec<_> = new_chains.map(|name| Operation::AddChain(name, None)).collect();
    for (name, set) in &want.sets {
        let loaded = have.sets.get(name).map(|old| &old.elements);
        if loaded.is_none() {
            operations.push(Operation::AddSet(name, set.definition));
        }
        let is_missing = |element: &&Element| loaded.is_none_or(|loaded| !loaded.contains(*element));
        if loaded.map_or(0, |loaded| loaded.len()) < set.elements.len() {
            let missing = in_loading_order(set.elements.iter().filter(is_missing));
            operations.push(Operation::AddElements(name, missing));
        }
    }
    for (name, chain) in &want.chains {
        let loaded = have.chains.get(name).map_or(0, |old| old.rules.len());
        operations.extend(
            chain
                .rules
                .iter()
                .skip(loaded)
                .map(|rule| Operation::AddRule(name, rule)),
        );
    }
    operations
}

/// Where one interval ends and the next begins, the end must come first.
fn in_loading_order<'a>(elements: impl Iterator<Item = &'a Element>) -> Vec<&'a Element> {
    let mut elements: Vec<_> = elements.collect();
    elements.sort_by_key(|element| (&element.key, std::cmp::Reverse(element.flags)));
    elements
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
            in_loading_order(set.elements.iter())
        }
    };
    if !added.is_empty() {
        operations.push(Operation::AddElements(name, added));
    }
}
