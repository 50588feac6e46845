//! Network policies of kinds that fairlead does not enforce. They are reported, and never evaluated.

use std::collections::BTreeMap;
use std::fmt;

use crate::digest::Digest;

/// The commands list at most this many policies of each kind in a cluster.
pub const LIST_LIMIT: u32 = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PolicyKind {
    pub group: &'static str,
    pub name: &'static str,
    /// The plural by which RBAC and URLs name it.
    pub resource: &'static str,
    pub is_namespaced: bool,
}

const fn namespaced(group: &'static str, name: &'static str, resource: &'static str) -> PolicyKind {
    PolicyKind {
        group,
        name,
        resource,
        is_namespaced: true,
    }
}

const fn cluster_scoped(group: &'static str, name: &'static str, resource: &'static str) -> PolicyKind {
    PolicyKind {
        group,
        name,
        resource,
        is_namespaced: false,
    }
}

/// The kinds of one group are adjacent. The chart's ClusterRole grants `list` on each.
pub const UNSUPPORTED_KINDS: &[PolicyKind] = &[
    cluster_scoped(
        "policy.networking.k8s.io",
        "AdminNetworkPolicy",
        "adminnetworkpolicies",
    ),
    cluster_scoped(
        "policy.networking.k8s.io",
        "BaselineAdminNetworkPolicy",
        "baselineadminnetworkpolicies",
    ),
    namespaced("cilium.io", "CiliumNetworkPolicy", "ciliumnetworkpolicies"),
    cluster_scoped(
        "cilium.io",
        "CiliumClusterwideNetworkPolicy",
        "ciliumclusterwidenetworkpolicies",
    ),
    namespaced("projectcalico.org", "NetworkPolicy", "networkpolicies"),
    cluster_scoped(
        "projectcalico.org",
        "GlobalNetworkPolicy",
        "globalnetworkpolicies",
    ),
    namespaced("crd.projectcalico.org", "NetworkPolicy", "networkpolicies"),
    cluster_scoped(
        "crd.projectcalico.org",
        "GlobalNetworkPolicy",
        "globalnetworkpolicies",
    ),
    namespaced("crd.antrea.io", "NetworkPolicy", "networkpolicies"),
    cluster_scoped("crd.antrea.io", "ClusterNetworkPolicy", "clusternetworkpolicies"),
    namespaced(
        "networking.k8s.aws",
        "ApplicationNetworkPolicy",
        "applicationnetworkpolicies",
    ),
    cluster_scoped(
        "networking.k8s.aws",
        "ClusterNetworkPolicy",
        "clusternetworkpolicies",
    ),
    namespaced("networking.gke.io", "FQDNNetworkPolicy", "fqdnnetworkpolicies"),
    namespaced("k8s.ovn.org", "EgressFirewall", "egressfirewalls"),
    namespaced(
        "network.openshift.io",
        "EgressNetworkPolicy",
        "egressnetworkpolicies",
    ),
    namespaced("k8s.cni.cncf.io", "MultiNetworkPolicy", "multi-networkpolicies"),
];

impl PolicyKind {
    /// Finds an unsupported kind, in any version of its group.
    pub fn find(api_version: &str, name: &str) -> Option<Self> {
        let group = api_version.split('/').next()?;
        let is_match = |kind: &&Self| kind.group == group && kind.name.eq_ignore_ascii_case(name);
        UNSUPPORTED_KINDS.iter().find(is_match).copied()
    }
}

/// The group is included, as kubectl takes it, because several groups have kinds of the same name.
impl fmt::Display for PolicyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.name, self.group)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnsupportedPolicy {
    pub kind: PolicyKind,
    /// `None` for a cluster-scoped kind.
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for UnsupportedPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

/// Why a cluster may have policies of a kind beyond those that were found.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unlisted {
    #[error("these credentials may not list them")]
    Forbidden,
    #[error("only the first {0} of a kind are listed")]
    Truncated(u32),
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnsupportedPolicies {
    /// Each has a digest that changes when the policy does. One from a file never equals one from a cluster.
    pub found: BTreeMap<UnsupportedPolicy, Digest>,
    pub unlisted: BTreeMap<PolicyKind, Unlisted>,
}

impl UnsupportedPolicies {
    /// Whether it is certain that there are none.
    pub fn is_empty(&self) -> bool {
        self.found.is_empty() && self.unlisted.is_empty()
    }

    /// One sentence for each reason why the list may be incomplete.
    pub fn unlisted_messages(&self) -> Vec<String> {
        let mut by_reason: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (kind, reason) in &self.unlisted {
            by_reason.entry(reason).or_default().push(kind.to_string());
        }
        let message = |(reason, kinds): (&Unlisted, Vec<String>)| {
            format!("cannot tell which {} policies exist: {reason}", kinds.join(", "))
        };
        by_reason.into_iter().map(message).collect()
    }
}
