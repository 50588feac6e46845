//! A map that takes a [`Delta`] and says what really changed.

use std::collections::BTreeMap;

use fairlead_model::Delta;

#[derive(Debug)]
pub(super) struct Table<K, T> {
    pub rows: BTreeMap<K, T>,
    /// Whether a complete list has arrived.
    pub synced: bool,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self {
            rows: BTreeMap::new(),
            synced: false,
        }
    }
}

impl<K: Ord + Clone, T: PartialEq> Table<K, T> {
    /// Returns the keys whose rows changed, each once and with its former row. A list keeps its order.
    pub fn apply<U: Into<T>>(&mut self, delta: Delta<K, U>, key_of: impl Fn(&T) -> K) -> Vec<(K, Option<T>)> {
        match delta {
            Delta::Put(row) => {
                let row = row.into();
                self.put(key_of(&row), row).into_iter().collect()
            }
            Delta::Delete(key) => self
                .rows
                .remove(&key)
                .map(|old| (key, Some(old)))
                .into_iter()
                .collect(),
            Delta::Replace(rows) => {
                self.synced = true;
                let rows: Vec<T> = rows.into_iter().map(U::into).collect();
                // Of two rows with one key, the later counts.
                let positions: BTreeMap<K, usize> = rows.iter().map(&key_of).zip(0..).collect();
                let gone = self.rows.extract_if(.., |key, _| !positions.contains_key(key));
                let mut changed: Vec<_> = gone.map(|(key, old)| (key, Some(old))).collect();
                for (position, row) in rows.into_iter().enumerate() {
                    let key = key_of(&row);
                    if positions.get(&key) == Some(&position) {
                        changed.extend(self.put(key, row));
                    }
                }
                drop(positions);
                // Filled in order, a tree is half empty. Built in one go, it is full.
                self.rows = std::mem::take(&mut self.rows).into_iter().collect();
                changed
            }
        }
    }

    fn put(&mut self, key: K, row: T) -> Option<(K, Option<T>)> {
        if self.rows.get(&key) == Some(&row) {
            return None;
        }
        let old = self.rows.insert(key.clone(), row);
        Some((key, old))
    }
}
