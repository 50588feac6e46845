//! `fairlead diff`

mod page;
mod replay;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use fairlead_manifests::{Location, OmittedPolicy, PruneScope, Purpose, Snapshot};
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::{Diff, DiffSide, Enforcement};
use serde::Serialize;

use self::page::Section;
use super::agents::AgentsArgs;
use super::causes::Locator;
use super::caveats::Caveats;
use super::connections_json::{self, GroupJson, PairsJson};
use super::flow_record;
use super::input::{self, ClusterArgs, Sources};
use super::unsupported::{self, PolicyJson, Unsupported};
use crate::output::{self, Answer};
use crate::report::{self, Finding, Level, Rule};
use crate::{progress, text};

const CLUSTER: &str = "cluster";
const CHANGED: &str = "Of those, these may have changed, and may open or close any connection";
const CHANGED_UNREAD: &str =
    "These were not read and may have changed, so they may open or close any connection";
const KEPT: &str = "In the cluster and not in the files; taken to stay, unless you pass --prune";
const PRUNED: &str = "In the cluster and not in the files; taken to be deleted";
const ELSEWHERE: &str = "In the cluster and not in the files; taken to stay, because of --keep or -n";
const WEAKENED: &str = "These nodes enforce less than before, which may open any connection";
const INCOMPLETE: Rule = Rule {
    code: "incomplete",
    summary: "Something may have changed that the comparison does not cover.",
    help: "Review that part of the change by hand.",
};
const OMITTED: Rule = Rule {
    code: "omitted-policy",
    summary: "The cluster has policies that the files lack.",
    help: "Pass --prune if applying the files deletes them.",
};

/// Show the connections that a change opens and closes
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead diff old/ new/\n  fairlead diff cluster cluster+deploy/ --prune --fail-on opened -o markdown\n  fairlead diff cluster cluster+deploy/ --flows cluster --fail-on broken"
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

    /// With "cluster+PATH", delete the policies that PATH omits; with -n, only in the namespaces that it touches
    #[arg(long)]
    prune: bool,

    /// What --prune leaves alone, because something else manages it: a namespace, or a policy as diff names it
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "prune")]
    keep: Vec<String>,

    /// List the recorded flows that the change would break, from "cluster", or a file or directory as `suggest` takes it; may repeat
    #[arg(long, value_name = "PATH", required_if_eq("fail_on", "broken"))]
    flows: Vec<PathBuf>,

    #[command(flatten)]
    agents: AgentsArgs,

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
    Broken,
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Markdown,
    Sarif,
    Github,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Json<'a> {
    opened: PairsJson<'a>,
    closed: PairsJson<'a>,
    groups: ChangesJson<'a>,
    exposure: ChangesJson<'a>,
    omitted_policies: Vec<OmittedJson>,
    changed_unsupported_policies: Vec<PolicyJson<'a>>,
    changed_not_read: &'a BTreeSet<&'a str>,
    weakened_nodes: &'a [&'a str],
    #[serde(skip_serializing_if = "Option::is_none")]
    replay: Option<&'a replay::Report>,
    #[serde(flatten)]
    caveats: &'a Caveats<'a>,
}

#[derive(Serialize)]
struct ChangesJson<'a> {
    opened: Vec<GroupJson<'a>>,
    closed: Vec<GroupJson<'a>>,
}

#[derive(Serialize)]
struct OmittedJson {
    policy: String,
    pruned: bool,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let reads_stdin = |side: &Sources| side.files.contains(&"-".into());
    ensure!(
        !(reads_stdin(&args.old) && reads_stdin(&args.new)),
        "only one side can be standard input"
    );
    let asks_agents = args.flows.contains(&flow_record::CLUSTER.into());
    if args.cluster.is_given() && !args.old.cluster && !args.new.cluster && !asks_agents {
        output::warning("--kubeconfig and --context have no effect, since neither side is the cluster");
    }
    ensure!(
        !args.prune || is_overlay(&args.old) || is_overlay(&args.new),
        "--prune needs a side of the form cluster+PATH"
    );
    let (old, _) = args.read(&args.old)?;
    let (new, omitted) = args.read(&args.new)?;
    let namespace = args.namespace.as_deref();
    // A mistyped namespace would otherwise pass any CI gate.
    if let Some(name) = namespace {
        ensure!(
            old.has_namespace(name) || new.has_namespace(name),
            "neither side has a namespace {name}"
        );
    }
    let has_workloads = |side: &Snapshot| !side.pods.is_empty() || !side.inventory.workloads.is_empty();
    if args.old.cluster && !args.new.cluster && has_workloads(&old) && !has_workloads(&new) {
        output::warning(
            "the new side has no workloads, so the cluster's count as deleted; to lay the files over the \
             cluster, write cluster+PATH",
        );
    }
    let old_side = diff_side(&old);
    let new_side = diff_side(&new);
    let diff = progress::during("Comparing the policies".into(), || {
        Diff::new(&old_side, &new_side, namespace)
    })?;

    let sides = [(&old, &old_side.view), (&new, &new_side.view)];
    let source = flow_record::Source {
        paths: &args.flows,
        cluster: &args.cluster,
        agents: &args.agents,
        namespace: None,
    };
    let replay = || replay::Report::new(&source, sides, &diff.closed, namespace);
    let replay = (!args.flows.is_empty()).then(replay).transpose()?;
    let fails_on_broken = matches!(args.fail_on, FailOn::Any | FailOn::Closed | FailOn::Broken);

    let unsupported = Unsupported(&diff.unsupported);
    let caveats = Caveats::of(&[&old, &new]);
    let changed_not_read = old.inventory.changed_gaps(&new.inventory);
    let [before, after] = [&old, &new].map(|side| Enforcement::new(&side.nodes, &side.pods, &side.inventory));
    let weakened = after.weakened_since(&before);
    let omitted_lines = |is_prunable| {
        let names = omitted.iter().filter(|policy| policy.is_prunable == is_prunable);
        unsupported::first_lines(Vec::from_iter(names.map(|policy| &policy.name)).into_iter())
    };
    // With each note is the kind of finding that it becomes.
    let notes = [
        (
            if args.prune { PRUNED } else { KEPT },
            omitted_lines(true),
            &OMITTED,
        ),
        (ELSEWHERE, omitted_lines(false), &OMITTED),
        (unsupported::HEADING, unsupported.lines(), &INCOMPLETE),
        (
            CHANGED,
            unsupported::first_lines(diff.changed_unsupported.iter()),
            &INCOMPLETE,
        ),
        (
            CHANGED_UNREAD,
            unsupported::first_lines(changed_not_read.iter()),
            &INCOMPLETE,
        ),
        (WEAKENED, unsupported::first_lines(weakened.iter()), &INCOMPLETE),
    ];
    let notes = notes.iter().filter(|(_, lines, _)| !lines.is_empty());
    let opened = Section {
        is_opened: true,
        difference: &diff.opened,
        locator: Locator {
            allowing: &new,
            denying: &old,
        },
    };
    let closed = Section {
        is_opened: false,
        difference: &diff.closed,
        locator: Locator {
            allowing: &old,
            denying: &new,
        },
    };
    let no_change = (diff.opened.is_empty() && diff.closed.is_empty()).then(|| {
        let scope = if !changed_not_read.is_empty() {
            " by what could be read"
        } else if !weakened.is_empty() {
            " by the policies"
        } else if diff.unsupported.is_empty() {
            ""
        } else {
            " by NetworkPolicy"
        };
        format!("No connection is opened or closed{scope}.\n")
    });
    let changes = page::summary(&diff.opened, &diff.closed);
    let mut summary = changes.clone();
    summary.extend(replay.iter().map(|replay| format!(" {}", replay.summary())));
    let fails_on_opened = matches!(args.fail_on, FailOn::Any | FailOn::Opened);
    let fails_on_closed = matches!(args.fail_on, FailOn::Any | FailOn::Closed);
    let is_complete = diff.is_complete && changed_not_read.is_empty() && weakened.is_empty();
    let fails_as_incomplete = !is_complete && !matches!(args.fail_on, FailOn::None);
    let findings = || {
        let level = |fails| if fails { Level::Error } else { Level::Warning };
        let moved = |location: &Location| match (&args.old.files[..], &args.new.files[..]) {
            ([old], [new]) => report::on_new_side(location, old, new),
            _ => location.clone(),
        };
        let mut findings = opened.findings(level(fails_on_opened), &moved);
        findings.extend(closed.findings(level(fails_on_closed), &moved));
        findings.extend(notes.clone().map(|(heading, lines, rule)| Finding {
            rule,
            level: if rule.code == INCOMPLETE.code {
                level(fails_as_incomplete)
            } else {
                Level::Note
            },
            message: format!("{heading}:\n{}", lines.join("\n")),
            location: Location::default(),
            identity: (*heading).into(),
            suppression: None,
        }));
        findings.extend(replay.iter().flat_map(|replay| replay.findings(fails_on_broken)));
        findings.extend(caveats.findings());
        // With no policy to point at, a finding about files belongs to the new side as a whole.
        if let (false, [path]) = (args.old.cluster || args.new.cluster, &args.new.files[..])
            && path.exists()
        {
            for finding in findings.iter_mut().filter(|found| found.location.file.is_none()) {
                finding.location.file = Some(path.to_string_lossy().into());
            }
        }
        findings
    };
    match args.output {
        Format::Json => output::print_json(&unsupported.after(Json {
            opened: PairsJson {
                connections: &diff.opened.connections,
                keep: |_| true,
            },
            closed: PairsJson {
                connections: &diff.closed.connections,
                keep: |_| true,
            },
            groups: ChangesJson {
                opened: connections_json::groups(&diff.opened.connections, opened.locator),
                closed: connections_json::groups(&diff.closed.connections, closed.locator),
            },
            exposure: ChangesJson {
                opened: connections_json::exposure(&diff.opened.exposure, Some(opened.locator)),
                closed: connections_json::exposure(&diff.closed.exposure, Some(closed.locator)),
            },
            omitted_policies: Vec::from_iter(omitted.iter().map(|policy| OmittedJson {
                policy: policy.name.clone(),
                pruned: args.prune && policy.is_prunable,
            })),
            changed_unsupported_policies: diff.changed_unsupported.iter().map(PolicyJson::from).collect(),
            changed_not_read: &changed_not_read,
            weakened_nodes: &weakened,
            replay: replay.as_ref(),
            caveats: &caveats,
        }))?,
        Format::Text => {
            let mut page = no_change.unwrap_or_else(|| [opened.text(), closed.text()].concat().join("\n"));
            page.extend(replay.iter().map(replay::Report::text));
            page.extend(notes.map(|(heading, lines, _)| unsupported::section(heading, lines)));
            output::print(&caveats.after(page))?;
        }
        Format::Markdown => {
            let mut page = no_change.unwrap_or_else(|| format!("**{changes}**\n"));
            if let Some(replay) = &replay {
                replay.markdown(&mut page)?;
            }
            opened.markdown(&mut page)?;
            closed.markdown(&mut page)?;
            let notes = notes.map(|(heading, lines, _)| (*heading, lines.clone()));
            for (heading, lines) in notes.chain(caveats.sections()) {
                writeln!(page, "\n### {heading}\n")?;
                for line in lines {
                    writeln!(page, "- {}", text::markdown(line))?;
                }
            }
            output::print(&page)?;
        }
        Format::Sarif => report::print_sarif("diff", &findings())?,
        Format::Github => report::print_github(&findings(), &summary)?,
    }
    let fails = fails_as_incomplete
        || (fails_on_broken && replay.as_ref().is_some_and(replay::Report::may_break))
        || (fails_on_opened && !diff.opened.is_empty())
        || (fails_on_closed && !diff.closed.is_empty());
    Ok(Answer::from(!fails))
}

fn is_overlay(side: &Sources) -> bool {
    side.cluster && !side.files.is_empty()
}

fn diff_side(snapshot: &Snapshot) -> DiffSide<'_> {
    DiffSide {
        view: input::cluster_view(snapshot, Ports::NONE),
        unsupported: &snapshot.unsupported,
    }
}

impl Args {
    /// Returns a side and, for `cluster+PATH`, the policies that PATH omits.
    fn read(&self, sources: &Sources) -> anyhow::Result<(Snapshot, Vec<OmittedPolicy>)> {
        let read = self
            .cluster
            .read(sources, Purpose::Analysis, self.namespace.as_deref())?;
        let mut snapshot = input::finish(read.reader)?;
        if !is_overlay(sources) {
            return Ok((snapshot, Vec::new()));
        }
        // The files cannot show that a namespace's directory was deleted, so by default they speak for all.
        let namespaces = self.namespace.as_ref().map(|name| {
            let mut namespaces = snapshot.namespaces_in_files();
            namespaces.insert(name.clone());
            namespaces
        });
        let scope = PruneScope {
            namespaces,
            kept: &self.keep,
        };
        let omitted = snapshot.omitted_policies(&scope);
        if self.prune {
            snapshot.prune(&scope);
        }
        Ok((snapshot, omitted))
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
