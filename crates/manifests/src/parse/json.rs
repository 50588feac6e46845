//! Reads JSON with `serde_json`. A [`RawValue`] is a slice of the file, so its address gives its line.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::{DepthLimited, Document, FieldPath, Item, Lines, Source};
use crate::Diagnostic;

/// Of two equal keys, the later wins.
type RawFields<'a> = BTreeMap<String, &'a RawValue>;

pub(super) fn documents<'a>(source: &Source<'a>) -> Result<Vec<Document<'a>>, Diagnostic> {
    let mut documents = Vec::new();
    for raw in Deserializer::from_str(source.text).into_iter::<&RawValue>() {
        let raw = raw.map_err(|error| syntax_error(source, source.text, &error))?;
        documents.push(document(source, raw)?);
    }
    Ok(documents)
}

fn document<'a>(source: &Source<'a>, raw: &'a RawValue) -> Result<Document<'a>, Diagnostic> {
    if !raw.get().starts_with('{') {
        let DepthLimited(value) = parse(source, raw)?;
        return Ok(Document {
            line: None,
            value,
            items: Vec::new(),
            repeated_keys: Vec::new(),
        });
    }
    let mut fields = Map::new();
    let mut items = Vec::<&RawValue>::new();
    for (key, field) in parse::<RawFields>(source, raw)? {
        if key == "items" && field.get().starts_with('[') {
            items = parse(source, field)?;
            fields.insert(key, Value::Array(Vec::new()));
        } else {
            fields.insert(key, parse::<DepthLimited>(source, field)?.0);
        }
    }
    Ok(Document {
        line: None,
        value: fields.into(),
        repeated_keys: Vec::new(),
        items: items.into_iter().map(|item| Item(Cow::Borrowed(item))).collect(),
    })
}

fn parse<'a, T: Deserialize<'a>>(source: &Source<'_>, raw: &'a RawValue) -> Result<T, Diagnostic> {
    serde_json::from_str(raw.get()).map_err(|error| syntax_error(source, raw.get(), &error))
}

/// `part` is the slice of the file that `error` counts its lines in.
fn syntax_error(source: &Source<'_>, part: &str, error: &serde_json::Error) -> Diagnostic {
    let line = line_breaks(&source.text[..offset(source.text, part)]) + error.line() as u64;
    let line_start: usize = part
        .split_inclusive('\n')
        .take(error.line().saturating_sub(1))
        .map(str::len)
        .sum();
    let (before, rest) = part
        .split_at_checked(line_start + error.column().saturating_sub(1))
        .unwrap_or_default();
    if starts_with_comment(rest) {
        return source.unreadable(
            Some(line),
            "this line has a comment, and JSON allows none; remove it",
        );
    }
    if before.trim_end().ends_with(',') && rest.starts_with(['}', ']']) {
        let comma_line = line.saturating_sub(line_breaks(&before[before.trim_end().len()..]));
        return source.unreadable(
            Some(comma_line),
            "this line has a trailing comma, and JSON allows none; remove it",
        );
    }
    let advice = if error.is_eof() {
        ""
    } else {
        "; if this is YAML, start it with a line of ---"
    };
    source.syntax_error(
        Some(line),
        format!("is not valid JSON: {}{advice}", message(error)),
    )
}

/// Leaves out the position, which the diagnostic has in its own form.
pub(super) fn message(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().replace(&position, "")
}

pub(super) fn starts_with_comment(text: &str) -> bool {
    text.starts_with("//") || text.starts_with("/*")
}

pub(super) fn find_lines(text: &str, lines: &mut Lines) {
    let Some(last_document) = lines.last_document() else {
        return;
    };
    let documents = Deserializer::from_str(text)
        .into_iter::<&RawValue>()
        .map_while(Result::ok);
    let objects = documents.filter(|raw| raw.get().starts_with('{'));
    let mut found = Vec::new();
    for (document, raw) in (0..=last_document).zip(objects) {
        let root = FieldPath {
            document,
            path: String::new(),
        };
        find_wanted(raw, root, lines, &mut found);
    }

    found.sort_by_key(|(value, _)| offset(text, value));
    let mut line = 1;
    let mut counted = 0;
    for (value, path) in found {
        // A field's line is that of its key, which may end the line before the value.
        let before = &text[..offset(text, value)];
        let position = before.trim_end().strip_suffix(':').unwrap_or(before).len();
        line += line_breaks(&text[counted..position]);
        counted = position;
        lines.record(&path, line);
    }
}

fn find_wanted<'a>(raw: &'a RawValue, path: FieldPath, lines: &Lines, found: &mut Vec<(&'a str, FieldPath)>) {
    if !lines.wants(&path) {
        return;
    }
    let value = raw.get();
    if value.starts_with('{') {
        for (key, field) in serde_json::from_str::<RawFields>(value).unwrap_or_default() {
            find_wanted(field, path.key(&key), lines, found);
        }
    } else if value.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(value).unwrap_or_default();
        for (index, item) in items.into_iter().enumerate() {
            find_wanted(item, path.index(index), lines, found);
        }
    }
    found.push((value, path));
}

/// `part` must be a slice of `text`.
fn offset(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// Counts LF, CRLF and a lone CR once each.
fn line_breaks(text: &str) -> u64 {
    let lone_returns = text
        .match_indices('\r')
        .filter(|(at, _)| !text[at + 1..].starts_with('\n'));
    (text.matches('\n').count() + lone_returns.count()) as u64
}
