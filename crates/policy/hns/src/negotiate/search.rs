//! One search for the parts of a payload that HNS takes.
//!
//! It starts from the Blocks and whatever wanted Allows the endpoint already has, and falls back to
//! what is accepted after every rejection. The rest is offered kind by kind, the node's Allow first,
//! and a rejected offer in halves, down to single addresses and ports.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Substitute;
use super::split::{Features, by_features, features, halves};
use crate::acl::{Acl, Acls, Purpose};

/// Each offer is a write, which may be slow and may reset connections.
const MAX_OFFERS: usize = 64;

#[derive(Debug)]
pub(super) struct Search {
    /// As at the start. Starting again at each change would never end on a busy node.
    wanted: Acls,
    accepted: Acls,
    /// Offered on top of `accepted`; empty while falling back.
    offer: Vec<Acl>,
    queue: VecDeque<Vec<Acl>>,
    refused: Vec<Acl>,
    /// The features of rejected offers.
    suspects: BTreeSet<Features>,
    offers_left: usize,
}

impl Search {
    pub fn new(wanted: &Acls, held: &Acls, candidates: &Acls, refused: Vec<Acl>) -> Self {
        let accepted = within(wanted, held);
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for acl in candidates.difference(&accepted).flat_map(by_features) {
            let kind = (acl.purpose != Purpose::Node, features(&acl), acl.traffic.protocol);
            kinds.entry(kind).or_default().push(acl);
        }
        Self {
            wanted: wanted.clone(),
            accepted,
            offer: Vec::new(),
            queue: kinds.into_values().collect(),
            refused,
            suspects: BTreeSet::new(),
            offers_left: MAX_OFFERS,
        }
    }

    pub fn proposal(&mut self, wanted_now: &Acls) -> Acls {
        // An offer that is no longer wanted would pass for accepted without reaching HNS.
        if !within(wanted_now, &self.offer).iter().any(is_negotiable) {
            self.refused.append(&mut self.offer);
        }
        within(wanted_now, self.accepted.iter().chain(&self.offer))
    }

    pub fn is_offering(&self) -> bool {
        !self.offer.is_empty()
    }

    /// HNS holds the last proposal. Returns whether there is more to offer.
    pub fn advance(&mut self) -> bool {
        for acl in std::mem::take(&mut self.offer) {
            self.accepted.retain(|earlier| !acl.covers(earlier));
            self.accepted.insert(acl);
        }
        while self.offers_left > 0
            && let Some(mut offer) = self.queue.pop_front()
        {
            offer.retain(|acl| !self.accepted.iter().any(|have| have.covers(acl)));
            if !offer.is_empty() {
                (self.offer, self.offers_left) = (offer, self.offers_left - 1);
                return true;
            }
        }
        false
    }

    /// Its halves go to the back, so that one hopeless ACL does not use up the offers.
    pub fn withdraw_offer(&mut self) {
        let mut rejected = std::mem::take(&mut self.offer);
        self.suspects
            .extend(rejected.iter().map(features).filter(|set| !set.is_empty()));
        if let [acl] = &rejected[..] {
            match halves(&acl.traffic) {
                Some(halves) => self.queue.extend(halves.map(|half| vec![acl.with(half)])),
                None => self.refused.append(&mut rejected),
            }
        } else {
            let second = rejected.split_off(rejected.len() / 2);
            self.queue.extend([rejected, second]);
        }
    }

    /// A suspect is cleared if HNS took any part of an ACL that has it.
    pub fn refused_features(&self) -> impl Iterator<Item = Features> {
        let is_partly_accepted = |acl: &Acl| self.accepted.iter().any(|part| acl.covers(part));
        let parts = self.wanted.iter().flat_map(by_features);
        let proven: BTreeSet<_> = parts
            .filter(is_partly_accepted)
            .map(|acl| features(&acl))
            .collect();
        self.suspects
            .iter()
            .filter(move |suspect| !proven.iter().any(|set| suspect.is_subset(set)))
            .cloned()
    }

    pub fn substitutes(&self) -> BTreeMap<Acl, Substitute> {
        let refused = || self.refused.iter().chain(self.queue.iter().flatten());
        let substitute = |whole: &Acl| Substitute {
            accepted: self
                .accepted
                .iter()
                .filter(|part| whole.covers(part))
                .cloned()
                .collect(),
            refused: refused().filter(|part| whole.covers(part)).cloned().collect(),
        };
        self.wanted
            .difference(&self.accepted)
            .map(|acl| (acl.clone(), substitute(acl)))
            .collect()
    }
}

/// Leaving out a Block would open the pod, and leaving out the fallback would cut it off.
pub(crate) fn is_negotiable(acl: &Acl) -> bool {
    !matches!(
        acl.purpose,
        Purpose::Block | Purpose::Wireserver | Purpose::Fallback
    )
}

/// What is not negotiable in `wanted`, and as much of `acls` as it allows.
fn within<'a>(wanted: &Acls, acls: impl IntoIterator<Item = &'a Acl>) -> Acls {
    let mut kept: Acls = wanted.iter().filter(|acl| !is_negotiable(acl)).cloned().collect();
    for acl in acls {
        if wanted.contains(acl) || wanted.iter().any(|whole| whole.covers(acl)) {
            kept.insert(acl.clone());
            continue;
        }
        let alike = wanted
            .iter()
            .filter(|other| other.direction == acl.direction && other.purpose == acl.purpose);
        kept.extend(
            alike
                .filter_map(|other| other.traffic.intersection(&acl.traffic))
                .map(|part| acl.with(part)),
        );
    }
    kept
}
