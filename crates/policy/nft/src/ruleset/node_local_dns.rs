//! The rules by which a pod that may query the cluster's DNS pods may query a node-local DNS cache too.
//!
//! The cache is at any of the node's own addresses that its Node object does not report. Those of IPVS Services
//! are not the node's own. The rules need no conntrack entry, which such a cache often turns off.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::dns;
use fairlead_model::plan::{Action, Filter, NodeLocalDns, Peers, TierKind};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{Ports, Protocol};

use super::base_chains::node_set;
use super::build::Builder;
use super::filter_chains::MatchGroup;
use super::{End, Match, Set, ip_version};

/// kube-proxy's `route_localnet` lets a pod address these, and no cache for pods listens there.
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

impl Builder<'_> {
    /// Returns the rules for these `ports` of the cache, which follow the Admin tier.
    pub(super) fn node_local_dns(&mut self, ports: &Ports) -> MatchGroup {
        let mut entries = Vec::new();
        for family in Family::ALL {
            let protocols = dns::PROTOCOLS.into_iter();
            for protocol in protocols.filter(|protocol| ports.contains(*protocol, dns::PORT)) {
                entries.extend(self.query_matches(family, protocol));
            }
        }
        MatchGroup {
            action: Action::Accept,
            entries,
        }
    }

    /// Returns the rules for what an Admin Accept admits of the cache, or `None` if the kernel refused their sets.
    /// A resolved tier has no positions, so they go ahead of the tier, and leave out what its earlier rules decide.
    pub(super) fn node_local_dns_by_admin(
        &mut self,
        access: &NodeLocalDns,
        filter: &Filter,
    ) -> Option<MatchGroup> {
        let mut entries = Vec::new();
        for (protocol, accept) in &access.admin_accepts {
            let undecided = undecided_before(accept, filter, *protocol);
            for family in Family::ALL {
                let addresses = undecided.of_family(family);
                if addresses.is_empty() {
                    continue;
                }
                let Some(mut matches) = self.query_matches(family, *protocol) else {
                    continue;
                };
                if addresses != AddressSet::all().of_family(family) {
                    let set = self.cidr_set(family, addresses)?;
                    matches.insert(0, Match::Address(End::Destination, family, set));
                }
                entries.push(matches);
            }
        }
        Some(MatchGroup {
            action: Action::Accept,
            entries,
        })
    }

    /// Returns the matches for a query to the cache, and adds the set that they need. There are none while the
    /// Node reports no address, since the node's main address cannot be told from the cache's then.
    fn query_matches(&mut self, family: Family, protocol: Protocol) -> Option<Vec<Match>> {
        let reported = &self.plan.node_addresses;
        if reported.is_empty() {
            return None;
        }
        let excluded = format!("node_reported{}", ip_version(family));
        let addresses = reported.iter().copied().chain(LOOPBACK);
        let addresses = addresses.filter(|address| Family::of(*address) == family);
        (self.ruleset.sets).insert(excluded.clone(), Set::Addresses(family, addresses.collect()));
        Some(vec![
            Match::Address(End::Destination, family, node_set(family)),
            Match::NotAddress(End::Destination, family, excluded),
            Match::Protocol(protocol),
            Match::PortRange(End::Destination, dns::PORT..=dns::PORT),
        ])
    }
}

/// Returns the addresses at which a query meets no Admin rule before `accept`. No peer set has the cache's.
fn undecided_before(accept: &Origin, filter: &Filter, protocol: Protocol) -> AddressSet {
    let admin = filter.tiers.iter().find(|tier| tier.kind == TierKind::Admin);
    let Some(admin) = admin.filter(|tier| tier.policies.contains(&accept.policy)) else {
        return AddressSet::default();
    };
    // The Accept itself may have no rule here: one for a named port has none while no DNS pod runs.
    let position = |origin: &Origin| {
        let policy = admin.policies.iter().position(|policy| *policy == origin.policy);
        (policy, origin.rule)
    };
    let end = position(accept);
    let earlier = admin.rules.iter().take_while(|rule| position(&rule.origin) < end);
    let mut decided = AddressSet::default();
    for rule in earlier.filter(|rule| rule.ports.contains(protocol, dns::PORT)) {
        match &rule.peers {
            Peers::Any => return AddressSet::default(),
            Peers::Only { cidrs, .. } => decided.insert_all(cidrs),
            Peers::Domains(_) => {}
        }
    }
    AddressSet::all().difference(&decided)
}
