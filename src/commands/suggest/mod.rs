//! `fairlead suggest`

mod check;
mod warnings;
mod yaml;

use std::path::PathBuf;

use anyhow::ensure;
use fairlead_k8s::decode::selector::is_dns_label;
use fairlead_manifests::Purpose;
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::traffic::suggest::{Checked, Note, Request, Suggestion};
use fairlead_policy_analysis::traffic::{Link, Resolver};
use fairlead_policy_flows::{Flow, RECORD_LABEL, Record};
use serde::Serialize;
use serde_json::Value;

use self::check::check;
use self::warnings::{first_of_each_kind, on_checked, on_left_out};
use super::agents::AgentsArgs;
use super::caveats::Caveats;
use super::flow_record::{self, Span};
use super::input::{self, InputArgs};
use super::unsupported::Unsupported;
use crate::output::{self, Answer};
use crate::text::count;

const DAY: u64 = 24 * 60 * 60;

/// Print the NetworkPolicies that admit a namespace's recorded flows, and a default deny
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kubectl label namespace shop fairlead/record=true\n  fairlead suggest -n shop > policies.yaml"
)]
pub struct Args {
    /// The namespace to write policies for
    #[arg(short, long, value_name = "NAME")]
    namespace: String,

    #[command(flatten)]
    input: InputArgs,

    /// "cluster" to ask the agents, or the output of `fairlead flows -o json`: a file, a directory or - for standard input; may repeat
    #[arg(long, value_name = "PATH", default_value = flow_record::CLUSTER)]
    flows: Vec<PathBuf>,

    #[command(flatten)]
    agents: AgentsArgs,

    /// Allow outside peers by the name that was looked up, in a ClusterNetworkPolicy of the Admin tier
    #[arg(long)]
    domain_names: bool,

    /// Also admit the flows that an enforced policy denied
    #[arg(long)]
    include_denied: bool,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "yaml", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    #[value(alias = "text")]
    Yaml,
    Json,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Json<'a> {
    policies: Vec<Value>,
    coverage: Option<Span>,
    admitted: usize,
    left_out: Vec<LeftOutJson<'a>>,
    also_allowed: Vec<LinkJson>,
    still_denied: Vec<LinkJson>,
    warnings: Vec<NoteJson<'a>>,
}

#[derive(Serialize)]
struct LeftOutJson<'a> {
    #[serde(flatten)]
    flow: &'a Flow,
    reason: &'a str,
}

#[derive(Serialize)]
struct LinkJson {
    from: String,
    to: String,
    port: String,
}

#[derive(Serialize)]
struct NoteJson<'a> {
    code: &'a str,
    message: &'a str,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let namespace = &*args.namespace;
    ensure!(
        is_dns_label(namespace),
        "{namespace:?} is not the name of a namespace"
    );
    let snapshot = input::finish(args.input.read(Purpose::Analysis, Some(namespace))?.reader)?;
    let source = flow_record::Source {
        paths: &args.flows,
        cluster: &args.input.cluster,
        agents: &args.agents,
        namespace: Some(namespace),
    };
    let record = flow_record::read(&source, &snapshot)?;
    ensure!(
        snapshot.has_namespace(namespace) || has_flows(&record, namespace),
        "neither the input nor a recorded flow has a namespace {namespace}"
    );
    let view = input::cluster_view(&snapshot, Ports::NONE);
    let resolver =
        Resolver::new(&view, &snapshot.nodes, &record.flows).with_unknown_peers(&record.flows, namespace);
    let request = Request {
        namespace,
        with_denied: args.include_denied,
        by_domain_name: args.domain_names,
    };
    let suggestion = Suggestion::new(&resolver, &record.flows, &request);
    let span = Span::of(&record, Some(namespace));
    let mut notes = flow_record::warnings(&record, Some(namespace));
    notes.extend(on_left_out(&suggestion));

    let mut documents = Vec::new();
    let mut checked = Checked::default();
    match refusal(&record, &suggestion, args) {
        Some(reason) => notes.push(Note::new("no-flows", reason)),
        None => {
            documents = yaml::documents(namespace, &suggestion.drafts)?;
            checked = check(
                &suggestion,
                &documents,
                &snapshot,
                &resolver,
                &record.flows,
                namespace,
            )?;
            if let Some(span) = span.as_ref().filter(|span| span.seconds() < DAY) {
                let message =
                    format!("the record covers only {span}, so daily and weekly traffic may be missing");
                notes.push(Note::new("short-record", message));
            }
            notes.extend(on_checked(&checked));
            notes.extend(suggestion.notes.iter().cloned());
        }
    }

    let unsupported = Unsupported(&snapshot.unsupported);
    let caveats = Caveats::of(&[&snapshot]);
    match args.output {
        Format::Json => output::print_json(
            &unsupported.after(
                caveats.after(Json {
                    policies: (documents.iter())
                        .map(|text| serde_saphyr::from_str(text))
                        .collect::<Result<_, _>>()?,
                    coverage: span,
                    admitted: if documents.is_empty() {
                        0
                    } else {
                        suggestion.admitted
                    },
                    left_out: (suggestion.left_out.iter())
                        .map(|(flow, reason)| LeftOutJson { flow, reason })
                        .collect(),
                    also_allowed: checked.also_allowed.iter().map(LinkJson::from).collect(),
                    still_denied: checked.still_denied.iter().map(|(link, _)| link.into()).collect(),
                    warnings: (notes.iter())
                        .map(|Note { code, message }| NoteJson { code, message })
                        .collect(),
                }),
            ),
        )?,
        Format::Yaml => {
            let warnings = first_of_each_kind(&notes);
            if !documents.is_empty() {
                let header = header(namespace, &suggestion, span.as_ref(), &warnings);
                output::print(&format_args!("{header}---\n{}", documents.join("---\n")))?;
            }
            warnings.iter().for_each(output::warning);
            unsupported.warn();
            caveats.warn();
        }
    }
    Ok(Answer::from(!documents.is_empty()))
}

/// A default deny that rests on no traffic would look as well checked as any other, and cut the namespace off.
fn refusal(record: &Record, suggestion: &Suggestion<'_>, args: &Args) -> Option<String> {
    let namespace = &args.namespace;
    let is_asked_for = record.recorded.is_none() && args.include_denied;
    let reason = if record.filter.denied {
        "the record has only denied flows; save it without --denied".into()
    } else if let Some(other) = record.filter.namespace.as_ref().filter(|only| *only != namespace) {
        format!("the record was saved for the namespace {other}")
    } else if !flow_record::recorded_namespaces(record).contains(&**namespace) && !is_asked_for {
        format!(
            "the record has no allowed flows of {namespace}; run `kubectl label namespace {namespace} \
             {RECORD_LABEL}=true`, and let the application work"
        )
    } else if !has_flows(record, namespace) {
        format!("{namespace} is recorded, but has had no flows yet; let the application work")
    } else if suggestion.admitted == 0 {
        format!("no recorded flow of {namespace} can be admitted")
    } else {
        return None;
    };
    Some(format!("no policies are suggested, since {reason}"))
}

fn has_flows(record: &Record, namespace: &str) -> bool {
    let mut ends = record.flows.iter().flat_map(|flow| [&flow.from, &flow.to]);
    ends.any(|end| end.namespace() == Some(namespace))
}

fn header(namespace: &str, suggestion: &Suggestion<'_>, span: Option<&Span>, warnings: &[String]) -> String {
    let span = span
        .map(|span| format!(" The record covers {span}."))
        .unwrap_or_default();
    let admitted = count(suggestion.admitted, "recorded flow");
    let mut header = yaml::comment(&format!(
        "Policies for {namespace}, checked to allow {admitted}.{span}"
    ));
    if !warnings.is_empty() {
        header += "#\n";
    }
    header.extend(
        warnings
            .iter()
            .map(|warning| yaml::comment(&format!("Warning: {warning}."))),
    );
    header
}

impl From<&Link> for LinkJson {
    fn from(link: &Link) -> Self {
        Self {
            from: link.from.to_string(),
            to: link.to.to_string(),
            port: link.port.to_string(),
        }
    }
}
