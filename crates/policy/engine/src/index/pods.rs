//! One view of the pods on the pod network, merged from both watches and the bindings.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::pod::{Binding, Pod};
use fairlead_model::{Delta, Uid};

use super::by_address::PodsByAddress;
use super::store::Store;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct LivePod {
    pub pod: Arc<Pod>,
    pub location: Location,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Location {
    Remote,
    Local,
    /// The pod is local, and has these addresses in place of those in its status.
    Bound(Box<[IpAddr]>),
}

impl LivePod {
    pub fn addresses(&self) -> &[IpAddr] {
        match &self.location {
            Location::Bound(addresses) => addresses,
            Location::Remote | Location::Local => &self.pod.addresses,
        }
    }

    pub fn is_local(&self) -> bool {
        self.location != Location::Remote
    }

    pub fn is_bound(&self) -> bool {
        matches!(self.location, Location::Bound(_))
    }
}

pub(super) struct Transition {
    pub old: Option<LivePod>,
    pub new: Option<LivePod>,
}

impl Transition {
    pub fn released_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let kept = self.new.as_ref().map_or(&[][..], LivePod::addresses);
        self.old
            .iter()
            .flat_map(LivePod::addresses)
            .copied()
            .filter(|address| !kept.contains(address))
    }
}

/// A pod to [`Pods::refresh`], with the object that it had among the remote pods.
pub(super) type ChangedPod = (Uid, Option<Arc<Pod>>);

#[derive(Debug, Default)]
pub(super) struct Pods {
    pub local: Store<Uid, Arc<Pod>>,
    pub remote: Store<Uid, Arc<Pod>>,
    bindings: Store<Arc<str>, Binding>,
    bound: BTreeSet<Uid>,
    /// The local pods, merged with their bindings. Remote pods are many, and need no merging.
    live_local: BTreeMap<Uid, LivePod>,
    /// Every live pod, local or remote.
    by_namespace: BTreeMap<Arc<str>, BTreeSet<Uid>>,
    live_count: usize,
    local_by_address: BTreeMap<IpAddr, BTreeSet<Uid>>,
    pub remote_by_address: PodsByAddress,
}

impl Pods {
    pub fn apply_local(&mut self, delta: Delta<Uid, Pod>) -> Vec<ChangedPod> {
        let changed = self.local.apply(delta.map(Arc::new), |pod| pod.uid.clone());
        changed.into_iter().map(|(uid, _)| self.touched(uid)).collect()
    }

    pub fn apply_remote(&mut self, delta: Delta<Uid, Pod>) -> Vec<ChangedPod> {
        self.remote.apply(delta.map(Arc::new), |pod| pod.uid.clone())
    }

    pub fn apply_bindings(&mut self, delta: Delta<Arc<str>, Binding>) -> Vec<ChangedPod> {
        let changed = self.bindings.apply(delta, |binding| binding.sandbox.clone());
        self.bound = self
            .bindings
            .objects
            .values()
            .map(|binding| binding.pod.uid.clone())
            .collect();
        let uids: BTreeSet<Uid> = (changed.iter())
            .flat_map(|(sandbox, old)| old.iter().chain(self.bindings.objects.get(sandbox)))
            .map(|binding| binding.pod.uid.clone())
            .collect();
        uids.into_iter().map(|uid| self.touched(uid)).collect()
    }

    pub fn links(&self, uid: &Uid) -> BTreeSet<u32> {
        let bindings = self
            .bindings
            .objects
            .values()
            .filter(|binding| binding.pod.uid == *uid);
        bindings.flat_map(|binding| &binding.links).copied().collect()
    }

    pub fn get_local(&self, uid: &Uid) -> Option<&LivePod> {
        self.live_local.get(uid)
    }

    pub fn all_local(&self) -> impl Iterator<Item = &Pod> {
        self.live_local.values().map(|live| &*live.pod)
    }

    /// The number of live pods, local or remote.
    pub fn count(&self) -> usize {
        self.live_count
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.by_namespace.keys().map(|name| &**name)
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = LivePod> {
        let remote = |uid| {
            Some(LivePod {
                pod: self.remote.objects.get(uid)?.clone(),
                location: Location::Remote,
            })
        };
        let uids = self.by_namespace.get(namespace).into_iter().flatten();
        uids.filter_map(move |uid| self.live_local.get(uid).cloned().or_else(|| remote(uid)))
    }

    pub fn local_claimants(&self, address: IpAddr) -> impl Iterator<Item = &LivePod> {
        self.local_by_address
            .get(&address)
            .into_iter()
            .flatten()
            .filter_map(|uid| self.live_local.get(uid))
    }

    /// Two pods can report one address while the older one goes away. A binding wins, then the pod that is
    /// not terminating, and then the newer pod.
    pub fn local_owner(&self, address: IpAddr) -> Option<&Uid> {
        (self.local_claimants(address))
            .max_by_key(|live| {
                (
                    live.is_bound(),
                    live.pod.lifecycle,
                    live.pod.created,
                    &live.pod.uid,
                )
            })
            .map(|live| &live.pod.uid)
    }

    pub fn is_bound(&self, address: IpAddr) -> bool {
        self.local_claimants(address).any(LivePod::is_bound)
    }

    fn touched(&self, uid: Uid) -> ChangedPod {
        let remote = self.remote.objects.get(&uid).cloned();
        (uid, remote)
    }

    fn merge(&self, uid: &Uid) -> Option<LivePod> {
        let local = self.local.objects.get(uid);
        let (discovered, bindings): (Vec<_>, Vec<_>) = if self.bound.contains(uid) {
            self.bindings
                .objects
                .values()
                .filter(|binding| binding.pod.uid == *uid)
                .partition(|binding| binding.is_discovered)
        } else {
            Default::default()
        };
        if let Some(first) = bindings.first() {
            let pod = local.cloned().unwrap_or_else(|| Arc::new(first.pod.clone()));
            let addresses = bindings
                .iter()
                .flat_map(|binding| &binding.addresses)
                .copied()
                .collect();
            return (!pod.host_network).then_some(LivePod {
                pod,
                location: Location::Bound(addresses),
            });
        }
        let (pod, location) = match (local, discovered.first()) {
            (_, Some(sandbox)) => (with_discovered(local, sandbox), Location::Local),
            (Some(pod), None) => (pod.clone(), Location::Local),
            (None, None) => (self.remote.objects.get(uid)?.clone(), Location::Remote),
        };
        pod.is_on_pod_network().then_some(LivePod { pod, location })
    }

    /// Updates the indexes. It must be called for every pod that an `apply_*` method returned.
    pub fn refresh(&mut self, (uid, was_remote): &ChangedPod) -> Option<Transition> {
        let was_live = |pod: &&Arc<Pod>| {
            self.by_namespace
                .get(&pod.name.namespace)
                .is_some_and(|all| all.contains(uid))
        };
        let old = self.live_local.get(uid).cloned().or_else(|| {
            Some(LivePod {
                pod: was_remote.as_ref().filter(was_live)?.clone(),
                location: Location::Remote,
            })
        });
        let new = self.merge(uid);
        if old == new {
            return None;
        }
        self.live_count = self.live_count + usize::from(new.is_some()) - usize::from(old.is_some());
        self.live_local.remove(uid);
        if let Some(old) = &old {
            remove_from_index(&mut self.by_namespace, &old.pod.name.namespace, uid);
            for address in old.addresses() {
                remove_from_index(&mut self.local_by_address, address, uid);
            }
            if !old.is_local() {
                self.remote_by_address.remove(&old.pod);
            }
        }
        if let Some(new) = &new {
            if !new.is_local() {
                self.remote_by_address.add(&new.pod);
            }
            self.by_namespace
                .entry(new.pod.name.namespace.clone())
                .or_default()
                .insert(uid.clone());
        }
        if let Some(new) = new.as_ref().filter(|new| new.is_local()) {
            for address in new.addresses() {
                self.local_by_address
                    .entry(*address)
                    .or_default()
                    .insert(uid.clone());
            }
            self.live_local.insert(uid.clone(), new.clone());
        }
        Some(Transition { old, new })
    }
}

/// A sandbox that was found by its link stands in for a missing Pod, and adds the addresses that the status
/// omits. A status that has none of its addresses is of a newer sandbox.
fn with_discovered(reported: Option<&Arc<Pod>>, sandbox: &Binding) -> Arc<Pod> {
    let mut pod = reported.cloned().unwrap_or_else(|| Arc::new(sandbox.pod.clone()));
    let (shared, omitted): (Vec<IpAddr>, Vec<IpAddr>) =
        (sandbox.addresses.iter().copied()).partition(|address| pod.addresses.contains(address));
    if !omitted.is_empty() && (pod.addresses.is_empty() || !shared.is_empty()) {
        Arc::make_mut(&mut pod).addresses = [&pod.addresses[..], &omitted].concat().into();
    }
    pod
}

fn remove_from_index<K: Ord>(lists: &mut BTreeMap<K, BTreeSet<Uid>>, key: &K, uid: &Uid) {
    if lists
        .get_mut(key)
        .is_some_and(|list| list.remove(uid) && list.is_empty())
    {
        lists.remove(key);
    }
}
