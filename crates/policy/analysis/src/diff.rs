//! Compares two states of a cluster, and says which connections a change opens and closes.

use std::collections::BTreeSet;

use fairlead_model::ObjectName;
use fairlead_model::unsupported::{UnsupportedPolicies, UnsupportedPolicy};

use crate::classes::Side;
use crate::matrix::Comparison;
use crate::{ClusterView, Connections, Exposure, TooComplex, exposure};

/// The cluster before or after the change.
pub struct DiffSide<'a> {
    pub view: ClusterView<'a>,
    pub unsupported: &'a UnsupportedPolicies,
}

/// The search for what unknown pods gain was cut off, so nothing can be called safe.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot tell what the change opens{}: {}; split the change, or use fewer distinct label keys",
    .policy.as_ref().map(|policy| format!(" through {}NetworkPolicy {policy}", if policy.is_cluster_scoped() { "Cluster" } else { "" })).unwrap_or_default(),
    TooComplex
)]
pub struct Undecided {
    pub policy: Option<ObjectName>,
}

/// What one side allows and the other does not.
pub struct Difference<'a> {
    pub connections: Connections<'a>,
    pub exposure: Vec<Exposure<'a>>,
}

impl<'a> Difference<'a> {
    fn new(after: &Side<'a>, before: &Side<'a>, namespace: Option<&str>) -> Result<Self, Undecided> {
        let comparison = Comparison {
            after,
            before: Some(before),
            with_causes: true,
        };
        let connections = comparison.connections(namespace);
        Ok(Self {
            exposure: exposure::changed(after, before, &connections, namespace)?,
            connections,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty() && self.exposure.is_empty()
    }
}

pub struct Diff<'a> {
    pub opened: Difference<'a>,
    pub closed: Difference<'a>,
    /// The unsupported policies of both sides.
    pub unsupported: UnsupportedPolicies,
    /// The unsupported policies that are on one side only, or are not known to be the same on both.
    pub changed_unsupported: BTreeSet<UnsupportedPolicy>,
    /// False if an unsupported policy may have changed, which may open or close any connection.
    pub is_complete: bool,
}

impl<'a> Diff<'a> {
    /// With a `namespace`, only connections that start or end in it are compared.
    pub fn new(
        old: &'a DiffSide<'a>,
        new: &'a DiffSide<'a>,
        namespace: Option<&str>,
    ) -> Result<Self, Undecided> {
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

        let [before, after] = Side::all([&old.view, &new.view]);
        Ok(Self {
            opened: Difference::new(&after, &before, namespace)?,
            closed: Difference::new(&before, &after, namespace)?,
            is_complete: changed_unsupported.is_empty() && same_kinds_listed,
            unsupported,
            changed_unsupported,
        })
    }
}
