//! Selector matching where labels may be unknown.

use fairlead_model::labels::{Labels, Selector};
use fairlead_model::pod::{PeerNode, Pod};
use fairlead_model::policy::PodQuery;

/// Whether something matches. The order makes `min` an "and", and `max` an "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Certainty {
    No,
    /// The object is unreadable, or its namespace has not been seen.
    Maybe,
    Yes,
}

impl Certainty {
    /// `namespace` is `None` if the pod's namespace has not been seen.
    pub fn of_pod(query: &PodQuery, pod: &Pod, namespace: Option<&Labels>) -> Self {
        let name = &pod.name.namespace;
        if !(pod.is_unreadable || query.pods.matches(&pod.labels)) {
            Self::No
        } else if !pod.is_unreadable && query.matches_namespace(name, namespace) {
            Self::Yes
        } else if query.may_match_namespace(name, namespace) {
            Self::Maybe
        } else {
            Self::No
        }
    }

    pub fn of_node(selector: &Selector, node: &PeerNode) -> Self {
        if node.is_unreadable {
            return Self::Maybe;
        }
        selector.matches(&node.labels).into()
    }

    pub fn any(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().max().unwrap_or(Self::No)
    }
}

impl From<bool> for Certainty {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}
