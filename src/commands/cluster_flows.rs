//! Collects the flow records of all agents.

use std::io::{self, IsTerminal};

use anyhow::{Context, bail};
use fairlead_k8s::cluster::{AgentError, Reply, Target};
use fairlead_policy_flows::{Answer, FlowMerger, NOT_ON_WINDOWS, NodeState, Query, Record};

use super::agents::{self, Session};
use crate::output;
use crate::text::count;

/// Returns the merged record. Each node that gave none is in its `nodes`, with the reason.
pub fn collect(session: &Session, query: &Query) -> anyhow::Result<Record> {
    let (windows, linux): (Vec<_>, Vec<_>) = session
        .agents
        .with_policy_role()
        .into_iter()
        .partition(is_windows);
    let without_flows = |target: Target, error: Option<AgentError>| Record {
        filter: query.into(),
        nodes: vec![NodeState {
            not_recording: is_windows(&target).then(|| NOT_ON_WINDOWS.into()),
            name: target.node,
            os: target.os,
            error: error.map(|error| error.to_string()),
            ..NodeState::default()
        }],
        ..Record::default()
    };
    let mut records = Vec::from_iter(windows.into_iter().map(|target| without_flows(target, None)));
    let mut flows = FlowMerger::default();
    session.ask(linux, &query.to_path(), |target, reply| {
        records.push(match decode(&target, reply) {
            Ok(answer) => {
                let mut record = Record::of_node(answer, query.clone());
                record.nodes[0].created = target.created.map(Into::into);
                flows.extend(std::mem::take(&mut record.flows));
                record
            }
            Err(error) => without_flows(target, Some(error)),
        });
    });
    let mut record = Record::merge(records).context("the cluster has no nodes")?;
    record.flows = flows.finish();
    record.partial = false;
    record.nodes.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(record)
}

/// Windows agents record nothing, so they are not asked.
pub fn is_windows(target: &Target) -> bool {
    target.os == "windows"
}

pub fn decode(target: &Target, reply: Result<Reply, AgentError>) -> Result<Answer, AgentError> {
    let answer: Answer = reply?.decode()?;
    agents::check_node(target, &answer.node)?;
    Ok(answer)
}

/// Returns a line for each reason why nodes did not answer.
pub fn silent_nodes(record: &Record) -> Vec<String> {
    let nodes = record.nodes.iter();
    agents::by_message(nodes.filter_map(|node| Some((&*node.name, node.error.as_ref()?))))
}

pub fn warn_of_silent_nodes(record: &Record) {
    for line in silent_nodes(record) {
        output::warning(format!("no answer from {line}"));
    }
}

/// A filter such as grep would drop the end of the table, which names the silent nodes.
pub fn warn_if_partial_and_piped(record: &Record) {
    let silent = record.nodes.iter().filter(|node| node.error.is_some()).count();
    if silent > 0 && !io::stdout().is_terminal() {
        output::warning(format!("the result lacks the flows of {}", count(silent, "node")));
    }
}

/// An empty record must not pass for a quiet cluster.
pub fn ensure_any_answer(record: &Record) -> anyhow::Result<()> {
    let is_silent = |node: &NodeState| node.error.is_some() || node.is_windows();
    if !record.nodes.is_empty() && record.nodes.iter().all(is_silent) {
        bail!("no Linux node answered");
    }
    Ok(())
}
