//! Finds the ClusterNetworkPolicies that are invalid, or that this node does not enforce as written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, KIND};
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, Endpoint, NodePlan, Peers, TierKind};
use fairlead_model::report::{PodFault, PodReport};
use fairlead_model::{ObjectName, Uid};

const LEFT_TO_NPM: &str = "the node is left to Azure NPM, which ignores ClusterNetworkPolicy";

/// What else decides how far a plan's cluster policies are enforced.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Host {
    pub is_windows: bool,
    pub runs_npm: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    /// It holds the fields that cannot be read.
    Invalid(String),
    LeftToNpm,
    NpmOverridesAccept,
    DomainNamesOnWindows,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Problem {
    pub policy: ObjectName,
    pub uid: Uid,
    pub cause: Cause,
}

impl Problem {
    pub fn is_invalid(&self) -> bool {
        matches!(self.cause, Cause::Invalid(_))
    }

    /// The reason of its Event.
    pub fn reason(&self) -> &'static str {
        match self.cause {
            Cause::Invalid(_) => "InvalidPolicy",
            Cause::LeftToNpm => "NotEnforced",
            Cause::NpmOverridesAccept => "AcceptOverridden",
            Cause::DomainNamesOnWindows => "DomainNamesUnsupported",
        }
    }

    /// It names no node, so that all nodes share one Event.
    pub fn message(&self) -> String {
        match &self.cause {
            Cause::Invalid(faults) => {
                format!("What cannot be read fails closed, so the policy accepts less or denies more: {faults}")
            }
            Cause::LeftToNpm => format!("The policy is not enforced on Windows: {LEFT_TO_NPM}"),
            Cause::NpmOverridesAccept => {
                "An Accept cannot override NetworkPolicy while Azure NPM runs, since NPM still drops that traffic".into()
            }
            Cause::DomainNamesOnWindows => "A domainNames peer allows nothing on Windows".into(),
        }
    }

    pub fn summary(&self) -> String {
        format!("{KIND} {}: {}", self.policy, self.message())
    }
}

/// The cluster policies in a pod's filters. One may occur twice.
pub(super) fn of(pod: &Endpoint) -> impl Iterator<Item = &ObjectName> {
    let tiers = pod.profile.iter().flat_map(|(_, filter)| &filter.tiers);
    let tiers = tiers.filter(|tier| tier.kind != TierKind::NetworkPolicy);
    tiers.flat_map(|tier| &tier.policies).map(|name| &**name)
}

/// Only an invalid policy is reported on a node where it selects no pod.
pub(super) fn problems<'a>(
    policies: impl Iterator<Item = &'a ClusterNetworkPolicy>,
    plan: &NodePlan,
    host: Host,
) -> BTreeSet<Problem> {
    let mut causes = unenforced(plan, host);
    let mut problems = BTreeSet::new();
    for policy in policies {
        let faults: Vec<_> = policy.faults.iter().map(ToString::to_string).collect();
        let invalid = (!faults.is_empty()).then(|| Cause::Invalid(faults.join("; ")));
        let unenforced = causes.remove(&policy.name).unwrap_or_default();
        problems.extend(invalid.into_iter().chain(unenforced).map(|cause| Problem {
            policy: policy.name.clone(),
            uid: policy.uid.clone(),
            cause,
        }));
    }
    problems
}

fn unenforced(plan: &NodePlan, host: Host) -> BTreeMap<&ObjectName, BTreeSet<Cause>> {
    let mut causes = BTreeMap::<_, BTreeSet<_>>::new();
    let mut add = |policy, cause| _ = causes.entry(policy).or_default().insert(cause);
    if is_left_to_npm(plan) {
        for policy in plan.endpoints.values().flat_map(of) {
            add(policy, Cause::LeftToNpm);
        }
    }
    let mut seen = BTreeSet::new();
    let pods = plan
        .enforced()
        .filter(|(_, pod)| seen.insert(Arc::as_ptr(&pod.profile)));
    for (_, filter) in pods.flat_map(|(_, pod)| pod.profile.iter()) {
        let npm_filters = host.runs_npm
            && filter
                .tiers
                .iter()
                .any(|tier| tier.kind == TierKind::NetworkPolicy);
        let rules = filter
            .rules()
            .filter(|rule| rule.origin.policy.is_cluster_scoped());
        for rule in rules.filter(|rule| rule.action == Action::Accept) {
            if host.is_windows && matches!(rule.peers, Peers::Domains(_)) {
                add(&rule.origin.policy, Cause::DomainNamesOnWindows);
            } else if !host.is_windows && npm_filters {
                add(&rule.origin.policy, Cause::NpmOverridesAccept);
            }
        }
    }
    causes
}

/// Reports the pods that a Deny should protect while the agent stands by.
pub(super) fn pod_reports(plan: &NodePlan) -> impl Iterator<Item = PodReport> {
    let pods = plan.endpoints.iter().filter(|_| is_left_to_npm(plan));
    pods.filter_map(|(uid, pod)| {
        let mut rules = pod.profile.iter().flat_map(|(_, filter)| filter.rules());
        let rule = rules.find(|rule| rule.action == Action::Deny)?;
        (!pod.addresses.is_empty()).then(|| PodReport {
            uid: uid.clone(),
            pod: pod.pod.clone(),
            fault: PodFault::Unenforced,
            message: format!("{} selects it, but {LEFT_TO_NPM}", rule.origin.policy),
        })
    })
}

/// In the other modes the operator expects no enforcement.
fn is_left_to_npm(plan: &NodePlan) -> bool {
    plan.modes.stands_by() && plan.modes.chosen() == Mode::Enforce
}
