//! The pool's counts for metrics, and each address's status for the debug routes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::lease::{AddressState, AddressStatus};

use crate::Pool;
use crate::blocks::PoolBlock;

/// Beyond this many, a block's addresses are listed only while they are in use.
const MAX_LISTED_PER_BLOCK: usize = 1024;

/// The first four fields add up to the pool's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub assigned: u64,
    pub available: u64,
    pub pending_programming: u64,
    pub pending_release: u64,
    /// The assigned addresses that are in use with no known owner.
    pub unowned: u64,
    /// The assigned addresses that will be reclaimed unless their sandboxes reappear.
    pub leaked: u64,
    /// Addresses with more than one owner.
    pub conflicting: u64,
    /// Addresses that have an owner, and are not in the pool.
    pub outside: u64,
}

impl Stats {
    pub fn total(&self) -> u64 {
        self.assigned + self.available + self.pending_programming + self.pending_release
    }
}

impl Pool {
    pub fn stats(&self) -> Stats {
        let in_use = self.in_use();
        let mut stats = Stats::default();
        let mut held = BTreeSet::new();
        let mut conflicting = BTreeSet::new();
        for address in self.allocations.owners().flat_map(|owner| &owner.addresses) {
            if !held.insert(*address) {
                conflicting.insert(*address);
            }
        }
        for entry in self.blocks.entries() {
            let assigned = in_use.range(entry.block.addresses.clone()).count() as u64;
            stats.assigned += assigned;
            stats.unowned += assigned - held.range(entry.block.addresses.clone()).count() as u64;
            *match self.state_if_unused(entry) {
                AddressState::PendingRelease => &mut stats.pending_release,
                AddressState::PendingProgramming => &mut stats.pending_programming,
                AddressState::Available | AddressState::Assigned => &mut stats.available,
            } += entry.size() - assigned;
        }
        let outside = held
            .iter()
            .filter(|address| self.blocks.containing(**address).is_none());
        Stats {
            leaked: self.leaked().count() as u64,
            conflicting: conflicting.len() as u64,
            outside: outside.count() as u64,
            ..stats
        }
    }

    pub fn address_statuses(&self) -> Vec<AddressStatus> {
        let in_use = self.in_use();
        let status = |entry: &PoolBlock, address: IpAddr| AddressStatus {
            id: entry.block.name.clone().unwrap_or_else(|| address.to_string()),
            address,
            container_id: entry.container.id.clone(),
            state: if in_use.contains(&address) {
                AddressState::Assigned
            } else {
                self.state_if_unused(entry)
            },
            owner: self
                .allocations
                .owners()
                .find(|owner| owner.addresses.contains(&address))
                .cloned(),
        };
        let of_block = |entry| {
            let mut listed: BTreeSet<_> = PoolBlock::addresses(entry).take(MAX_LISTED_PER_BLOCK).collect();
            listed.extend(in_use.range(entry.block.addresses.clone()));
            listed.into_iter().map(move |address| status(entry, address))
        };
        self.blocks.entries().flat_map(of_block).collect()
    }

    fn state_if_unused(&self, entry: &PoolBlock) -> AddressState {
        match entry {
            _ if self.is_pending_release(entry) => AddressState::PendingRelease,
            PoolBlock {
                is_programmed: false, ..
            } => AddressState::PendingProgramming,
            PoolBlock { .. } => AddressState::Available,
        }
    }
}
