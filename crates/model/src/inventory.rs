//! Workloads, Services and webhooks. Policy analysis needs them, and enforcement does not.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use crate::ObjectName;
use crate::labels::Selector;
use crate::pod::Pod;
use crate::ports::Protocol;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub workloads: Vec<Workload>,
    pub services: Vec<Service>,
    pub webhooks: Vec<Webhook>,
    /// The controller of each pod that has one.
    pub controllers: BTreeMap<ObjectName, WorkloadName>,
    /// Pods whose spec asks for Windows.
    pub windows_pods: BTreeSet<ObjectName>,
    pub windows_nodes: BTreeSet<String>,
    /// Policies with an `except`, which leaves no trace once it is subtracted.
    pub policies_with_except: BTreeSet<ObjectName>,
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
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: Option<String>,
    pub protocol: Protocol,
    pub number: u16,
    pub target: PortRef,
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
