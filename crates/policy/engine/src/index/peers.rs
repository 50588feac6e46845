//! The members of the peer sets that local pods use, kept up to date pod by pod and node by node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::plan::{MemberChange, PeerPort, PeerSetName};
use fairlead_model::pod::PeerNode;

use super::members::Members;
use super::namespaces::{NamespaceLabels, Namespaces};
use super::pods::{LivePod, Pods};
use super::set_index::SetIndex;
use super::set_query::SetQuery;
use super::store::Store;

pub(super) type Nodes = Store<Arc<str>, PeerNode>;

/// New pods can put a policy past its namespace's limits, which shows only at the next flush. So after this much
/// work the sets stop following pods, and those that are still in use are counted afresh then.
const MAX_WORK_PER_FLUSH: usize = if cfg!(test) { 8 } else { 250_000 };

#[derive(Debug)]
struct TrackedQuery {
    query: Arc<SetQuery>,
    users: usize,
    sets: BTreeMap<PeerPort, Members>,
}

impl TrackedQuery {
    /// Counts a matching pod in (`1`) or out (`-1`). Returns the number of sets that it is in.
    fn count(&mut self, live: &LivePod, step: i32) -> usize {
        let mut sets = 0;
        for port in self.query.sets_of(&live.pod) {
            sets += 1;
            for address in live
                .addresses()
                .iter()
                .filter(|address| self.query.may_hold(**address))
            {
                let claims = self.sets.entry(port).or_default().touch(*address);
                if live.is_bound() {
                    claims.bound += step;
                } else {
                    claims.reported += step;
                }
            }
        }
        sets
    }

    /// Counts a node in (`1`) or out (`-1`), if it matches. Returns whether it does.
    fn count_node(&mut self, node: &PeerNode, step: i32) -> bool {
        let matches = self.query.has_node(node);
        if matches {
            let members = self.sets.entry(PeerPort::Irrelevant).or_default();
            for address in &node.addresses {
                // No pod's binding may hide a node's address.
                members.touch(*address).bound += step;
            }
        }
        matches
    }

    fn publish(&mut self, synced: bool, pods: &Pods, published: &mut Published) {
        let is_only_of_doubts = self.query.membership.is_only_of_doubts();
        let present_even_if_empty = match self.query.ports[..] {
            _ if self.users == 0 || is_only_of_doubts => None,
            [] => Some(PeerPort::Irrelevant),
            _ => (!synced).then_some(PeerPort::Unknown),
        };
        if let Some(port) = present_even_if_empty {
            self.sets.entry(port).or_default();
        }
        let mut ports_changed = false;
        self.sets.retain(|port, members| {
            let existed = members.is_published();
            let change = members.publish(synced, pods);
            if let Some(change) = change.as_ref().filter(|_| !self.query.is_of_nodes()) {
                published.removed.extend(&change.removed);
            }
            let exists = present_even_if_empty == Some(*port) || !(members.is_empty() || self.users == 0);
            if (exists && change.is_some()) || (existed && !exists) {
                published
                    .sets
                    .insert(self.query.set_name(*port), change.filter(|_| exists));
            }
            ports_changed |= existed != exists;
            exists
        });
        if ports_changed && (is_only_of_doubts || !self.query.ports.is_empty()) {
            published.ports_changed.insert(self.query.selector.clone());
        }
    }
}

#[derive(Default)]
pub(super) struct Published {
    pub sets: BTreeMap<PeerSetName, Option<MemberChange>>,
    /// The selectors that gained or lost a set, as for a new number of a named port. That changes their rules.
    pub ports_changed: BTreeSet<Arc<str>>,
    /// Addresses that left any set, including a set that is now removed.
    pub removed: BTreeSet<IpAddr>,
}

#[derive(Debug, Default)]
pub(super) struct PeerSets {
    tracked: BTreeMap<Arc<str>, TrackedQuery>,
    dirty: BTreeSet<Arc<str>>,
    /// The queries whose members have yet to be found.
    unfilled: Vec<Arc<SetQuery>>,
    /// It is built again when a pod changes after a query has come or gone.
    index: Option<SetIndex>,
    work: usize,
}

impl PeerSets {
    pub fn queries(&self) -> impl Iterator<Item = &SetQuery> {
        self.tracked.values().map(|tracked| &*tracked.query)
    }

    /// The sets that a query selects, as of the last [`Self::publish`].
    pub fn ports(&self, query: &SetQuery) -> impl Iterator<Item = PeerPort> {
        self.tracked
            .get(&query.selector)
            .into_iter()
            .flat_map(|tracked| tracked.sets.keys().copied())
    }

    /// It must be followed by [`Self::publish`] before any pod is counted.
    pub fn acquire(&mut self, query: &Arc<SetQuery>) {
        let tracked = self.tracked.entry(query.selector.clone()).or_insert_with(|| {
            self.unfilled.push(query.clone());
            self.dirty.insert(query.selector.clone());
            self.index = None;
            TrackedQuery {
                query: query.clone(),
                users: 0,
                sets: BTreeMap::new(),
            }
        });
        tracked.users += 1;
    }

    pub fn release(&mut self, query: &SetQuery) {
        if let Some(tracked) = self.tracked.get_mut(&query.selector) {
            tracked.users -= 1;
            if tracked.users == 0 {
                self.dirty.insert(query.selector.clone());
            }
        }
    }

    /// Counts a pod in (`1`) or out (`-1`).
    pub fn count(&mut self, live: &LivePod, namespace: &NamespaceLabels, step: i32) {
        if self.work > MAX_WORK_PER_FLUSH {
            return;
        }
        let index = (self.index.take())
            .unwrap_or_else(|| SetIndex::new(self.tracked.values().map(|tracked| &tracked.query)));
        self.count_in(&index, live, namespace, step);
        self.index = Some(index);
    }

    /// Counts a node in (`1`) or out (`-1`).
    pub fn count_node(&mut self, node: &PeerNode, step: i32) {
        for (selector, tracked) in &mut self.tracked {
            if tracked.query.is_of_nodes() && tracked.count_node(node, step) {
                self.dirty.insert(selector.clone());
            }
        }
    }

    /// A pod counts once for each of a set's selectors that it matches.
    fn count_in(&mut self, index: &SetIndex, live: &LivePod, namespace: &NamespaceLabels, step: i32) {
        for (query, position) in index.candidates(&live.pod, namespace) {
            self.work += 1;
            if query.matches(*position, &live.pod, namespace)
                && let Some(tracked) = self.tracked.get_mut(&query.selector)
            {
                self.work += tracked.count(live, step).saturating_sub(1);
                self.dirty.insert(query.selector.clone());
            }
        }
    }

    /// Finds the members of all the new sets in one pass over the pods.
    fn fill(&mut self, pods: &Pods, namespaces: &Namespaces, nodes: &Nodes) {
        let mut unfilled = std::mem::take(&mut self.unfilled);
        if self.work > MAX_WORK_PER_FLUSH {
            unfilled.clear();
            for tracked in self.tracked.values_mut().filter(|tracked| tracked.users > 0) {
                for members in tracked.sets.values_mut() {
                    members.reset();
                }
                unfilled.push(tracked.query.clone());
            }
            self.mark_all_dirty();
        }
        for query in unfilled.extract_if(.., |query| query.is_of_nodes()) {
            if let Some(tracked) = self.tracked.get_mut(&query.selector) {
                for node in nodes.objects.values() {
                    tracked.count_node(node, 1);
                }
            }
        }
        if !unfilled.is_empty() {
            let index = SetIndex::new(unfilled.iter());
            for name in pods.namespaces() {
                let labels = namespaces.labels(name);
                if index.covers(&labels) {
                    for live in pods.in_namespace(name) {
                        self.count_in(&index, &live, &labels, 1);
                    }
                }
            }
        }
        self.work = 0;
    }

    /// A binding for `address` came or went, which hides or reveals other pods' claims to it.
    pub fn mark_address_dirty(&mut self, address: IpAddr) {
        for (selector, tracked) in &mut self.tracked {
            for members in tracked
                .sets
                .values_mut()
                .filter(|members| members.is_claimed(address))
            {
                members.touch(address);
                self.dirty.insert(selector.clone());
            }
        }
    }

    pub fn mark_all_dirty(&mut self) {
        self.dirty.extend(self.tracked.keys().cloned());
    }

    pub fn publish(&mut self, pods: &Pods, namespaces: &Namespaces, nodes: &Nodes) -> Published {
        self.fill(pods, namespaces, nodes);
        let is_synced = |query: &SetQuery| {
            if query.is_of_nodes() {
                return nodes.synced;
            }
            pods.remote.synced && (namespaces.synced || !query.reads_namespace_labels)
        };
        let mut published = Published::default();
        for selector in std::mem::take(&mut self.dirty) {
            let Some(tracked) = self.tracked.get_mut(&selector) else {
                continue;
            };
            tracked.publish(is_synced(&tracked.query), pods, &mut published);
            if tracked.users == 0 {
                self.tracked.remove(&selector);
                self.index = None;
            }
        }
        published
    }
}
