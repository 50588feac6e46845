//! A whole cluster at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::inventory::Inventory;
use fairlead_model::network::{NetworkConfig, SubnetState};
use fairlead_model::pod::{Namespace, Node, PeerNode, Pod};
use fairlead_model::policy::{ByDirection, Direction, NetworkPolicy};
use fairlead_model::unsupported::UnsupportedPolicies;
use fairlead_model::{Change, Delta, ObjectName, dns};

use super::{Diagnostic, Location, Origin};

/// Every namespace that a pod or policy names is here, declared or not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub namespaces: Vec<Namespace>,
    /// Those of `namespaces` that have no object of their own.
    pub undeclared_namespaces: BTreeSet<Arc<str>>,
    pub policies: Vec<NetworkPolicy>,
    pub cluster_policies: Vec<ClusterNetworkPolicy>,
    pub pods: Vec<Pod>,
    pub nodes: Vec<Node>,
    /// The same nodes, as a `nodes` peer sees them.
    pub peer_nodes: Vec<PeerNode>,
    pub network_configs: Vec<NetworkConfig>,
    pub subnet_states: Vec<SubnetState>,
    pub inventory: Inventory,
    /// Each is among the `warnings` too, with its location.
    pub unsupported: UnsupportedPolicies,
    pub locations: BTreeMap<ObjectName, PolicyLocations>,
    /// For analysis only. The key is the kind and name, as in a [`Diagnostic`].
    pub origins: BTreeMap<String, Origin>,
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyLocations {
    pub policy: Location,
    pub rules: ByDirection<Vec<Location>>,
}

impl Snapshot {
    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces.iter().any(|namespace| *namespace.name == *name)
    }

    /// Returns where a policy is written or, with `rule`, one of its rules.
    pub fn location(&self, policy: &ObjectName, rule: Option<(Direction, usize)>) -> Location {
        let Some(locations) = self.locations.get(policy) else {
            return Location::default();
        };
        rule.and_then(|(direction, index)| locations.rules[direction].get(index))
            .unwrap_or(&locations.policy)
            .clone()
    }

    /// Returns complete lists of every kind, as `node` sees them. The node exists, declared or not.
    pub fn into_changes(mut self, node: &str) -> Vec<Change> {
        // Manifests written by hand seldom name a node. Where none does, all pods share one.
        if self.pods.iter().all(|pod| pod.node.is_none()) {
            for pod in &mut self.pods {
                pod.node = Some(node.into());
            }
        }
        let dns_pods = self
            .pods
            .iter()
            .filter(|pod| dns::is_server(pod))
            .cloned()
            .collect();
        let (local, remote): (Vec<_>, Vec<_>) = self
            .pods
            .into_iter()
            .partition(|pod| pod.node.as_deref() == Some(node));
        if local.is_empty() && !remote.is_empty() {
            tracing::warn!(node, "no pod in the manifests has this node as its spec.nodeName");
        }
        let undeclared = || Node {
            name: node.into(),
            ..Node::default()
        };
        let configs = self
            .network_configs
            .into_iter()
            .filter(|config| config.name == node);
        let config =
            configs.max_by_key(|config| config.namespace == fairlead_k8s::cluster::NETWORK_CONFIG_NAMESPACE);
        vec![
            Change::Node(Some(
                self.nodes
                    .into_iter()
                    .find(|found| found.name == node)
                    .unwrap_or_else(undeclared),
            )),
            Change::NetworkConfig(config.map(Ok)),
            Change::SubnetStates(Delta::Replace(self.subnet_states)),
            Change::Namespaces(Delta::Replace(self.namespaces)),
            Change::Policies(Delta::Replace(self.policies)),
            Change::ClusterPolicies(Delta::Replace(self.cluster_policies)),
            Change::Nodes(Delta::Replace(self.peer_nodes)),
            // Enforcement reads no Services from files, so resolvers come from the agent's flag.
            Change::DnsService(Default::default()),
            Change::DnsPods(Delta::Replace(dns_pods)),
            Change::LocalPods(Delta::Replace(local)),
            Change::RemotePods(Delta::Replace(remote)),
        ]
    }
}
