//! The addresses that each pod has learned from DNS answers, for rules with `domainNames`. Nothing here does
//! I/O or reads a clock.
//!
//! The caller holds each packet that a trusted resolver sends to a pod, hands it to [`Cache::observe`], writes
//! the resulting [`Changes`] to the dataplane, and then releases the packet. Deciding which resolvers to trust
//! is the caller's job. Pods choose what they look up, so all that is kept for a pod is bounded.

mod answer;
mod cache;
mod learned;
mod lookups;
mod packet;
mod pod;
mod rate_limit;
mod saved;
mod tcp;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::domain::DomainPattern;

pub use cache::Cache;
pub use saved::Saved;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// How long an address stays allowed after its TTL, since clients cache answers for longer than they should.
    pub grace: Duration,
    /// The most pairs of a pattern and an address for one pod. Past it, the pod loses its earliest deadline.
    pub max_per_pod: usize,
    /// The most for all pods together. Past it, the pod that has the most loses its earliest deadline.
    pub max_per_node: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            grace: Duration::from_secs(60),
            max_per_pod: 10_000,
            max_per_node: 100_000,
        }
    }
}

/// A local pod, and the patterns in its egress rules. No two pods share an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub addresses: BTreeSet<IpAddr>,
    pub patterns: BTreeSet<DomainPattern>,
}

/// States that `address` matches `pattern` for packets from `pod`. Both addresses are of one family.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub pod: IpAddr,
    pub pattern: DomainPattern,
    pub address: IpAddr,
}

/// What to write to the dataplane, deletions first. No element is in both lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub delete: Vec<Element>,
    pub add: Vec<Element>,
}

/// All but `addresses` are counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The pairs of a pattern and an address that are held now, for all pods.
    pub addresses: usize,
    /// DNS messages that were parsed.
    pub answers: u64,
    /// DNS messages that could not be parsed.
    pub malformed: u64,
    /// DNS messages that were not read, because their pod was over its rate limit.
    pub throttled: u64,
    /// Addresses that were removed before their deadline, or never added, to stay within a budget.
    pub evicted: u64,
    /// TCP connections that were no longer followed, to stay within a budget.
    pub streams_dropped: u64,
    /// TCP segments with data, of connections that are not followed.
    pub untracked_segments: u64,
}
