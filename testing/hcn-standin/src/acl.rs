//! The syntax of an ACL's settings.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use crate::node::Policy;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SCTP: u8 = 132;

/// Microsoft's advice for the addresses, or the ports, of one rule.
const MAX_ENTRIES: usize = 4000;
const PRIORITIES: RangeInclusive<u64> = 101..=65500;
const TEXT_FIELDS: [&str; 9] = [
    "Id",
    "Action",
    "Direction",
    "Protocols",
    "LocalAddresses",
    "RemoteAddresses",
    "LocalPorts",
    "RemotePorts",
    "RuleType",
];

/// An empty list matches anything.
#[derive(Clone, Debug, PartialEq)]
pub struct Acl {
    pub action: Action,
    pub direction: Direction,
    pub protocol: Option<u8>,
    pub local_addresses: Vec<Address>,
    pub remote_addresses: Vec<Address>,
    pub local_ports: Vec<RangeInclusive<u16>>,
    pub remote_ports: Vec<RangeInclusive<u16>>,
    pub layer: Layer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allow,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Switch { priority: u64 },
    Host,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Cidr(IpNet),
    /// The `Id` of one of Azure NPM's SetPolicies.
    Set(String),
}

/// Why an ACL is invalid, or is not known to be valid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AclError {
    #[error("{0} is not a string")]
    NotAString(&'static str),
    #[error("{0} is not a field that may be written")]
    UnknownField(String),
    #[error("{key} cannot hold {text:?}")]
    BadValue { key: &'static str, text: String },
    #[error("{0} has over {MAX_ENTRIES} entries")]
    TooManyEntries(&'static str),
    #[error("one rule mixes IPv4 and IPv6")]
    MixedFamilies,
    #[error("ports need a protocol that has them")]
    PortsWithoutProtocol,
    #[error("{0} has host bits")]
    HostBits(IpNet),
    #[error("a Host rule has no Priority")]
    HostRuleWithPriority,
    #[error("Priority must be a number in {PRIORITIES:?}")]
    BadPriority,
}

fn bad_value(key: &'static str, text: &str) -> AclError {
    AclError::BadValue {
        key,
        text: text.to_owned(),
    }
}

impl Acl {
    /// Reads the fields that decide a verdict, and passes over any others.
    pub fn parse(policy: &Policy) -> Result<Self, AclError> {
        let is_not_text = |key: &&str| policy.settings.get(*key).is_some_and(|value| !value.is_string());
        if let Some(key) = TEXT_FIELDS.into_iter().find(is_not_text) {
            return Err(AclError::NotAString(key));
        }
        let acl = Self {
            action: choice(
                policy,
                "Action",
                [("Allow", Action::Allow), ("Block", Action::Block)],
            )?,
            direction: choice(
                policy,
                "Direction",
                [("In", Direction::In), ("Out", Direction::Out)],
            )?,
            protocol: match policy.text("Protocols") {
                "" | "256" => None,
                text => Some(decimal(text).ok_or_else(|| bad_value("Protocols", text))?),
            },
            local_addresses: list(policy, "LocalAddresses", address)?,
            remote_addresses: list(policy, "RemoteAddresses", address)?,
            local_ports: list(policy, "LocalPorts", ports)?,
            remote_ports: list(policy, "RemotePorts", ports)?,
            layer: layer(policy)?,
        };
        let has_family = |v4| {
            acl.addresses()
                .filter_map(Address::cidr)
                .any(|cidr| cidr.addr().is_ipv4() == v4)
        };
        if has_family(true) && has_family(false) {
            return Err(AclError::MixedFamilies);
        }
        if acl.ports().next().is_some() && !matches!(acl.protocol, Some(TCP | UDP | SCTP)) {
            return Err(AclError::PortsWithoutProtocol);
        }
        Ok(acl)
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.local_addresses.iter().chain(&self.remote_addresses)
    }

    pub fn ports(&self) -> impl Iterator<Item = &RangeInclusive<u16>> {
        self.local_ports.iter().chain(&self.remote_ports)
    }
}

impl Address {
    pub fn cidr(&self) -> Option<IpNet> {
        match self {
            Self::Cidr(cidr) => Some(*cidr),
            Self::Set(_) => None,
        }
    }
}

/// Applies the stricter checks for an ACL that the caller wrote itself, as opposed to one that it resends.
pub(crate) fn check_new(policy: &Policy) -> Result<(), AclError> {
    // A misspelt field would be ignored, which turns a restriction into "any".
    let is_known = |key: &str| key == "Priority" || TEXT_FIELDS.contains(&key);
    if let Some(key) = policy.settings.keys().find(|key| !is_known(key)) {
        return Err(AclError::UnknownField(key.clone()));
    }
    let id = policy.text("Id");
    if !id
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.'))
    {
        return Err(bad_value("Id", id));
    }
    match Acl::parse(policy)?
        .addresses()
        .filter_map(Address::cidr)
        .find(|cidr| cidr.trunc() != *cidr)
    {
        Some(cidr) => Err(AclError::HostBits(cidr)),
        None => Ok(()),
    }
}

fn choice<T>(policy: &Policy, key: &'static str, choices: [(&str, T); 2]) -> Result<T, AclError> {
    let text = policy.text(key);
    let chosen = choices.into_iter().find(|(name, _)| *name == text);
    chosen.map(|(_, value)| value).ok_or_else(|| bad_value(key, text))
}

fn layer(policy: &Policy) -> Result<Layer, AclError> {
    let priority = policy.settings.get("Priority");
    match policy.text("RuleType") {
        "Host" if priority.is_none_or(|priority| priority == 0) => Ok(Layer::Host),
        "Host" => Err(AclError::HostRuleWithPriority),
        "" | "Switch" => match priority.and_then(|priority| priority.as_u64()) {
            Some(priority) if PRIORITIES.contains(&priority) => Ok(Layer::Switch { priority }),
            _ => Err(AclError::BadPriority),
        },
        other => Err(bad_value("RuleType", other)),
    }
}

fn list<T>(policy: &Policy, key: &'static str, item: fn(&str) -> Option<T>) -> Result<Vec<T>, AclError> {
    if policy.list(key).count() > MAX_ENTRIES {
        return Err(AclError::TooManyEntries(key));
    }
    policy
        .list(key)
        .map(|text| item(text).ok_or_else(|| bad_value(key, text)))
        .collect()
}

fn address(text: &str) -> Option<Address> {
    if text.starts_with("azure-npm-") {
        return Some(Address::Set(text.to_owned()));
    }
    text.parse()
        .ok()
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        .map(Address::Cidr)
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = decimal(first)?;
    let last = decimal(last)?;
    (first > 0 && first <= last).then_some(first..=last)
}

/// `str::parse` alone would take a leading `+`.
fn decimal<T: FromStr>(text: &str) -> Option<T> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::allow;

    #[test]
    fn reads_lists_ranges_and_bare_addresses() {
        let fields = json!({"RemoteAddresses": "192.0.2.0/24,198.18.0.1", "LocalPorts": "80,8000-8080"});
        let acl = Acl::parse(&allow(fields)).unwrap();
        let cidrs = ["192.0.2.0/24", "198.18.0.1/32"].map(|cidr| Address::Cidr(cidr.parse().unwrap()));
        assert_eq!(acl.remote_addresses, cidrs);
        assert_eq!(acl.local_ports, [80..=80, 8000..=8080]);
        assert_eq!(
            (acl.protocol, acl.layer),
            (Some(TCP), Layer::Switch { priority: 1000 })
        );
    }

    #[test]
    fn refuses_what_hns_is_not_known_to_take() {
        for fields in [
            json!({"RemoteAddresses": "Any"}),
            json!({"RemoteAddresses": "192.0.2.1, 192.0.2.2"}),
            json!({"RemoteAddresses": "192.0.2.1,"}),
            json!({"RemoteAddresses": "192.0.2.1-192.0.2.9"}),
            json!({"RemoteAddresses": "192.0.2.1/24"}),
            json!({"RemoteAddresses": "192.0.2.0/24,2001:db8::/32"}),
            json!({"RemoteAddresses": "192.0.2.0/24", "LocalAddresses": "2001:db8::1"}),
            json!({"RemoteAddresses": ["192.0.2.1"]}),
            json!({"RemoteAddress": "192.0.2.1"}),
            json!({"LocalPorts": "0"}),
            json!({"LocalPorts": "+80"}),
            json!({"LocalPorts": "65536"}),
            json!({"LocalPorts": "90-80"}),
            json!({"LocalPorts": "80", "Protocols": "256"}),
            json!({"RemotePorts": "80", "Protocols": "1"}),
            json!({"Protocols": "6,17"}),
            json!({"Protocols": "TCP"}),
            json!({"Protocols": 6}),
            json!({"Protocol": 6}),
            json!({"Action": "Pass"}),
            json!({"Direction": "in"}),
            json!({"Priority": 65501}),
            json!({"Priority": "1000"}),
            json!({"RuleType": "Host"}),
            json!({"ID": "spelt-wrongly"}),
            json!({"Id": "default/web"}),
        ] {
            assert!(
                check_new(&allow(fields.clone())).is_err(),
                "{fields} was accepted"
            );
        }
        assert_eq!(check_new(&allow(json!({"Id": "a.b-1"}))), Ok(()));
    }

    #[test]
    fn a_list_holds_four_thousand_entries() {
        let with_ports = |count: u16| {
            let ports: Vec<_> = (1..=count).map(|port| port.to_string()).collect();
            Acl::parse(&allow(json!({"LocalPorts": ports.join(",")})))
        };
        assert!(with_ports(4000).is_ok());
        assert!(with_ports(4001).is_err());
    }
}
