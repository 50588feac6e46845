//! The peers from before the agent started. A peer set keeps them until it is synced.
//!
//! The rule is that of the nftables back end. An unsynced set has its known members and those that
//! are installed, or else saved. It loses an address that leaves it, and one whose local pod changes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::address::AddressSet;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{NodePlan, PeerPort, PeerSetName, PlanUpdate};
use fairlead_model::policy::Direction;

use crate::acl::{Acl, Acls, Purpose};

type MembersByPort = BTreeMap<PeerPort, AddressSet>;

#[derive(Debug, Default)]
pub(crate) struct Retained {
    /// The saved plan's members, by selector.
    saved: BTreeMap<Arc<str>, MembersByPort>,
    /// The addresses that have left each selector's sets.
    removed: BTreeMap<Arc<str>, AddressSet>,
    /// The local addresses whose pod has changed. A membership does not pass on with an address.
    reassigned: AddressSet,
    /// The pod at each local address, if known.
    owners: Option<BTreeMap<IpAddr, Uid>>,
}

impl Retained {
    pub fn from_saved(plan: &NodePlan) -> Self {
        let owners = Some(plan.owners()).filter(|owners| !owners.is_empty());
        let mut retained = Self {
            owners,
            ..Self::default()
        };
        for (name, set) in &plan.peer_sets {
            let sets = retained.saved.entry(name.selector.clone()).or_default();
            sets.insert(name.port, set.members.iter().copied().collect());
        }
        retained
    }

    /// Applies `update` to `plan`, and notes what it revokes. Returns whether it revokes anything.
    pub fn apply(&mut self, plan: &mut NodePlan, update: &PlanUpdate) -> bool {
        let mut removals = Vec::new();
        for (name, change) in &update.peer_sets {
            let removed: Vec<_> = match change {
                Some(change) => change.removed.clone(),
                // A named port's set goes with its last known member.
                None => plan
                    .peer_sets
                    .get(name)
                    .into_iter()
                    .flat_map(|set| set.members.clone())
                    .collect(),
            };
            removals.extend(removed.into_iter().map(|address| (&name.selector, address)));
        }
        plan.apply(update);
        let reassigned = if update.is_only_of_peers() {
            Vec::new()
        } else {
            self.follow_owners(plan)
        };
        if plan.peer_sets.values().all(|set| set.synced) {
            *self = Self {
                owners: self.owners.take(),
                ..Self::default()
            };
            return false;
        }

        let is_unsynced = |selector: &Arc<str>| {
            plan.peer_sets
                .iter()
                .any(|(name, set)| name.selector == *selector && !set.synced)
        };
        self.saved.retain(|selector, _| is_unsynced(selector));
        for (selector, address) in &removals {
            self.removed
                .entry(Arc::clone(selector))
                .or_default()
                .insert((*address).into());
        }
        for address in &reassigned {
            self.reassigned.insert((*address).into());
        }
        !removals.is_empty() || !reassigned.is_empty()
    }

    /// The members that the sets of `name`'s selector keep on an endpoint that holds `installed`.
    pub fn members(&self, name: &PeerSetName, direction: Direction, installed: &Acls) -> MembersByPort {
        let mut members = MembersByPort::new();
        // An empty set has no ACL, so it is our Block that shows that the endpoint has been written.
        if !installed.contains(&Acl::for_all_traffic(direction, Purpose::Block)) {
            members = self.saved.get(&name.selector).cloned().unwrap_or_default();
        }
        let purpose = purpose_of(name);
        for acl in installed
            .iter()
            .filter(|acl| acl.direction == direction && acl.purpose == purpose)
        {
            let first_port = acl.traffic.ports.iter().flat_map(|ports| ports.ranges()).next();
            let port = match (name.port, first_port) {
                (PeerPort::Irrelevant, _) => PeerPort::Irrelevant,
                (_, Some(range)) => PeerPort::Number(*range.start()),
                (_, None) => continue,
            };
            if let Some(addresses) = &acl.traffic.addresses {
                members.entry(port).or_default().insert_all(addresses);
            }
        }
        let mut revoked = self.removed.get(&name.selector).cloned().unwrap_or_default();
        revoked.insert_all(&self.reassigned);
        members
            .into_iter()
            .map(|(port, addresses)| (port, addresses.difference(&revoked)))
            .collect()
    }

    /// The peers that an ACL with no `Id` keeps. It could be any set's, so it loses what any set has lost.
    pub fn untagged_members(&self, acl: &Acl) -> AddressSet {
        let members = acl.traffic.addresses.clone().unwrap_or_default();
        self.removed
            .values()
            .fold(members.difference(&self.reassigned), |rest, gone| {
                rest.difference(gone)
            })
    }

    /// Returns the addresses whose pod has changed.
    fn follow_owners(&mut self, plan: &NodePlan) -> Vec<IpAddr> {
        let owners = plan.owners();
        let before = self
            .owners
            .replace(owners.clone())
            .unwrap_or_else(|| owners.clone());
        let addresses = before.keys().chain(owners.keys()).copied();
        addresses
            .filter(|address| before.get(address) != owners.get(address))
            .collect()
    }
}

/// The tag by which a set's ACLs are found again.
pub(crate) fn purpose_of(name: &PeerSetName) -> Purpose {
    Purpose::Pods(Some(Digest::of(&name.selector).to_string()))
}
