//! Counts the pods that a namespace's peer selectors may match, without keeping them.
//!
//! Counting to the end could cost what the limit is there to prevent. So policies are counted only while their
//! sum stays within twice the limit. The next one keeps a lower bound, and a new count is due once that no longer
//! shows it to be past the limit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_model::plan::PeerPort;
use fairlead_model::pod::Pod;

use super::max_peers;
use crate::index::compile::CompiledPolicy;
use crate::index::label_index::QueryIndex;
use crate::index::namespaces::{NamespaceLabels, Namespaces};
use crate::index::pods::Pods;
use crate::index::set_query::SetQuery;

/// Each number of an egress named port takes a rule and a set of its own, which cost as much as this many pods.
const PORT_NUMBER_COST: isize = 200;

#[derive(Clone, Debug)]
struct Entry {
    /// The first policy that uses the set.
    policy: usize,
    set: usize,
    query: Arc<SetQuery>,
    position: usize,
}

#[derive(Debug)]
pub(super) struct PeerCount {
    index: QueryIndex<Entry>,
    by_policy: Vec<isize>,
    /// This many policies have exact counts.
    exact: usize,
    /// The sum of the exact counts.
    total: isize,
    /// The number of pods in each set of a named port.
    port_numbers: BTreeMap<(usize, PeerPort), isize>,
    limit: isize,
}

impl PeerCount {
    pub fn new<'a>(
        policies: impl Iterator<Item = &'a CompiledPolicy>,
        pods: &Pods,
        namespaces: &Namespaces,
    ) -> Self {
        let mut seen = BTreeSet::new();
        let mut entries = Vec::new();
        let mut by_policy = Vec::new();
        for (policy, compiled) in policies.enumerate() {
            by_policy.push(0);
            for query in compiled.queries() {
                if !seen.insert(&query.selector) {
                    continue;
                }
                let entry = |position| Entry {
                    policy,
                    set: seen.len(),
                    query: query.clone(),
                    position,
                };
                entries.extend(query.pods.iter().cloned().zip((0..).map(entry)));
            }
        }
        let mut count = Self {
            index: QueryIndex::new(&entries),
            exact: by_policy.len(),
            by_policy,
            total: 0,
            port_numbers: BTreeMap::new(),
            limit: max_peers(pods).cast_signed(),
        };
        for name in pods.namespaces() {
            let labels = namespaces.labels(name);
            if count.index.covers(&labels.known) {
                for live in pods.in_namespace(name) {
                    count.count(&live.pod, &labels, 1);
                }
            }
        }
        count
    }

    /// Counts a pod in (`1`) or out (`-1`).
    pub fn count(&mut self, pod: &Pod, namespace: &NamespaceLabels, step: isize) {
        let has_lower_bound = step < 0 && self.by_policy.get(self.exact).is_some_and(|bound| *bound > 0);
        let counted = self.exact + usize::from(has_lower_bound);
        let lists = self.index.candidates(&namespace.known, &pod.labels);
        for entry in lists.flat_map(|list| list.iter().take_while(|entry| entry.policy < counted)) {
            let query = &entry.query;
            let mut cost = 1;
            if !query.ports.is_empty()
                && pod.addresses.iter().any(|address| query.may_hold(*address))
                && query.matches(entry.position, pod, namespace)
            {
                for (earlier_ports, port) in query.sets_of(pod).enumerate() {
                    let pods = self.port_numbers.entry((entry.set, port)).or_default();
                    let was_in_use = *pods > 0;
                    *pods += step;
                    cost += isize::from(earlier_ports > 0);
                    cost += PORT_NUMBER_COST * isize::from(was_in_use != (*pods > 0));
                    if *pods <= 0 {
                        self.port_numbers.remove(&(entry.set, port));
                    }
                }
            }
            self.by_policy[entry.policy] += step * cost;
            if entry.policy < self.exact {
                self.total += step * cost;
            }
        }
        while self.total > 2 * self.limit {
            self.exact -= 1;
            self.total -= self.by_policy[self.exact];
        }
    }

    /// Returns how many of the policies fit in `limit` together, or `None` if that takes a new count.
    pub fn fitting(&self, limit: usize) -> Option<usize> {
        let mut sum = 0;
        let mut known = self.by_policy.iter().take(self.exact + 1);
        let first_over = known.position(|count| {
            sum += count;
            sum > limit.cast_signed()
        });
        first_over.or((self.exact == self.by_policy.len()).then_some(self.exact))
    }
}
