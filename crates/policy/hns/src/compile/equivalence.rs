//! Compares two lists of Allows by their verdicts, however these are spread over ACLs.

use std::collections::BTreeSet;

use fairlead_model::address::AddressSet;
use fairlead_model::ports::PortSet;

use crate::acl::{Acl, Purpose};

/// Returns whether `installed` allows exactly what `wanted` does. A wanted pod must not pass for a CIDR, since
/// only the ACLs for pods keep their peers after a restart.
pub(super) fn can_stand_for(installed: &[&Acl], wanted: &[Acl]) -> bool {
    let installed: BTreeSet<_> = installed.iter().copied().collect();
    let wanted: BTreeSet<_> = wanted.iter().collect();
    let is_wanted = |acl: &Acl| {
        let may_cover = |other: &&Acl| acl.purpose == Purpose::Pods || other.purpose == Purpose::Cidrs;
        is_covered(acl, wanted.iter().copied().filter(may_cover))
    };
    let is_installed = |acl: &Acl| is_covered(acl, installed.iter().copied());
    wanted.difference(&installed).copied().all(is_installed)
        && installed.difference(&wanted).copied().all(is_wanted)
}

/// Returns whether `others` together match all that `acl` does.
fn is_covered<'a>(acl: &Acl, others: impl Iterator<Item = &'a Acl>) -> bool {
    let every_port = PortSet::all();
    let every_address = AddressSet::all();
    let ports = acl.traffic.ports.as_ref().unwrap_or(&every_port);
    let mut addresses = acl.traffic.addresses.as_ref().unwrap_or(&every_address).clone();

    // Those that have all the ports go first. After a change of peers, they leave only the changed addresses.
    let mut on_some_ports = Vec::new();
    for other in others.map(|other| &other.traffic) {
        let has_protocol = match other.protocol {
            None => other.ports.is_none(),
            protocol => protocol == acl.traffic.protocol,
        };
        let their_ports = other.ports.as_ref().unwrap_or(&every_port);
        let their_addresses = other.addresses.as_ref().unwrap_or(&every_address);
        if has_protocol && their_ports.covers(ports) {
            for cidr in their_addresses.cidrs() {
                addresses.remove(cidr);
            }
        } else if has_protocol {
            on_some_ports.push((their_ports, their_addresses));
        }
    }
    if addresses.is_empty() {
        return true;
    }

    let mut uncovered = vec![(ports.clone(), addresses)];
    for (their_ports, their_addresses) in on_some_ports {
        let mut split_off = Vec::new();
        for (ports, addresses) in &mut uncovered {
            let shared = ports.intersection(their_ports);
            if !shared.is_empty() && !addresses.intersection(their_addresses).is_empty() {
                *ports = ports.difference(&shared);
                split_off.push((shared, addresses.difference(their_addresses)));
            }
        }
        uncovered.extend(split_off);
        uncovered.retain(|(ports, addresses)| !ports.is_empty() && !addresses.is_empty());
    }
    uncovered.is_empty()
}
