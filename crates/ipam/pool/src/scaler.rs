//! Decides how many addresses to request from Azure, and which to release.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fairlead_model::address::Family;
use fairlead_model::pool_config::{Scaling, Spec};

use crate::Pool;
use crate::blocks::PoolBlock;

/// The most pods that a node can have on AKS.
const MAX_ADDRESSES: u64 = 250;
/// A rollout frees addresses just before it needs them again.
const SCALE_DOWN_DELAY: Duration = Duration::from_secs(5);

/// Azure's scaler settings, clamped to usable values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub batch: u64,
    pub max: u64,
    /// The least and the most addresses to keep free, in percent of a batch.
    min_free_percent: u64,
    max_free_percent: u64,
}

impl Limits {
    /// In an exhausted subnet, every spare address is one that another node lacks.
    pub fn of(scaling: &Scaling, is_exhausted: bool) -> Self {
        let max = u64::try_from(scaling.max_count).ok().filter(|max| *max > 0);
        let max = max.map_or(MAX_ADDRESSES, |max| max.min(MAX_ADDRESSES));
        if is_exhausted {
            return Self {
                batch: 1,
                max,
                min_free_percent: 100,
                max_free_percent: 100,
            };
        }
        let percent = |value: i64| value.unsigned_abs().min(100 * MAX_ADDRESSES);
        let min_free_percent = percent(scaling.request_percent).max(1);
        Self {
            batch: scaling.batch_size.max(1).unsigned_abs().min(max),
            max,
            min_free_percent,
            max_free_percent: percent(scaling.release_percent).max(min_free_percent + 100),
        }
    }

    /// Returns the size in whole batches that leaves enough addresses free.
    pub(crate) fn target(&self, demand: u64) -> u64 {
        let batches = (100 * demand + self.min_free_percent * self.batch).div_ceil(100 * self.batch);
        (batches * self.batch).min(self.max)
    }

    /// The comparison is strict, so that one pod at a boundary does not make the pool flap.
    fn is_surplus(&self, requested: u64, demand: u64) -> bool {
        requested > self.max || 100 * requested.saturating_sub(demand) > self.max_free_percent * self.batch
    }
}

#[derive(Clone, Debug, Default)]
pub struct Scaler {
    /// This is read from the spec only once, because the watch may show a spec that is older than our last
    /// write.
    requested: Option<u64>,
    surplus_since: Option<Instant>,
}

impl Scaler {
    /// Returns the spec that the node should have, or `None` if there is nothing to scale or demand is not
    /// yet known. It marks addresses as pending release, so the allocations must be on disk before the spec
    /// is sent.
    pub fn plan(&mut self, pool: &mut Pool, is_exhausted: bool, now: Instant) -> Option<Spec> {
        let scaling = pool
            .pool_config()?
            .scaling
            .as_ref()
            .filter(|_| pool.waiting_for().is_none())?;
        let limits = Limits::of(scaling, is_exhausted);
        let demand = pool.demand();
        let before = self
            .requested
            .unwrap_or(scaling.spec.requested.max(0).unsigned_abs());
        let target = limits.target(demand);
        let has_surplus = target < before && limits.is_surplus(before, demand);
        if has_surplus {
            self.surplus_since.get_or_insert(now);
        } else {
            self.surplus_since = None;
        }
        let shrinks = self
            .surplus_since
            .take_if(|since| now >= *since + SCALE_DOWN_DELAY)
            .is_some();
        let requested = if shrinks { target } else { before.max(target) };
        self.requested = Some(requested);
        Some(Spec {
            requested: requested.try_into().unwrap_or(i64::MAX),
            not_in_use: pool.keep_at_most(requested),
        })
    }

    /// Returns when the plan may change with no new input.
    pub fn deadline(&self) -> Option<Instant> {
        self.surplus_since.map(|since| since + SCALE_DOWN_DELAY)
    }
}

impl Pool {
    /// Counts the addresses in use, leaked ones too, and one for each pod that has none yet.
    fn demand(&self) -> u64 {
        let in_use = self.in_use();
        let of_family = |family| {
            let entries = self.dynamic(family);
            entries
                .filter(|entry| in_use.contains(entry.block.addresses.start()))
                .count()
        };
        let served: BTreeSet<_> = self
            .allocations
            .owners()
            .filter_map(|owner| owner.pod.as_ref())
            .collect();
        let waiting = (self.pod_ips.iter().flat_map(|pod_ips| pod_ips.iter()))
            .filter(|(pod, reported)| !served.contains(pod) && reported.is_disjoint(&in_use));
        (self.families().into_iter().map(of_family).max().unwrap_or(0) + waiting.count()) as u64
    }

    /// Marks the surplus as pending release, and returns the names that Azure may take. A mark lasts until
    /// its address leaves the pool. An address that is in use is never listed, whoever marked it.
    fn keep_at_most(&mut self, most: u64) -> BTreeSet<String> {
        let in_use = self.in_use();
        let is_unused = |entry: &&PoolBlock| !in_use.contains(entry.block.addresses.start());
        let marked = self
            .blocks
            .entries()
            .filter(|entry| self.is_pending_release(entry));
        let mut marked: Vec<_> = marked.collect();
        for family in self.families() {
            let kept = || {
                self.dynamic(family)
                    .filter(|entry| !self.is_pending_release(entry))
            };
            let surplus = kept()
                .count()
                .saturating_sub(usize::try_from(most).unwrap_or(usize::MAX));
            let free: Vec<_> = self
                .free(family, &in_use)
                .take(2 * MAX_ADDRESSES as usize)
                .collect();
            let least_recently_used = free
                .into_iter()
                .filter_map(|address| self.blocks.containing(address));
            let pending = kept().filter(|entry| !entry.is_programmed).filter(is_unused);
            marked.extend(
                pending
                    .chain(least_recently_used)
                    .filter(|entry| entry.block.name.is_some())
                    .take(surplus),
            );
        }
        let name = |entry: &PoolBlock| entry.block.name.clone();
        let listed = marked
            .iter()
            .copied()
            .filter(is_unused)
            .filter_map(name)
            .collect();
        self.allocations.pending_release = marked.into_iter().filter_map(name).collect();
        listed
    }

    fn dynamic(&self, family: Family) -> impl Iterator<Item = &PoolBlock> {
        self.blocks
            .entries()
            .filter(move |entry| entry.block.name.is_some() && entry.family() == family)
    }
}
