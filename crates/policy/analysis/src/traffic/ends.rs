//! Finds the ends of a recorded flow in a cluster, which may have changed since.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_model::address::AddressSet;
use fairlead_model::dns;
use fairlead_model::inventory::{Service, WorkloadName};
use fairlead_model::pod::{Node, Pod};
use fairlead_policy_flows::{End, Flow, SeenAt};
use ipnet::{IpAdd, IpNet};

use super::workloads::{LabelIndex, index_labels, recorded_name};
use super::{Host, Link, NotFound, Place};
use crate::ClusterView;
use crate::explain::is_usual_cache_address;

pub struct Resolver<'a> {
    pub(super) view: &'a ClusterView<'a>,
    pub(super) nodes: &'a [Node],
    pub(super) pod_cidrs: AddressSet,
    /// Pods made from the recorded labels of the workloads that the input lacks.
    pub(super) absent: BTreeMap<WorkloadName, Pod>,
    pub(super) by_label: LabelIndex<'a>,
    pub(super) pods_by_address: BTreeMap<IpAddr, (&'a WorkloadName, &'a Pod)>,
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
            by_label: index_labels(view),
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
            let gateways = node.pod_cidrs.iter().flat_map(gateway_addresses);
            let gateways = gateways.filter(|address| !resolver.pods_by_address.contains_key(address));
            let addresses = node.addresses.iter().copied().chain(gateways);
            (resolver.nodes_by_address).extend(addresses.map(|address| (address, &*node.name)));
        }
        for service in &view.inventory.services {
            let entries = service.addresses.iter().map(|address| (*address, service));
            resolver.services_by_address.extend(entries);
        }
        resolver.add_absent_workloads(flows);
        resolver
    }

    /// There are several links if an end is a Service, or a workload on the network of several nodes.
    pub fn links(&self, flow: &Flow) -> Result<Vec<Link>, NotFound> {
        let sources = self.hosts(&flow.from, flow)?;
        let destinations = match self.service_of(flow) {
            Some(service) => {
                let mut ports = service.ports.iter();
                let port = ports.find(|port| flow.port.port() == Some((port.protocol, port.number)));
                let endpoints = port.map(|port| self.endpoints(service, port));
                let endpoints = endpoints.filter(|endpoints| !endpoints.is_empty());
                Vec::from_iter(endpoints.ok_or_else(|| NotFound::Endpoints(service.name.clone()))?)
            }
            None => Vec::from_iter(self.hosts(&flow.to, flow)?.into_iter().map(|to| (to, flow.port))),
        };
        Ok(Link::between(&sources, &destinations))
    }

    /// Whether an end of the flow is in the namespace, by its name or by the pod or Service that has its address.
    pub fn touches(&self, flow: &Flow, namespace: &str) -> bool {
        let is_inside = |end: &End| match end {
            End::Address { address, .. } => {
                let pod = self.pods_by_address.get(address);
                pod.is_some_and(|(_, pod)| &*pod.name.namespace == namespace)
            }
            _ => end.namespace() == Some(namespace),
        };
        is_inside(&flow.from)
            || is_inside(&flow.to)
            || (self.service_of(flow)).is_some_and(|service| &*service.name.namespace == namespace)
    }

    fn service_of(&self, flow: &Flow) -> Option<&'a Service> {
        match &flow.to {
            End::Address { address, .. } if !flow.exempt => self.services_by_address.get(address).copied(),
            _ => None,
        }
    }

    fn hosts(&self, end: &End, flow: &Flow) -> Result<Vec<Host>, NotFound> {
        let is_dns = flow.port.port().is_some_and(|(_, number)| number == dns::PORT);
        let host = match end {
            End::Node { address, .. } | End::Address { address, .. }
                if flow.exempt || (is_dns && is_usual_cache_address(*address)) =>
            {
                Host::Address(*address, Place::OwnNode)
            }
            End::Node { node, address } => Host::Address(*address, Place::Node(node.clone())),
            End::Address { address, name } => self.host_at(*address, name.as_deref(), flow)?,
            End::Workload { workload, kind, .. } => {
                if let Some(name) = self.find(end) {
                    return self.hosts_of(name);
                }
                let name = recorded_name(workload, kind);
                if !self.absent.contains_key(&name) {
                    return Err(NotFound::Workload(name.name));
                }
                Host::Workload(name)
            }
        };
        Ok(vec![host])
    }

    fn host_at(&self, address: IpAddr, name: Option<&str>, flow: &Flow) -> Result<Host, NotFound> {
        if let Some(node) = self.nodes_by_address.get(&address) {
            let is_on_node = |pod: &&Pod| pod.node.as_deref() == Some(*node);
            let server = self.find(&flow.to).map(|name| &self.view.groups[name].pods);
            // An agent marks its own node's flows as exempt, so only another tool's record needs this guess.
            if flow.seen_at == SeenAt::Both && server.is_some_and(|pods| pods.iter().all(is_on_node)) {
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
        let pods = &self.view.groups[name].pods;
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
}

/// Returns the first two addresses of a node's pod CIDR. Its tunnel and its bridge have them, as with flannel, and
/// what the node sends or masquerades to a pod comes from them.
pub(super) fn gateway_addresses(pod_cidr: &IpNet) -> [IpAddr; 2] {
    let second = match pod_cidr.network() {
        IpAddr::V4(first) => first.saturating_add(1).into(),
        IpAddr::V6(first) => first.saturating_add(1).into(),
    };
    [pod_cidr.network(), second]
}
