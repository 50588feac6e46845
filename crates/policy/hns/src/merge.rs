//! Fits our ACLs in among an endpoint's others, and compares the result with what the endpoint holds.
//!
//! Any ACL turns an endpoint to default deny, which would close a direction that no policy isolates. So an
//! endpoint with no ACL of another program's also gets our fallback, which allows all. So does one that has
//! only the Block that Calico's CNI plugin leaves for a policy agent to override.

use std::net::{IpAddr, Ipv4Addr};

use fairlead_model::address::AddressSet;
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::{PortSet, Protocol};
use serde_json::{Value, json};

use crate::acl::{self, Acl, Acls, BAND, INITIAL_FALLBACK_PRIORITY, Purpose, Traffic};
use crate::endpoint::{Endpoint, RawAcl};

const WIRESERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16));
/// Calico's CNI plugin puts its Block at this priority.
const LAST_PRIORITY: u64 = 65500;

/// Adds what is needed to leave the traffic that `compiled` does not match as it would be without us.
pub fn with_fallback(compiled: &Acls, endpoint: &Endpoint) -> Acls {
    let (on_switch, on_host): (Vec<_>, Vec<_>) = endpoint
        .surviving_acls()
        .into_iter()
        .partition(RawAcl::is_on_switch);
    let expects_policy_agent = is_calico_placeholder(&on_switch);
    // What an update with no ACL does is unknown, so an endpoint that has had ACLs keeps some.
    let has_had_acls = endpoint.has_ours() || !endpoint.npm.is_empty();
    let mut acls = compiled.clone();
    if expects_policy_agent || (on_switch.is_empty() && (has_had_acls || !compiled.is_empty())) {
        for direction in Direction::BOTH {
            acls.insert(Acl::for_all_traffic(direction, Purpose::Fallback));
            if !on_host.iter().any(|acl| acl.direction() == Some(direction)) {
                acls.insert(Acl::for_all_traffic(direction, Purpose::HostFallback));
            }
        }
    }
    if expects_policy_agent {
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

fn is_calico_placeholder(on_switch: &[RawAcl]) -> bool {
    matches!(on_switch, [only] if only.blocks_all(Direction::Ingress) && only.priority() == Some(LAST_PRIORITY))
}

/// Returns whether the ACLs behind ours, the fallback included, allow everything. Any Block among them makes
/// the answer no, even if it matches only some traffic.
pub(crate) fn allows_by_default(endpoint: &Endpoint) -> ByDirection<bool> {
    let mut others = endpoint.surviving_acls();
    others.retain(RawAcl::is_on_switch);
    let gets_fallback = others.is_empty() || is_calico_placeholder(&others);
    others.retain(|acl| acl.priority() > Some(*BAND.end()));
    ByDirection::from_fn(|direction| {
        let is_shadowed = |allow: &RawAcl| {
            others.iter().any(|acl| {
                !acl.allows() && acl.direction() == Some(direction) && acl.priority() <= allow.priority()
            })
        };
        gets_fallback
            || others
                .iter()
                .any(|acl| acl.allows_all(direction) && !is_shadowed(acl))
    })
}

/// Returns the ACLs that must stay on a pod that is not enforced, or `None` if its endpoint needs no write.
pub fn acls_when_not_enforced(endpoint: &Endpoint) -> Option<Acls> {
    (endpoint.has_ours() || !endpoint.lost.is_empty()).then(|| with_fallback(&Acls::new(), endpoint))
}

/// Returns whether writing `wanted` would change nothing that matters.
pub fn is_in_force(wanted: &Acls, endpoint: &Endpoint) -> bool {
    let is_redundant = |acl: &Acl| {
        endpoint.has_initial_fallback
            && acl.purpose == Purpose::Fallback
            && !wanted.contains(acl)
            && fallback_decides_nothing(endpoint, acl.direction)
    };
    let held = endpoint.ours.iter().filter(|acl| !is_redundant(acl));
    !endpoint.has_npm_to_remove()
        && endpoint.lost.is_empty()
        && !endpoint.has_malformed
        && wanted.iter().eq(held)
}

/// Returns whether no traffic reaches an initial fallback, or all that does would pass without it.
fn fallback_decides_nothing(endpoint: &Endpoint, direction: Direction) -> bool {
    let theirs = || {
        endpoint
            .foreign
            .iter()
            .filter(|acl| acl.direction() == Some(direction))
    };
    let is_shadowed = |acl: &RawAcl| !acl.allows() && acl.priority() >= Some(INITIAL_FALLBACK_PRIORITY);
    let decides_all = |acl: &RawAcl| acl.allows_all(direction) || acl.blocks_all(direction);
    endpoint.is_blocked_by_us(direction) || (theirs().any(decides_all) && !theirs().any(is_shadowed))
}

/// `Update` replaces every ACL, and may replace other policies too. So all that is not ours goes back exactly
/// as it was read.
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

/// Returns other programs' Allows that outrank one of our Blocks, and so defeat isolation.
pub fn outranking_allows(endpoint: &Endpoint) -> impl Iterator<Item = &RawAcl> {
    endpoint
        .foreign
        .iter()
        .filter(|acl| {
            acl.allows() && acl.is_on_switch() && acl.priority().is_none_or(|number| number <= *BAND.end())
        })
        .filter(|acl| {
            acl.direction()
                .is_some_and(|direction| acl::has_policy_block(&endpoint.ours, direction))
        })
}

/// Returns whether any Block for all traffic, such as CNS's default deny, is ahead of every allow-all.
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
