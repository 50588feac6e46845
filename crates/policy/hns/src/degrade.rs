//! Smaller payloads for an HNS that rejects the whole one. HNS does not say what it objects to.
//!
//! Each write can reset a pod's connections, so there are only three [`Step`]s. No step allows what the
//! whole payload blocks: an Allow is only ever narrowed or left out, and a Block is only ever widened.

use std::collections::BTreeSet;

use fairlead_model::address::AddressSet;
use fairlead_model::policy::Direction;
use fairlead_model::ports::{PortSet, Protocol};

use crate::acl::{Acl, Acls, Purpose, Traffic};

/// Something that Azure NPM never asked of HNS, and that some versions may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Feature {
    PortRange,
    Ipv6,
    Sctp,
}

pub(crate) type Features = BTreeSet<Feature>;

impl Feature {
    pub const ALL: [Self; 3] = [Self::PortRange, Self::Ipv6, Self::Sctp];

    pub fn is_used_by(self, acl: &Acl) -> bool {
        let traffic = &acl.traffic;
        match self {
            Self::PortRange => traffic
                .ports
                .iter()
                .flat_map(PortSet::ranges)
                .any(|range| range.len() > 1),
            Self::Ipv6 => traffic
                .addresses
                .iter()
                .flat_map(AddressSet::cidrs)
                .any(|cidr| cidr.addr().is_ipv6()),
            Self::Sctp => traffic.protocol == Some(Protocol::Sctp.number()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Step {
    #[default]
    Everything,
    /// The suspects are the features that a rejected payload used and that the endpoint did not hold.
    Without(Features),
    /// Each direction that has a Block is closed, and no policy's Allow is added.
    ///
    /// So that a rejected change does not cut off a working pod, the node's Allow and the wanted Allows that
    /// are already installed stay. They go only if HNS rejects them too.
    BlocksOnly { keeps_allows: bool },
}

impl Step {
    /// Returns the ACLs to write in place of `wanted`, on an endpoint that holds `installed`.
    pub fn payload(&self, wanted: &Acls, installed: &Acls) -> Acls {
        match self {
            Self::Everything => wanted.clone(),
            Self::Without(suspects) => without_features(wanted, suspects),
            Self::BlocksOnly { keeps_allows } => {
                let mut acls = blocks_only(wanted);
                if *keeps_allows {
                    acls.extend(kept_allows(wanted, installed));
                }
                acls
            }
        }
    }

    /// Returns the step to take once HNS has rejected this one's payload, unless nothing is left to remove.
    pub fn next(&self, wanted: &Acls, installed: &Acls) -> Option<Self> {
        let rejected = self.payload(wanted, installed);
        let is_suspect = |feature: &Feature| {
            let uses_it = |acls: &Acls| acls.iter().any(|acl| feature.is_used_by(acl));
            uses_it(&rejected) && !uses_it(installed)
        };
        let suspects: Features = Feature::ALL.into_iter().filter(is_suspect).collect();
        let keeping_allows = Self::BlocksOnly { keeps_allows: true };
        let last = Self::BlocksOnly { keeps_allows: false };
        let later_steps = match self {
            Self::Everything => vec![Self::Without(suspects), keeping_allows, last],
            Self::Without(earlier) => vec![Self::Without(earlier | &suspects), keeping_allows, last],
            Self::BlocksOnly { .. } => vec![last],
        };
        later_steps
            .into_iter()
            .find(|step| step.payload(wanted, installed) != rejected)
    }
}

/// Leaving out a Block would open the pod, and leaving out the fallback would cut it off.
pub(crate) fn is_optional(acl: &Acl) -> bool {
    !acl.purpose.blocks() && acl.purpose != Purpose::Fallback
}

pub(crate) fn without_features(wanted: &Acls, features: &Features) -> Acls {
    let uses_one = |acl: &Acl| features.iter().any(|feature| feature.is_used_by(acl));
    let mut acls = Acls::new();
    for acl in wanted {
        if !uses_one(acl) {
            acls.insert(acl.clone());
        } else if acl.purpose.blocks() {
            acls.insert(widen(acl, features));
        } else {
            acls.extend(split_port_ranges(acl).into_iter().filter(|part| !uses_one(part)));
        }
    }
    acls
}

/// Replaces each direction's Blocks with one for all traffic, which uses no feature and has no list.
pub(crate) fn blocks_only(wanted: &Acls) -> Acls {
    let required = wanted.iter().filter(|acl| !is_optional(acl));
    required
        .map(|acl| {
            if acl.purpose.is_policy_block() {
                Acl::for_all_traffic(acl.direction, Purpose::Block)
            } else {
                acl.clone()
            }
        })
        .collect()
}

/// Returns the Allows that may be written beside [`blocks_only`]. It leaves out those that rely on a Block
/// ahead of them.
pub(crate) fn self_contained_allows(wanted: &Acls) -> impl Iterator<Item = &Acl> {
    let limited: BTreeSet<Direction> = wanted
        .iter()
        .filter(|acl| acl.purpose == Purpose::Deny)
        .map(|acl| acl.direction)
        .collect();
    wanted.iter().filter(move |acl| {
        is_optional(acl) && !(acl.purpose.is_policy_allow() && limited.contains(&acl.direction))
    })
}

/// Separates an ACL's single ports from its port ranges.
pub(crate) fn split_port_ranges(acl: &Acl) -> Vec<Acl> {
    let Some(ports) = &acl.traffic.ports else {
        return vec![acl.clone()];
    };
    let (singles, ranges): (PortSet, PortSet) = ports.ranges().partition(|range| range.len() == 1);
    [singles, ranges]
        .into_iter()
        .filter(|ports| !ports.is_empty())
        .map(|ports| {
            acl.with(Traffic {
                ports: Some(ports),
                ..acl.traffic.clone()
            })
        })
        .collect()
}

/// Replaces each field of a Block that needs one of `features` with "any".
fn widen(block: &Acl, features: &Features) -> Acl {
    let mut traffic = block.traffic.clone();
    for feature in features.iter().filter(|feature| feature.is_used_by(block)) {
        match feature {
            Feature::PortRange => traffic.ports = None,
            Feature::Ipv6 => traffic.addresses = None,
            Feature::Sctp => {
                traffic.protocol = None;
                traffic.ports = None;
            }
        }
    }
    block.with(traffic)
}

/// Returns what is still wanted of the installed Allows, and the Allows that do not come from a policy.
fn kept_allows(wanted: &Acls, installed: &Acls) -> Acls {
    let allows: Vec<_> = self_contained_allows(wanted).collect();
    let mut kept = Acls::new();
    for acl in installed {
        let alike = allows
            .iter()
            .filter(|allow| allow.direction == acl.direction && allow.purpose == acl.purpose);
        if alike.clone().any(|allow| allow.traffic.covers(&acl.traffic)) {
            kept.insert(acl.clone());
        } else {
            let parts = alike.filter_map(|allow| allow.traffic.intersection(&acl.traffic));
            kept.extend(parts.map(|part| acl.with(part)));
        }
    }
    let base_allows = allows.into_iter().filter(|acl| !acl.purpose.is_policy_allow());
    for acl in without_features(&base_allows.cloned().collect(), &Feature::ALL.into()) {
        if !kept.iter().any(|whole| whole.covers(&acl)) {
            kept.insert(acl);
        }
    }
    kept
}
