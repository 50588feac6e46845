//! The peers that an endpoint keeps after a restart, until other nodes' pods have been listed.
//!
//! An ACL does not say which selectors its addresses came from. The installed peers therefore stay as a whole, and
//! only while every rule that they were compiled from still applies.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_dataplane::{Service, services};
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Filter, PeerPort, PeerSetName, Peers};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Ports, Protocol};

use super::services::Services;
use super::{Compiler, Installed};
use crate::acl::{Acl, Purpose, Traffic};

pub(super) struct Retention<'a> {
    compiler: &'a Compiler<'a>,
    /// Some unsynced set is allowed on each of these.
    services: Services,
    source: Source<'a>,
}

enum Source<'a> {
    /// These ACLs for pods, which are never older than the checkpoint.
    Installed(Vec<&'a Acl>),
    /// The checkpoint's members, as far as they are among these addresses.
    Saved(AddressSet),
}

impl<'a> Retention<'a> {
    pub fn new(
        compiler: &'a Compiler<'a>,
        direction: Direction,
        filter: &Filter,
        installed: Installed<'a>,
    ) -> Self {
        let is_unsynced = |name| !compiler.plan.peer_sets.get(name).is_some_and(|set| set.synced);
        let mut unsynced = Services::default();
        for rule in filter.rules().filter(|rule| rule.peers.sets().any(is_unsynced)) {
            unsynced.extend(services(&rule.ports));
        }
        let has_lost_a_rule = || {
            let earlier = installed.compiled_from.map(|profile| grants(&profile[direction]));
            earlier.is_some_and(|earlier| !earlier.is_subset(&grants(filter)))
        };
        let allows = installed.allows(direction);
        // An empty set has no ACL, so only our Block shows that the endpoint has been written.
        let is_written = installed
            .acls
            .contains(&Acl::for_all_traffic(direction, Purpose::Block));
        let source = if unsynced.iter().next().is_none() {
            Source::Installed(Vec::new())
        } else if !is_written {
            Source::Saved(AddressSet::all())
        } else if has_lost_a_rule() {
            let mut addresses = AddressSet::default();
            for acl in allows {
                addresses.insert_all(acl.traffic.addresses.as_ref().unwrap_or(&AddressSet::all()));
            }
            Source::Saved(addresses)
        } else {
            Source::Installed(allows.filter(|acl| acl.purpose == Purpose::Pods).collect())
        };
        Self {
            compiler,
            services: unsynced,
            source,
        }
    }

    /// Returns the numbers that a named port had in the checkpoint.
    pub fn saved_ports(&self, name: &PeerSetName) -> Vec<PeerPort> {
        let saved = self.compiler.retained.members_by_port(name);
        saved.into_iter().flat_map(|sets| sets.keys().copied()).collect()
    }

    /// Returns a set's known members, and the saved ones that it keeps.
    pub fn members(&self, name: &PeerSetName) -> impl Iterator<Item = IpAddr> {
        let known = self.compiler.plan.peer_sets.get(name);
        let mut kept = Vec::new();
        if let Source::Saved(within) = &self.source
            && !known.is_some_and(|set| set.synced)
        {
            let members = self.compiler.retained.members(self.compiler.plan, name);
            kept.extend(members.filter(|member| within.contains(*member)));
        }
        known
            .into_iter()
            .flat_map(|set| &set.members)
            .copied()
            .chain(kept)
    }

    /// Returns the installed peers that stay, without the addresses that any set has lost since the restart.
    pub fn installed_peers(&self) -> Vec<(Service, AddressSet)> {
        let Source::Installed(acls) = &self.source else {
            return Vec::new();
        };
        let revoked = self.compiler.retained.revoked();
        let mut peers = Vec::new();
        for acl in acls {
            let Some((service, addresses)) = service_of(&acl.traffic).zip(acl.traffic.addresses.as_ref())
            else {
                continue;
            };
            for service in self.services.intersection(&service) {
                peers.push((service, addresses.difference(&revoked)));
            }
        }
        peers
    }
}

/// One kind of peer of one rule.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Grant<'a> {
    AnyPeer(&'a Ports),
    Cidrs(&'a AddressSet, &'a Ports),
    Selector(&'a str, &'a Ports),
    /// The selector includes the port's name. The numbers come and go with the members.
    NamedPort(&'a str),
}

fn grants(filter: &Filter) -> BTreeSet<Grant<'_>> {
    let mut grants = BTreeSet::new();
    for rule in filter.rules() {
        match &rule.peers {
            Peers::Any => _ = grants.insert(Grant::AnyPeer(&rule.ports)),
            Peers::Domains(_) => {}
            Peers::Only { cidrs, .. } if cidrs.is_empty() => {}
            Peers::Only { cidrs, .. } => _ = grants.insert(Grant::Cidrs(cidrs, &rule.ports)),
        }
        grants.extend(rule.peers.sets().map(|name| match name.port {
            PeerPort::Irrelevant => Grant::Selector(&name.selector, &rule.ports),
            PeerPort::Number(_) | PeerPort::Unknown => Grant::NamedPort(&name.selector),
        }));
    }
    grants
}

/// Returns `None` for an ACL that no policy can give.
pub(super) fn service_of(traffic: &Traffic) -> Option<Service> {
    let Some(number) = traffic.protocol else {
        return traffic.ports.is_none().then_some(None);
    };
    let protocol = Protocol::ALL
        .into_iter()
        .find(|protocol| protocol.number() == number)?;
    Some(Some((
        protocol,
        traffic.ports.clone().unwrap_or_else(PortSet::all),
    )))
}
