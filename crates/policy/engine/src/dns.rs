//! The cluster's DNS pods. A pod whose egress rules let it query one may query a node-local DNS cache too.

use fairlead_model::dns;
use fairlead_model::pod::Pod;
use fairlead_model::policy::PolicyRule;
use fairlead_model::ports::Protocol;

use crate::{Cluster, Connection, TrafficPeer, has_peer, has_port};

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

    /// Whether an egress rule allows queries to one of the pods.
    pub(crate) fn are_allowed_by(
        &self,
        rule: &PolicyRule,
        protocol: Protocol,
        cluster: &Cluster<'_>,
    ) -> bool {
        let allows = |server: &Pod, address| {
            let server_end = TrafficPeer::Pod(server, address);
            // An egress rule does not look at the client.
            let query = Connection {
                from: server_end,
                to: server_end,
                protocol,
                port: dns::port_of(server, protocol),
            };
            has_port(rule, &query) && has_peer(cluster, rule, server_end)
        };
        dns::PROTOCOLS.contains(&protocol)
            && self.0.iter().any(|server| match &server.addresses[..] {
                [] => allows(server, None),
                addresses => addresses.iter().any(|address| allows(server, Some(*address))),
            })
    }
}
