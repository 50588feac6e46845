//! Finding the owners whose sandboxes went without a release.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::lease::Owner;
use fairlead_model::pod::Pod;

use crate::pool::{Reports, reports_of};
use crate::{Holding, Pool, Sightings};

/// What the node shows of a sandbox, apart from its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has a link or a namespace left. Some runtimes take the address off the link.
    Present,
    /// It had some, and they are gone.
    Gone,
    Unknown,
}

pub trait Witness {
    fn presence(&self, holding: &Holding) -> Presence;
}

impl Pool {
    /// Takes in a survey, and ends the owners that two surveys in a row show to be gone. One would do, but for an
    /// owner that is newer than the survey.
    pub fn observe(&mut self, mut sightings: Sightings, witness: &impl Witness, now: Instant) -> Vec<Owner> {
        let (mut present, mut gone) = (BTreeSet::new(), BTreeSet::new());
        for holding in &mut self.ledger.holdings {
            let seen: Vec<_> = holding
                .owner
                .addresses
                .iter()
                .filter_map(|address| sightings.get(address))
                .collect();
            holding.links.extend(seen.iter().copied().flatten());
            match if seen.is_empty() {
                witness.presence(holding)
            } else {
                Presence::Present
            } {
                Presence::Present => _ = present.insert(holding.owner.sandbox.id().to_owned()),
                Presence::Gone => _ = gone.insert(holding.owner.sandbox.clone()),
                Presence::Unknown => {}
            }
        }
        // A pod with NET_ADMIN can give itself any address, and must not empty the pool that way.
        let known: BTreeSet<_> = self
            .ledger
            .holdings
            .iter()
            .flat_map(|holding| &holding.links)
            .collect();
        let held: BTreeSet<_> = self.ledger.owners().flat_map(|owner| &owner.addresses).collect();
        sightings.retain(|address, links| {
            held.contains(address) || links.is_empty() || !links.iter().all(|link| known.contains(link))
        });
        let earlier = std::mem::take(&mut self.absent);
        // A sandbox's second interface may be of a kind that the node cannot see.
        let absent = (self.ledger.owners().map(|owner| &owner.sandbox))
            .filter(|sandbox| !present.contains(sandbox.id()))
            .map(|sandbox| (sandbox.clone(), earlier.get(sandbox).copied().unwrap_or(now)));
        self.absent = absent.collect();
        self.change_evidence(|pool| pool.sightings = Some(Arc::new(sightings)));
        gone.retain(|sandbox| earlier.contains_key(sandbox) && self.absent.contains_key(sandbox));
        self.ledger.reclaim(&gone)
    }

    /// For when another program has had the node. Nothing is handed out before the next survey.
    pub fn forget_survey(&mut self) {
        self.sightings = None;
        self.forget_absences();
    }

    /// After a gap in the surveys, nothing is known of how long an owner has been away.
    pub fn forget_absences(&mut self) {
        self.absent.clear();
    }

    /// Whether [`Self::reclaim_abandoned`] would end any owner, if the pods are as last given.
    pub fn has_abandoned(&self, grace: Duration, now: Instant) -> bool {
        self.reports
            .as_ref()
            .is_some_and(|reports| self.abandoned(reports, grace, now).next().is_some())
    }

    /// Ends the owners of which the node has shown nothing for `grace`, and which no Pod speaks for. Neither
    /// is proof alone. `pods` must be fresh from the API server, since a watch can be behind without a sign.
    pub fn reclaim_abandoned(&mut self, pods: &[Pod], grace: Duration, now: Instant) -> Vec<Owner> {
        let reports = reports_of(pods);
        let abandoned: BTreeSet<_> = self
            .abandoned(&reports, grace, now)
            .map(|owner| owner.sandbox.clone())
            .collect();
        self.ledger.reclaim(&abandoned)
    }

    /// The addresses that will be reclaimed unless a sign of life comes.
    pub(crate) fn leaked(&self) -> impl Iterator<Item = IpAddr> {
        let owners = self
            .reports
            .iter()
            .flat_map(|reports| self.unaccounted_for(reports));
        owners.flat_map(|(owner, _)| owner.addresses.iter().copied())
    }

    fn abandoned<'a>(
        &'a self,
        reports: &'a Reports,
        grace: Duration,
        now: Instant,
    ) -> impl Iterator<Item = &'a Owner> {
        self.unaccounted_for(reports)
            .filter(move |(_, since)| now >= *since + grace)
            .map(|(owner, _)| owner)
    }

    fn unaccounted_for<'a>(&'a self, reports: &'a Reports) -> impl Iterator<Item = (&'a Owner, Instant)> {
        let absent = self
            .ledger
            .owners()
            .filter_map(|owner| Some((owner, *self.absent.get(&owner.sandbox)?)));
        absent.filter(|(owner, _)| !self.is_spoken_for(owner, reports))
    }

    /// A Pod speaks for the sandbox whose address it shows, and for its newest, which may be slow to start.
    fn is_spoken_for(&self, owner: &Owner, reports: &Reports) -> bool {
        // Outside Kubernetes, no Pod could.
        let Some(pod) = &owner.pod else { return true };
        let Some(shown) = reports.get(pod) else {
            return false;
        };
        let of_pod = || self.ledger.owners().filter(|other| other.pod == owner.pod);
        let current = of_pod()
            .filter(|other| !other.addresses.is_disjoint(shown))
            .chain(of_pod().last());
        current
            .into_iter()
            .any(|other| other.sandbox.id() == owner.sandbox.id())
    }
}
