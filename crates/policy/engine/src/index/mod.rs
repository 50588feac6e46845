//! The incremental index: changes to the cluster go in, changes to this node's plan come out.
//!
//! [`Index::apply`] notes what a change touches, and [`Index::flush`] recomputes only that.
//!
//! There is no plan until the Node, the policies of both kinds and the local pods have been listed, and also the
//! namespaces if a cluster policy reads their labels. Pods are isolated from then on, and their peer sets are
//! unsynced until the other nodes' pods, the namespaces or the nodes are listed too. A pod that is unreadable, or
//! whose namespace is unseen, may match a selector or not. As a subject and as a peer, it then meets no Accept,
//! and a Deny or a Pass denies it.

mod by_address;
mod cluster_policies;
mod compile;
mod label_index;
mod limits;
mod local_dns;
mod members;
mod namespaces;
mod peers;
mod pods;
mod profiles;
mod set_index;
mod set_query;
mod status;
mod store;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::mode::{Modes, Npm};
use fairlead_model::plan::{Endpoint, NodePlan, PlanUpdate};
use fairlead_model::pod::{Lifecycle, Namespace, Node, PeerNode};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta, ObjectName, Uid, dns};

use self::cluster_policies::ClusterPolicies;
use self::compile::{CompiledPolicy, PodPolicies};
pub use self::label_index::QueryIndex;
use self::limits::Admissions;
pub use self::limits::{Limit, Refusal, refused_policies};
use self::local_dns::LocalDns;
use self::namespaces::{NamespaceLabels, Namespaces};
use self::peers::{Nodes, PeerSets, Published};
use self::pods::{Pods, Transition};
use self::profiles::Profiles;
pub use self::status::{Pending, Sizes};
use self::store::Store;

#[derive(Debug, Default)]
pub struct Index {
    /// The outer `None` means that nothing was received yet, and the inner one that the Node does not exist.
    node: Option<Option<Node>>,
    more_node_addresses: BTreeSet<IpAddr>,
    modes: Modes,
    namespaces: Namespaces,
    policies: Store<ObjectName, Arc<CompiledPolicy>>,
    cluster_policies: ClusterPolicies,
    pods: Pods,
    nodes: Nodes,
    /// The DNS Service's ClusterIPs, once they are known.
    dns_service: Option<BTreeSet<IpAddr>>,
    /// The resolvers of an earlier run, which stand in until then.
    saved_resolvers: BTreeSet<IpAddr>,
    more_resolvers: BTreeSet<IpAddr>,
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
    published_resolvers: Option<BTreeSet<IpAddr>>,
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

    /// Trusts these resolvers, beside the cluster's DNS Service.
    pub fn with_resolvers(self, more_resolvers: BTreeSet<IpAddr>) -> Self {
        Self {
            more_resolvers,
            ..self
        }
    }

    /// Takes from the plan of an earlier run what its pods keep until the lists have arrived.
    pub fn with_saved_plan(mut self, plan: Option<&NodePlan>) -> Self {
        if let Some(plan) = plan {
            self.local_dns.restore(plan);
            self.saved_resolvers.clone_from(&plan.resolvers);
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
            Change::ClusterPolicies(delta) => {
                if self.cluster_policies.apply(delta) {
                    self.dirty_endpoints
                        .extend(self.pods.all_local().map(|pod| pod.uid.clone()));
                }
                return;
            }
            Change::Nodes(delta) => return self.apply_nodes(delta),
            Change::NodesUnwatched => {
                self.apply_nodes(Delta::Replace(Vec::new()));
                self.nodes.synced = false;
                return self.sets.mark_all_dirty();
            }
            Change::DnsService(addresses) => {
                self.dns_service = Some(addresses);
                return;
            }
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

    /// What changed in the plan since the last call, if anything. There is no plan from a partial view, which
    /// would open pods.
    pub fn flush(&mut self) -> Option<PlanUpdate> {
        let has_policies = self.policies.synced && self.cluster_policies.is_synced();
        if self.node.is_none() || !has_policies || !self.pods.local.synced || self.awaits_namespace_labels() {
            return None;
        }
        let mut dirty = self.assign_profiles();
        let Published {
            sets: peer_sets,
            ports_changed,
            removed,
        } = self.sets.publish(&self.pods, &self.namespaces, &self.nodes);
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
        let resolvers = if_changed(self.resolvers(), &mut self.published_resolvers);
        let update = PlanUpdate {
            revision: self.revision + 1,
            modes,
            node_addresses,
            resolvers,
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

    /// Before the namespaces are listed, a cluster policy would deny every pod that it might select. A first plan
    /// waits, so that a restart leaves the installed rules alone. Later plans cannot, or new pods would get none.
    fn awaits_namespace_labels(&self) -> bool {
        self.revision == 0 && !self.namespaces.synced && self.cluster_policies.read_namespace_labels()
    }

    fn apply_nodes(&mut self, delta: Delta<Arc<str>, PeerNode>) {
        let was_synced = self.nodes.synced;
        for (name, old) in self.nodes.apply(delta, |node| node.name.clone()) {
            for (node, step) in [(old.as_ref(), -1), (self.nodes.objects.get(&name), 1)] {
                if let Some(node) = node {
                    self.sets.count_node(node, step);
                }
            }
        }
        if was_synced != self.nodes.synced {
            self.sets.mark_all_dirty();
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
                if live.is_local() {
                    // A cluster policy's subject may depend on the namespace's labels.
                    self.dirty_endpoints.insert(live.pod.uid.clone());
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
            let labels = self.namespaces.labels(&live.pod.name.namespace);
            let policies = PodPolicies {
                cluster: self.cluster_policies.selecting(&live.pod, &labels),
                namespaced: selecting,
            };
            self.profiles.assign(&live.pod, policies, &mut self.sets);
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

    fn resolvers(&self) -> BTreeSet<IpAddr> {
        self.dns_service.as_ref().unwrap_or(&self.saved_resolvers) | &self.more_resolvers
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
