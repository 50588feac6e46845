//! Keeping the kernel's table equal to the plan.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::address::Family;
use fairlead_model::plan::{NodePlan, PeerSetName, PlanUpdate};
use fairlead_model::ports::Ports;
use fairlead_model::{Uid, policy::Direction};

use super::Tally;
use crate::Error;
use crate::denials::Ledger;
use crate::diff::{self, Operation};
use crate::image::{Element, Image, octets};
use crate::kernel::{Nftables, Rejection};
use crate::retained::{Retained, pod_set};
use crate::ruleset::{Ruleset, isolated_set};

/// Each costs a commit. Past this, the fault is hardly in one policy.
const MOST_REFUSALS: usize = 32;
/// Only a pod's own allows may be left out, never the frame that isolates it.
const OPTIONAL: [&str; 5] = ["pods", "cidrs", "ports_", "in_", "out_"];

pub(crate) struct Table<K> {
    pub kernel: K,
    pub plan: NodePlan,
    pub allow_to_node: Ports,
    retained: Retained,
    /// As last read or written.
    installed: Image,
    must_rebuild: bool,
    changed_members: BTreeSet<(PeerSetName, IpAddr)>,
    refused: BTreeSet<String>,
    /// The pods that lack allows for what is refused, and the kernel's last reason.
    pub shortchanged: Option<(BTreeSet<Uid>, Error)>,
}

impl<K: Nftables> Table<K> {
    pub fn open(mut kernel: K, mut plan: NodePlan, allow_to_node: Ports) -> Result<Self, Error> {
        let (installed, mut retained) = (kernel.read()?, Retained::take_from(&mut plan));
        retained.adopt(&installed);
        Ok(Self {
            kernel,
            plan,
            allow_to_node,
            retained,
            installed,
            must_rebuild: true,
            changed_members: BTreeSet::new(),
            refused: BTreeSet::new(),
            shortchanged: None,
        })
    }

    pub fn exists(&self) -> bool {
        self.installed.flags.is_some()
    }

    pub fn isolates(&self, direction: Direction, address: IpAddr) -> bool {
        let set = self.installed.sets.get(&isolated_set(direction, Family::of(address)));
        set.is_some_and(|set| set.elements.contains(&Element::new(octets(address))))
    }

    pub fn ledgers(&self) -> impl Iterator<Item = Ledger> {
        self.installed.chains.keys().filter_map(|name| Ledger::of_chain(name))
    }

    pub fn ruleset(&self) -> Ruleset {
        Ruleset::build(&self.plan, &self.allow_to_node, &self.retained, &self.refused)
    }

    /// Returns the peers from before the start that turn out to be peers no longer.
    pub fn apply(&mut self, update: &PlanUpdate) -> BTreeSet<IpAddr> {
        for (name, change) in &update.peer_sets {
            match (change, self.plan.peer_sets.get(name)) {
                (Some(change), Some(set)) if change.synced == set.synced => {
                    let addresses = change.added.iter().chain(&change.removed);
                    self.changed_members.extend(addresses.map(|address| (name.clone(), *address)));
                }
                _ => self.must_rebuild = true,
            }
        }
        self.must_rebuild |= !update.is_only_of_peers();
        self.plan.apply(update);
        self.retained.yield_to(&self.plan, update)
    }

    pub fn retry_refused(&mut self) {
        self.must_rebuild |= !std::mem::take(&mut self.refused).is_empty();
    }

    /// Returns whether the table is other than we left it.
    pub fn reread(&mut self) -> Result<bool, Error> {
        let found = self.kernel.read()?;
        let drifted = found != self.installed;
        (self.installed, self.must_rebuild) = (found, self.must_rebuild || drifted);
        Ok(drifted)
    }

    /// For when there is no plan to go by: puts back what was last there. Returns whether it had to.
    pub fn restore(&mut self, tally: &mut Tally) -> Result<bool, Error> {
        let drifted = self.exists() && self.kernel.read()? != self.installed;
        if drifted {
            commit(&mut self.kernel, &diff::replacement(&self.installed), tally)
                .map_err(|rejection| rejection.error)?;
        }
        Ok(drifted)
    }

    /// One batch, or none. After a failure, the table must be read again.
    pub fn write(&mut self, tally: &mut Tally) -> Result<(), Error> {
        let changed = std::mem::take(&mut self.changed_members);
        if !self.must_rebuild {
            return self.write_members(&changed, tally).inspect_err(|_| self.must_rebuild = true);
        }
        self.write_all(false, tally).map_err(|rejection| rejection.error)
    }

    /// For when edits fail: a whole new table, without the allows that the kernel will not take.
    pub fn replace(&mut self, tally: &mut Tally) -> Result<(), Error> {
        let mut reason = None;
        while let Err(Rejection { error, culprit }) = self.write_all(true, tally) {
            if let Some(ledger) = culprit.clone().filter(|name| Ledger::of_chain(name).is_some()) {
                tracing::warn!(%error, "denied packets are neither counted nor logged; that needs nft_log and nft_limit");
                self.refused.insert(ledger);
                continue;
            }
            let is_optional = |name: &String| OPTIONAL.iter().any(|prefix| name.starts_with(prefix));
            let may_go_on = matches!(error, Error::Other { .. }) && self.refused.len() < MOST_REFUSALS;
            if !culprit.filter(is_optional).is_some_and(|name| may_go_on && self.refused.insert(name)) {
                self.refused.clear();
                return Err(error);
            }
            reason = Some(error);
        }
        if let Some(reason) = reason {
            self.shortchanged = Some((self.ruleset().incomplete, reason));
        }
        Ok(())
    }

    fn write_all(&mut self, afresh: bool, tally: &mut Tally) -> Result<(), Rejection> {
        let ruleset = self.ruleset();
        let wanted = Image::from(&ruleset);
        let operations =
            if afresh { diff::replacement(&wanted) } else { diff::difference(&self.installed, &wanted) };
        commit(&mut self.kernel, &operations, tally)?;
        (self.installed, self.must_rebuild) = (wanted, false);
        let reason = self.shortchanged.take().filter(|_| !ruleset.incomplete.is_empty());
        self.shortchanged = reason.map(|(_, reason)| (ruleset.incomplete, reason));
        Ok(())
    }

    /// Its cost follows the size of the change, not that of the sets.
    fn write_members(
        &mut self,
        changed: &BTreeSet<(PeerSetName, IpAddr)>,
        tally: &mut Tally,
    ) -> Result<(), Error> {
        let mut edits = BTreeMap::<(String, bool), Vec<Element>>::new();
        for (name, address) in changed {
            let (set, element) = (pod_set(name, Family::of(*address)), Element::new(octets(*address)));
            let wanted = self.retained.is_member(&self.plan, name, *address);
            if self.installed.sets.get(&set).is_some_and(|set| set.elements.contains(&element) != wanted) {
                edits.entry((set, wanted)).or_default().push(element);
            }
        }
        let operations = edits.iter().map(|((set, adds), elements)| {
            let operation = if *adds { Operation::AddElements } else { Operation::DeleteElements };
            operation(set, elements.iter().collect())
        });
        commit(&mut self.kernel, &operations.collect::<Vec<_>>(), tally)
            .map_err(|rejection| rejection.error)?;
        for ((set, adds), elements) in edits {
            let Some(set) = self.installed.sets.get_mut(&set) else { continue };
            for element in elements {
                _ = if adds { set.elements.insert(element) } else { set.elements.remove(&element) };
            }
        }
        Ok(())
    }
}

fn commit(
    kernel: &mut impl Nftables,
    operations: &[Operation<'_>],
    tally: &mut Tally,
) -> Result<(), Rejection> {
    if operations.is_empty() {
        return Ok(());
    }
    let result = kernel.commit(operations);
    *(if result.is_ok() { &mut tally.commits } else { &mut tally.failed_commits }) += 1;
    result
}
