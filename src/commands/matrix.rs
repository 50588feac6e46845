//! `fairlead matrix`

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use clap::ValueEnum;
use fairlead_manifests::Purpose;
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::{AllowedConnection, Matrix, MatrixPeer};
use serde::Serialize;

use super::connections::{self, ConnectionJson};
use super::input::{self, InputArgs};
use super::unsupported::Unsupported;
use crate::output::{self, Answer};
use crate::{progress, text};

/// Show who can reach whom, by workload
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead matrix -n shop\n  helm template ./chart | fairlead matrix -f - -o mermaid"
)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Show only what starts or ends in this namespace; manifests that name none go in it
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Mermaid,
}

#[derive(Serialize)]
struct Json<'a> {
    connections: Vec<ConnectionJson<'a>>,
    replicas: Vec<ConnectionJson<'a>>,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let namespace = args.namespace.as_deref();
    let snapshot = input::finish(args.input.read(Purpose::Analysis, namespace)?.reader)?;
    let view = input::cluster_view(&snapshot, Ports::NONE);
    let shown: Vec<_> = view
        .groups
        .keys()
        .filter(|name| namespace.is_none_or(|asked| *asked == *name.name.namespace))
        .collect();
    if shown.is_empty() {
        output::warning(format!(
            "the input has no pods or workloads{}",
            namespace.map(|name| format!(" in {name}")).unwrap_or_default()
        ));
    }
    let matrix = progress::during("Evaluating every pair".into(), || Matrix::of(&view, namespace));
    let all = matrix.connections();
    let unsupported = Unsupported(&snapshot.unsupported);
    match args.output {
        Format::Text if all.is_empty() => output::print(&unsupported.after("No connection is allowed.\n"))?,
        Format::Text => output::print(&format_args!(
            "{}\n\nEverything else is denied.\n{unsupported}",
            connections::table(&all)
        ))?,
        Format::Mermaid => {
            unsupported.warn();
            output::print(&mermaid(shown.into_iter().map(MatrixPeer::Workload), &all)?)?;
        }
        Format::Json => {
            let (replicas, others): (Vec<_>, Vec<_>) = all
                .iter()
                .partition(|connection| connection.from == connection.to);
            output::print_json(&unsupported.after(Json {
                connections: connections::json(&others),
                replicas: connections::json(&replicas),
            }))?;
        }
    }
    Ok(Answer::Yes)
}

/// Nodes are numbered, so that no name is ever read as syntax. Loops to a workload itself are left out.
fn mermaid<'a>(
    workloads: impl Iterator<Item = MatrixPeer<'a>>,
    connections: &[AllowedConnection<'a>],
) -> Result<String, std::fmt::Error> {
    let ends: BTreeSet<_> = workloads
        .chain(
            connections
                .iter()
                .flat_map(|connection| [connection.from, connection.to]),
        )
        .collect();
    let numbers: BTreeMap<_, _> = ends.into_iter().zip(0..).collect();
    let mut picture = String::from("flowchart LR\n");
    for (end, number) in &numbers {
        let (open, close) = if matches!(end, MatrixPeer::Outside(_)) {
            ("([", "])")
        } else {
            ("[", "]")
        };
        writeln!(
            picture,
            "  n{number}{open}\"{}\"{close}",
            text::mermaid(connections::label(*end))
        )?;
    }
    for AllowedConnection { from, to, ports } in connections
        .iter()
        .filter(|connection| connection.from != connection.to)
    {
        writeln!(
            picture,
            "  n{} -->|\"{}\"| n{}",
            numbers[from],
            text::mermaid(ports),
            numbers[to]
        )?;
    }
    Ok(picture)
}
