//! Finds the servers behind a name or an address and a port, as kube-proxy and the `portmap` plugin would.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::ObjectName;
use fairlead_model::address::{AddressSet, Family, parse_address};
use fairlead_model::inventory::{PortRef, Service, ServicePort};
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;
use fairlead_policy_engine::{Connection, TrafficPeer, blocks_of, has_port};

use super::endpoints::{Candidate, Server, backends, headless_endpoints};
use super::{PortQuery, QueryError, Resolver, Target};
use crate::text;

/// Resolvers give up on a longer chain of aliases too.
const MAX_ALIASES: usize = 8;

#[derive(Default)]
pub(super) struct Destination<'a> {
    pub servers: Vec<Server<'a>>,
    pub forwarding: Forwarding<'a>,
    pub via: Option<String>,
    pub external_name: Option<&'a str>,
    /// The addresses that a client may dial. With none, any IP family will do.
    dialled: Vec<IpAddr>,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Forwarding<'a> {
    #[default]
    None,
    ClusterIp,
    /// It leads only to pods on the client's node.
    LocalClusterIp,
    External {
        /// The node's name, address and port. `None` for an address that every node translates.
        node_port: Option<(&'a str, IpAddr, u16)>,
        keeps_source: bool,
    },
}

impl<'a> Destination<'a> {
    pub fn of(
        resolver: &Resolver<'a>,
        to: &Target<'a>,
        query: Option<&PortQuery>,
        clients: &[Candidate<'_>],
    ) -> Result<Self, QueryError> {
        let forwarded = match *to {
            Target::Service(service, address) => {
                return Self::of_service(resolver, service, address, query, clients);
            }
            Target::Node(node, address) => Self::on_node(resolver, node, address, query)?,
            Target::Outside(address) => Self::of_external_address(resolver, address, query).transpose()?,
            Target::Pods(..) | Target::NodeLocal(_) => None,
        };
        forwarded.map_or_else(|| Self::direct(Candidate::all_of(to), query), Ok)
    }

    pub fn has_family_of(&self, address: IpAddr) -> bool {
        self.dialled.is_empty() || self.dialled.iter().any(|own| own.is_ipv4() == address.is_ipv4())
    }

    fn direct(candidates: Vec<Candidate<'a>>, query: Option<&PortQuery>) -> Result<Self, QueryError> {
        let query = query.ok_or(QueryError::PortMissing)?;
        let with_port = |server: Candidate<'a>| query.resolve(server.pod()).map(|port| (server, port));
        let servers: Vec<_> = candidates.into_iter().filter_map(with_port).collect();
        if servers.is_empty() {
            return Err(QueryError::UnknownPortName);
        }
        Ok(Self {
            servers,
            ..Self::default()
        })
    }

    fn of_service(
        resolver: &Resolver<'a>,
        named: &'a Service,
        address: Option<IpAddr>,
        query: Option<&PortQuery>,
        clients: &[Candidate<'_>],
    ) -> Result<Self, QueryError> {
        let aliases = std::iter::successors(Some(named), |service| alias_target(resolver, service));
        let (steps, service) = aliases
            .take(MAX_ALIASES + 1)
            .enumerate()
            .last()
            .unwrap_or((0, named));
        if steps == MAX_ALIASES {
            return Err(QueryError::AliasLoop(named.name.clone()));
        }
        let via = (steps > 0).then(|| format!("the Service {}", service.name));
        if !service.is_headless && service.external_name.is_none() {
            let port = service_port(service, query)?;
            return Ok(Self {
                servers: backends(resolver, service, port)?,
                forwarding: if service.is_internally_local {
                    Forwarding::LocalClusterIp
                } else {
                    Forwarding::ClusterIp
                },
                dialled: address.map_or_else(|| service.addresses.clone(), |address| vec![address]),
                via,
                external_name: None,
            });
        }

        // Only DNS is involved, so the client's port is the server's.
        let declared = service_port(service, query).ok().map(|port| PortQuery {
            port: PortRef::Number(port.number),
            protocol: Some(port.protocol),
        });
        let query = declared.as_ref().or(query);
        let destination = match service.external_name.as_deref() {
            Some(name) => match parse_address(name) {
                Ok(address) => Self::direct(Candidate::all_of(&resolver.by_address(address)), query)?,
                Err(_) => Self::of_external_name(resolver, name, query, clients)?,
            },
            None => Self::direct(headless_endpoints(resolver, service)?, query)?,
        };
        Ok(Self { via, ..destination })
    }

    /// The name's address is unknown, so there is an answer only if every outside address gets the same one.
    fn of_external_name(
        resolver: &Resolver<'a>,
        name: &'a str,
        query: Option<&PortQuery>,
        clients: &[Candidate<'_>],
    ) -> Result<Self, QueryError> {
        let mut own = clients.iter().flat_map(|client| &client.addresses).peekable();
        let address: IpAddr = if own.peek().is_some() && own.all(IpAddr::is_ipv6) {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let destination = Self::direct(Candidate::all_of(&Target::Outside(address)), query)?;
        let family = AddressSet::all().of_family(Family::of(address));
        for client in clients.iter().filter_map(Candidate::pod) {
            let mut allowed = AddressSet::default();
            for (_, (protocol, port)) in &destination.servers {
                let connection = Connection {
                    from: TrafficPeer::Pod(client, None),
                    to: TrafficPeer::Outside(address),
                    protocol: *protocol,
                    port: *port,
                };
                let rules = resolver
                    .view
                    .cluster
                    .isolating(client, Direction::Egress)
                    .flat_map(|(_, rules)| rules);
                for rule in rules.filter(|rule| has_port(rule, &connection)) {
                    allowed.insert_all(&if rule.peers.is_none() {
                        AddressSet::all()
                    } else {
                        blocks_of(rule)
                    });
                }
            }
            if !allowed.is_empty() && !family.difference(&allowed).is_empty() {
                let allowed = text::addresses(&allowed);
                return Err(QueryError::DependsOnAddress {
                    name: name.into(),
                    allowed,
                });
            }
        }
        Ok(Self {
            external_name: Some(name),
            ..destination
        })
    }

    /// Returns `None` if no Service has the address. Several may share one, with different ports.
    fn of_external_address(
        resolver: &Resolver<'a>,
        address: IpAddr,
        query: Option<&PortQuery>,
    ) -> Option<Result<Self, QueryError>> {
        let services = resolver.view.inventory.services.iter();
        let owners = services.filter(|service| service.external_addresses.contains(&address));
        let service = owners.min_by_key(|service| service_port(service, query).is_err())?;
        Some(
            service_port(service, query)
                .and_then(|port| Self::external(resolver, service, port, address, None)),
        )
    }

    /// Returns `None` if the node itself has the port.
    fn on_node(
        resolver: &Resolver<'a>,
        node: &'a str,
        address: IpAddr,
        query: Option<&PortQuery>,
    ) -> Result<Option<Self>, QueryError> {
        let Some(PortQuery {
            port: PortRef::Number(number),
            protocol,
        }) = query
        else {
            return Ok(None);
        };
        let wanted = (protocol.unwrap_or(Protocol::Tcp), *number);
        let node_port = Some((node, address, *number));
        let inventory = resolver.view.inventory;
        for service in &inventory.services {
            for port in service.ports.iter().filter(|port| port.protocol == wanted.0) {
                if port.number == *number && service.external_addresses.contains(&address) {
                    return Self::external(resolver, service, port, address, None).map(Some);
                }
                if port.node_port == Some(*number) {
                    return Self::external(resolver, service, port, address, node_port).map(Some);
                }
            }
        }
        let local = resolver
            .view
            .input_pods
            .iter()
            .filter(|pod| pod.is_on_pod_network() && pod.node.as_deref() == Some(node));
        let mut mappings = local.flat_map(|pod| {
            inventory
                .host_ports
                .get(&pod.name)
                .into_iter()
                .flatten()
                .map(move |port| (pod, port))
        });
        let mapping = mappings.find(|(_, port)| {
            (port.protocol, port.number) == wanted && port.address.is_none_or(|own| own == address)
        });
        Ok(mapping.map(|(pod, port)| Self {
            servers: vec![(Candidate::of(pod, None), (port.protocol, port.container_port))],
            forwarding: Forwarding::External {
                node_port,
                keeps_source: true,
            },
            via: Some(format!("the hostPort {number} of {}", pod.name)),
            external_name: None,
            dialled: vec![address],
        }))
    }

    fn external(
        resolver: &Resolver<'a>,
        service: &Service,
        port: &ServicePort,
        address: IpAddr,
        node_port: Option<(&'a str, IpAddr, u16)>,
    ) -> Result<Self, QueryError> {
        let what = if node_port.is_some() {
            "a NodePort"
        } else {
            "an external address"
        };
        Ok(Self {
            servers: backends(resolver, service, port)?,
            forwarding: Forwarding::External {
                node_port,
                keeps_source: service.is_externally_local,
            },
            via: Some(format!("{what} of the Service {}", service.name)),
            external_name: None,
            dialled: vec![address],
        })
    }
}

/// Follows an ExternalName of the form `NAME.NAMESPACE.svc.DOMAIN`.
fn alias_target<'a>(resolver: &Resolver<'a>, service: &Service) -> Option<&'a Service> {
    let [name, namespace, "svc", ..] = service.external_name.as_ref()?.split('.').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let name = ObjectName::new(namespace, name);
    resolver
        .view
        .inventory
        .services
        .iter()
        .find(|service| service.name == name)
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
