//! The members that peer sets had before the agent started.
//!
//! After a restart, a peer set is unsynced until other nodes' pods have been listed. Until then it has its
//! known members, and also those that are installed in the dataplane, or else saved in the checkpoint. It
//! loses a retained address when a known member with that address leaves it, and when the local pod at that
//! address changes. A set with nothing to retain is in doubt, and the rules that name it fail closed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::address::AddressSet;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Filter, NodePlan, PeerPort, PeerSetName, Peers, PlanUpdate, Rule, Tier};
use fairlead_model::ports::Ports;
use fairlead_policy_engine::{Unenforceable, fail_closed};

/// The members of one selector's peer sets. A named port has a set for each of its numbers.
pub type MembersByPort = BTreeMap<PeerPort, BTreeSet<IpAddr>>;

/// The name by which a back end finds a selector's sets again in the dataplane.
pub fn selector_digest(name: &PeerSetName) -> String {
    Digest::of(&name.selector).to_string()
}

/// What an update took away from the retained members.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Revocations {
    /// Retained members that their set, now synced, turns out not to have.
    pub stale_members: BTreeSet<IpAddr>,
    /// A set that is still unsynced may have lost a retained member, even if the update does not name it.
    pub affects_unsynced_sets: bool,
}

#[derive(Debug, Default)]
pub struct RetainedPeers {
    /// The key is a [`selector_digest`].
    selectors: BTreeMap<String, RetainedSets>,
    /// The addresses that have left a set, and the local ones whose pod has changed. An address's new pod does not
    /// inherit its set membership.
    revoked: BTreeSet<IpAddr>,
    /// The pod at each local address, if that is known.
    owners: Option<BTreeMap<IpAddr, Uid>>,
}

#[derive(Debug)]
struct RetainedSets {
    members: MembersByPort,
    /// The members come from a run that had synced them, as far as can be told.
    is_complete: bool,
}

impl RetainedPeers {
    /// Retains the members of a saved plan. The first live update must be applied to an empty plan.
    pub fn from_saved(saved: &NodePlan) -> Self {
        Self::take_from(&mut saved.clone())
    }

    /// Moves the members out of a saved plan, and leaves its sets empty and unsynced.
    pub fn take_from(saved: &mut NodePlan) -> Self {
        let mut retained = Self {
            owners: Some(saved.owners()).filter(|owners| !owners.is_empty()),
            ..Self::default()
        };
        for (name, set) in &mut saved.peer_sets {
            let set = std::mem::take(set);
            let sets = retained
                .selectors
                .entry(selector_digest(name))
                .or_insert(RetainedSets {
                    members: MembersByPort::new(),
                    is_complete: true,
                });
            sets.is_complete &= set.synced;
            sets.members.insert(name.port, set.members);
        }
        retained
    }

    /// Replaces a selector's saved members with those installed in the dataplane, which are never older.
    pub fn adopt(&mut self, selector_digest: String, installed: MembersByPort) {
        // The dataplane does not say whether a set was synced when it was written. Only the checkpoint does.
        let saved = self.selectors.get(&selector_digest);
        let is_complete = saved.is_some_and(|saved| saved.is_complete);
        let sets = RetainedSets {
            members: installed,
            is_complete,
        };
        self.selectors.insert(selector_digest, sets);
    }

    /// Applies `update` to `plan`, and drops the retained members that the plan now knows better.
    pub fn apply(&mut self, plan: &mut NodePlan, update: &PlanUpdate) -> Revocations {
        // A named port's set is removed with its last known member, and the update does not list that member.
        let mut removals = Vec::new();
        for (name, change) in &update.peer_sets {
            if change.is_none()
                && let Some(set) = plan.peer_sets.get_mut(name)
            {
                removals.push((name, std::mem::take(&mut set.members)));
            }
        }
        plan.apply(update);
        let reassigned = if update.is_only_of_peers() && self.owners.is_some() {
            BTreeSet::new()
        } else {
            self.update_owners(plan)
        };
        let stale_members = self.stale_members(plan);

        let unsynced = plan.peer_sets.iter().filter(|(_, set)| !set.synced);
        let unsynced: BTreeSet<_> = unsynced.map(|(name, _)| selector_digest(name)).collect();
        self.selectors.retain(|digest, _| unsynced.contains(digest));
        if unsynced.is_empty() {
            self.revoked.clear();
            return Revocations {
                stale_members,
                affects_unsynced_sets: false,
            };
        }

        for (name, change) in &update.peer_sets {
            if let Some(change) = change {
                removals.push((name, change.removed.iter().copied().collect()));
            }
        }
        removals.retain(|(_, addresses)| !addresses.is_empty());
        let affects_unsynced_sets = !removals.is_empty() || !reassigned.is_empty();
        for (name, addresses) in removals {
            let digest = selector_digest(name);
            if let Some(sets) = self.selectors.get_mut(&digest) {
                sets.remove(&addresses);
            }
            self.revoked.extend(addresses);
        }
        for sets in self.selectors.values_mut() {
            sets.remove(&reassigned);
        }
        self.revoked.extend(reassigned);
        Revocations {
            stale_members,
            affects_unsynced_sets,
        }
    }

    /// Whether no set retains anything, so that the plan's own members are all there are.
    pub fn is_empty(&self) -> bool {
        self.selectors.is_empty()
    }

    /// The known and the retained members of a set. An address may come twice.
    pub fn members<'a>(
        &'a self,
        plan: &'a NodePlan,
        name: &PeerSetName,
    ) -> impl Iterator<Item = IpAddr> + use<'a> {
        self.known_and_retained(plan, name).flatten().copied()
    }

    pub fn is_member(&self, plan: &NodePlan, name: &PeerSetName, address: IpAddr) -> bool {
        self.known_and_retained(plan, name)
            .any(|members| members.contains(&address))
    }

    /// The retained members of every set that has `name`'s selector.
    pub fn members_by_port(&self, name: &PeerSetName) -> Option<&MembersByPort> {
        self.sets_of(name).map(|sets| &sets.members)
    }

    /// The addresses that some set must not retain. A back end that reads installed members from each endpoint,
    /// and so cannot [`adopt`](Self::adopt) them, subtracts these.
    pub fn revoked(&self) -> AddressSet {
        self.revoked.iter().copied().collect()
    }

    /// Whether a set is unsynced and has no complete list of members from an earlier run. Its local members
    /// do not lift the doubt. A set that was saved as synced and empty is not in doubt.
    pub fn is_in_doubt(&self, plan: &NodePlan, name: &PeerSetName) -> bool {
        let is_synced = plan.peer_sets.get(name).is_some_and(|set| set.synced);
        !is_synced && !self.sets_of(name).is_some_and(|sets| sets.is_complete)
    }

    /// The filter to install in place of `filter`: it has been through [`fail_closed`] and
    /// [`resolve_unknown_ports`]. Its sets are to be filled from [`Self::members`].
    ///
    /// `is_refused` is asked about the rules of `filter`. The result also depends on whether their sets are
    /// synced, so a back end must call this again when that changes, even if the endpoint does not.
    pub fn degrade(&self, plan: &NodePlan, filter: &Filter, is_refused: impl Fn(&Rule) -> bool) -> Filter {
        let closed = fail_closed(filter, |rule| {
            if is_refused(rule) {
                Some(Unenforceable::Unusable)
            } else if rule.peers.sets().any(|name| self.is_in_doubt(plan, name)) {
                Some(Unenforceable::MissingPeers)
            } else {
                None
            }
        });
        resolve_unknown_ports(&closed, |name| {
            self.members_by_port(name)
                .into_iter()
                .flat_map(BTreeMap::keys)
                .copied()
                .collect()
        })
    }

    fn sets_of(&self, name: &PeerSetName) -> Option<&RetainedSets> {
        // This spares a hash for each lookup once everything is synced.
        if self.is_empty() {
            return None;
        }
        self.selectors.get(&selector_digest(name))
    }

    fn known_and_retained<'a>(
        &'a self,
        plan: &'a NodePlan,
        name: &PeerSetName,
    ) -> impl Iterator<Item = &'a BTreeSet<IpAddr>> + use<'a> {
        let known = plan.peer_sets.get(name).map(|set| &set.members);
        let retained = self.members_by_port(name).and_then(|sets| sets.get(&name.port));
        known.into_iter().chain(retained)
    }

    fn stale_members(&self, plan: &NodePlan) -> BTreeSet<IpAddr> {
        let mut stale = BTreeSet::new();
        for (name, set) in plan.peer_sets.iter().filter(|(_, set)| set.synced) {
            if let Some(retained) = self.members_by_port(name).and_then(|sets| sets.get(&name.port)) {
                stale.extend(retained.difference(&set.members));
            }
        }
        stale
    }

    /// Returns the local addresses whose pod has changed. That a local pod is not a known member proves
    /// nothing, because its namespace may not have been listed yet.
    fn update_owners(&mut self, plan: &NodePlan) -> BTreeSet<IpAddr> {
        let owners = plan.owners();
        let before = self.owners.as_ref().unwrap_or(&owners);
        let addresses = before.keys().chain(owners.keys()).copied();
        let reassigned = addresses
            .filter(|address| before.get(address) != owners.get(address))
            .collect();
        self.owners = Some(owners);
        reassigned
    }
}

impl RetainedSets {
    fn remove(&mut self, addresses: &BTreeSet<IpAddr>) {
        for members in self.members.values_mut() {
            for address in addresses {
                members.remove(address);
            }
        }
    }
}

/// Replaces each rule for a named port's [`PeerPort::Unknown`] numbers with one rule for each number that
/// `retained_ports` gives for its set, so that a retained member matches on its own port alone.
///
/// Call it after [`fail_closed`], which needs to see those rules.
pub fn resolve_unknown_ports(
    filter: &Filter,
    retained_ports: impl Fn(&PeerSetName) -> Vec<PeerPort>,
) -> Filter {
    let tiers = filter.tiers.iter().map(|tier| Tier {
        kind: tier.kind,
        policies: tier.policies.clone(),
        rules: tier
            .rules
            .iter()
            .flat_map(|rule| resolve_rule(rule, &retained_ports))
            .collect(),
    });
    Filter {
        tiers: tiers.collect(),
        otherwise: filter.otherwise,
    }
}

fn resolve_rule(rule: &Arc<Rule>, retained_ports: impl Fn(&PeerSetName) -> Vec<PeerPort>) -> Vec<Arc<Rule>> {
    let unknown = rule.peers.sets().find(|name| name.port == PeerPort::Unknown);
    let (Some(name), Ports::Only(protocols)) = (unknown, &rule.ports) else {
        return vec![rule.clone()];
    };
    let mut rules = Vec::new();
    for port in retained_ports(name) {
        let PeerPort::Number(number) = port else {
            continue;
        };
        for (protocol, _) in protocols.iter() {
            rules.push(Arc::new(Rule {
                action: rule.action,
                peers: Peers::Only {
                    cidrs: AddressSet::default(),
                    sets: [PeerSetName { port, ..name.clone() }].into(),
                },
                ports: Ports::one(*protocol, number..=number),
                origin: rule.origin.clone(),
            }));
        }
    }
    rules
}
