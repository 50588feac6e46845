//! Loads a namespace's large change a step at a time, so that other namespaces' changes go in between.
//!
//! The steps add sets and chains that nothing refers to yet, while the namespace's pods keep their old rules.
//! The last step switches all those pods at once. What they no longer need is then deleted, again in steps.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_dataplane::services;
use fairlead_model::Uid;
use fairlead_model::address::Family;
use fairlead_model::plan::{Action, Endpoint, NodePlan, Peers, PlanUpdate, Profile, Tier, TierKind};

use super::Table;
use crate::enforcer::Stats;
use crate::kernel::{Nftables, Rejection};
use crate::peer_sets::{peer_families, peer_set_name};
use crate::ruleset::{Hold, PodEntries, Ruleset, Set};
use crate::state::TableState;
use crate::{batches, diff};

/// A step writes about this many rules and elements. One peer set, or the deletion of one pod's chains,
/// can take more.
const STEP_OBJECTS: usize = 8000;
/// A match becomes a rule for each family, and each of those has a twin for the reply check.
const RULES_PER_MATCH: usize = 4;
/// A set costs more than its few objects, because the kernel searches all its sets for each of them.
const OBJECTS_PER_SET: usize = 32;
/// A namespace that keeps changing would never get its switch. After this many changes to pods that were
/// ready, further ones wait for the next switch.
const MAX_RESTARTS: u32 = 3;

#[derive(Default)]
pub(super) struct Staging {
    /// The namespaces take turns.
    namespaces: Vec<Staged>,
    /// These keep old sets and chains until a step deletes them.
    retired: Vec<Hold>,
    /// These pods have lost an address or a link, which another pod may need at once.
    urgent: BTreeSet<Uid>,
    /// These pods have an address for which the table has no rules yet.
    arrived: BTreeSet<Uid>,
}

#[derive(Default)]
struct Staged {
    namespace: String,
    restarts: u32,
    waiting: BTreeSet<Uid>,
    /// These pods' chains are in the kernel, or in `loading`.
    ready: PodEntries,
    /// The kernel has a first part of each of these chains and fixed sets, or nothing yet.
    loading: Option<TableState>,
    holds: Vec<Hold>,
    /// These pods are ready, and must be built again after the switch.
    outdated: BTreeSet<Uid>,
}

impl Staged {
    fn new(namespace: String, waiting: BTreeSet<Uid>) -> Self {
        Self {
            namespace,
            waiting,
            ..Self::default()
        }
    }

    fn add(&mut self, pods: Vec<Uid>) {
        self.restarts += u32::from(pods.iter().any(|pod| self.ready.contains(pod)));
        for pod in pods {
            if self.restarts > MAX_RESTARTS && self.ready.contains(&pod) {
                self.outdated.insert(pod);
            } else {
                self.ready.remove(&pod);
                self.waiting.insert(pod);
            }
        }
    }

    fn remove(&mut self, pod: &Uid) {
        self.waiting.remove(pod);
        self.ready.remove(pod);
        self.outdated.remove(pod);
    }
}

impl Staging {
    /// Call this before `update` is applied to `plan`.
    pub fn note_moves(&mut self, plan: &NodePlan, update: &PlanUpdate) {
        for (uid, new) in &update.endpoints {
            let old = plan.endpoints.get(uid);
            let has_all_of = |pod: Option<&Endpoint>, other: &Endpoint| {
                pod.map_or(other.addresses.is_empty(), |pod| {
                    pod.addresses.is_superset(&other.addresses) && pod.links.is_superset(&other.links)
                })
            };
            if new.is_none() || old.is_some_and(|old| !has_all_of(new.as_ref(), old)) {
                self.urgent.insert(uid.clone());
            } else if new.as_ref().is_some_and(|new| !has_all_of(old, new)) {
                self.arrived.insert(uid.clone());
            }
        }
    }

    pub fn has(&self, pod: &Uid) -> bool {
        let has_pod = |staged: &Staged| staged.waiting.contains(pod) || staged.ready.contains(pod);
        self.namespaces.iter().any(has_pod)
    }
}

impl<K: Nftables> Table<K> {
    /// Returns whether some pods have yet to get their new rules.
    pub fn is_staging(&self) -> bool {
        !self.staging.namespaces.is_empty()
    }

    /// Returns whether [`Self::write`] has more to do.
    pub fn has_steps_left(&self) -> bool {
        self.is_staging() || !self.staging.retired.is_empty()
    }

    /// Returns whether a new sandbox at one of these addresses lacks its rules. With none, any sandbox counts.
    pub fn is_staging_sandbox(&self, addresses: &[IpAddr]) -> bool {
        if addresses.is_empty() || !self.is_staging() {
            return !self.staging.arrived.is_empty();
        }
        let has_address = |pod: &Endpoint| addresses.iter().any(|ip| pod.addresses.contains(ip));
        let mut pods = self.plan.endpoints.iter();
        pods.any(|(uid, pod)| has_address(pod) && self.staging.has(uid))
    }

    /// Moves the pods of large changes from `changed_pods` to the staging.
    pub(super) fn stage_large_changes(&mut self) {
        let urgent = std::mem::take(&mut self.staging.urgent);
        for staged in &mut self.staging.namespaces {
            for uid in &urgent {
                staged.remove(uid);
            }
        }
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for uid in &self.changed_pods {
            // An urgent pod that has nothing left to filter is taken out of the table now, and staged too.
            if let Some(pod) = self.plan.endpoints.get(uid)
                && (!urgent.contains(uid) || (pod.addresses.is_empty() && pod.links.is_empty()))
            {
                let pods = by_namespace.entry(pod.pod.namespace.to_string());
                pods.or_default().push(uid.clone());
            }
        }
        for (namespace, pods) in by_namespace {
            let namespaces = &self.staging.namespaces;
            let position = namespaces.iter().position(|staged| staged.namespace == namespace);
            if position.is_none() && self.fits_a_step(&pods) {
                continue;
            }
            for uid in pods.iter().filter(|uid| !urgent.contains(uid)) {
                self.changed_pods.remove(uid);
            }
            match position {
                Some(position) => self.staging.namespaces[position].add(pods),
                None => self
                    .staging
                    .namespaces
                    .push(Staged::new(namespace, pods.into_iter().collect())),
            }
        }
        let mut arrived = std::mem::take(&mut self.staging.arrived);
        arrived.retain(|uid| self.staging.has(uid));
        self.staging.arrived = arrived;
    }

    /// Keeps the present chains of these pods for later steps to delete, if they are too large for this one.
    pub(super) fn retire_if_large(&mut self, pods: &BTreeSet<Uid>) {
        let Some(ref_counts) = &mut self.ref_counts else {
            return;
        };
        let holds = ref_counts.holds_of(pods);
        let objects = holds
            .iter()
            .map(|hold| installed_objects(hold.names(), &self.installed));
        if objects.sum::<usize>() > STEP_OBJECTS {
            ref_counts.hold(&holds);
            self.staging.retired.extend(holds);
        }
    }

    pub(super) fn take_step(&mut self, stats: &mut Stats) -> Result<(), Rejection> {
        // Deleting comes first, so that the kernel never holds more than two versions of a namespace.
        if !self.staging.retired.is_empty() {
            let had = self.release_retired();
            return self.write_part(had, TableState::default(), stats);
        }
        if !self.is_staging() {
            return Ok(());
        }
        let mut staged = self.staging.namespaces.remove(0);
        if staged.loading.is_none() {
            if staged.waiting.is_empty() {
                return self.switch(staged, stats);
            }
            let (pods, _) = self.first_step(&staged.waiting);
            let (mut sets, _) = self.missing_sets(&pods);
            self.resolved.append(&mut sets.resolved);
            // A peer set goes in whole, so that its members can change like any other's from then on.
            if !sets.sets.is_empty() {
                self.hold(
                    &mut staged,
                    sets.sets.keys().map(|name| Hold::of_set(name)).collect(),
                );
                self.staging.namespaces.push(staged);
                return self.write_part(TableState::default(), TableState::from(&sets), stats);
            }
            self.build_chains(&mut staged, &pods);
        }
        let loaded = self.load_one_batch(&mut staged, stats);
        self.staging.namespaces.push(staged);
        loaded
    }

    fn hold(&mut self, staged: &mut Staged, holds: Vec<Hold>) {
        if let Some(ref_counts) = &mut self.ref_counts {
            ref_counts.hold(&holds);
        }
        staged.holds.extend(holds);
    }

    fn build_chains(&mut self, staged: &mut Staged, pods: &BTreeSet<Uid>) {
        let mut ruleset = Ruleset::of_pods(pods, &self.plan, &self.allow_to_node, &self.installed);
        self.resolved.append(&mut ruleset.resolved);
        let holds = ruleset.pods.holds();
        let held: BTreeSet<_> = holds.iter().flat_map(Hold::names).collect();
        let mut objects = TableState::from(&ruleset);
        objects.sets.retain(|name, _| held.contains(&**name));
        objects.chains.retain(|name, _| held.contains(&**name));
        self.hold(staged, holds);
        staged.loading = Some(objects);
        staged.waiting.retain(|uid| !pods.contains(uid));
        staged.ready.extend(ruleset.pods);
    }

    fn load_one_batch(&mut self, staged: &mut Staged, stats: &mut Stats) -> Result<(), Rejection> {
        let Some(objects) = staged.loading.take() else {
            return Ok(());
        };
        let none = TableState::default();
        let mut batches = batches::divide(diff::remainder(&self.installed, &objects), &none).into_iter();
        if let Some(batch) = batches.next() {
            self.commit_and_record(&batch.operations, stats)?;
            self.counters_changed = true;
        }
        let is_done = batches.next().is_none();
        drop(batches);
        staged.loading = (!is_done).then_some(objects);
        Ok(())
    }

    fn switch(&mut self, staged: Staged, stats: &mut Stats) -> Result<(), Rejection> {
        let pods = staged.ready.pods();
        self.staging
            .arrived
            .retain(|uid| !pods.contains(uid) || staged.outdated.contains(uid));
        if !staged.outdated.is_empty() {
            self.staging
                .namespaces
                .push(Staged::new(staged.namespace, staged.outdated));
        }
        self.staging.retired.extend(staged.holds);
        self.retire_if_large(&pods);
        let Some(ref_counts) = &mut self.ref_counts else {
            return Ok(());
        };
        let [had, wanted] = ref_counts.replace_pods(&pods, staged.ready.into(), &self.installed);
        self.write_part(had, wanted, stats)
    }

    /// Returns one step's worth of the sets and chains that nothing needs any more.
    fn release_retired(&mut self) -> TableState {
        let mut unused = TableState::default();
        let mut objects = 0;
        while objects < STEP_OBJECTS
            && let Some(hold) = self.staging.retired.pop()
        {
            let names = self.ref_counts.as_mut().map(|counts| counts.release(&hold));
            for name in names.iter().flatten() {
                unused.copy_from(&self.installed, name);
                objects += installed_objects([&**name], &self.installed);
            }
        }
        unused
    }

    fn fits_a_step(&self, pods: &[Uid]) -> bool {
        let (first, objects) = self.first_step(pods);
        first.len() == pods.len() && objects <= STEP_OBJECTS && self.missing_sets(&first).1
    }

    /// Returns as many of the pods as one step can build, and about how many objects their chains have.
    fn first_step<'a>(&self, pods: impl IntoIterator<Item = &'a Uid>) -> (BTreeSet<Uid>, usize) {
        let mut chosen = BTreeSet::new();
        let mut profiles = BTreeSet::new();
        let mut objects = 0;
        for uid in pods {
            let Some(pod) = self.plan.endpoints.get(uid) else {
                continue;
            };
            if objects <= STEP_OBJECTS && profiles.insert(Arc::as_ptr(&pod.profile)) {
                objects += chain_objects(&pod.profile);
            }
            if profiles.contains(&Arc::as_ptr(&pod.profile)) {
                chosen.insert(uid.clone());
            }
        }
        (chosen, objects)
    }

    /// Returns one step's worth of the peer sets that these pods need and the table lacks, and whether all
    /// of them take less than that.
    fn missing_sets(&self, pods: &BTreeSet<Uid>) -> (Ruleset, bool) {
        let profiles = pods.iter().filter_map(|uid| self.plan.endpoints.get(uid));
        let mut tiers = profiles.flat_map(|pod| pod.profile.iter().flat_map(|(_, filter)| &filter.tiers));
        if tiers.any(has_sets_of_its_own) {
            return self.missing_sets_of_chains(pods);
        }
        let mut seen = BTreeSet::new();
        let mut missing = Ruleset::default();
        let mut objects = 0;
        for pod in pods.iter().filter_map(|uid| self.plan.endpoints.get(uid)) {
            let families = peer_families(&self.plan, pod);
            if !seen.insert((Arc::as_ptr(&pod.profile), families)) {
                continue;
            }
            let rules = pod.profile.iter().flat_map(|(_, filter)| filter.rules());
            for (name, action) in rules.flat_map(|rule| rule.peers.sets().map(|name| (name, rule.action))) {
                for &family in families {
                    let set = peer_set_name(name, family, action);
                    if self.installed.has(&set) || missing.sets.contains_key(&set) {
                        continue;
                    }
                    let members = self.retained.members(&self.plan, name);
                    let members: BTreeSet<_> = members.filter(|ip| Family::of(*ip) == family).collect();
                    objects += OBJECTS_PER_SET + members.len();
                    missing.sets.insert(set, Set::Peers(family, members));
                    if objects > STEP_OBJECTS {
                        return (missing, false);
                    }
                }
            }
        }
        (missing, true)
    }

    /// This is slower, since it builds the pods' chains to see which sets they need.
    fn missing_sets_of_chains(&self, pods: &BTreeSet<Uid>) -> (Ruleset, bool) {
        let mut built = Ruleset::of_pods(pods, &self.plan, &self.allow_to_node, &self.installed);
        let mut missing = Ruleset::default();
        let mut objects = 0;
        for (name, set) in built.sets {
            objects += match &set {
                Set::Peers(_, members) => OBJECTS_PER_SET + members.len(),
                Set::Learned(_) if !self.installed.has(&name) => OBJECTS_PER_SET,
                _ => continue,
            };
            missing.resolved.extend(built.resolved.remove_entry(&name));
            missing.sets.insert(name, set);
            if objects > STEP_OBJECTS {
                return (missing, false);
            }
        }
        (missing, true)
    }
}

/// A resolved tier, a domain name and a Pass need sets that the plan does not name.
fn has_sets_of_its_own(tier: &Tier) -> bool {
    tier.kind != TierKind::NetworkPolicy
        || tier
            .rules
            .iter()
            .any(|rule| rule.action == Action::Pass || matches!(rule.peers, Peers::Domains(_)))
}

/// Estimates the rules of a pod's chains, and the elements of their fixed sets.
fn chain_objects(profile: &Profile) -> usize {
    let rules = profile.iter().flat_map(|(_, filter)| filter.rules());
    let objects = rules.map(|rule| {
        let (sets, ranges) = match &rule.peers {
            Peers::Any => (0, 0),
            Peers::Domains(patterns) => (patterns.len(), 0),
            Peers::Only { cidrs, sets } => (sets.len(), cidrs.ranges().count()),
        };
        let per_service = |ports: usize| RULES_PER_MATCH * sets.max(1) + 2 * (ranges + ports);
        let services = services(&rule.ports).into_iter();
        let ports = services.map(|service| service.map_or(0, |(_, ports)| ports.ranges().count() - 1));
        ports.map(per_service).sum::<usize>()
    });
    objects.sum()
}

/// The kernel deletes a set's elements in the background, so they do not count.
fn installed_objects<'a>(names: impl IntoIterator<Item = &'a str>, installed: &TableState) -> usize {
    let objects = |name| {
        installed
            .chains
            .get(name)
            .map_or(OBJECTS_PER_SET, |chain| chain.rules.len())
    };
    names.into_iter().map(objects).sum()
}
