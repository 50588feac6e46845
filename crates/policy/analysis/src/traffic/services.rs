//! Follows Services to their endpoints, which are what policies see.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::inventory::{Service, ServicePort};
use fairlead_model::labels::{Operator, Requirement};
use fairlead_policy_flows::FlowPort;

use super::{Destination, Host, Place, Resolver};
use crate::cluster_view::target_port;

/// One port of a Service.
#[derive(Clone, Copy)]
pub(super) struct Frontend<'a> {
    pub service: &'a Service,
    pub port: &'a ServicePort,
}

impl Frontend<'_> {
    /// Whether clients outside the cluster can reach it.
    pub fn is_external(&self) -> bool {
        self.service.has_external_type
            || self.port.node_port.is_some()
            || !self.service.external_addresses.is_empty()
    }

    /// Whether a node that passes an outside client on to another node's pod hides the client's address.
    pub fn is_masqueraded(&self) -> bool {
        self.is_external() && !self.service.is_externally_local
    }
}

/// Where the clients of a destination go once its Services have changed.
#[derive(Default)]
pub(super) struct Move {
    pub added: BTreeSet<Destination>,
    /// The same host is now reached on another port.
    pub is_replaced: bool,
}

impl<'a> Resolver<'a> {
    pub(super) fn frontends(&self) -> impl Iterator<Item = Frontend<'a>> + use<'a> {
        let services = self.view.inventory.services.iter();
        services.flat_map(|service| service.ports.iter().map(move |port| Frontend { service, port }))
    }

    pub(super) fn endpoints(&self, service: &Service, port: &ServicePort) -> BTreeSet<Destination> {
        let Some(selector) = &service.selector else {
            return self.listed_endpoints(service, port);
        };
        let mut endpoints = BTreeSet::new();
        let labels = selector.requirements().filter_map(required_label);
        for name in self.workloads_with(&service.name.namespace, labels) {
            let pods = self.pods(name).filter(|pod| selector.matches(&pod.labels));
            let numbers: BTreeSet<_> = pods.filter_map(|pod| target_port(port, pod)).collect();
            let endpoint = |number| {
                (
                    Host::Workload(name.clone()),
                    FlowPort::Port(port.protocol, number),
                )
            };
            endpoints.extend(numbers.into_iter().map(endpoint));
        }
        endpoints
    }

    /// Compares the endpoints of each Service with those that it has in `new`.
    pub(super) fn moves(&self, new: &Resolver<'_>) -> BTreeMap<Destination, Move> {
        let key =
            |Frontend { service, port }: &Frontend<'_>| (service.name.clone(), port.protocol, port.number);
        let later: BTreeMap<_, _> = new
            .frontends()
            .map(|frontend| (key(&frontend), frontend))
            .collect();
        let mut moves = BTreeMap::<_, Move>::new();
        for frontend in self.frontends() {
            let Some(Frontend { service, port }) = later.get(&key(&frontend)) else {
                continue;
            };
            let before = self.endpoints(frontend.service, frontend.port);
            let after = new.endpoints(service, port);
            let added: BTreeSet<_> = after.difference(&before).cloned().collect();
            for destination in before.into_iter().filter(|_| !added.is_empty()) {
                let is_replaced =
                    !after.contains(&destination) && added.iter().any(|(host, _)| *host == destination.0);
                let entry = moves.entry(destination).or_default();
                entry.is_replaced |= is_replaced;
                entry.added.extend(added.iter().cloned());
            }
        }
        moves
    }

    fn listed_endpoints(&self, service: &Service, port: &ServicePort) -> BTreeSet<Destination> {
        let host = |address: &IpAddr| match self.pods_by_address.get(address) {
            Some((workload, _)) => Host::Workload((*workload).clone()),
            None => Host::Address(*address, Place::Outside(None)),
        };
        let mut endpoints = BTreeSet::new();
        let slices = self.view.inventory.endpoint_slices.iter();
        for slice in slices.filter(|slice| slice.service == service.name) {
            for (_, protocol, number) in slice.ports.iter().filter(|(name, ..)| *name == port.name) {
                let port = FlowPort::Port(*protocol, *number);
                endpoints.extend(slice.addresses.iter().map(|address| (host(address), port)));
            }
        }
        endpoints
    }
}

fn required_label(requirement: &Requirement) -> Option<(&str, &str)> {
    match &requirement.operator {
        Operator::In(values) if values.len() == 1 => Some((&requirement.key, &values[0])),
        _ => None,
    }
}
