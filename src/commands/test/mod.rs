//! `fairlead test`

mod doubts;
mod file;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use fairlead_manifests::{Location, Purpose};
use fairlead_model::plan::Action;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::Cause;
use fairlead_policy_analysis::assertions::{Checker, Failure};
use fairlead_policy_analysis::explain::Resolver;
use serde::Serialize;

use self::doubts::Doubt;
use self::file::File;
use super::causes::{CauseJson, Locator};
use super::caveats::Caveats;
use super::connections_json::ExampleJson;
use super::input::{self, InputArgs};
use super::unsupported::Unsupported;
use crate::output::{self, Answer};
use crate::progress;
use crate::report::{self, Finding, Level, Rule};
use crate::text::{BAD, GOOD, paint, plain};

const FAILED: Rule = Rule {
    code: "assertion-failed",
    summary: "An assertion about connections does not hold.",
    help: "Change the policy that the counter-example names or, if the change is meant, the assertion.",
};

/// Check assertions of who must, and must never, reach whom
#[derive(clap::Args)]
#[command(after_help = "Example:\n  fairlead test examples/assertions.yaml -f examples/shop")]
pub struct Args {
    /// A YAML file with a list of `assertions`, such as {from: internet, neverReaches: shop/db}
    assertions: PathBuf,

    #[command(flatten)]
    input: InputArgs,

    /// The namespace of names and manifests that give none
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// Let neverReaches pass although a chart or the like was not read, and may allow the connection
    #[arg(long)]
    ignore_unread: bool,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Sarif,
    Github,
}

struct Outcome<'a> {
    name: String,
    location: Location,
    must_reach: bool,
    failure: Option<Failure<'a>>,
    /// It fails only because of this.
    doubt: Option<Doubt>,
}

#[derive(Serialize)]
struct Json<'a> {
    passed: bool,
    assertions: Vec<OutcomeJson<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct OutcomeJson<'a> {
    name: &'a str,
    line: Option<u64>,
    passed: bool,
    counter_example: Option<ExampleJson<'a>>,
    causes: Vec<CauseJson>,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let path = args.assertions.display().to_string();
    let text = fs::read_to_string(&args.assertions).with_context(|| format!("cannot read {path}"))?;
    let file = File::parse(&text).context(path.clone())?;
    let pod_cidrs = file.pod_cidrs().context(path.clone())?;
    let read = args.input.read(Purpose::Analysis, args.namespace.as_deref())?;
    let snapshot = input::finish(read.reader)?;
    let view = input::cluster_view(&snapshot, Ports::NONE);
    let resolver = Resolver {
        view: &view,
        nodes: &snapshot.nodes,
        default_namespace: &read.namespace,
        node_local_addresses: &[],
    };

    let doubts = [Doubt::Unenforced, Doubt::LeftToNpm]
        .into_iter()
        .chain((!args.ignore_unread).then_some(Doubt::Unread));
    let worst_cases = Vec::from_iter(doubts.filter_map(|doubt| Some((doubt, doubt.worst_case(&snapshot)?))));
    let worst_cases = Vec::from_iter(
        worst_cases
            .iter()
            .map(|(doubt, snapshot)| (*doubt, input::quiet_cluster_view(snapshot, Ports::NONE))),
    );

    let mut outcomes = Vec::new();
    let mut errors = Vec::new();
    progress::during("Checking the assertions".into(), || {
        let in_doubt = Vec::from_iter(
            worst_cases
                .iter()
                .map(|(doubt, view)| (*doubt, Checker::new(view, pod_cidrs.clone()))),
        );
        let checker = Checker::new(&view, pod_cidrs);
        for statement in &file.assertions {
            let location = Location {
                file: Some(path.as_str().into()),
                line: Some(statement.referenced.line()),
            };
            let name = statement.value.to_string();
            let checked = statement.value.resolve(&resolver).and_then(|assertion| {
                let failure = checker.check(&assertion)?;
                for (doubt, checker) in in_doubt
                    .iter()
                    .filter(|_| failure.is_none() && !assertion.must_reach)
                {
                    if let Some(failure) = checker.check(&assertion)? {
                        return Ok((false, Some(*doubt), Some(failure)));
                    }
                }
                Ok((assertion.must_reach, None, failure))
            });
            match checked {
                Ok((must_reach, doubt, failure)) => outcomes.push(Outcome {
                    name,
                    location,
                    must_reach,
                    failure,
                    doubt,
                }),
                Err(error) => errors.push(plain(format_args!("{location}: {name}: {error:#}"))),
            }
        }
    });
    ensure!(errors.is_empty(), "{}", errors.join("\n"));

    let locator = Locator::within(&snapshot);
    let unsupported = Unsupported(&snapshot.unsupported);
    let caveats = Caveats::of(&[&snapshot]);
    let failed = outcomes
        .iter()
        .filter(|outcome| outcome.failure.is_some())
        .count();
    let summary = format!("{} passed, {failed} failed.", outcomes.len() - failed);
    let findings = || {
        unsupported.warn();
        let failures = outcomes.iter().filter_map(|outcome| outcome.finding(locator));
        Vec::from_iter(failures.chain(caveats.findings()))
    };
    match args.output {
        Format::Text => {
            let lines: String = outcomes.iter().map(|outcome| outcome.text(locator)).collect();
            output::print(&caveats.after(unsupported.after(format!("{lines}\n{summary}\n"))))?;
        }
        Format::Json => output::print_json(&caveats.after(unsupported.after(Json {
            passed: failed == 0,
            assertions: outcomes.iter().map(|outcome| outcome.json(locator)).collect(),
        })))?,
        Format::Sarif => report::print_sarif("test", &findings())?,
        Format::Github => report::print_github(&findings(), &summary)?,
    }
    Ok(Answer::from(failed == 0))
}

impl Outcome<'_> {
    /// Returns the counter-example, and then the reasons for its verdict.
    fn details(&self, locator: Locator<'_>) -> Vec<String> {
        let Some(Failure {
            example,
            causes,
            not_isolated,
        }) = &self.failure
        else {
            return Vec::new();
        };
        let mut lines = vec![format!(
            "{example} is {}",
            if self.must_reach { "denied" } else { "allowed" }
        )];
        if let Some(doubt) = self.doubt {
            lines.push(doubt.reason().into());
            return lines;
        }
        lines.extend(not_isolated.iter().map(|direction| match direction {
            Direction::Egress => "no policy isolates the source's egress".into(),
            Direction::Ingress => "no policy isolates the destination's ingress".into(),
        }));
        lines.extend(causes.iter().map(|cause: &Cause<'_>| {
            let location = locator.location(cause);
            let what = match cause.rule.map(|_| cause.action) {
                Some(Action::Accept) => "allows it",
                Some(Action::Pass) => "passes it on",
                Some(Action::Deny) => "denies it",
                None => &format!("isolates {}, and has no rule for it", cause.direction.name()),
            };
            format!("{cause} {what} ({location})")
        }));
        if self.must_reach && causes.is_empty() {
            lines.push("the two have no IP family in common".into());
        }
        lines
    }

    fn text(&self, locator: Locator<'_>) -> String {
        let heading = match self.failure {
            None => format!("{}    {}\n", paint(GOOD, "ok"), plain(&self.name)),
            Some(_) => format!(
                "{}  {} ({})\n",
                paint(BAD, "FAIL"),
                plain(&self.name),
                plain(&self.location)
            ),
        };
        let details = self.details(locator).into_iter();
        details.fold(heading, |text, line| format!("{text}        {}\n", plain(line)))
    }

    fn json(&self, locator: Locator<'_>) -> OutcomeJson<'_> {
        let failure = self.failure.as_ref();
        OutcomeJson {
            name: &self.name,
            line: self.location.line,
            passed: failure.is_none(),
            counter_example: failure.map(|failure| (&failure.example).into()),
            causes: locator.json(failure.map_or(&[], |failure| &failure.causes)),
        }
    }

    /// It is placed on the policy, which is what a pull request is likely to have changed.
    fn finding(&self, locator: Locator<'_>) -> Option<Finding> {
        let mut causes = self
            .failure
            .as_ref()?
            .causes
            .iter()
            .map(|cause| locator.location(cause));
        Some(Finding {
            rule: &FAILED,
            level: Level::Error,
            message: format!(
                "Failed: {} ({})\n{}",
                self.name,
                self.location,
                self.details(locator).join("\n")
            ),
            location: causes
                .rfind(|location| location.file.is_some())
                .unwrap_or_else(|| self.location.clone()),
            identity: self.name.clone(),
            suppression: None,
        })
    }
}
