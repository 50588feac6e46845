//! Finds the workloads and namespaces that no policy isolates.

use std::collections::BTreeMap;

use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::Direction;

use crate::ClusterView;

/// What is left open in one namespace, in one direction.
#[derive(Debug, Default)]
pub struct Unisolated<'a> {
    /// Whether any of the namespace's policies applies in that direction.
    pub has_policy: bool,
    pub workloads: Vec<(&'a WorkloadName, UnisolatedPods)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnisolatedPods {
    All,
    Some,
    /// No policy can select them.
    OnHostNetwork,
}

/// Returns an entry for each namespace.
pub fn unisolated<'a>(view: &'a ClusterView<'_>, direction: Direction) -> BTreeMap<&'a str, Unisolated<'a>> {
    let mut namespaces: BTreeMap<&str, Unisolated<'_>> = view
        .namespaces
        .iter()
        .map(|namespace| (&*namespace.name, Unisolated::default()))
        .collect();
    for policy in view.policies {
        namespaces.entry(&policy.name.namespace).or_default().has_policy |= policy.rules[direction].is_some();
    }
    for (name, group) in &view.groups {
        let pods = view.distinct(group.pods.iter().copied());
        let open: Vec<_> = pods
            .iter()
            .filter(|pod| view.cluster.isolating(pod, direction).next().is_none())
            .collect();
        let extent = if open.is_empty() {
            continue;
        } else if open.len() < pods.len() {
            UnisolatedPods::Some
        } else if open.iter().all(|pod| pod.host_network) {
            UnisolatedPods::OnHostNetwork
        } else {
            UnisolatedPods::All
        };
        let namespace = namespaces.entry(&name.name.namespace).or_default();
        namespace.workloads.push((name, extent));
    }
    namespaces
}
