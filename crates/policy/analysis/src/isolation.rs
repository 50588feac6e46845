//! Finds the workloads and namespaces that no policy isolates.

use std::collections::BTreeMap;

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::cluster_policy::{ClusterPeer, ClusterRule, ClusterTier};
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Labels;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::Ports;
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::networks_of;

use crate::ClusterView;

/// What is left open in one namespace, in one direction.
#[derive(Debug, Default)]
pub struct Unisolated<'a> {
    /// Whether it has a NetworkPolicy for that direction, or a cluster policy isolates some of its pods.
    pub has_policy: bool,
    /// Whether a cluster policy has a Deny for some of its pods.
    pub has_guardrail: bool,
    pub workloads: Vec<(&'a WorkloadName, UnisolatedPods)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnisolatedPods {
    All,
    Some,
    /// A NetworkPolicy selects them, but the Admin tier accepts all of some kind of peer.
    Overridden,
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
    for (name, namespace) in &mut namespaces {
        let unlabelled = Pod::planned(Uid::new("any pod"), ObjectName::new(name, ""), Labels::default());
        namespace.has_policy |= is_isolated(view, &unlabelled, direction);
    }
    for (name, group) in &view.groups {
        let pods = view.distinct(group.pods.iter().copied());
        let open: Vec<_> = pods
            .iter()
            .filter(|pod| !is_isolated(view, pod, direction))
            .collect();
        let namespace = namespaces.entry(&name.name.namespace).or_default();
        namespace.has_policy |= open.len() < pods.len();
        let mut rules = open.iter().flat_map(|pod| cluster_rules(view, pod, direction));
        namespace.has_guardrail |= rules.any(|(_, rule)| rule.action == Action::Deny);
        let is_selected = |pod: &&&Pod| view.cluster.isolating(pod, direction).next().is_some();
        let extent = if open.is_empty() {
            continue;
        } else if open.iter().any(is_selected) {
            UnisolatedPods::Overridden
        } else if open.len() < pods.len() {
            UnisolatedPods::Some
        } else if open.iter().all(|pod| pod.host_network) {
            UnisolatedPods::OnHostNetwork
        } else {
            UnisolatedPods::All
        };
        namespace.workloads.push((name, extent));
    }
    namespaces
}

/// Whether what no narrower rule decides is denied: for pods, and for other hosts in each of the pod's IP families.
/// A cluster policy's ingress peers are pods only, so it never isolates for ingress.
fn is_isolated(view: &ClusterView<'_>, pod: &Pod, direction: Direction) -> bool {
    let by_namespace = view.cluster.isolating(pod, direction).next().is_some();
    let is_denied = |family, to_pods: bool| {
        let addresses = AddressSet::all().of_family(family);
        let every_pod = ClusterPeer::Pods(PodQuery::default());
        let is_catch_all = |rule: &ClusterRule| {
            rule.ports == Ports::Any
                && (rule.peers.is_none()
                    || (to_pods && rule.listed_peers().any(|peer| *peer == every_pod))
                    || addresses.difference(&networks_of(rule)).is_empty())
        };
        let action_of = |wanted| {
            let mut rules = cluster_rules(view, pod, direction);
            let (_, rule) = rules.find(|(tier, rule)| *tier == wanted && is_catch_all(rule))?;
            Some(rule.action)
        };
        match action_of(ClusterTier::Admin) {
            Some(Action::Accept) => false,
            Some(Action::Deny) => true,
            Some(Action::Pass) | None => {
                by_namespace || action_of(ClusterTier::Baseline) == Some(Action::Deny)
            }
        }
    };
    let has_family = |family: &Family| {
        pod.addresses.is_empty() || pod.addresses.iter().any(|own| Family::of(*own) == *family)
    };
    let mut families = Family::ALL.into_iter().filter(has_family);
    families.all(|family| is_denied(family, true) && is_denied(family, false))
}

fn cluster_rules<'a>(
    view: &'a ClusterView<'_>,
    pod: &'a Pod,
    direction: Direction,
) -> impl Iterator<Item = (ClusterTier, &'a ClusterRule)> {
    let policies = view.cluster.cluster_policies().iter();
    policies
        .filter(move |policy| pod.is_on_pod_network() && view.cluster.is_selected(&policy.subject, pod))
        .flat_map(move |policy| {
            policy.rules[direction]
                .iter()
                .map(move |rule| (policy.tier, rule))
        })
}
