//! The generator's objects and their history.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use crate::load::{Kind, Object, VERSION};

#[derive(Default)]
pub struct Store {
    /// By kind, then `namespace/name`.
    objects: BTreeMap<Kind, BTreeMap<String, Arc<Object>>>,
    events: Vec<Event>,
    pub version: u64,
    /// A watch from before this gets a 410.
    oldest_version: u64,
    pub pod_pages_served: usize,
    pub is_closed: bool,
}

#[derive(Clone)]
pub struct Event {
    version: u64,
    pub verb: &'static str,
    pub object: Arc<Object>,
}

/// A kind and a field selector.
pub struct Selection {
    pub kind: Kind,
    terms: Vec<Term>,
}

struct Term {
    field: Field,
    equals: bool,
    value: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Name,
    Namespace,
    Node,
    Phase,
}

pub struct Page {
    pub objects: Vec<Arc<Object>>,
    pub version: u64,
    /// Empty on the last page.
    pub continue_after: String,
}

impl Selection {
    /// `None` if it names a field that is not known here.
    pub fn new(kind: Kind, fields: &str) -> Option<Self> {
        let term = |text: &str| {
            let (name, value) = text.split_once('=')?;
            let field = match name.trim_end_matches('!') {
                "metadata.name" => Field::Name,
                "metadata.namespace" => Field::Namespace,
                "spec.nodeName" => Field::Node,
                "status.phase" => Field::Phase,
                _ => return None,
            };
            Some(Term {
                field,
                equals: !name.ends_with('!'),
                value: value.into(),
            })
        };
        Some(Self {
            kind,
            terms: fields.split_terminator(',').map(term).collect::<Option<_>>()?,
        })
    }

    fn matches(&self, object: &Object) -> bool {
        let value = |field| match field {
            Field::Name => object.name.as_str(),
            Field::Namespace => &object.namespace,
            Field::Node => &object.node,
            // Clients only exclude finished pods, and none here ever finishes.
            Field::Phase => "Running",
        };
        object.kind == self.kind
            && self
                .terms
                .iter()
                .all(|term| (term.value == value(term.field)) == term.equals)
    }

    /// Returns the key of the only object that can match, if the selector names one.
    fn only_key(&self) -> Option<String> {
        let wanted = |field| self.terms.iter().find(|term| term.equals && term.field == field);
        Some(format!(
            "{}/{}",
            wanted(Field::Namespace)?.value,
            wanted(Field::Name)?.value
        ))
    }
}

impl Store {
    /// Stores it, and returns the event that watches have yet to be told of.
    pub fn insert(&mut self, mut object: Object) -> Event {
        self.stamp(&mut object);
        let object = Arc::new(object);
        let old = self
            .objects
            .entry(object.kind)
            .or_default()
            .insert(key(&object), object.clone());
        Event {
            version: self.version,
            verb: if old.is_some() { "MODIFIED" } else { "ADDED" },
            object,
        }
    }

    pub fn put(&mut self, object: Object) {
        let event = self.insert(object);
        self.events.push(event);
    }

    pub fn delete(&mut self, mut object: Object) {
        self.objects.entry(object.kind).or_default().remove(&key(&object));
        self.stamp(&mut object);
        self.events.push(Event {
            version: self.version,
            verb: "DELETED",
            object: Arc::new(object),
        });
    }

    pub fn expire(&mut self) {
        self.version += 1;
        self.oldest_version = self.version;
        self.pod_pages_served = 0;
        self.events.clear();
    }

    pub fn close(&mut self) {
        *self = Self {
            is_closed: true,
            ..Self::default()
        };
    }

    pub fn page(&mut self, selection: &Selection, after: &str, limit: usize) -> Page {
        // The agent asks for a list of one only to read the resource version.
        if selection.kind == Kind::Pod && limit > 1 {
            self.pod_pages_served += 1;
        }
        let range = match selection.only_key() {
            Some(key) => (Bound::Included(key.clone()), Bound::Included(key)),
            None => (Bound::Excluded(after.to_owned()), Bound::Unbounded),
        };
        let all = self.objects.entry(selection.kind).or_default().range(range);
        let mut matching = all
            .map(|(_, object)| object)
            .filter(|object| selection.matches(object));
        let objects: Vec<_> = matching.by_ref().take(limit).cloned().collect();
        let continue_after = matching
            .next()
            .and(objects.last())
            .map(|last| key(last))
            .unwrap_or_default();
        Page {
            objects,
            version: self.version,
            continue_after,
        }
    }

    pub fn node(&self, name: &str) -> Option<Arc<Object>> {
        self.objects.get(&Kind::Node)?.get(&format!("/{name}")).cloned()
    }

    /// `None` if that part of the history is gone.
    pub fn events_after(&self, version: u64, selection: &Selection) -> Option<Vec<Event>> {
        let later = &self.events[self.events.partition_point(|event| event.version <= version)..];
        if version < self.oldest_version || self.is_closed {
            return None;
        }
        let selected = later.iter().filter(|event| selection.matches(&event.object));
        Some(selected.cloned().collect())
    }

    fn stamp(&mut self, object: &mut Object) {
        const KEY: &str = r#""resourceVersion":""#;
        self.version += 1;
        let start = object.json.find(KEY).expect("an object has a resourceVersion") + KEY.len();
        let digits = VERSION.len();
        object
            .json
            .replace_range(start..start + digits, &format!("{:0digits$}", self.version));
    }
}

fn key(object: &Object) -> String {
    format!("{}/{}", object.namespace, object.name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Load;

    #[test]
    fn pages_hold_each_selected_object_once_and_an_expired_watch_gets_nothing() {
        let mut store = Store::default();
        for index in 0..30 {
            store.insert(Load::SMALL.pod(index));
        }
        let remote =
            Selection::new(Kind::Pod, "spec.nodeName!=n1,status.phase!=Failed").expect("known fields");
        let first = store.page(&remote, "", 10);
        let second = store.page(&remote, &first.continue_after, 10);
        assert_eq!(
            (
                first.objects.len(),
                second.objects.len(),
                second.continue_after.as_str()
            ),
            (10, 10, "")
        );
        assert!(key(&first.objects[9]) < key(&second.objects[0]));
        assert_eq!(store.page(&remote, "", 1).version, first.version);
        assert_eq!(store.pod_pages_served, 2, "a read of the version is not a page");

        for index in [0, 29, 30] {
            store.put(Load::SMALL.pod(index));
        }
        let events = store.events_after(first.version, &remote).expect("history");
        assert_eq!(
            events.iter().map(|event| event.verb).collect::<Vec<_>>(),
            ["MODIFIED", "ADDED"]
        );
        store.expire();
        assert!(store.events_after(first.version, &remote).is_none());
        assert!(Selection::new(Kind::Pod, "spec.unknown=1").is_none());
    }
}
