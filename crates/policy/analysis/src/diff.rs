//! Compares two states of a cluster, and says which connections a change opens and closes.

use std::collections::BTreeSet;

use fairlead_model::unsupported::{UnsupportedPolicies, UnsupportedPolicy};

use crate::{AllowedConnection, ClusterView, Matrix};

/// The cluster before or after the change.
pub struct DiffSide<'a> {
    pub view: ClusterView<'a>,
    pub unsupported: &'a UnsupportedPolicies,
}

/// Policies with no pods would compare as equal whatever they say, so such a side is refused.
#[derive(Debug, thiserror::Error)]
#[error("{side} has policies but no pods or workloads to evaluate them on; add those, or use cluster+PATH")]
pub struct NoWorkloads {
    side: &'static str,
}

pub struct Diff {
    opened: Matrix,
    closed: Matrix,
    /// The unsupported policies of both sides.
    pub unsupported: UnsupportedPolicies,
    /// The unsupported policies that are on one side only, or are not known to be the same on both.
    pub changed_unsupported: BTreeSet<UnsupportedPolicy>,
    /// False if an unsupported policy may have changed, which may open or close any connection.
    pub is_complete: bool,
}

impl Diff {
    /// With a `namespace`, only connections that start or end in it are compared.
    pub fn new(old: &DiffSide<'_>, new: &DiffSide<'_>, namespace: Option<&str>) -> Result<Self, NoWorkloads> {
        for (side, view) in [("OLD", &old.view), ("NEW", &new.view)] {
            if view.groups.is_empty() && !view.policies.is_empty() {
                return Err(NoWorkloads { side });
            }
        }
        let mut unsupported = old.unsupported.clone();
        unsupported.found.extend(new.unsupported.found.clone());
        unsupported.unlisted.extend(new.unsupported.unlisted.clone());
        let changed_unsupported: BTreeSet<_> = unsupported
            .found
            .keys()
            .filter(|policy| old.unsupported.found.get(policy) != new.unsupported.found.get(policy))
            .cloned()
            .collect();
        // A kind that only one side could not list may have lost or gained a policy.
        let same_kinds_listed = old
            .unsupported
            .unlisted
            .keys()
            .eq(new.unsupported.unlisted.keys());

        let before = Matrix::of(&old.view, namespace);
        let after = Matrix::of(&new.view, namespace);
        Ok(Self {
            opened: after.without(&before),
            closed: before.without(&after),
            is_complete: changed_unsupported.is_empty() && same_kinds_listed,
            unsupported,
            changed_unsupported,
        })
    }

    pub fn opened(&self) -> Vec<AllowedConnection<'_>> {
        self.opened.connections()
    }

    pub fn closed(&self) -> Vec<AllowedConnection<'_>> {
        self.closed.connections()
    }
}
