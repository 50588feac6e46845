//! Works out which members join and leave the installed sets when some peers have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::Family;
use fairlead_model::plan::PeerSetName;

use super::Table;
use crate::loopback::size_for;
use crate::peer_sets::peer_set_names;
use crate::ruleset::{MAX_ELEMENTS, ResolvedTier};
use crate::state::{Element, SetState, TableState, octets};

/// A part of the table, as it is and as it should be.
struct Part<'a> {
    had: &'a mut TableState,
    wanted: &'a mut TableState,
    /// Every set has room for its new members.
    has_room: bool,
}

impl<K> Table<K> {
    /// Adds the members that leave a set to `had`, and those that join one to `wanted`. Returns whether every
    /// set has room for them.
    pub(super) fn take_member_changes(&mut self, had: &mut TableState, wanted: &mut TableState) -> bool {
        let changes = std::mem::take(&mut self.changed_members);
        let mut part = Part {
            had,
            wanted,
            has_room: true,
        };
        for (name, addresses) in &changes {
            for set in Family::ALL
                .into_iter()
                .flat_map(|family| peer_set_names(name, family))
            {
                let is_member = |address| self.retained.is_member(&self.plan, name, address);
                part.edit(&self.installed, &set, addresses.iter().copied(), is_member);
            }
        }
        if !self.resolved.is_empty() && !changes.is_empty() {
            self.edit_resolved_sets(&changes.into_values().flatten().collect(), &mut part);
        }
        part.has_room
    }

    fn edit_resolved_sets(&self, changed: &BTreeSet<IpAddr>, part: &mut Part<'_>) {
        let mut tiers = BTreeMap::<_, (&ResolvedTier, Vec<&str>)>::new();
        for (set, tier) in &self.resolved {
            tiers
                .entry(Arc::as_ptr(tier))
                .or_insert((tier, Vec::new()))
                .1
                .push(set);
        }
        for (tier, sets) in tiers.into_values() {
            let installed = sets.iter().filter_map(|set| self.installed.sets.get(*set));
            let elements: usize = installed.map(|set| set.elements.len()).sum();
            let members = tier.members(|name| self.members_among(name, changed));
            // A tier that has outgrown its limit is listed when the table is rebuilt.
            let Some(members) = members.filter(|_| elements <= MAX_ELEMENTS) else {
                part.has_room = false;
                return;
            };
            let none = BTreeSet::new();
            for set in sets {
                let members = members.get(set).unwrap_or(&none);
                let is_member = |address| members.contains(&address);
                match self.installed.sets.get(set) {
                    // Most sets are small, and a relist can change thousands of pods.
                    Some(installed) if installed.elements.len() < changed.len() => {
                        let held = installed.elements.iter().filter_map(Element::address);
                        let addresses = held
                            .filter(|held| changed.contains(held))
                            .chain(members.iter().copied());
                        part.edit(&self.installed, set, addresses, is_member);
                    }
                    _ => part.edit(&self.installed, set, changed.iter().copied(), is_member),
                }
            }
        }
    }

    /// A selector that has left the plan keeps its installed members, since pods may still have its old rules.
    fn members_among(&self, name: &PeerSetName, addresses: &BTreeSet<IpAddr>) -> Vec<IpAddr> {
        if let Some(set) = self.plan.peer_sets.get(name) {
            let retained = self
                .retained
                .members_by_port(name)
                .and_then(|sets| sets.get(&name.port));
            let members = [&set.members].into_iter().chain(retained);
            return members
                .flat_map(|members| members.intersection(addresses))
                .copied()
                .collect();
        }
        let sets = Family::ALL
            .into_iter()
            .flat_map(|family| peer_set_names(name, family));
        let elements = sets
            .filter_map(|set| self.installed.sets.get(&set))
            .flat_map(|set| set.elements.iter());
        elements
            .filter_map(Element::address)
            .filter(|held| addresses.contains(held))
            .collect()
    }
}

impl Part<'_> {
    /// Corrects these addresses in a set, unless it is not installed or is being deleted.
    fn edit(
        &mut self,
        table: &TableState,
        set: &str,
        addresses: impl Iterator<Item = IpAddr>,
        is_member: impl Fn(IpAddr) -> bool,
    ) {
        let Some(installed) = table.sets.get(set).filter(|_| !self.had.sets.contains_key(set)) else {
            return;
        };
        let definition = installed.definition;
        let mut left = BTreeSet::new();
        let mut joined = BTreeSet::new();
        for address in addresses {
            let element = Element::new(octets(address));
            let is_of_family = element.key.len() == definition.key_length as usize;
            match (
                installed.elements.contains(&element),
                is_of_family && is_member(address),
            ) {
                (true, false) => _ = left.insert(element),
                (false, true) => _ = joined.insert(element),
                _ => {}
            }
        }
        if left.is_empty() && joined.is_empty() {
            return;
        }
        let members = installed.elements.len() + joined.len() - left.len();
        self.has_room &= size_for(members, definition.size) == definition.size;
        for (part, elements) in [(&mut *self.had, left), (&mut *self.wanted, joined)] {
            let elements = Arc::new(elements);
            part.sets.insert(set.into(), SetState { definition, elements });
        }
    }
}
