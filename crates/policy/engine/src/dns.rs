//! The cluster's DNS pods. A pod whose egress rules let it query one may query a node-local DNS cache too.

use std::collections::BTreeSet;

use fairlead_model::dns;
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::Origin;
use fairlead_model::ports::Protocol;

use crate::evaluate::PodRules;
use crate::{Cluster, Connection, TrafficPeer};

/// It holds at least one pod: until one is known, the standard one stands in.
#[derive(Clone, Debug)]
pub struct DnsServers(Vec<Pod>);

impl Default for DnsServers {
    fn default() -> Self {
        Self(vec![dns::standard_server()])
    }
}

impl DnsServers {
    /// Takes the DNS pods among `pods`. While none of them has an IP address, the last that had one stay, so
    /// that the cache goes on answering through an outage of the cluster's DNS.
    pub fn update<'a>(&mut self, pods: impl IntoIterator<Item = &'a Pod>) {
        let has_address = |pod: &Pod| !pod.addresses.is_empty();
        let servers = pods.into_iter().filter(|pod| dns::is_server(pod)).cloned();
        let (running, pending): (Vec<_>, Vec<_>) = servers.partition(has_address);
        if !running.is_empty() {
            self.0 = running;
        } else if !pending.is_empty() && !self.0.iter().any(has_address) {
            self.0 = pending;
        }
    }

    /// Returns the egress rules that accept a query to one of the pods. `namespace` is theirs, if it is known.
    pub(crate) fn accepted_by(
        &self,
        rules: &PodRules<'_>,
        protocol: Protocol,
        namespace: Option<&Namespace>,
    ) -> Vec<Origin> {
        if !dns::PROTOCOLS.contains(&protocol) {
            return Vec::new();
        }
        let cluster = Cluster::new(namespace, []);
        let accepting = |server: &Pod, address| {
            let server_end = TrafficPeer::Pod(server, address);
            // An egress rule does not look at the client.
            let query = Connection {
                from: server_end,
                to: server_end,
                protocol,
                port: dns::port_of(server, protocol),
            };
            rules.accepting(&cluster, &query)
        };
        let mut origins = BTreeSet::new();
        for server in &self.0 {
            if server.addresses.is_empty() {
                origins.extend(accepting(server, None));
            }
            for address in &server.addresses {
                origins.extend(accepting(server, Some(*address)));
            }
        }
        origins.into_iter().collect()
    }
}
