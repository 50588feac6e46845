//! What is said of the policies that are past their namespace's limits.

use std::collections::BTreeSet;

use fairlead_k8s::cluster::{Subject, Warning};
use fairlead_model::Uid;
use fairlead_model::mode::Mode;
use fairlead_model::plan::NodePlan;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_policy_engine::{Index, Limit, Refusal};

/// One namespace must not fill the queue of Events, which all share.
const MAX_EVENTS_PER_NAMESPACE: usize = 20;

#[derive(Default)]
pub(super) struct ReportedRefusals {
    revision: u64,
    refused: BTreeSet<(Uid, Limit)>,
}

impl ReportedRefusals {
    /// Returns the Events for the policies that were refused since the last call.
    pub fn update(&mut self, index: &Index) -> Vec<Warning> {
        if std::mem::replace(&mut self.revision, index.refusals_revision()) == self.revision {
            return Vec::new();
        }
        let key = |refusal: &Refusal| (refusal.uid.clone(), refusal.limit);
        let mut refusals: Vec<_> = index.refusals().collect();
        let reported = std::mem::replace(&mut self.refused, refusals.iter().map(key).collect());
        refusals.retain(|refusal| !reported.contains(&key(refusal)));
        refusals
            .chunk_by(|first, second| first.policy.namespace == second.policy.namespace)
            .flat_map(|of_namespace| of_namespace.iter().take(MAX_EVENTS_PER_NAMESPACE))
            .map(|refusal| Warning {
                subject: Subject::Policy,
                name: refusal.policy.clone(),
                uid: refusal.uid.clone(),
                reason: "PolicyOverLimit",
                message: format!(
                    "The policy isolates its pods and allows nothing: {}",
                    refusal.limit
                ),
            })
            .collect()
    }

    pub fn count(&self) -> usize {
        self.refused.len()
    }
}

pub(super) fn pod_reports(index: &Index, plan: &NodePlan) -> Vec<PodReport> {
    index
        .pods_with_refused_policy()
        .filter(|(_, pod, _)| plan.mode_of(pod) == Mode::Enforce)
        .map(|(uid, pod, Refusal { policy, limit, .. })| PodReport {
            uid: uid.clone(),
            pod: pod.pod.clone(),
            fault: PodFault::Rejected,
            message: format!("the policy {policy} allows nothing: {limit}"),
        })
        .collect()
}
