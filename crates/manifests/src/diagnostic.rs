//! Diagnostics say what is wrong with the input, and where.

use std::fmt;
use std::sync::Arc;

use super::Snapshot;

/// Where an object or one of its fields is written.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    /// `None` for an object from a cluster.
    pub file: Option<Arc<str>>,
    pub line: Option<u64>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.file.as_deref().unwrap_or("cluster"))?;
        match self.line {
            Some(line) => write!(f, ":{line}"),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiagnosticKind {
    /// A file could not be opened at all, or a kustomization could not be rendered.
    Inaccessible,
    Unreadable,
    /// The policy isolates its pods, but the faulty entry allows nothing.
    InvalidPolicy,
    /// The object can be read, but the API server would reject it.
    Rejected,
    LegacyCidr,
    UnknownField,
    IgnoredRules,
    NullLabel,
    Replaced,
    Skipped,
    /// A policy of a kind that we do not enforce, or such a kind that could not be listed.
    UnsupportedPolicy,
}

impl DiagnosticKind {
    /// The name that `check` prints. Scripts filter by it, so it must not change.
    pub fn code(self) -> &'static str {
        match self {
            Self::Inaccessible | Self::Unreadable => "unreadable",
            Self::InvalidPolicy | Self::Rejected => "invalid",
            Self::LegacyCidr => "legacy-cidr",
            Self::UnknownField => "unknown-field",
            Self::IgnoredRules => "ignored-rules",
            Self::NullLabel => "null-label",
            Self::Replaced => "duplicate",
            Self::Skipped => "skipped",
            Self::UnsupportedPolicy => "unsupported-policy",
        }
    }

    /// Whether `check` counts it as an error and not as a warning.
    pub fn is_error(self) -> bool {
        matches!(
            self,
            Self::Inaccessible | Self::Unreadable | Self::InvalidPolicy | Self::Rejected
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub kind: DiagnosticKind,
    pub location: Location,
    /// The object's kind and name.
    pub object: Option<String>,
    pub namespace: Option<Arc<str>>,
    pub message: String,
}

impl Diagnostic {
    pub(super) fn in_file(
        kind: DiagnosticKind,
        file: impl fmt::Display,
        line: Option<u64>,
        message: impl fmt::Display,
    ) -> Self {
        let location = Location {
            file: Some(file.to_string().into()),
            line,
        };
        Self {
            kind,
            location,
            object: None,
            namespace: None,
            message: message.to_string(),
        }
    }

    /// An invalid policy fails a file, but not a cluster, where the agent enforces as much of it as it can read.
    pub(super) fn is_fatal(&self) -> bool {
        match self.kind {
            DiagnosticKind::Inaccessible | DiagnosticKind::Unreadable => true,
            DiagnosticKind::InvalidPolicy => self.location.file.is_some(),
            _ => false,
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.location)?;
        if let Some(object) = &self.object {
            write!(f, "{object}: ")?;
        }
        f.write_str(&self.message)
    }
}

#[derive(Debug)]
pub struct LoadError {
    pub diagnostics: Vec<Diagnostic>,
    /// This holds every object that could be read.
    pub partial: Box<Snapshot>,
}

impl LoadError {
    pub fn has(&self, kind: DiagnosticKind) -> bool {
        self.diagnostics.iter().any(|diagnostic| diagnostic.kind == kind)
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 20;
        let mut lines: Vec<_> = self
            .diagnostics
            .iter()
            .take(MAX_SHOWN)
            .map(Diagnostic::to_string)
            .collect();
        if self.diagnostics.len() > MAX_SHOWN {
            lines.push(format!("and {} more", self.diagnostics.len() - MAX_SHOWN));
        }
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for LoadError {}
