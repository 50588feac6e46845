//! The members of the peer sets that local pods use, kept up to date pod by pod.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::plan::{MemberChange, PeerPort, PeerSetName};

use super::label_index::QueryIndex;
use super::namespaces::{NamespaceLabels, Namespaces};
use super::pods::{LivePod, Pods};
use super::set_query::SetQuery;

/// New pods can put a policy past its namespace's limits, which shows only at the next flush. So after this much
/// work the sets stop following pods, and those that are still in use are counted afresh then.
const MAX_WORK_PER_FLUSH: usize = if cfg!(test) { 8 } else { 250_000 };

/// How many selected pods have an address. When two pods report it, the first to go must not remove it.
#[derive(Debug, Default)]
struct AddressRefCounts {
    bound: i32,
    reported: i32,
    published: bool,
    touched: bool,
}

#[derive(Debug, Default)]
struct Members {
    claims: BTreeMap<IpAddr, AddressRefCounts>,
    touched: Vec<IpAddr>,
    /// `None` until the set is first published.
    published_synced: Option<bool>,
}

impl Members {
    fn touch(&mut self, address: IpAddr) -> &mut AddressRefCounts {
        let claims = self.claims.entry(address).or_default();
        if !std::mem::replace(&mut claims.touched, true) {
            self.touched.push(address);
        }
        claims
    }

    /// Counts every pod out.
    fn reset(&mut self) {
        for address in Vec::from_iter(self.claims.keys().copied()) {
            let claims = self.touch(address);
            claims.bound = 0;
            claims.reported = 0;
        }
    }

    fn publish(&mut self, synced: bool, pods: &Pods) -> Option<MemberChange> {
        let mut change = MemberChange {
            synced,
            ..MemberChange::default()
        };
        self.touched.sort_unstable();
        for address in std::mem::take(&mut self.touched) {
            let Some(claims) = self.claims.get_mut(&address) else {
                continue;
            };
            claims.touched = false;
            let member = claims.bound > 0 || (claims.reported > 0 && !pods.is_bound(address));
            match (std::mem::replace(&mut claims.published, member), member) {
                (false, true) => change.added.push(address),
                (true, false) => change.removed.push(address),
                _ => {}
            }
            if claims.bound == 0 && claims.reported == 0 {
                self.claims.remove(&address);
            }
        }
        let synced_changed = self.published_synced.replace(synced) != Some(synced);
        (synced_changed || !change.added.is_empty() || !change.removed.is_empty()).then_some(change)
    }
}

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

    fn publish(&mut self, synced: bool, pods: &Pods, published: &mut Published) {
        let present_even_if_empty = match self.query.ports[..] {
            _ if self.users == 0 => None,
            [] => Some(PeerPort::Irrelevant),
            _ => (!synced).then_some(PeerPort::Unknown),
        };
        if let Some(port) = present_even_if_empty {
            self.sets.entry(port).or_default();
        }
        let mut ports_changed = false;
        self.sets.retain(|port, members| {
            let existed = members.published_synced.is_some();
            let change = members.publish(synced, pods);
            if let Some(change) = &change {
                published.removed.extend(&change.removed);
            }
            let exists =
                present_even_if_empty == Some(*port) || !(members.claims.is_empty() || self.users == 0);
            if (exists && change.is_some()) || (existed && !exists) {
                published
                    .sets
                    .insert(self.query.set_name(*port), change.filter(|_| exists));
            }
            ports_changed |= existed != exists;
            exists
        });
        if ports_changed && !self.query.ports.is_empty() {
            published.ports_changed.insert(self.query.selector.clone());
        }
    }
}

#[derive(Default)]
pub(super) struct Published {
    pub sets: BTreeMap<PeerSetName, Option<MemberChange>>,
    /// The selectors whose named ports gained or lost a number, which changes their rules.
    pub ports_changed: BTreeSet<Arc<str>>,
    /// Addresses that left any set, including a set that is now removed.
    pub removed: BTreeSet<IpAddr>,
}

/// Leads from a pod to its candidates: each is a query, and a position among that query's selectors.
type SetIndex = QueryIndex<(Arc<SetQuery>, usize)>;

fn index_of<'a>(queries: impl Iterator<Item = &'a Arc<SetQuery>>) -> SetIndex {
    let entries = queries.flat_map(|query| {
        query
            .index_keys()
            .zip((0..).map(|position| (query.clone(), position)))
    });
    QueryIndex::new(&Vec::from_iter(entries))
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
            .unwrap_or_else(|| index_of(self.tracked.values().map(|tracked| &tracked.query)));
        self.count_in(&index, live, namespace, step);
        self.index = Some(index);
    }

    /// A pod counts once for each of a set's selectors that it matches.
    fn count_in(&mut self, index: &SetIndex, live: &LivePod, namespace: &NamespaceLabels, step: i32) {
        for (query, position) in index.candidates(&namespace.known, &live.pod.labels).flatten() {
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
    fn fill(&mut self, pods: &Pods, namespaces: &Namespaces) {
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
        if !unfilled.is_empty() {
            let index = index_of(unfilled.iter());
            for name in pods.namespaces() {
                let labels = namespaces.labels(name);
                if index.covers(&labels.known) {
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
                .filter(|members| members.claims.contains_key(&address))
            {
                members.touch(address);
                self.dirty.insert(selector.clone());
            }
        }
    }

    pub fn mark_all_dirty(&mut self) {
        self.dirty.extend(self.tracked.keys().cloned());
    }

    pub fn publish(&mut self, pods: &Pods, namespaces: &Namespaces) -> Published {
        self.fill(pods, namespaces);
        let is_synced =
            |query: &SetQuery| pods.remote.synced && (namespaces.synced || !query.reads_namespace_labels);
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
