//! A cache of one kind of object. It applies a [`Delta`], and returns what really changed.

use std::collections::BTreeMap;

use fairlead_model::Delta;

#[derive(Debug)]
pub(super) struct Store<K, T> {
    pub objects: BTreeMap<K, T>,
    /// Whether a complete list has arrived.
    pub synced: bool,
}

impl<K, T> Default for Store<K, T> {
    fn default() -> Self {
        Self {
            objects: BTreeMap::new(),
            synced: false,
        }
    }
}

impl<K: Ord + Clone, T: PartialEq> Store<K, T> {
    /// Returns the keys whose objects changed, each once and with its former object. A list keeps its order.
    pub fn apply(&mut self, delta: Delta<K, T>, key_of: impl Fn(&T) -> K) -> Vec<(K, Option<T>)> {
        match delta {
            Delta::Put(object) => self.put(key_of(&object), object).into_iter().collect(),
            Delta::Delete(key) => self
                .objects
                .remove(&key)
                .map(|old| (key, Some(old)))
                .into_iter()
                .collect(),
            Delta::Replace(objects) => {
                self.synced = true;
                // Of two objects with one key, the later counts.
                let positions: BTreeMap<K, usize> = objects.iter().map(&key_of).zip(0..).collect();
                let gone = self.objects.extract_if(.., |key, _| !positions.contains_key(key));
                let mut changed: Vec<_> = gone.map(|(key, old)| (key, Some(old))).collect();
                for (position, object) in objects.into_iter().enumerate() {
                    let key = key_of(&object);
                    if positions.get(&key) == Some(&position) {
                        changed.extend(self.put(key, object));
                    }
                }
                drop(positions);
                // A tree that is filled in order is half empty, so it is rebuilt in one step.
                self.objects = std::mem::take(&mut self.objects).into_iter().collect();
                changed
            }
        }
    }

    fn put(&mut self, key: K, object: T) -> Option<(K, Option<T>)> {
        if self.objects.get(&key) == Some(&object) {
            return None;
        }
        let old = self.objects.insert(key.clone(), object);
        Some((key, old))
    }
}
