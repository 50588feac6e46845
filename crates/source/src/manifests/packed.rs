//! A document with its `items` held as compact JSON.
//!
//! A dump is one List, and kubectl writes its `kind` after the items, so they cannot be read as they come.
//! As trees they would take fifteen times the file's size.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

#[derive(Default)]
pub(super) struct Packed {
    /// If it has a list of `items`, that is left empty.
    pub value: Value,
    pub items: Items,
}

#[derive(Default)]
pub(super) struct Items(Vec<Box<str>>);

impl Items {
    pub fn unpack(self) -> impl Iterator<Item = Value> {
        // What was written from a tree reads back. A null would be refused as no object.
        self.0.into_iter().map(|text| serde_json::from_str(&text).unwrap_or_default())
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Level::Document.deserialize(deserializer)
    }
}

fn plain(value: impl Into<Value>) -> Packed {
    Packed { value: value.into(), items: Items::default() }
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Document,
    Items,
}

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Packed;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Packed, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level {
    type Value = Packed;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Packed, A::Error> {
        if self == Self::Items {
            return Value::deserialize(MapAccessDeserializer::new(map)).map(plain);
        }
        let (mut fields, mut items) = (Map::new(), Items::default());
        while let Some(key) = map.next_key::<String>()? {
            let value = if key == "items" {
                let packed = map.next_value_seed(Self::Items)?;
                items = packed.items;
                packed.value
            } else {
                map.next_value()?
            };
            fields.insert(key, value);
        }
        Ok(Packed { value: fields.into(), items })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Packed, A::Error> {
        if self == Self::Document {
            return Value::deserialize(SeqAccessDeserializer::new(sequence)).map(plain);
        }
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element::<Value>()? {
            items.push(item.to_string().into());
        }
        Ok(Packed { value: Value::Array(Vec::new()), items: Items(items) })
    }

    fn visit_unit<E>(self) -> Result<Packed, E> {
        Ok(Packed::default())
    }

    fn visit_none<E>(self) -> Result<Packed, E> {
        Ok(Packed::default())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Packed, E> {
        Ok(plain(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Packed, E> {
        Ok(plain(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Packed, E> {
        Ok(plain(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Packed, E> {
        Ok(plain(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Packed, E> {
        Ok(plain(value))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_packed_document_loses_nothing() {
        let anything =
            [json!(null), json!(true), json!(-1), json!(1), json!(0.5), json!("a\"\n"), json!([1])];
        let lists = anything.iter().map(|other| json!({"items": other, "kind": "List"}));
        let nested = json!({"items": [{"items": [{"a": 1}]}, "text", null], "spec": {"items": [2]}});
        for whole in lists.chain(anything.clone()).chain([nested, json!({"items": {"items": [1]}})]) {
            let text = whole.to_string();
            let from_both: [Packed; 2] =
                [serde_json::from_str(&text).unwrap(), serde_saphyr::from_str(&text).unwrap()];
            for Packed { mut value, items } in from_both {
                if let Some(emptied) = value.get_mut("items").and_then(Value::as_array_mut) {
                    assert!(emptied.is_empty(), "{text}");
                    emptied.extend(items.unpack());
                }
                assert_eq!(value, whole);
            }
        }
    }
}
