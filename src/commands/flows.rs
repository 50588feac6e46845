//! `fairlead flows`

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use anyhow::{Context, bail};
use comfy_table::{Table, presets};
use fairlead_policy_flows::{Cause, Query, RECORD_LABEL, Record, Timestamp};
use serde::Serialize;

use super::agent::STATE_DIR;
use crate::output::{self, Answer, OutputArgs};
use crate::text::{count, plain};

/// List the flows that the agent on this node has recorded
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kubectl exec -n kube-system fairlead-x7k2p -- fairlead flows --denied")]
pub struct Args {
    /// Only flows from or to this namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// Only flows that policy denied, or would have
    #[arg(long)]
    denied: bool,

    /// Only flows that were seen within this time, such as 15m or 7d
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,

    /// The agent's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Report(Record);

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    if cfg!(windows) {
        bail!("Windows agents record no flows; ask the Linux node at the other end");
    }
    let directory = args.state_dir.display();
    let answer = match fairlead_agent::read_flows(&args.state_dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("no agent with the policy role uses {directory}, and none has saved flows there")
        }
        answer => answer.with_context(|| format!("cannot read the flow record in {directory}"))?,
    };
    let now = Timestamp::from(SystemTime::now());
    let query = Query {
        namespace: args.namespace.clone(),
        denied: args.denied,
        since: args.since.map(|period| now.saturating_sub(period)),
    };
    let mut record = Record::of_node(answer, query);
    record.flows.sort_by_key(|flow| Reverse(flow.last_seen));
    warn_of_gaps(&record);
    args.output.print(&Report(record))?;
    Ok(Answer::Yes)
}

fn warn_of_gaps(record: &Record) {
    for node in &record.nodes {
        if let Some(reason) = &node.not_recording {
            output::warning(format!("{} is not recording: {reason}", node.name));
        }
    }
    for (namespace, loss) in &record.losses {
        let whose = if namespace.is_empty() {
            "unknown namespaces".into()
        } else {
            format!("the namespace {namespace}")
        };
        let lost = count(loss.count.try_into().unwrap_or(usize::MAX), "connection");
        output::warning(format!(
            "the record lacks {lost} of {whose}, the last at {}",
            loss.last_lost
        ));
    }
    let mut coverage = record.recorded.iter().flat_map(|all| all.values());
    if !record.filter.denied && !coverage.any(|each| each.ongoing) {
        output::warning(format!(
            "only denied flows are being recorded; for the rest, label the namespace {RECORD_LABEL}=true"
        ));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.flows.is_empty() {
            return writeln!(f, "This node has recorded no such flow.");
        }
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

fn describe(cause: &Cause) -> String {
    let place = cause.rule.as_deref().unwrap_or(cause.direction.name());
    format!("{} ({place})", cause.policies.join(", "))
}
