//! "Never" holds only by the policies that are sure to apply. These are the clusters in which the others do not.

use fairlead_manifests::Snapshot;
use fairlead_model::cluster_policy::ClusterTier;
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Requirement};
use fairlead_policy_analysis::Enforcement;

/// Why a connection that the policies deny may pass.
#[derive(Clone, Copy)]
pub enum Doubt {
    /// A pod may be placed on any node.
    Unenforced,
    /// Azure NPM enforces NetworkPolicy alone.
    LeftToNpm,
    Unread,
}

impl Doubt {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Unenforced => "the policies deny it, but not every node enforces them",
            Self::LeftToNpm => "a ClusterNetworkPolicy denies it, but some nodes leave policy to Azure NPM",
            Self::Unread => {
                "the policies deny it, but what was not read may allow it; render that, or pass --ignore-unread"
            }
        }
    }

    /// Returns the cluster without the policies in doubt, or `None` if there are none.
    pub fn worst_case(self, snapshot: &Snapshot) -> Option<Snapshot> {
        let enforcement = Enforcement::new(&snapshot.nodes, &snapshot.pods, &snapshot.inventory);
        match self {
            Self::Unenforced => self.without_unsure(snapshot, |namespace| {
                enforcement.is_enforced_everywhere(namespace)
            }),
            Self::LeftToNpm => {
                let applies =
                    !snapshot.cluster_policies.is_empty() && !enforcement.without_guardrails().is_empty();
                applies.then(|| Snapshot {
                    cluster_policies: Vec::new(),
                    ..snapshot.clone()
                })
            }
            Self::Unread => self.without_unsure(snapshot, |namespace| {
                !snapshot.inventory.may_hide_pods(|name| name == namespace, false)
            }),
        }
    }

    /// Lifts the policies of each namespace that is not sure to be governed by them.
    fn without_unsure(self, snapshot: &Snapshot, is_sure: impl Fn(&str) -> bool) -> Option<Snapshot> {
        let names = snapshot.namespaces.iter().map(|namespace| &*namespace.name);
        let in_doubt = Vec::from_iter(names.filter(|name| !is_sure(name)));
        if in_doubt.is_empty() {
            return None;
        }
        let mut worst = snapshot.clone();
        worst.policies.retain(|policy| is_sure(&policy.name.namespace));
        let elsewhere = Requirement {
            key: NAMESPACE_NAME_LABEL.into(),
            operator: Operator::NotIn(in_doubt.into_iter().collect()),
        };
        for policy in &mut worst.cluster_policies {
            // Nothing that is installed in a namespace can override the Admin tier.
            if matches!(self, Self::Unenforced) || policy.tier != ClusterTier::Admin {
                let namespaces = policy.subject.namespaces.requirements().chain([&elsewhere]);
                policy.subject.namespaces = namespaces.cloned().collect();
            }
        }
        // The empty name stands for every other namespace.
        if !is_sure("") {
            worst.cluster_policies.clear();
        }
        Some(worst)
    }
}
