//! One pod's allowed addresses, ordered by deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use fairlead_model::domain::DomainPattern;

pub type Key = (DomainPattern, IpAddr);

#[derive(Clone, Debug)]
pub struct Entry {
    pub deadline: Instant,
    /// The name that matched the pattern. It is unknown for an address that was found in the dataplane.
    pub name: Option<Arc<str>>,
}

impl Entry {
    /// Takes the later deadline, and the name that came with it.
    pub fn extend(&mut self, other: Self) {
        if other.deadline > self.deadline {
            self.deadline = other.deadline;
            self.name = other.name.or(self.name.take());
        } else {
            self.name = self.name.take().or(other.name);
        }
    }
}

/// Entries that are added together, and so must not evict each other.
#[derive(Debug, Default)]
pub struct Batch(pub BTreeMap<Key, Entry>);

impl Batch {
    pub fn add(&mut self, key: Key, entry: Entry) {
        match self.0.get_mut(&key) {
            Some(known) => known.extend(entry),
            None => drop(self.0.insert(key, entry)),
        }
    }
}

#[derive(Debug, Default)]
pub struct Learned {
    entries: BTreeMap<Key, Entry>,
    by_deadline: BTreeSet<(Instant, Key)>,
}

impl Learned {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Entry)> {
        self.entries.iter()
    }

    pub fn get(&self, key: &Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn insert(&mut self, key: Key, entry: Entry) {
        self.remove(&key);
        self.by_deadline.insert((entry.deadline, key.clone()));
        self.entries.insert(key, entry);
    }

    pub fn remove(&mut self, key: &Key) -> Option<Entry> {
        let (key, entry) = self.entries.remove_entry(key)?;
        self.by_deadline.remove(&(entry.deadline, key));
        Some(entry)
    }

    pub fn retain(&mut self, keep: impl Fn(&Key) -> bool) {
        self.entries.retain(|key, _| keep(key));
        self.by_deadline.retain(|(_, key)| keep(key));
    }

    pub fn earliest_deadline(&self) -> Option<Instant> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_earliest(&mut self) -> Option<Key> {
        let (_, key) = self.by_deadline.pop_first()?;
        self.entries.remove(&key);
        Some(key)
    }
}
