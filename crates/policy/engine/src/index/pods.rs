//! One view of the pods on the pod network, merged from both watches and the bindings.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::pod::{Binding, Pod};
use fairlead_model::{Delta, Uid};

use super::directory::Directory;
use super::table::Table;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct LivePod {
    pub pod: Arc<Pod>,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Place {
    Remote,
    Local,
    /// Local, with these addresses in place of those in its status.
    Bound(Box<[IpAddr]>),
}

impl LivePod {
    pub fn addresses(&self) -> &[IpAddr] {
        match &self.place {
            Place::Bound(addresses) => addresses,
            Place::Remote | Place::Local => &self.pod.addresses,
        }
    }

    pub fn is_local(&self) -> bool {
        self.place != Place::Remote
    }

    pub fn is_bound(&self) -> bool {
        matches!(self.place, Place::Bound(_))
    }
}

pub(super) struct Transition {
    pub old: Option<LivePod>,
    pub new: Option<LivePod>,
}

impl Transition {
    pub fn vacated(&self) -> impl Iterator<Item = IpAddr> {
        let kept = self.new.as_ref().map_or(&[][..], LivePod::addresses);
        self.old
            .iter()
            .flat_map(LivePod::addresses)
            .copied()
            .filter(|address| !kept.contains(address))
    }
}

/// A pod to [`Pods::refresh`], with the row that it had among the remote pods.
pub(super) type Touched = (Uid, Option<Arc<Pod>>);

#[derive(Debug, Default)]
pub(super) struct Pods {
    pub local: Table<Uid, Arc<Pod>>,
    pub remote: Table<Uid, Arc<Pod>>,
    bindings: Table<Arc<str>, Binding>,
    bound: BTreeSet<Uid>,
    /// Remote pods are many, so they have no such entry: their row says it all.
    live_here: BTreeMap<Uid, LivePod>,
    /// Every live pod, local or remote.
    by_namespace: BTreeMap<Arc<str>, BTreeSet<Uid>>,
    local_by_address: BTreeMap<IpAddr, BTreeSet<Uid>>,
    pub remote_by_address: Directory,
}

impl Pods {
    pub fn apply_local(&mut self, delta: Delta<Uid, Pod>) -> Vec<Touched> {
        let changed = self.local.apply(delta, |pod| pod.uid.clone());
        changed.into_iter().map(|(uid, _)| self.touched(uid)).collect()
    }

    pub fn apply_remote(&mut self, delta: Delta<Uid, Pod>) -> Vec<Touched> {
        self.remote.apply(delta, |pod| pod.uid.clone())
    }

    pub fn apply_bindings(&mut self, delta: Delta<Arc<str>, Binding>) -> Vec<Touched> {
        let changed = self.bindings.apply(delta, |binding| binding.sandbox.clone());
        self.bound = self
            .bindings
            .rows
            .values()
            .filter(|binding| !binding.is_discovered)
            .map(|binding| binding.pod.uid.clone())
            .collect();
        let uids: BTreeSet<Uid> = (changed.iter())
            .flat_map(|(sandbox, old)| old.iter().chain(self.bindings.rows.get(sandbox)))
            .map(|binding| binding.pod.uid.clone())
            .collect();
        uids.into_iter().map(|uid| self.touched(uid)).collect()
    }

    pub fn links(&self, uid: &Uid) -> BTreeSet<u32> {
        let bindings = self
            .bindings
            .rows
            .values()
            .filter(|binding| binding.pod.uid == *uid);
        bindings.flat_map(|binding| &binding.links).copied().collect()
    }

    pub fn get_local(&self, uid: &Uid) -> Option<&LivePod> {
        self.live_here.get(uid)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.by_namespace.keys().map(|name| &**name)
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = LivePod> {
        let remote = |uid| {
            Some(LivePod {
                pod: self.remote.rows.get(uid)?.clone(),
                place: Place::Remote,
            })
        };
        let uids = self.by_namespace.get(namespace).into_iter().flatten();
        uids.filter_map(move |uid| self.live_here.get(uid).cloned().or_else(|| remote(uid)))
    }

    pub fn local_claimants(&self, address: IpAddr) -> impl Iterator<Item = &LivePod> {
        self.local_by_address
            .get(&address)
            .into_iter()
            .flatten()
            .filter_map(|uid| self.live_here.get(uid))
    }

    /// Two pods can report one address while the older one goes away.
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

    fn touched(&self, uid: Uid) -> Touched {
        let remote = self.remote.rows.get(&uid).cloned();
        (uid, remote)
    }

    fn merge(&self, uid: &Uid) -> Option<LivePod> {
        let local = self.local.rows.get(uid);
        let bindings: Vec<_> = if self.bound.contains(uid) {
            self.bindings
                .rows
                .values()
                .filter(|binding| binding.pod.uid == *uid && !binding.is_discovered)
                .collect()
        } else {
            Vec::new()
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
                place: Place::Bound(addresses),
            });
        }
        let (pod, place) = match local {
            Some(pod) => (pod, Place::Local),
            None => (self.remote.rows.get(uid)?, Place::Remote),
        };
        pod.is_on_pod_network().then(|| LivePod {
            pod: pod.clone(),
            place,
        })
    }

    /// Must follow each `apply_*`, for all that it returned.
    pub fn refresh(&mut self, (uid, was_remote): &Touched) -> Option<Transition> {
        let was_live = |pod: &&Arc<Pod>| {
            self.by_namespace
                .get(&pod.name.namespace)
                .is_some_and(|all| all.contains(uid))
        };
        let old = self.live_here.get(uid).cloned().or_else(|| {
            Some(LivePod {
                pod: was_remote.as_ref().filter(was_live)?.clone(),
                place: Place::Remote,
            })
        });
        let new = self.merge(uid);
        if old == new {
            return None;
        }
        self.live_here.remove(uid);
        if let Some(old) = &old {
            unlist(&mut self.by_namespace, &old.pod.name.namespace, uid);
            old.addresses()
                .iter()
                .for_each(|address| unlist(&mut self.local_by_address, address, uid));
        }
        old.iter()
            .filter(|old| !old.is_local())
            .for_each(|old| self.remote_by_address.remove(&old.pod));
        new.iter()
            .filter(|new| !new.is_local())
            .for_each(|new| self.remote_by_address.add(&new.pod));
        if let Some(new) = &new {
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
            self.live_here.insert(uid.clone(), new.clone());
        }
        Some(Transition { old, new })
    }
}

fn unlist<K: Ord>(lists: &mut BTreeMap<K, BTreeSet<Uid>>, key: &K, uid: &Uid) {
    if lists
        .get_mut(key)
        .is_some_and(|list| list.remove(uid) && list.is_empty())
    {
        lists.remove(key);
    }
}
