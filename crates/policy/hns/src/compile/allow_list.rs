//! Compiles a filter whose rules all accept, so that their order does not matter.
//!
//! CIDRs are merged by service. Each peer set gets ACLs of its own, whose `Id` names its selector. There is
//! no Block for an `except`, because it would also deny what another policy allows.
//!
//! After a restart, an unsynced peer set keeps the members that the endpoint's ACLs already name. An
//! endpoint that has none of our ACLs gets the saved members instead.

use std::collections::BTreeMap;

use fairlead_dataplane::{Service, merge_rules, resolve_unknown_ports, selector_digest, services};
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Filter, PeerPort, PeerSetName};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};

use super::{Compiler, acls_for, traffic};
use crate::acl::{Acl, Acls, Purpose};

pub(super) fn compile(
    compiler: &Compiler<'_>,
    direction: Direction,
    filter: &Filter,
    installed: &Acls,
) -> Vec<Acl> {
    let list = AllowList {
        compiler,
        direction,
        installed,
    };
    let resolved = resolve_unknown_ports(filter, |name| list.retained_members(name).into_keys().collect());
    let mut any_peer = Services::default();
    let mut cidrs = BTreeMap::<Service, AddressSet>::new();
    let mut peer_sets = BTreeMap::<PeerSetName, Services>::new();
    for group in merge_rules(&resolved).into_iter().flatten() {
        any_peer.extend(group.any_peer);
        for (service, addresses) in group.cidrs {
            cidrs.entry(service).or_default().insert_all(&addresses);
        }
        for (name, service) in group.peer_sets {
            peer_sets.entry(name).or_default().extend([service]);
        }
    }
    let (synced, unsynced): (Vec<_>, Vec<_>) = peer_sets.iter().partition(|(name, _)| list.is_synced(name));

    let mut shared_acls = list.cidr_acls(any_peer, &cidrs);
    let mut set_acls = Vec::new();
    for (name, services) in synced {
        set_acls.extend(list.peer_set_acls(name, services, &shared_acls));
    }
    shared_acls.extend(list.untagged_acls(filter, &set_acls));
    for (name, services) in unsynced {
        set_acls.extend(list.peer_set_acls(name, services, &shared_acls));
    }
    shared_acls.extend(set_acls);
    shared_acls
}

struct AllowList<'a> {
    compiler: &'a Compiler<'a>,
    direction: Direction,
    installed: &'a Acls,
}

impl AllowList<'_> {
    /// Services that are allowed for the same CIDRs share their ACLs.
    fn cidr_acls(&self, any_peer: Services, cidrs: &BTreeMap<Service, AddressSet>) -> Vec<Acl> {
        let mut by_peers = BTreeMap::<_, Services>::new();
        for (service, addresses) in cidrs {
            if !any_peer.covers(service) {
                by_peers
                    .entry(Some(addresses))
                    .or_default()
                    .extend([service.clone()]);
            }
        }
        by_peers.insert(None, any_peer);
        let mut acls = Vec::new();
        for (peers, services) in by_peers {
            for service in services.to_vec() {
                acls.extend(acls_for(
                    self.direction,
                    &Purpose::Cidrs,
                    &traffic(&service, peers),
                ));
            }
        }
        acls
    }

    /// Members that `other_acls` already allow are left out, so that they come and go without a write.
    fn peer_set_acls(&self, name: &PeerSetName, services: &Services, other_acls: &[Acl]) -> Vec<Acl> {
        let known = self.compiler.plan.peer_sets.get(name);
        let mut members: AddressSet = known.iter().flat_map(|set| &set.members).copied().collect();
        if !self.is_synced(name)
            && let Some(retained) = self.retained_members(name).get(&name.port)
        {
            members.insert_all(retained);
        }
        let purpose = Purpose::Pods(Some(selector_digest(name)));
        let mut acls = Vec::new();
        for service in services.to_vec() {
            let peers = not_yet_allowed(&members, &service, other_acls);
            acls.extend(acls_for(
                self.direction,
                &purpose,
                &traffic(&service, Some(&peers)),
            ));
        }
        acls
    }

    /// Azure CNI strips the `Id` of each initial ACL, which then names no peer set. Such an ACL keeps the
    /// ports on which some unsynced set is allowed, and loses every address that any set has lost.
    fn untagged_acls(&self, filter: &Filter, synced_acls: &[Acl]) -> Vec<Acl> {
        let purpose = Purpose::Pods(None);
        let mut acls = Vec::new();
        for acl in self.installed_for(&purpose) {
            let mut unsynced = Services::default();
            for rule in filter.rules() {
                if rule.peers.sets().any(|name| !self.is_synced(name)) {
                    unsynced.extend(services(&rule.ports));
                }
            }
            let members = acl.traffic.addresses.clone().unwrap_or_default();
            let members = members.difference(&self.compiler.retained.revoked_from_any_set());
            let is_allowed_anyway = synced_acls.iter().any(|synced| synced.traffic == acl.traffic);
            for service in unsynced.to_vec() {
                let Some(kept) = acl.traffic.intersection(&traffic(&service, Some(&members))) else {
                    continue;
                };
                if is_allowed_anyway {
                    // Narrowing this ACL would cost a write, and would close nothing.
                    acls.push(acl.clone());
                } else {
                    acls.extend(acls_for(self.direction, &purpose, &kept));
                }
            }
        }
        acls
    }

    /// Returns the members that the peer sets of `name`'s selector keep on this endpoint while unsynced.
    fn retained_members(&self, name: &PeerSetName) -> BTreeMap<PeerPort, AddressSet> {
        let retained = self.compiler.retained;
        let mut members = BTreeMap::<_, AddressSet>::new();
        // An empty set has no ACL, so only our Block shows that the endpoint has been written.
        let block = Acl::for_all_traffic(self.direction, Purpose::Block);
        if !self.installed.contains(&block) {
            for (port, saved) in retained.members_by_port(name).into_iter().flatten() {
                members.insert(*port, saved.iter().copied().collect());
            }
        }
        let revoked = retained.revoked(name);
        for acl in self.installed_for(&Purpose::Pods(Some(selector_digest(name)))) {
            let first_range = acl.traffic.ports.iter().flat_map(PortSet::ranges).next();
            let port = match (name.port, first_range) {
                (PeerPort::Irrelevant, _) => PeerPort::Irrelevant,
                (_, Some(range)) => PeerPort::Number(*range.start()),
                (_, None) => continue,
            };
            if let Some(addresses) = &acl.traffic.addresses {
                members
                    .entry(port)
                    .or_default()
                    .insert_all(&addresses.difference(&revoked));
            }
        }
        members
    }

    fn installed_for(&self, purpose: &Purpose) -> impl Iterator<Item = &Acl> {
        self.installed
            .iter()
            .filter(move |acl| acl.direction == self.direction && acl.purpose == *purpose)
    }

    fn is_synced(&self, name: &PeerSetName) -> bool {
        self.compiler
            .plan
            .peer_sets
            .get(name)
            .is_some_and(|set| set.synced)
    }
}

/// Returns the members that no single one of `acls` allows on the whole of `service`.
fn not_yet_allowed(members: &AddressSet, service: &Service, acls: &[Acl]) -> AddressSet {
    let needed = traffic(service, None);
    let mut rest = members.clone();
    for acl in acls {
        if acl.traffic.for_any_peer().covers(&needed) {
            let Some(addresses) = &acl.traffic.addresses else {
                return AddressSet::default();
            };
            for cidr in addresses.cidrs() {
                rest.remove(cidr);
            }
        }
    }
    rest
}

/// A union of services. It has one entry for each protocol, because an ACL has one protocol.
#[derive(Default)]
struct Services {
    any_protocol: bool,
    ports: BTreeMap<Protocol, PortSet>,
}

impl Services {
    fn extend(&mut self, services: impl IntoIterator<Item = Service>) {
        for service in services {
            match service {
                None => self.any_protocol = true,
                Some((protocol, ports)) => self.ports.entry(protocol).or_default().extend(ports.ranges()),
            }
        }
    }

    fn to_vec(&self) -> Vec<Service> {
        if self.any_protocol {
            return vec![None];
        }
        self.ports.clone().into_iter().map(Some).collect()
    }

    fn covers(&self, other: &Service) -> bool {
        let other = traffic(other, None);
        self.to_vec()
            .iter()
            .any(|service| traffic(service, None).covers(&other))
    }
}
