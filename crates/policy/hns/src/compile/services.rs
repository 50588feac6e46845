//! A union of services.

use std::collections::BTreeMap;

use fairlead_dataplane::Service;
use fairlead_model::ports::{PortSet, Protocol};

/// It has one entry for each protocol, because an ACL has one protocol.
#[derive(Default)]
pub(super) struct Services {
    any_protocol: bool,
    ports: BTreeMap<Protocol, PortSet>,
}

impl Services {
    pub fn extend(&mut self, services: impl IntoIterator<Item = Service>) {
        for service in services {
            match service {
                None => self.any_protocol = true,
                Some((protocol, ports)) => self.ports.entry(protocol).or_default().extend(ports.ranges()),
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Service> + '_ {
        let by_protocol = self.ports.iter().filter(|_| !self.any_protocol);
        by_protocol
            .map(|(protocol, ports)| Some((*protocol, ports.clone())))
            .chain(self.any_protocol.then_some(None))
    }

    pub fn covers(&self, service: &Service) -> bool {
        let has_ports = |(protocol, ports): &(Protocol, PortSet)| {
            self.ports.get(protocol).is_some_and(|ours| ours.covers(ports))
        };
        self.any_protocol || service.as_ref().is_some_and(has_ports)
    }

    /// Returns the part of `service` that is among these.
    pub fn intersection(&self, service: &Service) -> Vec<Service> {
        match service {
            _ if self.covers(service) => vec![service.clone()],
            None => self.iter().collect(),
            Some((protocol, ports)) => {
                let shared = self.ports.get(protocol).map(|ours| ours.intersection(ports));
                let shared = shared.filter(|shared| !shared.is_empty());
                shared
                    .map(|shared| Some((*protocol, shared)))
                    .into_iter()
                    .collect()
            }
        }
    }
}
