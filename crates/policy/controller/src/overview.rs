//! The policy role's part of `fairlead status`.

use std::collections::BTreeSet;

use fairlead_model::mode::Mode;
use fairlead_model::plan::{Endpoint, NodePlan};
use fairlead_model::report::{PodFault, PodReport};
use fairlead_runtime::overview::{PodOverview, PodState, PolicyOverview};

use crate::cluster_policies::{Host, Problem};

/// The pods' states are computed again whenever any of this changes.
#[derive(PartialEq)]
pub(super) struct OverviewInputs {
    pub last_pod_revision: u64,
    /// The back end has acted on the plan's latest change to a pod.
    pub is_written: bool,
    /// Every list that the plan needs has been received.
    pub is_complete: bool,
    /// The back end reports no fault of the whole node.
    pub is_dataplane_working: bool,
    pub pod_reports: Vec<PodReport>,
    pub cluster_policy_changes: u64,
    pub host: Host,
}

pub(super) fn of(
    plan: &NodePlan,
    inputs: &OverviewInputs,
    cluster_policies: usize,
    problems: &BTreeSet<Problem>,
) -> PolicyOverview {
    // Until a peer set is synced, it has the members that were saved or found in the dataplane.
    let awaits_peers = |pod: &Endpoint| {
        pod.profile
            .peer_sets()
            .any(|name| plan.peer_sets.get(name).is_some_and(|set| !set.synced))
    };
    let pods = plan.endpoints.iter().map(|(uid, pod)| {
        let report = inputs
            .pod_reports
            .iter()
            .filter(|report| report.uid == *uid)
            .min_by_key(|report| report.fault);
        let state = match (report.map(|report| report.fault), plan.mode_of(pod)) {
            (Some(PodFault::Unenforced), _) => PodState::Unenforced,
            (Some(_), _) => PodState::Degraded,
            _ if !pod.profile.is_isolated() => PodState::NotIsolated,
            (_, Mode::Off) if plan.modes.stands_by() => PodState::StandingBy,
            (_, Mode::Off) => PodState::Off,
            _ if pod.addresses.is_empty() || !inputs.is_written => PodState::Pending,
            (_, Mode::Audit) => PodState::Audited,
            _ if !inputs.is_dataplane_working => PodState::Unknown,
            _ if !inputs.is_complete && awaits_peers(pod) => PodState::Pending,
            (_, Mode::Enforce) => PodState::InForce,
        };
        let isolated = pod.profile.iter().filter(|(_, filter)| filter.can_deny());
        PodOverview {
            pod: pod.pod.to_string(),
            addresses: pod.addresses.iter().copied().collect(),
            isolated: isolated.map(|(direction, _)| direction.name().into()).collect(),
            state,
            error: report.map(|report| report.message.clone()),
        }
    });
    let mut pods: Vec<_> = pods.collect();
    pods.sort_by(|a, b| a.pod.cmp(&b.pod));
    PolicyOverview {
        mode: plan.modes.chosen(),
        mode_is_from_label: plan.modes.label.is_some(),
        pods,
        cluster_policies,
        cluster_policy_errors: problems.iter().map(Problem::summary).collect(),
    }
}
