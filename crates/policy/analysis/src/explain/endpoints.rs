//! Finds the pods and hosts that a target or a Service stands for.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_model::inventory::{EndpointSlice, Service, ServicePort};
use fairlead_model::pod::Pod;
use fairlead_model::ports::Protocol;
use fairlead_policy_engine::TrafficPeer;

use super::{QueryError, Resolver, Target};

/// A peer whose IP address is not chosen yet, with the addresses that it could use.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    peer: TrafficPeer<'a>,
    pub addresses: Vec<IpAddr>,
}

pub(super) type Server<'a> = (Candidate<'a>, (Protocol, u16));

impl<'a> Candidate<'a> {
    pub fn of(pod: &'a Pod, address: Option<IpAddr>) -> Self {
        Self {
            peer: TrafficPeer::Pod(pod, None),
            addresses: address.map_or_else(|| pod.addresses.to_vec(), |address| vec![address]),
        }
    }

    pub fn all_of(target: &Target<'a>) -> Vec<Self> {
        let only = |peer: TrafficPeer<'a>| {
            let addresses = Vec::from_iter(peer.address());
            vec![Self { peer, addresses }]
        };
        match *target {
            Target::Pods(ref pods, address) => pods.iter().map(|pod| Self::of(pod, address)).collect(),
            Target::Node(name, address) => only(TrafficPeer::Node(name, address)),
            Target::NodeLocal(address) => only(TrafficPeer::NodeLocal(address)),
            Target::Outside(address) => only(TrafficPeer::Outside(address)),
            Target::Service(..) | Target::Domain(..) => Vec::new(),
        }
    }

    pub fn pod(&self) -> Option<&'a Pod> {
        if let TrafficPeer::Pod(pod, _) = self.peer {
            Some(pod)
        } else {
            None
        }
    }

    pub fn is_node(&self) -> bool {
        matches!(self.peer, TrafficPeer::Node(..)) || self.pod().is_some_and(|pod| pod.host_network)
    }

    pub fn at(&self, address: Option<IpAddr>) -> TrafficPeer<'a> {
        self.pod().map_or(self.peer, |pod| TrafficPeer::Pod(pod, address))
    }
}

pub(super) fn backends<'a>(
    resolver: &Resolver<'a>,
    service: &Service,
    port: &ServicePort,
) -> Result<Vec<Server<'a>>, QueryError> {
    let target_port = |slice: &EndpointSlice| {
        let mut ports = slice.ports.iter();
        let (_, protocol, number) =
            ports.find(|(name, protocol, _)| *name == port.name && *protocol == port.protocol)?;
        Some((*protocol, *number))
    };
    let selected = resolver.view.backends(service, port).into_iter();
    let selected = selected.map(|(pod, number)| (pod, (port.protocol, number)));
    endpoints(resolver, service, target_port, selected)
}

pub(super) fn headless_endpoints<'a>(
    resolver: &Resolver<'a>,
    service: &Service,
) -> Result<Vec<Candidate<'a>>, QueryError> {
    let is_selected = |pod: &&Pod| {
        pod.name.namespace == service.name.namespace
            && service
                .selector
                .as_ref()
                .is_some_and(|selector| selector.matches(&pod.labels))
    };
    let selected = resolver.view.pods().filter(is_selected).map(|pod| (pod, ()));
    let found = endpoints(resolver, service, |_| Some(()), selected)?;
    Ok(found.into_iter().map(|(candidate, ())| candidate).collect())
}

/// A node goes by the EndpointSlices. Where Kubernetes has written none with a ready pod, the `selected` pods
/// stand in for those that it will list.
fn endpoints<'a, Port: Copy>(
    resolver: &Resolver<'a>,
    service: &Service,
    port_in: impl Fn(&EndpointSlice) -> Option<Port>,
    selected: impl Iterator<Item = (&'a Pod, Port)>,
) -> Result<Vec<(Candidate<'a>, Port)>, QueryError> {
    let slices = resolver.view.inventory.endpoint_slices.iter();
    let slices: Vec<_> = (slices
        .filter(|slice| slice.service == service.name && !slice.addresses.is_empty()))
    .filter_map(|slice| Some((slice, port_in(slice)?)))
    .collect();
    let mut found = Vec::new();
    if !slices.iter().any(|(slice, _)| slice.follows_selector) {
        found.extend(selected.map(|(pod, port)| (Candidate::of(pod, None), port)));
    }
    // Searching all pods for each endpoint would take too long in a large cluster.
    let mut pods: Vec<_> = (resolver.view.input_pods.iter())
        .filter(|pod| pod.name.namespace == service.name.namespace && pod.is_on_pod_network())
        .collect();
    pods.sort_by_key(|pod| (pod.lifecycle, pod.created));
    let owners: BTreeMap<_, _> = pods
        .into_iter()
        .flat_map(|pod| pod.addresses.iter().map(move |address| (address, pod)))
        .collect();
    for (slice, port) in slices {
        for address in &slice.addresses {
            let candidates = match owners.get(address) {
                Some(pod) => vec![Candidate::of(pod, Some(*address))],
                None => Candidate::all_of(&resolver.by_address(*address)),
            };
            found.extend(candidates.into_iter().map(|candidate| (candidate, port)));
        }
    }
    match service.selector {
        _ if !found.is_empty() => Ok(found),
        Some(_) => Err(QueryError::NoBackends(service.name.clone())),
        None => Err(QueryError::NoEndpoints(service.name.clone())),
    }
}
