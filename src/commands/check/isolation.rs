//! The findings of `--unisolated`.

use fairlead_manifests::{Location, Snapshot};
use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::Direction;
use fairlead_policy_analysis::{ClusterView, UnisolatedPods, unisolated};

use super::finding::{Finding, Severity};
use super::rules;
use crate::text;

pub fn findings(
    snapshot: &Snapshot,
    view: &ClusterView<'_>,
    direction: Direction,
    in_scope: impl Fn(&str) -> bool,
) -> Vec<Finding> {
    let (code, word, effect) = match direction {
        Direction::Ingress => (rules::UNISOLATED_INGRESS, "ingress", "accept any connection"),
        Direction::Egress => (rules::UNISOLATED_EGRESS, "egress", "may connect to anything"),
    };
    let mut findings = Vec::new();
    for (namespace, open) in unisolated(view, direction) {
        if !in_scope(namespace) {
            continue;
        }
        let effect = format!(
            "{effect}{}",
            if open.has_guardrail {
                " that no guardrail denies"
            } else {
                ""
            }
        );
        let object = format!("Namespace {namespace}");
        let declared = snapshot.origins.get(&object);
        let locations: Vec<_> = open
            .workloads
            .iter()
            .map(|(name, _)| workload_location(snapshot, view, name))
            .collect();
        // Where the files have the workloads but not their Namespace, only the workloads can be annotated.
        if !open.has_policy && (declared.is_some() || locations.iter().all(|at| at.file.is_none())) {
            let location = declared.map_or_else(
                || first_policy_location(snapshot, namespace),
                |origin| origin.location.clone(),
            );
            let message = format!(
                "it has no {word} policy, so its pods {effect} ({})",
                text::count(open.workloads.len(), "workload")
            );
            findings.push(Finding::new(
                location,
                Severity::Warning,
                code,
                Some(object),
                message,
            ));
            continue;
        }
        for ((name, pods), location) in open.workloads.into_iter().zip(locations) {
            let cause = match pods {
                UnisolatedPods::All => format!("no {word} policy selects its pods"),
                UnisolatedPods::Some => format!("some of its pods are selected by no {word} policy"),
                UnisolatedPods::Overridden => {
                    format!("an Admin Accept overrides the {word} policy of its pods")
                }
                UnisolatedPods::OnHostNetwork => "no policy applies to its hostNetwork pods".into(),
            };
            let message = format!("{cause}, so they {effect}");
            findings.push(Finding::new(
                location,
                Severity::Warning,
                code,
                Some(name.to_string()),
                message,
            ));
        }
    }
    findings
}

/// The input may have a controller's pods without the controller.
fn workload_location(snapshot: &Snapshot, view: &ClusterView<'_>, name: &WorkloadName) -> Location {
    let pods = view.groups.get(name).into_iter().flat_map(|group| &group.pods);
    std::iter::once(name.to_string())
        .chain(pods.take(1).map(|pod| format!("Pod {}", pod.name)))
        .find_map(|object| Some(snapshot.origins.get(&object)?.location.clone()))
        .unwrap_or_default()
}

fn first_policy_location(snapshot: &Snapshot, namespace: &str) -> Location {
    let start = fairlead_model::ObjectName::new(namespace, "");
    let first = snapshot.locations.range(start..).next();
    first
        .filter(|(name, _)| *name.namespace == *namespace)
        .map(|(_, locations)| locations.policy.clone())
        .unwrap_or_default()
}
