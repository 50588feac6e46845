//! Merges the records of several nodes. A flow between two nodes is in both, each with the verdict of its own end.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Coverage, End, Flow, Loss, Period, Record, SeenAt, Verdict};

/// The clocks of two nodes may differ by this many seconds.
const CLOCK_SKEW: u64 = 5;

impl Record {
    /// Returns `None` if there are no records, or if they were saved for different namespaces.
    pub fn merge(mut records: Vec<Self>) -> Option<Self> {
        let recorded = records.iter().filter_map(|record| record.recorded.as_ref());
        let namespaces: BTreeSet<_> = recorded.flat_map(BTreeMap::keys).cloned().collect();
        for record in &mut records {
            let Some(own) = &record.recorded else { continue };
            if let Some(name) = namespaces.iter().find(|name| !own.contains_key(*name)) {
                for node in &mut record.nodes {
                    node.not_recording
                        .get_or_insert(format!("it has not recorded {name}"));
                }
            }
        }
        let mut records = records.into_iter();
        let mut all = records.next()?;
        for record in records {
            if record.filter.namespace != all.filter.namespace {
                return None;
            }
            all.add(record);
        }
        all.flows = merge_flows(all.flows);
        Some(all)
    }

    fn add(&mut self, other: Self) {
        self.flows.extend(other.flows);
        self.nodes.extend(other.nodes);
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
        // A node that joined later shortens nothing, so a namespace is covered while any node recorded it.
        for (name, coverage) in other.recorded.into_iter().flatten() {
            unite(
                self.recorded.get_or_insert_default().entry(name).or_default(),
                coverage,
            );
        }
    }
}

fn unite(all: &mut Coverage, other: Coverage) {
    all.ongoing |= other.ongoing;
    all.periods.extend(other.periods);
    all.periods.sort_by_key(|period| period.from);
    all.periods.dedup_by(|later: &mut Period, earlier| {
        let overlaps = later.from <= earlier.until;
        if overlaps {
            earlier.until = earlier.until.max(later.until);
        }
        overlaps
    });
}

/// Leaves at most two flows between the same ends and port: one that passed, and one that was denied.
fn merge_flows(flows: Vec<Flow>) -> Vec<Flow> {
    let mut by_ends = BTreeMap::<_, Vec<_>>::new();
    for flow in flows {
        let key = (
            unlabelled(&flow.from),
            unlabelled(&flow.to),
            flow.port,
            flow.exempt,
        );
        by_ends.entry(key).or_default().push(flow);
    }
    let mut merged = Vec::new();
    for rows in by_ends.into_values() {
        let (denied, mut passed): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|row| row.verdict == Verdict::Denied);
        if passed.iter().all(|row| row.seen_at == SeenAt::Source) {
            passed.retain(|sent| !denied.iter().any(|denial| is_denied_on_arrival(sent, denial)));
        }
        let count_at = |end| {
            let rows = passed.iter().filter(|row| row.seen_at == end);
            rows.fold(0, |sum: u64, row| sum.saturating_add(row.count))
        };
        let seen_twice = count_at(SeenAt::Source).min(count_at(SeenAt::Destination));
        merged.extend(passed.into_iter().reduce(combine).map(|flow| Flow {
            count: flow.count - seen_twice,
            ..flow
        }));
        merged.extend(denied.into_iter().reduce(combine));
    }
    merged
}

/// Within a recorded namespace, the destination would have a row for any connection that it let in. Another
/// namespace may record only denials, so there the times have to show that nothing passed.
fn is_denied_on_arrival(sent: &Flow, denial: &Flow) -> bool {
    let is_meanwhile = denial.first_seen.since(sent.first_seen).as_secs() <= CLOCK_SKEW
        && sent.last_seen.since(denial.last_seen).as_secs() <= CLOCK_SKEW;
    denial.seen_at == SeenAt::Destination && (sent.from.namespace() == sent.to.namespace() || is_meanwhile)
}

fn combine(mut all: Flow, row: Flow) -> Flow {
    for (end, other) in [(&mut all.from, &row.from), (&mut all.to, &row.to)] {
        if let (End::Workload { labels, .. }, End::Workload { labels: others, .. }) = (end, other) {
            labels.retain(|key, value| others.get(key) == Some(value));
        }
    }
    Flow {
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
        ..all
    }
}

fn unlabelled(end: &End) -> End {
    let mut end = end.clone();
    if let End::Workload { labels, .. } = &mut end {
        labels.clear();
    }
    end
}
