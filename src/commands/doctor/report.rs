//! Prints the results of doctor's checks as text or JSON.

use std::fmt::{self, Display};

use anstyle::Style;
use fairlead_doctor::{Check, Report, Status};
use serde::Serialize;

use crate::commands::unsupported::Unsupported;
use crate::text::{BAD, CAUTION, GOOD, count, paint, plain};

#[derive(Serialize)]
pub struct Printable<'a> {
    #[serde(flatten)]
    report: &'a Report,
    /// If the cluster was not asked, the keys are absent and not empty.
    #[serde(flatten)]
    unsupported: Option<Unsupported<'a>>,
}

impl<'a> Printable<'a> {
    pub fn new(report: &'a Report) -> Self {
        Self {
            report,
            unsupported: report.unsupported.as_ref().map(Unsupported),
        }
    }
}

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self
            .report
            .checks
            .iter()
            .map(|check| check.name.len())
            .max()
            .unwrap_or_default();
        for Check { name, finding } in &self.report.checks {
            let (style, status) = match finding.status {
                Status::Ok => (GOOD, "ok"),
                Status::Warning => (CAUTION, "warning"),
                Status::Failure => (BAD, "failure"),
                Status::Skipped => (Style::new(), "skipped"),
            };
            let status = paint(style, format_args!("{status:7}"));
            writeln!(f, "{status}  {name:width$}  {}", plain(&finding.found))?;
            if let Some(fix) = &finding.fix {
                writeln!(f, "{:7}  {:width$}  to fix: {}", "", "", plain(fix))?;
            }
        }
        let failures = count(self.report.failures, "failure");
        let warnings = count(self.report.warnings, "warning");
        writeln!(f, "\n{failures}, {warnings}, {} skipped.", self.report.skipped)
    }
}
