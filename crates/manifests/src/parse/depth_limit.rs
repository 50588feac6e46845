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

/// A document whose top-level `items` are stored one by one as [`super::Item`] needs them.
pub(super) struct WithRawItems {
    pub value: Value,
    pub items: Vec<Box<RawValue>>,
}

impl<'de> Deserialize<'de> for DepthLimited {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ValueSeed {
            depth: 0,
            items: None,
        }
        .deserialize(deserializer)
        .map(Self)
    }
}

impl<'de> Deserialize<'de> for WithRawItems {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut items = Vec::new();
        let value = ValueSeed {
            depth: 0,
            items: Some(&mut items),
        }
        .deserialize(deserializer)?;
        Ok(Self { value, items })
    }
}

struct ValueSeed<'a> {
    depth: usize,
    /// Receives the entries of the top-level `items`. Only the root and that field have it.
    items: Option<&'a mut Vec<Box<RawValue>>>,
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
        let depth = self.depth + 1;
        let mut fields = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            let items = if self.depth == 0 && key == "items" {
                self.items.take()
            } else {
                None
            };
            fields.insert(key, map.next_value_seed(ValueSeed { depth, items })?);
        }
        Ok(fields.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Value, A::Error> {
        let depth = self.depth + 1;
        let mut raw_items = self.items.filter(|_| self.depth == 1);
        let mut values = Vec::new();
        while let Some(value) = sequence.next_element_seed(ValueSeed { depth, items: None })? {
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

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }
}
