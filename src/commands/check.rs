//! `fairlead check`

use std::fmt;

use fairlead_manifests::{Concern, LoadError, Place, Problem, Purpose};
use fairlead_model::policy::PodQuery;
use fairlead_policy_analysis::Lint;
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

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let (snapshot, problems) = match args
        .input
        .read(Purpose::Questions, args.namespace.as_deref())?
        .reader
        .finish()
    {
        Ok(snapshot) => (snapshot, Vec::new()),
        Err(error)
            if error
                .problems
                .iter()
                .any(|problem| problem.concern == Concern::Inaccessible) =>
        {
            return Err(error.into());
        }
        Err(LoadError { problems, partial }) => (*partial, problems),
    };
    let is_asked = |namespace: &str| args.namespace.as_deref().is_none_or(|asked| asked == namespace);
    // Objects that could not be read would make sound selectors look idle.
    let is_whole = problems
        .iter()
        .all(|problem| problem.concern != Concern::Unreadable);
    if let Some(name) = args
        .namespace
        .as_deref()
        .filter(|_| is_whole && !snapshot.policies.is_empty())
    {
        // A typo would otherwise pass any gate.
        anyhow::ensure!(
            input::has_namespace(&snapshot, name),
            "the input has no namespace {name}"
        );
    }
    let lints = if is_whole {
        fairlead_policy_analysis::lint(&input::scene(&snapshot, args.to_node.ports()), args.windows)
    } else {
        Vec::new()
    };
    let lints = lints
        .into_iter()
        .filter(|found| is_asked(&found.policy.namespace))
        .map(|found| {
            let (code, message) = describe(&found.lint);
            let object = Some(format!("NetworkPolicy {}", found.policy));
            Finding::new(
                snapshot.place(&found.policy, found.rule),
                Severity::Warning,
                code,
                object,
                message,
            )
        });
    let elsewhere = |problem: &Problem| {
        problem.place.file.is_none() && problem.namespace.as_deref().is_some_and(|name| !is_asked(name))
    };
    let problems = problems
        .iter()
        .chain(&snapshot.warnings)
        .filter(|problem| !elsewhere(problem));
    let mut findings: Vec<_> = problems.map(Finding::from).chain(lints).collect();
    findings.sort();

    let errors = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count();
    let policies = snapshot
        .policies
        .iter()
        .filter(|policy| is_asked(&policy.name.namespace))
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
        place: Place,
        severity: Severity,
        code: &'static str,
        object: Option<String>,
        message: String,
    ) -> Self {
        Self {
            file: place.file.as_deref().map(Into::into),
            line: place.line,
            severity,
            code,
            object,
            message,
        }
    }
}

impl From<&Problem> for Finding {
    fn from(problem: &Problem) -> Self {
        let (severity, code) = match problem.concern {
            Concern::Inaccessible | Concern::Unreadable => (Severity::Error, "unreadable"),
            Concern::FaultyPolicy | Concern::Refused => (Severity::Error, "invalid"),
            Concern::LegacyCidr => (Severity::Warning, "legacy-cidr"),
            Concern::UnknownField => (Severity::Warning, "unknown-field"),
            Concern::IgnoredRules => (Severity::Warning, "ignored-rules"),
            Concern::Replaced => (Severity::Warning, "duplicate"),
            Concern::Skipped => (Severity::Warning, "skipped"),
            Concern::UnsupportedPolicy => (Severity::Warning, "unsupported-policy"),
        };
        Self::new(
            problem.place.clone(),
            severity,
            code,
            problem.object.clone(),
            problem.message.clone(),
        )
    }
}

fn describe(lint: &Lint) -> (&'static str, String) {
    match lint {
        Lint::SelectsNoPod(selector) => {
            let selector = text::requirements(selector.requirements());
            ("selects-nothing", format!("its podSelector ({selector}) matches no pod, so it protects nothing"))
        }
        Lint::PeerMatchesNoPod(PodQuery { namespaces, pods }) => {
            let words = |selector: &fairlead_model::labels::Selector| Some(text::requirements(selector.requirements())).filter(|text| !text.is_empty());
            let (pods, namespaces) = (words(pods).unwrap_or("any".into()), words(namespaces).unwrap_or("any".into()));
            ("selects-nothing", format!("a peer (pods: {pods}; namespaces: {namespaces}) matches no pod, so it allows nothing"))
        }
        Lint::NoDns(workloads) => {
            let whom = if workloads.is_empty() { "its pods".into() } else { text::some_of(workloads) };
            ("no-dns", format!("it isolates egress, and no policy lets {whom} reach DNS; allow UDP and TCP port 53"))
        }
        Lint::WebhookCutOff { webhook, service, port } => (
            "webhook-cut-off",
            format!(
                "the API server may not reach the admission webhook {webhook} (Service {service}); allow the pods \
                 konnectivity-agent of kube-system on TCP port {port}"
            ),
        ),
        Lint::IgnoredByNpm(features) => (
            "ignored-by-npm",
            format!("Azure NPM on Windows ignored it, or part of it, for its use of {}; it will now apply in full", features.join(" and ")),
        ),
        Lint::ChurnsAcls => (
            "acl-churn",
            "on Windows, each selected peer that comes or goes rewrites the pod's ACLs, which can reset its connections; \
             an ipBlock does not"
                .into(),
        ),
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
            let place = Place {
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
                plain(place),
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
