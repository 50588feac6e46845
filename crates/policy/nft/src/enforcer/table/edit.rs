//! Builds and writes only the part of the table that some pods and peers concern.

use super::write::Rewrite;
use super::{Table, counters};
use crate::batches::Change;
use crate::enforcer::Stats;
use crate::kernel::{Nftables, Rejection};
use crate::loopback::is_writable;
use crate::ruleset::Ruleset;
use crate::state::TableState;

impl<K: Nftables> Table<K> {
    /// Edits the changed pods and peers. The cost follows the size of the change, not that of the table.
    pub(super) fn write_changes(&mut self, stats: &mut Stats) -> Result<(), Rejection> {
        self.stage_large_changes();
        let pods = std::mem::take(&mut self.changed_pods);
        self.retire_if_large(&pods);
        let Some(ref_counts) = self.ref_counts.as_mut().filter(|_| !pods.is_empty()) else {
            self.write_part(TableState::default(), TableState::default(), stats)?;
            return self.take_step(stats);
        };
        let unstaged = pods
            .iter()
            .filter(|pod| !self.staging.has(pod))
            .cloned()
            .collect();
        let ruleset = Ruleset::of_pods(&unstaged, &self.plan, &self.allow_to_node, &self.installed);
        let mut ruleset = ruleset.with_node_addresses(&self.node);
        self.resolved.append(&mut ruleset.resolved);
        let [had, wanted] = ref_counts.replace_pods(&pods, ruleset, &self.installed);
        self.write_part(had, wanted, stats)
    }

    /// Changes a part of the table, and the members that have changed. The only writable sets in the part are
    /// those that it deletes or adds.
    pub(super) fn write_part(
        &mut self,
        mut had: TableState,
        mut wanted: TableState,
        stats: &mut Stats,
    ) -> Result<(), Rejection> {
        if had.names().chain(wanted.names()).any(is_writable) {
            self.declare_sizes(&mut wanted);
            for part in [&mut had, &mut wanted] {
                self.writer.add_set_rules(part, &self.installed, is_writable);
            }
        }
        let has_room = self.take_member_changes(&mut had, &mut wanted);
        let change = Change::new(&had, &wanted);
        if !has_room || !change.switch_fits() {
            return self.write_all(Rewrite::WhatDiffers, stats);
        }
        self.send(change, stats)?;
        self.counters_changed |= counters(&had) != counters(&wanted);
        for deleted in had.sets.keys().filter(|name| !wanted.sets.contains_key(*name)) {
            self.resolved.remove(deleted);
        }
        self.installed.apply_edit(had, wanted);
        Ok(())
    }
}
