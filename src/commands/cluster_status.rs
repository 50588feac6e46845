//! `fairlead status --cluster`

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::ensure;
use fairlead_model::mode::Mode;
use fairlead_runtime::overview::{Overview, PodState};
use fairlead_runtime::query_port::STATUS_ROUTE;
use serde::Serialize;

use super::agents::{self, Session, by_message, by_message_briefly};
use super::status::state_name;
use crate::output::{Answer, OutputArgs};
use crate::text::{BAD, CAUTION, GOOD, count, paint, plain};

/// The JSON has them all.
const MAX_PROBLEMS_SHOWN: usize = 5;

#[derive(Serialize)]
struct Report {
    healthy: bool,
    nodes: Vec<NodeReport>,
}

#[derive(Serialize)]
struct NodeReport {
    name: String,
    os: String,
    pod: Option<String>,
    /// Why the node did not answer.
    error: Option<String>,
    problems: Vec<String>,
    status: Option<Overview>,
}

pub fn run(session: &Session, output: &OutputArgs) -> anyhow::Result<Answer> {
    let mut nodes = Vec::new();
    session.ask(session.agents.all(), STATUS_ROUTE, |target, reply| {
        let status = reply.and_then(|reply| reply.decode::<Overview>());
        let status = status.and_then(|status| agents::check_node(&target, &status.node).map(|()| status));
        nodes.push(NodeReport {
            name: target.node,
            os: target.os,
            pod: target.pod,
            error: status.as_ref().err().map(ToString::to_string),
            problems: status.as_ref().map(Overview::problems).unwrap_or_default(),
            status: status.ok(),
        });
    });
    nodes.sort_by(|one, other| (&one.name, &one.pod).cmp(&(&other.name, &other.pod)));
    let report = Report {
        healthy: !nodes.is_empty() && nodes.iter().all(NodeReport::is_healthy),
        nodes,
    };
    output.print(&report)?;
    ensure!(report.statuses().next().is_some(), "no node answered");
    Ok(report.healthy.into())
}

impl NodeReport {
    fn is_healthy(&self) -> bool {
        self.error.is_none() && self.problems.is_empty()
    }

    fn shown_problems(&self) -> impl Iterator<Item = String> {
        let more = self.problems.len().saturating_sub(MAX_PROBLEMS_SHOWN);
        let rest = (more > 0).then(|| format!("and {more} more; see -o json"));
        self.problems.iter().take(MAX_PROBLEMS_SHOWN).cloned().chain(rest)
    }
}

impl Report {
    fn statuses(&self) -> impl Iterator<Item = &Overview> {
        self.nodes.iter().filter_map(|node| node.status.as_ref())
    }

    fn by_node<I: IntoIterator<Item = String>>(
        &self,
        messages: impl Fn(&NodeReport) -> I,
    ) -> Vec<(&str, String)> {
        let pairs = self.nodes.iter().map(|node| (&*node.name, messages(node)));
        let pairs =
            pairs.flat_map(|(name, messages)| messages.into_iter().map(move |message| (name, message)));
        pairs.collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A node may have the agents of two releases.
        let all = BTreeSet::from_iter(self.nodes.iter().map(|node| &node.name)).len();
        let unwell = self.nodes.iter().filter(|node| !node.is_healthy());
        let well = all - BTreeSet::from_iter(unwell.map(|node| &node.name)).len();
        let headline = format!("{well} of {} healthy", count(all, "node"));
        writeln!(f, "{}", paint(if self.healthy { GOOD } else { BAD }, headline))?;

        let policies = || self.statuses().filter_map(|status| status.policy.as_ref());
        let roles = self.statuses().flat_map(|status| &status.roles);
        let pods = policies().flat_map(|policy| &policy.pods);
        write_tally(f, "versions", self.statuses().map(|status| &status.version))?;
        write_tally(f, "roles", roles.map(|role| &role.role))?;
        write_tally(f, "modes", policies().map(|policy| policy.mode.to_string()))?;
        // The name for a node's table reads well only under its heading, RULES.
        let states = pods.map(|pod| match pod.state {
            PodState::NotIsolated => "not isolated",
            state => state_name(state),
        });
        write_tally(f, "pods", states)?;

        let errors = self.by_node(|node| node.error.clone());
        let problems = self.by_node(|node| Vec::from_iter(node.shown_problems()));
        let notes = self.by_node(|node| node.status.as_ref().map(notes).unwrap_or_default());
        let sections = [
            (BAD, "No answer", by_message(errors)),
            (BAD, "Problems", by_message_briefly(problems)),
            (CAUTION, "Notes", by_message_briefly(notes)),
        ];
        for (style, title, lines) in sections.into_iter().filter(|(.., lines)| !lines.is_empty()) {
            writeln!(f, "\n{}", paint(style, title))?;
            for line in lines {
                writeln!(f, "  {}", plain(line))?;
            }
        }
        Ok(())
    }
}

/// Returns what is worth knowing of a node although it counts as healthy.
fn notes(status: &Overview) -> Vec<String> {
    let ready = status.roles.iter().filter(|role| role.problem.is_none());
    let unusual = ready.filter(|role| role.standing_by.is_some() || role.warning.is_some());
    let by_label =
        (status.policy.iter()).filter(|policy| policy.mode_is_from_label && policy.mode != Mode::Enforce);
    (unusual.map(|role| format!("{}: {}", role.role, role.summary())))
        .chain(by_label.map(|policy| format!("the Node's label sets the mode {}", policy.mode)))
        .collect()
}

fn write_tally<T: Ord + fmt::Display>(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    items: impl Iterator<Item = T>,
) -> fmt::Result {
    let mut counts = BTreeMap::<T, usize>::new();
    for item in items {
        *counts.entry(item).or_default() += 1;
    }
    if counts.is_empty() {
        return Ok(());
    }
    let parts = Vec::from_iter(counts.iter().map(|(item, count)| format!("{item} ({count})")));
    writeln!(f, "{title}: {}", plain(parts.join(", ")))
}
