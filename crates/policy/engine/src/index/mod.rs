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
mod label_index;
mod limits;
mod local_dns;
mod namespaces;
mod peers;
mod pods;
mod profiles;
mod set_query;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::mode::{Modes, Npm};
use fairlead_model::plan::{Endpoint, NodePlan, PlanUpdate};
use fairlead_model::pod::{Lifecycle, Namespace, Node, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta, ObjectName, Uid, dns};

use self::compile::CompiledPolicy;
pub use self::label_index::QueryIndex;
use self::limits::Admissions;
pub use self::limits::{Limit, Refusal, refused_policies};
use self::local_dns::LocalDns;
use self::namespaces::{NamespaceLabels, Namespaces};
use self::peers::{PeerSets, Published};
use self::pods::{LivePod, Pods, Transition};
use self::profiles::Profiles;
use self::store::Store;

/// A list that the index has yet to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    Node,
    Policies,
    LocalPods,
    Namespaces,
    RemotePods,
    DnsPods,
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
    namespaces: Namespaces,
    policies: Store<ObjectName, Arc<CompiledPolicy>>,
    pods: Pods,
    admissions: Admissions,
    profiles: Profiles,
    sets: PeerSets,
    local_dns: LocalDns,
    /// The local pods that a refused policy selects.
    refused_pods: BTreeMap<Uid, Refusal>,
    /// The namespaces whose policies have changed since the last flush.
    dirty_namespaces: BTreeSet<Arc<str>>,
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

    /// Takes from the plan of an earlier run what its pods keep until the lists have arrived.
    pub fn with_saved_plan(mut self, plan: Option<&NodePlan>) -> Self {
        if let Some(plan) = plan {
            self.local_dns.restore(plan);
        }
        self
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
            Change::ClusterPolicies(_)
            | Change::Nodes(_)
            | Change::NodesUnwatched
            | Change::DnsService(_) => return,
            Change::Policies(delta) => return self.apply_policies(delta),
            Change::DnsPods(delta) => return self.local_dns.apply(delta),
            Change::Namespaces(delta) => {
                self.apply_namespaces(delta);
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
        let mut dirty = self.assign_profiles();
        let Published {
            sets: peer_sets,
            ports_changed,
            removed,
        } = self.sets.publish(&self.pods, &self.namespaces);
        dirty.extend((self.profiles).build(
            &ports_changed,
            &self.sets,
            &mut self.local_dns,
            &self.namespaces,
        ));
        if self.pods.remote.synced {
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
            resolvers: None,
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
        self.sets.queries().next().is_some() || self.admissions.wants_remote_pods()
    }

    /// The lists that a complete plan still needs.
    pub fn pending(&self) -> Vec<Pending> {
        let needs_namespaces = || self.sets.queries().any(|query| query.reads_namespace_labels);
        let needs_dns_pods = || {
            self.endpoints()
                .any(|pod| pod.profile.egress.rules().next().is_some())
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
            (Pending::DnsPods, !self.local_dns.is_synced() && needs_dns_pods()),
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

    /// Returns the local pods that a refused policy selects, each with the largest such policy.
    pub fn pods_with_refused_policy(&self) -> impl Iterator<Item = (&Uid, &Endpoint, &Refusal)> {
        (self.refused_pods.iter())
            .filter_map(|(uid, refusal)| Some((uid, self.published_endpoints.get(uid)?, refusal)))
    }

    /// Returns the refused policies by namespace, the largest first. The limits that depend on pods are applied
    /// only to namespaces that have a pod on this node.
    pub fn refusals(&self) -> impl Iterator<Item = Refusal> {
        self.admissions.refusals()
    }

    /// Rises whenever [`Self::refusals`] may have changed.
    pub fn refusals_revision(&self) -> u64 {
        self.admissions.revision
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
        let compiled = delta.map(|policy| Arc::new(CompiledPolicy::from(policy)));
        let changed = self.policies.apply(compiled, |policy| policy.source.name.clone());
        self.dirty_namespaces
            .extend(changed.into_iter().map(|(name, _)| name.namespace));
    }

    fn apply_namespaces(&mut self, delta: Delta<Arc<str>, Namespace>) {
        self.local_dns.is_dirty |= !self.namespaces.synced;
        for (name, old) in self.namespaces.apply(delta, |namespace| namespace.name.clone()) {
            self.local_dns.is_dirty |= *name == *dns::NAMESPACE;
            let old = NamespaceLabels::new(&name, old.as_ref());
            let new = self.namespaces.labels(&name);
            for live in self.pods.in_namespace(&name) {
                for (labels, step) in [(&old, -1), (&new, 1)] {
                    self.admissions.count(&live.pod, labels, step as isize);
                    self.sets.count(&live, labels, step);
                }
            }
        }
    }

    fn apply_transition(&mut self, transition: &Transition) {
        for (live, step) in [(&transition.old, -1), (&transition.new, 1)] {
            let Some(live) = live else { continue };
            let labels = self.namespaces.labels(&live.pod.name.namespace);
            self.admissions.count(&live.pod, &labels, step as isize);
            self.sets.count(live, &labels, step);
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

    /// Applies the limits, and gives each pod that may have other policies now its profile. Returns those pods.
    fn assign_profiles(&mut self) -> BTreeSet<Uid> {
        let mut dirty = std::mem::take(&mut self.dirty_endpoints);
        let mut namespaces = std::mem::take(&mut self.dirty_namespaces);
        if !dirty.is_empty() || !namespaces.is_empty() {
            let local = self
                .pods
                .all_local()
                .map(|pod| pod.name.namespace.clone())
                .collect();
            self.admissions
                .update(&namespaces, &local, |name| policies_of(&self.policies, name));
        }
        namespaces.extend(self.admissions.review(&self.pods, &self.namespaces));
        if !namespaces.is_empty() {
            let affected = (self.pods.all_local()).filter(|pod| namespaces.contains(&pod.name.namespace));
            dirty.extend(affected.map(|pod| pod.uid.clone()));
        }
        for uid in &dirty {
            self.refused_pods.remove(uid);
            let Some(live) = self.pods.get_local(uid) else {
                self.profiles.remove(uid, &mut self.sets);
                continue;
            };
            let selecting = self.admissions.selecting(&live.pod);
            if let Some(refusal) = &selecting.refusal {
                self.refused_pods.insert(uid.clone(), refusal.clone());
            }
            self.profiles.assign(&live.pod, selecting, &mut self.sets);
        }
        dirty
    }

    fn publish_endpoint(&mut self, uid: Uid) -> Option<(Uid, Option<Endpoint>)> {
        let Some((live, shared)) = self.pods.get_local(&uid).zip(self.profiles.of(&uid)) else {
            return self.published_endpoints.remove(&uid).map(|_| (uid, None));
        };
        let retained_dns = self.local_dns.retained(&uid, &shared.profile, &self.namespaces);
        let owned = live
            .addresses()
            .iter()
            .filter(|address| self.pods.local_owner(**address) == Some(&uid));
        let endpoint = Endpoint {
            pod: live.pod.name.clone(),
            addresses: owned.copied().collect(),
            links: self.pods.links(&uid),
            profile: shared.profile.clone(),
            node_local_dns: retained_dns.unwrap_or(&shared.node_local_dns).clone(),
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

fn policies_of(
    policies: &Store<ObjectName, Arc<CompiledPolicy>>,
    namespace: &Arc<str>,
) -> Vec<Arc<CompiledPolicy>> {
    let first = ObjectName {
        namespace: namespace.clone(),
        name: Arc::default(),
    };
    (policies.objects.range(first..))
        .take_while(|(name, _)| name.namespace == *namespace)
        .map(|(_, policy)| policy.clone())
        .collect()
}
