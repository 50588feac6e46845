//! YAML or JSON text to documents.

use std::ops::Range;
use std::thread;

use serde_saphyr::{Budget, NonFiniteFloatPolicy, Options, Spanned};

use super::packed::Packed;
use super::{Diagnostic, DiagnosticKind, json};

/// It fits on any thread's stack.
const USUAL_DEPTH: usize = 100;
/// The API server stores up to 10,000 levels, and a list adds a few.
pub(super) const MAX_NESTING: usize = 10_100;
/// It is address space, of which only the part in use takes memory.
const DEEP_STACK_BYTES: usize = 512 << 20;
/// Nodes that aliases may stand for in one file. Without a limit, a few lines can expand to billions.
const MAX_ALIASED: usize = 1_000_000;

pub(super) struct Document<'a> {
    pub line: Option<u64>,
    pub content: Packed<'a>,
    /// Where in the text its `items` are. Only JSON says.
    pub item_spans: Vec<Range<usize>>,
}

/// The documents that hold something.
pub(super) fn parse<'a>(file: &str, text: &'a str) -> Result<Vec<Document<'a>>, Diagnostic> {
    let mut documents = match json::documents(text) {
        Some(documents) => documents,
        None => refuse_json_comment(file, text).and_then(|()| yaml(file, text))?,
    };
    documents.retain(|document| !document.content.value.is_null());
    Ok(documents)
}

/// As YAML, the comment would become part of the next key, and a rule could lose its `from`.
fn refuse_json_comment(file: &str, text: &str) -> Result<(), Diagnostic> {
    let message = "this line has a comment, and JSON allows none; remove it";
    json::line_of_comment(text).map_or(Ok(()), |line| {
        Err(Diagnostic::in_file(
            DiagnosticKind::Unreadable,
            file,
            Some(line),
            message,
        ))
    })
}

type YamlResult = Result<Vec<Spanned<Packed<'static>>>, Box<serde_saphyr::Error>>;

fn deserialize_yaml(text: &str, max_depth: usize) -> YamlResult {
    // The defaults suit a configuration file. A cluster dump is bounded by the size of its file.
    let mut budget = Budget::default();
    budget.max_documents = usize::MAX;
    budget.max_depth = max_depth;
    budget.flow_nesting_limit = max_depth + 1;
    (budget.max_aliases, budget.max_anchors, budget.max_merge_keys) = (MAX_ALIASED, MAX_ALIASED, MAX_ALIASED);
    budget.max_events = usize::MAX;
    budget.max_nodes = usize::MAX;
    budget.max_total_scalar_bytes = budget.max_total_scalar_bytes.saturating_add(text.len());
    budget.enforce_alias_anchor_ratio = false;
    let mut options = Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_ALIASED;
    // As kubectl reads them.
    options.legacy_octal_numbers = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options.with_snippet = false;

    serde_saphyr::from_str_multiple_with_options(text, options).map_err(Box::new)
}

fn is_past_limits(error: &serde_saphyr::Error) -> bool {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    ["too large or too complex", "recursion limit", "alias replay"]
        .iter()
        .any(|words| message.contains(words))
}

/// The deserializer recurses even into what it skips, so deep text needs a stack of its own.
fn deserialize_deep_yaml(text: &str) -> Option<YamlResult> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(DEEP_STACK_BYTES);
        builder
            .spawn_scoped(scope, || deserialize_yaml(text, MAX_NESTING))
            .ok()?
            .join()
            .ok()
    })
}

fn yaml(file: &str, text: &str) -> Result<Vec<Document<'static>>, Diagnostic> {
    let documents = deserialize_yaml(text, USUAL_DEPTH)
        .or_else(|error| if is_past_limits(&error) { deserialize_deep_yaml(text).unwrap_or(Err(error)) } else { Err(error) })
        .map_err(|error| {
            let mut message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            if is_past_limits(&error) {
                message = format!("past the limits: nested more than {MAX_NESTING} deep, or aliases for more than {MAX_ALIASED} nodes");
            }
            let line = error.location().map(|at| at.line());
            let location = error
                .location()
                .map(|at| format!(" at line {}, column {}", at.line(), at.column()))
                .unwrap_or_default();
            let mut diagnostic = Diagnostic::in_file(DiagnosticKind::Unreadable, file, line, message.replace(&location, ""));
            add_likely_cause(
                &mut diagnostic,
                &text.lines().take(line.unwrap_or_default() as usize + 1).collect::<Vec<_>>(),
                true,
            );
            diagnostic
        })?;
    Ok(documents
        .into_iter()
        .map(|doc| Document {
            line: Some(doc.referenced.line()),
            content: doc.value,
            item_spans: Vec::new(),
        })
        .collect())
}

/// Says what an error on a line of `text` most likely comes from.
pub(super) fn with_likely_causes(mut diagnostics: Vec<Diagnostic>, text: &str) -> Vec<Diagnostic> {
    if diagnostics.iter().any(Diagnostic::is_fatal) {
        let lines: Vec<_> = text.lines().collect();
        diagnostics
            .iter_mut()
            .filter(|diagnostic| diagnostic.is_fatal())
            .for_each(|p| add_likely_cause(p, &lines, false));
    }
    diagnostics
}

/// A parser may stumble a line or two past the cause.
fn add_likely_cause(diagnostic: &mut Diagnostic, lines: &[&str], is_syntax: bool) {
    let Some(line) = diagnostic.location.line else {
        return;
    };
    let nearby = if is_syntax {
        vec![line, line.saturating_sub(1), line.saturating_sub(2), line + 1]
    } else {
        vec![line]
    };
    for (number, text) in nearby
        .into_iter()
        .filter_map(|n| Some((n, *lines.get((n as usize).checked_sub(1)?)?)))
    {
        let code = text
            .split(" #")
            .next()
            .filter(|code| !code.starts_with('#'))
            .unwrap_or_default();
        let is_template = code.contains("{{") || code.contains("${");
        diagnostic.message = if is_template && is_syntax {
            "this is a template; render it first, as with `helm template` or `envsubst`".into()
        } else if is_template {
            format!("{}; if this is a template, render it first", diagnostic.message)
        } else if is_syntax && text[..text.len() - text.trim_start().len()].contains('\t') {
            "this line is indented with a tab, and YAML allows only spaces".into()
        } else if is_syntax && code.contains('\u{a0}') {
            "this line has a no-break space, as in text copied from a web page; YAML needs a plain one".into()
        } else if is_syntax && code.trim_start().starts_with("```") {
            "this line is a Markdown code fence; remove it".into()
        } else {
            continue;
        };
        return diagnostic.location.line = Some(number);
    }
}
