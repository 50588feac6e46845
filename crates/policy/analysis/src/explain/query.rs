//! Expands a client, a server and a port into the connections to evaluate.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::inventory::{PortRef, Service, ServicePort};
use fairlead_model::pod::Pod;
use fairlead_model::ports::Protocol;
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::{Connection, TrafficPeer};

use super::Target;
use crate::cluster_view::address_pairs;
use crate::{ClusterView, text};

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
    #[error("the Service {0} has no selector; give one of its endpoints' addresses")]
    NoSelector(ObjectName),
    #[error("no pod is behind port {port} of the Service {service}")]
    NoBackends { service: ObjectName, port: u16 },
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
    view: &'a ClusterView<'a>,
    from: Target<'a>,
    to: Target<'a>,
    second_replica: Option<Pod>,
}

/// A peer whose IP address is not chosen yet, with the addresses that it could use.
#[derive(Clone)]
struct Candidate<'a> {
    peer: TrafficPeer<'a>,
    addresses: Vec<IpAddr>,
}

impl<'a> Query<'a> {
    pub fn new(view: &'a ClusterView<'a>, from: Target<'a>, to: Target<'a>) -> Result<Self, QueryError> {
        if matches!(from, Target::Service(..)) {
            return Err(QueryError::ServiceAsClient);
        }
        let second_replica = second_replica(view, &from);
        Ok(Self {
            view,
            from,
            to,
            second_replica,
        })
    }

    pub fn is_to_service(&self) -> bool {
        matches!(self.to, Target::Service(..))
    }

    /// Without `every_pod`, pods that no policy can tell apart from others are left out.
    pub fn connections(
        &self,
        port: Option<&PortQuery>,
        every_pod: bool,
    ) -> Result<Vec<Connection<'_>>, QueryError> {
        let mut clients = candidates(&self.from);
        if let Some(replica) = &self.second_replica {
            clients.push(Candidate::of(replica, None));
        }
        let mut servers = servers(self.view, &self.to, port)?;

        // Traffic between a pod and its own node is special, so then each pod's node matters.
        let involves_node =
            clients.iter().any(Candidate::is_node) || servers.iter().any(|(server, _)| server.is_node());
        if !every_pod && !involves_node {
            let kept = representatives(self.view, clients.iter().filter_map(Candidate::pod).collect());
            clients.retain(|client| client.pod().is_none_or(|pod| kept.contains(&pod.uid)));
            let kept = representatives(
                self.view,
                servers.iter().filter_map(|(server, _)| server.pod()).collect(),
            );
            servers.retain(|(server, _)| server.pod().is_none_or(|pod| kept.contains(&pod.uid)));
        }

        let mut connections = Vec::new();
        for (server, (protocol, port)) in servers {
            for client in &clients {
                for (from, to) in address_pairs(&client.addresses, &server.addresses) {
                    if from.or(to).is_none_or(|address| self.to.has_family_of(address)) {
                        connections.push(Connection {
                            from: self.as_seen_by(&server, client.at(from)),
                            to: self.as_seen_by(client, server.at(to)),
                            protocol,
                            port,
                        });
                    }
                }
            }
        }
        Ok(connections)
    }

    /// On Windows, only the addresses that the Node reports count as the node's.
    fn as_seen_by<'b>(&self, other_end: &Candidate<'_>, peer: TrafficPeer<'b>) -> TrafficPeer<'b> {
        match (peer, other_end.pod()) {
            (TrafficPeer::NodeLocal(address), Some(pod)) if self.view.is_on_windows(pod) => {
                TrafficPeer::Outside(address)
            }
            _ => peer,
        }
    }
}

impl<'a> Candidate<'a> {
    fn of(pod: &'a Pod, address: Option<IpAddr>) -> Self {
        Self {
            peer: TrafficPeer::Pod(pod, None),
            addresses: address.map_or_else(|| pod.addresses.to_vec(), |address| vec![address]),
        }
    }

    fn pod(&self) -> Option<&'a Pod> {
        if let TrafficPeer::Pod(pod, _) = self.peer {
            Some(pod)
        } else {
            None
        }
    }

    fn is_node(&self) -> bool {
        matches!(self.peer, TrafficPeer::Node(..)) || self.pod().is_some_and(|pod| pod.host_network)
    }

    fn at(&self, address: Option<IpAddr>) -> TrafficPeer<'a> {
        self.pod().map_or(self.peer, |pod| TrafficPeer::Pod(pod, address))
    }
}

fn candidates<'a>(target: &Target<'a>) -> Vec<Candidate<'a>> {
    let only = |peer: TrafficPeer<'a>| {
        let addresses = Vec::from_iter(peer.address());
        vec![Candidate { peer, addresses }]
    };
    match *target {
        Target::Pods(ref pods, address) => pods.iter().map(|pod| Candidate::of(pod, address)).collect(),
        Target::Node(name, address) => only(TrafficPeer::Node(name, address)),
        Target::NodeLocal(address) => only(TrafficPeer::NodeLocal(address)),
        Target::Outside(address) => only(TrafficPeer::Outside(address)),
        Target::Service(..) => Vec::new(),
    }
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

/// Picks two pods of each equivalence class, so that no pod is paired only with itself.
fn representatives<'a>(view: &ClusterView<'a>, pods: Vec<&'a Pod>) -> BTreeSet<&'a Uid> {
    view.classes(pods)
        .into_iter()
        .flat_map(|class| class.into_iter().take(2))
        .map(|pod| &pod.uid)
        .collect()
}

type Server<'a> = (Candidate<'a>, (Protocol, u16));

fn servers<'a>(
    view: &ClusterView<'a>,
    to: &Target<'a>,
    query: Option<&PortQuery>,
) -> Result<Vec<Server<'a>>, QueryError> {
    if let Target::Service(service, _) = to {
        return service_backends(view, service, query);
    }
    let query = query.ok_or(QueryError::PortMissing)?;
    let mut servers = Vec::new();
    for server in candidates(to) {
        if let Some(port) = query.resolve(server.pod()) {
            servers.push((server, port));
        }
    }
    if servers.is_empty() {
        return Err(QueryError::UnknownPortName);
    }
    Ok(servers)
}

fn service_backends<'a>(
    view: &ClusterView<'a>,
    service: &Service,
    query: Option<&PortQuery>,
) -> Result<Vec<Server<'a>>, QueryError> {
    let port = service_port(service, query)?;
    if service.selector.is_none() {
        return Err(QueryError::NoSelector(service.name.clone()));
    }
    let backends = view.backends(service, port);
    if backends.is_empty() {
        return Err(QueryError::NoBackends {
            service: service.name.clone(),
            port: port.number,
        });
    }
    Ok(backends
        .into_iter()
        .map(|(pod, number)| (Candidate::of(pod, None), (port.protocol, number)))
        .collect())
}

/// With no `query`, the Service must have exactly one port.
fn service_port<'a>(service: &'a Service, query: Option<&PortQuery>) -> Result<&'a ServicePort, QueryError> {
    let is_match = |port: &&ServicePort| query.map_or(service.ports.len() == 1, |query| query.matches(port));
    let describe = |port: &ServicePort| format!("{}/{}", port.number, port.protocol.name().to_lowercase());
    service
        .ports
        .iter()
        .filter(is_match)
        .min_by_key(|port| port.protocol)
        .ok_or_else(|| QueryError::UnknownServicePort {
            service: service.name.clone(),
            ports: service.ports.iter().map(describe).collect(),
        })
}

impl PortQuery {
    /// Returns `None` for a port name that the server does not declare.
    fn resolve(&self, server: Option<&Pod>) -> Option<(Protocol, u16)> {
        match &self.port {
            PortRef::Number(number) => Some((self.protocol.unwrap_or(Protocol::Tcp), *number)),
            PortRef::Name(name) => server?
                .named_ports
                .iter()
                .find(|(declared, _)| *declared.name == **name && self.allows(declared.protocol))
                .map(|(declared, number)| (declared.protocol, *number)),
        }
    }

    fn matches(&self, port: &ServicePort) -> bool {
        self.allows(port.protocol)
            && match &self.port {
                PortRef::Number(number) => *number == port.number,
                PortRef::Name(name) => port.name.as_ref() == Some(name),
            }
    }

    fn allows(&self, protocol: Protocol) -> bool {
        self.protocol.is_none_or(|wanted| wanted == protocol)
    }
}
