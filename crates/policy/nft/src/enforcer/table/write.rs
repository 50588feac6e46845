//! Takes the kernel's table from one state to another.
//!
//! | The change | Is made by |
//! |---|---|
//! | Touches only the members of peer sets | [Loopback messages](crate::loopback), and a commit for any that fail |
//! | Is small | One commit |
//! | Is large | Several [batches], of which one switches to the new rules |
//! | Has too large a switch, or redefines a part of the table | The same, by way of [copies](crate::copies) |

use std::sync::Arc;

use super::Table;
use crate::batches::{self, Batch, Change, MAX_OBJECTS};
use crate::copies::{original_name, with_copies};
use crate::diff::{self, Operation};
use crate::enforcer::Stats;
use crate::kernel::{MessageError, Nftables, Rejection};
use crate::loopback::DISPATCH_MAP;
use crate::state::{Element, TableState};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rewrite {
    WhatDiffers,
    /// Every set and chain is made anew, which also removes damage that reading does not show.
    Everything,
}

impl<K: Nftables> Table<K> {
    pub(super) fn write_table(
        &mut self,
        want: TableState,
        rewrite: Rewrite,
        stats: &mut Stats,
    ) -> Result<(), Rejection> {
        self.was_rewritten = true;
        let have = self.installed.clone();
        if want.flags.is_none() {
            return self.delete_table(stats);
        }
        if rewrite == Rewrite::Everything || have.flags != want.flags {
            // The old base chains may drop allowed packets during this commit, so a table in use that can be
            // edited is never replaced.
            let operations = diff::replacement(&want);
            if batches::objects(&operations, &have) <= MAX_OBJECTS {
                commit(&mut self.kernel, &operations, stats)?;
                self.installed = want;
                return Ok(());
            }
        } else if diff::is_editable(&have, &want) {
            let change = Change::new(&have, &want);
            if change.switch_fits() {
                self.send(change, stats)?;
                self.installed = want;
                return Ok(());
            }
        }
        if have.flags != want.flags {
            return self.recreate(want, stats);
        }

        let change = Change::new(&have, &want);
        let edited = change.switch().filter_map(Operation::object);
        let mut replaced: Vec<_> = edited.filter(|name| !want.is_base_chain(name)).collect();
        replaced.extend(diff::redefined(&have, &want));
        if rewrite == Rewrite::Everything {
            replaced.extend(want.names());
        }
        self.edit_to(with_copies(&have, &want, replaced), stats)?;
        self.edit_to(want, stats)
    }

    /// Deletes and adds a large table in steps. It is missing or dormant, so it protects nothing.
    fn recreate(&mut self, want: TableState, stats: &mut Stats) -> Result<(), Rejection> {
        self.delete_table(stats)?;
        self.commit_and_record(&[Operation::AddTable], stats)?;
        self.edit_to(want, stats)
    }

    fn delete_table(&mut self, stats: &mut Stats) -> Result<(), Rejection> {
        if !self.exists() {
            return Ok(());
        }
        let have = self.installed.clone();
        self.commit_and_record(&batches::flush_base_chains(&have), stats)?;
        if batches::objects([&Operation::DeleteTable], &self.installed) > MAX_OBJECTS {
            let empty = TableState {
                flags: have.flags,
                ..TableState::default()
            };
            self.edit_to(empty, stats)?;
        }
        self.commit_and_record(&[Operation::DeleteTable], stats)
    }

    fn edit_to(&mut self, want: TableState, stats: &mut Stats) -> Result<(), Rejection> {
        let have = self.installed.clone();
        self.send(Change::new(&have, &want), stats)?;
        self.installed = want;
        Ok(())
    }

    /// The caller records a success in `installed`. After a failure, that already shows what was done.
    pub(super) fn send(&mut self, change: Change<'_>, stats: &mut Stats) -> Result<(), Rejection> {
        let Some(mut members) = change.by_member() else {
            return self.commit_batches(change.batches(MAX_OBJECTS), Vec::new(), stats);
        };
        let sent = members
            .iter()
            .take_while(|member| self.send_message(member, stats))
            .count();
        let rest = Batch {
            operations: members.split_off(sent),
            ..Batch::default()
        };
        self.commit_batches(vec![rest], members, stats)
    }

    /// Returns whether the kernel has made the change.
    fn send_message(&mut self, operation: &Operation<'_>, stats: &mut Stats) -> bool {
        let adds = matches!(operation, Operation::AddElements(..));
        let message = operation
            .elements()
            .and_then(|(set, elements)| self.writer.message(set, elements.first()?, adds));
        let Some(message) = message else { return false };
        let Err(error) = self.kernel.send_message(&message) else {
            stats.messages += 1;
            return true;
        };
        stats.failed_messages += 1;
        if !std::mem::replace(&mut self.has_warned_of_messages, true) {
            tracing::warn!(%error, "a peer set could not be changed over loopback; such changes are committed instead, which slows iptables-nft");
        }
        if matches!(error, MessageError::Delivered) {
            self.replace_secret();
        }
        false
    }

    pub fn replace_secret(&mut self) {
        if let Err(error) = self.writer.replace_secret() {
            tracing::error!(%error, "cannot replace the secret of the loopback messages");
        }
    }

    /// `done` is what the kernel has already taken of the same change.
    pub(super) fn commit_batches<'a>(
        &mut self,
        batches: Vec<Batch<'a>>,
        mut done: Vec<Operation<'a>>,
        stats: &mut Stats,
    ) -> Result<(), Rejection> {
        for batch in batches {
            let Err(mut rejection) = commit(&mut self.kernel, &batch.operations, stats) else {
                done.extend(batch.operations);
                continue;
            };
            // The next read must not take the agent's own writes for drift.
            let before = self.installed.clone();
            self.record(&done);
            if !batch.follows_switch {
                self.delete_all_but(&before, stats);
            }
            rejection.object = rejection.object.map(|name| original_name(&name).into());
            return Err(rejection);
        }
        Ok(())
    }

    /// Deletes what a failed change has prepared, which would otherwise pile up while the kernel lacks memory.
    fn delete_all_but(&mut self, kept: &TableState, stats: &mut Stats) {
        let have = self.installed.clone();
        let mut want = have.clone();
        want.sets.retain(|name, _| kept.sets.contains_key(name));
        want.chains.retain(|name, _| kept.chains.contains_key(name));
        if let Some(map) = want.sets.get_mut(DISPATCH_MAP) {
            let is_kept = |jump: &Element| kept.sets[DISPATCH_MAP].elements.contains(jump);
            Arc::make_mut(&mut map.elements).retain(is_kept);
        }
        for batch in Change::new(&have, &want).batches(MAX_OBJECTS) {
            if self.commit_and_record(&batch.operations, stats).is_err() {
                return;
            }
        }
    }

    pub(super) fn commit_and_record(
        &mut self,
        operations: &[Operation<'_>],
        stats: &mut Stats,
    ) -> Result<(), Rejection> {
        commit(&mut self.kernel, operations, stats)?;
        self.record(operations);
        Ok(())
    }

    fn record(&mut self, operations: &[Operation<'_>]) {
        for operation in operations {
            operation.apply_to(&mut self.installed);
        }
    }
}

fn commit(
    kernel: &mut impl Nftables,
    operations: &[Operation<'_>],
    stats: &mut Stats,
) -> Result<(), Rejection> {
    if operations.is_empty() {
        return Ok(());
    }
    let result = kernel.commit(operations);
    match result {
        Ok(()) => stats.commits += 1,
        Err(_) => stats.failed_commits += 1,
    }
    result
}
