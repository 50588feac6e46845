//! Says how far a record of flows can be trusted.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use fairlead_policy_analysis::text::some_of;
use fairlead_policy_analysis::traffic::suggest::Note;
use fairlead_policy_flows::{Downtime, NodeState, Query, Record, Timestamp, Verdict};
use serde::Serialize;

use crate::text::count;

/// Returns the namespaces whose allowed flows are in the record. If it does not say, its flows have to show it.
pub fn recorded_namespaces(record: &Record) -> BTreeSet<&str> {
    let mut names: BTreeSet<_> = match &record.recorded {
        Some(recorded) => (recorded.iter())
            .filter(|(_, coverage)| !coverage.periods.is_empty())
            .map(|(name, _)| name.as_str())
            .collect(),
        None => (record.flows.iter())
            .filter(|flow| flow.verdict != Verdict::Denied)
            .flat_map(|flow| [flow.from.namespace(), flow.to.namespace()])
            .flatten()
            .collect(),
    };
    let filter = &record.filter;
    names.retain(|name| !filter.denied && filter.namespace.as_deref().is_none_or(|only| only == *name));
    names
}

/// Returns the known reasons for which flows of a namespace, or of any, may be missing.
pub fn gaps(record: &Record, namespace: Option<&str>) -> Vec<Note> {
    let mut gaps = Vec::new();
    let losses = record.losses.iter();
    let lost = match namespace.filter(|_| !record.losses.is_empty()) {
        Some(own) => (losses.filter(|(name, _)| name.is_empty() || *name == own))
            .fold(0, |sum: u64, (_, loss)| sum.saturating_add(loss.count)),
        None => record.lost,
    };
    if lost > 0 {
        let lost = count(lost, "connection");
        gaps.push(Note::new(
            "lost-flows",
            format!("the record lost {lost}, so flows may be missing"),
        ));
    }
    let mut add = |code, what: &str, is_meant: &dyn Fn(&NodeState) -> bool| {
        let nodes = some_of(
            record
                .nodes
                .iter()
                .filter(|node| is_meant(node))
                .map(|node| &node.name),
        );
        if !nodes.is_empty() {
            let message = format!("{what} ({nodes}), so flows of the pods there may be missing");
            gaps.push(Note::new(code, message));
        }
    };
    add(
        "silent-nodes",
        "the record has nothing from some nodes",
        &|node| node.error.is_some() && !node.is_windows(),
    );
    add(
        "windows-nodes",
        "Windows nodes record nothing",
        &NodeState::is_windows,
    );
    add("nodes-not-recording", "some nodes are not recording", &|node| {
        node.not_recording.is_some() && !node.is_windows()
    });
    gaps.extend(on_downtimes(record, namespace, true));
    gaps
}

/// Returns the gaps, and also the outages that only shorten the record.
pub fn warnings(record: &Record, namespace: Option<&str>) -> Vec<Note> {
    let mut warnings = gaps(record, namespace);
    warnings.extend(on_downtimes(record, namespace, false));
    warnings
}

pub fn on_downtimes(record: &Record, namespace: Option<&str>, is_serious: bool) -> Option<Note> {
    let mut downtimes = record.downtimes(namespace);
    downtimes.retain(|downtime| downtime.is_serious == is_serious);
    downtimes.sort_by_key(|downtime| Reverse(downtime.seconds));
    let describe = |downtime: &Downtime<'_>| format!("{} for {}", downtime.node, duration(downtime.seconds));
    let message = format!(
        "some nodes did not record while others did ({}), so that time is not covered and its flows may be missing",
        some_of(downtimes.iter().map(describe))
    );
    (!downtimes.is_empty()).then(|| Note::new("node-outages", message))
}

/// The time for which flows were recorded.
#[derive(Serialize)]
pub struct Span {
    from: Timestamp,
    until: Timestamp,
    /// It is less than the time between the two if recording was interrupted on any node.
    seconds: u64,
}

impl Span {
    /// With no namespace, it is the shortest of any. If the record does not say, it is the span of the flows.
    pub fn of(record: &Record, namespace: Option<&str>) -> Option<Self> {
        let Some(recorded) = &record.recorded else {
            let query = Query {
                namespace: namespace.map(Into::into),
                ..Query::default()
            };
            let flows = record.flows.iter().filter(|flow| query.matches(flow));
            let from = flows.clone().map(|flow| flow.first_seen).min()?;
            let until = flows.map(|flow| flow.last_seen).max()?;
            let seconds = until.since(from).as_secs();
            return Some(Self { from, until, seconds });
        };
        let meant = (recorded.keys()).filter(|name| namespace.is_none_or(|own| own == *name));
        let spans = meant.filter_map(|name| {
            let periods = record.periods(name);
            Some(Self {
                from: periods.first()?.from,
                until: periods.last()?.until,
                seconds: record.covered_seconds(name),
            })
        });
        spans.min_by_key(|span| span.seconds)
    }

    pub fn seconds(&self) -> u64 {
        self.seconds
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} between {} and {}",
            duration(self.seconds),
            self.from,
            self.until
        )
    }
}

fn duration(seconds: u64) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let (length, unit) = (units.into_iter())
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, "second"));
    count(seconds / length, unit)
}
