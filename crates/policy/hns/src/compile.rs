//! A profile as ACLs: the node's Allow, the policies' Allows, and one Block to an isolated direction.
//!
//! There is no Block for an `except`: it would also deny what another policy allows.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::plan::{Action, DefaultAction, Filter, NodePlan, PeerPort, PeerSetName, Peers, Profile};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Ports};

use crate::acl::{Acl, Acls, Purpose, Traffic};
use crate::retained::{Retained, purpose_of};

/// HNS documents no limit; Microsoft advised Calico to split lists at this length.
const MAX_LIST: usize = 4000;

/// A protocol and ports, either of which may be "any".
type Service = (Option<u8>, Option<PortSet>);

/// The ACLs for a pod, apart from those that depend on what else its endpoint holds.
pub fn compile(plan: &NodePlan, profile: &Profile, allow_to_node: &Ports) -> BTreeSet<Acl> {
    compile_over(plan, profile, allow_to_node, &Acls::new(), &Retained::default())
}

/// As [`compile`], but a peer set that is not yet synced also has the members that it retains.
pub(crate) fn compile_over(
    plan: &NodePlan,
    profile: &Profile,
    allow_to_node: &Ports,
    installed: &Acls,
    retained: &Retained,
) -> Acls {
    let mut acls = Acls::new();
    for (direction, filter) in profile
        .iter()
        .filter(|(_, filter)| filter.otherwise == DefaultAction::Deny)
    {
        let node_ports = if direction == Direction::Ingress {
            &Ports::Any
        } else {
            allow_to_node
        };
        let node: AddressSet = plan.node_addresses.iter().copied().collect();
        for service in services(node_ports) {
            acls.extend(allow(direction, &Purpose::Node, &service, Some(&node)));
        }
        let grants = Grants::of(filter);
        let cidr_acls = grants.cidr_acls(direction);
        let synced_acls = grants.synced_acls(direction, plan, &cidr_acls);
        let untagged_acls = grants.untagged_acls(direction, plan, &synced_acls, installed, retained);
        let admitted = [&cidr_acls[..], &untagged_acls].concat();
        acls.extend(grants.unsynced_acls(direction, plan, &admitted, installed, retained));
        acls.extend(synced_acls);
        acls.extend(untagged_acls);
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
            assert_eq!(
                rule.action,
                Action::Accept,
                "no policy kind has other actions yet"
            );
            for service in services(&rule.ports) {
                let Peers::Only { cidrs, sets } = &rule.peers else {
                    grants.anyone.add(service);
                    continue;
                };
                sets.iter()
                    .for_each(|name| grants.sets.entry(name).or_default().add(service.clone()));
                grants.cidrs.entry(service).or_default().insert_all(cidrs);
            }
        }
        grants
    }

    fn cidr_acls(&self, direction: Direction) -> Vec<Acl> {
        let mut by_peers = BTreeMap::from([(None, self.anyone.clone())]);
        for (service, addresses) in self
            .cidrs
            .iter()
            .filter(|(service, _)| !self.anyone.covers(service))
        {
            by_peers.entry(Some(addresses)).or_default().add(service.clone());
        }
        (by_peers.iter())
            .flat_map(|(peers, merged)| merged.services().map(move |service| (service, *peers)))
            .flat_map(|(service, peers)| allow(direction, &Purpose::Cidrs, &service, peers))
            .collect()
    }

    /// The sets that are synced, or those that are not, with their services and known members.
    fn peer_sets(
        &self,
        plan: &NodePlan,
        synced: bool,
    ) -> impl Iterator<Item = (&PeerSetName, &Merged, AddressSet)> {
        self.sets.iter().filter_map(move |(name, merged)| {
            let set = plan.peer_sets.get(name).filter(|set| set.synced == synced)?;
            Some((*name, merged, set.members.iter().copied().collect()))
        })
    }

    fn synced_acls(&self, direction: Direction, plan: &NodePlan, cidr_acls: &[Acl]) -> Vec<Acl> {
        (self.peer_sets(plan, true))
            .flat_map(|(name, merged, members)| pod_acls(direction, name, merged, &members, cidr_acls))
            .collect()
    }

    fn unsynced_acls(
        &self,
        direction: Direction,
        plan: &NodePlan,
        admitted: &[Acl],
        installed: &Acls,
        retained: &Retained,
    ) -> Vec<Acl> {
        let mut acls = Vec::new();
        for (name, merged, mut members) in self.peer_sets(plan, false) {
            for (port, kept) in retained.members(name, direction, installed) {
                let numbered = PeerSetName { port, ..name.clone() };
                match (name.port, port) {
                    _ if name.port == port => members.insert_all(&kept),
                    // No known pod has this number for the named port, so no rule has it either.
                    (PeerPort::Unknown, PeerPort::Number(number)) if !self.sets.contains_key(&numbered) => {
                        acls.extend(pod_acls(
                            direction,
                            name,
                            &merged.on_port(number),
                            &kept,
                            admitted,
                        ));
                    }
                    _ => {}
                }
            }
            acls.extend(pod_acls(direction, name, merged, &members, admitted));
        }
        acls
    }

    /// An installed ACL that has lost its `Id` names no set. It stays as far as an unsynced set could allow it.
    fn untagged_acls(
        &self,
        direction: Direction,
        plan: &NodePlan,
        synced_acls: &[Acl],
        installed: &Acls,
        retained: &Retained,
    ) -> Vec<Acl> {
        let mut unsynced = Merged::default();
        for service in self
            .peer_sets(plan, false)
            .flat_map(|(_, merged, _)| merged.services())
        {
            unsynced.add(service);
        }
        let purpose = Purpose::Pods(None);
        let mut acls = Vec::new();
        for acl in installed
            .iter()
            .filter(|acl| acl.direction == direction && acl.purpose == purpose)
        {
            let is_allowed_anyway = synced_acls.iter().any(|synced| synced.traffic == acl.traffic);
            for (protocol, ports) in unsynced.services() {
                let limit = Traffic {
                    protocol,
                    ports,
                    addresses: Some(retained.untagged_members(acl)),
                };
                let Some(Traffic {
                    protocol,
                    ports,
                    addresses,
                }) = acl.traffic.intersection(&limit)
                else {
                    continue;
                };
                if is_allowed_anyway {
                    // Narrowing it would cost a write, and close nothing.
                    acls.push(acl.clone());
                } else {
                    acls.extend(allow(direction, &purpose, &(protocol, ports), addresses.as_ref()));
                }
            }
        }
        acls
    }
}

fn pod_acls(
    direction: Direction,
    name: &PeerSetName,
    merged: &Merged,
    members: &AddressSet,
    admitted: &[Acl],
) -> Vec<Acl> {
    let for_service = |service| {
        allow(
            direction,
            &purpose_of(name),
            &service,
            Some(&not_admitted(members, &service, admitted)),
        )
    };
    merged.services().flat_map(for_service).collect()
}

/// The members that none of `acls` admits to all of the service. The others come and go without a write.
fn not_admitted(members: &AddressSet, (protocol, ports): &Service, acls: &[Acl]) -> AddressSet {
    let needed = Traffic {
        protocol: *protocol,
        ports: ports.clone(),
        addresses: None,
    };
    let mut rest = members.clone();
    for Traffic {
        protocol,
        ports,
        addresses,
    } in acls.iter().map(|acl| &acl.traffic)
    {
        if (Traffic {
            protocol: *protocol,
            ports: ports.clone(),
            addresses: None,
        })
        .covers(&needed)
        {
            let Some(addresses) = addresses else {
                return AddressSet::default();
            };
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
        self.0
            .entry(protocol)
            .or_default()
            .extend(ports.unwrap_or_else(PortSet::all).ranges());
    }

    fn services(&self) -> impl Iterator<Item = Service> + '_ {
        // "Any protocol" sorts first, and makes the rest redundant.
        let needed = if self.0.contains_key(&None) {
            1
        } else {
            self.0.len()
        };
        self.0
            .iter()
            .take(needed)
            .map(|(protocol, ports)| service(*protocol, ports))
    }

    fn on_port(&self, number: u16) -> Self {
        Self(
            self.0
                .keys()
                .map(|protocol| (*protocol, PortSet::from_iter([number..=number])))
                .collect(),
        )
    }

    fn covers(&self, other: &Service) -> bool {
        let traffic = |(protocol, ports): Service| Traffic {
            protocol,
            ports,
            addresses: None,
        };
        self.services()
            .any(|service| traffic(service).covers(&traffic(other.clone())))
    }
}

fn service(protocol: Option<u8>, ports: &PortSet) -> Service {
    (protocol, (!ports.is_all()).then(|| ports.clone()))
}

fn services(ports: &Ports) -> Vec<Service> {
    match ports {
        Ports::Any => vec![(None, None)],
        Ports::Only(protocols) => protocols
            .iter()
            .map(|(p, ports)| service(Some(p.number()), ports))
            .collect(),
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
        .map(|(addresses, ports)| Traffic {
            protocol: *protocol,
            ports,
            addresses,
        })
        .map(|traffic| Acl {
            direction,
            purpose: purpose.clone(),
            traffic,
        })
        .collect()
}

fn lists<T: Clone, Set: FromIterator<T>>(entries: impl Iterator<Item = T>) -> Vec<Option<Set>> {
    let entries: Vec<_> = entries.collect();
    entries
        .chunks(MAX_LIST)
        .map(|chunk| Some(chunk.iter().cloned().collect()))
        .collect()
}
