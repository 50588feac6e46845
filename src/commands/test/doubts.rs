//! "Never" holds only by the policies that are sure to apply. These are the clusters in which the others do not.

use fairlead_manifests::Snapshot;
use fairlead_policy_analysis::Enforcement;

/// Why a connection that the policies deny may pass.
#[derive(Clone, Copy)]
pub enum Doubt {
    /// A pod may be placed on any node.
    Unenforced,
    Unread,
}

impl Doubt {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Unenforced => "the policies deny it, but not every node enforces them",
            Self::Unread => {
                "the policies deny it, but what was not read may allow it; render that, or pass --ignore-unread"
            }
        }
    }

    /// Returns the cluster without the policies in doubt, or `None` if there are none.
    pub fn worst_case(self, snapshot: &Snapshot) -> Option<Snapshot> {
        let enforcement = Enforcement::new(&snapshot.nodes, &snapshot.pods, &snapshot.inventory);
        let is_sure = |namespace: &str| match self {
            Self::Unenforced => enforcement.is_enforced_everywhere(namespace),
            Self::Unread => !snapshot.inventory.may_hide_pods(|name| name == namespace, false),
        };
        if snapshot
            .namespaces
            .iter()
            .all(|namespace| is_sure(&namespace.name))
        {
            return None;
        }
        let mut worst = snapshot.clone();
        worst.policies.retain(|policy| is_sure(&policy.name.namespace));
        Some(worst)
    }
}
