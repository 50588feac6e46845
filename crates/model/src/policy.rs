//! A NetworkPolicy with its defaults applied.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use serde::Serialize;

use crate::address::AddressSet;
use crate::labels::{Labels, NAMESPACE_NAME_LABEL, Requirement, Selector};
use crate::pod::Pod;
use crate::ports::{PortName, Ports};
use crate::{FieldError, ObjectName, Uid};

/// The most rules, ports, address ranges and label values that one namespace's policies may have.
pub const MAX_ENTRIES: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NetworkPolicy {
    pub name: ObjectName,
    pub uid: Uid,
    pub pod_selector: Selector,
    /// `None` for a direction that the policy does not isolate.
    pub rules: ByDirection<Option<Vec<PolicyRule>>>,
    /// The fields that could not be read. The policy then fails closed: an invalid entry is left out, and
    /// an invalid `podSelector` selects the whole namespace and allows nothing.
    pub faults: Vec<FieldError>,
    /// The policy alone is past [`MAX_ENTRIES`], so its rules were not read.
    pub is_oversized: bool,
}

impl NetworkPolicy {
    pub fn all_rules(&self) -> impl Iterator<Item = (Direction, &PolicyRule)> {
        self.rules
            .iter()
            .flat_map(|(direction, rules)| rules.iter().flatten().map(move |rule| (direction, rule)))
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        self.name.namespace == pod.name.namespace
            && (pod.is_unreadable || self.pod_selector.matches(&pod.labels))
    }
}

/// Matches traffic that has one of its peers and one of its ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PolicyRule {
    /// Position in `spec.ingress` or `spec.egress`.
    pub index: usize,
    /// `None` is every address.
    pub peers: Option<Vec<Peer>>,
    pub ports: Ports,
    pub named_ports: Vec<PortName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    Pods(PodQuery),
    /// An `ipBlock`, with its `except` entries taken out.
    Block(AddressSet),
}

/// Pods, chosen by their own labels and their namespace's. The default is every pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodQuery {
    pub namespaces: Selector,
    pub pods: Selector,
}

impl PodQuery {
    pub fn in_namespace(namespace: &str, pods: Selector) -> Self {
        Self {
            namespaces: Selector::from_iter([Requirement::equals(NAMESPACE_NAME_LABEL, namespace)]),
            pods,
        }
    }

    /// Whether the answer depends on more than a namespace's name.
    pub fn reads_namespace_labels(&self) -> bool {
        self.namespaces
            .requirements()
            .any(|requirement| requirement.key != NAMESPACE_NAME_LABEL)
    }

    /// `labels` is `None` for a namespace that has not been seen yet. Taking that for "no labels"
    /// would let its pods through `NotIn` and `DoesNotExist`.
    pub fn matches_namespace(&self, name: &str, labels: Option<&Labels>) -> bool {
        match labels {
            Some(labels) => self.namespaces.matches(labels),
            None => self
                .namespaces
                .requirements()
                .all(|r| r.key == NAMESPACE_NAME_LABEL && r.matches(Some(name))),
        }
    }

    /// As [`Self::matches_namespace`], but an unseen namespace matches unless its name rules it out. A rule
    /// that denies needs this, because it must not miss a pod.
    pub fn may_match_namespace(&self, name: &str, labels: Option<&Labels>) -> bool {
        match labels {
            Some(labels) => self.namespaces.matches(labels),
            None => self
                .namespaces
                .requirements()
                .all(|r| r.key != NAMESPACE_NAME_LABEL || r.matches(Some(name))),
        }
    }
}

impl fmt::Display for PodQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "namespaces({}) pods({})", self.namespaces, self.pods)
    }
}

/// The policy rule that something came from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// A name without a namespace is that of a ClusterNetworkPolicy.
    pub policy: Arc<ObjectName>,
    /// Position in `spec.ingress` or `spec.egress`.
    pub rule: usize,
}

/// The direction of a connection, as seen from the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

/// The field names are keys in the output of `fairlead compile -o json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ByDirection<T> {
    pub ingress: T,
    pub egress: T,
}

impl<T> ByDirection<T> {
    pub fn from_fn(mut make: impl FnMut(Direction) -> T) -> Self {
        Self {
            ingress: make(Direction::Ingress),
            egress: make(Direction::Egress),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Direction, &T)> {
        Direction::BOTH
            .into_iter()
            .map(|direction| (direction, &self[direction]))
    }
}

impl<T> Index<Direction> for ByDirection<T> {
    type Output = T;

    fn index(&self, direction: Direction) -> &T {
        match direction {
            Direction::Ingress => &self.ingress,
            Direction::Egress => &self.egress,
        }
    }
}

impl<T> IndexMut<Direction> for ByDirection<T> {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Ingress => &mut self.ingress,
            Direction::Egress => &mut self.egress,
        }
    }
}
