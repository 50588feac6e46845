//! The limits on what one namespace's policies may cost a node.
//!
//! A namespace's policies are ranked by size, the smallest first, and then by name. For each limit, their costs
//! are added up in that order, and the policies from the first that does not fit are refused. A refused policy
//! isolates its pods and allows nothing. Costs are those of the whole cluster, so every node refuses the same
//! policies, and so do the offline commands.

mod admission;
mod distinct_pods;
mod peer_count;
mod size;

use std::fmt;
use std::sync::{Arc, OnceLock};

use fairlead_model::labels::{Labels, Selector};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, MAX_ENTRIES, PodQuery};
use fairlead_model::{ObjectName, Uid};

pub(super) use self::admission::Admissions;
pub use self::admission::refused_policies;
pub(super) use self::size::Size;
use super::compile::CompiledPolicy;
use super::label_index::QueryIndex;
use super::pods::Pods;

const MAX_RULES: usize = 5_000;
const MAX_RULES_OF_ALL_PODS: usize = 50_000;
const MAX_ENTRIES_OF_ALL_PODS: usize = 2_000_000;
const MAX_PEERS: usize = 1_000_000;
/// However large the cluster grows, this many selectors may each match all of it.
const MIN_CLUSTER_WIDE_SELECTORS: usize = 20;

fn max_peers(pods: &Pods) -> usize {
    MAX_PEERS.max(MIN_CLUSTER_WIDE_SELECTORS * pods.count())
}

/// It prints as the reason for a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    Entries,
    Rules,
    EntriesOfAllPods,
    RulesOfAllPods,
    Peers,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ENTRIES: &str = "rules, ports, CIDRs and label values";
        const SUMMED: &str = "summed over its distinct pods";
        f.write_str("it takes its namespace past the limit of ")?;
        match self {
            Self::Entries => write!(f, "{MAX_ENTRIES} {ENTRIES}"),
            Self::Rules => write!(f, "{MAX_RULES} rules, each counted once for each peer selector"),
            Self::EntriesOfAllPods => write!(f, "{MAX_ENTRIES_OF_ALL_PODS} {ENTRIES}, {SUMMED}"),
            Self::RulesOfAllPods => write!(f, "{MAX_RULES_OF_ALL_PODS} rules, {SUMMED}"),
            Self::Peers => write!(f, "{MAX_PEERS} pods, summed over its peer selectors"),
        }
    }
}

/// A policy that isolates its pods and allows nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub policy: ObjectName,
    pub uid: Uid,
    pub limit: Limit,
}

/// The policies that select a pod.
#[derive(Debug, Default)]
pub(super) struct Selecting {
    /// Those that are not refused, in order of name.
    pub admitted: Vec<Arc<CompiledPolicy>>,
    /// The refused ones count too.
    pub is_isolated: ByDirection<bool>,
    /// The largest of those that are refused.
    pub refusal: Option<Refusal>,
}

/// One namespace's policies.
#[derive(Debug)]
struct RankedPolicies {
    ranked: Vec<Arc<CompiledPolicy>>,
    /// This many fit in the limits that do not depend on pods.
    small_enough: usize,
    /// The ranks by `podSelector`. Most namespaces have no pod on this node, and never need it.
    index: OnceLock<QueryIndex<usize>>,
}

impl RankedPolicies {
    fn new(mut ranked: Vec<Arc<CompiledPolicy>>) -> Self {
        ranked.sort_by(|a, b| (a.size.entries, &a.source.name).cmp(&(b.size.entries, &b.source.name)));
        let mut policies = Self {
            small_enough: ranked.len(),
            ranked,
            index: OnceLock::new(),
        };
        policies.small_enough = policies.fitting(MAX_ENTRIES, |_, size| size.entries);
        policies.small_enough = policies.fitting(MAX_RULES, |_, size| size.rules);
        policies
    }

    fn small(&self) -> impl Iterator<Item = &CompiledPolicy> {
        self.ranked[..self.small_enough].iter().map(|policy| &**policy)
    }

    /// Returns how many of the small enough policies fit in `limit` together. `cost` is given a rank.
    fn fitting(&self, limit: usize, cost: impl Fn(usize, &Size) -> usize) -> usize {
        let mut sum = 0;
        let fits = |(rank, policy): &(usize, &CompiledPolicy)| {
            sum += cost(*rank, &policy.size);
            sum <= limit
        };
        self.small().enumerate().take_while(fits).count()
    }

    /// Returns the ranks below `end` of the policies that select a pod of the namespace, in order.
    fn selecting(&self, pod: &Pod, end: usize) -> Vec<usize> {
        if pod.is_unreadable {
            return (0..end).collect();
        }
        let index = self.index.get_or_init(|| {
            let queries = self.ranked.iter().map(|policy| PodQuery {
                namespaces: Selector::default(),
                pods: policy.source.pod_selector.clone(),
            });
            QueryIndex::new(&Vec::from_iter(queries.zip(0..)))
        });
        let mut ranks: Vec<_> = index
            .candidates(&Labels::default(), &pod.labels)
            .flat_map(|ranks| ranks.iter().copied().take_while(|rank| *rank < end))
            .filter(|rank| self.ranked[*rank].source.pod_selector.matches(&pod.labels))
            .collect();
        ranks.sort_unstable();
        ranks
    }
}
