//! Counts the distinct pods that each of a namespace's policies selects. A node writes its rules once for each.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fairlead_model::pod::Pod;

use super::RankedPolicies;

/// No node runs more pods.
pub(super) const MAX_PODS_PER_NODE: usize = 250;

#[derive(Debug)]
pub(super) struct DistinctPods {
    /// The number of pods of each kind. A kind is known by a hash of what its profile is built from.
    kinds: BTreeMap<u64, isize>,
    by_policy: Vec<isize>,
}

impl DistinctPods {
    pub fn new(policies: &RankedPolicies) -> Self {
        Self {
            kinds: BTreeMap::new(),
            by_policy: vec![0; policies.small_enough],
        }
    }

    /// Counts a pod of the namespace in (`1`) or out (`-1`).
    pub fn count(&mut self, policies: &RankedPolicies, pod: &Pod, step: isize) {
        let selecting = policies.selecting(pod, policies.small_enough);
        let reads_ports = |rank: &usize| policies.ranked[*rank].size.has_ingress_named_ports;
        let named_ports = selecting.iter().any(reads_ports).then_some(&pod.named_ports);
        let kind = BuildHasherDefault::<DefaultHasher>::default().hash_one((&selecting, named_ports));
        let pods = self.kinds.entry(kind).or_default();
        let was_present = *pods > 0;
        *pods += step;
        if was_present != (*pods > 0) {
            for rank in selecting {
                self.by_policy[rank] += step;
            }
        }
        if *pods == 0 {
            self.kinds.remove(&kind);
        }
    }

    /// Returns how many times one node may have to write a policy's rules.
    pub fn copies(&self, rank: usize) -> usize {
        self.by_policy[rank].unsigned_abs().min(MAX_PODS_PER_NODE)
    }
}
