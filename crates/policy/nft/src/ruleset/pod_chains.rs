//! Tracks which chains and sets each pod uses, so that a change to some pods builds and compares only
//! theirs.

use std::borrow::Borrow;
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
    pub links: Box<[u32]>,
    pub is_audited: bool,
    /// This takes the packets from the pod's links that have another's source address, unless it is exempt.
    pub source_check: Option<Arc<PodChain>>,
    /// The pod has a chain for each direction in which it can be denied.
    pub chains: ByDirection<Option<Arc<PodChain>>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PodEntries(pub(super) BTreeMap<Uid, PodEntry>);

impl PodEntries {
    pub fn pods(&self) -> BTreeSet<Uid> {
        self.0.keys().cloned().collect()
    }

    pub fn contains(&self, pod: &Uid) -> bool {
        self.0.contains_key(pod)
    }

    pub fn remove(&mut self, pod: &Uid) {
        self.0.remove(pod);
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Returns one hold for each distinct chain.
    pub fn holds(&self) -> Vec<Hold> {
        Hold::of_chains(self.0.values().flat_map(PodEntry::pod_chains))
    }
}

impl PodEntry {
    fn pod_chains(&self) -> impl Iterator<Item = &Arc<PodChain>> {
        let filters = self.chains.iter().flat_map(|(_, chain)| chain);
        filters.chain(&self.source_check)
    }
}

/// The ruleset has only the sets and maps of the pods' addresses, so their chains must be installed.
impl From<PodEntries> for Ruleset {
    fn from(pods: PodEntries) -> Self {
        Self {
            sets: pods.address_sets(),
            pods,
            ..Self::default()
        }
    }
}

/// A reference to a pod's chain or to a set, which keeps it installed while no pod uses it.
pub(crate) struct Hold(Arc<PodChain>);

impl Hold {
    pub fn of_set(name: &str) -> Self {
        Self(Arc::new(PodChain {
            name: name.into(),
            is_complete: true,
            needs: [name.into()].into(),
        }))
    }

    fn of_chains<'a>(chains: impl Iterator<Item = &'a Arc<PodChain>>) -> Vec<Self> {
        let distinct: BTreeMap<_, _> = chains.map(|chain| (&chain.name, chain)).collect();
        distinct.into_values().cloned().map(Self).collect()
    }

    /// Returns the names of all the chains and sets that it keeps.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.needs.iter().map(|name| &**name)
    }
}

/// Counts the references from an installed table's pods to its chains and sets.
#[derive(Debug, Default)]
pub(crate) struct RefCounts {
    pods: PodEntries,
    /// This counts the pods and holds of each pod's chain, so that a replica costs nothing more.
    holders: BTreeMap<String, usize>,
    /// This counts the distinct pods' chains that need each chain and set.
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
        let chains = before.0.values().flat_map(PodEntry::pod_chains);
        let unused: Vec<_> = chains.flat_map(|chain| self.release_chain(chain)).collect();

        let mut had = TableState::from(&Ruleset::from(before));
        for name in wanted.names().chain(unused.iter().map(|name| &**name)) {
            had.copy_from(installed, name);
        }
        [had, wanted]
    }

    /// Returns a hold for each distinct chain that these pods have now. None is counted yet.
    pub fn holds_of(&self, pods: &BTreeSet<Uid>) -> Vec<Hold> {
        let entries = pods.iter().filter_map(|uid| self.pods.0.get(uid));
        Hold::of_chains(entries.flat_map(PodEntry::pod_chains))
    }

    pub fn hold(&mut self, holds: &[Hold]) {
        for Hold(chain) in holds {
            self.add_chain(chain);
        }
    }

    /// Returns the chains and sets that nothing needs any more.
    pub fn release(&mut self, hold: &Hold) -> Vec<Arc<str>> {
        self.release_chain(&hold.0)
    }

    fn add(&mut self, pods: PodEntries) {
        for chain in pods.0.values().flat_map(PodEntry::pod_chains) {
            self.add_chain(chain);
        }
        self.pods.extend(pods);
    }

    fn add_chain(&mut self, chain: &PodChain) {
        let holders = self.holders.entry(chain.name.clone()).or_default();
        *holders += 1;
        if *holders == 1 {
            for name in &chain.needs {
                *self.users.entry(name.clone()).or_default() += 1;
            }
        }
    }

    fn release_chain(&mut self, chain: &PodChain) -> Vec<Arc<str>> {
        if !is_last_reference(&mut self.holders, &chain.name) {
            return Vec::new();
        }
        let needs = chain.needs.iter();
        let unused = needs.filter(|name| is_last_reference(&mut self.users, name));
        unused.cloned().collect()
    }
}

/// Drops one reference, and returns whether it was the last.
fn is_last_reference<K: Borrow<str> + Ord>(counts: &mut BTreeMap<K, usize>, name: &str) -> bool {
    let Some(count) = counts.get_mut(name) else {
        return false;
    };
    *count -= 1;
    *count == 0 && counts.remove(name).is_some()
}
