//! Compiles a pod's profile to ACLs.
//!
//! Every peer is a literal CIDR, and no SetPolicy is created. The node's Allow comes first in each direction
//! that can deny. A filter that only accepts, and denies the rest, then goes to [`allow_list`], and any other to [`ordered`].
//! [`Purpose`] lists the priorities.

mod allow_list;
mod equivalence;
mod layout;
mod ordered;
mod partition;
mod services;
mod unsynced;

use fairlead_dataplane::{RetainedPeers, Service};
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::plan::{Action, DefaultAction, NodePlan, Profile};
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Ports;

use crate::acl::{Acl, Acls, Purpose, Traffic};

/// HNS documents no limit. Microsoft advised Calico to split lists at this length.
const MAX_LIST_LENGTH: usize = 4000;

/// Returns the ACLs for a pod whose endpoint allows all traffic by default, as it does on AKS.
pub fn compile(plan: &NodePlan, profile: &Profile, allow_to_node: &Ports) -> Acls {
    let compiler = Compiler {
        plan,
        retained: &RetainedPeers::default(),
        allow_to_node,
    };
    compiler.compile(profile, Installed::NOTHING, &ByDirection::from_fn(|_| true))
}

/// The inputs that all of a node's pods share.
pub(crate) struct Compiler<'a> {
    pub plan: &'a NodePlan,
    pub retained: &'a RetainedPeers,
    pub allow_to_node: &'a Ports,
}

/// Our ACLs on an endpoint.
#[derive(Clone, Copy)]
pub(crate) struct Installed<'a> {
    pub acls: &'a Acls,
    /// It is unknown if they are from before a restart, and the checkpoint does not have the pod.
    pub compiled_from: Option<&'a Profile>,
}

impl<'a> Installed<'a> {
    pub const NOTHING: Self = Self {
        acls: &Acls::new(),
        compiled_from: None,
    };

    fn allows(self, direction: Direction) -> impl Iterator<Item = &'a Acl> {
        self.acls
            .iter()
            .filter(move |acl| acl.direction == direction && acl.purpose.is_policy_allow())
    }
}

impl Compiler<'_> {
    /// `allows_by_default` says whether the endpoint allows the traffic that none of our ACLs matches.
    pub fn compile(
        &self,
        profile: &Profile,
        installed: Installed<'_>,
        allows_by_default: &ByDirection<bool>,
    ) -> Acls {
        let mut acls = Acls::new();
        for (direction, filter) in profile.iter() {
            let only_accepts = filter.rules().all(|rule| rule.action == Action::Accept);
            if only_accepts && filter.otherwise == DefaultAction::Deny {
                acls.extend(self.node_acls(direction));
                acls.extend(allow_list::compile(self, direction, filter, installed));
            } else if filter.rules().next().is_some() {
                acls.extend(ordered::compile(
                    self,
                    direction,
                    filter,
                    installed,
                    allows_by_default[direction],
                ));
            }
            if filter.otherwise == DefaultAction::Deny {
                acls.insert(Acl::for_all_traffic(direction, Purpose::Block));
            }
        }
        acls
    }

    /// The node can always reach its pods, and they can reach it on the ports of `--allow-to-node`.
    fn node_acls(&self, direction: Direction) -> Vec<Acl> {
        let ports = match direction {
            Direction::Ingress => &Ports::Any,
            Direction::Egress => self.allow_to_node,
        };
        let node: AddressSet = self.plan.node_addresses.iter().copied().collect();
        fairlead_dataplane::services(ports)
            .iter()
            .flat_map(|service| acls_for(direction, &Purpose::Node, &traffic(service, Some(&node))))
            .collect()
    }
}

/// `peers` is `None` for any peer.
fn traffic(service: &Service, peers: Option<&AddressSet>) -> Traffic {
    Traffic {
        protocol: service.as_ref().map(|(protocol, _)| protocol.number()),
        ports: service
            .as_ref()
            .map(|(_, ports)| ports.clone())
            .filter(|ports| !ports.is_all()),
        addresses: peers.cloned(),
    }
}

/// Splits `traffic` so that each ACL has one address family and lists of a safe length. An empty set gives
/// no ACL, because HNS takes an empty list to mean "any".
fn acls_for(direction: Direction, purpose: &Purpose, traffic: &Traffic) -> Vec<Acl> {
    let port_lists = match &traffic.ports {
        None => vec![None],
        Some(ports) => split_list(ports.ranges()),
    };
    let address_lists = match &traffic.addresses {
        None => vec![None],
        Some(peers) => Family::ALL
            .into_iter()
            .flat_map(|family| split_list(peers.cidrs().filter(|cidr| Family::of(cidr.addr()) == family)))
            .collect(),
    };
    let mut acls = Vec::new();
    for addresses in &address_lists {
        for ports in &port_lists {
            acls.push(Acl {
                direction,
                purpose: purpose.clone(),
                traffic: Traffic {
                    protocol: traffic.protocol,
                    ports: ports.clone(),
                    addresses: addresses.clone(),
                },
            });
        }
    }
    acls
}

fn split_list<T: Clone, Set: FromIterator<T>>(entries: impl Iterator<Item = T>) -> Vec<Option<Set>> {
    let entries: Vec<_> = entries.collect();
    entries
        .chunks(MAX_LIST_LENGTH)
        .map(|chunk| Some(chunk.iter().cloned().collect()))
        .collect()
}
