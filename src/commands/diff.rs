//! `fairlead diff`

use std::fmt::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use fairlead_manifests::{Purpose, Snapshot};
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::{AllowedConnection, Diff, DiffSide};
use serde::Serialize;

use super::connections::{self, ConnectionJson};
use super::input::{self, ClusterArgs, Sources};
use super::unsupported::{self, PolicyJson, Unsupported};
use crate::output::{self, Answer};
use crate::progress;
use crate::text::{self, BAD, CAUTION, paint};

const CLUSTER: &str = "cluster";
const CHANGED: &str = "Of those, these may have changed, and may open or close any connection";
/// A comment on a pull request has room for 65,536 characters.
const MARKDOWN_ROWS: usize = 150;

/// Show the connections that a change opens and closes
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead diff old/ new/\n  fairlead diff cluster cluster+policy.yaml --fail-on opened -o markdown"
)]
pub struct Args {
    /// A file, a directory, - for standard input, "cluster", or "cluster+PATH" for the cluster with files laid over it
    #[arg(value_parser = parse_side)]
    old: Sources,

    /// The same, after the change
    #[arg(value_parser = parse_side)]
    new: Sources,

    #[command(flatten)]
    cluster: ClusterArgs,

    /// Compare only what starts or ends in this namespace; manifests that name none go in it
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// Which differences give exit code 1
    #[arg(long, value_enum, default_value = "any", value_name = "CHANGE")]
    fail_on: FailOn,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum FailOn {
    Any,
    Opened,
    Closed,
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Markdown,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Json<'a> {
    opened: Vec<ConnectionJson<'a>>,
    closed: Vec<ConnectionJson<'a>>,
    changed_unsupported_policies: Vec<PolicyJson<'a>>,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let reads_stdin = |side: &Sources| side.files.contains(&"-".into());
    ensure!(
        !(reads_stdin(&args.old) && reads_stdin(&args.new)),
        "only one side can be standard input"
    );
    if args.cluster.is_given() && !args.old.cluster && !args.new.cluster {
        output::warning("--kubeconfig and --context have no effect, since neither side is the cluster");
    }
    let old = args.read(&args.old)?;
    let new = args.read(&args.new)?;
    let namespace = args.namespace.as_deref();
    // A mistyped namespace would otherwise pass any CI gate.
    if let Some(name) = namespace {
        ensure!(
            old.has_namespace(name) || new.has_namespace(name),
            "neither side has a namespace {name}"
        );
    }
    let diff = progress::during("Evaluating every pair".into(), || {
        Diff::new(&diff_side(&old), &diff_side(&new), namespace)
    })?;

    let unsupported = Unsupported(&diff.unsupported);
    let notes = [
        (unsupported::HEADING, unsupported.lines()),
        (CHANGED, unsupported::first_lines(diff.changed_unsupported.iter())),
    ];
    let opened = diff.opened();
    let closed = diff.closed();
    let no_change = (opened.is_empty() && closed.is_empty()).then(|| {
        let scope = if diff.unsupported.is_empty() {
            ""
        } else {
            " by NetworkPolicy"
        };
        format!("No connection is opened or closed{scope}.\n")
    });
    match args.output {
        Format::Json => output::print_json(&unsupported.after(Json {
            opened: connections::json(&opened),
            closed: connections::json(&closed),
            changed_unsupported_policies: diff.changed_unsupported.iter().map(PolicyJson::from).collect(),
        }))?,
        Format::Text => {
            let mut page = no_change.unwrap_or_else(|| plain_text(&opened, &closed));
            page.extend(
                notes
                    .iter()
                    .map(|(heading, lines)| unsupported::section(heading, lines)),
            );
            output::print(&page)?;
        }
        Format::Markdown => {
            let mut page = no_change.map_or_else(|| markdown(&opened, &closed), Ok)?;
            for (heading, lines) in notes.iter().filter(|(_, lines)| !lines.is_empty()) {
                writeln!(page, "\n### {heading}\n")?;
                for line in lines {
                    writeln!(page, "- {}", text::markdown(line))?;
                }
            }
            output::print(&page)?;
        }
    }
    Ok(Answer::from(match args.fail_on {
        FailOn::Any => diff.is_complete && opened.is_empty() && closed.is_empty(),
        FailOn::Opened => diff.is_complete && opened.is_empty(),
        FailOn::Closed => diff.is_complete && closed.is_empty(),
        FailOn::None => true,
    }))
}

fn diff_side(snapshot: &Snapshot) -> DiffSide<'_> {
    DiffSide {
        view: input::cluster_view(snapshot, Ports::NONE),
        unsupported: &snapshot.unsupported,
    }
}

impl Args {
    fn read(&self, sources: &Sources) -> anyhow::Result<Snapshot> {
        input::finish(
            self.cluster
                .read(sources, Purpose::Analysis, self.namespace.as_deref())?
                .reader,
        )
    }
}

fn parse_side(text: &str) -> Result<Sources, &'static str> {
    let (cluster, path) = match text.strip_prefix(CLUSTER) {
        Some("") => {
            return Ok(Sources {
                cluster: true,
                files: Vec::new(),
            });
        }
        Some(rest) if rest.starts_with('+') => (true, &rest[1..]),
        _ => (false, text),
    };
    if path.is_empty() {
        return Err("the path is empty");
    }
    Ok(Sources {
        cluster,
        files: vec![PathBuf::from(path)],
    })
}

fn plain_text(opened: &[AllowedConnection<'_>], closed: &[AllowedConnection<'_>]) -> String {
    let sections = [("Opened", CAUTION, opened), ("Closed", BAD, closed)]
        .into_iter()
        .filter(|(.., list)| !list.is_empty());
    let sections = sections.map(|(title, style, list)| {
        format!(
            "{} ({})\n{}\n",
            paint(style, title),
            list.len(),
            connections::table(list)
        )
    });
    sections.collect::<Vec<_>>().join("\n")
}

fn markdown(
    opened: &[AllowedConnection<'_>],
    closed: &[AllowedConnection<'_>],
) -> Result<String, fmt::Error> {
    let mut page = format!(
        "**This change opens {} and closes {}.**\n",
        text::count(opened.len(), "connection"),
        closed.len()
    );
    for (title, list) in [("Opened", opened), ("Closed", closed)]
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
    {
        writeln!(page, "\n### {title}\n\n| From | To | Ports |\n|---|---|---|")?;
        for connection in list.iter().take(MARKDOWN_ROWS) {
            writeln!(
                page,
                "| {} |",
                connections::cells(connection).map(text::markdown).join(" | ")
            )?;
        }
        if list.len() > MARKDOWN_ROWS {
            writeln!(
                page,
                "\nAnd {} more; `-o json` lists them all.",
                list.len() - MARKDOWN_ROWS
            )?;
        }
    }
    Ok(page)
}
