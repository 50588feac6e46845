//! Leads from a pod to the peer sets that it may be in.

use std::sync::Arc;

use fairlead_model::labels::Selector;
use fairlead_model::pod::Pod;
use fairlead_model::policy::PodQuery;

use super::label_index::QueryIndex;
use super::namespaces::NamespaceLabels;
use super::set_query::{Membership, SetQuery};

/// A query, and a position among its selectors.
type Candidate = (Arc<SetQuery>, usize);

#[derive(Debug)]
pub(super) struct SetIndex {
    /// The sets that have only pods that match for certain.
    certain: QueryIndex<Candidate>,
    /// The sets of Deny rules, for a pod whose labels and namespace are known.
    possible: QueryIndex<Candidate>,
    /// The sets that can have a pod of an unseen namespace, by the pod's labels alone.
    for_unseen: QueryIndex<Candidate>,
    /// No label leads to the sets of an unreadable pod.
    for_unreadable: Vec<Candidate>,
}

impl SetIndex {
    pub fn new<'a>(queries: impl Iterator<Item = &'a Arc<SetQuery>>) -> Self {
        let mut certain = Vec::new();
        let mut possible = Vec::new();
        let mut for_unseen = Vec::new();
        let mut for_unreadable = Vec::new();
        for query in queries {
            for (position, key) in query.pods.iter().enumerate() {
                let candidate = (query.clone(), position);
                if query.membership == Membership::Certain {
                    certain.push((key.clone(), candidate));
                    continue;
                }
                if query.membership == Membership::Possible {
                    possible.push((key.clone(), candidate.clone()));
                }
                let in_any_namespace = PodQuery {
                    namespaces: Selector::default(),
                    pods: key.pods.clone(),
                };
                for_unseen.push((in_any_namespace, candidate.clone()));
                for_unreadable.push(candidate);
            }
        }
        Self {
            certain: QueryIndex::new(&certain),
            possible: QueryIndex::new(&possible),
            for_unseen: QueryIndex::new(&for_unseen),
            for_unreadable,
        }
    }

    /// The caller still has to match them. None comes twice.
    pub fn candidates<'a>(
        &'a self,
        pod: &'a Pod,
        namespace: &'a NamespaceLabels,
    ) -> impl Iterator<Item = &'a Candidate> {
        let of_denies = match namespace.all() {
            Some(_) => &self.possible,
            None => &self.for_unseen,
        };
        let by_labels = [&self.certain, of_denies]
            .into_iter()
            .filter(|_| !pod.is_unreadable)
            .flat_map(|index| index.candidates(&namespace.known, &pod.labels));
        by_labels
            .chain(pod.is_unreadable.then_some(&self.for_unreadable[..]))
            .flatten()
    }

    /// Whether any pod of the namespace can have candidates.
    pub fn covers(&self, namespace: &NamespaceLabels) -> bool {
        !self.for_unreadable.is_empty() || self.certain.covers(&namespace.known)
    }
}
