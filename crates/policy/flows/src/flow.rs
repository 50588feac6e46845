//! One row of the record. Files and other versions of the agent hold this JSON, so it gains only optional keys.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use fairlead_model::ObjectName;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Timestamp;

/// The connections from one end to one port of another that got the same verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub from: End,
    /// For a connection to a Service, this is the pod behind it.
    pub to: End,
    pub port: FlowPort,
    pub verdict: Verdict,
    /// The number of connections. Each retry of a denied one counts.
    pub count: u64,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    #[serde(default)]
    pub seen_at: SeenAt,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denied_by: Option<Cause>,
    /// The node lets it through whatever NetworkPolicy says, as it does the kubelet's probes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exempt: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "an end needs an `address`, or a `workload` as NAMESPACE/NAME and its `kind`"
)]
pub enum End {
    Workload {
        #[serde(with = "namespaced")]
        workload: ObjectName,
        /// The kind of the top-level controller, or `Pod` for a pod that has none.
        kind: String,
        /// The labels that all its pods in this flow had, without those that controllers generate.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        labels: BTreeMap<String, String>,
    },
    /// A node, or a pod on its network.
    Node { node: String, address: IpAddr },
    Address {
        address: IpAddr,
        /// The name by which the source looked the address up.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    },
}

impl End {
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Workload { workload, .. } => Some(&workload.namespace),
            Self::Node { .. } | Self::Address { .. } => None,
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload { workload, .. } => workload.fmt(f),
            Self::Node { node, .. } => write!(f, "node {node}"),
            Self::Address { address, name } => match name {
                Some(name) => write!(f, "{name} ({address})"),
                None => address.fmt(f),
            },
        }
    }
}

/// A destination port such as `443/tcp`, or a protocol that has none, such as `icmp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FlowPort {
    Port(Protocol, u16),
    /// The protocol's number in the IP header.
    Other(u8),
}

const PROTOCOL_NAMES: [(u8, &str); 2] = [(1, "icmp"), (58, "ipv6-icmp")];

impl FlowPort {
    /// `number` is ignored if the protocol has no ports.
    pub fn new(protocol: u8, number: u16) -> Self {
        let known = Protocol::ALL.into_iter().find(|known| known.number() == protocol);
        known.map_or(Self::Other(protocol), |protocol| Self::Port(protocol, number))
    }

    pub fn port(self) -> Option<(Protocol, u16)> {
        match self {
            Self::Port(protocol, number) => Some((protocol, number)),
            Self::Other(_) => None,
        }
    }
}

impl fmt::Display for FlowPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(protocol, number) => write!(f, "{number}/{}", protocol.name().to_lowercase()),
            Self::Other(number) => match PROTOCOL_NAMES.iter().find(|(known, _)| known == number) {
                Some((_, name)) => f.write_str(name),
                None => write!(f, "protocol-{number}"),
            },
        }
    }
}

impl FromStr for FlowPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = || {
            let (number, protocol) = text.split_once('/')?;
            Some(Self::Port(
                protocol.to_uppercase().parse().ok()?,
                number.parse().ok()?,
            ))
        };
        let other = || match PROTOCOL_NAMES.iter().find(|(_, name)| *name == text) {
            Some((number, _)) => Some(*number),
            None => text.strip_prefix("protocol-")?.parse().ok(),
        };
        port()
            .or_else(|| other().map(Self::Other))
            .ok_or_else(|| format!("{text:?} is not a port such as 443/tcp, or a protocol such as icmp"))
    }
}

impl Serialize for FlowPort {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for FlowPort {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

/// Ordered by severity, so that the verdict of a whole flow is the greater of those at its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Allowed,
    /// Policy denies it, but it passed: the namespace is audited, or the connection is older than the policy.
    WouldDeny,
    Denied,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::WouldDeny => "would-deny",
            Self::Denied => "denied",
        }
    }
}

/// The end whose node saw a flow. The verdict covers the policies of that end alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SeenAt {
    Source,
    Destination,
    #[default]
    Both,
}

/// What denied a flow, or would have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cause {
    #[serde(with = "direction")]
    pub direction: Direction,
    /// `Admin`, `NetworkPolicy` or `Baseline`. It is unknown if the policies changed just then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    /// The policy with the Deny rule, or else those that isolate the pod.
    #[serde(default)]
    pub policies: Vec<String>,
    /// The Deny rule, such as `egress[2]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
}

mod namespaced {
    use super::*;

    pub fn serialize<S: Serializer>(name: &ObjectName, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(name)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectName, D::Error> {
        let text = String::deserialize(deserializer)?;
        let (namespace, name) = text
            .split_once('/')
            .ok_or_else(|| de::Error::custom("expected NAMESPACE/NAME"))?;
        Ok(ObjectName::new(namespace, name))
    }
}

mod direction {
    use super::*;

    pub fn serialize<S: Serializer>(direction: &Direction, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(direction.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Direction, D::Error> {
        let text = String::deserialize(deserializer)?;
        let known = Direction::BOTH.into_iter().find(|known| known.name() == text);
        known.ok_or_else(|| de::Error::custom("expected ingress or egress"))
    }
}
