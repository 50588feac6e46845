//! Protocols and sets of destination ports.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PortError {
    #[error("{0:?} is not TCP, UDP or SCTP")]
    Protocol(String),
    #[error("{0:?} is not a port from 1 to 65535, or a range such as 8000-8080")]
    Range(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    /// The number in the IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }
}

impl FromStr for Protocol {
    type Err = PortError;

    /// Case matters, as it does to the API server.
    fn from_str(text: &str) -> Result<Self, PortError> {
        Self::ALL
            .into_iter()
            .find(|p| p.name() == text)
            .ok_or_else(|| PortError::Protocol(text.into()))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Port numbers of one protocol, written `80,8000-8080`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortSet(RangeInclusiveSet<u16>);

impl PortSet {
    pub const EVERY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

    pub fn all() -> Self {
        Self::from_iter([Self::EVERY_PORT])
    }

    pub fn is_all(&self) -> bool {
        self.0.first() == Some(&Self::EVERY_PORT)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, port: u16) -> bool {
        self.0.contains(&port)
    }

    pub fn covers(&self, other: &Self) -> bool {
        let has = |range: RangeInclusive<u16>| {
            self.0
                .get(range.start())
                .is_some_and(|ours| ours.end() >= range.end())
        };
        other.ranges().all(has)
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u16>> + '_ {
        self.0.iter().cloned()
    }

    pub fn difference(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        for range in other.ranges() {
            rest.0.remove(range);
        }
        rest
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.0.intersection(&other.0).collect()
    }
}

impl Extend<RangeInclusive<u16>> for PortSet {
    fn extend<I: IntoIterator<Item = RangeInclusive<u16>>>(&mut self, ranges: I) {
        self.0
            .extend(ranges.into_iter().filter(|range| !range.is_empty()));
    }
}

impl FromIterator<RangeInclusive<u16>> for PortSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

impl FromStr for PortSet {
    type Err = PortError;

    fn from_str(text: &str) -> Result<Self, PortError> {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let first = first.parse().ok()?;
            let last = last.parse().ok()?;
            (0 < first && first <= last).then_some(first..=last)
        };
        text.split(',')
            .map(|item| range(item).ok_or_else(|| PortError::Range(item.into())))
            .collect()
    }
}

impl fmt::Display for PortSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.ranges().map(|range| match range.into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        crate::write_list(f, items)
    }
}

impl fmt::Debug for PortSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

/// The protocols and destination ports that a rule covers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ports {
    /// Every protocol, those without ports included.
    Any,
    Only(ByProtocol),
}

/// The ports of each protocol, in order of protocol. Each rule in the cluster has one, and a `BTreeMap` would
/// take six times the memory.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByProtocol(Vec<(Protocol, PortSet)>);

impl ByProtocol {
    pub fn iter(&self) -> impl Iterator<Item = (&Protocol, &PortSet)> {
        self.0.iter().map(|(protocol, ports)| (protocol, ports))
    }

    pub fn get(&self, protocol: Protocol) -> Option<&PortSet> {
        self.iter()
            .find_map(|(listed, ports)| (*listed == protocol).then_some(ports))
    }

    fn entry(&mut self, protocol: Protocol) -> &mut PortSet {
        let position = self.0.partition_point(|(listed, _)| *listed < protocol);
        if self.get(protocol).is_none() {
            self.0.reserve_exact(1);
            self.0.insert(position, (protocol, PortSet::default()));
        }
        &mut self.0[position].1
    }
}

impl From<ByProtocol> for BTreeMap<Protocol, PortSet> {
    fn from(ports: ByProtocol) -> Self {
        ports.0.into_iter().collect()
    }
}

/// The policy checkpoint holds a digest of this text, by which it detects changed settings.
impl fmt::Debug for ByProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Ports {
    pub const NONE: Self = Self::Only(ByProtocol(Vec::new()));

    pub fn one(protocol: Protocol, range: RangeInclusive<u16>) -> Self {
        let mut ports = Self::NONE;
        ports.insert(protocol, range);
        ports
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Only(protocols) if protocols.iter().all(|(_, ports)| ports.is_empty()))
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        match self {
            Self::Any => true,
            Self::Only(protocols) => protocols.get(protocol).is_some_and(|ports| ports.contains(port)),
        }
    }

    pub fn insert(&mut self, protocol: Protocol, range: RangeInclusive<u16>) {
        if let Self::Only(protocols) = self {
            protocols.entry(protocol).extend([range]);
        }
    }
}

impl FromStr for Ports {
    type Err = PortError;

    /// Reads `all`, or a list such as `53/udp,8000-8080/tcp`. The protocol defaults to TCP.
    fn from_str(text: &str) -> Result<Self, PortError> {
        if text == "all" {
            return Ok(Self::Any);
        }
        let mut ports = Self::NONE;
        for item in text.split(',') {
            let (range, protocol) = item.trim().split_once('/').unwrap_or((item.trim(), "tcp"));
            let protocol = protocol.to_uppercase().parse()?;
            for range in range.parse::<PortSet>()?.ranges() {
                ports.insert(protocol, range);
            }
        }
        Ok(ports)
    }
}

/// A container port as a policy refers to it. Its number may differ from pod to pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortName {
    pub name: Box<str>,
    pub protocol: Protocol,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_ranges_merge() {
        let ports: PortSet = "443,81-90,80,65535,65000-65534".parse().unwrap();
        assert_eq!(ports.to_string(), "80-90,443,65000-65535");
        assert!("1-9,10-65535".parse::<PortSet>().unwrap().is_all());
    }

    #[test]
    fn reads_a_list_of_ports_with_protocols() {
        let ports: Ports = "53/udp, 53/TCP,8000-8080".parse().unwrap();
        assert!(ports.contains(Protocol::Udp, 53) && ports.contains(Protocol::Tcp, 8080));
        assert!(!ports.contains(Protocol::Udp, 8080) && !ports.contains(Protocol::Sctp, 53));
        assert_eq!(format!("{ports:?}"), "Only({Tcp: {53,8000-8080}, Udp: {53}})");
        assert_eq!("all".parse(), Ok(Ports::Any));
        for bad in ["", "0", "65536", "90-80", "53/icmp", "dns"] {
            assert!(bad.parse::<Ports>().is_err(), "{bad}");
        }
    }
}
