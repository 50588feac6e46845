//! Reads HNS replies, whose keys Microsoft spells in more than one case.

use serde_json::Value;

pub fn get<'a>(object: &'a Value, key: &str) -> &'a Value {
    let mut entries = object.as_object().into_iter().flatten();
    entries
        .find(|(found, _)| found.eq_ignore_ascii_case(key))
        .map_or(&Value::Null, |(_, value)| value)
}

/// An absent value reads as empty, because HNS treats the two alike.
pub fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    get(object, key).as_str().unwrap_or_default()
}

pub fn is(object: &Value, key: &str, word: &str) -> bool {
    text(object, key).eq_ignore_ascii_case(word)
}

/// Numbers come both bare and quoted.
pub fn number(object: &Value, key: &str) -> Option<u64> {
    get(object, key)
        .as_u64()
        .or_else(|| text(object, key).parse().ok())
}

pub fn list<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    get(object, key).as_array().map_or(&[], Vec::as_slice)
}

/// `Flags` is a number in practice, and a list of names in the documentation.
pub fn has_flag(object: &Value, bit: u64, name: &str) -> bool {
    match number(object, "Flags") {
        Some(flags) => flags & bit != 0,
        None => get(object, "Flags")
            .to_string()
            .to_lowercase()
            .contains(&name.to_lowercase()),
    }
}
