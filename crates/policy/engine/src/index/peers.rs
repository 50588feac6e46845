//! The members of the peer sets that local pods use, kept up to date pod by pod.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::address::AddressSet;
use fairlead_model::labels::Labels;
use fairlead_model::plan::{Action, MemberChange, PeerPort, PeerSetName};
use fairlead_model::pod::Pod;
use fairlead_model::policy::PodQuery;
use fairlead_model::ports::PortName;

use super::pods::{LivePod, Pods};

/// Selects one peer set or, with a named port, one for each number that the name has.
#[derive(Debug)]
pub(super) struct SetQuery {
    pub selector: Arc<str>,
    pub pods: PodQuery,
    pub port: Option<PortName>,
    /// An `ipBlock` with a named port selects the pods inside it, because only a pod can give the name a number.
    within: Option<AddressSet>,
    /// The set is for a Deny rule, which must not miss a pod. It also has the pods that might match: those
    /// that are unreadable, and those whose namespace has not been seen.
    is_for_deny: bool,
}

impl SetQuery {
    pub fn new(
        pods: PodQuery,
        port: Option<PortName>,
        within: Option<AddressSet>,
        action: Action,
    ) -> Arc<Self> {
        let is_for_deny = action == Action::Deny;
        let mut selector = pods.to_string();
        if let Some(port) = &port {
            selector += &format!(" port({:?}/{})", port.name, port.protocol);
        }
        if let Some(addresses) = &within {
            selector += &format!(" within({addresses})");
        }
        if is_for_deny {
            selector += " or unknown";
        }
        Arc::new(Self {
            selector: selector.into(),
            pods,
            port,
            within,
            is_for_deny,
        })
    }

    fn matches_namespace(&self, name: &str, labels: Option<&Labels>) -> bool {
        if self.is_for_deny {
            self.pods.may_match_namespace(name, labels)
        } else {
            self.pods.matches_namespace(name, labels)
        }
    }

    fn matches_pod(&self, pod: &Pod) -> bool {
        if pod.is_unreadable {
            self.is_for_deny
        } else {
            self.pods.pods.matches(&pod.labels)
        }
    }

    pub fn set_name(&self, port: PeerPort) -> PeerSetName {
        PeerSetName {
            selector: self.selector.clone(),
            port,
        }
    }
}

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
    users: BTreeSet<Uid>,
    sets: BTreeMap<PeerPort, Members>,
}

impl TrackedQuery {
    /// Counts a pod of a matching namespace in (`1`) or out (`-1`). Returns whether it is selected.
    fn count(&mut self, live: &LivePod, step: i32) -> bool {
        if !self.query.matches_pod(&live.pod) {
            return false;
        }
        let ports: Vec<_> = match &self.query.port {
            None => vec![PeerPort::Irrelevant],
            Some(name) => live.pod.port_numbers(name).map(PeerPort::Number).collect(),
        };
        let within = |address: &&IpAddr| {
            self.query
                .within
                .as_ref()
                .is_none_or(|set| set.contains(**address))
        };
        for port in ports {
            for address in live.addresses().iter().filter(within) {
                let claims = self.sets.entry(port).or_default().touch(*address);
                if live.is_bound() {
                    claims.bound += step;
                } else {
                    claims.reported += step;
                }
            }
        }
        true
    }

    fn publish(&mut self, synced: bool, pods: &Pods, published: &mut Published) {
        let present_even_if_empty = match self.query.port {
            _ if self.users.is_empty() => None,
            None => Some(PeerPort::Irrelevant),
            Some(_) => (!synced).then_some(PeerPort::Unknown),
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
                present_even_if_empty == Some(*port) || !(members.claims.is_empty() || self.users.is_empty());
            if (exists && change.is_some()) || (existed && !exists) {
                published
                    .sets
                    .insert(self.query.set_name(*port), change.filter(|_| exists));
            }
            ports_changed |= existed != exists;
            exists
        });
        if ports_changed {
            published.ports_changed.extend(self.users.iter().cloned());
        }
    }
}

#[derive(Default)]
pub(super) struct Published {
    pub sets: BTreeMap<PeerSetName, Option<MemberChange>>,
    /// The endpoints whose named ports gained or lost a number, which changes their rules.
    pub ports_changed: BTreeSet<Uid>,
    /// Addresses that left any set, including a set that is now removed.
    pub removed: BTreeSet<IpAddr>,
}

#[derive(Debug, Default)]
pub(super) struct PeerSets {
    tracked: BTreeMap<Arc<str>, TrackedQuery>,
    dirty: BTreeSet<Arc<str>>,
    /// A cache of the queries that match the last pod's namespace. It works because lists are sorted by namespace.
    last_namespace: Option<(Arc<str>, Vec<Arc<SetQuery>>)>,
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

    pub fn acquire<'a>(
        &mut self,
        query: &Arc<SetQuery>,
        user: &Uid,
        pods: &Pods,
        labels_of: impl Fn(&str) -> Option<&'a Labels>,
    ) {
        let tracked = self.tracked.entry(query.selector.clone()).or_insert_with(|| {
            let mut tracked = TrackedQuery {
                query: query.clone(),
                users: BTreeSet::new(),
                sets: BTreeMap::new(),
            };
            let namespaces = pods
                .namespaces()
                .filter(|name| query.matches_namespace(name, labels_of(name)));
            for live in namespaces.flat_map(|name| pods.in_namespace(name)) {
                tracked.count(&live, 1);
            }
            self.last_namespace = None;
            self.dirty.insert(query.selector.clone());
            tracked
        });
        tracked.users.insert(user.clone());
    }

    pub fn release(&mut self, selector: &Arc<str>, user: &Uid) {
        if self
            .tracked
            .get_mut(selector)
            .is_some_and(|tracked| tracked.users.remove(user))
        {
            self.dirty.insert(selector.clone());
        }
    }

    /// Counts a pod in (`1`) or out (`-1`).
    pub fn count(&mut self, live: &LivePod, namespace_labels: Option<&Labels>, step: i32) {
        let namespace = &live.pod.name.namespace;
        self.last_namespace.take_if(|(last, _)| last != namespace);
        let (_, queries) = self.last_namespace.get_or_insert_with(|| {
            let all = self.tracked.values().map(|tracked| &tracked.query);
            let matching = all.filter(|query| query.matches_namespace(namespace, namespace_labels));
            (namespace.clone(), matching.cloned().collect())
        });
        for query in queries.iter().filter(|query| query.matches_pod(&live.pod)) {
            if self
                .tracked
                .get_mut(&query.selector)
                .is_some_and(|tracked| tracked.count(live, step))
            {
                self.dirty.insert(query.selector.clone());
            }
        }
    }

    pub fn relabel_namespace(&mut self, name: &str, old: Option<&Labels>, new: Option<&Labels>, pods: &Pods) {
        self.last_namespace = None;
        for (selector, tracked) in &mut self.tracked {
            let matches = |labels| i32::from(tracked.query.matches_namespace(name, labels));
            let step = matches(new) - matches(old);
            if step != 0 {
                for live in pods.in_namespace(name) {
                    tracked.count(&live, step);
                }
                self.dirty.insert(selector.clone());
            }
        }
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

    pub fn publish(&mut self, is_synced: impl Fn(&SetQuery) -> bool, pods: &Pods) -> Published {
        let mut published = Published::default();
        for selector in std::mem::take(&mut self.dirty) {
            let Some(tracked) = self.tracked.get_mut(&selector) else {
                continue;
            };
            tracked.publish(is_synced(&tracked.query), pods, &mut published);
            if tracked.users.is_empty() {
                self.tracked.remove(&selector);
            }
        }
        published
    }
}
