//! GitHub Actions' workflow commands, which put an annotation on a line of a pull request.

use super::paths::Place;
use super::{Finding, Level, plain_lines};
use crate::text::plain;

pub fn annotation(finding: &Finding) -> String {
    let command = match finding.level {
        Level::Error => "error",
        Level::Warning => "warning",
        Level::Note => "notice",
    };
    let mut properties = vec![format!("title=fairlead {}", finding.rule.code)];
    let mut message = plain_lines(&finding.message);
    if let Place::Repository(path) = Place::of(&finding.location) {
        properties.push(format!("file={}", escape_property(&plain(path))));
        properties.extend(finding.location.line.map(|line| format!("line={line}")));
    } else {
        message = format!("{}: {message}", plain(&finding.location));
    }
    format!("::{command} {}::{}\n", properties.join(","), escape(&message))
}

/// A line break would let the rest of the text start a command of its own.
fn escape(text: &str) -> String {
    text.replace('%', "%25").replace('\n', "%0A")
}

fn escape_property(text: &str) -> String {
    escape(text).replace(':', "%3A").replace(',', "%2C")
}
