//! Finds the ends of a recorded flow in a cluster, which may have changed since.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::{Service, WorkloadName};
use fairlead_model::labels::Labels;
use fairlead_model::pod::{Node, Pod};
use fairlead_model::{ObjectName, Uid, dns};
use fairlead_policy_flows::{End, Flow, FlowPort};

use crate::ClusterView;

/// A flow as policies see it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub from: Host,
    pub to: Host,
    pub port: FlowPort,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Workload(WorkloadName),
    Address(IpAddr, Place),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// It has the name that the client looked up, if that is known.
    Outside(Option<String>),
    Node(String),
    /// The node of the pod at the other end, which exempts this flow from NetworkPolicy.
    OwnNode,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum NotFound {
    #[error("{0} is not in the input, and the record has no labels for it")]
    Workload(ObjectName),
    #[error("{0} is a pod's address, and the record does not say which pod had it")]
    PodAddress(IpAddr),
    #[error("the Service {0} has no known endpoint for that port")]
    Endpoints(ObjectName),
    #[error("{0} is on the host's network, and its address is unknown")]
    HostAddress(ObjectName),
}

/// The pods of one workload, in classes that the policies cannot tell apart.
type Classes<'a> = Vec<Vec<&'a Pod>>;

pub struct Resolver<'a> {
    pub(super) view: &'a ClusterView<'a>,
    pub(super) nodes: &'a [Node],
    pub(super) pod_cidrs: AddressSet,
    /// Pods made from the recorded labels of the workloads that the input lacks.
    pub(super) absent: BTreeMap<WorkloadName, Pod>,
    classes: BTreeMap<&'a WorkloadName, OnceCell<Classes<'a>>>,
    pods_by_address: BTreeMap<IpAddr, (&'a WorkloadName, &'a Pod)>,
    nodes_by_address: BTreeMap<IpAddr, &'a str>,
    services_by_address: BTreeMap<IpAddr, &'a Service>,
}

impl<'a> Resolver<'a> {
    pub fn new(view: &'a ClusterView<'a>, nodes: &'a [Node], flows: &[Flow]) -> Self {
        let mut resolver = Self {
            view,
            nodes,
            pod_cidrs: nodes.iter().flat_map(|node| &node.pod_cidrs).copied().collect(),
            absent: BTreeMap::new(),
            classes: view.groups.keys().map(|name| (name, OnceCell::new())).collect(),
            pods_by_address: BTreeMap::new(),
            nodes_by_address: BTreeMap::new(),
            services_by_address: BTreeMap::new(),
        };
        for (name, group) in &view.groups {
            for pod in group.pods.iter().filter(|pod| pod.is_on_pod_network()) {
                let entries = pod.addresses.iter().map(|address| (*address, (name, *pod)));
                resolver.pods_by_address.extend(entries);
            }
        }
        for node in nodes {
            let entries = node.addresses.iter().map(|address| (*address, &*node.name));
            resolver.nodes_by_address.extend(entries);
        }
        for service in &view.inventory.services {
            let entries = service.addresses.iter().map(|address| (*address, service));
            resolver.services_by_address.extend(entries);
        }
        for end in flows.iter().flat_map(|flow| [&flow.from, &flow.to]) {
            resolver.add_if_absent(end);
        }
        // An application's manifests seldom include the cluster's DNS.
        let has_dns = view.pods().chain(resolver.absent.values()).any(dns::is_server);
        if !has_dns && !view.inventory.is_whole_cluster {
            let server = dns::standard_server();
            let name = WorkloadName {
                name: server.name.clone(),
                kind: "Deployment".into(),
            };
            resolver.absent.insert(name, server);
        }
        resolver
    }

    /// There are several links if an end is a Service, or a workload on the network of several nodes.
    pub fn links(&self, flow: &Flow) -> Result<Vec<Link>, NotFound> {
        let sources = self.hosts(&flow.from, flow)?;
        let service = match &flow.to {
            End::Address { address, .. } if !flow.exempt => self.services_by_address.get(address),
            _ => None,
        };
        let destinations = match service {
            Some(service) => self.endpoints(service, flow.port)?,
            None => Vec::from_iter(self.hosts(&flow.to, flow)?.into_iter().map(|to| (to, flow.port))),
        };
        let link = |from: &Host, (to, port): &(Host, FlowPort)| Link {
            from: from.clone(),
            to: to.clone(),
            port: *port,
        };
        let pairs = (sources.iter()).flat_map(|from| destinations.iter().map(move |to| link(from, to)));
        Ok(pairs.collect())
    }

    /// Returns the input's name for a recorded workload.
    pub fn find(&self, end: &End) -> Option<&'a WorkloadName> {
        let End::Workload { workload, kind, .. } = end else {
            return None;
        };
        let known = |name: &WorkloadName| {
            let top = self.view.top_level_controller(name);
            self.view.groups.get_key_value(top).map(|(name, _)| name)
        };
        // An agent infers the kind from the pod alone, and so takes an Argo Rollout for a Deployment.
        let of_other_kind = || {
            let mut namesakes = self.workloads_from(workload.clone());
            let is_alike = |name: &&WorkloadName| {
                let has_labels = |pod: &&Pod| {
                    let recorded = recorded_labels(end);
                    recorded
                        .iter()
                        .all(|(key, value)| pod.labels.get(key) == Some(value))
                };
                name.name == *workload
                    && kind != WorkloadName::POD
                    && self.view.groups[*name].pods.iter().any(has_labels)
            };
            namesakes.next().filter(is_alike)
        };
        known(&WorkloadName {
            name: workload.clone(),
            kind: kind.clone(),
        })
        .or_else(of_other_kind)
    }

    /// Returns the input's workloads in a namespace, without those on the host's network.
    pub(super) fn workloads_in(&self, namespace: &str) -> Vec<&'a WorkloadName> {
        self.workloads_from(ObjectName::new(namespace, ""))
            .take_while(|name| &*name.name.namespace == namespace)
            .filter(|name| self.view.groups[*name].pods.iter().any(|pod| !pod.host_network))
            .collect()
    }

    pub(super) fn classes(&self, name: &WorkloadName) -> Cow<'_, [Vec<&Pod>]> {
        match (self.classes.get(name), self.view.groups.get(name)) {
            (Some(classes), Some(group)) => {
                let classes = classes.get_or_init(|| self.view.classes(group.pods.iter().copied()));
                Cow::Borrowed(classes)
            }
            _ => Cow::Owned(self.absent.get(name).map(|pod| vec![pod]).into_iter().collect()),
        }
    }

    pub(super) fn pods(&self, name: &WorkloadName) -> Vec<&Pod> {
        match self.view.groups.get(name) {
            Some(group) => group.pods.clone(),
            None => self.absent.get(name).into_iter().collect(),
        }
    }

    fn workloads_from(&self, name: ObjectName) -> impl Iterator<Item = &'a WorkloadName> + use<'a> {
        let first = WorkloadName {
            name,
            kind: String::new(),
        };
        self.view.groups.range(first..).map(|(name, _)| name)
    }

    fn add_if_absent(&mut self, end: &End) {
        let End::Workload { workload, kind, .. } = end else {
            return;
        };
        let labels = recorded_labels(end);
        if labels.iter().next().is_none() || self.find(end).is_some() {
            return;
        }
        let name = WorkloadName {
            name: workload.clone(),
            kind: kind.clone(),
        };
        let uid = Uid::new(&format!("recorded {name}"));
        let planned = || Pod::planned(uid, workload.clone(), labels.clone());
        let pod = self.absent.entry(name).or_insert_with(planned);
        let common = labels
            .iter()
            .filter(|(key, value)| pod.labels.get(key) == Some(value));
        pod.labels = common.collect();
    }

    fn hosts(&self, end: &End, flow: &Flow) -> Result<Vec<Host>, NotFound> {
        let host = match end {
            End::Node { address, .. } | End::Address { address, .. } if flow.exempt => {
                Host::Address(*address, Place::OwnNode)
            }
            End::Node { node, address } => Host::Address(*address, Place::Node(node.clone())),
            End::Address { address, name } => self.host_at(*address, name.as_deref(), flow)?,
            End::Workload { workload, kind, .. } => match self.find(end) {
                Some(name) => return self.hosts_of(name),
                None => {
                    let name = WorkloadName {
                        name: workload.clone(),
                        kind: kind.clone(),
                    };
                    if !self.absent.contains_key(&name) {
                        return Err(NotFound::Workload(name.name));
                    }
                    Host::Workload(name)
                }
            },
        };
        Ok(vec![host])
    }

    fn host_at(&self, address: IpAddr, name: Option<&str>, flow: &Flow) -> Result<Host, NotFound> {
        if let Some(node) = self.nodes_by_address.get(&address) {
            let is_on_node = |pod: &&Pod| pod.node.as_deref() == Some(*node);
            let server = self.find(&flow.to).map(|name| self.pods(name));
            if server.is_some_and(|pods| pods.iter().all(is_on_node)) {
                return Ok(Host::Address(address, Place::OwnNode));
            }
            return Ok(Host::Address(address, Place::Node((*node).into())));
        }
        // Addresses are reused, so a pod that is younger than the flow may not be its end.
        let is_older = |pod: &Pod| pod.created.unsigned_abs() <= flow.first_seen.0;
        match self.pods_by_address.get(&address) {
            Some((workload, pod)) if is_older(pod) => Ok(Host::Workload((*workload).clone())),
            None if !self.pod_cidrs.contains(address) => {
                Ok(Host::Address(address, Place::Outside(name.map(Into::into))))
            }
            _ => Err(NotFound::PodAddress(address)),
        }
    }

    /// No selector matches a pod on the host's network, so its nodes take its place.
    fn hosts_of(&self, name: &WorkloadName) -> Result<Vec<Host>, NotFound> {
        let pods = self.pods(name);
        if !pods.iter().all(|pod| pod.host_network) {
            return Ok(vec![Host::Workload(name.clone())]);
        }
        let mut hosts = Vec::new();
        for pod in pods {
            let node = Place::Node(pod.node.as_deref().unwrap_or_default().into());
            hosts.extend(pod.addresses.iter().map(|ip| Host::Address(*ip, node.clone())));
        }
        if hosts.is_empty() {
            return Err(NotFound::HostAddress(name.name.clone()));
        }
        Ok(hosts)
    }

    /// Policies see the endpoint behind a Service, and its port.
    fn endpoints(&self, service: &Service, port: FlowPort) -> Result<Vec<(Host, FlowPort)>, NotFound> {
        let mut endpoints = Vec::new();
        let ports = service.ports.iter();
        for listed in ports.filter(|listed| port.port() == Some((listed.protocol, listed.number))) {
            let backends: BTreeMap<_, _> = (self.view.backends(service, listed).into_iter())
                .map(|(pod, number)| (&pod.uid, FlowPort::Port(listed.protocol, number)))
                .collect();
            for name in self.workloads_in(&service.name.namespace) {
                let pods = self.view.groups[name].pods.iter();
                let targets = pods.filter_map(|pod| backends.get(&pod.uid));
                endpoints.extend(targets.map(|port| (Host::Workload(name.clone()), *port)));
            }
            let slices = self.view.inventory.endpoint_slices.iter();
            for slice in slices.filter(|slice| service.selector.is_none() && slice.service == service.name) {
                for (_, protocol, number) in slice.ports.iter().filter(|(name, ..)| *name == listed.name) {
                    let host = |address: &IpAddr| match self.pods_by_address.get(address) {
                        Some((workload, _)) => Host::Workload((*workload).clone()),
                        None => Host::Address(*address, Place::Outside(None)),
                    };
                    let port = FlowPort::Port(*protocol, *number);
                    endpoints.extend(slice.addresses.iter().map(|address| (host(address), port)));
                }
            }
        }
        if endpoints.is_empty() {
            return Err(NotFound::Endpoints(service.name.clone()));
        }
        endpoints.sort();
        endpoints.dedup();
        Ok(endpoints)
    }
}

fn recorded_labels(end: &End) -> Labels {
    match end {
        End::Workload { labels, .. } => labels.iter().map(|(key, value)| (&**key, &**value)).collect(),
        End::Node { .. } | End::Address { .. } => Labels::default(),
    }
}

impl Host {
    pub fn workload(&self) -> Option<&WorkloadName> {
        match self {
            Self::Workload(name) => Some(name),
            Self::Address(..) => None,
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload(name) => name.name.fmt(f),
            Self::Address(address, Place::Outside(Some(name))) => write!(f, "{name} ({address})"),
            Self::Address(_, Place::Node(name)) => write!(f, "node {name}"),
            Self::Address(address, _) => address.fmt(f),
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {} on {}", self.from, self.to, self.port)
    }
}
