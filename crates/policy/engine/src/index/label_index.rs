//! Finds the selectors that a pod may match, without trying the others.
//!
//! Each selector is filed under one label that it requires of the pod, and one that it requires of the pod's
//! namespace. A pod's own labels then lead to its candidates, which the caller still has to match.

use std::collections::HashMap;

use fairlead_model::labels::{Labels, Operator, Requirement, Selector};
use fairlead_model::policy::PodQuery;

/// A selector is filed under each pair of a namespace's value and a pod's, so one list must be this short.
const MAX_SHORT_LIST: usize = 8;

#[derive(Debug)]
pub struct QueryIndex<T>(ByLabel<ByLabel<Vec<T>>>);

impl<T: Clone> QueryIndex<T> {
    pub fn new(queries: &[(PodQuery, T)]) -> Self {
        let of_namespaces = LabelCounts::of(queries.iter().map(|(query, _)| &query.namespaces));
        let of_pods = LabelCounts::of(queries.iter().map(|(query, _)| &query.pods));
        let is_long = |required: &Requirement| values(required).len() > MAX_SHORT_LIST;
        let mut index = ByLabel::<ByLabel<Vec<T>>>::default();
        for (query, item) in queries {
            let pod = of_pods.rarest(&query.pods);
            let namespace = of_namespaces
                .rarest(&query.namespaces)
                .filter(|namespace| !(is_long(namespace) && pod.is_some_and(is_long)));
            index.edit(namespace, |by_pod| {
                by_pod.edit(pod, |items| items.push(item.clone()))
            });
        }
        Self(index)
    }

    /// Returns lists that keep the order in which their items were given. No selector is in two of them.
    pub fn candidates<'a>(&'a self, namespace: &'a Labels, pod: &'a Labels) -> impl Iterator<Item = &'a [T]> {
        let lists = self.0.get(namespace).flat_map(move |by_pod| by_pod.get(pod));
        lists.map(Vec::as_slice)
    }

    /// Whether any pod of the namespace can have candidates.
    pub fn covers(&self, namespace: &Labels) -> bool {
        self.0.get(namespace).next().is_some()
    }
}

#[derive(Debug, Default)]
struct ByLabel<T> {
    whatever_the_labels: Option<T>,
    by_key: HashMap<String, ByValue<T>>,
}

#[derive(Debug, Default)]
struct ByValue<T> {
    whatever_the_value: Option<T>,
    by_value: HashMap<String, T>,
}

impl<T: Default> ByLabel<T> {
    fn edit(&mut self, required: Option<&Requirement>, mut edit: impl FnMut(&mut T)) {
        let Some(required) = required else {
            return edit(self.whatever_the_labels.get_or_insert_default());
        };
        let of_key = self.by_key.entry(required.key.clone()).or_default();
        if required.operator == Operator::Exists {
            edit(of_key.whatever_the_value.get_or_insert_default());
        }
        for value in values(required) {
            edit(of_key.by_value.entry(value.clone()).or_default());
        }
    }

    fn get<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a T> {
        let of_label = |(key, value): (&str, &str)| {
            let of_key = self.by_key.get(key)?;
            Some(of_key.whatever_the_value.iter().chain(of_key.by_value.get(value)))
        };
        let by_labels = labels.iter().filter_map(of_label).flatten();
        self.whatever_the_labels.iter().chain(by_labels)
    }
}

/// How many selectors ask for each label. One that few ask for is likely to be on few pods.
struct LabelCounts<'a>(HashMap<(&'a str, &'a str), usize>);

impl<'a> LabelCounts<'a> {
    fn of(selectors: impl Iterator<Item = &'a Selector>) -> Self {
        let mut counts = HashMap::new();
        for required in selectors.flat_map(Selector::requirements) {
            for value in values(required) {
                *counts.entry((&*required.key, &**value)).or_default() += 1;
            }
        }
        Self(counts)
    }

    /// Returns `None` if a pod with no labels matches the selector.
    fn rarest(&self, selector: &'a Selector) -> Option<&'a Requirement> {
        let frequency = |required: &&'a Requirement| {
            let count = |value: &'a String| self.0.get(&(&*required.key, &**value));
            let total: usize = values(required).iter().filter_map(count).sum();
            (required.operator == Operator::Exists, total)
        };
        let needs_its_label = |required: &&Requirement| !required.matches(None);
        selector
            .requirements()
            .filter(needs_its_label)
            .min_by_key(frequency)
    }
}

fn values(required: &Requirement) -> &[String] {
    match &required.operator {
        Operator::In(values) => values,
        Operator::NotIn(_) | Operator::Exists | Operator::DoesNotExist => &[],
    }
}
