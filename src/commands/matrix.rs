//! `fairlead matrix`

use std::collections::BTreeMap;
use std::fmt::Write;

use clap::ValueEnum;
use fairlead_manifests::{Purpose, Snapshot};
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::{
    AllowedConnection, ClusterView, Connections, Exposure, Lint, Matrix, MatrixPeer,
};
use serde::Serialize;

use super::caveats::Caveats;
use super::connections::{self, Names, Peers, Row};
use super::connections_json::{self, GroupJson, PairsJson};
use super::input::{self, InputArgs};
use super::unsupported::Unsupported;
use crate::output::{self, Answer};
use crate::{html, progress, text};

/// Mermaid refuses to draw more.
const MAX_EDGES: usize = 500;

/// Show who can reach whom, by workload
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead matrix -n shop\n  fairlead matrix --by namespace\n  fairlead matrix -o html > matrix.html\n  helm template ./chart | fairlead matrix -f - -o mermaid"
)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Show only what starts or ends in this namespace; manifests that name none go in it
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// What to list connections between
    #[arg(long, value_enum, default_value = "workload", value_name = "UNIT")]
    by: Unit,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Unit {
    Workload,
    Namespace,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Mermaid,
    Html,
}

#[derive(Serialize)]
struct Json<'a> {
    connections: PairsJson<'a>,
    replicas: PairsJson<'a>,
    exposure: Vec<GroupJson<'a>>,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let namespace = args.namespace.as_deref();
    let snapshot = input::finish(args.input.read(Purpose::Analysis, namespace)?.reader)?;
    let view = input::cluster_view(&snapshot, Ports::NONE);
    let is_shown = |name: &str| namespace.is_none_or(|asked| asked == name);
    if !view.groups.keys().any(|name| is_shown(&name.name.namespace)) {
        output::warning(format!(
            "the input has no pods or workloads{}",
            namespace.map(|name| format!(" in {name}")).unwrap_or_default()
        ));
    }
    if matches!(args.output, Format::Html) {
        html::print(&snapshot, &view, namespace, &warnings(&snapshot, &view), None)?;
        return Ok(Answer::Yes);
    }
    let Matrix {
        connections,
        exposure,
    } = progress::during("Evaluating the policies".into(), || Matrix::of(&view, namespace));
    let names = Names::of(&connections);
    let connections = match args.by {
        Unit::Workload => connections,
        Unit::Namespace => progress::during("Adding up the namespaces".into(), || connections.by_namespace()),
    };
    let unsupported = Unsupported(&snapshot.unsupported);
    let caveats = Caveats::of(&[&snapshot]);
    match args.output {
        Format::Text => {
            output::print(&caveats.after(unsupported.after(page(&names, &connections, &exposure))))?
        }
        Format::Mermaid => {
            unsupported.warn();
            caveats.warn();
            output::print(&mermaid(
                &connections,
                &names,
                &is_shown,
                &Vec::from_iter(
                    [Peers::Hosts, Peers::Pods]
                        .into_iter()
                        .flat_map(|kind| names.exposure_rows(&exposure, kind)),
                ),
            )?)?;
        }
        Format::Html => unreachable!("the page needs another matrix, and is printed above"),
        Format::Json => output::print_json(&caveats.after(unsupported.after(Json {
            connections: PairsJson {
                connections: &connections,
                keep: |pair| !is_between_replicas(pair),
            },
            replicas: PairsJson {
                connections: &connections,
                keep: is_between_replicas,
            },
            exposure: connections_json::exposure(&exposure, None),
        })))?,
    }
    Ok(Answer::Yes)
}

/// Everything that the other formats say beside the result, on either output.
pub(super) fn warnings(snapshot: &Snapshot, view: &ClusterView<'_>) -> Vec<String> {
    let refused = view.cluster.refused().iter();
    let refused =
        refused.map(|(policy, limit)| format!("NetworkPolicy {policy}: {}", Lint::OverLimit(*limit)));
    let mut warnings = Vec::from_iter(snapshot.warnings.iter().map(ToString::to_string));
    warnings.extend(refused);
    for (heading, lines) in Caveats::of(&[snapshot]).sections() {
        warnings.extend(lines.iter().map(|line| format!("{heading}: {line}")));
    }
    warnings
}

fn is_between_replicas(connection: &AllowedConnection<'_>) -> bool {
    matches!(connection.from, MatrixPeer::Workload(_)) && connection.from == connection.to
}

fn page(names: &Names<'_>, connections: &Connections<'_>, exposure: &[Exposure<'_>]) -> String {
    let table = |rows: &[Row<'_>]| connections::table(&[], rows.iter().map(Row::cells));
    let mut sections = Vec::new();
    if !connections.is_empty() {
        sections.push(table(&names.rows(connections)));
    }
    for (kind, first, later) in [
        (
            Peers::Hosts,
            "Allowed by domain name or node selector",
            "Also allowed, by domain name or node selector",
        ),
        (
            Peers::Pods,
            "Allowed only for pods that are not in the input",
            "Also allowed, for pods that are not in the input",
        ),
    ] {
        let rows = names.exposure_rows(exposure, kind);
        if !rows.is_empty() {
            let heading = if sections.is_empty() { first } else { later };
            sections.push(format!("{heading}:\n{}", table(&rows)));
        }
    }
    if sections.is_empty() {
        return "No connection is allowed.\n".into();
    }
    if exposure.is_empty() {
        sections.push("Everything else is denied.\n".into());
    }
    sections.join("\n")
}

/// Nodes are numbered, so that no name is ever read as syntax. Loops to a workload itself are left out.
/// Exposure has dotted lines.
fn mermaid(
    connections: &Connections<'_>,
    names: &Names<'_>,
    is_shown: &dyn Fn(&str) -> bool,
    exposure: &[Row<'_>],
) -> Result<String, std::fmt::Error> {
    let mut picture = String::from("flowchart LR\n");
    let mut numbers = BTreeMap::new();
    let mut node = |label: &str, is_rounded: bool| {
        let next = numbers.len();
        let number = *numbers.entry(label.to_owned()).or_insert(next);
        if number == next {
            let (open, close) = if is_rounded { ("([", "])") } else { ("[", "]") };
            writeln!(picture, "  n{number}{open}\"{}\"{close}", text::mermaid(label))?;
        }
        Ok::<_, std::fmt::Error>(number)
    };
    let mut rows = names.rows(connections);
    if connections::is_listed_by_pair(connections) {
        let mut ends: Vec<_> = connections.groups.iter().flatten().copied().collect();
        ends.retain(|end| matches!(end, MatrixPeer::Workload(name) if is_shown(&name.name.namespace)));
        ends.extend(connections.pairs().flat_map(|pair| [pair.from, pair.to]));
        ends.sort();
        for end in ends {
            node(&connections::label(end), matches!(end, MatrixPeer::Outside(_)))?;
        }
        let pairs = rows.into_iter().zip(connections.pairs());
        rows = pairs
            .filter(|(_, pair)| !is_between_replicas(pair))
            .map(|(row, _)| row)
            .collect();
    }
    let mut edges = String::new();
    let dotted = exposure.iter().map(|row| (row, true));
    for (row, is_dotted) in rows.iter().map(|row| (row, false)).chain(dotted).take(MAX_EDGES) {
        let from = node(&row.from, is_dotted)?;
        let to = node(&row.to, is_dotted)?;
        let arrow = if is_dotted { "-.->" } else { "-->" };
        writeln!(
            edges,
            "  n{from} {arrow}|\"{}\"| n{to}",
            text::mermaid(&row.ports)
        )?;
    }
    if rows.len() + exposure.len() > MAX_EDGES {
        output::warning(format_args!(
            "only {MAX_EDGES} lines are drawn; try -n or --by namespace"
        ));
    }
    Ok(picture + &edges)
}
