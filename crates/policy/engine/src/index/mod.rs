//! The incremental index: changes to the cluster go in, changes to this node's plan come out.
//!
//! [`Index::apply`] notes what a change touches, and [`Index::flush`] recomputes only that.
//!
//! There is no plan until the Node, the policies and the local pods have been listed. Pods are isolated from
//! then on, and their peer sets are unsynced until the other nodes' pods and the namespaces are listed too. A
//! pod that is unreadable, or whose namespace is unseen, matches no selector of an Accept that depends on the
//! missing labels, and matches every such selector of a Deny.

mod by_address;
mod compile;
mod peers;
mod pods;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::labels::Labels;
use fairlead_model::mode::{Modes, Npm};
use fairlead_model::plan::{Endpoint, PlanUpdate};
use fairlead_model::pod::{Lifecycle, Namespace, Node, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta, ObjectName, Uid};

use self::compile::CompiledPolicy;
use self::peers::{PeerSets, Published};
use self::pods::{LivePod, Pods, Transition};
use self::store::Store;

/// A list that the index has yet to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    Node,
    Policies,
    LocalPods,
    Namespaces,
    RemotePods,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub policies: usize,
    pub local_pods: usize,
    pub remote_pods: usize,
}

#[derive(Debug, Default)]
pub struct Index {
    /// The outer `None` means that nothing was received yet, and the inner one that the Node does not exist.
    node: Option<Option<Node>>,
    more_node_addresses: BTreeSet<IpAddr>,
    modes: Modes,
    namespaces: Store<Arc<str>, Namespace>,
    policies: Store<ObjectName, CompiledPolicy>,
    pods: Pods,
    sets: PeerSets,
    /// The selectors of the peer sets that each local pod uses.
    in_use: BTreeMap<Uid, BTreeSet<Arc<str>>>,
    dirty_endpoints: BTreeSet<Uid>,
    /// Addresses that a pod has given up since the last flush.
    released_addresses: BTreeSet<IpAddr>,
    /// Addresses that left a set while their pod kept them. Its connections carry on until it goes.
    former_peers: BTreeSet<IpAddr>,
    revision: u64,
    published_endpoints: BTreeMap<Uid, Endpoint>,
    published_modes: Option<Modes>,
    published_node_addresses: Option<BTreeSet<IpAddr>>,
}

impl Index {
    /// `more_node_addresses` count as the node's, beside those that Kubernetes reports.
    pub fn new(more_node_addresses: BTreeSet<IpAddr>) -> Self {
        Self {
            more_node_addresses,
            ..Self::default()
        }
    }

    /// Sets the initial modes. Their label holds until a Node is received.
    pub fn with_modes(self, modes: Modes) -> Self {
        Self { modes, ..self }
    }

    /// Returns whether the value changed.
    pub fn set_npm(&mut self, npm: Npm) -> bool {
        std::mem::replace(&mut self.modes.npm, npm) != npm
    }

    pub fn apply(&mut self, change: Change) {
        let synced_before = (self.namespaces.synced, self.pods.remote.synced);
        let is_watched = change != Change::RemotePodsUnwatched;
        let touched = match change {
            Change::Node(node) => {
                // Deleting a Node must not switch the mode of the pods that still run on it.
                self.modes.label = node.as_ref().map_or(self.modes.label, |node| node.mode);
                self.node = Some(node);
                return;
            }
            Change::NetworkConfig(_) | Change::SubnetStates(_) => return,
            Change::Policies(delta) => return self.apply_policies(delta),
            Change::Namespaces(delta) => {
                for (name, old) in self.namespaces.apply(delta, |namespace| namespace.name.clone()) {
                    let old = old.as_ref().map(|old| &old.labels);
                    let new = labels(&self.namespaces, &name);
                    self.sets.relabel_namespace(&name, old, new, &self.pods);
                }
                Vec::new()
            }
            Change::LocalPods(delta) => self.pods.apply_local(delta),
            Change::RemotePods(delta) => self.pods.apply_remote(delta),
            Change::RemotePodsUnwatched => {
                let touched = self.pods.apply_remote(Delta::Replace(Vec::new()));
                self.pods.remote.synced = false;
                touched
            }
            Change::Bindings(delta) => {
                let touched = self.pods.apply_bindings(delta);
                // A change of links alone is no transition of the pod.
                self.dirty_endpoints
                    .extend(touched.iter().map(|(uid, _)| uid.clone()));
                touched
            }
        };
        let tracks_releases = is_watched && (self.wants_remote_pods() || !self.former_peers.is_empty());
        for pod in touched {
            let Some(transition) = self.pods.refresh(&pod) else {
                continue;
            };
            self.apply_transition(&transition);
            if tracks_releases {
                self.released_addresses.extend(transition.released_addresses());
            }
        }
        if !is_watched {
            self.former_peers.clear();
        }
        if synced_before != (self.namespaces.synced, self.pods.remote.synced) {
            self.sets.mark_all_dirty();
        }
    }

    /// What changed in the plan since the last call, if anything. There is no plan until the node,
    /// the policies and the local pods are known: a partial view would open pods.
    pub fn flush(&mut self) -> Option<PlanUpdate> {
        if self.node.is_none() || !self.policies.synced || !self.pods.local.synced {
            return None;
        }
        let mut dirty = std::mem::take(&mut self.dirty_endpoints);
        for uid in &dirty {
            self.track_peer_sets(uid);
        }
        let pods_synced = self.pods.remote.synced;
        let namespaces_synced = self.namespaces.synced;
        let Published {
            sets: peer_sets,
            ports_changed,
            removed,
        } = self.sets.publish(
            |query| pods_synced && (namespaces_synced || !query.pods.reads_namespace_labels()),
            &self.pods,
        );
        dirty.extend(ports_changed);
        if pods_synced {
            self.former_peers.extend(removed);
        }
        let departed = std::mem::take(&mut self.released_addresses)
            .into_iter()
            .filter(|address| self.former_peers.remove(address))
            .collect();
        let endpoints: BTreeMap<_, _> = dirty
            .into_iter()
            .filter_map(|uid| self.publish_endpoint(uid))
            .collect();

        let modes = if_changed(self.modes.clone(), &mut self.published_modes);
        let node_addresses = if_changed(self.node_addresses(), &mut self.published_node_addresses);
        let update = PlanUpdate {
            revision: self.revision + 1,
            modes,
            node_addresses,
            peer_sets,
            endpoints,
            departed,
        };
        if update.is_only_of_peers() && update.peer_sets.is_empty() && update.departed.is_empty() {
            return None;
        }
        self.revision = update.revision;
        Some(update)
    }

    /// Whether, as of the last flush, a local pod's rules depend on other nodes' pods.
    pub fn wants_remote_pods(&self) -> bool {
        self.sets.queries().next().is_some()
    }

    /// The lists that a complete plan still needs.
    pub fn pending(&self) -> Vec<Pending> {
        let needs_namespaces = || {
            self.sets
                .queries()
                .any(|query| query.pods.reads_namespace_labels())
        };
        let lists = [
            // With neither a Node nor pods, the node's name is most likely wrong.
            (
                Pending::Node,
                self.node
                    .as_ref()
                    .is_none_or(|node| node.is_none() && self.pods.local.objects.is_empty()),
            ),
            (Pending::Policies, !self.policies.synced),
            (Pending::LocalPods, !self.pods.local.synced),
            (Pending::Namespaces, !self.namespaces.synced && needs_namespaces()),
            (
                Pending::RemotePods,
                !self.pods.remote.synced && self.wants_remote_pods(),
            ),
        ];
        lists
            .into_iter()
            .filter_map(|(list, missing)| missing.then_some(list))
            .collect()
    }

    /// The local pods, as of the last flush.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.published_endpoints.values()
    }

    /// Returns the local pods whose reported addresses all belong to other pods.
    pub fn pods_without_their_address(&self) -> impl Iterator<Item = (&Uid, &Endpoint)> {
        let claims_one =
            |live: &LivePod| live.pod.lifecycle == Lifecycle::Active && !live.addresses().is_empty();
        (self.published_endpoints.iter()).filter(move |(uid, endpoint)| {
            endpoint.addresses.is_empty() && self.pods.get_local(uid).is_some_and(claims_one)
        })
    }

    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        let local = self
            .pods
            .local_owner(address)
            .and_then(|uid| self.pods.get_local(uid))
            .map(|live| &*live.pod);
        local.or_else(|| self.pods.remote_by_address.owner(address))
    }

    pub fn local_pods(&self) -> Option<impl Iterator<Item = &Pod>> {
        self.pods
            .local
            .synced
            .then(|| self.pods.local.objects.values().map(|pod| &**pod))
    }

    pub fn policies(&self) -> impl Iterator<Item = &NetworkPolicy> {
        self.policies.objects.values().map(|policy| &policy.source)
    }

    pub fn sizes(&self) -> Sizes {
        Sizes {
            policies: self.policies.objects.len(),
            local_pods: self.pods.local.objects.len(),
            remote_pods: self.pods.remote.objects.len(),
        }
    }

    fn apply_policies(&mut self, delta: Delta<ObjectName, NetworkPolicy>) {
        for (name, old) in self.policies.apply(delta, |policy| policy.source.name.clone()) {
            let versions = || old.iter().chain(self.policies.objects.get(&name));
            // Pods that have no entry yet are dirty already.
            let local_pods = self.in_use.keys().filter_map(|uid| self.pods.get_local(uid));
            let selected =
                local_pods.filter(|live| versions().any(|policy| policy.source.selects(&live.pod)));
            self.dirty_endpoints
                .extend(selected.map(|live| live.pod.uid.clone()));
        }
    }

    fn apply_transition(&mut self, transition: &Transition) {
        for (live, step) in [(&transition.old, -1), (&transition.new, 1)] {
            let Some(live) = live else { continue };
            self.sets
                .count(live, labels(&self.namespaces, &live.pod.name.namespace), step);
            if !live.is_local() {
                continue;
            }
            self.dirty_endpoints.insert(live.pod.uid.clone());
            for address in live.addresses() {
                self.dirty_endpoints.extend(
                    self.pods
                        .local_claimants(*address)
                        .map(|claimant| claimant.pod.uid.clone()),
                );
                if live.is_bound() {
                    self.sets.mark_address_dirty(*address);
                }
            }
        }
    }

    fn track_peer_sets(&mut self, uid: &Uid) {
        let before = self.in_use.remove(uid).unwrap_or_default();
        let mut now = BTreeSet::new();
        if let Some(live) = self.pods.get_local(uid) {
            for query in selecting(&self.policies, &live.pod).flat_map(|policy| policy.queries(&live.pod)) {
                self.sets
                    .acquire(query, uid, &self.pods, |name| labels(&self.namespaces, name));
                now.insert(query.selector.clone());
            }
            self.in_use.insert(uid.clone(), now.clone());
        }
        for selector in before.difference(&now) {
            self.sets.release(selector, uid);
        }
    }

    fn publish_endpoint(&mut self, uid: Uid) -> Option<(Uid, Option<Endpoint>)> {
        let Some(live) = self.pods.get_local(&uid) else {
            return self.published_endpoints.remove(&uid).map(|_| (uid, None));
        };
        let policies: Vec<_> = selecting(&self.policies, &live.pod).collect();
        let owned = live
            .addresses()
            .iter()
            .filter(|address| self.pods.local_owner(**address) == Some(&uid));
        let endpoint = Endpoint {
            pod: live.pod.name.clone(),
            addresses: owned.copied().collect(),
            links: self.pods.links(&uid),
            profile: Arc::new(compile::build(&live.pod, &policies, &self.sets)),
        };
        if self.published_endpoints.get(&uid) == Some(&endpoint) {
            return None;
        }
        self.published_endpoints.insert(uid.clone(), endpoint.clone());
        Some((uid, Some(endpoint)))
    }

    fn node_addresses(&self) -> BTreeSet<IpAddr> {
        let mut addresses: BTreeSet<_> = self
            .node
            .iter()
            .flatten()
            .flat_map(|node| &node.addresses)
            .collect();
        if addresses.is_empty() {
            let running = self
                .pods
                .local
                .objects
                .values()
                .filter(|pod| pod.lifecycle != Lifecycle::Finished);
            addresses.extend(running.flat_map(|pod| &pod.host_addresses));
        }
        addresses
            .into_iter()
            .chain(&self.more_node_addresses)
            .copied()
            .collect()
    }
}

fn if_changed<T: Clone + PartialEq>(value: T, published: &mut Option<T>) -> Option<T> {
    if published.as_ref() == Some(&value) {
        return None;
    }
    Some(published.insert(value).clone())
}

fn labels<'a>(namespaces: &'a Store<Arc<str>, Namespace>, name: &str) -> Option<&'a Labels> {
    namespaces.objects.get(name).map(|namespace| &namespace.labels)
}

fn selecting<'a>(
    policies: &'a Store<ObjectName, CompiledPolicy>,
    pod: &'a Pod,
) -> impl Iterator<Item = &'a CompiledPolicy> {
    let first = ObjectName {
        namespace: pod.name.namespace.clone(),
        name: Arc::default(),
    };
    (policies.objects.range(first..).map(|(_, policy)| policy))
        .take_while(|policy| policy.source.name.namespace == pod.name.namespace)
        .filter(|policy| policy.source.selects(pod))
}
