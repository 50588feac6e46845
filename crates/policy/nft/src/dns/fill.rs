//! Keeps the cache in step with the plan, and the main table's sets with the cache.

use std::collections::BTreeSet;
use std::time::Instant;

use fairlead_policy_dns::Element;

use super::{DomainNames, plan, sets};
use crate::Error;
use crate::enforcer::Table;
use crate::kernel::Kernel;

impl DomainNames {
    pub(super) fn update_cache(&self) {
        let changes = self.learned.lock().cache.set_pods(self.pods.clone());
        self.learned.write(changes.delete.into_iter().chain(changes.add));
        self.learned.lock().show_metrics();
    }

    /// Makes the main table's sets equal to the cache, where they may not be.
    pub(super) fn fill_sets(
        &mut self,
        table: &mut Table<Kernel>,
        is_outdated: bool,
        may_have_drifted: bool,
    ) -> Result<(), Error> {
        let is_open = self.learned.lock().kernel.is_some();
        let is_unknown = table.take_was_rewritten() || may_have_drifted || !is_open;
        if is_unknown {
            self.filled.clear();
        }
        if self.pods.is_empty() && !is_open {
            if self.earlier_owners.take().is_some() {
                self.update_cache();
            }
            return Ok(());
        }
        let sets = table.learned_sets();
        if is_unknown || sets != self.filled {
            let writer = table.installed_writer()?;
            let mut state = self.learned.lock();
            if !is_open {
                state.kernel = Some(Kernel::open()?);
            }
            // A message with the old secret is delivered once the table has a new one, and reveals nothing.
            state.has_leaked_secret &=
                (state.set_writer.as_ref()).is_some_and(|old| old.has_secret_of(&writer));
            state.set_writer = Some(writer);
            state.set_error = None;
        }
        if is_outdated || !is_open {
            let patterns = plan::patterns_by_set(&self.pods);
            let senders = plan::addresses_by_link(&table.plan);
            let mut state = self.learned.lock();
            state.patterns = patterns;
            state.senders = senders;
            drop(state);
            self.update_cache();
        }
        let unfilled: BTreeSet<_> = sets.difference(&self.filled).cloned().collect();
        if !unfilled.is_empty() {
            self.reconcile(&mut table.kernel, &unfilled)?;
        }
        self.earlier_owners = None;
        self.filled = sets;
        Ok(())
    }

    /// At start, the kernel has what was learned since the last save. Later, what only it has is drift.
    fn reconcile(&self, kernel: &mut Kernel, sets: &BTreeSet<String>) -> Result<(), Error> {
        let mut patterns = self.learned.lock().patterns.clone();
        patterns.retain(|set, _| sets.contains(set));
        let mut found = BTreeSet::new();
        for (set, pattern) in &patterns {
            let elements = kernel.changing_elements(set);
            let elements =
                elements.map_err(|cause| Error::new("read the learned addresses", &cause, None))?;
            let pairs = elements.iter().filter_map(sets::addresses);
            found.extend(pairs.map(|(pod, address)| {
                let pattern = pattern.clone();
                Element {
                    pod,
                    pattern,
                    address,
                }
            }));
        }
        if let Some(owners) = &self.earlier_owners {
            let has_same_owner = |element: &&Element| {
                let owner = owners.get(&element.pod).and_then(|uid| self.pods.get(uid));
                owner.is_some_and(|pod| pod.addresses.contains(&element.pod))
            };
            let kept = found.iter().filter(has_same_owner).cloned();
            self.learned.lock().cache.adopt(kept, Instant::now());
        }
        let patterns: BTreeSet<_> = patterns.into_values().collect();
        let wanted: Vec<_> = self.learned.lock().cache.elements().collect();
        let wanted = wanted
            .into_iter()
            .filter(|element| patterns.contains(&element.pattern));
        let wanted: BTreeSet<_> = wanted.collect();
        self.learned.write(found.symmetric_difference(&wanted).cloned());
        Ok(())
    }
}
