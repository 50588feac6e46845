//! Orders a change to the table, and divides it into batches of a bounded size.
//!
//! While any program listens for nftables changes, as the agent does, the kernel holds 8 KiB for each rule
//! and element of a batch until the batch ends. So a large change takes several batches. Its [`Phase`]s come
//! in an order in which no packet passes that both the old and the new table deny.

use fairlead_model::plan::Action;

use crate::diff::{self, Operation};
use crate::loopback::DISPATCH_MAP;
use crate::peer_sets::action_of;
use crate::state::TableState;

/// A batch adds or deletes at most this many objects, for which the kernel holds 32 MiB.
pub(crate) const MAX_OBJECTS: usize = 4000;
/// The number is even, so that the two ends of an interval stay together.
const ELEMENTS_PER_OPERATION: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Sets and chains that nothing refers to yet are filled.
    Prepare,
    /// Members leave the sets of Accept and Pass rules, and join those of Deny rules.
    Revoke,
    /// All else that packets can meet changes in one batch.
    Switch,
    /// This is the reverse of `Revoke`.
    Grant,
    /// Sets and chains that nothing refers to any more are deleted.
    CleanUp,
}

/// The edits between two states that are [`diff::is_editable`], in the order of their phases.
pub(crate) struct Change<'a> {
    have: &'a TableState,
    operations: Vec<(Phase, Operation<'a>)>,
}

#[derive(Default)]
pub(crate) struct Batch<'a> {
    pub operations: Vec<Operation<'a>>,
    /// An earlier batch may have put the new sets and chains to use.
    pub follows_switch: bool,
}

impl<'a> Change<'a> {
    pub fn new(have: &'a TableState, want: &'a TableState) -> Self {
        let mut operations: Vec<_> = diff::edits(Some(have), want)
            .into_iter()
            .map(|operation| (phase(&operation, have, want), operation))
            .collect();
        operations.sort_by_key(|(phase, _)| *phase);
        Self { have, operations }
    }

    /// Returns the operations that must share a batch.
    pub fn switch(&self) -> impl Iterator<Item = &Operation<'a>> {
        let switch = self
            .operations
            .iter()
            .filter(|(phase, _)| *phase == Phase::Switch);
        switch.map(|(_, operation)| operation)
    }

    pub fn switch_fits(&self) -> bool {
        objects(self.switch(), self.have) <= MAX_OBJECTS
    }

    /// Returns the change as one operation for each member of a peer set, if it is nothing else. More members
    /// than fit a batch are faster to commit.
    pub fn by_member(&self) -> Option<Vec<Operation<'a>>> {
        let mut members = Vec::new();
        for (_, operation) in &self.operations {
            let (set, elements) = operation.elements()?;
            if action_of(set).is_none() || members.len() + elements.len() > MAX_OBJECTS {
                return None;
            }
            members.extend(divide_elements(operation, 1));
        }
        Some(members)
    }

    /// Only the switch, or one list of elements, can make a batch exceed `max_objects`.
    pub fn batches(self, max_objects: usize) -> Vec<Batch<'a>> {
        let mut batches = Batches::new(self.have, max_objects);
        let mut all = self.operations.iter();
        let removes_base_chain = all.any(|(_, operation)| deletes_base_chain(operation, self.have));
        let mut operations = self.operations.into_iter().peekable();
        while let Some((_, operation)) = operations.next_if(|(phase, _)| *phase < Phase::Switch) {
            batches.push_divided(operation);
        }
        let switch = std::iter::from_fn(|| operations.next_if(|(phase, _)| *phase == Phase::Switch));
        batches.push(switch.map(|(_, operation)| operation).collect());
        batches.follows_switch = true;
        if removes_base_chain {
            batches.end_batch();
        }
        for (_, operation) in operations {
            batches.push_divided(operation);
        }
        batches.list
    }
}

/// Divides operations that need not take effect together.
pub(crate) fn divide<'a>(operations: Vec<Operation<'a>>, have: &'a TableState) -> Vec<Batch<'a>> {
    let mut batches = Batches::new(have, MAX_OBJECTS);
    for operation in operations {
        batches.push_divided(operation);
    }
    batches.list
}

/// Counts the objects that the kernel announces for these operations. It announces no element of a set that
/// is deleted.
pub(crate) fn objects<'a, 'b: 'a>(
    operations: impl IntoIterator<Item = &'a Operation<'b>>,
    have: &TableState,
) -> usize {
    let count = |operation: &Operation<'_>| match operation {
        Operation::AddElements(_, elements) | Operation::DeleteElements(_, elements) => elements.len(),
        Operation::FlushSet(name) => have.sets.get(*name).map_or(0, |set| set.elements.len()),
        Operation::FlushChain(name) => have.chains.get(*name).map_or(0, |chain| chain.rules.len()),
        Operation::DeleteFirstRules(_, count) => *count,
        Operation::DeleteTable => {
            let chains = have.chains.values().map(|chain| 1 + chain.rules.len());
            1 + have.sets.len() + chains.sum::<usize>()
        }
        _ => 1,
    };
    operations.into_iter().map(count).sum()
}

/// Returns the batch that must come before the table is deleted; see [`deletes_base_chain`].
pub(crate) fn flush_base_chains(have: &TableState) -> Vec<Operation<'_>> {
    let chains = have.chains.iter();
    let in_use = chains.filter(|(_, chain)| chain.base.is_some() && !chain.rules.is_empty());
    in_use.map(|(name, _)| Operation::FlushChain(name)).collect()
}

/// A deleted base chain runs its old rules until late in the commit, when the maps deleted with it are already
/// empty. It would drop allowed packets meanwhile, so an earlier batch flushes it.
fn deletes_base_chain(operation: &Operation<'_>, have: &TableState) -> bool {
    matches!(operation, Operation::DeleteChain(name) if have.is_base_chain(name))
}

fn phase(operation: &Operation<'_>, have: &TableState, want: &TableState) -> Phase {
    if deletes_base_chain(operation, have) {
        return Phase::CleanUp;
    }
    let name = operation.object().unwrap_or_default();
    if have.is_base_chain(name) || want.is_base_chain(name) {
        return Phase::Switch;
    }
    // Only the agent's own messages meet that map.
    if !have.has(name) || (name == DISPATCH_MAP && want.has(name)) {
        return Phase::Prepare;
    }
    if !want.has(name) {
        return Phase::CleanUp;
    }
    match (operation, action_of(name)) {
        (Operation::DeleteElements(..), Some(Action::Accept | Action::Pass))
        | (Operation::AddElements(..), Some(Action::Deny)) => Phase::Revoke,
        (Operation::AddElements(..), Some(Action::Accept | Action::Pass))
        | (Operation::DeleteElements(..), Some(Action::Deny)) => Phase::Grant,
        _ => Phase::Switch,
    }
}

fn divide_elements<'a>(operation: &Operation<'a>, most: usize) -> Vec<Operation<'a>> {
    let (part, set, elements): (fn(_, _) -> _, _, _) = match operation {
        Operation::AddElements(set, elements) => (Operation::AddElements, *set, elements),
        Operation::DeleteElements(set, elements) => (Operation::DeleteElements, *set, elements),
        other => return vec![other.clone()],
    };
    elements
        .chunks(most)
        .map(|elements| part(set, elements.to_vec()))
        .collect()
}

struct Batches<'a> {
    have: &'a TableState,
    max_objects: usize,
    list: Vec<Batch<'a>>,
    /// The last batch has room for this many more objects.
    room: usize,
    follows_switch: bool,
}

impl<'a> Batches<'a> {
    fn new(have: &'a TableState, max_objects: usize) -> Self {
        Self {
            have,
            max_objects,
            list: Vec::new(),
            room: 0,
            follows_switch: false,
        }
    }

    fn end_batch(&mut self) {
        self.room = 0;
    }

    fn push(&mut self, operations: Vec<Operation<'a>>) {
        let objects = objects(&operations, self.have);
        self.push_counted(operations, objects);
    }

    fn push_divided(&mut self, operation: Operation<'a>) {
        let Operation::FlushChain(chain) = operation else {
            for part in divide_elements(&operation, ELEMENTS_PER_OPERATION) {
                self.push(vec![part]);
            }
            return;
        };
        let mut rules = objects([&operation], self.have);
        while rules > self.max_objects {
            self.push(vec![Operation::DeleteFirstRules(chain, self.max_objects)]);
            rules -= self.max_objects;
        }
        self.push_counted(vec![operation], rules);
    }

    fn push_counted(&mut self, operations: Vec<Operation<'a>>, objects: usize) {
        if operations.is_empty() {
            return;
        }
        match self.list.last_mut().filter(|_| objects.max(1) <= self.room) {
            Some(last) => last.operations.extend(operations),
            None => {
                self.room = self.max_objects;
                self.list.push(Batch {
                    operations,
                    follows_switch: self.follows_switch,
                });
            }
        }
        self.room = self.room.saturating_sub(objects);
    }
}
