//! Keeps the kernel's table equal to the plan.
//!
//! A change to some pods or peers edits only their chains and set elements. Any other change rebuilds the
//! ruleset and writes the difference. If the kernel refuses a set or a pod's chain, the table goes in
//! without it and fails closed, and those pods are reported.

mod edit;
mod learned_sets;
mod members;
mod staging;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, NodePlan, PeerPort, PeerSetName, PlanUpdate};
use fairlead_model::ports::Ports;
use fairlead_model::{Uid, policy::Direction};

use self::staging::Staging;
use self::write::Rewrite;
use super::Stats;
use crate::denials::DenialCounter;
use crate::kernel::{Nftables, Rejection};
use crate::loopback::{SetWriter, is_writable, size_for};
use crate::peer_sets::{installed_members, is_peer_set, peer_set_name, peer_set_names};
use crate::ruleset::flow_chains::{Reporting, is_for_reporting};
use crate::ruleset::{Hold, RefCounts, ResolvedTier, Ruleset, isolated_set};
use crate::state::{Element, TableState, octets};
use crate::{Error, NodeAddresses, batches, diff};

/// Each refusal costs a commit. Past this many, the fault is hardly in one policy.
const MAX_REFUSALS: usize = 32;

pub(crate) struct Table<K> {
    pub kernel: K,
    pub plan: NodePlan,
    pub allow_to_node: Ports,
    pub node: NodeAddresses,
    pub retained: RetainedPeers,
    /// The peer sets that a Deny or a Pass rule names.
    restricting_sets: BTreeSet<PeerSetName>,
    /// These installed sets belong to a resolved tier, which gives their members.
    resolved: BTreeMap<String, Arc<ResolvedTier>>,
    /// This is the table as it was last read or written.
    installed: TableState,
    writer: SetWriter,
    has_warned_of_messages: bool,
    /// Sets may have been made anew, and so lost their learned addresses.
    was_rewritten: bool,
    /// The counts are `None` unless `installed` was built from the plan alone.
    ref_counts: Option<RefCounts>,
    /// More has changed than the pods and members below.
    must_rebuild: bool,
    changed_pods: BTreeSet<Uid>,
    changed_members: BTreeMap<PeerSetName, Vec<IpAddr>>,
    staging: Staging,
    refused: BTreeSet<String>,
    /// Some denial counters may have come or gone since [`Self::counters`] was last called.
    pub counters_changed: bool,
    /// These pods lack rules because of a refusal, for which this is the kernel's last reason.
    pub degraded: Option<(BTreeSet<Uid>, Error)>,
    /// Denied flows are not logged for the record, because of this refusal.
    pub unlogged: Option<Error>,
}

impl<K: Nftables> Table<K> {
    pub fn open(mut kernel: K, mut plan: NodePlan, allow_to_node: Ports) -> Result<Self, Error> {
        let installed = kernel.read()?;
        let mut retained = RetainedPeers::take_from(&mut plan);
        for (digest, members) in installed_members(&installed) {
            retained.adopt(digest, members);
        }
        Ok(Self {
            kernel,
            restricting_sets: restricting_sets(&plan),
            plan,
            allow_to_node,
            node: NodeAddresses::default(),
            retained,
            resolved: BTreeMap::new(),
            writer: SetWriter::new(&installed)?,
            has_warned_of_messages: false,
            was_rewritten: false,
            installed,
            ref_counts: None,
            must_rebuild: true,
            changed_pods: BTreeSet::new(),
            changed_members: BTreeMap::new(),
            staging: Staging::default(),
            refused: BTreeSet::new(),
            counters_changed: false,
            degraded: None,
            unlogged: None,
        })
    }

    pub fn exists(&self) -> bool {
        self.installed.flags.is_some()
    }

    /// A table that has sets and no base chain is one whose loading was interrupted.
    pub fn is_missing(&self) -> bool {
        let TableState { sets, chains, .. } = &self.installed;
        !self.exists() || (!sets.is_empty() && chains.values().all(|chain| chain.base.is_none()))
    }

    pub fn is_dormant(&self) -> bool {
        self.installed
            .flags
            .is_some_and(|flags| flags & TableState::DORMANT != 0)
    }

    pub fn isolates(&self, direction: Direction, address: IpAddr) -> bool {
        let set = self
            .installed
            .sets
            .get(&isolated_set(direction, Family::of(address)));
        set.is_some_and(|set| set.elements.contains(&Element::new(octets(address))))
    }

    pub fn counters(&mut self) -> BTreeSet<DenialCounter> {
        self.counters_changed = false;
        counters(&self.installed)
    }

    pub fn ruleset(&self) -> Ruleset {
        Ruleset::build(&self.plan, &self.allow_to_node, &self.retained, &self.refused)
            .with_node_addresses(&self.node)
    }

    /// Returns the addresses that the installed table exempts as the node's, and that the node has lost.
    pub fn lost_node_addresses(&self) -> AddressSet {
        let mut lost = AddressSet::default();
        for (name, wanted) in TableState::from(&Ruleset::of_node_addresses(&self.node)).sets {
            if let Some(installed) = self.installed.sets.get(&name).filter(|set| **set != wanted) {
                lost.insert_all(&installed.addresses().difference(&wanted.addresses()));
            }
        }
        lost
    }

    /// Writes only the sets of the node's addresses, which follow the kernel and need no plan. A table that
    /// lacks those sets gets them with its next write.
    pub fn write_node_addresses(&mut self, stats: &mut Stats) -> Result<(), Error> {
        let wanted = TableState::from(&Ruleset::of_node_addresses(&self.node));
        let mut had = TableState::default();
        for (name, set) in &wanted.sets {
            match self.installed.sets.get(name) {
                Some(installed) if installed.definition == set.definition => {
                    had.sets.insert(name.clone(), installed.clone());
                }
                _ => return Ok(()),
            }
        }
        let batches = batches::divide(diff::edits(Some(&had), &wanted), &had);
        if let Err(rejection) = self.commit_batches(batches, Vec::new(), stats) {
            self.must_rebuild = true;
            return Err(rejection.error);
        }
        self.installed.sets.extend(wanted.sets);
        Ok(())
    }

    /// Takes in an update, for the next write. Returns the peers whose open flows must be revalidated.
    pub fn apply(&mut self, update: &PlanUpdate) -> AddressSet {
        let installed_sets = |name| {
            let names = Family::ALL.map(|family| peer_set_names(name, family));
            let sets = names
                .iter()
                .flatten()
                .filter_map(|set| self.installed.sets.get(set));
            sets.collect::<Vec<_>>()
        };
        let mut is_only_of_members = update.endpoints.is_empty();
        for (name, change) in &update.peer_sets {
            // A Deny or a Pass fails closed while its set is unsynced, so its rules change with that.
            if let (Some(change), Some(set)) = (change, self.plan.peer_sets.get(name)) {
                self.must_rebuild |= change.synced != set.synced && self.restricting_sets.contains(name);
            }
            match (change, self.plan.peer_sets.get(name)) {
                // A set that becomes synced also loses the members that were retained.
                (Some(change), Some(set)) if change.synced == set.synced || self.ref_counts.is_some() => {
                    let changed = self.changed_members.entry(name.clone()).or_default();
                    changed.extend(change.added.iter().chain(&change.removed));
                }
                // Its members in the kernel are those that were retained, or from before it last went.
                (Some(change), _) if !installed_sets(name).is_empty() => {
                    self.must_rebuild |= self.ref_counts.is_none();
                    let elements = installed_sets(name)
                        .into_iter()
                        .flat_map(|set| set.elements.iter());
                    let changed = self.changed_members.entry(name.clone()).or_default();
                    changed.extend(elements.filter_map(Element::address));
                    changed.extend(&change.added);
                }
                _ => is_only_of_members = false,
            }
        }
        self.changed_pods.extend(update.endpoints.keys().cloned());
        self.staging.note_moves(&self.plan, update);
        let revoked = self.retained.apply(&mut self.plan, update);
        if !update.endpoints.is_empty() {
            self.restricting_sets = restricting_sets(&self.plan);
        }
        self.must_rebuild |= update.modes.is_some()
            || (revoked.affects_unsynced_sets && !self.retained.is_empty())
            || update.node_addresses.is_some()
            || (self.ref_counts.is_none() && !is_only_of_members);
        if self.must_rebuild {
            // The lists of changes would otherwise grow while writes fail.
            self.forget_changes();
        }
        // A stale member's pod went, or only changed its labels, while no agent ran. Nothing tells which.
        let stale = revoked.stale_members.into_iter();
        stale.chain(self.newly_restricted_peers(update)).collect()
    }

    /// A new pod escapes a Deny or a Pass until its address is in that rule's set. The first members of a
    /// new set do not count, because open connections outlive a change of policy. Those of a named port's
    /// set do, because a new pod can bring a new port number.
    fn newly_restricted_peers(&self, update: &PlanUpdate) -> Vec<IpAddr> {
        let mut joined = Vec::new();
        for (name, change) in &update.peer_sets {
            let Some(change) = change.as_ref().filter(|_| self.restricting_sets.contains(name)) else {
                continue;
            };
            for family in Family::ALL {
                let installed = [Action::Deny, Action::Pass]
                    .into_iter()
                    .find_map(|action| self.installed.sets.get(&peer_set_name(name, family, action)));
                let is_new = |address: &IpAddr| match installed {
                    Some(set) => !set.elements.contains(&Element::new(octets(*address))),
                    None => matches!(name.port, PeerPort::Number(_)),
                };
                let added = change.added.iter().copied();
                joined.extend(
                    added
                        .filter(|address| Family::of(*address) == family)
                        .filter(is_new),
                );
            }
        }
        joined
    }

    fn forget_changes(&mut self) {
        self.changed_pods.clear();
        self.changed_members.clear();
        self.staging = Staging::default();
    }

    /// A kernel that lacked memory may have it later, but one that cannot log stays that way.
    pub fn is_worth_a_retry(&self) -> bool {
        self.degraded.is_some() || matches!(self.unlogged, Some(Error::Other { .. }))
    }

    pub fn retry_refused(&mut self) {
        self.must_rebuild |= !std::mem::take(&mut self.refused).is_empty();
    }

    /// Reads the table again, and returns whether it has drifted.
    pub fn reread(&mut self) -> Result<bool, Error> {
        let found = self.kernel.read()?;
        let drifted = found != self.installed;
        if drifted {
            self.installed = found;
            self.must_rebuild = true;
        }
        Ok(drifted)
    }

    /// Puts back the table that was last there, for when there is no plan. Returns whether it had drifted.
    pub fn restore(&mut self, stats: &mut Stats) -> Result<bool, Error> {
        if !self.exists() {
            return Ok(false);
        }
        let found = self.kernel.read()?;
        if found == self.installed && !self.is_dormant() {
            return Ok(false);
        }
        let last = std::mem::replace(&mut self.installed, found);
        let wanted = TableState {
            flags: Some(0),
            ..last.clone()
        };
        if let Err(rejection) = self.write_table(wanted, Rewrite::Everything, stats) {
            self.installed = last;
            return Err(rejection.error);
        }
        Ok(true)
    }

    /// Deletes the table, and returns whether there was one.
    pub fn remove(mut self) -> Result<bool, Error> {
        let existed = self.exists();
        self.write_table(TableState::default(), Rewrite::WhatDiffers, &mut Stats::default())
            .map_err(|rejection| rejection.error)?;
        Ok(existed)
    }

    /// A large change takes several calls; see [`Self::has_steps_left`]. After a failure, the table must be
    /// read again.
    pub fn write(&mut self, stats: &mut Stats) -> Result<(), Error> {
        self.must_rebuild |= self.writer.has_new_secret(&self.installed);
        let result = if self.must_rebuild {
            self.write_all(Rewrite::WhatDiffers, stats)
        } else {
            self.write_changes(stats)
        };
        self.must_rebuild = result.is_err();
        result.map_err(|rejection| rejection.error)
    }

    /// Replaces the whole table after edits have failed, without the sets and chains that the kernel
    /// refuses.
    pub fn replace(&mut self, stats: &mut Stats) -> Result<(), Error> {
        let mut reason = None;
        while let Err(Rejection { error, object }) = self.write_all(Rewrite::Everything, stats) {
            if let Some(name) = object.clone().filter(|name| is_for_reporting(name)) {
                if DenialCounter::of_chain(&name).is_some() {
                    tracing::warn!(%error, "denied packets are neither counted nor logged; that needs nft_log and nft_limit");
                }
                self.refused.insert(name);
                self.unlogged = Some(error);
                continue;
            }

            let may_go_on = matches!(error, Error::Other { .. }) && self.refused.len() < MAX_REFUSALS;
            if !object
                .filter(|name| may_leave_out(name))
                .is_some_and(|name| may_go_on && self.refused.insert(name))
            {
                self.refused.clear();
                return Err(error);
            }
            reason = Some(error);
        }
        if let Some(reason) = reason {
            self.degraded = Some((self.ruleset().incomplete, reason));
        }
        Ok(())
    }

    fn write_all(&mut self, rewrite: Rewrite, stats: &mut Stats) -> Result<(), Rejection> {
        self.must_rebuild = true;
        self.ref_counts = None;
        self.forget_changes();
        let is_off = self.plan.modes.of_node() == Mode::Off;
        let ruleset = self.ruleset();
        let mut wanted = if is_off && self.plan.modes.stands_by() {
            TableState::default()
        } else {
            TableState::from(&ruleset)
        };
        let Ruleset {
            pods,
            incomplete,
            resolved,
            ..
        } = ruleset;
        self.resolved = resolved;
        if !is_off {
            self.declare_sizes(&mut wanted);
            self.writer.add_base_chain(&mut wanted);
            self.writer
                .add_set_rules(&mut wanted, &self.installed, is_writable);
        }
        self.write_table(wanted, rewrite, stats)?;
        self.must_rebuild = false;
        self.counters_changed = true;
        if !is_off && self.retained.is_empty() && self.refused.is_empty() {
            let mut ref_counts = RefCounts::from(pods);
            // A pod's chain can share a set with the base chains, which keep it.
            let base = Ruleset::of_pods(&BTreeSet::new(), &self.plan, &self.allow_to_node, &self.installed);
            ref_counts.hold(&Vec::from_iter(base.sets.keys().map(|name| Hold::of_set(name))));
            self.ref_counts = Some(ref_counts);
        }
        if Reporting::without(&self.refused) == Reporting::CountersAndFlows {
            self.unlogged = None;
        }
        let reason = self.degraded.take().filter(|_| !incomplete.is_empty());
        self.degraded = reason.map(|(_, reason)| (incomplete, reason));
        Ok(())
    }

    fn declare_sizes(&self, wanted: &mut TableState) {
        for (name, set) in wanted.sets.iter_mut().filter(|(name, _)| is_peer_set(name)) {
            let installed = self.installed.sets.get(name).map_or(0, |set| set.definition.size);
            set.definition.size = size_for(set.elements.len(), installed);
        }
    }
}

/// Only the sets and chains of a pod's own rules may be left out, never the base chains that isolate it.
pub(crate) fn may_leave_out(name: &str) -> bool {
    ["pods", "names", "cidrs", "ports_", "in_", "out_"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

fn restricting_sets(plan: &NodePlan) -> BTreeSet<PeerSetName> {
    let profiles = plan.endpoints.values().map(|pod| &pod.profile);
    let distinct: BTreeMap<_, _> = profiles.map(|profile| (Arc::as_ptr(profile), profile)).collect();
    let filters = distinct.into_values().flat_map(|profile| profile.iter());
    filters
        .flat_map(|(_, filter)| filter.rules())
        .filter(|rule| rule.action != Action::Accept)
        .flat_map(|rule| rule.peers.sets())
        .cloned()
        .collect()
}

fn counters(state: &TableState) -> BTreeSet<DenialCounter> {
    state
        .chains
        .keys()
        .filter_map(|name| DenialCounter::of_chain(name))
        .collect()
}
