//! Compiles a filter that has Deny or Pass rules, by resolving their order before HNS sees them.
//!
//! HNS has no Pass, and our band has too few priorities to give each rule its own. So each rule is
//! subtracted from the traffic that is still undecided. That leaves every address and port allowed, denied
//! or with no opinion. Protocols other than TCP, UDP and SCTP form one class, the *other protocols*.
//!
//! | ACL | Written for |
//! |---|---|
//! | [`Purpose::Deny`] | The denied ports of addresses whose other protocols are not denied |
//! | [`Purpose::Cidrs`] | Any protocol where other protocols are allowed, and elsewhere the allowed ports |
//! | [`Purpose::Block`] | The addresses whose other protocols are denied |
//!
//! No opinion gets no ACL, so that CNS's default deny still holds. Where an any-protocol ACL of ours would
//! match such traffic, we write what the endpoint's lower ACLs would have done with it.
//!
//! These ACLs mix pods with CIDRs, so an unsynced set keeps its saved members and not its installed ones.

use std::collections::BTreeMap;

use fairlead_dataplane::{RuleGroup, Service, merge_rules};
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, DefaultAction, Filter};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};

use super::layout::PeersByService;
use super::{Compiler, acls_for, traffic};
use crate::acl::{Acl, Purpose};

/// The caller adds the Block for all traffic where the filter denies by default.
pub(super) fn compile(
    compiler: &Compiler<'_>,
    direction: Direction,
    filter: &Filter,
    allows_by_default: bool,
) -> Vec<Acl> {
    let filter = compiler.retained.degrade(compiler.plan, filter, |_| false);
    let mut partition = Partition::default();
    for tier in merge_rules(&filter) {
        for group in tier {
            for (service, peers) in peers_by_service(compiler, &group) {
                partition.apply(group.action, &ServiceSet::of(&service), &peers);
            }
        }
        partition.end_tier();
    }
    let wholly_denied = partition.addresses_where(|verdicts| verdicts.denied == ServiceSet::all());
    if filter.otherwise == DefaultAction::Deny {
        partition.apply(Action::Deny, &ServiceSet::all(), &AddressSet::all());
    }

    let mut blocks = PeersByService::new();
    let mut allows = PeersByService::new();
    for (verdicts, addresses) in &partition.0 {
        let (blocked, allowed) = verdicts.services_to_write(allows_by_default);
        for service in blocked {
            blocks.entry(service).or_default().insert_all(addresses);
        }
        for service in allowed {
            allows.entry(service).or_default().insert_all(addresses);
        }
    }
    if let Some(widened) = widen_allows(&allows, &wholly_denied) {
        allows = widened;
        blocks.insert(None, wholly_denied);
    }

    let mut lists = vec![(Purpose::Deny, blocks), (Purpose::Cidrs, allows)];
    if filter.otherwise != DefaultAction::Deny {
        lists.push((
            Purpose::Block,
            [(None, partition.blocked_for_any_protocol())].into(),
        ));
    }
    let mut acls = Vec::new();
    for (purpose, list) in lists {
        for (service, peers) in &list {
            let peers = Some(peers).filter(|peers| **peers != AddressSet::all());
            acls.extend(acls_for(direction, &purpose, &traffic(service, peers)));
        }
    }
    acls
}

fn peers_by_service(compiler: &Compiler<'_>, group: &RuleGroup) -> PeersByService {
    let mut peers = group.cidrs.clone();
    for (name, service) in &group.peer_sets {
        let members = compiler.retained.members(compiler.plan, name).collect();
        peers.entry(service.clone()).or_default().insert_all(&members);
    }
    for service in &group.any_peer {
        peers.insert(service.clone(), AddressSet::all());
    }
    peers
}

/// Subtracting scattered addresses from a CIDR gives many more entries than there are addresses. This
/// returns Allows that include the `denied` addresses, if that is shorter even with a Block for them.
fn widen_allows(allows: &PeersByService, denied: &AddressSet) -> Option<PeersByService> {
    let length = |peers: &AddressSet| peers.cidrs().count();
    let mut widened = allows.clone();
    let mut saved = 0;
    for peers in widened.values_mut() {
        let mut wide = peers.clone();
        wide.insert_all(denied);
        if let Some(saving @ 1..) = length(peers).checked_sub(length(&wide)) {
            saved += saving;
            *peers = wide;
        }
    }
    (saved > length(denied)).then_some(widened)
}

/// All IP addresses, grouped by what the rules so far have decided for them. No group is empty.
struct Partition(BTreeMap<Verdicts, AddressSet>);

impl Default for Partition {
    fn default() -> Self {
        Self([(Verdicts::default(), AddressSet::all())].into())
    }
}

impl Partition {
    fn apply(&mut self, action: Action, services: &ServiceSet, peers: &AddressSet) {
        for (verdicts, addresses) in std::mem::take(&mut self.0) {
            let matched = addresses.intersection(peers);
            if matched.is_empty() {
                self.insert(verdicts, addresses);
                continue;
            }
            self.insert(verdicts.after(action, services), matched.clone());
            self.insert(verdicts, addresses.difference(&matched));
        }
    }

    /// Passed traffic becomes undecided again.
    fn end_tier(&mut self) {
        for (mut verdicts, addresses) in std::mem::take(&mut self.0) {
            verdicts.passed = ServiceSet::default();
            self.insert(verdicts, addresses);
        }
    }

    fn insert(&mut self, verdicts: Verdicts, addresses: AddressSet) {
        match self.0.get_mut(&verdicts) {
            Some(group) => group.insert_all(&addresses),
            None if addresses.is_empty() => {}
            None => _ = self.0.insert(verdicts, addresses),
        }
    }

    /// The last Block may also match addresses that an any-protocol Allow admits. If there are no others,
    /// it needs no list.
    fn blocked_for_any_protocol(&self) -> AddressSet {
        let denied = self.addresses_where(|verdicts| verdicts.denied.other_protocols);
        let is_decided =
            |verdicts: &Verdicts| verdicts.denied.other_protocols || verdicts.allowed.other_protocols;
        if !denied.is_empty() && self.0.keys().all(is_decided) {
            AddressSet::all()
        } else {
            denied
        }
    }

    fn addresses_where(&self, is_chosen: impl Fn(&Verdicts) -> bool) -> AddressSet {
        let mut chosen = AddressSet::default();
        for (verdicts, addresses) in &self.0 {
            if is_chosen(verdicts) {
                chosen.insert_all(addresses);
            }
        }
        chosen
    }
}

/// What has been decided for one IP address. The three sets are disjoint.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Verdicts {
    allowed: ServiceSet,
    denied: ServiceSet,
    /// The rest of the current tier does not apply to these.
    passed: ServiceSet,
}

impl Verdicts {
    fn after(&self, action: Action, services: &ServiceSet) -> Self {
        let matched = services
            .difference(&self.allowed)
            .difference(&self.denied)
            .difference(&self.passed);
        let mut next = self.clone();
        match action {
            Action::Accept => next.allowed.insert_all(&matched),
            Action::Deny => next.denied.insert_all(&matched),
            Action::Pass => next.passed.insert_all(&matched),
        }
        next
    }

    /// Returns the services that need a Block ahead of the Allows, and those that need an Allow.
    fn services_to_write(&self, allows_by_default: bool) -> (Vec<Service>, Vec<Service>) {
        let not_allowed = ServiceSet::all().difference(&self.allowed);
        let not_denied = ServiceSet::all().difference(&self.denied);
        if self.allowed.other_protocols {
            let blocked = if allows_by_default {
                &self.denied
            } else {
                &not_allowed
            };
            (blocked.with_ports(), vec![None])
        } else if self.denied.other_protocols {
            let allowed = if allows_by_default {
                &not_denied
            } else {
                &self.allowed
            };
            (Vec::new(), allowed.with_ports())
        } else {
            (self.denied.with_ports(), self.allowed.with_ports())
        }
    }
}

/// A set of protocols and destination ports.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ServiceSet {
    /// These are in the order of [`Protocol::ALL`].
    ports: [PortSet; 3],
    other_protocols: bool,
}

impl ServiceSet {
    fn all() -> Self {
        Self {
            ports: Protocol::ALL.map(|_| PortSet::all()),
            other_protocols: true,
        }
    }

    fn of(service: &Service) -> Self {
        let Some((protocol, ports)) = service else {
            return Self::all();
        };
        let ports_of = |other| {
            if other == *protocol {
                ports.clone()
            } else {
                PortSet::default()
            }
        };
        Self {
            ports: Protocol::ALL.map(ports_of),
            other_protocols: false,
        }
    }

    fn difference(&self, other: &Self) -> Self {
        Self {
            ports: std::array::from_fn(|index| self.ports[index].difference(&other.ports[index])),
            other_protocols: self.other_protocols && !other.other_protocols,
        }
    }

    fn insert_all(&mut self, other: &Self) {
        for (ports, more) in self.ports.iter_mut().zip(&other.ports) {
            ports.extend(more.ranges());
        }
        self.other_protocols |= other.other_protocols;
    }

    /// Returns the TCP, UDP and SCTP services of the set.
    fn with_ports(&self) -> Vec<Service> {
        Protocol::ALL
            .into_iter()
            .zip(self.ports.clone())
            .filter(|(_, ports)| !ports.is_empty())
            .map(Some)
            .collect()
    }
}
