//! Keeps the kernel's table equal to the plan, with one batch for each change.
//!
//! A change to some pods or peers edits only their chains and set elements. Any other change rebuilds the
//! ruleset and commits the difference. If the kernel refuses a set or a pod's chain, the table goes in
//! without it and fails closed, and those pods are reported.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, NodePlan, PeerPort, PeerSetName, PlanUpdate};
use fairlead_model::ports::Ports;
use fairlead_model::{Uid, policy::Direction};

use super::Stats;
use crate::denials::DenialCounter;
use crate::diff::{self, Operation};
use crate::kernel::{Nftables, Rejection};
use crate::peer_sets::{installed_members, peer_set_name};
use crate::ruleset::{RefCounts, Ruleset, isolated_set};
use crate::state::{Element, TableState, octets};
use crate::{Error, NodeAddresses};

/// Each refusal costs a commit. Past this many, the fault is hardly in one policy.
const MAX_REFUSALS: usize = 32;

/// The elements to add to a set (`true`) or to delete from it.
type MemberEdits = BTreeMap<(String, bool), Vec<Element>>;

pub(crate) struct Table<K> {
    pub kernel: K,
    pub plan: NodePlan,
    pub allow_to_node: Ports,
    pub node: NodeAddresses,
    retained: RetainedPeers,
    /// The peer sets that a Deny or a Pass rule names.
    restricting_sets: BTreeSet<PeerSetName>,
    /// This is the table as it was last read or written.
    installed: TableState,
    /// The counts are `None` unless `installed` was built from the plan alone.
    ref_counts: Option<RefCounts>,
    /// More has changed than the pods and members below.
    must_rebuild: bool,
    changed_pods: BTreeSet<Uid>,
    changed_members: BTreeMap<PeerSetName, Vec<IpAddr>>,
    refused: BTreeSet<String>,
    /// Some denial counters may have come or gone since [`Self::counters`] was last called.
    pub counters_changed: bool,
    /// These pods lack rules because of a refusal, for which this is the kernel's last reason.
    pub degraded: Option<(BTreeSet<Uid>, Error)>,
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
            installed,
            ref_counts: None,
            must_rebuild: true,
            changed_pods: BTreeSet::new(),
            changed_members: BTreeMap::new(),
            refused: BTreeSet::new(),
            counters_changed: false,
            degraded: None,
        })
    }

    pub fn exists(&self) -> bool {
        self.installed.flags.is_some()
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
        if let Err(rejection) = commit(&mut self.kernel, &diff::edits(Some(&had), &wanted), stats) {
            self.must_rebuild = true;
            return Err(rejection.error);
        }
        self.installed.sets.extend(wanted.sets);
        Ok(())
    }

    /// Takes in an update, for the next write. Returns the peers whose open flows must be revalidated.
    pub fn apply(&mut self, update: &PlanUpdate) -> AddressSet {
        let is_installed = |name| {
            Family::ALL
                .into_iter()
                .any(|family| self.installed.sets.contains_key(&peer_set_name(name, family)))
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
                (Some(_), _) if is_installed(name) => self.must_rebuild = true,
                _ => is_only_of_members = false,
            }
        }
        self.changed_pods.extend(update.endpoints.keys().cloned());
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
            self.changed_pods.clear();
            self.changed_members.clear();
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
                let installed = self.installed.sets.get(&peer_set_name(name, family));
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
        let drifted = self.is_dormant() || (self.exists() && self.kernel.read()? != self.installed);
        if drifted {
            commit(&mut self.kernel, &diff::replacement(&self.installed), stats)
                .map_err(|rejection| rejection.error)?;
            self.installed.flags = Some(0);
        }
        Ok(drifted)
    }

    /// Commits at most one batch. After a failure, the table must be read again.
    pub fn write(&mut self, stats: &mut Stats) -> Result<(), Error> {
        let result = if self.must_rebuild {
            self.write_all(false, stats)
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
        while let Err(Rejection { error, object }) = self.write_all(true, stats) {
            if let Some(counter) = object
                .clone()
                .filter(|name| DenialCounter::of_chain(name).is_some())
            {
                tracing::warn!(%error, "denied packets are neither counted nor logged; that needs nft_log and nft_limit");
                self.refused.insert(counter);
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

    fn write_all(&mut self, replace_table: bool, stats: &mut Stats) -> Result<(), Rejection> {
        self.must_rebuild = true;
        self.ref_counts = None;
        self.changed_pods.clear();
        self.changed_members.clear();
        let is_off = self.plan.modes.of_node() == Mode::Off;
        let ruleset = self.ruleset();
        let wants_no_table = is_off && self.plan.modes.stands_by();
        let wanted = if wants_no_table {
            TableState::default()
        } else {
            TableState::from(&ruleset)
        };

        let operations = match (wants_no_table, replace_table) {
            (true, _) if self.exists() => vec![Operation::DeleteTable],
            (true, _) => Vec::new(),
            (false, true) => diff::replacement(&wanted),
            (false, false) => diff::difference(&self.installed, &wanted),
        };
        commit(&mut self.kernel, &operations, stats)?;
        self.installed = wanted;
        self.must_rebuild = false;
        self.counters_changed = true;
        if !is_off && self.retained.is_empty() && self.refused.is_empty() {
            self.ref_counts = Some(ruleset.pods.into());
        }
        let reason = self.degraded.take().filter(|_| !ruleset.incomplete.is_empty());
        self.degraded = reason.map(|(_, reason)| (ruleset.incomplete, reason));
        Ok(())
    }

    /// Edits the changed pods and peers. The cost follows the size of the change, not that of the table.
    fn write_changes(&mut self, stats: &mut Stats) -> Result<(), Rejection> {
        let pods = std::mem::take(&mut self.changed_pods);
        let [had, wanted] = self.ref_counts.as_mut().filter(|_| !pods.is_empty()).map_or_else(
            Default::default,
            |ref_counts| {
                let ruleset = Ruleset::of_pods(&pods, &self.plan, &self.allow_to_node, &self.installed);
                ref_counts.replace_pods(&pods, ruleset.with_node_addresses(&self.node), &self.installed)
            },
        );
        let mut edits = self.take_member_edits();
        // The only peer sets in `had` are those that are being deleted.
        edits.retain(|(set, _), _| !had.sets.contains_key(set));
        let mut operations = diff::edits(Some(&had), &wanted);
        operations.extend(member_operations(&edits));
        commit(&mut self.kernel, &operations, stats)?;
        self.counters_changed |= counters(&had) != counters(&wanted);
        self.installed.apply_edit(had, wanted);
        self.record_members(edits);
        Ok(())
    }

    fn take_member_edits(&mut self) -> MemberEdits {
        let mut edits = MemberEdits::new();
        for (name, mut addresses) in std::mem::take(&mut self.changed_members) {
            addresses.sort_unstable();
            addresses.dedup();
            for addresses in addresses.chunk_by(|a, b| Family::of(*a) == Family::of(*b)) {
                let set = peer_set_name(&name, Family::of(addresses[0]));
                let Some(installed) = self.installed.sets.get(&set) else {
                    continue;
                };
                for address in addresses {
                    let element = Element::new(octets(*address));
                    let wanted = self.retained.is_member(&self.plan, &name, *address);
                    if installed.elements.contains(&element) != wanted {
                        edits.entry((set.clone(), wanted)).or_default().push(element);
                    }
                }
            }
        }
        edits
    }

    fn record_members(&mut self, edits: MemberEdits) {
        for ((set, adds), elements) in edits {
            let Some(set) = self.installed.sets.get_mut(&set) else {
                continue;
            };
            let installed = Arc::make_mut(&mut set.elements);

            for element in elements {
                if adds {
                    installed.insert(element);
                } else {
                    installed.remove(&element);
                }
            }
        }
    }
}

/// Only the sets and chains of a pod's own rules may be left out, never the base chains that isolate it.
pub(crate) fn may_leave_out(name: &str) -> bool {
    ["pods", "cidrs", "ports_", "in_", "out_"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

fn restricting_sets(plan: &NodePlan) -> BTreeSet<PeerSetName> {
    let filters = plan.endpoints.values().flat_map(|pod| pod.profile.iter());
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

fn member_operations(edits: &MemberEdits) -> impl Iterator<Item = Operation<'_>> {
    edits.iter().map(|((set, adds), elements)| {
        let operation = if *adds {
            Operation::AddElements
        } else {
            Operation::DeleteElements
        };
        operation(set, elements.iter().collect())
    })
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
