//! `fairlead check`

use std::fmt;

use anyhow::ensure;
use fairlead_manifests::{Diagnostic, DiagnosticKind, LoadError, Location, Purpose};
use fairlead_policy_analysis::lint;
use serde::Serialize;

use super::input::{self, InputArgs};
use super::node::ToNodeArgs;
use super::unsupported::Unsupported;
use crate::output::{Answer, OutputArgs};
use crate::text::{self, BAD, CAUTION, paint, plain};

/// Find what the API server would refuse, and policies that look like mistakes
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fairlead check -f deploy/ --strict\n  fairlead check --windows")]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Warn only of this namespace's policies; manifests that name none go in it
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// Fail on warnings too
    #[arg(long)]
    strict: bool,

    /// Take every pod to run on Windows, not only those that say so
    #[arg(long)]
    windows: bool,

    #[command(flatten)]
    to_node: ToNodeArgs,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    errors: usize,
    warnings: usize,
    findings: Vec<Finding>,
    #[serde(flatten)]
    unsupported: Unsupported<'a>,
    #[serde(skip)]
    policies: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Finding {
    file: Option<String>,
    line: Option<u64>,
    severity: Severity,
    code: &'static str,
    object: Option<String>,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Error,
    Warning,
}

impl Severity {
    fn of(is_error: bool) -> Self {
        if is_error { Self::Error } else { Self::Warning }
    }
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let namespace = args.namespace.as_deref();
    let (snapshot, errors) = match args.input.read(Purpose::Analysis, namespace)?.reader.finish() {
        Ok(snapshot) => (snapshot, Vec::new()),
        Err(error) if error.has(DiagnosticKind::Inaccessible) => return Err(error.into()),
        Err(LoadError { diagnostics, partial }) => (*partial, diagnostics),
    };
    let in_scope = |name: &str| namespace.is_none_or(|wanted| wanted == name);
    let mut findings: Vec<_> = errors
        .iter()
        .chain(&snapshot.warnings)
        .filter(|found| found.location.file.is_some() || found.namespace.as_deref().is_none_or(in_scope))
        .map(Finding::from)
        .collect();

    // If an object is unreadable, a correct selector may seem to match nothing.
    if errors
        .iter()
        .all(|error| error.kind != DiagnosticKind::Unreadable)
    {
        // A mistyped namespace would otherwise pass any CI gate.
        if let Some(name) = namespace {
            ensure!(
                snapshot.policies.is_empty() || snapshot.has_namespace(name),
                "the input has no namespace {name}"
            );
        }
        let view = input::quiet_cluster_view(&snapshot, args.to_node.ports());
        for found in lint(&view, args.windows) {
            if in_scope(&found.policy.namespace) {
                findings.push(Finding::new(
                    snapshot.location(&found.policy, found.rule),
                    Severity::of(found.lint.is_error()),
                    found.lint.code(),
                    Some(format!("NetworkPolicy {}", found.policy)),
                    found.lint.to_string(),
                ));
            }
        }
    }
    findings.sort();

    let errors = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count();
    let policies = snapshot
        .policies
        .iter()
        .filter(|policy| in_scope(&policy.name.namespace))
        .count();
    let unsupported = Unsupported(&snapshot.unsupported);
    let report = Report {
        errors,
        warnings: findings.len() - errors,
        findings,
        unsupported,
        policies,
    };
    args.output.print(&report)?;
    Ok(Answer::from(
        errors == 0 && (!args.strict || report.warnings == 0),
    ))
}

impl Finding {
    fn new(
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

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding {
            file,
            line,
            severity,
            code,
            object,
            message,
        } in &self.findings
        {
            let location = Location {
                file: file.as_deref().map(Into::into),
                line: *line,
            };
            let severity = if *severity == Severity::Error {
                paint(BAD, "error")
            } else {
                paint(CAUTION, "warning")
            };
            let object = object
                .as_ref()
                .map(|object| format!("{object}: "))
                .unwrap_or_default();
            writeln!(
                f,
                "{}: {severity}[{code}]: {}{}",
                plain(location),
                plain(object),
                plain(message)
            )?;
        }
        let policies = if self.policies == 1 {
            "1 policy".into()
        } else {
            format!("{} policies", self.policies)
        };
        writeln!(
            f,
            "{policies} checked: {}, {}.",
            text::count(self.errors, "error"),
            text::count(self.warnings, "warning")
        )
    }
}
