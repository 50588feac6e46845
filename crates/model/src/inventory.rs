//! Workloads, Services and webhooks. Policy analysis needs them, and enforcement does not.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use crate::ObjectName;
use crate::digest::Digest;
use crate::labels::Selector;
use crate::mode::Modes;
use crate::pod::Pod;
use crate::ports::{Ports, Protocol};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub workloads: Vec<Workload>,
    pub services: Vec<Service>,
    pub endpoint_slices: Vec<EndpointSlice>,
    /// The host ports of each pod that has any.
    pub host_ports: BTreeMap<ObjectName, Vec<HostPort>>,
    pub webhooks: Vec<Webhook>,
    /// The controller of each pod that has one.
    pub controllers: BTreeMap<ObjectName, WorkloadName>,
    /// Pods whose spec asks for Windows.
    pub windows_pods: BTreeSet<ObjectName>,
    pub windows_nodes: BTreeSet<String>,
    /// Policies with an `except`, which leaves no trace once it is subtracted.
    pub policies_with_except: BTreeSet<ObjectName>,
    /// The agents that have the policy role, by node.
    pub agents: BTreeMap<Arc<str>, AgentSettings>,
    /// Every pod of a cluster was listed, so a node that is not in `agents` has no agent pod.
    pub is_whole_cluster: bool,
    /// Each is named in a way that does not depend on where the input is checked out.
    pub gaps: BTreeMap<String, Gap>,
}

impl Inventory {
    /// Names the gaps that may hide a difference between the pods or policies of two inputs.
    pub fn changed_gaps<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let all = self.gaps.iter().chain(&other.gaps);
        all.filter(|(name, gap)| {
            gap.hides != Hidden::Nothing && self.gaps.get(*name) != other.gaps.get(*name)
        })
        .map(|(name, _)| name.as_str())
        .collect()
    }

    /// Whether a namespace that passes `is_meant` may have pods that the input does not show.
    pub fn may_hide_pods(&self, is_meant: impl Fn(&str) -> bool, may_mean_others: bool) -> bool {
        self.gaps.values().any(|gap| match &gap.hides {
            Hidden::Nothing => false,
            Hidden::In(namespace) => is_meant(namespace),
            Hidden::Outside(_) => may_mean_others,
            Hidden::Anywhere => true,
        })
    }
}

/// Something that could not be read and could change an answer, such as a Helm chart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    /// It changes when what is hidden may have.
    pub digest: Digest,
    pub hides: Hidden,
}

/// The namespaces in which a [`Gap`] may hide pods and policies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hidden {
    /// It hides only detail, such as Services.
    Nothing,
    In(Arc<str>),
    /// All but this one.
    Outside(Arc<str>),
    Anywhere,
}

/// What an agent's arguments say about enforcement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentSettings {
    pub modes: Modes,
    pub allow_to_node: Ports,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadName {
    pub name: ObjectName,
    /// Any controller's kind, or [`Self::POD`] for a pod that has none.
    pub kind: String,
}

impl WorkloadName {
    pub const POD: &str = "Pod";
}

impl fmt::Display for WorkloadName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: WorkloadName,
    pub controller: Option<WorkloadName>,
    /// These are the pods that it would create, without IP addresses. A StatefulSet's differ from each other.
    pub templates: Vec<Pod>,
    pub on_windows: bool,
    /// A file changes the template that the cluster has, so the running pods will be replaced.
    pub replaces_its_pods: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: ObjectName,
    /// `None` if its endpoints are managed some other way.
    pub selector: Option<Selector>,
    /// Its cluster IPs.
    pub addresses: Vec<IpAddr>,
    /// Its external IPs, and those of its load balancer.
    pub external_addresses: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    /// Its name resolves to its endpoints, so nothing is translated.
    pub is_headless: bool,
    /// Its name is only an alias of this one.
    pub external_name: Option<String>,
    /// Its type is `NodePort` or `LoadBalancer`. A manifest seldom has the node ports or the address that it will get.
    pub has_external_type: bool,
    /// `externalTrafficPolicy` is `Local`.
    pub is_externally_local: bool,
    /// `internalTrafficPolicy` is `Local`.
    pub is_internally_local: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: Option<String>,
    pub protocol: Protocol,
    pub number: u16,
    pub target: PortRef,
    pub node_port: Option<u16>,
}

/// An EndpointSlice, or one subset of an Endpoints object.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointSlice {
    pub service: ObjectName,
    /// If its Service has a selector, Kubernetes wrote it from that.
    pub follows_selector: bool,
    /// Only those that are ready.
    pub addresses: Vec<IpAddr>,
    /// Each has the name of the Service's port that leads to it.
    pub ports: Vec<(Option<String>, Protocol, u16)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostPort {
    /// `None` for all of the node's addresses.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub number: u16,
    pub container_port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PortRef {
    Number(u16),
    Name(String),
}

/// An admission webhook that the API server reaches through a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct Webhook {
    pub name: String,
    pub service: ObjectName,
    pub port: u16,
}
