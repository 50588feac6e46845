//! Pods, namespaces and nodes, trimmed to what enforcement needs.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::labels::{Labels, NAMESPACE_NAME_LABEL};
use crate::mode::Mode;
use crate::ports::PortName;
use crate::{ObjectName, Uid};

/// On a Node, with any value, it turns on Azure's SwiftV2 multitenancy.
pub const SWIFT_V2_LABEL: &str = "kubernetes.azure.com/podnetwork-multi-tenancy-enabled";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub uid: Uid,
    pub name: ObjectName,
    pub labels: Labels,
    /// The kind and name of its controller, such as `ReplicaSet/api-5d4`.
    pub controller: Option<Arc<str>>,
    /// `None` until the pod is scheduled.
    pub node: Option<Arc<str>>,
    pub addresses: Box<[IpAddr]>,
    /// The node's addresses as this pod's status gives them, for when there is no Node object.
    pub host_addresses: Box<[IpAddr]>,
    /// Of containers and sidecars.
    pub named_ports: Arc<[(PortName, u16)]>,
    pub host_network: bool,
    pub lifecycle: Lifecycle,
    /// Seconds since the Unix epoch.
    pub created: i64,
    /// On the mirror of a static pod: the UID by which the kubelet and the runtime know that pod.
    pub mirror_of: Option<Uid>,
    /// While all its containers run: when the last of them started, in the unit of `created`. Kept only
    /// for pods on the host's network, since the restarts of others change nothing.
    pub running_since: Option<i64>,
    /// Its labels are not known, so every policy of its namespace isolates it and none admits it.
    pub is_unreadable: bool,
}

/// Ordered by the strength of a pod's claim to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lifecycle {
    /// Succeeded or Failed. The API still shows an address, which may already be another pod's.
    Finished,
    Terminating,
    Active,
}

impl Pod {
    /// A pod that does not exist yet: no node, address or ports.
    pub fn planned(uid: Uid, name: ObjectName, labels: Labels) -> Self {
        Self {
            uid,
            name,
            labels,
            controller: None,
            node: None,
            addresses: Box::default(),
            host_addresses: Box::default(),
            named_ports: Arc::default(),
            host_network: false,
            lifecycle: Lifecycle::Active,
            created: 0,
            mirror_of: None,
            running_since: None,
            is_unreadable: false,
        }
    }

    /// Whether policies can select this pod, as a subject or as a peer.
    pub fn is_on_pod_network(&self) -> bool {
        !self.host_network && self.lifecycle != Lifecycle::Finished
    }

    pub fn is_azure_npm(&self) -> bool {
        self.is_node_agent("azure-npm") || self.is_node_agent("azure-npm-win")
    }

    pub fn is_azure_cns(&self) -> bool {
        self.is_node_agent("azure-cns") || self.is_node_agent("azure-cns-win")
    }

    /// Any tenant can give a pod the label, but only an administrator can do the rest. A terminating pod
    /// counts, since it may still be at work.
    fn is_node_agent(&self, app: &str) -> bool {
        &*self.name.namespace == "kube-system"
            && self.host_network
            && self.lifecycle != Lifecycle::Finished
            && self.labels.get("k8s-app") == Some(app)
    }

    /// Names are unique only within a container, so one name can have several numbers.
    pub fn port_numbers<'a>(&'a self, name: &'a PortName) -> impl Iterator<Item = u16> + 'a {
        self.named_ports
            .iter()
            .filter(move |(candidate, _)| candidate == name)
            .map(|(_, number)| *number)
    }
}

/// A local sandbox: its host links, and the addresses that it was given, which are known before its Pod reports
/// them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub sandbox: Arc<str>,
    /// The pod as last seen. It stands in while the Pod object is missing, since the sandbox may
    /// still be running.
    pub pod: Pod,
    pub addresses: Box<[IpAddr]>,
    /// The interface indexes of the node's ends of its veth or netkit pairs.
    pub links: BTreeSet<u32>,
    /// The sandbox was only found by its link. It then adds to its Pod's status, and outranks none.
    pub is_discovered: bool,
}

/// A sandbox whose network the runtime is setting up. None of its containers has started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewSandbox {
    pub pod: Uid,
    pub addresses: BTreeSet<IpAddr>,
    /// On Windows, the GUID of its HCN namespace.
    pub namespace: Option<String>,
}

/// Whether a sandbox still exists, by evidence other than its IP addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// The sandbox still has a link or a network namespace. Some runtimes take the address off the link.
    Alive,
    /// The sandbox had links or a network namespace, and they are gone.
    Gone,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub name: Arc<str>,
    pub labels: Labels,
}

impl Namespace {
    /// Adds the name label, as the API server does.
    pub fn new(name: &str, labels: &Labels) -> Self {
        Self {
            name: name.into(),
            labels: labels.iter().chain([(NAMESPACE_NAME_LABEL, name)]).collect(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    /// A manifest need not give one.
    pub uid: Option<Uid>,
    pub addresses: BTreeSet<IpAddr>,
    /// From its label.
    pub mode: Option<Mode>,
    pub pod_cidrs: Vec<IpNet>,
    /// It has [`SWIFT_V2_LABEL`].
    pub swift_v2: bool,
}

/// Any node of the cluster, as a `nodes` peer sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerNode {
    pub name: Arc<str>,
    pub labels: Labels,
    /// Its `InternalIP` and `ExternalIP` addresses.
    pub addresses: BTreeSet<IpAddr>,
    /// Its labels are not known, so every Deny matches it and no Accept does.
    pub is_unreadable: bool,
}
