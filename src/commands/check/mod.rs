//! `fairlead check`

mod finding;
mod isolation;
mod rules;
mod suppressions;

use std::collections::BTreeSet;
use std::fmt;

use anyhow::ensure;
use clap::ValueEnum;
use fairlead_manifests::{DiagnosticKind, LoadError, Purpose};
use fairlead_model::cluster_policy::{self, ClusterNetworkPolicy};
use fairlead_model::policy::Direction;
use fairlead_policy_analysis::lint;
use serde::Serialize;

use self::finding::{Finding, Severity};
use super::caveats::Caveats;
use super::input::{self, InputArgs};
use super::node::ToNodeArgs;
use super::unsupported::Unsupported;
use crate::output::{self, Answer};
use crate::{report, text};

/// Find what the API server would refuse, and policies that look like mistakes
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead check -f deploy/ --strict\n  fairlead check -f deploy/ --unisolated=ingress -o sarif\n  fairlead check --windows"
)]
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

    /// Also warn of the workloads and namespaces that no policy isolates; with no value, in both directions
    #[arg(long, value_enum, value_name = "DIRECTION", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "both")]
    unisolated: Option<Directions>,

    #[command(flatten)]
    to_node: ToNodeArgs,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Directions {
    Ingress,
    Egress,
    Both,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Sarif,
    Github,
}

#[derive(Serialize)]
struct Report<'a> {
    errors: usize,
    warnings: usize,
    findings: Vec<Finding>,
    suppressed: Vec<Finding>,
    #[serde(flatten)]
    unsupported: Unsupported<'a>,
    #[serde(skip)]
    policies: usize,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let namespace = args.namespace.as_deref();
    let (snapshot, errors) = match args.input.read(Purpose::Analysis, namespace)?.reader.finish() {
        Ok(snapshot) => (snapshot, Vec::new()),
        Err(error) if error.has(DiagnosticKind::Inaccessible) => return Err(error.into()),
        Err(LoadError { diagnostics, partial }) => (*partial, diagnostics),
    };
    let in_scope = |name: &str| namespace.is_none_or(|wanted| wanted == name);
    // A guardrail in the files is the user's to fix. One in the cluster matters if it may select the namespace.
    let concerns_user = |policy: &&ClusterNetworkPolicy| {
        let declared = |name: &str| snapshot.namespaces.iter().find(|found| *found.name == *name);
        let may_select = |name| policy.may_select_namespace(name, declared(name).map(|found| &found.labels));
        namespace.is_none_or(may_select) || snapshot.location(&policy.name, None).file.is_some()
    };
    let guardrails = snapshot.cluster_policies.iter().filter(concerns_user);
    let guardrails: BTreeSet<_> = guardrails.map(|policy| &policy.name).collect();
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
                (snapshot.policies.is_empty() && args.unisolated.is_none()) || snapshot.has_namespace(name),
                "the input has no namespace {name}"
            );
        }
        let view = input::quiet_cluster_view(&snapshot, args.to_node.ports());
        for found in lint(&view, args.windows) {
            let is_guardrail = found.policy.is_cluster_scoped();
            let kind = if is_guardrail {
                cluster_policy::KIND
            } else {
                "NetworkPolicy"
            };
            if guardrails.contains(&found.policy) || (!is_guardrail && in_scope(&found.policy.namespace)) {
                findings.push(Finding::new(
                    snapshot.location(&found.policy, found.rule),
                    Severity::of(found.lint.is_error()),
                    found.lint.code(),
                    Some(format!("{kind} {}", found.policy)),
                    found.lint.to_string(),
                ));
            }
        }
        let directions: &[Direction] = match args.unisolated {
            None => &[],
            Some(Directions::Ingress) => &[Direction::Ingress],
            Some(Directions::Egress) => &[Direction::Egress],
            Some(Directions::Both) => &Direction::BOTH,
        };
        for direction in directions {
            findings.extend(isolation::findings(&snapshot, &view, *direction, in_scope));
        }
    }
    for (object, origin) in &snapshot.origins {
        if origin.location.file.is_some() || namespace_of(object).is_none_or(in_scope) {
            findings.extend(suppressions::malformed(object, origin));
        }
    }
    findings.sort();
    for finding in &mut findings {
        finding.reason = suppressions::reason(&snapshot, finding);
    }
    let (suppressed, findings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.reason.is_some());

    let errors = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count();
    let policies = snapshot
        .policies
        .iter()
        .filter(|policy| in_scope(&policy.name.namespace))
        .count();
    let report = Report {
        errors,
        warnings: findings.len() - errors,
        findings,
        suppressed,
        unsupported: Unsupported(&snapshot.unsupported),
        policies: policies + guardrails.len(),
    };
    let caveats = Caveats::of(&[&snapshot]);
    if matches!(args.output, Format::Sarif | Format::Github) {
        caveats.warn();
    }
    match args.output {
        Format::Text => output::print(&caveats.after(&report))?,
        Format::Json => output::print_json(&caveats.after(&report))?,
        Format::Sarif => report::print_sarif("check", &report.for_review(args.strict))?,
        Format::Github => report::print_github(&report.for_review(args.strict), &report.summary())?,
    }
    Ok(Answer::from(
        errors == 0 && (!args.strict || report.warnings == 0),
    ))
}

/// `object` is a kind and a name, as in a finding.
fn namespace_of(object: &str) -> Option<&str> {
    match object.split_once(' ')? {
        ("Namespace", name) => Some(name),
        (_, name) => Some(name.split_once('/')?.0),
    }
}

impl Report<'_> {
    fn for_review(&self, strict: bool) -> Vec<report::Finding> {
        let all = self.findings.iter().chain(&self.suppressed);
        all.map(|finding| finding.for_review(strict)).collect()
    }

    fn summary(&self) -> String {
        let policies = match self.policies {
            1 => "1 policy".into(),
            count => format!("{count} policies"),
        };
        let suppressed = match self.suppressed.len() {
            0 => String::new(),
            count => format!(", {count} suppressed"),
        };
        format!(
            "{policies} checked: {}, {}{suppressed}.",
            text::count(self.errors, "error"),
            text::count(self.warnings, "warning")
        )
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.findings {
            writeln!(f, "{finding}")?;
        }
        writeln!(f, "{}", self.summary())
    }
}
