//! Labels and label selectors.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// The label by which every namespace carries its own name.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

pub(crate) type Label = (Arc<str>, Arc<str>);

/// An object's labels, sorted by key.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels(pub(crate) Arc<[Label]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        let position = self
            .0
            .binary_search_by(|(candidate, _)| (**candidate).cmp(key))
            .ok()?;
        Some(&self.0[position].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }
}

impl<S: Into<Arc<str>>> FromIterator<(S, S)> for Labels {
    /// Of two values for one key, the later wins.
    fn from_iter<I: IntoIterator<Item = (S, S)>>(labels: I) -> Self {
        let mut sorted = BTreeMap::new();
        sorted.extend(labels.into_iter().map(|(key, value)| (key.into(), value.into())));
        Self(sorted.into_iter().collect())
    }
}

/// A sorted set of label values. Most have one value, for which a `BTreeSet` would take ten times the memory.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Values(Box<[String]>);

impl Values {
    pub fn contains(&self, value: &str) -> bool {
        self.0
            .binary_search_by(|candidate| candidate.as_str().cmp(value))
            .is_ok()
    }
}

impl Deref for Values {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

impl<S: Into<String>> FromIterator<S> for Values {
    fn from_iter<I: IntoIterator<Item = S>>(values: I) -> Self {
        Self(
            values
                .into_iter()
                .map(Into::into)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
        )
    }
}

/// This text is part of the names of sets, in the kernel and in saved state.
impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operator {
    In(Values),
    NotIn(Values),
    Exists,
    DoesNotExist,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
}

impl Requirement {
    pub fn equals(key: &str, value: &str) -> Self {
        Self {
            key: key.into(),
            operator: Operator::In(Values::from_iter([value])),
        }
    }

    pub fn matches(&self, value: Option<&str>) -> bool {
        match &self.operator {
            Operator::In(values) => value.is_some_and(|value| values.contains(value)),
            Operator::NotIn(values) => !value.is_some_and(|value| values.contains(value)),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

impl fmt::Display for Requirement {
    /// Everything is quoted, so that two requirements never print alike.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.operator {
            Operator::In(values) => write!(f, "{:?} in {values:?}", self.key),
            Operator::NotIn(values) => write!(f, "{:?} notin {values:?}", self.key),
            Operator::Exists => write!(f, "{:?}", self.key),
            Operator::DoesNotExist => write!(f, "!{:?}", self.key),
        }
    }
}

/// Requirements that must all hold; the default has none and matches everything. Order, repeats and
/// the choice between `matchLabels` and `matchExpressions` make no difference to equality.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(Arc<[Requirement]>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0
            .iter()
            .all(|requirement| requirement.matches(labels.get(&requirement.key)))
    }

    pub fn requirements(&self) -> impl Iterator<Item = &Requirement> {
        self.0.iter()
    }
}

impl FromIterator<Requirement> for Selector {
    fn from_iter<I: IntoIterator<Item = Requirement>>(requirements: I) -> Self {
        Self(BTreeSet::from_iter(requirements).into_iter().collect())
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::write_list(f, self.requirements())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_requirement_prints_as_saved_state_has_it() {
        let operator = Operator::In(Values::from_iter(["b", "a", "b"]));
        assert_eq!(
            Requirement {
                key: "k".into(),
                operator
            }
            .to_string(),
            r#""k" in {"a", "b"}"#
        );
    }

    #[test]
    fn operators_treat_missing_and_empty_values_as_kubernetes_does() {
        let values = || Values::from_iter(["a", ""]);
        let cases = [
            (Operator::In(values()), [true, true, false, false]),
            (Operator::NotIn(values()), [false, false, true, true]),
            (Operator::Exists, [true, true, true, false]),
            (Operator::DoesNotExist, [false, false, false, true]),
        ];
        for (operator, expected) in cases {
            let selector = Selector::from_iter([Requirement {
                key: "k".into(),
                operator,
            }]);
            let labels = [("k", "a"), ("k", ""), ("k", "b"), ("other", "a")];
            assert_eq!(
                labels.map(|label| selector.matches(&Labels::from_iter([label]))),
                expected,
                "{selector}"
            );
        }
    }
}
