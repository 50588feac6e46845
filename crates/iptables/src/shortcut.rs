//! Spares iptables-nft's processes by asking the kernel first. Where that fails, the programs run, and say why.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::Error;
use crate::listings::Listings;
use crate::nftables::{Imprint, Nftables};
use crate::rule::Rule;

#[derive(Default)]
pub struct Shortcut {
    kernel: Mutex<Nftables>,
    listings: Mutex<Listings<Imprint>>,
}

impl Shortcut {
    pub fn has_chain(&self, table: &str, chain: &str) -> io::Result<bool> {
        lock(&self.kernel).has_chain(table, chain)
    }

    /// Calls `list`, unless the chain is just as it was at an earlier call.
    pub fn rules(
        &self,
        table: &str,
        chain: &str,
        list: impl FnOnce() -> Result<Vec<Rule>, Error>,
    ) -> Result<Vec<Rule>, Error> {
        let generation = || lock(&self.kernel).generation().ok();
        let imprint = || lock(&self.kernel).imprint(table, chain).ok();
        let Some((first_generation, before)) = generation().zip(imprint()) else {
            return list();
        };
        if let Some(rules) = lock(&self.listings).recall(table, chain, &before, Instant::now()) {
            return Ok(rules);
        }
        let rules = list()?;
        // Only the generation shows a change that came and went. It moves just ahead of the rules.
        if imprint().as_ref() == Some(&before) && generation() == Some(first_generation) {
            lock(&self.listings).keep(table, chain, before, &rules, Instant::now());
        }
        Ok(rules)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
