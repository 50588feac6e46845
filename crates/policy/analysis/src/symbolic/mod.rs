//! Reasons about pods and namespaces that the input does not contain.
//!
//! Namespaces are tried one by one: those that the input or a selector names, and two that nothing names. Within a
//! pair of them, a [`Scenario`] turns the policies into a formula over the labels, addresses and ports that are
//! unknown, and the [`Solver`] finds an [`Example`] or shows that there is none.

mod example;
mod formula;
mod scenario;
mod solver;

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Selector};
use fairlead_model::policy::{Direction, PodQuery};

pub use self::example::{Example, ExampleEnd, ExamplePod};
pub(crate) use self::formula::{Formula, Model, Test, Variable};
pub(crate) use self::scenario::{ANY_NAMESPACE, End, IS_NEW_NODE, Scenario};
pub(crate) use self::solver::Solver;
pub use self::solver::TooComplex;
use crate::classes::Side;
use crate::tiers::Policy;

/// Every namespace that can make a difference.
pub(crate) struct Namespaces {
    names: Vec<String>,
    /// Some side has a Namespace object for these. Any other may have any labels.
    declared: BTreeSet<String>,
}

impl Namespaces {
    /// `more` are selectors from outside the policies.
    pub fn of<'s>(sides: &[&'s Side<'_>], more: impl IntoIterator<Item = &'s Selector>) -> Self {
        let mut selectors = Vec::from_iter(more);
        let mut known = BTreeSet::new();
        let mut declared = BTreeSet::new();
        for side in sides {
            for namespace in side.view.namespaces {
                known.insert(&*namespace.name);
                if !side.view.undeclared_namespaces.contains(&namespace.name) {
                    declared.insert(namespace.name.to_string());
                }
            }
            for policy in &side.policies {
                selectors.push(&policy.subject.namespaces);
                for rule in Direction::BOTH
                    .into_iter()
                    .flat_map(|direction| policy.rules(direction))
                {
                    for query in rule.queries() {
                        selectors.push(&query.namespaces);
                    }
                }
            }
        }
        for required in selectors.into_iter().flat_map(Selector::requirements) {
            if let Operator::In(names) | Operator::NotIn(names) = &required.operator
                && required.key == NAMESPACE_NAME_LABEL
            {
                known.extend(names.iter().map(String::as_str));
            }
        }
        // The two ends may be in different new namespaces.
        let new = solver::unused_names(&known).take(2);
        Self {
            names: new.chain(known.iter().map(|name| (*name).to_owned())).collect(),
            declared,
        }
    }

    pub fn declared(&self) -> impl Iterator<Item = &str> {
        self.declared.iter().map(String::as_str)
    }

    pub fn is_declared(&self, name: &str) -> bool {
        self.declared.contains(name)
    }

    /// Returns an unknown pod in each namespace where `query` may match one.
    pub fn ends<'s>(&'s self, query: &'s PodQuery, side: &Side<'_>) -> Vec<End<'s>> {
        let may_match = |name: &&String| {
            let labels = self.is_declared(name).then(|| side.namespace_labels(name));
            query.may_match_namespace(name, labels.as_ref())
        };
        let names = named_namespaces(query).unwrap_or(&self.names);
        names
            .iter()
            .filter(may_match)
            .map(|name| End::Unknown(name))
            .collect()
    }
}

/// Returns the only namespaces that a query can match, if it lists them by name.
pub(crate) fn named_namespaces(query: &PodQuery) -> Option<&[String]> {
    query
        .namespaces
        .requirements()
        .find_map(|required| match &required.operator {
            Operator::In(names) if required.key == NAMESPACE_NAME_LABEL => Some(&**names),
            _ => None,
        })
}

/// A side, with its policies filed by the namespaces that they can select in.
pub(crate) struct Rules<'s, 'a> {
    pub side: &'s Side<'a>,
    /// `None` holds the policies that name no namespace.
    by_namespace: BTreeMap<Option<&'s str>, Vec<usize>>,
}

impl<'s, 'a> Rules<'s, 'a> {
    pub fn of(side: &'s Side<'a>) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (position, policy) in side.policies.iter().enumerate() {
            let Some(names) = named_namespaces(&policy.subject) else {
                by_namespace.entry(None).or_default().push(position);
                continue;
            };
            for name in names {
                by_namespace
                    .entry(Some(name.as_str()))
                    .or_default()
                    .push(position);
            }
        }
        Self { side, by_namespace }
    }

    pub fn has_cluster_policies(&self) -> bool {
        !self.side.view.cluster.cluster_policies().is_empty()
    }

    /// Returns the policies that can select a pod of the namespace, in order.
    fn in_namespace(&self, name: &str) -> Vec<&'s Policy<'a>> {
        let by_namespace: &BTreeMap<Option<&str>, _> = &self.by_namespace;
        let lists = [None, Some(name)].map(|key| by_namespace.get(&key));
        let mut positions: Vec<_> = lists.into_iter().flatten().flatten().copied().collect();
        positions.sort_unstable();
        positions
            .into_iter()
            .map(|position| &self.side.policies[position])
            .collect()
    }
}
