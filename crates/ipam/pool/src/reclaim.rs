//! Garbage collection of the allocations whose sandboxes ended without a release.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::lease::{Owner, Sandbox};
use fairlead_model::pod::{Liveness, Pod};

use crate::pool::{PodIps, pod_ips_of};
use crate::{IpsInUse, Pool};

/// The pool's questions to the record of sandboxes, which has already been told of the scan.
pub trait LivenessCheck {
    fn liveness(&self, sandbox: &Sandbox) -> Liveness;
    /// Returns the host links on which the sandbox's addresses have ever been seen.
    fn links(&self, sandbox: &Sandbox) -> BTreeSet<u32>;
}

impl Pool {
    /// Records a scan of the node, and frees the allocations that two scans in a row show to be gone. One
    /// scan is not enough, because an allocation can be newer than the scan.
    pub fn observe(
        &mut self,
        mut ips_in_use: IpsInUse,
        check: &impl LivenessCheck,
        now: Instant,
    ) -> Vec<Owner> {
        let mut present = BTreeSet::new();
        let mut gone = BTreeSet::new();
        for owner in self.allocations.owners() {
            let is_seen = owner
                .addresses
                .iter()
                .any(|address| ips_in_use.contains_key(address));
            let liveness = if is_seen {
                Liveness::Alive
            } else {
                check.liveness(&owner.sandbox)
            };
            match liveness {
                Liveness::Alive => _ = present.insert(owner.sandbox.id().to_owned()),
                Liveness::Gone => _ = gone.insert(owner.sandbox.clone()),
                Liveness::Unknown => {}
            }
        }
        // A pod with NET_ADMIN can give itself any address, and must not empty the pool that way.
        let known: BTreeSet<_> = self
            .allocations
            .owners()
            .flat_map(|owner| check.links(&owner.sandbox))
            .collect();
        let held: BTreeSet<_> = self
            .allocations
            .owners()
            .flat_map(|owner| &owner.addresses)
            .collect();
        ips_in_use.retain(|address, links| {
            held.contains(address) || links.is_empty() || !links.iter().all(|link| known.contains(link))
        });
        let earlier = std::mem::take(&mut self.absent);
        // A sandbox's second interface may be of a kind that the node cannot see.
        let absent = (self.allocations.owners().map(|owner| &owner.sandbox))
            .filter(|sandbox| !present.contains(sandbox.id()))
            .map(|sandbox| (sandbox.clone(), earlier.get(sandbox).copied().unwrap_or(now)));
        self.absent = absent.collect();
        self.update_ips_in_use(|pool| pool.ips_in_use = Some(Arc::new(ips_in_use)));
        gone.retain(|sandbox| earlier.contains_key(sandbox) && self.absent.contains_key(sandbox));
        self.allocations.reclaim(&gone)
    }

    /// Discards the scan after another program has served the node. Nothing is allocated before the next
    /// scan.
    pub fn forget_scan(&mut self) {
        self.ips_in_use = None;
        self.forget_absences();
    }

    /// Restarts every grace period. After a gap in the scans, nobody knows how long a sandbox has been
    /// absent.
    pub fn forget_absences(&mut self) {
        self.absent.clear();
    }

    /// Whether [`Self::reclaim_abandoned`] would end any owner, if the pods are as last given.
    pub fn has_abandoned(&self, grace: Duration, now: Instant) -> bool {
        self.pod_ips
            .as_ref()
            .is_some_and(|pod_ips| self.abandoned(pod_ips, grace, now).next().is_some())
    }

    /// Frees the allocations that the node has not shown for `grace` and that belong to no Pod. Neither fact
    /// is proof alone. `pods` must be fresh from the API server, because a watch can lag silently.
    pub fn reclaim_abandoned(&mut self, pods: &[Pod], grace: Duration, now: Instant) -> Vec<Owner> {
        let pod_ips = pod_ips_of(pods);
        let abandoned: BTreeSet<_> = self
            .abandoned(&pod_ips, grace, now)
            .map(|owner| owner.sandbox.clone())
            .collect();
        self.allocations.reclaim(&abandoned)
    }

    /// Returns the addresses that will be reclaimed unless their sandboxes reappear.
    pub(crate) fn leaked(&self) -> impl Iterator<Item = IpAddr> {
        let owners = self
            .pod_ips
            .iter()
            .flat_map(|pod_ips| self.unaccounted_for(pod_ips));
        owners.flat_map(|(owner, _)| owner.addresses.iter().copied())
    }

    fn abandoned<'a>(
        &'a self,
        pod_ips: &'a PodIps,
        grace: Duration,
        now: Instant,
    ) -> impl Iterator<Item = &'a Owner> {
        self.unaccounted_for(pod_ips)
            .filter(move |(_, since)| now >= *since + grace)
            .map(|(owner, _)| owner)
    }

    fn unaccounted_for<'a>(&'a self, pod_ips: &'a PodIps) -> impl Iterator<Item = (&'a Owner, Instant)> {
        let absent = self
            .allocations
            .owners()
            .filter_map(|owner| Some((owner, *self.absent.get(&owner.sandbox)?)));
        absent.filter(|(owner, _)| !self.belongs_to_pod(owner, pod_ips))
    }

    /// An allocation is kept while a Pod's status lists its IP address. So is the Pod's newest allocation,
    /// whose sandbox may be slow to start.
    fn belongs_to_pod(&self, owner: &Owner, pod_ips: &PodIps) -> bool {
        // A sandbox outside Kubernetes has no Pod that could list it.
        let Some(pod) = &owner.pod else { return true };
        let Some(reported) = pod_ips.get(pod) else {
            return false;
        };
        let of_pod = || self.allocations.owners().filter(|other| other.pod == owner.pod);
        let current = of_pod()
            .filter(|other| !other.addresses.is_disjoint(reported))
            .chain(of_pod().last());
        current
            .into_iter()
            .any(|other| other.sandbox.id() == owner.sandbox.id())
    }
}
