//! Who holds which address. A change to it counts only once it is on disk.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;

use fairlead_model::ObjectName;
use fairlead_model::lease::{Owner, Sandbox};

/// In a larger pool, an address that this many releases have followed counts as never used.
const RELEASES_REMEMBERED: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    /// Oldest first. Two hold the same address only if another program's file said so.
    pub holdings: Vec<Holding>,
    /// Oldest first.
    pub released: VecDeque<Released>,
    /// The names of the addresses that Azure is told it may take back.
    pub given_back: BTreeSet<String>,
    /// Owners that went without a release, oldest first. Another program's file may still list them.
    pub reclaimed: VecDeque<Sandbox>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub owner: Owner,
    /// The node's links on which its addresses have been seen.
    pub links: BTreeSet<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Released {
    pub address: IpAddr,
    /// The Pod whose status still shows the address, though its sandbox is gone.
    pub shown_by: Option<ObjectName>,
}

impl Ledger {
    pub fn owners(&self) -> impl Iterator<Item = &Owner> {
        self.holdings.iter().map(|holding| &holding.owner)
    }

    /// Whether another sandbox holds one of this owner's addresses too.
    pub fn is_contested(&self, owner: &Owner) -> bool {
        self.owners()
            .any(|other| other.sandbox != owner.sandbox && !other.addresses.is_disjoint(&owner.addresses))
    }

    pub(crate) fn add(&mut self, owner: Owner) {
        self.released
            .retain(|released| !owner.addresses.contains(&released.address));
        self.reclaimed.retain(|sandbox| *sandbox != owner.sandbox);
        self.holdings.push(Holding {
            owner,
            links: BTreeSet::new(),
        });
    }

    pub(crate) fn reclaim(&mut self, sandboxes: &BTreeSet<Sandbox>) -> Vec<Owner> {
        self.reclaimed.extend(sandboxes.iter().cloned());
        self.reclaimed
            .drain(..self.reclaimed.len().saturating_sub(RELEASES_REMEMBERED));
        self.end(|holding| sandboxes.contains(&holding.owner.sandbox))
    }

    /// The owners that a caller means by `sandbox`. A short name counts only if no full ID matches.
    pub(crate) fn find<'a>(&'a self, sandbox: &'a Sandbox) -> impl Iterator<Item = &'a Owner> {
        let matches = || self.owners().filter(|owner| owner.sandbox.is(sandbox));
        let is_exact = |owner: &Owner| owner.sandbox.container == sandbox.container;
        let has_exact = matches().any(is_exact);
        matches().filter(move |owner| !has_exact || is_exact(owner))
    }

    pub(crate) fn end(&mut self, mut is_over: impl FnMut(&Holding) -> bool) -> Vec<Owner> {
        let ended: Vec<_> = self
            .holdings
            .extract_if(.., |holding| is_over(holding))
            .map(|holding| holding.owner)
            .collect();
        for owner in &ended {
            owner
                .addresses
                .iter()
                .for_each(|address| self.put_last(*address, owner.pod.clone()));
        }
        ended
    }

    pub(crate) fn put_last(&mut self, address: IpAddr, shown_by: Option<ObjectName>) {
        self.released.retain(|released| released.address != address);
        self.released.push_back(Released { address, shown_by });
        if self.released.len() > RELEASES_REMEMBERED {
            self.released.pop_front();
        }
    }
}
