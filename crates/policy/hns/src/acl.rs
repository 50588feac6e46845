//! Our ACLs by their meaning, and the JSON form in which HNS takes them.
//!
//! | Priority | [`Purpose`] | ACL |
//! |---|---|---|
//! | 2900 | `Node` | Allow In from the node, and Allow Out for `--allow-to-node` |
//! | 2905 | `Wireserver` | Block Out to the wireserver on TCP 80 |
//! | 2907 | `Deny` | Block the exceptions to the Allows that follow |
//! | 2910 | `Cidrs` | Allow for `ipBlock` peers, for rules with no peer, and for ordered filters |
//! | 2920 | `Pods` | Allow for the pods that selectors match |
//! | 2999 | `Block` | Block whatever else policy denies |
//! | 65499 | `Fallback` | Allow all |
//!
//! The lowest number wins. ACLs that share a priority share an action, because HNS's tie-break is
//! undocumented. AKS's own Blocks (200) come ahead of ours, so `0.0.0.0/0` does not open the wireserver.
//! CNS's default deny (10000) comes behind, so it still holds for a pod that no policy selects.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;

use fairlead_model::address::AddressSet;
use fairlead_model::policy::Direction;
use fairlead_model::ports::PortSet;
use serde::Serialize;

/// Azure NPM removes every ACL whose `Id` starts with `azure-acl`, so a rollback cleans up after us.
pub const ID_PREFIX: &str = "azure-acl.fairlead-";
/// An ACL with no `Id` and one of these priorities is ours too, because Azure CNI strips `Id`s.
pub const BAND: RangeInclusive<u64> = 2900..=2999;
/// The fallback has this priority among initial ACLs. With no `Id` and the usual priority, it could not be
/// told from NPM's base rules, which outlast a takeover.
pub const INITIAL_FALLBACK_PRIORITY: u64 = 65498;

/// Why an ACL exists. The purpose fixes the action and the priority.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Node,
    /// This keeps the wireserver closed where our fallback is what allows egress.
    Wireserver,
    Deny,
    Cidrs,
    Pods,
    Block,
    /// Any ACL turns an endpoint to default deny. This reopens what no policy isolates.
    Fallback,
    /// This does the same in the Windows firewall, which l2bridge networks need.
    HostFallback,
}

impl Purpose {
    pub const ALL: [Self; 8] = [
        Self::Node,
        Self::Wireserver,
        Self::Deny,
        Self::Cidrs,
        Self::Pods,
        Self::Block,
        Self::Fallback,
        Self::HostFallback,
    ];

    pub fn priority(&self) -> Option<u64> {
        match self {
            Self::Node => Some(2900),
            Self::Wireserver => Some(2905),
            Self::Deny => Some(2907),
            Self::Cidrs => Some(2910),
            Self::Pods => Some(2920),
            Self::Block => Some(2999),
            Self::Fallback => Some(65499),
            Self::HostFallback => None,
        }
    }

    pub fn blocks(&self) -> bool {
        self.is_policy_block() || *self == Self::Wireserver
    }

    pub fn is_policy_block(&self) -> bool {
        matches!(self, Self::Deny | Self::Block)
    }

    pub fn is_policy_allow(&self) -> bool {
        matches!(self, Self::Cidrs | Self::Pods)
    }

    pub fn action(&self) -> &'static str {
        if self.blocks() { "Block" } else { "Allow" }
    }

    pub fn rule_type(&self) -> &'static str {
        if *self == Self::HostFallback {
            "Host"
        } else {
            "Switch"
        }
    }

    fn id_part(&self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Wireserver => "wireserver",
            Self::Deny => "deny",
            Self::Cidrs => "cidrs",
            Self::Pods => "pods",
            Self::Block => "block",
            Self::Fallback => "open",
            Self::HostFallback => "host",
        }
    }
}

/// What an ACL matches. `None` is "any"; a set is never empty, which HNS would also take for "any".
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    pub protocol: Option<u8>,
    /// These are destination ports.
    pub ports: Option<PortSet>,
    /// These are the peer's addresses.
    pub addresses: Option<AddressSet>,
}

impl Traffic {
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        fn both<T: Clone>(
            a: Option<&T>,
            b: Option<&T>,
            meet: impl Fn(&T, &T) -> Option<T>,
        ) -> Option<Option<T>> {
            a.zip(b)
                .map_or_else(|| Some(a.or(b).cloned()), |(a, b)| meet(a, b).map(Some))
        }
        Some(Self {
            protocol: both(self.protocol.as_ref(), other.protocol.as_ref(), |a, b| {
                (a == b).then_some(*a)
            })?,
            ports: both(self.ports.as_ref(), other.ports.as_ref(), |a, b| {
                Some(a.intersection(b)).filter(|ports| !ports.is_empty())
            })?,
            addresses: both(self.addresses.as_ref(), other.addresses.as_ref(), |a, b| {
                Some(a.intersection(b)).filter(|addresses| !addresses.is_empty())
            })?,
        })
    }

    pub fn for_any_peer(&self) -> Self {
        Self {
            protocol: self.protocol,
            ports: self.ports.clone(),
            addresses: None,
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.intersection(other).as_ref() == Some(other)
    }
}

/// Two ACLs are equal when they mean the same, however they are spelled.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    pub direction: Direction,
    pub purpose: Purpose,
    pub traffic: Traffic,
}

pub type Acls = BTreeSet<Acl>;

pub(crate) fn has_policy_block(acls: &Acls, direction: Direction) -> bool {
    acls.iter()
        .any(|acl| acl.direction == direction && acl.purpose.is_policy_block())
}

impl Acl {
    pub fn for_all_traffic(direction: Direction, purpose: Purpose) -> Self {
        Self {
            direction,
            purpose,
            traffic: Traffic::default(),
        }
    }

    pub fn with(&self, traffic: Traffic) -> Self {
        Self {
            direction: self.direction,
            purpose: self.purpose.clone(),
            traffic,
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.direction == other.direction
            && self.purpose == other.purpose
            && self.traffic.covers(&other.traffic)
    }

    pub fn settings(&self, id: String) -> Settings {
        let ports = self.traffic.ports.as_ref().map(ToString::to_string);
        // With literal addresses, Local is always the pod and Remote is always the peer. Calico, CNS and
        // AKS all write them so. NPM puts a source in `LocalAddresses` only when it names a SetPolicy.
        let (local_ports, remote_ports) = match self.direction {
            Direction::Ingress => (ports, None),
            Direction::Egress => (None, ports),
        };
        Settings {
            id,
            action: self.purpose.action(),
            direction: direction_name(self.direction),
            protocols: self.traffic.protocol.map(|number| number.to_string()),
            remote_addresses: self.traffic.addresses.as_ref().map(ToString::to_string),
            local_ports,
            remote_ports,
            rule_type: self.purpose.rule_type(),
            priority: self.purpose.priority(),
        }
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.purpose.action(), direction_name(self.direction))?;
        if let Some(protocol) = self.traffic.protocol {
            write!(f, " protocol {protocol}")?;
        }
        if let Some(ports) = &self.traffic.ports {
            write!(f, " ports {ports}")?;
        }
        if let Some(addresses) = &self.traffic.addresses {
            write!(f, " peers {addresses}")?;
        }
        Ok(())
    }
}

pub fn direction_name(direction: Direction) -> &'static str {
    match direction {
        Direction::Ingress => "In",
        Direction::Egress => "Out",
    }
}

/// An entry of an endpoint's `Policies`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Policy {
    pub r#type: &'static str,
    pub settings: Settings,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    pub action: &'static str,
    pub direction: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocols: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_addresses: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_ports: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_ports: Option<String>,
    pub rule_type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u64>,
}

/// Returns the ACLs as HNS takes them, each with an `Id` of its own.
pub fn policies(acls: &BTreeSet<Acl>) -> Vec<Policy> {
    let mut counts = BTreeMap::new();
    acls.iter()
        .map(|acl| {
            let stem = format!(
                "{ID_PREFIX}{}-{}",
                direction_name(acl.direction).to_lowercase(),
                acl.purpose.id_part()
            );
            let count = counts
                .entry(stem.clone())
                .and_modify(|count| *count += 1)
                .or_insert(1);
            Policy {
                r#type: "ACL",
                settings: acl.settings(format!("{stem}-{count}")),
            }
        })
        .collect()
}
