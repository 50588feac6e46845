//! Merges the records of several nodes. A flow between two nodes is in both, each with the verdict of its own end.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::outages::{NodeCoverage, unite};
use crate::{Cause, End, Flow, FlowPort, Loss, Record, SeenAt, Timestamp, Verdict};

/// The clocks of two nodes may differ by this many seconds.
const CLOCK_SKEW: u64 = 5;

impl Record {
    /// Returns `None` if there are no records, or if they were saved for different namespaces.
    pub fn merge(records: Vec<Self>) -> Option<Self> {
        let mut by_node = NodeCoverage::default();
        for record in &records {
            by_node.add(record);
        }
        let mut records = records.into_iter();
        let mut all = records.next()?;
        for record in records {
            if record.filter.namespace != all.filter.namespace {
                return None;
            }
            all.add(record);
        }
        by_node.mark(&mut all);
        let mut flows = FlowMerger::default();
        flows.extend(all.flows);
        all.flows = flows.finish();
        Some(all)
    }

    fn add(&mut self, other: Self) {
        self.flows.extend(other.flows);
        self.nodes.extend(other.nodes);
        self.partial |= other.partial;
        self.filter.denied |= other.filter.denied;
        self.filter.since = self.filter.since.max(other.filter.since);
        // The namespaces' shares are of use only if they account for every loss.
        let has_shares = |lost: u64, shares: &BTreeMap<String, Loss>| lost == 0 || !shares.is_empty();
        let is_shared_out = has_shares(self.lost, &self.losses) && has_shares(other.lost, &other.losses);
        self.lost = self.lost.saturating_add(other.lost);
        for (name, loss) in other.losses {
            let sum = self.losses.entry(name).or_insert(Loss { count: 0, ..loss });
            sum.count = sum.count.saturating_add(loss.count);
            sum.last_lost = sum.last_lost.max(loss.last_lost);
        }
        if !is_shared_out {
            self.losses.clear();
        }
        if let Some(recorded) = &other.recorded {
            unite(self.recorded.get_or_insert_default(), recorded);
        }
    }
}

/// Merges flows as they arrive. It keeps each pair of ends once, since they would take most of the memory.
#[derive(Default)]
pub struct FlowMerger(BTreeMap<Key, Group>);

/// The ends without their labels, the port, and whether the flow is exempt.
type Key = ([End; 2], FlowPort, bool);
type Labels = BTreeMap<String, String>;

#[derive(Default)]
struct Group {
    passed: Rows,
    denied: Rows,
}

#[derive(Default)]
struct Rows {
    /// The labels that each end had in all the rows.
    labels: [Labels; 2],
    rows: Vec<Row>,
}

struct Row {
    verdict: Verdict,
    count: u64,
    first_seen: Timestamp,
    last_seen: Timestamp,
    seen_at: SeenAt,
    denied_by: Option<Box<Cause>>,
}

impl FlowMerger {
    pub fn extend(&mut self, flows: Vec<Flow>) {
        for flow in flows {
            let mut ends = [flow.from, flow.to];
            let labels = ends
                .each_mut()
                .map(|end| labels_of(end).map(std::mem::take).unwrap_or_default());
            let group = self.0.entry((ends, flow.port, flow.exempt)).or_default();
            let rows = match flow.verdict {
                Verdict::Denied => &mut group.denied,
                Verdict::Allowed | Verdict::WouldDeny => &mut group.passed,
            };
            let row = Row {
                verdict: flow.verdict,
                count: flow.count,
                first_seen: flow.first_seen,
                last_seen: flow.last_seen,
                seen_at: flow.seen_at,
                denied_by: flow.denied_by.map(Box::new),
            };
            rows.add(row, labels);
        }
    }

    /// Leaves at most two flows between the same ends and port: one that passed, and one that was denied.
    pub fn finish(self) -> Vec<Flow> {
        let mut merged = Vec::new();
        for (key, Group { mut passed, denied }) in self.0 {
            let [from, to] = key.0.each_ref().map(End::namespace);
            if passed.rows.iter().all(|row| row.seen_at == SeenAt::Source) {
                let is_denied = |sent: &Row| {
                    (denied.rows.iter()).any(|denial| is_denied_on_arrival(sent, denial, from == to))
                };
                passed.rows.retain(|sent| !is_denied(sent));
            }
            let count_at = |end| {
                let rows = passed.rows.iter().filter(|row| row.seen_at == end);
                rows.fold(0, |sum: u64, row| sum.saturating_add(row.count))
            };
            let seen_twice = count_at(SeenAt::Source).min(count_at(SeenAt::Destination));
            merged.extend(passed.into_flow(&key).map(|flow| Flow {
                count: flow.count - seen_twice,
                ..flow
            }));
            merged.extend(denied.into_flow(&key));
        }
        merged
    }
}

impl Rows {
    fn add(&mut self, row: Row, labels: [Labels; 2]) {
        if self.rows.is_empty() {
            self.labels = labels;
        } else if self.labels != labels {
            for (common, others) in self.labels.iter_mut().zip(labels) {
                common.retain(|key, value| others.get(key) == Some(value));
            }
        }
        self.rows.push(row);
    }

    fn into_flow(mut self, (ends, port, exempt): &Key) -> Option<Flow> {
        // The latest cause is the one that holds now, whichever node answered first.
        self.rows.sort_by(|one, other| {
            (Reverse(one.last_seen), &one.denied_by).cmp(&(Reverse(other.last_seen), &other.denied_by))
        });
        let row = self.rows.into_iter().reduce(combine)?;
        let mut ends = ends.clone();
        for (end, common) in ends.iter_mut().zip(self.labels) {
            if let Some(labels) = labels_of(end) {
                *labels = common;
            }
        }
        let [from, to] = ends;
        Some(Flow {
            from,
            to,
            port: *port,
            verdict: row.verdict,
            count: row.count,
            first_seen: row.first_seen,
            last_seen: row.last_seen,
            seen_at: row.seen_at,
            denied_by: row.denied_by.map(|cause| *cause),
            exempt: *exempt,
        })
    }
}

/// Within a recorded namespace, the destination would have a row for any connection that it let in. Another
/// namespace may record only denials, so there the times have to show that nothing passed.
fn is_denied_on_arrival(sent: &Row, denial: &Row, is_within_namespace: bool) -> bool {
    let is_meanwhile = denial.first_seen.since(sent.first_seen).as_secs() <= CLOCK_SKEW
        && sent.last_seen.since(denial.last_seen).as_secs() <= CLOCK_SKEW;
    denial.seen_at == SeenAt::Destination && (is_within_namespace || is_meanwhile)
}

fn combine(all: Row, row: Row) -> Row {
    Row {
        verdict: all.verdict.max(row.verdict),
        count: all.count.saturating_add(row.count),
        first_seen: all.first_seen.min(row.first_seen),
        last_seen: all.last_seen.max(row.last_seen),
        seen_at: if all.seen_at == row.seen_at {
            all.seen_at
        } else {
            SeenAt::Both
        },
        denied_by: all.denied_by.or(row.denied_by),
    }
}

fn labels_of(end: &mut End) -> Option<&mut Labels> {
    match end {
        End::Workload { labels, .. } => Some(labels),
        End::Node { .. } | End::Address { .. } => None,
    }
}

pub(crate) fn unlabelled(end: &End) -> End {
    let mut end = end.clone();
    if let Some(labels) = labels_of(&mut end) {
        labels.clear();
    }
    end
}
