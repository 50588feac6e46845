//! What [`crate::dns`] needs of the table. The elements of its sets are no part of the table's state.

use std::collections::BTreeSet;

use super::Table;
use crate::Error;
use crate::dns::is_learned_set;
use crate::loopback::{SetWriter, has_rules};

impl<K> Table<K> {
    /// Returns those that can be written.
    pub fn learned_sets(&self) -> BTreeSet<String> {
        let sets = self.installed.sets.keys();
        let learned = sets.filter(|name| is_learned_set(name) && has_rules(&self.installed, name));
        learned.cloned().collect()
    }

    /// Returns a writer for the table as it is now, for another thread.
    pub fn installed_writer(&self) -> Result<SetWriter, Error> {
        SetWriter::new(&self.installed)
    }

    pub fn take_was_rewritten(&mut self) -> bool {
        std::mem::take(&mut self.was_rewritten)
    }
}
