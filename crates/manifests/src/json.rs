//! JSON text to documents: far faster than the YAML parser on a dump, and objects may follow each other.
//!
//! The outermost `items` are checked, and stay in the text until each is read.

use std::fmt;
use std::ops::Range;

use serde::de::{
    Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::{Map, Value};

use super::depth_limit::{DepthLimited, MAX_DEPTH};
use super::documents::Document;
use super::packed::{Items, Packed};

/// `None` if any of it is not JSON. The YAML parser then reads it, or says what is wrong.
pub(super) fn documents(text: &str) -> Option<Vec<Document<'_>>> {
    let (mut scanner, mut documents) = (Scanner { text, position: 0 }, Vec::new());
    while !scanner.rest().is_empty() {
        let (value, item_spans) = scanner.document()?;
        let items = Items(item_spans.iter().map(|span| text[span.clone()].into()).collect());
        documents.push(Document {
            line: None,
            content: Packed { value, items },
            item_spans,
        });
    }
    Some(documents)
}

/// If the text is JSON up to a `//` or `/*`.
pub(super) fn line_of_comment(text: &str) -> Option<u64> {
    let error = serde_json::Deserializer::from_str(text)
        .into_iter::<IgnoredAny>()
        .find_map(Result::err)?;
    let rest = text
        .lines()
        .nth(error.line().checked_sub(1)?)?
        .get(error.column().checked_sub(1)?..)?;
    (rest.starts_with("//") || rest.starts_with("/*")).then_some(error.line() as u64)
}

/// Follows the punctuation of a document and its `items`, and leaves every value to `serde_json`.
struct Scanner<'a> {
    text: &'a str,
    position: usize,
}

impl<'a> Scanner<'a> {
    fn document(&mut self) -> Option<(Value, Vec<Range<usize>>)> {
        let (mut fields, mut item_spans) = (Map::new(), Vec::new());
        if !self.take('{') {
            return Some((self.value::<DepthLimited>()?.0, item_spans));
        }
        self.entries_until('}', |this| {
            let key = this.value::<String>().filter(|_| this.take(':'))?;
            let is_items = key == "items";
            if is_items {
                item_spans.clear();
            }
            let value = if is_items && this.take('[') {
                this.entries_until(']', |this| this.span().map(|span| item_spans.push(span)))?;
                Value::Array(Vec::new())
            } else {
                this.value::<DepthLimited>()?.0
            };
            fields.insert(key, value);
            Some(())
        })?;
        Some((fields.into(), item_spans))
    }

    fn entries_until(&mut self, end: char, mut entry: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        if self.take(end) {
            return Some(());
        }
        loop {
            entry(self)?;
            if !self.take(',') {
                return self.take(end).then_some(());
            }
        }
    }

    fn span(&mut self) -> Option<Range<usize>> {
        let start = self.text.len() - self.rest().len();
        self.value::<Readable>().map(|_| start..self.position)
    }

    fn value<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.rest()).into_iter();
        let value = values.next()?.ok()?;
        self.position += values.byte_offset();
        Some(value)
    }

    fn take(&mut self, mark: char) -> bool {
        let is_next = self.rest().starts_with(mark);
        self.position += if is_next { mark.len_utf8() } else { 0 };
        is_next
    }

    /// Moves past white space first.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.position..].trim_start_matches([' ', '\t', '\r', '\n']);
        self.position = self.text.len() - rest.len();
        rest
    }
}

/// Whatever reads as a [`DepthLimited`] value, at this depth. `IgnoredAny` would pass huge numbers and broken escapes too.
struct Readable(usize);

impl<'de> Deserialize<'de> for Readable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DeserializeSeed::deserialize(Self(0), deserializer)
    }
}

impl<'de> DeserializeSeed<'de> for Readable {
    type Value = Self;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self, D::Error> {
        if self.0 == MAX_DEPTH {
            return IgnoredAny::deserialize(deserializer).map(|_| self);
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Readable {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        while map.next_entry_seed(Self(0), Self(self.0 + 1))?.is_some() {}
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Self, A::Error> {
        while sequence.next_element_seed(Self(self.0 + 1))?.is_some() {}
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use fairlead_testkit::arbitrary;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;

    const SEED: &str =
        r#"{"items":[0], "a":{"items":[1]}, "items" : [ {"b":"é]"} , -1.5,null,[] ] ,"c":7} {} 3"#;
    const SPLICES: [&str; 12] = [
        "",
        ",",
        ":",
        "{",
        "}",
        "[",
        "]",
        "\"",
        "\n",
        "1",
        "e999",
        "\"items\":0,",
    ];

    proptest! {
        #![proptest_config(arbitrary::seeded(3000))]

        #[test]
        fn accepts_and_reads_just_what_serde_json_does(
            edits in proptest::collection::vec((any::<Index>(), select(&SPLICES[..]), any::<bool>()), 0..3),
        ) {
            let mut pieces: Vec<_> = SEED.chars().map(String::from).collect();
            for (position, splice, replaces) in edits {
                let piece = position.get_mut(&mut pieces);
                *piece = if replaces { splice.into() } else { format!("{piece}{splice}") };
            }
            let text = pieces.concat();
            let whole = |Document { content: Packed { mut value, items }, .. }| {
                items.unpack().for_each(|item| value["items"].as_array_mut().unwrap().push(item));
                value
            };
            let ours: Option<Vec<Value>> = documents(&text).map(|all| all.into_iter().map(whole).collect());
            let theirs = serde_json::Deserializer::from_str(&text).into_iter().map(Result::ok).collect();
            prop_assert_eq!(ours, theirs, "{}", text);
        }
    }
}
