//! The rules by which a pod that may query the cluster's DNS pods may query a node-local DNS cache too.
//!
//! The cache is at any of the node's own addresses that its Node object does not report. Those of IPVS Services
//! are not the node's own. The rules follow the Admin tier, and need no conntrack entry, which such a cache often
//! turns off.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::address::Family;
use fairlead_model::dns;
use fairlead_model::plan::Action;
use fairlead_model::ports::Ports;

use super::base_chains::node_set;
use super::filter_chains::MatchGroup;
use super::{End, Match, Ruleset, Set, ip_version};

/// kube-proxy's `route_localnet` lets a pod address these, and no cache for pods listens there.
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

impl Ruleset {
    /// Returns the rules for these `ports` of the cache, and adds the sets that they need. There are none while
    /// nothing is `reported`, since the node's main address cannot be told from the cache's then.
    pub(super) fn node_local_dns(
        &mut self,
        ports: &Ports,
        reported: &BTreeSet<IpAddr>,
    ) -> Option<MatchGroup> {
        if ports.is_empty() || reported.is_empty() {
            return None;
        }
        let mut entries = Vec::new();
        for family in Family::ALL {
            let excluded = format!("node_reported{}", ip_version(family));
            let addresses = reported.iter().copied().chain(LOOPBACK);
            let addresses = addresses.filter(|address| Family::of(*address) == family);
            self.sets
                .insert(excluded.clone(), Set::Addresses(family, addresses.collect()));
            let protocols = dns::PROTOCOLS.into_iter();
            for protocol in protocols.filter(|protocol| ports.contains(*protocol, dns::PORT)) {
                entries.push(vec![
                    Match::Address(End::Destination, family, node_set(family)),
                    Match::NotAddress(End::Destination, family, excluded.clone()),
                    Match::Protocol(protocol),
                    Match::PortRange(End::Destination, dns::PORT..=dns::PORT),
                ]);
            }
        }
        Some(MatchGroup {
            action: Action::Accept,
            entries,
        })
    }
}
