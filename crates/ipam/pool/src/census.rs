//! The pool in numbers, and address by address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::lease::{AddressState, Entry};

use crate::Pool;
use crate::stock::Shelf;

/// Of a larger block, the rest are listed only while in use.
const LISTED_PER_BLOCK: usize = 1024;

/// The first four add up to the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub assigned: u64,
    pub available: u64,
    pub pending_programming: u64,
    pub pending_release: u64,
    /// Of the assigned: in use with no known owner.
    pub withheld: u64,
    /// Of the assigned: to be reclaimed unless a sign of life comes.
    pub leaked: u64,
    /// Addresses with more than one owner.
    pub contested: u64,
    /// Addresses that have an owner, and are not in the pool.
    pub outside: u64,
}

impl Census {
    pub fn total(&self) -> u64 {
        self.assigned + self.available + self.pending_programming + self.pending_release
    }
}

impl Pool {
    pub fn census(&self) -> Census {
        let (in_use, mut census) = (self.in_use(), Census::default());
        let (mut held, mut contested) = (BTreeSet::new(), BTreeSet::new());
        for address in self.ledger.owners().flat_map(|owner| &owner.addresses) {
            if !held.insert(*address) {
                contested.insert(*address);
            }
        }
        for shelf in self.stock.shelves() {
            let assigned = in_use.range(shelf.block.addresses.clone()).count() as u64;
            census.assigned += assigned;
            census.withheld += assigned - held.range(shelf.block.addresses.clone()).count() as u64;
            *match self.state_if_unused(shelf) {
                AddressState::PendingRelease => &mut census.pending_release,
                AddressState::PendingProgramming => &mut census.pending_programming,
                AddressState::Available | AddressState::Assigned => &mut census.available,
            } += shelf.size() - assigned;
        }
        let outside = held
            .iter()
            .filter(|address| self.stock.shelf_of(**address).is_none());
        Census {
            leaked: self.leaked().count() as u64,
            contested: contested.len() as u64,
            outside: outside.count() as u64,
            ..census
        }
    }

    pub fn entries(&self) -> Vec<Entry> {
        let in_use = self.in_use();
        let entry = |shelf: &Shelf, address: IpAddr| Entry {
            id: shelf.block.name.clone().unwrap_or_else(|| address.to_string()),
            address,
            container_id: shelf.container.id.clone(),
            state: if in_use.contains(&address) {
                AddressState::Assigned
            } else {
                self.state_if_unused(shelf)
            },
            owner: self
                .ledger
                .owners()
                .find(|owner| owner.addresses.contains(&address))
                .cloned(),
        };
        let of_shelf = |shelf| {
            let mut listed: BTreeSet<_> = Shelf::addresses(shelf).take(LISTED_PER_BLOCK).collect();
            listed.extend(in_use.range(shelf.block.addresses.clone()));
            listed.into_iter().map(move |address| entry(shelf, address))
        };
        self.stock.shelves().flat_map(of_shelf).collect()
    }

    fn state_if_unused(&self, shelf: &Shelf) -> AddressState {
        match shelf {
            _ if self.is_given_back(shelf) => AddressState::PendingRelease,
            Shelf {
                is_programmed: false, ..
            } => AddressState::PendingProgramming,
            Shelf { .. } => AddressState::Available,
        }
    }
}
