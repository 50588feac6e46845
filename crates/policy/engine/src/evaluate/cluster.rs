//! The policies, namespaces and settings against which connections are evaluated.

use std::collections::BTreeMap;

use fairlead_model::ObjectName;
use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::labels::Labels;
use fairlead_model::pod::{Namespace, PeerNode, Pod};
use fairlead_model::policy::{Direction, NetworkPolicy, PodQuery, PolicyRule};
use fairlead_model::ports::Ports;

use crate::certainty::Certainty;
use crate::{DnsServers, Limit};

/// What a verdict depends on, apart from its two ends.
#[derive(Clone, Debug)]
pub struct Cluster<'a> {
    namespaces: BTreeMap<&'a str, &'a Namespace>,
    policies: BTreeMap<&'a str, Vec<&'a NetworkPolicy>>,
    /// In order of evaluation.
    cluster_policies: Vec<&'a ClusterNetworkPolicy>,
    nodes: Vec<&'a PeerNode>,
    allow_to_node: Ports,
    pub(super) dns_servers: DnsServers,
    refused: BTreeMap<ObjectName, Limit>,
}

impl<'a> Cluster<'a> {
    pub fn new(
        namespaces: impl IntoIterator<Item = &'a Namespace>,
        policies: impl IntoIterator<Item = &'a NetworkPolicy>,
    ) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for policy in policies {
            by_namespace
                .entry(&*policy.name.namespace)
                .or_default()
                .push(policy);
        }
        let namespaces = namespaces
            .into_iter()
            .map(|namespace| (&*namespace.name, namespace))
            .collect();
        Self {
            namespaces,
            policies: by_namespace,
            cluster_policies: Vec::new(),
            nodes: Vec::new(),
            allow_to_node: Ports::NONE,
            dns_servers: DnsServers::default(),
            refused: BTreeMap::new(),
        }
    }

    pub fn with_cluster_policies(
        mut self,
        policies: impl IntoIterator<Item = &'a ClusterNetworkPolicy>,
    ) -> Self {
        self.cluster_policies = policies.into_iter().collect();
        self.cluster_policies.sort_by_key(|policy| policy.order());
        self
    }

    /// Sets the nodes that a `nodes` peer can select.
    pub fn with_nodes(mut self, nodes: impl IntoIterator<Item = &'a PeerNode>) -> Self {
        self.nodes = nodes.into_iter().collect();
        self
    }

    /// Exempts these ports of a pod's own node from its egress policy, the Admin tier apart.
    pub fn allowing_to_node(self, allow_to_node: Ports) -> Self {
        Self {
            allow_to_node,
            ..self
        }
    }

    /// Takes the cluster's DNS pods from among these.
    pub fn with_dns_pods<'p>(mut self, pods: impl IntoIterator<Item = &'p Pod>) -> Self {
        self.dns_servers.update(pods);
        self
    }

    /// These policies isolate their pods and allow nothing.
    pub fn refusing(self, refused: BTreeMap<ObjectName, Limit>) -> Self {
        Self { refused, ..self }
    }

    pub fn refused(&self) -> &BTreeMap<ObjectName, Limit> {
        &self.refused
    }

    pub fn allow_to_node(&self) -> &Ports {
        &self.allow_to_node
    }

    /// Returns them in order of evaluation.
    pub fn cluster_policies(&self) -> &[&'a ClusterNetworkPolicy] {
        &self.cluster_policies
    }

    pub fn nodes(&self) -> &[&'a PeerNode] {
        &self.nodes
    }

    /// The policies that isolate `pod` in `direction`, with their rules for it. A refused policy has none,
    /// and neither has an unreadable pod.
    pub fn isolating(
        &self,
        pod: &Pod,
        direction: Direction,
    ) -> impl Iterator<Item = (&'a NetworkPolicy, &'a [PolicyRule])> {
        (self.policies.get(&*pod.name.namespace).into_iter().flatten())
            .filter(move |policy| pod.is_on_pod_network() && policy.selects(pod))
            .filter_map(move |policy| {
                let rules = policy.rules[direction].as_deref()?;
                let is_refused = pod.is_unreadable || self.refused.contains_key(&policy.name);
                Some((*policy, if is_refused { &[] } else { rules }))
            })
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&'a Labels> {
        self.namespace(name).map(|namespace| &namespace.labels)
    }

    pub fn is_selected(&self, query: &PodQuery, pod: &Pod) -> bool {
        self.selects(query, pod) == Certainty::Yes
    }

    pub(super) fn namespace(&self, name: &str) -> Option<&'a Namespace> {
        self.namespaces.get(name).copied()
    }

    pub(super) fn selects(&self, query: &PodQuery, pod: &Pod) -> Certainty {
        Certainty::of_pod(query, pod, self.namespace_labels(&pod.name.namespace))
    }
}
