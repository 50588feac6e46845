//! What a test can make go wrong, and its choices where real HNS is undocumented.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::acl::{Acl, Address, SCTP};
use crate::call::{Call, Verb};

/// An effect on every call that matches, for as long as the fault is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    /// `None` is every verb but `Close`, which is never made to fail.
    pub verb: Option<Verb>,
    /// `None` is every endpoint and network.
    pub id: Option<String>,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Delay(Duration),
    /// The call goes on only once the fault is lifted.
    Hang,
    Fail(u32),
    /// The call does nothing and returns success, beside an error record with this code.
    FailInRecordOnly(u32),
    /// The call takes effect, and reports this failure all the same.
    FailAfterActing(u32),
    /// The endpoint is deleted just before the call reaches it.
    Vanish,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Behaviour {
    /// `Update` also drops the policies of other types that the request leaves out.
    pub update_replaces_all_types: bool,
    /// A rejected `Update` has already removed the old ACLs. Nothing promises that it is atomic.
    pub rejection_clears_acls: bool,
    pub rejects: Vec<Feature>,
    pub replies: Vec<Quirk>,
    /// `Update` keeps the old ACLs, as `Add` does.
    pub update_appends: bool,
    /// A policy of another type that an `Update` resends is then held twice.
    pub update_repeats_other_types: bool,
    pub update_without_acl: EmptyUpdate,
    /// An ACL is stored whatever its syntax.
    pub takes_any_acl: bool,
    pub unattached_takes_no_write: bool,
    /// An endpoint on a private network cannot be created with policies.
    pub private_takes_no_policy: bool,
    /// A new endpoint gets its subnet's first free address, whichever it asks for.
    pub picks_addresses: bool,
    pub filters: Filters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum EmptyUpdate {
    #[default]
    Misuse,
    ClearsAcls,
    Ignored,
}

/// What an enumeration makes of its filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filters {
    /// A second key is misuse: nobody is known to combine them.
    #[default]
    OneKey,
    AllKeys,
    Ignored,
    /// A filter on `State` matches nothing.
    BlindToState,
}

/// Something valid that this node's HNS refuses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Feature {
    Sctp,
    Ipv6,
    PortRanges,
    /// A list entry that starts at this address.
    Address(IpAddr),
    MoreAclsThan(usize),
}

/// A way in which replies differ from what was written. What is stored does not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quirk {
    /// Policies, and the items in their lists, come back in reverse.
    Reordered,
    DefaultsFilled,
    /// Every key has another case, and GUIDs are in capitals.
    OtherCase,
    HostPrefixDropped,
    FlagsByName,
    NoState,
    /// IPv4 prefixes come back as netmasks: it stands for any spelling that the caller cannot foresee.
    Netmasks,
}

impl Fault {
    pub fn everywhere(effect: Effect) -> Self {
        Self {
            verb: None,
            id: None,
            effect,
        }
    }

    pub fn on_all(verb: Verb, effect: Effect) -> Self {
        Self {
            verb: Some(verb),
            id: None,
            effect,
        }
    }

    pub fn on(verb: Verb, id: &str, effect: Effect) -> Self {
        Self {
            verb: Some(verb),
            id: Some(id.to_owned()),
            effect,
        }
    }
}

pub(crate) fn effects_on<'a>(faults: &'a [Fault], call: &'a Call) -> impl Iterator<Item = Effect> + 'a {
    faults
        .iter()
        .filter(|_| call.verb != Verb::Close)
        .filter(|fault| fault.verb.is_none_or(|verb| verb == call.verb))
        .filter(|fault| fault.id.is_none() || fault.id == call.id)
        .map(|fault| fault.effect)
}

impl Feature {
    pub(crate) fn is_used_by(self, acls: &[Acl]) -> bool {
        let mut cidrs = acls.iter().flat_map(Acl::addresses).filter_map(Address::cidr);
        match self {
            Self::Sctp => acls.iter().any(|acl| acl.protocol == Some(SCTP)),
            Self::Ipv6 => cidrs.any(|cidr| cidr.addr().is_ipv6()),
            Self::PortRanges => acls
                .iter()
                .flat_map(Acl::ports)
                .any(|ports| ports.start() != ports.end()),
            Self::Address(address) => cidrs.any(|cidr| cidr.addr() == address),
            Self::MoreAclsThan(most) => acls.len() > most,
        }
    }
}
