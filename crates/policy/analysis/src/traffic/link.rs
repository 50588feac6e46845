//! A flow as policies see it.

use std::fmt;
use std::net::IpAddr;

use fairlead_model::ObjectName;
use fairlead_model::inventory::WorkloadName;
use fairlead_policy_flows::FlowPort;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub from: Host,
    pub to: Host,
    pub port: FlowPort,
}

/// The server's half of a link.
pub type Destination = (Host, FlowPort);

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

impl Link {
    /// Returns a link from each source to each destination.
    pub(super) fn between(sources: &[Host], destinations: &[Destination]) -> Vec<Self> {
        let mut links = Vec::new();
        for from in sources {
            links.extend(destinations.iter().map(|(to, port)| Self {
                from: from.clone(),
                to: to.clone(),
                port: *port,
            }));
        }
        links
    }

    pub(super) fn destination(&self) -> Destination {
        (self.to.clone(), self.port)
    }
}

impl Host {
    pub fn workload(&self) -> Option<&WorkloadName> {
        match self {
            Self::Workload(name) => Some(name),
            Self::Address(..) => None,
        }
    }

    pub(super) fn workload_in(&self, namespace: &str) -> Option<&WorkloadName> {
        self.workload().filter(|name| &*name.name.namespace == namespace)
    }

    pub(super) fn outside_address(&self) -> Option<IpAddr> {
        match self {
            Self::Address(address, Place::Outside(_)) => Some(*address),
            Self::Address(..) | Self::Workload(_) => None,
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
