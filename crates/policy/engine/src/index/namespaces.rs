//! The namespaces, as selectors see them.

use std::sync::Arc;

use fairlead_model::labels::Labels;
use fairlead_model::pod::Namespace;

use super::store::Store;

pub(super) type Namespaces = Store<Arc<str>, Namespace>;

/// What is known of a namespace's labels.
pub(super) struct NamespaceLabels {
    /// A namespace that has not been seen yet has only its name here.
    pub known: Labels,
    is_seen: bool,
}

impl NamespaceLabels {
    pub fn new(name: &str, namespace: Option<&Namespace>) -> Self {
        let known = match namespace {
            Some(namespace) => namespace.labels.clone(),
            None => Namespace::new(name, &Labels::default()).labels,
        };
        Self {
            known,
            is_seen: namespace.is_some(),
        }
    }

    pub fn all(&self) -> Option<&Labels> {
        self.is_seen.then_some(&self.known)
    }
}

impl Namespaces {
    pub fn labels(&self, name: &str) -> NamespaceLabels {
        NamespaceLabels::new(name, self.objects.get(name))
    }
}
