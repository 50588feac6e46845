//! Finds the servers behind a name or an address and a port, as kube-proxy and the `portmap` plugin would.

use std::net::IpAddr;

use fairlead_model::ObjectName;
use fairlead_model::address::parse_address;
use fairlead_model::inventory::{PortRef, Service, ServicePort};
use fairlead_model::ports::Protocol;

use super::endpoints::{Candidate, Server, backends, headless_endpoints};
use super::names::stand_in_address;
use super::{PortQuery, QueryError, Resolver, Target};

/// Resolvers give up on a longer chain of aliases too.
const MAX_ALIASES: usize = 8;

#[derive(Default)]
pub(super) struct Destination<'a> {
    pub servers: Vec<Server<'a>>,
    pub forwarding: Forwarding<'a>,
    pub via: Option<String>,
    pub external_name: Option<&'a str>,
    /// The names for which DNS gives a server's own address.
    pub domain_names: Vec<String>,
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
            Target::Domain(name, None) => return Self::of_external_name(name, query, clients),
            Target::Domain(name, Some(address)) => {
                let mut destination = Self::of(resolver, &resolver.by_address(address), query, clients)?;
                // A node learns the address in the answer, but filters by the one that a Service leads to.
                if matches!(destination.forwarding, Forwarding::None) {
                    destination.domain_names.push(name.into());
                }
                destination.dialled = vec![address];
                return Ok(destination);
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
        let aliases: Vec<_> = aliases.take(MAX_ALIASES + 1).collect();
        let steps = aliases.len() - 1;
        let service = aliases[steps];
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
                ..Self::default()
            });
        }

        // Only DNS is involved, so the client's port is the server's.
        let declared = service_port(service, query).ok().map(|port| PortQuery {
            port: PortRef::Number(port.number),
            protocol: Some(port.protocol),
        });
        let query = declared.as_ref().or(query);
        let mut destination = match service.external_name.as_deref() {
            Some(name) => match parse_address(name) {
                Ok(address) => Self::direct(Candidate::all_of(&resolver.by_address(address)), query)?,
                Err(_) => Self::of_external_name(name, query, clients)?,
            },
            None => Self::direct(headless_endpoints(resolver, service)?, query)?,
        };
        let in_dns =
            |Service { name, .. }: &Service| format!("{}.{}.svc.cluster.local", name.name, name.namespace);
        destination.domain_names.extend(aliases.into_iter().map(in_dns));
        Ok(Self { via, ..destination })
    }

    fn of_external_name(
        name: &'a str,
        query: Option<&PortQuery>,
        clients: &[Candidate<'_>],
    ) -> Result<Self, QueryError> {
        let address = stand_in_address(clients.iter().flat_map(|client| &client.addresses).copied());
        Ok(Self {
            external_name: Some(name),
            domain_names: vec![name.into()],
            ..Self::direct(Candidate::all_of(&Target::Outside(address)), query)?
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
            dialled: vec![address],
            ..Self::default()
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
            dialled: vec![address],
            ..Self::default()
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
