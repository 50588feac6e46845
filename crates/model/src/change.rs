//! The one stream in which every source reports the cluster.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use crate::cluster_policy::ClusterNetworkPolicy;
use crate::network::{NetworkConfig, SubnetState};
use crate::pod::{Binding, Namespace, Node, PeerNode, Pod};
use crate::policy::NetworkPolicy;
use crate::{FieldError, ObjectName, Uid};

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// This node; `None` when the source is sure that there is no such object.
    Node(Option<Node>),
    /// This node's NodeNetworkConfig, or why it cannot be read; `None` when there is none.
    NetworkConfig(Option<Result<NetworkConfig, FieldError>>),
    /// Keyed by name.
    SubnetStates(Delta<String, SubnetState>),
    Namespaces(Delta<Arc<str>, Namespace>),
    Policies(Delta<ObjectName, NetworkPolicy>),
    /// The list is empty while the cluster does not have the CustomResourceDefinition.
    ClusterPolicies(Delta<ObjectName, ClusterNetworkPolicy>),
    /// Every node, this one included, keyed by name. They are watched only while a `nodes` peer needs them.
    Nodes(Delta<Arc<str>, PeerNode>),
    /// The nodes are no longer watched, so what is known of them would go stale.
    NodesUnwatched,
    /// The ClusterIPs of the cluster's DNS Service. There are none if it does not exist.
    DnsService(BTreeSet<IpAddr>),
    /// Pods scheduled on this node.
    LocalPods(Delta<Uid, Pod>),
    /// All other pods.
    RemotePods(Delta<Uid, Pod>),
    /// The other pods are no longer watched, so what is known of them would go stale.
    RemotePodsUnwatched,
    /// The cluster's DNS pods, on any node. They are known even while the other pods are not watched.
    DnsPods(Delta<Uid, Pod>),
    /// Keyed by sandbox.
    Bindings(Delta<Arc<str>, Binding>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Delta<K, T> {
    Put(T),
    Delete(K),
    /// A complete list. The first marks the kind as synced, and each makes up for missed deletions.
    Replace(Vec<T>),
}

impl<K, T> Delta<K, T> {
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Delta<K, U> {
        match self {
            Self::Put(object) => Delta::Put(convert(object)),
            Self::Delete(key) => Delta::Delete(key),
            Self::Replace(objects) => Delta::Replace(objects.into_iter().map(convert).collect()),
        }
    }
}
