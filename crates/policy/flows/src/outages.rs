//! Finds the times in which one node recorded nothing while others did. Pods move, so no such time counts as covered.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Coverage, NodeState, Period, Record, Timestamp};

/// An agent's restart takes less than this many seconds, as do asking all nodes and the skew of their clocks.
const BRIEF: u64 = 60;
/// A new node gets this long to start its agent.
const STARTUP: u64 = 5 * 60;
/// A crash or a reboot costs less than this.
const LONG: u64 = 60 * 60;
/// What ran during an outage has most likely run again by then.
const WEEK: u64 = 7 * 24 * 60 * 60;

type Recorded = BTreeMap<String, Coverage>;

/// A time in which other nodes recorded these namespaces, and this one did not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outage {
    #[serde(flatten)]
    pub period: Period,
    pub namespaces: BTreeSet<String>,
}

/// The sum of one node's outages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Downtime<'a> {
    pub node: &'a str,
    pub seconds: u64,
    /// The node missed so much that the record cannot pass for complete.
    pub is_serious: bool,
}

impl Record {
    /// Returns the times since `filter.since` in which any node recorded the namespace.
    pub fn periods(&self, namespace: &str) -> Vec<Period> {
        let coverage = self.recorded.as_ref().and_then(|all| all.get(namespace));
        let periods = coverage.iter().flat_map(|coverage| &coverage.periods);
        starting_at(&union(periods.copied()), self.filter.since.unwrap_or_default())
    }

    /// Returns for how many seconds of those every node did.
    pub fn covered_seconds(&self, namespace: &str) -> u64 {
        let outages = union(self.nodes.iter().flat_map(|node| node.outages_of(namespace)));
        seconds(&difference(&self.periods(namespace), &outages))
    }

    /// Returns the nodes that missed more of a namespace, or of any, than a restart takes.
    pub fn downtimes(&self, namespace: Option<&str>) -> Vec<Downtime<'_>> {
        let mut worst = BTreeMap::<&str, (bool, u64)>::new();
        let names = self.recorded.iter().flat_map(BTreeMap::keys);
        for name in names.filter(|name| namespace.is_none_or(|own| own == *name)) {
            let periods = self.periods(name);
            let Some(end) = periods.last().map(|period| period.until) else {
                continue;
            };
            let mut by_node = BTreeMap::<&str, Vec<Period>>::new();
            for node in self.nodes.iter().filter(|node| !node.outages.is_empty()) {
                by_node
                    .entry(&node.name)
                    .or_default()
                    .extend(node.outages_of(name));
            }
            for (node, outages) in by_node {
                let outages = starting_at(&union(outages), periods[0].from);
                let missed = seconds(&outages);
                let is_recent = outages
                    .last()
                    .is_some_and(|last| end.since(last.until).as_secs() < WEEK);
                let is_serious = is_recent && missed > LONG.min(seconds(&periods) / 10);
                let is_restarts = outages.iter().all(|outage| seconds(&[*outage]) <= BRIEF);
                if missed > BRIEF && (is_serious || !is_restarts) {
                    let entry = worst.entry(node).or_default();
                    *entry = (is_serious, missed).max(*entry);
                }
            }
        }
        let downtime = |(node, (is_serious, seconds))| Downtime {
            node,
            seconds,
            is_serious,
        };
        worst.into_iter().map(downtime).collect()
    }
}

impl NodeState {
    fn outages_of(&self, namespace: &str) -> impl Iterator<Item = Period> {
        let outages = self.outages.iter();
        (outages.filter(move |outage| outage.namespaces.contains(namespace))).map(|outage| outage.period)
    }
}

/// What each node recorded. A node may be in several records, if they were saved at different times.
#[derive(Default)]
pub(crate) struct NodeCoverage(BTreeMap<String, Share>);

#[derive(Default)]
struct Share {
    recorded: Recorded,
    /// A record of the whole cluster has the node. If a later one does not, the node has left.
    may_have_left: bool,
}

impl NodeCoverage {
    pub fn add(&mut self, record: &Record) {
        let Some(recorded) = &record.recorded else { return };
        let nodes = record.nodes.iter();
        for node in nodes.filter(|node| node.error.is_none() && !node.is_windows()) {
            let share = self.0.entry(node.name.clone()).or_default();
            share.may_have_left |= !record.partial;
            unite(&mut share.recorded, recorded);
        }
    }

    /// Gives each node of the merged record its outages.
    pub fn mark(mut self, merged: &mut Record) {
        let Some(all) = &merged.recorded else { return };
        for node in &mut merged.nodes {
            let Some(share) = self.0.remove(&node.name) else {
                continue;
            };
            let is_lacking = |name: &&String| all[*name].ongoing && !share.recorded.contains_key(*name);
            if let Some(name) = all.keys().find(is_lacking) {
                (node.not_recording).get_or_insert(format!("it has not recorded {name}"));
            }
            node.outages.extend(share.outages(all, node.created));
        }
    }
}

impl Share {
    fn outages(&self, all: &Recorded, created: Option<Timestamp>) -> Vec<Outage> {
        let first_periods = self.recorded.values().filter_map(|own| own.periods.first());
        let joined = (created.map(|time| Timestamp(time.0.saturating_add(STARTUP))))
            .or(first_periods.map(|period| period.from).min())
            .unwrap_or_default();
        let mut namespaces = BTreeMap::<Period, BTreeSet<String>>::new();
        for (name, coverage) in all {
            let Coverage { mut periods, ongoing } = self.recorded.get(name).cloned().unwrap_or_default();
            if let Some(first) = periods.first_mut() {
                first.from.0 = first.from.0.saturating_sub(BRIEF);
            }
            if let Some(last) = periods.last_mut() {
                let margin = if ongoing && self.may_have_left {
                    u64::MAX
                } else {
                    BRIEF
                };
                last.until.0 = last.until.0.saturating_add(margin);
            }
            for period in difference(&starting_at(&coverage.periods, joined), &periods) {
                namespaces.entry(period).or_default().insert(name.clone());
            }
        }
        let outage = |(period, namespaces)| Outage { period, namespaces };
        namespaces.into_iter().map(outage).collect()
    }
}

pub(crate) fn unite(all: &mut Recorded, other: &Recorded) {
    for (name, coverage) in other {
        let sum = all.entry(name.clone()).or_default();
        sum.ongoing |= coverage.ongoing;
        sum.periods = union(sum.periods.iter().chain(&coverage.periods).copied());
    }
}

/// Returns the periods in order and without overlaps, as the functions below need them.
fn union(periods: impl IntoIterator<Item = Period>) -> Vec<Period> {
    let mut periods = Vec::from_iter(periods);
    periods.sort();
    periods.dedup_by(|later, earlier| {
        let overlaps = later.from <= earlier.until;
        if overlaps {
            earlier.until = earlier.until.max(later.until);
        }
        overlaps
    });
    periods
}

fn difference(periods: &[Period], holes: &[Period]) -> Vec<Period> {
    let mut left = Vec::new();
    for &Period { mut from, until } in periods {
        let first = holes.partition_point(|hole| hole.until <= from);
        for hole in holes[first..].iter().take_while(|hole| hole.from < until) {
            left.push(Period {
                from,
                until: hole.from,
            });
            from = hole.until;
        }
        left.push(Period { from, until });
    }
    left.retain(|period| period.from < period.until);
    left
}

fn starting_at(periods: &[Period], start: Timestamp) -> Vec<Period> {
    let clip = |period: &Period| Period {
        from: period.from.max(start),
        until: period.until,
    };
    (periods.iter().filter(|period| period.until >= start).map(clip)).collect()
}

fn seconds(periods: &[Period]) -> u64 {
    let lengths = periods
        .iter()
        .map(|period| period.until.since(period.from).as_secs());
    lengths.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests;
