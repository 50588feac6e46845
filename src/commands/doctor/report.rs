//! What each check came to, as text or JSON.

use std::fmt::{self, Display};

use anstyle::Style;
use fairlead_model::unsupported::UnsupportedPolicies;
use serde::{Serialize, Serializer};

use crate::commands::unsupported::Unsupported;
use crate::text::{BAD, CAUTION, GOOD, count, paint, plain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    Failure,
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub status: Status,
    /// For a skipped check, why.
    pub found: String,
    pub mend: Option<String>,
}

impl Finding {
    pub fn ok(found: impl Display) -> Self {
        Self {
            status: Status::Ok,
            found: found.to_string(),
            mend: None,
        }
    }

    pub fn skipped(why: impl Display) -> Self {
        Self {
            status: Status::Skipped,
            ..Self::ok(why)
        }
    }

    pub fn warning(found: impl Display, mend: impl Display) -> Self {
        Self::fault(false, found, mend)
    }

    pub fn failure(found: impl Display, mend: impl Display) -> Self {
        Self::fault(true, found, mend)
    }

    pub fn fault(is_failure: bool, found: impl Display, mend: impl Display) -> Self {
        let status = if is_failure {
            Status::Failure
        } else {
            Status::Warning
        };
        Self {
            status,
            found: found.to_string(),
            mend: Some(mend.to_string()),
        }
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    pub failures: usize,
    warnings: usize,
    skipped: usize,
    checks: Vec<Check>,
    /// `None` if the cluster was not asked, so that the keys are absent and not empty.
    #[serde(flatten, serialize_with = "serialize_unsupported")]
    pub unsupported: Option<UnsupportedPolicies>,
}

fn serialize_unsupported<S: Serializer>(
    found: &Option<UnsupportedPolicies>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    found.as_ref().map(Unsupported).serialize(serializer)
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Report {
    pub fn add(&mut self, name: &'static str, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.failures += usize::from(finding.status == Status::Failure);
            self.warnings += usize::from(finding.status == Status::Warning);
            self.skipped += usize::from(finding.status == Status::Skipped);
            self.checks.push(Check { name, finding });
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self
            .checks
            .iter()
            .map(|check| check.name.len())
            .max()
            .unwrap_or_default();
        for Check { name, finding } in &self.checks {
            let (style, status) = match finding.status {
                Status::Ok => (GOOD, "ok"),
                Status::Warning => (CAUTION, "warning"),
                Status::Failure => (BAD, "failure"),
                Status::Skipped => (Style::new(), "skipped"),
            };
            let status = paint(style, format_args!("{status:7}"));
            writeln!(f, "{status}  {name:width$}  {}", plain(&finding.found))?;
            if let Some(mend) = &finding.mend {
                writeln!(f, "{:7}  {:width$}  to mend: {}", "", "", plain(mend))?;
            }
        }
        let (failures, warnings) = (count(self.failures, "failure"), count(self.warnings, "warning"));
        writeln!(f, "\n{failures}, {warnings}, {} skipped.", self.skipped)
    }
}
