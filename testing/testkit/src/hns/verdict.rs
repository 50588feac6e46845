//! What an endpoint's stored ACLs do to the first packet of a connection.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use computenetwork::acl::{Acl, AclError, Action, Address, Direction, Layer, SCTP, TCP, UDP};

use super::Endpoint;

/// This port is outside every range that a test allows, so a rule on the wrong end's port does not match.
const SOURCE_PORT: u16 = 999;

/// Written as `in 192.0.2.1 80/tcp` or `out 2001:db8::1 icmp`: the peer, then the destination port.
#[derive(Clone, Debug)]
pub struct Packet {
    direction: Direction,
    peer: IpAddr,
    protocol: u8,
    port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    Blocked,
    /// There are ACLs and none matches. HNS is thought to drop it, but nothing may rest on that.
    Unmatched,
}

/// Why a packet has no certain verdict.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum VerdictError {
    #[error(transparent)]
    Acl(#[from] AclError),
    #[error("the endpoint has no address in the packet's family")]
    NoAddressInFamily,
    #[error("an Allow and a Block tie at priority {0}")]
    Tie(u64),
    #[error("the rule at priority {0} names a set")]
    DependsOnSet(u64),
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a packet such as \"in 192.0.2.1 80/tcp\"")]
pub struct MalformedPacket(String);

/// Fails where the verdict would rest on something undocumented, or on the members of a set.
pub fn evaluate(endpoint: &Endpoint, packet: &Packet) -> Result<Verdict, VerdictError> {
    ParsedEndpoint::new(endpoint)?.evaluate(packet)
}

/// An endpoint whose ACLs are parsed once, for evaluating many packets.
pub struct ParsedEndpoint {
    addresses: Vec<IpAddr>,
    acls: Vec<Acl>,
}

impl ParsedEndpoint {
    pub fn new(endpoint: &Endpoint) -> Result<Self, AclError> {
        let acls = endpoint
            .policies
            .iter()
            .filter(|policy| policy.is_acl())
            .map(Acl::parse);
        Ok(Self {
            addresses: endpoint.addresses.clone(),
            acls: acls.collect::<Result<_, _>>()?,
        })
    }

    /// Does the same as [`evaluate`].
    pub fn evaluate(&self, packet: &Packet) -> Result<Verdict, VerdictError> {
        if self.acls.is_empty() {
            return Ok(Verdict::Allowed);
        }
        let own = self
            .addresses
            .iter()
            .find(|own| own.is_ipv4() == packet.peer.is_ipv4());
        let own = *own.ok_or(VerdictError::NoAddressInFamily)?;

        let mut matching = Vec::new();
        for acl in self.acls.iter().filter(|acl| matches(acl, packet, own)) {
            match (acl.layer, acl.action) {
                (Layer::Switch { priority }, _) => matching.push((priority, acl)),
                (Layer::Host, Action::Block) => return Ok(Verdict::Blocked),
                (Layer::Host, Action::Allow) => {}
            }
        }
        let Some(&(priority, winner)) = matching.iter().min_by_key(|(priority, _)| *priority) else {
            return Ok(Verdict::Unmatched);
        };
        matching.retain(|(other, _)| *other == priority);
        if matching.iter().any(|(_, acl)| acl.action != winner.action) {
            return Err(VerdictError::Tie(priority));
        }
        if matching
            .iter()
            .all(|(_, acl)| acl.addresses().any(|address| address.cidr().is_none()))
        {
            return Err(VerdictError::DependsOnSet(priority));
        }
        Ok(match winner.action {
            Action::Allow => Verdict::Allowed,
            Action::Block => Verdict::Blocked,
        })
    }
}

/// Local is always the pod and Remote the peer. A set may match.
fn matches(acl: &Acl, packet: &Packet, own: IpAddr) -> bool {
    let has_address = |list: &[Address], address: IpAddr| {
        list.is_empty()
            || list
                .iter()
                .any(|item| item.cidr().is_none_or(|cidr| cidr.contains(&address)))
    };
    let has_port = |list: &[RangeInclusive<u16>], port: Option<u16>| {
        list.is_empty() || port.is_some_and(|port| list.iter().any(|range| range.contains(&port)))
    };
    let source_port = packet.port.and(Some(SOURCE_PORT));
    let (local_port, remote_port) = match packet.direction {
        Direction::In => (packet.port, source_port),
        Direction::Out => (source_port, packet.port),
    };
    acl.direction == packet.direction
        && acl.protocol.is_none_or(|protocol| protocol == packet.protocol)
        && has_address(&acl.local_addresses, own)
        && has_address(&acl.remote_addresses, packet.peer)
        && has_port(&acl.local_ports, local_port)
        && has_port(&acl.remote_ports, remote_port)
}

impl FromStr for Packet {
    type Err = MalformedPacket;

    fn from_str(text: &str) -> Result<Self, MalformedPacket> {
        let malformed = || MalformedPacket(text.to_owned());
        let (direction, peer, service) = match text.split(' ').collect::<Vec<_>>()[..] {
            ["in", peer, service] => (Direction::In, peer, service),
            ["out", peer, service] => (Direction::Out, peer, service),
            _ => return Err(malformed()),
        };
        let peer: IpAddr = peer.parse().map_err(|_| malformed())?;
        let (protocol, port) = match service.split_once('/') {
            Some((port, "tcp")) => (TCP, Some(port)),
            Some((port, "udp")) => (UDP, Some(port)),
            Some((port, "sctp")) => (SCTP, Some(port)),
            None if service == "icmp" => (if peer.is_ipv4() { 1 } else { 58 }, None),
            _ => return Err(malformed()),
        };
        let port = port.map(str::parse).transpose().map_err(|_| malformed())?;
        Ok(Self {
            direction,
            peer,
            protocol,
            port,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Verdict::{Allowed, Blocked, Unmatched};
    use super::*;
    use crate::hns::presets::{self, acl};
    use crate::hns::{Policy, pod_endpoint};

    fn verdict(policies: &[Policy], packet: &str) -> Result<Verdict, VerdictError> {
        evaluate(
            &pod_endpoint(&["198.18.1.6", "2001:db8:1::6"], policies.to_vec()),
            &packet.parse().expect("a packet"),
        )
    }

    #[test]
    fn any_acl_ends_the_default_of_allowing_in_both_directions() {
        assert_eq!(verdict(&presets::bare(), "out 192.0.2.1 80/tcp"), Ok(Allowed));
        let policies = [acl("Block", "In", 3000, json!({}))];
        assert_eq!(verdict(&policies, "in 2001:db8::1 icmp"), Ok(Blocked));
        assert_eq!(verdict(&policies, "out 192.0.2.1 80/tcp"), Ok(Unmatched));
    }

    #[test]
    fn the_lowest_priority_wins_in_any_order_and_a_tie_is_an_error() {
        let allow = acl("Allow", "In", 222, json!({}));
        let block = acl("Block", "In", 3000, json!({}));
        assert_eq!(
            verdict(&[block.clone(), allow.clone()], "in 192.0.2.1 icmp"),
            Ok(Allowed)
        );
        assert_eq!(
            verdict(&[allow.clone(), allow, block.clone()], "in 192.0.2.1 icmp"),
            Ok(Allowed)
        );
        assert!(verdict(&[acl("Allow", "In", 3000, json!({})), block], "in 192.0.2.1 icmp").is_err());
    }

    #[test]
    fn local_is_the_pod_and_remote_is_the_peer() {
        for (direction, addresses, ports, expected) in [
            ("In", "RemoteAddresses", "LocalPorts", Allowed),
            ("In", "LocalAddresses", "LocalPorts", Unmatched),
            ("In", "RemoteAddresses", "RemotePorts", Unmatched),
            ("Out", "RemoteAddresses", "RemotePorts", Allowed),
            ("Out", "RemoteAddresses", "LocalPorts", Unmatched),
        ] {
            let fields = json!({"Protocols": "6", addresses: "192.0.2.0/24", ports: "80"});
            let packet = format!("{} 192.0.2.1 80/tcp", direction.to_lowercase());
            assert_eq!(
                verdict(&[acl("Allow", direction, 222, fields)], &packet),
                Ok(expected)
            );
        }
    }

    #[test]
    fn fields_are_anded_and_an_empty_one_means_any() {
        let fields = json!({"Protocols": "6", "RemoteAddresses": "0.0.0.0/0", "LocalPorts": "80,90-91"});
        let policies = [acl("Allow", "In", 222, fields)];
        assert_eq!(verdict(&policies, "in 192.0.2.1 91/tcp"), Ok(Allowed));
        for packet in [
            "in 192.0.2.1 92/tcp",
            "in 192.0.2.1 80/udp",
            "in 2001:db8::1 80/tcp",
        ] {
            assert_eq!(verdict(&policies, packet), Ok(Unmatched), "{packet}");
        }
        let empty = [acl(
            "Allow",
            "In",
            222,
            json!({"RemoteAddresses": "", "LocalPorts": ""}),
        )];
        assert_eq!(verdict(&empty, "in 2001:db8::1 53/udp"), Ok(Allowed));
    }

    #[test]
    fn a_verdict_that_rests_on_a_set_is_an_error() {
        let policies = [acl("Allow", "In", 222, json!({"LocalAddresses": "azure-npm-1"}))];
        assert!(verdict(&policies, "in 192.0.2.1 80/tcp").is_err());
    }
}
