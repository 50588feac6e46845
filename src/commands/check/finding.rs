//! One finding of `check`, in each of its forms.

use std::fmt;

use fairlead_manifests::{Diagnostic, Location};
use serde::Serialize;

use super::rules;
use crate::report::{self, Level};
use crate::text::{BAD, CAUTION, paint, plain};

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    file: Option<String>,
    line: Option<u64>,
    pub severity: Severity,
    pub code: &'static str,
    pub object: Option<String>,
    message: String,
    /// Why it is suppressed, if it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

impl Severity {
    pub fn of(is_error: bool) -> Self {
        if is_error { Self::Error } else { Self::Warning }
    }
}

impl Finding {
    pub fn new(
        location: Location,
        severity: Severity,
        code: &'static str,
        object: Option<String>,
        message: String,
    ) -> Self {
        Self {
            file: location.file.as_deref().map(Into::into),
            line: location.line,
            severity,
            code,
            object,
            message,
            reason: None,
        }
    }

    /// With `strict`, a warning fails the command, and so is shown as an error.
    pub fn for_review(&self, strict: bool) -> report::Finding {
        report::Finding {
            rule: rules::find(self.code),
            level: match self.severity {
                Severity::Warning if !strict => Level::Warning,
                _ => Level::Error,
            },
            message: self.text(),
            location: self.location(),
            // A message may list or count other objects, which come and go.
            identity: self.object.clone().unwrap_or_else(|| self.message.clone()),
            suppression: self.reason.clone(),
        }
    }

    fn location(&self) -> Location {
        Location {
            file: self.file.as_deref().map(Into::into),
            line: self.line,
        }
    }

    fn text(&self) -> String {
        match &self.object {
            Some(object) => format!("{object}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

impl From<&Diagnostic> for Finding {
    fn from(diagnostic: &Diagnostic) -> Self {
        Self::new(
            diagnostic.location.clone(),
            Severity::of(diagnostic.kind.is_error()),
            diagnostic.kind.code(),
            diagnostic.object.clone(),
            diagnostic.message.clone(),
        )
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => paint(BAD, "error"),
            Severity::Warning => paint(CAUTION, "warning"),
        };
        let location = plain(self.location());
        write!(f, "{location}: {severity}[{}]: {}", self.code, plain(self.text()))
    }
}
