//! Decides whether an ACL, whoever wrote it, matches the first packet of a connection.

use std::net::IpAddr;

use fairlead_model::address::{parse_address, parse_cidr};
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};

use crate::endpoint::{ANY_PROTOCOL, RawAcl};
use crate::json;

const UNREADABLE: Match = Match::Maybe("has a field that fairlead cannot read");

pub(super) struct Packet {
    pub direction: Direction,
    /// This is the endpoint's address.
    pub own: IpAddr,
    pub peer: IpAddr,
    pub protocol: Protocol,
    /// This is the destination port.
    pub port: u16,
}

/// The variants are ordered so that "and" is the minimum and "or" the maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match {
    No,
    /// The text completes a clause that starts with "which".
    Maybe(&'static str),
    Yes,
}

impl From<bool> for Match {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}

impl Packet {
    pub fn against(&self, acl: &RawAcl) -> Match {
        let settings = acl.settings();
        let any_entry = |key, matches: &dyn Fn(&str) -> Match| {
            let list = json::number(settings, key).map_or_else(
                || json::text(settings, key).replace(' ', ""),
                |number| number.to_string(),
            );
            if list.is_empty() {
                Match::Yes
            } else {
                list.split(',').map(matches).fold(Match::No, Match::max)
            }
        };
        let (destination_ports, source_ports) = match self.direction {
            Direction::Ingress => ("LocalPorts", "RemotePorts"),
            Direction::Egress => ("RemotePorts", "LocalPorts"),
        };
        let has_known_action = acl.allows() || json::is(settings, "Action", "Block");
        let has_schema_1_condition = [("Protocol", ANY_PROTOCOL), ("LocalPort", 0), ("RemotePort", 0)]
            .into_iter()
            .any(|(key, any)| json::number(settings, key).is_some_and(|number| number != 0 && number != any));
        [
            acl.direction()
                .map_or(UNREADABLE, |direction| (direction == self.direction).into()),
            any_entry("Protocols", &|entry| self.has_protocol(entry)),
            any_entry("LocalAddresses", &|entry| has_address(entry, self.own)),
            any_entry("RemoteAddresses", &|entry| has_address(entry, self.peer)),
            any_entry(destination_ports, &|entry| {
                entry
                    .parse()
                    .map_or(UNREADABLE, |ports: PortSet| ports.contains(self.port).into())
            }),
            any_entry(source_ports, &|_| Match::Maybe("depends on the source port")),
            if has_known_action && !has_schema_1_condition {
                Match::Yes
            } else {
                UNREADABLE
            },
        ]
        .into_iter()
        .fold(Match::Yes, Match::min)
    }

    fn has_protocol(&self, entry: &str) -> Match {
        let matches = |number: u64| number == ANY_PROTOCOL || number == u64::from(self.protocol.number());
        entry.parse().map_or(UNREADABLE, |number| matches(number).into())
    }
}

fn has_address(entry: &str, address: IpAddr) -> Match {
    match parse_address(entry)
        .map(Into::into)
        .or_else(|_| parse_cidr(entry))
    {
        Ok(cidr) => cidr.contains(&address).into(),
        Err(_) if entry.starts_with("azure-npm-") => Match::Maybe("names one of Azure NPM's sets"),
        Err(_) => UNREADABLE,
    }
}
