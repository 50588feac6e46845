//! A profile as ACLs: the node's Allow, the policies' Allows, and one Block to an isolated direction.
//!
//! There is no Block for an `except`: it would also deny what another policy allows.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Action, Filter, NodePlan, Otherwise, PeerPort, PeerSetName, Peers, Profile};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Ports};

use crate::acl::{Acl, Acls, Purpose, Traffic};

/// HNS documents no limit; Microsoft advised Calico to split lists at this length.
const LONGEST_LIST: usize = 4000;

/// A protocol and ports, either of which may be "any".
type Service = (Option<u8>, Option<PortSet>);

/// The ACLs for a pod, apart from those that depend on what else its endpoint holds.
pub fn compile(plan: &NodePlan, profile: &Profile, allow_to_node: &Ports) -> BTreeSet<Acl> {
    compile_over(plan, profile, allow_to_node, &Acls::new())
}

/// As [`compile`], but a peer set that is not yet synced keeps the members that `installed` has.
pub(crate) fn compile_over(
    plan: &NodePlan,
    profile: &Profile,
    allow_to_node: &Ports,
    installed: &Acls,
) -> Acls {
    let mut acls = Acls::new();
    for (direction, filter) in profile.iter().filter(|(_, filter)| filter.otherwise == Otherwise::Deny) {
        let node_ports = if direction == Direction::Ingress { &Ports::Any } else { allow_to_node };
        let node: AddressSet = plan.node_addresses.iter().copied().collect();
        for service in services(node_ports) {
            acls.extend(allow(direction, &Purpose::Node, &service, Some(&node)));
        }
        let grants = Grants::of(filter);
        let cidr_acls = grants.cidr_acls(direction);
        acls.extend(grants.pod_acls(direction, plan, &cidr_acls, installed));
        acls.extend(cidr_acls);
        acls.insert(Acl::for_all_traffic(direction, Purpose::Block));
    }
    acls
}

/// A direction's rules, merged so that neither their number nor their order shows.
#[derive(Default)]
struct Grants<'a> {
    anyone: Merged,
    cidrs: BTreeMap<Service, AddressSet>,
    sets: BTreeMap<&'a PeerSetName, Merged>,
}

impl<'a> Grants<'a> {
    fn of(filter: &'a Filter) -> Self {
        let mut grants = Self::default();
        for rule in filter.rules() {
            // Merging across rules is sound only while they all allow.
            let Action::Allow = rule.action;
            for service in services(&rule.ports) {
                let Peers::Only { cidrs, sets } = &rule.peers else {
                    grants.anyone.add(service);
                    continue;
                };
                sets.iter().for_each(|name| grants.sets.entry(name).or_default().add(service.clone()));
                grants.cidrs.entry(service).or_default().insert_all(cidrs);
            }
        }
        grants
    }

    fn cidr_acls(&self, direction: Direction) -> Vec<Acl> {
        let mut by_peers = BTreeMap::from([(None, self.anyone.clone())]);
        for (service, addresses) in self.cidrs.iter().filter(|(service, _)| !self.anyone.covers(service)) {
            by_peers.entry(Some(addresses)).or_default().add(service.clone());
        }
        (by_peers.iter())
            .flat_map(|(peers, merged)| merged.services().map(move |service| (service, *peers)))
            .flat_map(|(service, peers)| allow(direction, &Purpose::Cidrs, &service, peers))
            .collect()
    }

    fn pod_acls(
        &self,
        direction: Direction,
        plan: &NodePlan,
        cidr_acls: &[Acl],
        installed: &Acls,
    ) -> Vec<Acl> {
        let installed_as = |purpose: Purpose| {
            installed.iter().filter(move |acl| acl.direction == direction && acl.purpose == purpose)
        };
        let mut acls = Vec::new();
        for (name, merged) in &self.sets {
            let Some(set) = plan.peer_sets.get(name) else { continue };
            let purpose = Purpose::Pods(Some(Digest::of(&name.selector).to_string()));
            let mut members: AddressSet = set.members.iter().copied().collect();
            if !set.synced {
                let untagged: Vec<_> = installed_as(Purpose::Pods(None)).cloned().collect();
                let tagged: Vec<_> = installed_as(purpose.clone()).cloned().collect();
                // With no tag, or no known port number, they cannot be rebuilt: keep them as they are.
                if !untagged.is_empty() || (!tagged.is_empty() && name.port != PeerPort::Irrelevant) {
                    acls.extend(untagged.into_iter().chain(tagged));
                    continue;
                }
                if !tagged.is_empty() {
                    members = tagged
                        .iter()
                        .flat_map(|acl| &acl.traffic.addresses)
                        .flat_map(AddressSet::cidrs)
                        .collect();
                }
            }
            for service in merged.services() {
                acls.extend(allow(
                    direction,
                    &purpose,
                    &service,
                    Some(&not_admitted(&members, &service, cidr_acls)),
                ));
            }
        }
        acls
    }
}

/// The members that no CIDR admits to all of the service. The others come and go without a write.
fn not_admitted(members: &AddressSet, (protocol, ports): &Service, cidr_acls: &[Acl]) -> AddressSet {
    let needed = Traffic { protocol: *protocol, ports: ports.clone(), addresses: None };
    let mut rest = members.clone();
    for Traffic { protocol, ports, addresses } in cidr_acls.iter().map(|acl| &acl.traffic) {
        if (Traffic { protocol: *protocol, ports: ports.clone(), addresses: None }).covers(&needed) {
            let Some(addresses) = addresses else { return AddressSet::default() };
            addresses.cidrs().for_each(|cidr| rest.remove(cidr));
        }
    }
    rest
}

/// Services, with one entry to a protocol.
#[derive(Clone, Default)]
struct Merged(BTreeMap<Option<u8>, PortSet>);

impl Merged {
    fn add(&mut self, (protocol, ports): Service) {
        self.0.entry(protocol).or_default().extend(ports.unwrap_or_else(PortSet::all).ranges());
    }

    fn services(&self) -> impl Iterator<Item = Service> + '_ {
        // "Any protocol" sorts first, and makes the rest redundant.
        let needed = if self.0.contains_key(&None) { 1 } else { self.0.len() };
        self.0.iter().take(needed).map(|(protocol, ports)| service(*protocol, ports))
    }

    fn covers(&self, other: &Service) -> bool {
        let traffic = |(protocol, ports): Service| Traffic { protocol, ports, addresses: None };
        self.services().any(|service| traffic(service).covers(&traffic(other.clone())))
    }
}

fn service(protocol: Option<u8>, ports: &PortSet) -> Service {
    (protocol, (!ports.is_all()).then(|| ports.clone()))
}

fn services(ports: &Ports) -> Vec<Service> {
    match ports {
        Ports::Any => vec![(None, None)],
        Ports::Only(protocols) => {
            protocols.iter().map(|(p, ports)| service(Some(p.number()), ports)).collect()
        }
    }
}

/// One ACL to an address family and to a full list, and none at all for an empty set.
fn allow(direction: Direction, purpose: &Purpose, service: &Service, peers: Option<&AddressSet>) -> Vec<Acl> {
    let (protocol, ports) = service;
    let port_lists = ports.as_ref().map_or(vec![None], |ports| lists(ports.ranges()));
    let address_lists = peers.map_or(vec![None], |peers| {
        let of_family = |family| lists(peers.cidrs().filter(|cidr| Family::of(cidr.addr()) == family));
        Family::ALL.into_iter().flat_map(of_family).collect()
    });
    (address_lists.iter())
        .flat_map(|addresses| port_lists.iter().map(|ports| (addresses.clone(), ports.clone())))
        .map(|(addresses, ports)| Traffic { protocol: *protocol, ports, addresses })
        .map(|traffic| Acl { direction, purpose: purpose.clone(), traffic })
        .collect()
}

fn lists<T: Clone, Set: FromIterator<T>>(entries: impl Iterator<Item = T>) -> Vec<Option<Set>> {
    let entries: Vec<_> = entries.collect();
    entries.chunks(LONGEST_LIST).map(|chunk| Some(chunk.iter().cloned().collect())).collect()
}
