//! A document with its `items` held as JSON text.
//!
//! A dump is one List, and kubectl writes its `kind` after the items, so they cannot be read as they come.
//! As trees they would take fifteen times the file's size.

use std::borrow::Cow;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::depth_limit::DepthLimited;

#[derive(Default)]
pub(super) struct Packed<'a> {
    /// If it has a list of `items`, that is left empty.
    pub value: Value,
    pub items: Items<'a>,
}

#[derive(Default)]
pub(super) struct Items<'a>(pub Vec<Cow<'a, str>>);

impl Items<'_> {
    pub fn unpack(self) -> impl Iterator<Item = Value> {
        // Each was written from a tree, or checked as one. A null would be refused as no object.
        self.0
            .into_iter()
            .map(|text| serde_json::from_str::<DepthLimited>(&text).unwrap_or_default().0)
    }
}

impl<'de> Deserialize<'de> for Packed<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Level::Document.deserialize(deserializer)
    }
}

fn plain(value: impl Into<Value>) -> Packed<'static> {
    Packed {
        value: value.into(),
        items: Items::default(),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Document,
    Items,
}

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Packed<'static>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level {
    type Value = Packed<'static>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        if self == Self::Items {
            return DepthLimited::deserialize(MapAccessDeserializer::new(map))
                .map(|depth_limit| plain(depth_limit.0));
        }
        let (mut fields, mut items) = (Map::new(), Items::default());
        while let Some(key) = map.next_key::<String>()? {
            let value = if key == "items" {
                let packed = map.next_value_seed(Self::Items)?;
                items = packed.items;
                packed.value
            } else {
                map.next_value::<DepthLimited>()?.0
            };
            fields.insert(key, value);
        }
        Ok(Packed {
            value: fields.into(),
            items,
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Self::Value, A::Error> {
        if self == Self::Document {
            return DepthLimited::deserialize(SeqAccessDeserializer::new(sequence))
                .map(|depth_limit| plain(depth_limit.0));
        }
        let mut items = Vec::new();
        while let Some(DepthLimited(item)) = sequence.next_element()? {
            let mut text = item.to_string();
            text.shrink_to_fit();
            items.push(text.into());
        }
        Ok(Packed {
            value: Value::Array(Vec::new()),
            items: Items(items),
        })
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Packed::default())
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(Packed::default())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
        Ok(plain(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(plain(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(plain(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(plain(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Self::Value, E> {
        Ok(plain(value))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_packed_document_loses_nothing() {
        let anything = [
            json!(null),
            json!(true),
            json!(-1),
            json!(1),
            json!(0.5),
            json!("a\"\n"),
            json!([1]),
        ];
        let lists = anything
            .iter()
            .map(|other| json!({"items": other, "kind": "List"}));
        let nested = json!({"items": [{"items": [{"a": 1}]}, "text", null], "spec": {"items": [2]}});
        for whole in lists
            .chain(anything.clone())
            .chain([nested, json!({"items": {"items": [1]}})])
        {
            let text = whole.to_string();
            let from_both: [Packed; 2] = [
                super::super::json::documents(&text).unwrap().remove(0).content,
                serde_saphyr::from_str(&text).unwrap(),
            ];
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
