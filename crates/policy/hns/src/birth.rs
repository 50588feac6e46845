//! The ACLs that an endpoint is created with, in the form that Azure CNI passes on.
//!
//! A payload that HNS refuses fails the pod's start, while a missing Allow only costs a write. So
//! whatever is in doubt is left out, and the Blocks never are.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fairlead_model::policy::Direction;
use serde_json::{Value, json};

use crate::acl::{Acl, Acls, BIRTH_FALLBACK_PRIORITY, Purpose, Traffic};
use crate::negotiate::{Features, Negotiator, by_features, features, is_negotiable};

/// HNS documents no limit, but takes longer with each ACL, and Azure CNI holds a lock for the whole
/// node meanwhile.
pub(crate) const MAX_ACLS: usize = 64;
/// Addresses and ports, over all the ACLs.
pub(crate) const MAX_ENTRIES: usize = 8000;
/// From when an endpoint last bore a refusal out.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
const MAX_REMEMBERED: usize = 256;

/// What HNS has refused on any endpoint. It outlasts the endpoint, whose successor will want the same.
#[derive(Debug, Default)]
pub(crate) struct Refused {
    features: BTreeMap<Features, Instant>,
    /// Those that no feature explains.
    acls: BTreeMap<Acl, Instant>,
}

impl Refused {
    pub fn learn(&mut self, negotiator: &Negotiator, now: Instant) {
        self.features
            .extend(negotiator.refused_features().map(|set| (set.clone(), now)));
        for acl in negotiator.refused() {
            let has_room = self.acls.len() < MAX_REMEMBERED || self.acls.contains_key(acl);
            if has_room && !self.has_feature_of(acl) {
                self.acls.insert(acl.clone(), now);
            }
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.features.retain(|_, seen| now < *seen + REMEMBERED_FOR);
        self.acls.retain(|_, seen| now < *seen + REMEMBERED_FOR);
    }

    fn has_feature_of(&self, acl: &Acl) -> bool {
        self.features.keys().any(|set| set.is_subset(&features(acl)))
    }

    fn acceptable_parts(&self, acl: &Acl) -> Vec<Acl> {
        let mut parts = if self.has_feature_of(acl) {
            by_features(acl)
        } else {
            vec![acl.clone()]
        };
        parts.retain(|part| !self.has_feature_of(part) && !self.acls.keys().any(|bad| part.covers(bad)));
        parts
    }
}

/// `compiled` with the fallback, since the CNI configuration may add no ACL of its own.
pub(crate) fn wanted(mut compiled: Acls) -> Acls {
    for direction in Direction::BOTH {
        let fallback = [Purpose::Fallback, Purpose::HostFallback];
        compiled.extend(fallback.map(|purpose| Acl::for_all_traffic(direction, purpose)));
    }
    compiled
}

/// What isolates the pod, and leaves its other direction as it was.
pub(crate) fn essentials(wanted: &Acls) -> Acls {
    wanted.iter().filter(|acl| !is_negotiable(acl)).cloned().collect()
}

/// The essentials, and the Allows that fit: the node's first, then those for CIDRs, then for pods.
pub(crate) fn within_limits(wanted: &Acls, refused: &Refused) -> Acls {
    let mut allows: Vec<_> = wanted
        .iter()
        .filter(|acl| is_negotiable(acl))
        .flat_map(|acl| refused.acceptable_parts(acl))
        .collect();
    allows.sort_by_key(|acl| acl.purpose.priority());
    let (mut acls, mut room) = (essentials(wanted), MAX_ENTRIES);
    for acl in allows {
        if let Some(left) = room
            .checked_sub(entries(&acl.traffic))
            .filter(|_| acls.len() < MAX_ACLS)
        {
            room = left;
            acls.insert(acl);
        }
    }
    acls
}

/// Flat settings objects, with only the fields that Azure CNI keeps.
pub(crate) fn settings(acls: &Acls) -> Vec<Value> {
    let flat = |acl: &Acl| {
        let mut settings = acl.settings(String::new());
        if acl.purpose == Purpose::Fallback {
            settings.priority = Some(BIRTH_FALLBACK_PRIORITY);
        }
        json!(settings)
    };
    // With no `Id`, two selectors that have the same members give the same ACL.
    acls.iter()
        .map(Acl::untagged)
        .collect::<Acls>()
        .iter()
        .map(flat)
        .collect()
}

fn entries(Traffic { ports, addresses, .. }: &Traffic) -> usize {
    ports.as_ref().map_or(0, |ports| ports.ranges().count())
        + addresses
            .as_ref()
            .map_or(0, |addresses| addresses.cidrs().count())
}
