//! Parses the text of one file, as JSON or as YAML. The format is chosen once, before parsing.
//!
//! JSON has its own parser because it reads a cluster dump several times faster, and because JSON
//! objects may follow each other with no separator, as `jq` prints them.

mod depth_limit;
mod hints;
mod json;
mod lines;
mod yaml;

use std::borrow::Cow;

use serde_json::Value;
use serde_json::value::RawValue;

pub(crate) use self::depth_limit::DepthLimited;
pub(crate) use self::lines::{FieldPath, Lines};
use crate::{Diagnostic, DiagnosticKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Json,
    Yaml,
}

/// The text of one file, with its format.
pub(crate) struct Source<'a> {
    file: &'a str,
    text: &'a str,
    format: Format,
}

pub(crate) struct Document<'a> {
    pub line: Option<u64>,
    /// A top-level `items` list is empty here.
    pub value: Value,
    pub items: Vec<Item<'a>>,
    /// The paths of YAML keys that are repeated with another value. Each starts with a dot.
    pub repeated_keys: Vec<String>,
}

/// Removes each byte order mark that follows a `---` line. kubectl splits a file there before it parses.
pub(crate) fn without_inner_boms(text: &str) -> Cow<'_, str> {
    if !text.contains("\n\u{feff}") {
        return text.into();
    }
    let mut follows_separator = false;
    let lines = text.split_inclusive('\n').map(|line| {
        let line = if follows_separator {
            line.trim_start_matches('\u{feff}')
        } else {
            line
        };
        follows_separator = line.starts_with("---");
        line
    });
    lines.collect::<String>().into()
}

/// One entry of a document's `items`, held as JSON text until it is read.
///
/// A cluster dump is one List, and kubectl writes its `kind` after the items. As trees, all the items
/// together would take ten times the size of the file.
pub(crate) struct Item<'a>(Cow<'a, RawValue>);

#[derive(Debug, thiserror::Error)]
#[error("{}", json::message(.0))]
pub(crate) struct ItemError(serde_json::Error);

impl Item<'_> {
    pub fn parse(self) -> Result<Value, ItemError> {
        let DepthLimited(value) = serde_json::from_str(self.0.get()).map_err(ItemError)?;
        Ok(value)
    }
}

impl Format {
    /// JSON starts with `{` and a quoted key, and has no `---` line. A `//` or `/*` comment also counts
    /// as JSON, so that it is refused: YAML would read it as part of the next key.
    fn of(text: &str) -> Self {
        let start = text.trim_start();
        let after_brace = start.strip_prefix('{').map(str::trim_start);
        let starts_as_json = json::starts_with_comment(after_brace.unwrap_or(start))
            || after_brace.is_some_and(|rest| rest.starts_with('"'));
        if starts_as_json && !text.contains("\n---") {
            Self::Json
        } else {
            Self::Yaml
        }
    }
}

impl<'a> Source<'a> {
    pub fn new(file: &'a str, text: &'a str) -> Self {
        Self {
            file,
            text,
            format: Format::of(text),
        }
    }

    /// Returns the documents that are not empty.
    pub fn documents(&self) -> Result<Vec<Document<'a>>, Diagnostic> {
        let mut documents = match self.format {
            Format::Json => json::documents(self)?,
            Format::Yaml => yaml::documents(self)?,
        };
        documents.retain(|document| !document.value.is_null());
        Ok(documents)
    }

    pub fn lines<'p>(&self, paths: impl Iterator<Item = &'p FieldPath>) -> Lines {
        let mut lines = Lines::wanted(paths);
        match self.format {
            Format::Json => json::find_lines(self.text, &mut lines),
            Format::Yaml => yaml::find_lines(self.text, &mut lines),
        }
        lines
    }

    /// Says so in each fatal diagnostic whose line looks like an unrendered template.
    pub fn add_template_hints(&self, diagnostics: &mut [Diagnostic]) {
        hints::add_to_field_errors(self.text, diagnostics);
    }

    pub fn unreadable(&self, line: Option<u64>, message: impl std::fmt::Display) -> Diagnostic {
        Diagnostic::in_file(DiagnosticKind::Unreadable, self.file, line, message)
    }

    /// A likely cause near the line, if there is one, replaces the parser's message.
    fn syntax_error(&self, line: Option<u64>, message: String) -> Diagnostic {
        match line.and_then(|line| hints::syntax_cause(self.text, self.format, line)) {
            Some((line, cause)) => self.unreadable(Some(line), cause),
            None => self.unreadable(line, message),
        }
    }
}
