//! What the index holds, and what it still needs.

use std::net::IpAddr;

use fairlead_model::Uid;
use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::plan::Endpoint;
use fairlead_model::pod::{Lifecycle, Namespace, Pod};
use fairlead_model::policy::NetworkPolicy;

use super::pods::LivePod;
use super::set_query::SetQuery;
use super::{Index, Refusal};

/// A list that the index has yet to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    Node,
    Policies,
    ClusterPolicies,
    LocalPods,
    /// The namespaces, without which there is no plan, since a cluster policy reads their labels.
    NamespaceLabels,
    Namespaces,
    RemotePods,
    Nodes,
    DnsPods,
    DnsService,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub policies: usize,
    pub cluster_policies: usize,
    pub local_pods: usize,
    pub remote_pods: usize,
}

impl Index {
    /// Whether, as of the last flush, a local pod's rules depend on other nodes' pods.
    pub fn wants_remote_pods(&self) -> bool {
        self.sets.queries().any(|query| !query.is_of_nodes()) || self.admissions.wants_remote_pods()
    }

    /// Whether, as of the last flush, a local pod's rules have a `nodes` peer.
    pub fn wants_nodes(&self) -> bool {
        self.sets.queries().any(SetQuery::is_of_nodes)
    }

    /// Whether any cluster policy has `domainNames`. The resolvers are then known before its first pod starts.
    pub fn wants_dns_service(&self) -> bool {
        self.cluster_policies()
            .any(ClusterNetworkPolicy::has_domain_names)
    }

    /// Whether a cluster policy may deny traffic of a pod in this namespace, on any node. The labels of an unseen
    /// namespace could be any.
    pub fn is_guarded(&self, namespace: &str) -> bool {
        let labels = (self.namespaces.objects.get(namespace)).map(|namespace| &namespace.labels);
        self.cluster_policies.may_restrict(namespace, labels)
    }

    /// The lists that a complete plan still needs.
    pub fn pending(&self) -> Vec<Pending> {
        let needs_namespaces = || self.sets.queries().any(|query| query.reads_namespace_labels);
        let needs_dns_pods = || {
            self.endpoints()
                .any(|pod| pod.profile.egress.rules().next().is_some())
        };
        let needs_dns_service =
            || (self.endpoints()).any(|pod| pod.profile.domain_patterns().next().is_some());
        let lists = [
            // With neither a Node nor pods, the node's name is most likely wrong.
            (
                Pending::Node,
                self.node
                    .as_ref()
                    .is_none_or(|node| node.is_none() && self.pods.local.objects.is_empty()),
            ),
            (Pending::Policies, !self.policies.synced),
            (Pending::ClusterPolicies, !self.cluster_policies.is_synced()),
            (Pending::LocalPods, !self.pods.local.synced),
            (Pending::NamespaceLabels, self.awaits_namespace_labels()),
            (Pending::Namespaces, !self.namespaces.synced && needs_namespaces()),
            (
                Pending::RemotePods,
                !self.pods.remote.synced && self.wants_remote_pods(),
            ),
            (Pending::Nodes, !self.nodes.synced && self.wants_nodes()),
            (Pending::DnsPods, !self.local_dns.is_synced() && needs_dns_pods()),
            (
                Pending::DnsService,
                self.dns_service.is_none() && needs_dns_service(),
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

    pub fn pod(&self, uid: &Uid) -> Option<&Pod> {
        let pod = (self.pods.local.objects.get(uid)).or_else(|| self.pods.remote.objects.get(uid));
        pod.map(|pod| &**pod)
    }

    /// Returns `None` until the namespaces are listed.
    pub fn namespaces(&self) -> Option<impl Iterator<Item = &Namespace> + Clone> {
        self.namespaces.synced.then(|| self.namespaces.objects.values())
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

    /// Returns them in order of name.
    pub fn cluster_policies(&self) -> impl Iterator<Item = &ClusterNetworkPolicy> {
        self.cluster_policies.sources()
    }

    pub fn sizes(&self) -> Sizes {
        Sizes {
            policies: self.policies.objects.len(),
            cluster_policies: self.cluster_policies().count(),
            local_pods: self.pods.local.objects.len(),
            remote_pods: self.pods.remote.objects.len(),
        }
    }
}
