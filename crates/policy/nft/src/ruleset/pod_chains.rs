//! Each pod's share of the table, so that a change to some pods builds and compares only theirs.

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
    /// It has all of the allows.
    pub is_complete: bool,
    /// The names of chains and sets, its own among them. No chain is named like a set.
    pub needs: Box<[Arc<str>]>,
}

#[derive(Clone, Debug)]
pub(super) struct PodEntry {
    pub addresses: Box<[IpAddr]>,
    pub is_audited: bool,
    /// For each direction in which it is isolated.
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

/// The pods that make up an installed table.
#[derive(Debug, Default)]
pub(crate) struct RefCounts {
    pods: PodEntries,
    /// How many of them need each chain and set.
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
    /// Gives the `changed` pods the pods that `ruleset`, built for them alone, has. Returns the part of the
    /// table that this concerns: as it is `installed`, and as it should be.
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
        pods.needs()
            .for_each(|name| *self.users.entry(name.clone()).or_default() += 1);
        self.pods.0.extend(pods.0);
    }

    /// Returns whether that was its last user.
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
