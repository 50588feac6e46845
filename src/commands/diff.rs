//! `fairlead diff`

use std::collections::BTreeSet;
use std::fmt::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use fairlead_manifests::{Purpose, Snapshot};
use fairlead_model::ports::Ports;
use fairlead_model::unsupported::{UnsupportedPolicies, UnsupportedPolicy};
use fairlead_policy_analysis::{Matrix, Reach};
use serde::Serialize;

use super::input::{self, ClusterArgs, Sources};
use super::reaches::{self, Connection};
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
    #[arg(value_parser = side)]
    old: Sources,

    /// The same, after the change
    #[arg(value_parser = side)]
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
    opened: Vec<Connection<'a>>,
    closed: Vec<Connection<'a>>,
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
    let (old, new) = (args.read(&args.old)?, args.read(&args.new)?);
    if let Some(name) = &args.namespace {
        // A typo would otherwise pass any gate.
        ensure!(
            [&old, &new].iter().any(|side| input::has_namespace(side, name)),
            "neither side has a namespace {name}"
        );
    }
    let changed = changed_policies(&old.unsupported, &new.unsupported);
    // A kind that only one side could not list may have lost or gained a policy.
    let is_comparable = changed.is_empty()
        && old
            .unsupported
            .unlisted
            .keys()
            .eq(new.unsupported.unlisted.keys());
    let mut of_both = old.unsupported.clone();
    of_both.found.extend(new.unsupported.found.clone());
    of_both.unlisted.extend(new.unsupported.unlisted.clone());
    let unsupported = Unsupported(&of_both);
    let notes = [
        (unsupported::HEADING, unsupported.lines()),
        (CHANGED, unsupported::first_lines(changed.iter())),
    ];

    let (old, new) = (args.matrix(&old, "OLD")?, args.matrix(&new, "NEW")?);
    let (opened, closed) = (new.without(&old), old.without(&new));
    let (opened, closed) = (opened.reaches(), closed.reaches());
    let no_change = (opened.is_empty() && closed.is_empty()).then(|| {
        let scope = if of_both.is_empty() {
            ""
        } else {
            " by NetworkPolicy"
        };
        format!("No connection is opened or closed{scope}.\n")
    });
    match args.output {
        Format::Json => output::print_json(&unsupported.after(Json {
            opened: reaches::json(&opened),
            closed: reaches::json(&closed),
            changed_unsupported_policies: changed.into_iter().map(PolicyJson::from).collect(),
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
                lines
                    .iter()
                    .try_for_each(|line| writeln!(page, "- {}", text::markdown(line)))?;
            }
            output::print(&page)?;
        }
    }
    Ok(Answer::from(match args.fail_on {
        FailOn::Any => is_comparable && opened.is_empty() && closed.is_empty(),
        FailOn::Opened => is_comparable && opened.is_empty(),
        FailOn::Closed => is_comparable && closed.is_empty(),
        FailOn::None => true,
    }))
}

/// Those that are on one side only, or are not known to be the same on both.
fn changed_policies<'a>(
    old: &'a UnsupportedPolicies,
    new: &'a UnsupportedPolicies,
) -> BTreeSet<&'a UnsupportedPolicy> {
    let all = old.found.keys().chain(new.found.keys());
    all.filter(|policy| old.found.get(policy) != new.found.get(policy))
        .collect()
}

impl Args {
    fn read(&self, sources: &Sources) -> anyhow::Result<Snapshot> {
        input::finish(
            self.cluster
                .read(sources, Purpose::Questions, self.namespace.as_deref())?
                .reader,
        )
    }

    fn matrix(&self, snapshot: &Snapshot, side: &str) -> anyhow::Result<Matrix> {
        let scene = input::scene(snapshot, Ports::NONE);
        // Policies alone would compare as equal, whatever they say.
        ensure!(
            !scene.groups.is_empty() || snapshot.policies.is_empty(),
            "{side} has policies but no pods or workloads to judge them on; add those, or use cluster+PATH"
        );
        Ok(progress::during("Judging every pair".into(), || {
            Matrix::of(&scene, self.namespace.as_deref())
        }))
    }
}

fn side(text: &str) -> Result<Sources, &'static str> {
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
    (!path.is_empty())
        .then(|| Sources {
            cluster,
            files: vec![PathBuf::from(path)],
        })
        .ok_or("the path is empty")
}

fn plain_text(opened: &[Reach<'_>], closed: &[Reach<'_>]) -> String {
    let sections = [("Opened", CAUTION, opened), ("Closed", BAD, closed)]
        .into_iter()
        .filter(|(.., list)| !list.is_empty());
    let sections = sections.map(|(title, style, list)| {
        format!(
            "{} ({})\n{}\n",
            paint(style, title),
            list.len(),
            reaches::table(list)
        )
    });
    sections.collect::<Vec<_>>().join("\n")
}

fn markdown(opened: &[Reach<'_>], closed: &[Reach<'_>]) -> Result<String, fmt::Error> {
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
        for reach in list.iter().take(MARKDOWN_ROWS) {
            writeln!(
                page,
                "| {} |",
                reaches::cells(reach).map(text::markdown).join(" | ")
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
