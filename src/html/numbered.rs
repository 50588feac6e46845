//! Lets the page's data refer to a value by its position.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

/// Holds each distinct value once, and is written as a list in the order of their numbers.
pub struct Numbered<T>(BTreeMap<T, usize>);

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord> Numbered<T> {
    pub fn number(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }
}

impl<T: Serialize> Serialize for Numbered<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let by_number: BTreeMap<_, _> = self.0.iter().map(|(value, number)| (number, value)).collect();
        serializer.collect_seq(by_number.values())
    }
}
