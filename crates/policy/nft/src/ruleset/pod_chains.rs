//! Tracks which chains and sets each pod uses, so that a change to some pods builds and compares only
//! theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::policy::ByDirection;

use super::Ruleset;
use crate::state::TableState;

/// A pod's chain, with all else that it needs.
#[derive(Debug)]
pub(super) struct PodChain {
    pub name: String,
    /// The kernel has refused nothing that the chain needs.
    pub is_complete: bool,
    /// These are the names of chains and sets, its own among them. No chain is named like a set.
    pub needs: Box<[Arc<str>]>,
}

#[derive(Clone, Debug)]
pub(super) struct PodEntry {
    pub addresses: Box<[IpAddr]>,
    pub is_audited: bool,
    /// The pod has a chain for each direction in which it can be denied.
    pub chains: ByDirection<Option<Arc<PodChain>>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PodEntries(pub(super) BTreeMap<Uid, PodEntry>);

impl PodEntries {
    fn needs(&self) -> impl Iterator<Item = &Arc<str>> {
        let chains = self
            .0
            .values()
            .flat_map(|pod| pod.chains.iter())
            .flat_map(|(_, chain)| chain);
        chains.flat_map(|chain| &chain.needs)
    }
}

/// Counts the references from an installed table's pods to its chains and sets.
#[derive(Debug, Default)]
pub(crate) struct RefCounts {
    pods: PodEntries,
    /// This counts the pods' chains that need each chain and set.
    users: BTreeMap<Arc<str>, usize>,
}

impl From<PodEntries> for RefCounts {
    fn from(pods: PodEntries) -> Self {
        let mut ref_counts = Self::default();
        ref_counts.add(pods);
        ref_counts
    }
}

impl RefCounts {
    /// Replaces the `changed` pods with those of `ruleset`, which was built for them alone. Returns the part
    /// of the table that this concerns, first as it is `installed` and then as it should be.
    pub fn replace_pods(
        &mut self,
        changed: &BTreeSet<Uid>,
        ruleset: Ruleset,
        installed: &TableState,
    ) -> [TableState; 2] {
        let before = PodEntries(
            changed
                .iter()
                .filter_map(|uid| self.pods.0.remove_entry(uid))
                .collect(),
        );
        let wanted = TableState::from(&ruleset);
        self.add(ruleset.pods);
        let unused = before
            .needs()
            .filter(|name| self.release(name))
            .map(|name| &**name);

        let mut had = TableState::from(&Ruleset {
            sets: before.address_sets(),
            ..Ruleset::default()
        });
        for name in wanted
            .chains
            .keys()
            .chain(wanted.sets.keys())
            .map(String::as_str)
            .chain(unused)
        {
            copy_if_missing(name, &installed.chains, &mut had.chains);
            copy_if_missing(name, &installed.sets, &mut had.sets);
        }
        [had, wanted]
    }

    fn add(&mut self, pods: PodEntries) {
        for name in pods.needs() {
            *self.users.entry(name.clone()).or_default() += 1;
        }
        self.pods.0.extend(pods.0);
    }

    /// Drops one reference, and returns whether it was the last.
    fn release(&mut self, name: &str) -> bool {
        let Some(users) = self.users.get_mut(name) else {
            return false;
        };
        *users -= 1;
        *users == 0 && self.users.remove(name).is_some()
    }
}

fn copy_if_missing<T: Clone>(name: &str, from: &BTreeMap<String, T>, to: &mut BTreeMap<String, T>) {
    if let Some(object) = from.get(name) {
        to.entry(name.into()).or_insert_with(|| object.clone());
    }
}
