//! A ClusterNetworkPolicy: rules of a cluster's administrators, evaluated before or after NetworkPolicy.

use crate::address::AddressSet;
use crate::domain::DomainPattern;
use crate::labels::{Labels, Selector};
use crate::plan::{Action, TierKind};
use crate::policy::{ByDirection, Direction, PodQuery};
use crate::ports::Ports;
use crate::{FieldError, ObjectName, Uid};

/// Other groups have kinds of the same name.
pub const GROUP: &str = "policy.networking.k8s.io";
pub const KIND: &str = "ClusterNetworkPolicy";
pub const RESOURCE: &str = "clusternetworkpolicies";
/// The versions whose fields are known, the newest first.
pub const VERSIONS: &[&str] = &["v1alpha2"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClusterNetworkPolicy {
    /// It has no namespace.
    pub name: ObjectName,
    pub uid: Uid,
    pub tier: ClusterTier,
    /// `None` if the tier or the priority could not be read. The policy is then first in the Admin tier.
    pub priority: Option<u16>,
    pub subject: PodQuery,
    pub rules: ByDirection<Vec<ClusterRule>>,
    /// The fields that could not be read. The other fields already fail closed for them: an Accept matches
    /// less, and a Deny or a Pass has become a Deny that matches more.
    pub faults: Vec<FieldError>,
}

impl ClusterNetworkPolicy {
    /// Policies are evaluated in ascending order of this. The API leaves ties open, and the name settles them.
    pub fn order(&self) -> (ClusterTier, Option<u16>, &str) {
        (self.tier, self.priority, &self.name.name)
    }

    pub fn all_rules(&self) -> impl Iterator<Item = (Direction, &ClusterRule)> {
        self.rules
            .iter()
            .flat_map(|(direction, rules)| rules.iter().map(move |rule| (direction, rule)))
    }

    pub fn has_domain_names(&self) -> bool {
        let mut peers = self.rules.egress.iter().flat_map(ClusterRule::listed_peers);
        peers.any(|peer| matches!(peer, ClusterPeer::Domains(_)))
    }

    /// Whether the policy may select a pod of this namespace. `labels` is `None` until the namespace is seen.
    pub fn may_select_namespace(&self, name: &str, labels: Option<&Labels>) -> bool {
        self.subject.may_match_namespace(name, labels)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ClusterTier {
    Admin,
    Baseline,
}

impl From<ClusterTier> for TierKind {
    fn from(tier: ClusterTier) -> Self {
        match tier {
            ClusterTier::Admin => Self::Admin,
            ClusterTier::Baseline => Self::Baseline,
        }
    }
}

/// Matches traffic that has one of its peers and one of its ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClusterRule {
    /// Position in `spec.ingress` or `spec.egress`.
    pub index: usize,
    pub name: Option<Box<str>>,
    pub action: Action,
    /// `None` is every address. Only the Deny that replaces an unreadable rule has it.
    pub peers: Option<Vec<ClusterPeer>>,
    pub ports: Ports,
    /// The destination pod gives each its number and its protocol.
    pub named_ports: Vec<Box<str>>,
}

impl ClusterRule {
    pub fn listed_peers(&self) -> impl Iterator<Item = &ClusterPeer> {
        self.peers.iter().flatten()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ClusterPeer {
    /// A `namespaces` or a `pods` peer. An ingress rule has no other kind.
    Pods(PodQuery),
    Networks(AddressSet),
    /// The addresses of these nodes, and not those of their pods.
    Nodes(Selector),
    /// Only an Accept has them.
    Domains(Vec<DomainPattern>),
}
