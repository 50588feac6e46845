//! Finds what is new in one node's record, from answers that overlap.
//!
//! It compares counts, and times only with others of the same node, so skew between clocks does not matter.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::merge::unlabelled;
use crate::{Answer, End, Flow, FlowPort, MAX_FLOWS, Query, SeenAt, Timestamp, Verdict};

/// A busy agent may add a flow to its record this long after it saw it.
const OVERLAP: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    ends: [End; 2],
    rest: (FlowPort, Verdict, SeenAt, bool),
}

#[derive(Clone, Copy)]
struct Seen {
    count: u64,
    last: Timestamp,
}

#[derive(Default)]
pub struct Follower {
    /// Unset until the first answer, which has the whole record.
    since: Option<Timestamp>,
    seen: BTreeMap<Key, Seen>,
}

impl Follower {
    /// Returns the query whose answer [`Self::advance`] expects next.
    pub fn query(&self, filter: &Query) -> Query {
        Query {
            since: self.since,
            ..filter.clone()
        }
    }

    /// Returns the flows with new connections, oldest first, each with the number of those as its count.
    ///
    /// Of the first answer, it returns the flows that were seen within `backlog`, with their whole counts.
    pub fn advance(&mut self, answer: Answer, backlog: Duration) -> Vec<Flow> {
        let rows = Vec::from_iter(answer.flows.into_iter().map(|flow| (Key::of(&flow), flow)));
        let mut renamed = self.take_renamed(&rows);
        let oldest = self.since.unwrap_or(answer.time.saturating_sub(backlog));
        let mut news = Vec::new();
        for (key, flow) in rows {
            let mut count = new_connections(&flow, self.seen.get(&key));
            for (_, left) in renamed.iter_mut().filter(|(old, _)| old.may_become(&key)) {
                let moved = count.min(*left);
                count -= moved;
                *left -= moved;
            }
            let seen = Seen {
                count: flow.count,
                last: flow.last_seen,
            };
            self.seen.insert(key, seen);
            if count > 0 && flow.last_seen >= oldest {
                news.push(Flow { count, ..flow });
            }
        }
        let since = *self.since.insert(answer.time.saturating_sub(OVERLAP));
        // The agent has evicted most of them by now.
        if self.seen.len() > 4 * MAX_FLOWS {
            self.seen.retain(|_, seen| seen.last >= since);
        }
        news.sort_by_key(|flow| flow.last_seen);
        news
    }

    /// Returns the recent rows that are gone, with their counts. The agent moves a row when it learns whose an address is.
    fn take_renamed(&mut self, rows: &[(Key, Flow)]) -> Vec<(Key, u64)> {
        let since = self.since.unwrap_or_default();
        let present = BTreeSet::from_iter(rows.iter().map(|(key, _)| key));
        let is_gone = |key: &Key, seen: &mut Seen| {
            seen.last >= since && key.ends.iter().any(is_address) && !present.contains(key)
        };
        let gone = self.seen.extract_if(.., is_gone);
        gone.map(|(key, seen)| (key, seen.count)).collect()
    }
}

impl Key {
    fn of(flow: &Flow) -> Self {
        Self {
            ends: [&flow.from, &flow.to].map(unlabelled),
            rest: (flow.port, flow.verdict, flow.seen_at, flow.exempt),
        }
    }

    fn may_become(&self, new: &Self) -> bool {
        let fits = |(old, new): (&End, &End)| old == new || is_address(old) && !is_address(new);
        self.rest == new.rest && self.ends.iter().zip(&new.ends).all(fits)
    }
}

fn is_address(end: &End) -> bool {
    matches!(end, End::Address { .. })
}

fn new_connections(flow: &Flow, before: Option<&Seen>) -> u64 {
    match before {
        Some(before) if flow.first_seen <= before.last => {
            // A crash takes the count back to what was last saved, and only the time then shows a new connection.
            // The time of a flow that passed also moves while its connections merely stay open.
            let is_newer = flow.last_seen > before.last
                && (flow.verdict == Verdict::Denied || flow.count < before.count);
            flow.count.saturating_sub(before.count).max(is_newer.into())
        }
        _ => flow.count,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Source, count, first seen and last seen.
    type Row = (&'static str, u64, u64, u64);

    /// Answers as an agent whose clock shows `now` would, and returns the source and count of each new flow.
    fn poll(follower: &mut Follower, now: u64, rows: &[Row]) -> Vec<String> {
        let flow = |&(from, count, first, last): &Row| {
            let from = match from.contains('/') {
                true => json!({"workload": from, "kind": "Pod"}),
                false => json!({"address": from}),
            };
            let flow = json!({"from": from, "to": {"workload": "shop/db", "kind": "Pod"}, "port": "22/tcp",
                "verdict": "denied", "count": count, "firstSeen": Timestamp(first), "lastSeen": Timestamp(last)});
            serde_json::from_value(flow).unwrap()
        };
        let answer = Answer {
            time: Timestamp(now),
            flows: rows.iter().map(flow).collect(),
            ..Answer::default()
        };
        let answer = answer.filtered(&follower.query(&Query::default()));
        let news = follower.advance(answer, Duration::from_secs(10));
        news.iter()
            .map(|flow| format!("{} {}", flow.from, flow.count))
            .collect()
    }

    #[test]
    fn each_connection_is_reported_once() {
        let follower = &mut Follower::default();
        let old = ("a/old", 7, 100, 200);
        assert_eq!(poll(follower, 1000, &[old, ("a/b", 2, 995, 1000)]), ["a/b 2"]);
        assert!(poll(follower, 1002, &[old, ("a/b", 2, 995, 1000)]).is_empty());
        // One came in the second of the last answer, and one reached the record late.
        let rows = [("a/old", 8, 100, 990), ("a/b", 3, 995, 1000)];
        assert_eq!(poll(follower, 1004, &rows), ["a/old 1", "a/b 1"]);
        // The node was silent for an hour.
        assert_eq!(poll(follower, 4600, &[("a/b", 9, 995, 1010)]), ["a/b 6"]);
    }

    #[test]
    fn a_clock_that_steps_back_hides_nothing() {
        let follower = &mut Follower::default();
        poll(follower, 5000, &[]);
        let rows = [("a/b", 1, 1001, 1001)];
        let news = [1002, 1004, 1006].map(|now| poll(follower, now, &rows));
        assert_eq!(news.concat(), ["a/b 1"]);
    }

    #[test]
    fn a_crash_neither_repeats_nor_hides_a_denial() {
        let follower = &mut Follower::default();
        poll(follower, 1000, &[("a/b", 50, 100, 999), ("a/c", 50, 900, 999)]);
        let rows = [("a/b", 20, 100, 990), ("a/c", 3, 1003, 1004)];
        assert_eq!(poll(follower, 1005, &rows), ["a/c 3"]);
        assert_eq!(poll(follower, 1007, &[("a/b", 21, 100, 1006)]), ["a/b 1"]);
    }

    #[test]
    fn an_address_that_gets_its_name_is_not_a_new_flow() {
        let follower = &mut Follower::default();
        assert_eq!(
            poll(follower, 1000, &[("192.0.2.1", 2, 999, 999)]),
            ["192.0.2.1 2"]
        );
        let rows = [("192.0.2.2", 1, 1001, 1001), ("a/b", 3, 999, 1001)];
        assert_eq!(poll(follower, 1002, &rows), ["192.0.2.2 1", "a/b 1"]);
    }
}
