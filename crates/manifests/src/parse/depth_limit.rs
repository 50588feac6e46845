//! Deserializes a value without its deepest levels.
//!
//! The API server stores `managedFields` of any depth, and `serde_json` builds no tree deeper than 128.
//! No field that we read is nearly that deep, so what lies below [`MAX_DEPTH`] is skipped.

use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 64;
/// This replaces what is skipped. A null would read as absent, which could widen a rule.
const PLACEHOLDER: &str = "(nested too deep)";

pub(crate) struct DepthLimited(pub Value);

/// A YAML document whose top-level `items` are stored one by one as [`super::Item`] needs them.
pub(super) struct WithRawItems {
    pub value: Value,
    pub items: Vec<Box<RawValue>>,
    pub notes: YamlNotes,
}

/// What was noticed in a YAML document.
#[derive(Default)]
pub(super) struct YamlNotes {
    /// The paths of keys that are repeated with another value. Each starts with a dot.
    pub repeated_keys: Vec<String>,
    /// A scalar was read as infinite.
    pub has_infinity: bool,
}

impl<'de> Deserialize<'de> for DepthLimited {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ValueSeed {
            depth: 0,
            items: None,
            yaml: None,
        }
        .deserialize(deserializer)
        .map(Self)
    }
}

impl<'de> Deserialize<'de> for WithRawItems {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut items = Vec::new();
        let mut notes = YamlNotes::default();
        let value = ValueSeed {
            depth: 0,
            items: Some(&mut items),
            yaml: Some(&mut notes),
        }
        .deserialize(deserializer)?;
        Ok(Self { value, items, notes })
    }
}

struct ValueSeed<'a> {
    depth: usize,
    /// Receives the entries of the top-level `items`. Only the root and that field have it.
    items: Option<&'a mut Vec<Box<RawValue>>>,
    /// `None` for JSON.
    yaml: Option<&'a mut YamlNotes>,
}

impl ValueSeed<'_> {
    fn child(&mut self, is_items: bool) -> ValueSeed<'_> {
        ValueSeed {
            depth: self.depth + 1,
            items: self.items.as_deref_mut().filter(|_| is_items),
            yaml: self.yaml.as_deref_mut(),
        }
    }

    fn repeated_count(&self) -> usize {
        self.yaml.as_ref().map_or(0, |notes| notes.repeated_keys.len())
    }

    /// Paths are built on the way out, so that a document with no repeated key pays nothing for them.
    fn prefix_repeated(&mut self, from: usize, prefix: impl Fn() -> String) {
        for path in self
            .yaml
            .iter_mut()
            .flat_map(|notes| &mut notes.repeated_keys[from..])
        {
            path.insert_str(0, &prefix());
        }
    }
}

/// As in kubectl, a merge key overrides the keys before it, and the first mapping of a list wins.
fn merge(fields: &mut Map<String, Value>, merged: Value) -> Result<(), &'static str> {
    match merged {
        Value::Object(more) => fields.extend(more),
        Value::Array(list) => return list.into_iter().rev().try_for_each(|more| merge(fields, more)),
        _ => return Err("the merge key << needs a mapping or a list of them"),
    }
    Ok(())
}

impl<'de> DeserializeSeed<'de> for ValueSeed<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth == MAX_DEPTH {
            return IgnoredAny::deserialize(deserializer).map(|_| PLACEHOLDER.into());
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueSeed<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        let mut has_merged = false;
        while let Some(key) = map.next_key::<String>()? {
            let is_items = self.depth == 0 && key == "items";
            if is_items && let Some(earlier) = &mut self.items {
                earlier.clear();
            }
            let noted = self.repeated_count();
            let value = map.next_value_seed(self.child(is_items))?;
            if let Some(notes) = &mut self.yaml {
                if key == "<<" {
                    notes.repeated_keys.truncate(noted);
                    merge(&mut fields, value).map_err(A::Error::custom)?;
                    has_merged = true;
                    continue;
                }
                if !has_merged && fields.get(&key).is_some_and(|earlier| *earlier != value) {
                    notes.repeated_keys.push(String::new());
                }
            }
            self.prefix_repeated(noted, || format!(".{}", key.escape_debug()));
            fields.insert(key, value);
        }
        Ok(fields.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Value, A::Error> {
        let mut raw_items = self.items.take().filter(|_| self.depth == 1);
        let mut values = Vec::new();
        for index in 0_usize.. {
            let noted = self.repeated_count();
            let Some(value) = sequence.next_element_seed(self.child(false))? else {
                break;
            };
            self.prefix_repeated(noted, || format!("[{index}]"));
            match &mut raw_items {
                Some(items) => items.push(to_raw_value(&value).map_err(A::Error::custom)?),
                None => values.push(value),
            }
        }
        Ok(values.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i128<E>(self, value: i128) -> Result<Value, E> {
        Ok((value as f64).into())
    }

    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok((value as f64).into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        if let Some(notes) = self.yaml {
            notes.has_infinity |= matches!(value, ".inf" | "-.inf");
        }
        Ok(value.into())
    }
}
