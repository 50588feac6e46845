//! Finding out how much of a rejected payload HNS will take, since it does not say what it objects to.
//!
//! A [`Search`] finds out, and the [`Negotiator`] applies its findings to later payloads.

mod search;
mod split;

use std::collections::{BTreeMap, BTreeSet};

use self::search::Search;
pub(crate) use self::search::is_negotiable;
pub(crate) use self::split::{Features, by_features, features};
use crate::acl::{Acl, Acls};

#[derive(Debug, Default)]
pub(crate) struct Negotiator {
    /// What the last proposal was made for.
    wanted: Acls,
    substitutes: BTreeMap<Acl, Substitute>,
    /// These outlive the ACLs that they were found in, whose members keep changing.
    refused_features: BTreeSet<Features>,
    findings_are_outdated: bool,
    search: Option<Search>,
}

/// What HNS takes of an ACL that it would not take whole.
#[derive(Debug)]
struct Substitute {
    accepted: Vec<Acl>,
    refused: Vec<Acl>,
}

/// HNS rejected a payload that had nothing left to take out.
#[derive(Debug)]
pub(crate) struct Deadlock;

impl Negotiator {
    /// The ACLs to write next. They have every wanted Block, and allow nothing that is not wanted.
    pub fn proposal(&mut self, wanted: &Acls) -> Acls {
        self.wanted.clone_from(wanted);
        if let Some(search) = &mut self.search {
            return search.proposal(wanted);
        }
        if std::mem::take(&mut self.findings_are_outdated) {
            self.substitutes.clear();
            self.refused_features.clear();
        }
        self.all_but_the_refused()
    }

    /// Proposes the whole payload again, once any search has ended: one that is cut short finds nothing.
    pub fn reconsider(&mut self) {
        self.findings_are_outdated = true;
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    /// Whether the last proposal held only Blocks and what HNS has taken before.
    pub fn is_falling_back(&self) -> bool {
        self.search.as_ref().is_some_and(|search| !search.is_offering())
    }

    pub fn has_findings(&self) -> bool {
        !self.substitutes.is_empty() || !self.refused_features.is_empty()
    }

    pub fn refused(&self) -> impl Iterator<Item = &Acl> {
        self.substitutes
            .values()
            .flat_map(|substitute| &substitute.refused)
    }

    pub fn refused_features(&self) -> impl Iterator<Item = &Features> {
        self.refused_features.iter()
    }

    /// HNS holds the last proposal.
    pub fn accepted(&mut self) {
        let Some(search) = self.search.take_if(|search| !search.advance()) else {
            return;
        };
        self.refused_features.extend(search.refused_features());
        self.substitutes = search.substitutes();
    }

    /// HNS rejected the last proposal, made when the endpoint held `held`.
    pub fn rejected(&mut self, held: &Acls) -> Result<(), Deadlock> {
        match &mut self.search {
            None => self.start_search(held),
            Some(search) if search.is_offering() => search.withdraw_offer(),
            Some(search) => {
                if !search.proposal(&self.wanted).iter().any(is_negotiable) {
                    self.start_search(held);
                    return Err(Deadlock);
                }
                self.start_search(&Acls::new());
            }
        }
        Ok(())
    }

    fn start_search(&mut self, held: &Acls) {
        let candidates = self.all_but_the_refused();
        self.search = Some(Search::new(
            &self.wanted,
            held,
            &candidates,
            self.refused().cloned().collect(),
        ));
    }

    fn all_but_the_refused(&mut self) -> Acls {
        self.substitutes.retain(|acl, _| self.wanted.contains(acl));
        let is_refused = |acl: &Acl| {
            self.refused_features
                .iter()
                .any(|set| set.is_subset(&features(acl)))
        };
        for acl in self.wanted.iter().filter(|acl| is_refused(acl)) {
            self.substitutes.entry(acl.clone()).or_insert_with(|| {
                let (refused, accepted) = by_features(acl).into_iter().partition(is_refused);
                Substitute { accepted, refused }
            });
        }
        let parts = |acl| {
            self.substitutes
                .get(acl)
                .map_or(std::slice::from_ref(acl), |found| &found.accepted)
        };
        self.wanted.iter().flat_map(parts).cloned().collect()
    }
}
