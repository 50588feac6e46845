//! The ACLs that Azure CNI creates an endpoint with, so that the pod is filtered from its first packet.
//!
//! A payload that HNS rejects fails the pod's start, while a missing Allow only costs a later write. So a
//! doubtful Allow is left out, and a doubtful Block is widened.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fairlead_model::policy::Direction;
use serde_json::{Value, json};

use crate::acl::{Acl, Acls, INITIAL_FALLBACK_PRIORITY, Purpose};
use crate::degrade::{self, Feature, Step};

/// HNS documents no limit. It takes longer with each ACL, and Azure CNI holds a node-wide lock meanwhile.
pub(crate) const MAX_ACLS: usize = 64;
/// This counts the addresses and ports of all the ACLs.
pub(crate) const MAX_ENTRIES: usize = 8000;
/// A rejection is forgotten this long after an endpoint last had to work around it.
const REJECTION_TTL: Duration = Duration::from_secs(3600);
const MAX_CACHED_ACLS: usize = 256;

/// What HNS has rejected on any endpoint. It outlasts the endpoint, because its replacement will want the
/// same ACLs.
#[derive(Debug, Default)]
pub(crate) struct RejectionCache {
    features: BTreeMap<Feature, Instant>,
    /// These were left out when no feature explained the rejection.
    acls: BTreeMap<Acl, Instant>,
}

impl RejectionCache {
    /// Records that an endpoint has had to take `step`, which leaves out `omitted`.
    pub fn record(&mut self, step: &Step, omitted: &[Acl], now: Instant) {
        match step {
            Step::Everything => {}
            Step::Without(features) => self
                .features
                .extend(features.iter().map(|feature| (*feature, now))),
            Step::BlocksOnly { .. } => {
                for acl in omitted {
                    if self.acls.len() < MAX_CACHED_ACLS || self.acls.contains_key(acl) {
                        self.acls.insert(acl.clone(), now);
                    }
                }
            }
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.features.retain(|_, seen| now < *seen + REJECTION_TTL);
        self.acls.retain(|_, seen| now < *seen + REJECTION_TTL);
    }

    fn has_part_of(&self, acl: &Acl) -> bool {
        self.acls.keys().any(|rejected| acl.covers(rejected))
    }
}

/// Adds the fallback, because the CNI configuration may bring no ACL of its own.
pub(crate) fn with_fallback(mut compiled: Acls) -> Acls {
    for direction in Direction::BOTH {
        compiled.insert(Acl::for_all_traffic(direction, Purpose::Fallback));
        compiled.insert(Acl::for_all_traffic(direction, Purpose::HostFallback));
    }
    compiled
}

/// Returns the Blocks, and then the Allows that fit: the node's first, then those for CIDRs, then those for
/// pods. Blocks that do not fit are replaced with a Block for all traffic.
pub(crate) fn within_limits(wanted: &Acls, rejections: &RejectionCache) -> Acls {
    let wanted = degrade::without_features(wanted, &rejections.features.keys().copied().collect());
    let (mut allows, required): (Vec<_>, Vec<_>) = wanted.iter().partition(|acl| degrade::is_optional(acl));
    let mut acls: Acls = required.into_iter().cloned().collect();
    let mut entries: usize = acls.iter().map(entry_count).sum();
    if acls.len() > MAX_ACLS || entries > MAX_ENTRIES || acls.iter().any(|acl| rejections.has_part_of(acl)) {
        acls = degrade::blocks_only(&wanted);
        entries = 0;
        allows = degrade::self_contained_allows(&wanted).collect();
    }
    allows.retain(|acl| !rejections.has_part_of(acl));
    allows.sort_by_key(|acl| acl.purpose.priority());
    for acl in allows {
        let with_this = entries + entry_count(acl);
        if acls.len() < MAX_ACLS && with_this <= MAX_ENTRIES {
            entries = with_this;
            acls.insert(acl.clone());
        }
    }
    acls
}

/// Returns flat settings objects, with only the fields that Azure CNI keeps.
pub(crate) fn settings(acls: &Acls) -> Vec<Value> {
    let flatten = |acl: &Acl| {
        let mut settings = acl.settings(String::new());
        if acl.purpose == Purpose::Fallback {
            settings.priority = Some(INITIAL_FALLBACK_PRIORITY);
        }
        json!(settings)
    };
    acls.iter().map(flatten).collect()
}

fn entry_count(acl: &Acl) -> usize {
    let ports = acl
        .traffic
        .ports
        .as_ref()
        .map_or(0, |ports| ports.ranges().count());
    let cidrs = acl
        .traffic
        .addresses
        .as_ref()
        .map_or(0, |peers| peers.cidrs().count());
    ports + cidrs
}
