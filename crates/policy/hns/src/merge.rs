//! Fitting our ACLs in among an endpoint's others.

use std::net::{IpAddr, Ipv4Addr};

use fairlead_model::address::AddressSet;
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};
use serde_json::{Value, json};

use crate::acl::{self, Acl, Acls, BAND, BIRTH_FALLBACK_PRIORITY, Purpose, Traffic};
use crate::endpoint::{Endpoint, RawAcl};

const WIRESERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16));
/// Where Calico's CNI plugin puts a Block for a policy agent to override.
const LAST_PRIORITY: u64 = 65500;

/// `compiled`, plus what keeps the directions that it leaves alone as they would be without us.
pub fn with_fallback(compiled: &Acls, endpoint: &Endpoint) -> Acls {
    let (on_switch, on_host): (Vec<_>, Vec<_>) = endpoint
        .surviving_acls()
        .into_iter()
        .partition(RawAcl::is_on_switch);
    let awaits_an_agent = matches!(
        &on_switch[..],
        [only] if only.blocks_all(Direction::Ingress) && only.priority() == Some(LAST_PRIORITY)
    );
    // What an update with no ACL does is unknown, so an endpoint that has had ACLs keeps some.
    let has_had_acls = endpoint.has_ours() || !endpoint.npm.is_empty();
    let mut acls = compiled.clone();
    if awaits_an_agent || (on_switch.is_empty() && (has_had_acls || !compiled.is_empty())) {
        for direction in Direction::BOTH {
            acls.insert(Acl::for_all_traffic(direction, Purpose::Fallback));
            if !on_host.iter().any(|acl| acl.direction() == Some(direction)) {
                acls.insert(Acl::for_all_traffic(direction, Purpose::HostFallback));
            }
        }
    }
    if awaits_an_agent {
        let traffic = Traffic {
            protocol: Some(Protocol::Tcp.number()),
            ports: Some(PortSet::from_iter([80..=80])),
            addresses: Some(AddressSet::from_iter([WIRESERVER])),
        };
        acls.insert(Acl {
            direction: Direction::Egress,
            purpose: Purpose::Wireserver,
            traffic,
        });
    }
    acls
}

/// What stays of ours on a pod that is not enforced. `None` if its endpoint needs nothing from us.
pub fn remnant(endpoint: &Endpoint) -> Option<Acls> {
    (endpoint.has_ours() || !endpoint.lost.is_empty()).then(|| with_fallback(&Acls::new(), endpoint))
}

/// Whether writing `wanted` would change nothing that matters.
pub fn is_in_force(wanted: &Acls, endpoint: &Endpoint) -> bool {
    let is_spare = |acl: &Acl| {
        endpoint.has_birth_fallback
            && acl.purpose == Purpose::Fallback
            && !wanted.contains(acl)
            && fallback_decides_nothing(endpoint, acl.direction)
    };
    let held = || endpoint.ours.iter().filter(|acl| !is_spare(acl));
    let ids_were_stripped = || held().any(|acl| acl.purpose == Purpose::Pods(None));
    let is_equal_untagged =
        || wanted.iter().map(Acl::untagged).collect::<Acls>() == held().map(Acl::untagged).collect();
    !endpoint.has_npm_to_remove()
        && endpoint.lost.is_empty()
        && !endpoint.has_malformed
        && (wanted.iter().eq(held()) || (ids_were_stripped() && is_equal_untagged()))
}

/// Whether no traffic gets as far as a fallback from birth, or all that does would pass without it.
fn fallback_decides_nothing(endpoint: &Endpoint, direction: Direction) -> bool {
    let theirs = || {
        endpoint
            .foreign
            .iter()
            .filter(|acl| acl.direction() == Some(direction))
    };
    let is_shadowed = |acl: &RawAcl| !acl.allows() && acl.priority() >= Some(BIRTH_FALLBACK_PRIORITY);
    let decides_all = |acl: &RawAcl| acl.allows_all(direction) || acl.blocks_all(direction);
    endpoint.is_blocked_by_us(direction) || (theirs().any(decides_all) && !theirs().any(is_shadowed))
}

/// `Update` replaces every ACL, and may or may not replace other policies, so all that we do not
/// replace go back exactly as read.
pub fn update_request(wanted: &Acls, endpoint: &Endpoint) -> String {
    let theirs = endpoint
        .other_policies
        .iter()
        .cloned()
        .chain(endpoint.surviving_acls().into_iter().map(|acl| acl.0));
    let policies: Vec<Value> = theirs
        .chain(acl::policies(wanted).iter().map(|policy| json!(policy)))
        .collect();
    json!({"ResourceType": "Policy", "RequestType": "Update", "Settings": {"Policies": policies}}).to_string()
}

/// Others' Allows that outrank one of our Blocks, and so defeat isolation.
pub fn outranking_allows(endpoint: &Endpoint) -> impl Iterator<Item = &RawAcl> {
    (endpoint.foreign.iter())
        .filter(|acl| {
            acl.allows() && acl.is_on_switch() && acl.priority().is_none_or(|number| number <= *BAND.end())
        })
        .filter(|acl| {
            acl.direction()
                .is_some_and(|direction| endpoint.is_blocked_by_us(direction))
        })
}

/// Whether a Block of anyone's, such as CNS's default deny, isolates the pod ahead of the allow-alls.
pub fn is_blocked(endpoint: &Endpoint, direction: Direction) -> bool {
    let allow_alls = || endpoint.foreign.iter().filter(|acl| acl.allows_all(direction));
    let is_ahead_of_allow_alls = |block: &RawAcl| {
        block.priority() < Purpose::Fallback.priority()
            && allow_alls().all(|allow| block.priority() < allow.priority())
    };
    endpoint.is_blocked_by_us(direction)
        || endpoint.is_blocked_by_npm(direction)
        || endpoint
            .foreign
            .iter()
            .any(|acl| acl.blocks_all(direction) && is_ahead_of_allow_alls(acl))
}
