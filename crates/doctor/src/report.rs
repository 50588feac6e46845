//! The results of the checks. Field names and check names are keys and values of `doctor -o json`.

use std::fmt::Display;

use fairlead_model::unsupported::UnsupportedPolicies;
use serde::Serialize;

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
    /// For a skipped check, this is the reason.
    pub found: String,
    #[serde(rename = "mend")]
    pub fix: Option<String>,
}

impl Finding {
    pub(crate) fn ok(found: impl Display) -> Self {
        Self {
            status: Status::Ok,
            found: found.to_string(),
            fix: None,
        }
    }

    pub(crate) fn skipped(reason: impl Display) -> Self {
        Self {
            status: Status::Skipped,
            ..Self::ok(reason)
        }
    }

    pub(crate) fn warning(found: impl Display, fix: impl Display) -> Self {
        Self::fault(false, found, fix)
    }

    pub(crate) fn failure(found: impl Display, fix: impl Display) -> Self {
        Self::fault(true, found, fix)
    }

    pub(crate) fn fault(is_failure: bool, found: impl Display, fix: impl Display) -> Self {
        let status = if is_failure {
            Status::Failure
        } else {
            Status::Warning
        };
        Self {
            status,
            found: found.to_string(),
            fix: Some(fix.to_string()),
        }
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    pub failures: usize,
    pub warnings: usize,
    pub skipped: usize,
    pub checks: Vec<Check>,
    /// `None` if the cluster was not asked.
    #[serde(skip)]
    pub unsupported: Option<UnsupportedPolicies>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

impl Report {
    pub(crate) fn add(&mut self, name: &'static str, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.failures += usize::from(finding.status == Status::Failure);
            self.warnings += usize::from(finding.status == Status::Warning);
            self.skipped += usize::from(finding.status == Status::Skipped);
            self.checks.push(Check { name, finding });
        }
    }
}
