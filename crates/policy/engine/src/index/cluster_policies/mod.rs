//! The ClusterNetworkPolicies, and which of them select a pod.

mod rules;

use std::sync::{Arc, OnceLock};

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer};
use fairlead_model::labels::Labels;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::ByDirection;
use fairlead_model::{Delta, ObjectName};

use super::namespaces::NamespaceLabels;
use super::store::Store;
use super::template::Template;
use crate::certainty::Certainty;

#[derive(Debug, Default)]
pub(super) struct ClusterPolicies(Store<ObjectName, Arc<CompiledClusterPolicy>>);

impl ClusterPolicies {
    /// Returns whether a policy changed.
    pub fn apply(&mut self, delta: Delta<ObjectName, ClusterNetworkPolicy>) -> bool {
        let compiled = delta.map(CompiledClusterPolicy::new);
        !self
            .0
            .apply(compiled, |policy| policy.source.name.clone())
            .is_empty()
    }

    pub fn is_synced(&self) -> bool {
        self.0.synced
    }

    pub fn sources(&self) -> impl Iterator<Item = &ClusterNetworkPolicy> {
        self.0.objects.values().map(|policy| &policy.source)
    }

    pub fn read_namespace_labels(&self) -> bool {
        self.sources().any(|policy| {
            let mut peers = policy.all_rules().flat_map(|(_, rule)| rule.listed_peers());
            policy.subject.reads_namespace_labels()
                || peers
                    .any(|peer| matches!(peer, ClusterPeer::Pods(query) if query.reads_namespace_labels()))
        })
    }

    /// A Pass counts, because it denies while it is in doubt.
    pub fn may_restrict(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        self.sources().any(|policy| {
            policy.may_select_namespace(namespace, labels)
                && policy.all_rules().any(|(_, rule)| rule.action != Action::Accept)
        })
    }

    /// Returns the policies that apply to a pod, in order of evaluation.
    pub fn selecting(&self, pod: &Pod, namespace: &NamespaceLabels) -> Vec<Arc<CompiledClusterPolicy>> {
        let applied = |policy: &Arc<CompiledClusterPolicy>| match Certainty::of_pod(
            &policy.source.subject,
            pod,
            namespace.all(),
        ) {
            Certainty::No => None,
            Certainty::Maybe => Some(policy.in_doubt().clone()),
            Certainty::Yes => Some(policy.clone()),
        };
        let mut policies: Vec<_> = self.0.objects.values().filter_map(applied).collect();
        policies.sort_by(|first, second| first.source.order().cmp(&second.source.order()));
        policies
    }
}

#[derive(Debug)]
pub(super) struct CompiledClusterPolicy {
    pub source: ClusterNetworkPolicy,
    pub name: Arc<ObjectName>,
    templates: OnceLock<ByDirection<Vec<Template>>>,
    in_doubt: OnceLock<Arc<Self>>,
}

impl PartialEq for CompiledClusterPolicy {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl CompiledClusterPolicy {
    fn new(source: ClusterNetworkPolicy) -> Arc<Self> {
        Arc::new(Self {
            name: Arc::new(source.name.clone()),
            source,
            templates: OnceLock::new(),
            in_doubt: OnceLock::new(),
        })
    }

    pub fn templates(&self) -> &ByDirection<Vec<Template>> {
        self.templates.get_or_init(|| {
            ByDirection::from_fn(|direction| {
                (self.source.rules[direction].iter())
                    .flat_map(|rule| rules::templates(rule, direction, &self.name))
                    .collect()
            })
        })
    }

    /// Returns the policy for a pod that it only may select. That opens nothing, whether it selects the pod or not.
    fn in_doubt(&self) -> &Arc<Self> {
        self.in_doubt.get_or_init(|| {
            let mut policy = self.source.clone();
            for rules in [&mut policy.rules.ingress, &mut policy.rules.egress] {
                rules.retain(|rule| rule.action != Action::Accept);
                for rule in rules {
                    rule.action = Action::Deny;
                }
            }
            Self::new(policy)
        })
    }
}
