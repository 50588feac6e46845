//! The lint `selects-nothing`.

use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Requirement, Selector};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{NetworkPolicy, PodQuery};

use super::{Lint, PolicyLints, SYSTEM_NAMESPACE, queries};
use crate::ClusterView;

/// A selector is left alone if it may mean pods that the input does not show, such as an operator's.
pub(super) fn unmatched(view: &ClusterView<'_>, policy: &NetworkPolicy, pods: &[&Pod]) -> PolicyLints {
    let own_namespace = &*policy.name.namespace;
    let mut found = PolicyLints::new();
    // A default deny in a namespace that is still empty is as it should be.
    if policy.pod_selector != Selector::default()
        && !pods.iter().any(|pod| policy.selects(pod))
        && !view
            .inventory
            .may_hide_pods(|namespace| namespace == own_namespace, false)
    {
        found.push((None, Lint::SelectsNoPod(policy.pod_selector.clone())));
    }
    // An application's manifests refer to the cluster's DNS without holding it.
    let system_is_unseen = !pods.iter().any(|pod| &*pod.name.namespace == SYSTEM_NAMESPACE);
    let may_mean_system = |query: &PodQuery| {
        let names_it =
            query.namespaces != Selector::default() && query.matches_namespace(SYSTEM_NAMESPACE, None);
        system_is_unseen
            && (names_it
                || query
                    .pods
                    .requirements()
                    .any(|requirement| requirement.key == "k8s-app"))
    };
    let may_mean_hidden = |query: &PodQuery| {
        let is_own = |Requirement { key, operator }: &Requirement| {
            key == NAMESPACE_NAME_LABEL
                && matches!(operator, Operator::In(names) if names[..] == [own_namespace])
        };
        let is_meant =
            |namespace: &str| query.may_match_namespace(namespace, view.cluster.namespace_labels(namespace));
        view.inventory
            .may_hide_pods(is_meant, !query.namespaces.requirements().any(is_own))
    };
    for (direction, rule) in policy.all_rules() {
        for query in queries(rule).filter(|query| !may_mean_system(query)) {
            if !pods.iter().any(|pod| view.cluster.is_selected(query, pod)) && !may_mean_hidden(query) {
                found.push((
                    Some((direction, rule.index)),
                    Lint::PeerMatchesNoPod(query.clone()),
                ));
            }
        }
    }
    found
}
