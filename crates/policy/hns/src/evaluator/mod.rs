//! Evaluates one connection against the ACLs that HNS holds, whoever wrote them, for `explain --live`.
//!
//! The verdict is unknown where it rests on a tie of priorities, a source port or one of Azure NPM's sets.

mod matching;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

use std::net::IpAddr;

use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Protocol;
use fairlead_model::report::InstalledVerdict;

use self::matching::{Match, Packet};
use crate::acl::direction_name;
use crate::endpoint::{Endpoint, RawAcl};
use crate::hcn::{ErrorKind, Hcn, HcnError};
use crate::job::{live_endpoints, read_endpoint};

/// This node's endpoints, read once for any number of connections. Nothing is written.
pub struct Evaluator(pub(crate) Vec<Endpoint>);

impl Evaluator {
    pub fn read(hcn: &dyn Hcn) -> Result<Self, HcnError> {
        local_endpoints(hcn).map(Self)
    }

    /// Egress is evaluated at the client's endpoint and ingress at the server's. An end that is not on
    /// this node gets `None`.
    pub fn connection(
        &self,
        client: IpAddr,
        server: IpAddr,
        protocol: Protocol,
        port: u16,
    ) -> ByDirection<Option<InstalledVerdict>> {
        ByDirection::from_fn(|direction| {
            let (own, peer) = match direction {
                Direction::Ingress => (server, client),
                Direction::Egress => (client, server),
            };
            let packet = Packet {
                direction,
                own,
                peer,
                protocol,
                port,
            };
            let holders = self
                .0
                .iter()
                .filter(|endpoint| endpoint.identity.addresses.contains(&own));
            let mut verdicts = holders.map(|endpoint| verdict(endpoint, &packet));
            let first = verdicts.next()?;
            // Addresses are unique only within a network.
            let is_unanimous = verdicts.all(|other| other.allowed == first.allowed);
            Some(if is_unanimous {
                first
            } else {
                unknown(format!("several endpoints that have {own} and differ"))
            })
        })
    }
}

fn local_endpoints(hcn: &dyn Hcn) -> Result<Vec<Endpoint>, HcnError> {
    let mut endpoints = Vec::new();
    for id in live_endpoints(hcn)? {
        match read_endpoint(hcn, id) {
            Ok(endpoint) if endpoint.live && !endpoint.never_a_local_pod => endpoints.push(*endpoint),
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::RemoteEndpoint) => {
                return Err(error);
            }
            Ok(_) | Err(_) => {}
        }
    }
    Ok(endpoints)
}

fn verdict(endpoint: &Endpoint, packet: &Packet) -> InstalledVerdict {
    if packet.own == packet.peer {
        return InstalledVerdict {
            allowed: Some(true),
            by: "loopback, which no ACL sees".into(),
        };
    }
    if endpoint.acls.is_empty() {
        return InstalledVerdict {
            allowed: Some(true),
            by: "HNS's default for an endpoint with no ACL".into(),
        };
    }
    // An Allow in the Windows firewall opens nothing on the switch.
    let mut candidates: Vec<_> = (endpoint.acls.iter())
        .filter(|acl| acl.is_on_switch() || !acl.allows())
        .map(|acl| (acl, packet.against(acl)))
        .filter(|(_, fit)| *fit != Match::No)
        .collect();
    candidates.sort_by_key(|(acl, _)| rank(acl));
    let winner = candidates
        .iter()
        .find(|(acl, fit)| *fit == Match::Yes && rank(acl).is_some());
    let winner = winner.map(|(acl, _)| *acl);

    let could_overrule = |acl: &RawAcl| {
        winner.is_none_or(|winner| rank(acl) <= rank(winner) && acl.allows() != winner.allows())
    };
    match (candidates.iter().find(|(acl, _)| could_overrule(acl)), winner) {
        (Some((conflicting, Match::Maybe(reason))), _) => {
            unknown(format!("{}, which {reason}", name(conflicting)))
        }
        (Some((conflicting, _)), Some(winner)) if rank(conflicting).is_some() => unknown(format!(
            "a tie between {} and {}",
            name(conflicting),
            name(winner)
        )),
        (Some((conflicting, _)), _) => unknown(format!("{}, which has no priority", name(conflicting))),
        (None, Some(winner)) => InstalledVerdict {
            allowed: Some(winner.allows()),
            by: name(winner),
        },
        (None, None) => unmatched(endpoint, packet.direction),
    }
}

/// Microsoft documents that ACLs bring a default deny, but not whether it covers the other direction.
fn unmatched(endpoint: &Endpoint, direction: Direction) -> InstalledVerdict {
    if endpoint
        .acls
        .iter()
        .any(|acl| acl.is_on_switch() && acl.direction() == Some(direction))
    {
        return InstalledVerdict {
            allowed: Some(false),
            by: "HNS's default when no ACL matches".into(),
        };
    }
    unknown("an endpoint with ACLs but none for this direction, where HNS probably denies".into())
}

/// The lowest rank wins. A Block in the Windows firewall holds whatever the switch does.
fn rank(acl: &RawAcl) -> Option<u64> {
    if acl.is_on_switch() {
        acl.priority()
    } else {
        Some(0)
    }
}

fn name(acl: &RawAcl) -> String {
    let id = if acl.id().is_empty() {
        "with no Id".into()
    } else {
        format!("{:.100}", acl.id().escape_debug().to_string())
    };
    let action = if acl.allows() { "Allow" } else { "Block" };
    let direction = acl.direction().map_or("in no known direction", direction_name);
    let place = match acl.priority() {
        _ if !acl.is_on_switch() => ", in the Windows firewall".into(),
        Some(priority) => format!(", priority {priority}"),
        None => String::new(),
    };
    format!("ACL {id} ({action} {direction}{place})")
}

fn unknown(by: String) -> InstalledVerdict {
    InstalledVerdict { allowed: None, by }
}
