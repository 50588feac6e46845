//! Expands a client, a server and a port into the connections to evaluate.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::inventory::{PortRef, ServicePort};
use fairlead_model::pod::Pod;
use fairlead_model::ports::Protocol;
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::{Connection, TrafficPeer, evaluate};

use super::destination::{Destination, Forwarding};
use super::endpoints::Candidate;
use super::evaluator::windows_pods;
use super::{Resolver, Target};
use crate::cluster_view::address_pairs;
use crate::{ClusterView, Enforcement, text};

#[derive(Clone, Debug)]
pub struct PortQuery {
    pub port: PortRef,
    /// `None` means TCP for a pod's port number, and any protocol for a name or a Service's port.
    pub protocol: Option<Protocol>,
}

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("--from: a Service sends nothing; name a pod or a workload")]
    ServiceAsClient,
    #[error(
        "the Service {0} has no selector, and the input has no ready endpoint of it; give an endpoint's address"
    )]
    NoEndpoints(ObjectName),
    #[error("no pod is behind that port of the Service {0}")]
    NoBackends(ObjectName),
    #[error(
        "the Service's traffic policy is Local and none of its pods is on that node, so kube-proxy drops the connection"
    )]
    NoLocalBackends,
    #[error(
        "{name} is allowed only if it lies in {allowed}; give its address, with --to {name} --resolves-to ADDRESS"
    )]
    DependsOnAddress { name: String, allowed: String },
    #[error("the Service {0} is an alias that leads back to itself")]
    AliasLoop(ObjectName),
    #[error("--port is needed, such as --port 80/tcp")]
    PortMissing,
    #[error("--port: the destination has no port of that name")]
    UnknownPortName,
    #[error("--port must be one of those of the Service {service}: {}", text::some_of(.ports))]
    UnknownServicePort { service: ObjectName, ports: Vec<String> },
    #[error("the two ends have no address family in common")]
    NoCommonFamily,
}

pub struct Query<'a> {
    resolver: &'a Resolver<'a>,
    enforcement: &'a Enforcement<'a>,
    from: Target<'a>,
    to: Target<'a>,
    second_replica: Option<Pod>,
}

/// One connection as the policies of each end see it. The two differ if a node in between translates addresses.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub egress: Connection<'a>,
    pub ingress: Connection<'a>,
}

pub struct Routes<'a> {
    pub all: Vec<Route<'a>>,
    /// What forwards the connection, if the user did not name it.
    pub via: Option<String>,
    /// The port that was asked for is not the server's own.
    pub is_forwarded: bool,
    /// The server is known only by this DNS name, and its address in `all` is an arbitrary one.
    pub external_name: Option<&'a str>,
    /// The names by which the client finds the server's own address.
    pub domain_names: Vec<String>,
}

impl<'a> Query<'a> {
    pub fn new(
        resolver: &'a Resolver<'a>,
        enforcement: &'a Enforcement<'a>,
        from: Target<'a>,
        to: Target<'a>,
    ) -> Result<Self, QueryError> {
        if matches!(from, Target::Service(..)) {
            return Err(QueryError::ServiceAsClient);
        }
        let second_replica = second_replica(resolver.view, &from);
        Ok(Self {
            resolver,
            enforcement,
            from,
            to,
            second_replica,
        })
    }

    /// Without `every_pod`, pods that no policy can tell apart from others are left out.
    pub fn routes(&self, port: Option<&PortQuery>, every_pod: bool) -> Result<Routes<'_>, QueryError> {
        let mut clients = Candidate::all_of(&self.from);
        if let Some(replica) = &self.second_replica {
            clients.push(Candidate::of(replica, None));
        }
        let mut destination = Destination::of(self.resolver, &self.to, port, &clients)?;
        let servers = &mut destination.servers;

        // Traffic between a pod and its own node is special, so then each pod's node matters.
        let involves_node =
            clients.iter().any(Candidate::is_node) || servers.iter().any(|(server, _)| server.is_node());
        if !every_pod && !involves_node {
            let by_node = !matches!(destination.forwarding, Forwarding::None | Forwarding::ClusterIp);
            let kept = self.representatives(clients.iter().filter_map(Candidate::pod), by_node);
            clients.retain(|client| client.pod().is_none_or(|pod| kept.contains(&pod.uid)));
            let kept = self.representatives(servers.iter().filter_map(|(server, _)| server.pod()), by_node);
            servers.retain(|(server, _)| server.pod().is_none_or(|pod| kept.contains(&pod.uid)));
        }

        let nodes = match destination.forwarding {
            Forwarding::External { .. } => node_addresses(self.resolver),
            _ => BTreeMap::new(),
        };
        let mut all = Vec::new();
        let mut has_common_family = false;
        for (server, (protocol, port)) in &destination.servers {
            for client in &clients {
                for (from, to) in address_pairs(&client.addresses, &server.addresses) {
                    if from
                        .or(to)
                        .is_none_or(|address| destination.has_family_of(address))
                    {
                        has_common_family = true;
                        let direct = Connection {
                            from: self.as_seen_by(server, client.at(from)),
                            to: self.as_seen_by(client, server.at(to)),
                            protocol: *protocol,
                            port: *port,
                        };
                        all.extend(self.forwarded(direct, destination.forwarding, &nodes));
                    }
                }
            }
        }
        if all.is_empty() && has_common_family {
            return Err(QueryError::NoLocalBackends);
        }
        Ok(Routes {
            all,
            is_forwarded: !matches!(destination.forwarding, Forwarding::None),
            via: destination.via,
            external_name: destination.external_name,
            domain_names: destination.domain_names,
        })
    }

    /// Returns each way in which `direct` can come about.
    fn forwarded<'b>(
        &self,
        direct: Connection<'b>,
        forwarding: Forwarding<'b>,
        nodes: &BTreeMap<&'b str, Vec<IpAddr>>,
    ) -> Vec<Route<'b>> {
        let client_node = node_of(direct.from);
        let server_node = node_of(direct.to);
        let is_elsewhere = |node: Option<&str>| node.zip(server_node).is_some_and(|(a, b)| a != b);
        let mut route = Route {
            egress: direct,
            ingress: direct,
        };
        let (node_port, keeps_source) = match forwarding {
            Forwarding::LocalClusterIp if is_elsewhere(client_node) => return Vec::new(),
            Forwarding::None | Forwarding::ClusterIp | Forwarding::LocalClusterIp => return vec![route],
            Forwarding::External {
                node_port,
                keeps_source,
            } => (node_port, keeps_source),
        };
        // A node translates only its own addresses, so another's is still the destination when the client's node filters.
        let remote = node_port.filter(|(node, ..)| client_node != Some(*node));
        if let Some((node, address, port)) = remote {
            route.egress.to = TrafficPeer::Node(node, address);
            route.egress.port = port;
        }
        let entry = remote.map(|(node, ..)| node).or(client_node);
        if keeps_source {
            let is_dropped = remote.is_some() && is_elsewhere(entry);
            return if is_dropped { Vec::new() } else { vec![route] };
        }

        // kube-proxy masquerades after the node's own rules, so only a pod on another node sees the node's address.
        // On Windows, every pod does.
        let view = self.resolver.view;
        let on_windows = direct
            .to
            .selectable_pod()
            .is_some_and(|pod| view.is_on_windows(pod));
        let family = direct
            .to
            .address()
            .or(direct.from.address())
            .map(|address| address.is_ipv4());
        let through = |(node, addresses): (&&'b str, &Vec<IpAddr>)| {
            let address = addresses
                .iter()
                .find(|address| family.is_none_or(|v4| address.is_ipv4() == v4))?;
            let mut route = route;
            if on_windows || server_node != Some(*node) {
                route.ingress.from = TrafficPeer::Node(node, *address);
            }
            Some(route)
        };
        let entries = nodes
            .iter()
            .filter(|(node, _)| entry.is_none_or(|entry| entry == **node));
        let mut by_verdict = BTreeMap::new();
        // A pod that has no node yet may get the one that the connection enters at.
        let unscheduled = server_node.is_none().then_some(route);
        for route in unscheduled.into_iter().chain(entries.filter_map(through)) {
            by_verdict
                .entry(evaluate(&view.cluster, &route.ingress).ingress.allows())
                .or_insert(route);
        }
        if by_verdict.is_empty() {
            vec![route]
        } else {
            by_verdict.into_values().collect()
        }
    }

    /// On Windows, only the addresses that the Node reports count as the node's.
    fn as_seen_by<'b>(&self, other_end: &Candidate<'_>, peer: TrafficPeer<'b>) -> TrafficPeer<'b> {
        match (peer, other_end.pod()) {
            (TrafficPeer::NodeLocal(address), Some(pod)) if self.resolver.view.is_on_windows(pod) => {
                TrafficPeer::Outside(address)
            }
            _ => peer,
        }
    }

    /// Picks two pods of each equivalence class and kind of agent, so that no pod is paired only with itself.
    fn representatives<'b>(
        &'b self,
        pods: impl Iterator<Item = &'b Pod>,
        by_node: bool,
    ) -> BTreeSet<&'b Uid> {
        let on_windows = windows_pods(self.resolver.view);
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for pod in pods {
            let node = pod.node.as_deref().filter(|_| by_node);
            alike
                .entry((
                    self.enforcement.mode_of(pod),
                    self.enforcement.mode_beside_npm(pod),
                    on_windows.contains(&pod.name),
                    node,
                ))
                .or_default()
                .push(pod);
        }
        let view: &ClusterView<'b> = self.resolver.view;
        let classes = alike.into_values().flat_map(|pods| view.classes(pods));
        classes
            .flat_map(|class| class.into_iter().take(2))
            .map(|pod| &pod.uid)
            .collect()
    }
}

fn node_of(peer: TrafficPeer<'_>) -> Option<&str> {
    match peer {
        TrafficPeer::Pod(pod, _) => pod.node.as_deref(),
        TrafficPeer::Node(name, _) => Some(name),
        TrafficPeer::NodeLocal(_) | TrafficPeer::Outside(_) => None,
    }
}

/// A pod's status has its node's primary addresses, from which the node sends.
fn node_addresses<'a>(resolver: &Resolver<'a>) -> BTreeMap<&'a str, Vec<IpAddr>> {
    let of_nodes = resolver
        .nodes
        .iter()
        .map(|node| (&*node.name, node.addresses.iter().copied().collect()));
    let pods = resolver
        .view
        .input_pods
        .iter()
        .filter(|pod| !pod.host_addresses.is_empty());
    let of_pods = pods.filter_map(|pod| Some((pod.node.as_deref()?, pod.host_addresses.to_vec())));
    of_nodes.chain(of_pods).collect()
}

/// A pod can always reach itself, but not its replicas. A pod template therefore needs a second pod.
fn second_replica(view: &ClusterView<'_>, from: &Target<'_>) -> Option<Pod> {
    let Target::Pods(pods, _) = from else { return None };
    let [pod] = pods[..] else { return None };
    // A StatefulSet has a template for each pod, under that pod's name.
    let mut same_name = view
        .inventory
        .workloads
        .iter()
        .filter(|workload| workload.name.name == pod.name);
    let is_template = same_name.any(|workload| workload.templates.contains(pod));
    is_template.then(|| Pod {
        uid: Uid::new("another replica"),
        ..pod.clone()
    })
}

impl PortQuery {
    /// Returns `None` for a port name that the server does not declare.
    pub(super) fn resolve(&self, server: Option<&Pod>) -> Option<(Protocol, u16)> {
        match &self.port {
            PortRef::Number(number) => Some((self.protocol.unwrap_or(Protocol::Tcp), *number)),
            PortRef::Name(name) => server?
                .named_ports
                .iter()
                .find(|(declared, _)| *declared.name == **name && self.allows(declared.protocol))
                .map(|(declared, number)| (declared.protocol, *number)),
        }
    }

    pub(super) fn matches(&self, port: &ServicePort) -> bool {
        self.allows(port.protocol)
            && match &self.port {
                PortRef::Number(number) => *number == port.number,
                PortRef::Name(name) => port.name.as_ref() == Some(name),
            }
    }

    pub(super) fn allows(&self, protocol: Protocol) -> bool {
        self.protocol.is_none_or(|wanted| wanted == protocol)
    }
}
