//! Prints the findings of `check`, `diff` and `test` for code review: as SARIF, or as GitHub's annotations.

mod github;
mod paths;
mod sarif;

use fairlead_manifests::Location;

pub use self::paths::on_new_side;
use crate::output;

/// GitHub refuses a whole SARIF file that has more results.
const MAX_SARIF_RESULTS: usize = 25_000;

/// A kind of finding.
pub struct Rule {
    pub code: &'static str,
    pub summary: &'static str,
    /// What to do about it.
    pub help: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Error,
    Warning,
    Note,
}

pub struct Finding {
    pub rule: &'static Rule,
    pub level: Level,
    /// It is not yet escaped, and may have several lines.
    pub message: String,
    pub location: Location,
    /// What the finding is about, in words that stay the same when lines or files move.
    pub identity: String,
    /// The reason for which the user has suppressed it.
    pub suppression: Option<String>,
}

impl Finding {
    /// GitHub does not read SARIF's suppressions, so only a lower level keeps one from blocking a merge.
    fn effective_level(&self) -> Level {
        match self.suppression {
            Some(_) => Level::Note,
            None => self.level,
        }
    }
}

pub fn print_sarif(command: &str, findings: &[Finding]) -> anyhow::Result<()> {
    let mut findings = by_level(findings);
    if findings.len() > MAX_SARIF_RESULTS {
        output::warning(format_args!(
            "only the {MAX_SARIF_RESULTS} most severe of {} findings are written; -o json lists them all",
            findings.len()
        ));
        findings.truncate(MAX_SARIF_RESULTS);
    }
    output::print_json(&sarif::log(command, &findings))
}

/// `summary` ends the step's log.
pub fn print_github(findings: &[Finding], summary: &str) -> anyhow::Result<()> {
    let shown = by_level(findings)
        .into_iter()
        .filter(|finding| finding.suppression.is_none());
    let commands: String = shown.map(github::annotation).collect();
    output::print(&format_args!("{commands}{}\n", summary.trim_end()))
}

fn by_level(findings: &[Finding]) -> Vec<&Finding> {
    let mut sorted = Vec::from_iter(findings);
    sorted.sort_by_key(|finding| finding.effective_level());
    sorted
}

/// Escapes control characters, but keeps the line breaks.
fn plain_lines(text: &str) -> String {
    Vec::from_iter(text.lines().map(crate::text::plain)).join("\n")
}
