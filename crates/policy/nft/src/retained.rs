//! The peers that were installed when the agent started. A set keeps them until it is synced.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::Uid;
use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{NodePlan, PeerPort, PeerSetName, PlanUpdate};

use crate::ruleset::ip_version;
use crate::state::TableState;

const PREFIX: &str = "pods";

/// The name in the kernel: `pods4_DIGEST`, with `_PORT` for a named port's number.
pub(crate) fn pod_set(name: &PeerSetName, family: Family) -> String {
    let stem = format!("{PREFIX}{}_{}", ip_version(family), Digest::of(&name.selector));
    match name.port {
        PeerPort::Number(number) => format!("{stem}_{number}"),
        PeerPort::Irrelevant | PeerPort::Unknown => stem,
    }
}

#[derive(Debug, Default)]
pub(crate) struct Retained {
    /// By the selector's digest.
    sets: BTreeMap<String, BTreeMap<PeerPort, BTreeSet<IpAddr>>>,
    /// Of the local addresses, if known. A membership is the pod's, and does not pass on with its address.
    owners: Option<BTreeMap<IpAddr, Uid>>,
}

impl Retained {
    /// Moves a saved plan's members here, since they may be behind the kernel's.
    pub fn take_from(saved: &mut NodePlan) -> Self {
        let mut retained = Self {
            owners: Some(saved.owners()).filter(|owners| !owners.is_empty()),
            ..Self::default()
        };
        for (name, set) in &mut saved.peer_sets {
            retained
                .sets
                .entry(key(name))
                .or_default()
                .insert(name.port, std::mem::take(set).members);
        }
        retained
    }

    /// Where the kernel has a selector's sets, they replace what was saved.
    pub fn adopt(&mut self, installed: &TableState) {
        let mut found = Self::default();
        for (name, set) in installed.sets.iter().filter(|(name, _)| name.starts_with(PREFIX)) {
            let mut parts = name.split('_').skip(1);
            let Some(digest) = parts.next() else { continue };
            let port = parts
                .next()
                .and_then(|number| number.parse().ok())
                .map_or(PeerPort::Irrelevant, PeerPort::Number);
            let members = found
                .sets
                .entry(digest.into())
                .or_default()
                .entry(port)
                .or_default();
            members.extend(set.elements.iter().filter_map(|element| element.address()));
        }
        self.sets.extend(found.sets);
    }

    /// Lets go of whatever `plan`, to which `update` is already applied, knows better. Returns the
    /// members that their set, now synced, does not have.
    pub fn yield_to(&mut self, plan: &NodePlan, update: &PlanUpdate) -> BTreeSet<IpAddr> {
        if self.sets.is_empty() {
            return BTreeSet::new();
        }
        let synced = plan.peer_sets.iter().filter(|(_, set)| set.synced);
        let lapsed =
            synced.filter_map(|(name, set)| Some(self.sets.get(&key(name))?.get(&name.port)? - &set.members));
        let lapsed = lapsed.flatten().collect();
        let unsynced = plan.peer_sets.iter().filter(|(_, set)| !set.synced);
        let unsynced: BTreeSet<_> = unsynced.map(|(name, _)| key(name)).collect();
        self.sets.retain(|digest, _| unsynced.contains(digest));
        // That a local pod is no member may only mean that its namespace is not yet listed.
        let owners = plan.owners();
        let before = self
            .owners
            .replace(owners.clone())
            .unwrap_or_else(|| owners.clone());
        let changed_hands = before
            .keys()
            .chain(owners.keys())
            .filter(|address| before.get(address) != owners.get(address));
        for address in changed_hands {
            self.sets
                .values_mut()
                .flat_map(BTreeMap::values_mut)
                .for_each(|members| _ = members.remove(address));
        }
        for (name, change) in &update.peer_sets {
            if let (Some(members), Some(change)) = (
                self.sets
                    .get_mut(&key(name))
                    .and_then(|sets| sets.get_mut(&name.port)),
                change,
            ) {
                change
                    .removed
                    .iter()
                    .for_each(|address| _ = members.remove(address));
            }
        }
        lapsed
    }

    pub fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    pub fn members<'a>(
        &'a self,
        plan: &'a NodePlan,
        name: &PeerSetName,
    ) -> impl Iterator<Item = IpAddr> + use<'a> {
        self.parts(plan, name).flatten().copied()
    }

    pub fn is_member(&self, plan: &NodePlan, name: &PeerSetName, address: IpAddr) -> bool {
        self.parts(plan, name).any(|members| members.contains(&address))
    }

    pub fn port_numbers(&self, name: &PeerSetName) -> impl Iterator<Item = u16> {
        self.sets
            .get(&key(name))
            .into_iter()
            .flat_map(BTreeMap::keys)
            .filter_map(|port| match port {
                PeerPort::Number(number) => Some(*number),
                PeerPort::Irrelevant | PeerPort::Unknown => None,
            })
    }

    fn parts<'a>(
        &'a self,
        plan: &'a NodePlan,
        name: &PeerSetName,
    ) -> impl Iterator<Item = &'a BTreeSet<IpAddr>> + use<'a> {
        let kept = (!self.sets.is_empty())
            .then(|| self.sets.get(&key(name))?.get(&name.port))
            .flatten();
        plan.peer_sets
            .get(name)
            .map(|set| &set.members)
            .into_iter()
            .chain(kept)
    }
}

fn key(name: &PeerSetName) -> String {
    Digest::of(&name.selector).to_string()
}
