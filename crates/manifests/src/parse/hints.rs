//! Names the usual causes of errors in files that people edit, paste or generate from templates.

use super::Format;
use crate::Diagnostic;

/// Returns the likely cause of a syntax error, and its line. A parser may fail a line or two past it.
pub(super) fn syntax_cause(text: &str, format: Format, line: u64) -> Option<(u64, &'static str)> {
    let nearby = [line, line.saturating_sub(1), line.saturating_sub(2), line + 1];
    nearby.into_iter().find_map(|number| {
        let line = text.lines().nth(index_of(number)?)?;
        let indent = &line[..line.len() - line.trim_start().len()];
        let code = without_comment(line);
        let cause = if is_template(code) {
            "this is a template; render it first, as with `helm template` or `envsubst`"
        } else if format == Format::Yaml && indent.contains('\t') {
            "this line is indented with a tab, and YAML allows only spaces"
        } else if format == Format::Yaml && code.contains('\u{a0}') {
            "this line has a no-break space, as in text copied from a web page; YAML needs a plain one"
        } else if code.contains('\u{a0}') {
            "this line has a no-break space, as in text copied from a web page; JSON needs a plain one"
        } else if code.contains('\u{feff}') {
            "this line has a byte order mark, as from joining files; remove it"
        } else if code.trim_start().starts_with("```") {
            "this line is a Markdown code fence; remove it"
        } else {
            return None;
        };
        Some((number, cause))
    })
}

pub(super) fn add_to_field_errors(text: &str, diagnostics: &mut [Diagnostic]) {
    if !diagnostics.iter().any(Diagnostic::is_fatal) {
        return;
    }
    let lines: Vec<_> = text.lines().collect();
    for diagnostic in diagnostics.iter_mut().filter(|diagnostic| diagnostic.is_fatal()) {
        let line = diagnostic
            .location
            .line
            .and_then(|number| lines.get(index_of(number)?));
        if line.is_some_and(|line| is_template(without_comment(line))) {
            diagnostic.message += "; if this is a template, render it first";
        }
    }
}

fn index_of(line: u64) -> Option<usize> {
    usize::try_from(line).ok()?.checked_sub(1)
}

fn without_comment(line: &str) -> &str {
    line.split(" #")
        .next()
        .filter(|code| !code.starts_with('#'))
        .unwrap_or_default()
}

fn is_template(code: &str) -> bool {
    code.contains("{{") || code.contains("${")
}
