//! `fairlead flows`

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, fmt, io};

use anyhow::{Context, bail, ensure};
use comfy_table::{Table, presets};
use fairlead_policy_flows::{Cause, Query, RECORD_LABEL, Record, Timestamp};
use serde::Serialize;

use super::agent::STATE_DIR;
use super::agents::{self, AgentsArgs};
use super::input::ClusterArgs;
use super::{cluster_flows, flow_record, flows_page, follow};
use crate::output::{self, Answer};
use crate::text::{BAD, count, paint, plain};

/// List the flows that the cluster's agents have recorded
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead flows -n shop --since 1h\n  fairlead flows --denied --follow\n  fairlead flows -o html > flows.html"
)]
pub struct Args {
    /// Only flows from or to this namespace
    #[arg(short, long, value_name = "NAME", value_parser = agents::namespace_name)]
    namespace: Option<String>,

    /// Only flows that policy denied, or would have
    #[arg(long)]
    denied: bool,

    /// Only flows that were seen within this time, such as 15m or 7d
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,

    /// Print new flows as they occur, after those of --since
    #[arg(long)]
    follow: bool,

    /// Read only this node's record, from its agent's state directory [default in an agent's pod]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["follow", "kubeconfig", "context", "agent_namespace", "node_timeout"])]
    state_dir: Option<PathBuf>,

    /// Read a saved `flows -o json` and ask no agent: a file, a directory or - for standard input; may repeat
    #[arg(long, value_name = "PATH", conflicts_with_all = ["follow", "state_dir", "agent_namespace", "node_timeout"])]
    flows: Vec<PathBuf>,

    /// With -o html, the policies and workloads, as for `matrix`; may repeat [default: the cluster's]
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    cluster: ClusterArgs,

    #[command(flatten)]
    agents: AgentsArgs,

    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

#[derive(Serialize)]
struct Report(Record);

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    args.check()?;
    let now = Timestamp::from(SystemTime::now());
    let query = Query {
        namespace: args.namespace.clone(),
        denied: args.denied,
        since: args.since.map(|period| now.saturating_sub(period)),
    };
    let mut lacks_namespace = false;
    let mut record = if !args.flows.is_empty() {
        let saved = flow_record::read_files(&args.flows)?;
        let only = saved.filter.namespace.clone().unwrap_or_default();
        saved
            .filtered(&query)
            .with_context(|| format!("the record has only the flows of {only}"))?
    } else if let Some(state_dir) = &args.state_dir {
        read_node(state_dir, query)?
    } else if args.is_in_agent_pod() {
        ensure!(
            !args.follow,
            "an agent's account cannot reach the other agents, so run --follow from a workstation"
        );
        output::warning("this is one node's record; for all, run `fairlead flows` from a workstation");
        read_node(Path::new(STATE_DIR), query)?
    } else {
        let session = args.agents.connect(&args.cluster)?;
        // It is no error, since a namespace's flows outlast it.
        if let Some(name) = &args.namespace
            && session.runtime.block_on(session.cluster.lacks_namespace(name))
        {
            output::warning(format!("the cluster has no namespace {name}"));
            lacks_namespace = true;
        }
        if args.follow {
            follow::run(
                &session,
                query,
                args.since.unwrap_or_default(),
                args.output == Format::Json,
            )?;
            return Ok(Answer::Yes);
        }
        cluster_flows::collect(&session, &query)?
    };
    record.flows.sort_by_key(|flow| Reverse(flow.last_seen));
    warn_of_gaps(&record);
    if !lacks_namespace {
        warn_if_unlabelled(&record);
    }
    let silent = cluster_flows::silent_nodes(&record);
    // The table ends with them.
    if args.output != Format::Text {
        cluster_flows::warn_of_silent_nodes(&record);
    }
    let report = Report(record);
    match args.output {
        Format::Text => output::print(&report)?,
        Format::Json => output::print_json(&report)?,
        Format::Html => flows_page::print(&report.0, &args.files, &args.cluster)?,
    }
    if args.flows.is_empty() {
        cluster_flows::ensure_any_answer(&report.0)?;
    }
    Ok(Answer::from(silent.is_empty()))
}

impl Args {
    fn check(&self) -> anyhow::Result<()> {
        let is_page = self.output == Format::Html;
        let reads_stdin = |paths: &[PathBuf]| paths.iter().any(|path| path.as_os_str() == "-");
        ensure!(
            is_page || self.files.is_empty(),
            "-f is only for -o html; to follow, use --follow"
        );
        ensure!(!(is_page && self.follow), "--follow prints text or JSON");
        ensure!(
            !(reads_stdin(&self.flows) && reads_stdin(&self.files)),
            "-f and --flows cannot both read standard input"
        );
        Ok(())
    }

    fn is_in_agent_pod(&self) -> bool {
        let names_cluster =
            self.cluster.is_given() || self.agents.is_given() || env::var_os("KUBECONFIG").is_some();
        !names_cluster && env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(STATE_DIR).is_dir()
    }
}

fn read_node(state_dir: &Path, query: Query) -> anyhow::Result<Record> {
    if cfg!(windows) {
        bail!("Windows agents record no flows; ask the Linux node at the other end");
    }
    let directory = state_dir.display();
    let answer = match fairlead_agent::read_flows(state_dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("no agent with the policy role uses {directory}, and none has saved flows there")
        }
        answer => answer.with_context(|| format!("cannot read the flow record in {directory}"))?,
    };
    Ok(Record::of_node(answer, query))
}

fn warn_of_gaps(record: &Record) {
    cluster_flows::warn_if_partial_and_piped(record);
    let nodes = record.nodes.iter();
    for line in
        agents::by_message_briefly(nodes.filter_map(|node| Some((&*node.name, node.not_recording.as_ref()?))))
    {
        output::warning(format!("not recording on {line}"));
    }
    for is_serious in [true, false] {
        if let Some(note) = flow_record::on_downtimes(record, record.filter.namespace.as_deref(), is_serious)
        {
            output::warning(note.message);
        }
    }
    for (namespace, loss) in &record.losses {
        let whose = if namespace.is_empty() {
            "unknown namespaces".into()
        } else {
            format!("the namespace {namespace}")
        };
        let lost = count(loss.count, "connection");
        output::warning(format!(
            "the record lacks {lost} of {whose}, the last at {}",
            loss.last_lost
        ));
    }
}

fn warn_if_unlabelled(record: &Record) {
    let mut coverage = record.recorded.iter().flat_map(|all| all.values());
    if record.recorded.is_some() && !record.filter.denied && !coverage.any(|each| each.ongoing) {
        let (subject, name) = match &record.filter.namespace {
            Some(name) => (format!("{name} does not record"), name.as_str()),
            None => ("no namespace records".into(), "NAME"),
        };
        output::warning(format!(
            "{subject} its allowed flows; to start, run `kubectl label namespace {name} {RECORD_LABEL}=true`"
        ));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = &self.0.nodes;
        let silent = nodes.iter().filter(|node| node.error.is_some()).count();
        match &nodes[..] {
            _ if !self.0.flows.is_empty() => self.write_table(f)?,
            _ if silent > 0 && silent == nodes.len() => {}
            _ if silent > 0 => writeln!(f, "The nodes that answered have recorded no such flow.")?,
            [_] if self.0.partial => writeln!(f, "This node has recorded no such flow.")?,
            _ if self.0.partial => writeln!(f, "These nodes have recorded no such flow.")?,
            _ => writeln!(f, "No node has recorded such a flow.")?,
        }
        if self.0.flows.is_empty() && self.0.filter.denied && self.0.filter.namespace.is_some() {
            writeln!(
                f,
                "A denial in another namespace may name its source only by address, so also try without -n."
            )?;
        }
        if silent > 0 {
            let headline = format!(
                "INCOMPLETE: no answer from {silent} of {}",
                count(nodes.len(), "node")
            );
            writeln!(f, "\n{}", paint(BAD, headline))?;
        }
        (cluster_flows::silent_nodes(&self.0).iter()).try_for_each(|line| writeln!(f, "  {}", plain(line)))
    }
}

impl Report {
    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header([
            "FROM",
            "TO",
            "PORT",
            "VERDICT",
            "COUNT",
            "LAST SEEN",
            "DENIED BY",
        ]);
        for flow in &self.0.flows {
            table.add_row([
                plain(&flow.from),
                plain(&flow.to),
                flow.port.to_string(),
                flow.verdict.name().into(),
                flow.count.to_string(),
                flow.last_seen.to_string(),
                plain(flow.denied_by.as_ref().map(describe).unwrap_or_default()),
            ]);
        }
        writeln!(f, "{}", table.trim_fmt())
    }
}

pub(super) fn describe(cause: &Cause) -> String {
    let place = cause.rule.as_deref().unwrap_or(cause.direction.name());
    format!("{} ({place})", cause.policies.join(", "))
}
