//! Compiles a filter whose rules all accept, so that their order does not matter.
//!
//! Peers are merged by service, so an address is not written again for each policy or selector that admits it.
//! There is no Block for an `except`, because it would also deny what another policy allows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_dataplane::{Service, merge_rules, resolve_unknown_ports};
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Filter, PeerSetName};
use fairlead_model::policy::Direction;
use fairlead_model::ports::PortSet;

use super::layout::{self, PeersByService};
use super::services::Services;
use super::unsynced::Retention;
use super::{Compiler, Installed, acls_for, equivalence, traffic};
use crate::acl::{Acl, Purpose};

/// Returns the installed Allows if they already give the same verdicts, since a write can reset connections.
pub(super) fn compile(
    compiler: &Compiler<'_>,
    direction: Direction,
    filter: &Filter,
    installed: Installed<'_>,
) -> Vec<Acl> {
    let retention = Retention::new(compiler, direction, filter, installed);
    let resolved = resolve_unknown_ports(filter, |name| retention.saved_ports(name));
    let mut any_peer = Services::default();
    let mut cidrs = PeersByService::new();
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
    cidrs.retain(|service, _| !any_peer.covers(service));

    let mut members = BTreeMap::<Service, BTreeSet<IpAddr>>::new();
    for (name, services) in &peer_sets {
        for service in services.iter().filter(|service| !any_peer.covers(service)) {
            let blocks = ip_blocks_on(&service, &cidrs);
            let is_needed = |member: &IpAddr| !blocks.iter().any(|block| block.contains(*member));
            let needed = retention.members(name).filter(is_needed);
            members.entry(service).or_default().extend(needed);
        }
    }
    let mut pods = layout::of_pods(members);
    for (service, addresses) in retention.installed_peers() {
        pods.entry(service).or_default().insert_all(&addresses);
    }

    let mut acls = Vec::new();
    for service in any_peer.iter() {
        acls.extend(acls_for(direction, &Purpose::Cidrs, &traffic(&service, None)));
    }
    for (purpose, peers) in [(Purpose::Cidrs, cidrs), (Purpose::Pods, pods)] {
        for (service, addresses) in layout::merge_equal_peers(peers) {
            acls.extend(acls_for(
                direction,
                &purpose,
                &traffic(&service, Some(&addresses)),
            ));
        }
    }
    let held: Vec<_> = installed.allows(direction).collect();
    if equivalence::can_stand_for(&held, &acls) {
        return held.into_iter().cloned().collect();
    }
    acls
}

/// Returns the CIDRs that are allowed on this very service, on its whole protocol, or on every protocol.
fn ip_blocks_on<'a>(service: &Service, cidrs: &'a PeersByService) -> Vec<&'a AddressSet> {
    let whole_protocol = service.as_ref().map(|(protocol, _)| (*protocol, PortSet::all()));
    [service, &whole_protocol, &None]
        .into_iter()
        .filter_map(|service| cidrs.get(service))
        .collect()
}
