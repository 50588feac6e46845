//! Keeps track of which policies are refused, as policies and pods come and go.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::{MAX_ENTRIES, NetworkPolicy};
use fairlead_model::{Delta, ObjectName};

use super::distinct_pods::{DistinctPods, MAX_PODS_PER_NODE};
use super::peer_count::PeerCount;
use super::{
    Limit, MAX_ENTRIES_OF_ALL_PODS, MAX_RULES_OF_ALL_PODS, RankedPolicies, Refusal, Selecting, max_peers,
};
use crate::index::compile::CompiledPolicy;
use crate::index::namespaces::{NamespaceLabels, Namespaces};
use crate::index::pods::Pods;

/// Returns the policies that every node refuses in a cluster of these objects.
pub fn refused_policies<'a>(
    namespaces: &[Namespace],
    policies: &[NetworkPolicy],
    pods: impl Iterator<Item = &'a Pod>,
) -> BTreeMap<ObjectName, Limit> {
    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    for policy in policies {
        by_namespace
            .entry(&policy.name.namespace)
            .or_default()
            .push(policy);
    }
    let mut known = Namespaces::default();
    known.apply(Delta::Replace(namespaces.to_vec()), |namespace| {
        namespace.name.clone()
    });
    let listed: Vec<_> = pods.collect();
    let pods = LazyCell::new(|| {
        let mut pods = Pods::default();
        for pod in pods.apply_remote(Delta::Replace(listed.iter().copied().cloned().collect())) {
            pods.refresh(&pod);
        }
        pods
    });
    let mut refused = BTreeMap::new();
    for (name, policies) in by_namespace {
        let compiled = policies.into_iter().map(|policy| Arc::new(policy.clone().into()));
        let mut admission = Admission::new(name.clone(), compiled.collect());
        if admission.counts_distinct_pods || admission.counts_peers(listed.len(), super::MAX_PEERS) {
            admission.review(&pods, &known);
        }
        refused.extend(
            admission
                .refusals()
                .map(|refusal| (refusal.policy, refusal.limit)),
        );
    }
    refused
}

#[derive(Debug, Default)]
pub(in crate::index) struct Admissions {
    /// The namespaces that have a pod on this node.
    local: BTreeMap<Arc<str>, Admission>,
    /// What other namespaces have refused whatever their pods.
    elsewhere: BTreeMap<Arc<str>, Vec<Refusal>>,
    /// Rises whenever [`Self::refusals`] may have changed.
    pub revision: u64,
}

impl Admissions {
    /// Takes in the namespaces whose policies have `changed`, and those that now have a pod on this node.
    pub fn update(
        &mut self,
        changed: &BTreeSet<Arc<str>>,
        local: &BTreeSet<Arc<str>>,
        policies_of: impl Fn(&Arc<str>) -> Vec<Arc<CompiledPolicy>>,
    ) {
        let mut outdated = changed.clone();
        outdated.extend(
            local
                .symmetric_difference(&self.local.keys().cloned().collect())
                .cloned(),
        );
        for name in outdated {
            let admission = Admission::new(name.clone(), policies_of(&name));
            let has_refusals = |admission: &Admission| admission.refusals().next().is_some();
            let had_refusals = self.local.remove(&name).as_ref().is_some_and(has_refusals);
            if self.elsewhere.remove(&name).is_some() || had_refusals || has_refusals(&admission) {
                self.revision += 1;
            }
            if local.contains(&name) {
                self.local.insert(name, admission);
            } else if has_refusals(&admission) {
                self.elsewhere.insert(name, admission.refusals().collect());
            }
        }
    }

    /// Counts a pod in (`1`) or out (`-1`).
    pub fn count(&mut self, pod: &Pod, namespace: &NamespaceLabels, step: isize) {
        for admission in self.local.values_mut() {
            if let Some(peers) = &mut admission.peers {
                peers.count(pod, namespace, step);
            }
            if let Some(distinct) = &mut admission.distinct_pods
                && admission.namespace == pod.name.namespace
            {
                distinct.count(&admission.policies, pod, step);
            }
        }
    }

    /// Applies the limits that depend on pods. Returns the namespaces in which that changed a decision.
    pub fn review(&mut self, pods: &Pods, namespaces: &Namespaces) -> Vec<Arc<str>> {
        let mut changed = Vec::new();
        for (name, admission) in &mut self.local {
            if admission.review(pods, namespaces) {
                changed.push(name.clone());
                self.revision += 1;
            }
        }
        changed
    }

    /// Whether a decision depends on other nodes' pods, even if no rule in force does.
    pub fn wants_remote_pods(&self) -> bool {
        self.local.values().any(|admission| {
            admission.counts_distinct_pods || admission.fitting.peers < admission.policies.small_enough
        })
    }

    pub fn selecting(&self, pod: &Pod) -> Selecting {
        let mut selecting = Selecting::default();
        let Some(admission) = self.local.get(&pod.name.namespace) else {
            return selecting;
        };
        let policies = &admission.policies;
        let mut largest_refused = None;
        for rank in policies.selecting(pod, policies.ranked.len()) {
            let policy = &policies.ranked[rank];
            for (direction, rules) in policy.source.rules.iter() {
                selecting.is_isolated[direction] |= rules.is_some();
            }
            match admission.limit_of(rank) {
                Some(_) => largest_refused = Some(rank),
                None => selecting.admitted.push(policy.clone()),
            }
        }
        selecting
            .admitted
            .sort_by(|a, b| a.source.name.name.cmp(&b.source.name.name));
        selecting.refusal = largest_refused.and_then(|rank| admission.refusal(rank));
        selecting
    }

    /// Each namespace's come together, the largest policy first.
    pub fn refusals(&self) -> impl Iterator<Item = Refusal> {
        let elsewhere = self.elsewhere.values().flatten().cloned();
        self.local.values().flat_map(Admission::refusals).chain(elsewhere)
    }
}

/// The decisions of one namespace. Pods are counted only if its policies are large enough for that to matter.
#[derive(Debug)]
struct Admission {
    namespace: Arc<str>,
    policies: RankedPolicies,
    /// The limit that the policies which are not small enough are past.
    size_limit: Limit,
    selectors: usize,
    has_egress_named_ports: bool,
    counts_distinct_pods: bool,
    distinct_pods: Option<DistinctPods>,
    peers: Option<PeerCount>,
    fitting: Fitting,
}

/// How many policies fit in each limit that depends on pods.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Fitting {
    entries: usize,
    rules: usize,
    peers: usize,
}

impl Admission {
    fn new(namespace: Arc<str>, policies: Vec<Arc<CompiledPolicy>>) -> Self {
        let policies = RankedPolicies::new(policies);
        let all = policies.small_enough;
        let sizes = || policies.small().map(|policy| policy.size);
        let up_to_the_first_refused = policies.ranked.iter().take(all + 1);
        let entries: usize = up_to_the_first_refused.map(|policy| policy.size.entries).sum();
        let has_egress_named_ports = sizes().any(|size| size.has_egress_named_ports);
        // Each `podSelector` can at most double the kinds of pod.
        let pod_selectors = BTreeSet::from_iter(policies.small().map(|policy| &policy.source.pod_selector));
        let most_copies = if sizes().any(|size| size.has_ingress_named_ports) {
            MAX_PODS_PER_NODE
        } else {
            (pod_selectors.iter()).fold(1, |kinds, _| MAX_PODS_PER_NODE.min(2 * kinds))
        };
        Self {
            namespace,
            size_limit: if entries > MAX_ENTRIES {
                Limit::Entries
            } else {
                Limit::Rules
            },
            selectors: sizes().map(|size| size.selectors).sum(),
            has_egress_named_ports,
            counts_distinct_pods: policies.fitting(MAX_RULES_OF_ALL_PODS, |_, size| size.rules * most_copies)
                < all
                || policies.fitting(MAX_ENTRIES_OF_ALL_PODS, |_, size| size.entries * most_copies) < all,
            distinct_pods: None,
            peers: None,
            fitting: Fitting {
                entries: all,
                rules: all,
                peers: all,
            },
            policies,
        }
    }

    fn counts_peers(&self, pods: usize, limit: usize) -> bool {
        self.peers.is_some() || self.has_egress_named_ports || self.selectors.saturating_mul(pods) > limit
    }

    /// Returns whether a decision changed.
    fn review(&mut self, pods: &Pods, namespaces: &Namespaces) -> bool {
        let before = self.fitting;
        let policies = &self.policies;
        if self.counts_distinct_pods {
            let distinct = self.distinct_pods.get_or_insert_with(|| {
                let mut distinct = DistinctPods::new(policies);
                for live in pods.in_namespace(&self.namespace) {
                    distinct.count(policies, &live.pod, 1);
                }
                distinct
            });
            self.fitting.entries = policies.fitting(MAX_ENTRIES_OF_ALL_PODS, |rank, size| {
                size.entries * distinct.copies(rank)
            });
            self.fitting.rules = policies.fitting(MAX_RULES_OF_ALL_PODS, |rank, size| {
                size.rules * distinct.copies(rank)
            });
        }
        let limit = max_peers(pods);
        if self.counts_peers(pods.count(), limit) {
            let fitting = self
                .peers
                .as_ref()
                .and_then(|peers| peers.fitting(limit))
                .or_else(|| {
                    let peers = PeerCount::new(policies.small(), pods, namespaces);
                    self.peers.insert(peers).fitting(limit)
                });
            self.fitting.peers = fitting.unwrap_or_default();
        }
        self.fitting != before
    }

    fn limit_of(&self, rank: usize) -> Option<Limit> {
        // A node that watches no other node's pods knows nothing of the last limit, and needs no peer either.
        let has_peer_sets = self.policies.ranked[rank].size.selectors > 0;
        let limits = [
            (rank >= self.policies.small_enough, self.size_limit),
            (rank >= self.fitting.entries, Limit::EntriesOfAllPods),
            (rank >= self.fitting.rules, Limit::RulesOfAllPods),
            (rank >= self.fitting.peers && has_peer_sets, Limit::Peers),
        ];
        limits
            .into_iter()
            .find_map(|(is_past, limit)| is_past.then_some(limit))
    }

    fn refusal(&self, rank: usize) -> Option<Refusal> {
        let limit = self.limit_of(rank)?;
        let policy = &self.policies.ranked[rank].source;
        Some(Refusal {
            policy: policy.name.clone(),
            uid: policy.uid.clone(),
            limit,
        })
    }

    fn refusals(&self) -> impl Iterator<Item = Refusal> {
        (0..self.policies.ranked.len())
            .rev()
            .filter_map(|rank| self.refusal(rank))
    }
}
