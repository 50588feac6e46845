//! Reads YAML with `serde-saphyr`, set to agree with kubectl and to accept a whole cluster dump.

use std::borrow::Cow;
use std::{panic, thread};

use serde_saphyr::granit_parser::{self, ErrorKind, Event, Parser, ScalarStyle};
use serde_saphyr::{
    Budget, DuplicateKeyPolicy, Error, ExternalMessageSource, MergeKeyPolicy, NonFiniteFloatPolicy, Options,
    Spanned, UserMessageFormatter,
};

use super::depth_limit::WithRawItems;
use super::{Document, FieldPath, Item, Lines, Source};
use crate::Diagnostic;

/// The API server stores up to 10,000 levels, and a List adds a few.
const MAX_NESTING: usize = 10_100;
/// The deserializer recurses even into what it skips. Only the part of this stack in use takes memory.
const STACK_BYTES: usize = 512 << 20;
/// Without a limit, a few lines of aliases can expand to billions of nodes.
const MAX_ALIASED_NODES: usize = 1_000_000;

pub(super) fn documents(source: &Source<'_>) -> Result<Vec<Document<'static>>, Diagnostic> {
    thread::scope(|scope| {
        let parser = thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, || parse(source))
            .map_err(|error| source.unreadable(None, format!("cannot start the YAML parser: {error}")))?;
        parser
            .join()
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

fn parse(source: &Source<'_>) -> Result<Vec<Document<'static>>, Diagnostic> {
    let read = |text: &str| -> Result<Vec<Spanned<WithRawItems>>, Diagnostic> {
        serde_saphyr::from_str_multiple_with_options(text, options(text))
            .map_err(|error| syntax_error(source, &error))
    };
    let mut documents = read(source.text)?;
    if documents.iter().any(|document| document.value.notes.has_infinity) {
        documents = read(&with_overflows_quoted(source.text))?;
    }
    let to_document = |parsed: Spanned<WithRawItems>| Document {
        line: Some(parsed.referenced.line()),
        value: parsed.value.value,
        repeated_keys: parsed.value.notes.repeated_keys,
        items: parsed
            .value
            .items
            .into_iter()
            .map(|item| Item(Cow::Owned(item)))
            .collect(),
    };
    Ok(documents.into_iter().map(to_document).collect())
}

/// kubectl keeps the text of a number that is too large for a float, such as the commit hash `12e45678`.
fn with_overflows_quoted(text: &str) -> String {
    let mut quoted = String::new();
    let mut copied = 0;
    for (event, span) in Parser::new_from_str_with_options(text, event_options()).map_while(Result::ok) {
        if let Event::Scalar {
            value,
            style: ScalarStyle::Plain { .. },
            ..
        } = &event
            && value.parse().is_ok_and(f64::is_infinite)
            && let Some(range) = span.byte_range()
            && let Some(before) = text.get(copied..range.start)
        {
            quoted.extend([before, "'", value, "'"]);
            copied = range.end;
        }
    }
    quoted + text.get(copied..).unwrap_or_default()
}

fn event_options() -> granit_parser::Options {
    let mut options = granit_parser::Options::default();
    options.block_nesting_limit = MAX_NESTING;
    options.flow_nesting_limit = MAX_NESTING;
    options
}

fn options(text: &str) -> Options {
    // The default limits suit a configuration file. A dump is bounded by the size of its file.
    let mut budget = Budget::default();
    budget.max_documents = usize::MAX;
    budget.max_events = usize::MAX;
    budget.max_nodes = usize::MAX;
    budget.max_total_scalar_bytes = budget.max_total_scalar_bytes.saturating_add(text.len());
    budget.max_depth = MAX_NESTING;
    budget.flow_nesting_limit = MAX_NESTING + 1;
    budget.max_aliases = MAX_ALIASED_NODES;
    budget.max_anchors = MAX_ALIASED_NODES;
    budget.max_merge_keys = MAX_ALIASED_NODES;
    budget.enforce_alias_anchor_ratio = false;

    let mut options = Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_ALIASED_NODES;
    options.with_snippet = false;
    // Our visitor settles these two as kubectl does.
    options.duplicate_keys = DuplicateKeyPolicy::PassThrough;
    options.merge_keys = MergeKeyPolicy::AsOrdinary;
    // kubectl reads numbers this way.
    options.legacy_octal_numbers = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options
}

fn syntax_error(source: &Source<'_>, error: &Error) -> Diagnostic {
    let mut message = error.render_with_formatter(&UserMessageFormatter);
    if exceeds_limits(error) {
        message = format!(
            "past the limits: nested more than {MAX_NESTING} deep, or aliases for more than {MAX_ALIASED_NODES} nodes"
        );
    } else if let Some(at) = error.location() {
        message = message.replace(&format!(" at line {}, column {}", at.line(), at.column()), "");
    }
    source.syntax_error(error.location().map(|at| at.line()), message)
}

fn exceeds_limits(error: &Error) -> bool {
    match error {
        Error::Budget { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => true,
        Error::AliasError { error, .. } => exceeds_limits(error),
        Error::ExternalMessage { source, .. } => match &**source {
            ExternalMessageSource::Parser(error) => matches!(error.kind(), ErrorKind::RecursionLimitExceeded),
            _ => false,
        },
        _ => false,
    }
}

/// A mapping or sequence that the parser is inside.
struct Container {
    /// `None` if nothing in it is wanted.
    path: Option<FieldPath>,
    next: Next,
}

enum Next {
    Item(usize),
    Key,
    Value(FieldPath),
}

pub(super) fn find_lines(text: &str, lines: &mut Lines) {
    let Some(last_document) = lines.last_document() else {
        return;
    };
    let mut root = FieldPath::default();
    let mut stack = Vec::<Container>::new();
    for (event, span) in Parser::new_from_str_with_options(text, event_options()).map_while(Result::ok) {
        let (opens, scalar) = match &event {
            Event::MappingStart { .. } => (Some(Next::Key), None),
            Event::SequenceStart { .. } => (Some(Next::Item(0)), None),
            Event::Scalar { value, .. } => (None, Some(&**value)),
            Event::Alias { .. } => (None, None),
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                stack.pop();
                if stack.is_empty() && matches!(event, Event::MappingEnd { .. }) {
                    root.document += 1;
                }
                if root.document > last_document {
                    break;
                }
                continue;
            }
            _ => continue,
        };
        // A field's line is that of its key.
        let is_value = stack
            .last()
            .is_some_and(|parent| matches!(parent.next, Next::Value(_)));
        let path = match stack.last_mut() {
            Some(parent) => parent.advance(scalar),
            None if matches!(opens, Some(Next::Key)) => Some(root.clone()),
            None => None,
        };
        let path = path.filter(|path| lines.wants(path));
        if !is_value && let Some(path) = &path {
            lines.record(path, span.start.line() as u64);
        }
        if let Some(next) = opens {
            stack.push(Container { path, next });
        }
    }
}

impl Container {
    /// Returns the path of the node that has just started. A key has the same path as its value.
    fn advance(&mut self, scalar: Option<&str>) -> Option<FieldPath> {
        let parent = self.path.as_ref()?;
        let (child, next) = match &self.next {
            Next::Item(index) => (parent.index(*index), Next::Item(index + 1)),
            Next::Key => {
                let child = parent.key(scalar.unwrap_or("?"));
                (child.clone(), Next::Value(child))
            }
            Next::Value(child) => (child.clone(), Next::Key),
        };
        self.next = next;
        Some(child)
    }
}
