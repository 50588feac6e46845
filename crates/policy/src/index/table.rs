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
        Self { rows: BTreeMap::new(), synced: false }
    }
}

impl<K: Ord + Clone, T: PartialEq> Table<K, T> {
    /// Returns the keys whose rows changed, each with its former row.
    pub fn apply<U: Into<T>>(&mut self, delta: Delta<K, U>, key_of: impl Fn(&T) -> K) -> Vec<(K, Option<T>)> {
        match delta {
            Delta::Put(row) => {
                let row = row.into();
                self.put(key_of(&row), row).into_iter().collect()
            }
            Delta::Delete(key) => self.rows.remove(&key).map(|old| (key, Some(old))).into_iter().collect(),
            Delta::Replace(rows) => {
                self.synced = true;
                let fresh: BTreeMap<K, T> =
                    rows.into_iter().map(U::into).map(|row| (key_of(&row), row)).collect();
                let gone = self.rows.extract_if(.., |key, _| !fresh.contains_key(key));
                let mut changed: Vec<_> = gone.map(|(key, old)| (key, Some(old))).collect();
                changed.extend(fresh.into_iter().filter_map(|(key, row)| self.put(key, row)));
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
