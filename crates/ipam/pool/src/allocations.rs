//! The saved part of the pool: which sandbox has which IP address. A change counts only once it is on disk.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;

use fairlead_model::ObjectName;
use fairlead_model::lease::{Owner, Sandbox};

/// In a larger pool, an address that this many releases have followed counts as never used.
const MAX_RELEASE_HISTORY: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocations {
    /// The oldest comes first. Two share an address only if another program's file said so.
    pub active: Vec<Owner>,
    /// The released addresses in the order of reuse, the oldest first.
    pub released: VecDeque<Released>,
    /// The names of the addresses that Azure is told it may take back.
    pub pending_release: BTreeSet<String>,
    /// The sandboxes that ended without a release, the oldest first. Another program's file may still list
    /// them.
    pub reclaimed: VecDeque<Sandbox>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Released {
    pub address: IpAddr,
    /// The Pod whose status still shows the address, though its sandbox is gone.
    pub reported_by: Option<ObjectName>,
}

impl Allocations {
    pub fn owners(&self) -> impl Iterator<Item = &Owner> {
        self.active.iter()
    }

    /// Whether another sandbox holds one of this owner's addresses too.
    pub fn has_conflict(&self, owner: &Owner) -> bool {
        self.owners()
            .any(|other| other.sandbox != owner.sandbox && !other.addresses.is_disjoint(&owner.addresses))
    }

    pub(crate) fn add(&mut self, owner: Owner) {
        self.released
            .retain(|released| !owner.addresses.contains(&released.address));
        self.reclaimed.retain(|sandbox| *sandbox != owner.sandbox);
        self.active.push(owner);
    }

    pub(crate) fn reclaim(&mut self, sandboxes: &BTreeSet<Sandbox>) -> Vec<Owner> {
        self.reclaimed.extend(sandboxes.iter().cloned());
        self.reclaimed
            .drain(..self.reclaimed.len().saturating_sub(MAX_RELEASE_HISTORY));
        self.end(|owner| sandboxes.contains(&owner.sandbox))
    }

    /// Finds the owners that match `sandbox`. A short name counts only if no full ID matches.
    pub(crate) fn find<'a>(&'a self, sandbox: &'a Sandbox) -> impl Iterator<Item = &'a Owner> {
        let matches = || self.owners().filter(|owner| owner.sandbox.is(sandbox));
        let is_exact = |owner: &Owner| owner.sandbox.container == sandbox.container;
        let has_exact = matches().any(is_exact);
        matches().filter(move |owner| !has_exact || is_exact(owner))
    }

    pub(crate) fn end(&mut self, mut should_remove: impl FnMut(&Owner) -> bool) -> Vec<Owner> {
        let ended: Vec<_> = self.active.extract_if(.., |owner| should_remove(owner)).collect();
        for owner in &ended {
            for address in &owner.addresses {
                self.queue_for_reuse(*address, owner.pod.clone());
            }
        }
        ended
    }

    pub(crate) fn queue_for_reuse(&mut self, address: IpAddr, reported_by: Option<ObjectName>) {
        self.released.retain(|released| released.address != address);
        self.released.push_back(Released { address, reported_by });
        if self.released.len() > MAX_RELEASE_HISTORY {
            self.released.pop_front();
        }
    }
}
