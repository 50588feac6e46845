//! Line numbers of fields. They are looked up after reading, and only for the fields that a diagnostic or
//! a policy rule needs, so that the other fields of a large dump carry none.

use std::collections::BTreeMap;

/// Identifies a field in a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FieldPath {
    /// The position of the field's document among those that are mappings.
    pub document: usize,
    /// A path such as `items[2].spec.ingress[0]`.
    pub path: String,
}

impl FieldPath {
    /// `field` is a relative path, and may be empty.
    pub fn join(&self, field: &str) -> Self {
        let dot = if self.path.is_empty() || field.is_empty() {
            ""
        } else {
            "."
        };
        Self {
            document: self.document,
            path: format!("{}{dot}{field}", self.path),
        }
    }

    /// Escapes the key as a `FieldError` does.
    pub(super) fn key(&self, key: &str) -> Self {
        self.join(&key.escape_debug().to_string())
    }

    pub(super) fn index(&self, index: usize) -> Self {
        Self {
            document: self.document,
            path: format!("{}[{index}]", self.path),
        }
    }

    /// Yields this path first, and the document's root last.
    fn ancestors(&self) -> impl Iterator<Item = Self> {
        let separators = self.path.rmatch_indices(['.', '[']).map(|(position, _)| position);
        let ends = [self.path.len()].into_iter().chain(separators).chain([0]);
        ends.map(|end| Self {
            document: self.document,
            path: self.path[..end].into(),
        })
    }
}

/// Holds the wanted fields and their ancestors, each with its line once that is found.
#[derive(Default)]
pub(crate) struct Lines(BTreeMap<FieldPath, Option<u64>>);

impl Lines {
    pub(super) fn wanted<'a>(paths: impl Iterator<Item = &'a FieldPath>) -> Self {
        Self(
            paths
                .flat_map(FieldPath::ancestors)
                .map(|path| (path, None))
                .collect(),
        )
    }

    pub(super) fn wants(&self, path: &FieldPath) -> bool {
        self.0.contains_key(path)
    }

    pub(super) fn last_document(&self) -> Option<usize> {
        self.0.last_key_value().map(|(path, _)| path.document)
    }

    /// Of two equal keys, the later wins.
    pub(super) fn record(&mut self, path: &FieldPath, line: u64) {
        if let Some(known) = self.0.get_mut(path) {
            *known = Some(line);
        }
    }

    /// A field that is absent, or that comes from an alias, gets the line of its nearest ancestor.
    pub fn of(&self, path: &FieldPath) -> Option<u64> {
        path.ancestors().find_map(|path| *self.0.get(&path)?)
    }
}
