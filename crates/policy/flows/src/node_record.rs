//! One node's record: its flows added up, what it has lost, and when it was recording.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fairlead_model::ObjectName;

use crate::{Answer, Cause, Coverage, End, Flow, FlowPort, Loss, Period, Query, SeenAt, Timestamp, Verdict};

/// A flow is forgotten once it has not been seen for this long.
const RETENTION: Duration = Duration::from_secs(14 * 24 * 60 * 60);
pub const MAX_FLOWS: usize = 8192;
/// For this long, an address in a new flow may still turn out to be a pod's.
pub const NAMING_PERIOD: Duration = Duration::from_secs(60);
const MAX_PERIODS: usize = 32;

/// An [`End`] without its labels, which may change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Workload(ObjectName, Box<str>),
    Node(IpAddr),
    Address(IpAddr, Option<Box<str>>),
}

impl From<&End> for Identity {
    fn from(end: &End) -> Self {
        match end {
            End::Workload { workload, kind, .. } => Self::Workload(workload.clone(), kind.as_str().into()),
            End::Node { address, .. } => Self::Node(*address),
            End::Address { address, name } => Self::Address(*address, name.as_deref().map(Into::into)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    ends: [Identity; 2],
    port: FlowPort,
    verdict: Verdict,
    seen_at: SeenAt,
    exempt: bool,
}

/// Flows with equal ends share them, since labels would take most of the memory.
#[derive(Clone, Debug)]
struct Row {
    ends: [Arc<End>; 2],
    count: u64,
    /// The connections were all found open, with their last packet at this time. They may have been counted before.
    listed: Option<Timestamp>,
    first_seen: Timestamp,
    last_seen: Timestamp,
    denied_by: Option<Arc<Cause>>,
}

impl Row {
    fn merge(&mut self, other: Self) {
        self.count = if other.listed.is_some() {
            self.count.max(other.count)
        } else {
            self.count.saturating_add(other.count)
        };
        self.listed = self
            .listed
            .zip(other.listed)
            .map(|(ours, theirs)| ours.max(theirs));
        self.first_seen = self.first_seen.min(other.first_seen);
        if other.last_seen >= self.last_seen {
            self.last_seen = other.last_seen;
            self.denied_by = other.denied_by;
        }
        for (ours, theirs) in self.ends.iter_mut().zip(other.ends) {
            if *ours != theirs
                && let (End::Workload { labels, .. }, End::Workload { labels: others, .. }) =
                    (Arc::make_mut(ours), &*theirs)
            {
                labels.retain(|key, value| others.get(key) == Some(&*value));
            }
        }
    }
}

type Rows = BTreeMap<Key, Row>;

fn merge_into(rows: &mut Rows, key: Key, row: Row) {
    match rows.entry(key) {
        Entry::Occupied(known) => known.into_mut().merge(row),
        Entry::Vacant(room) => _ = room.insert(row),
    }
}

#[derive(Debug, Default)]
pub struct NodeRecord {
    settled: Rows,
    /// The flows of the last [`NAMING_PERIOD`] with an end that is only an address.
    unsettled: Rows,
    ends: BTreeSet<Arc<End>>,
    causes: BTreeSet<Arc<Cause>>,
    recorded: BTreeMap<String, Coverage>,
    losses: BTreeMap<String, Loss>,
    lost: u64,
}

impl NodeRecord {
    /// Continues the record that an earlier run saved.
    pub fn restore(saved: Answer) -> Self {
        let mut record = Self {
            recorded: saved.recorded,
            losses: saved.losses,
            ..Self::default()
        };
        for coverage in record.recorded.values_mut() {
            coverage.ongoing = false;
        }
        for flow in saved.flows {
            let (key, row) = record.split(flow, None);
            merge_into(&mut record.settled, key, row);
        }
        record
    }

    /// Connections that were found open come with the time of their last packet. They only raise the count to
    /// their number.
    pub fn add(&mut self, flow: Flow, listed: Option<Timestamp>) {
        let (key, row) = self.split(flow, listed);
        let has_address = key.ends.iter().any(|end| matches!(end, Identity::Address(..)));
        let rows = if has_address {
            &mut self.unsettled
        } else {
            &mut self.settled
        };
        merge_into(rows, key, row);
        if self.rows() > MAX_FLOWS {
            self.evict();
        }
    }

    /// Gives an address its name in the recent flows that were seen while the pod had it.
    pub fn name(&mut self, address: IpAddr, end: End, owned: Period) {
        let end = share(&mut self.ends, end);
        let is_unnamed =
            |identity: &Identity| matches!(identity, Identity::Address(other, _) if *other == address);
        let is_wanted = |key: &Key, row: &mut Row| {
            row.last_seen >= owned.from && row.first_seen <= owned.until && key.ends.iter().any(is_unnamed)
        };
        let named: Vec<_> = self.unsettled.extract_if(.., is_wanted).collect();
        for (mut key, mut row) in named {
            // These entries were left by a former pod.
            if row.listed.is_some_and(|last_packet| last_packet < owned.from) {
                continue;
            }
            for (identity, old) in key.ends.iter_mut().zip(&mut row.ends) {
                if is_unnamed(identity) {
                    *identity = Identity::from(&*end);
                    *old = end.clone();
                }
            }
            merge_into(&mut self.unsettled, key, row);
        }
    }

    /// Counts lost connections under the namespace of each end that has one.
    pub fn lose(&mut self, namespaces: [Option<&str>; 2], count: u64, time: Timestamp) {
        self.lost += count;
        let mut namespaces: BTreeSet<_> = namespaces.into_iter().flatten().collect();
        if namespaces.is_empty() {
            namespaces.insert("");
        }
        for (index, namespace) in namespaces.into_iter().enumerate() {
            let loss = self.losses.entry(namespace.into()).or_insert(Loss {
                count: 0,
                repeated: 0,
                last_lost: time,
            });
            loss.count = loss.count.saturating_add(count);
            if index > 0 {
                loss.repeated = loss.repeated.saturating_add(count);
            }
            loss.last_lost = loss.last_lost.max(time);
        }
    }

    /// From `now` on, the allowed flows of exactly these namespaces are recorded.
    pub fn cover(&mut self, namespaces: &BTreeSet<Arc<str>>, now: Timestamp) {
        self.extend_periods(now);
        for (namespace, coverage) in &mut self.recorded {
            coverage.ongoing &= namespaces.contains(namespace.as_str());
        }
        for namespace in namespaces {
            let coverage = self.recorded.entry(namespace.to_string()).or_default();
            if !std::mem::replace(&mut coverage.ongoing, true) {
                coverage.periods.push(Period {
                    from: now,
                    until: now,
                });
                coverage
                    .periods
                    .drain(..coverage.periods.len().saturating_sub(MAX_PERIODS));
            }
        }
    }

    /// Brings the record up to `now`, and forgets what is past the retention.
    pub fn advance(&mut self, now: Timestamp) {
        let is_due = |_: &Key, row: &mut Row| now.since(row.first_seen) > NAMING_PERIOD;
        for (key, row) in self.unsettled.extract_if(.., is_due) {
            merge_into(&mut self.settled, key, row);
        }
        let oldest = now.saturating_sub(RETENTION);
        self.settled.retain(|_, row| row.last_seen >= oldest);
        self.losses.retain(|_, loss| loss.last_lost >= oldest);
        self.extend_periods(now);
        self.recorded.retain(|_, coverage| {
            coverage.periods.retain_mut(|period| {
                period.from = period.from.max(oldest);
                period.until >= oldest
            });
            !coverage.periods.is_empty()
        });
        self.drop_unused();
    }

    /// The caller fills in what it knows of the node.
    pub fn answer(&mut self, query: &Query, now: Timestamp) -> Answer {
        self.advance(now);
        // A query may come every few seconds, so only the rows that it keeps are copied. Both parts of one count.
        let is_kept = |key: &Key, row: &Row| {
            query.keeps(row.ends.each_ref().map(|end| &**end), key.verdict, row.last_seen)
        };
        let mut rows = Rows::new();
        for (part, other) in [(&self.settled, &self.unsettled), (&self.unsettled, &self.settled)] {
            for (key, row) in part {
                if is_kept(key, row) || other.get(key).is_some_and(|rest| is_kept(key, rest)) {
                    merge_into(&mut rows, key.clone(), row.clone());
                }
            }
        }
        let flows = rows.into_iter().map(|(key, row)| {
            let [from, to] = row.ends.map(Arc::unwrap_or_clone);
            Flow {
                from,
                to,
                port: key.port,
                verdict: key.verdict,
                count: row.count,
                first_seen: row.first_seen,
                last_seen: row.last_seen,
                seen_at: key.seen_at,
                denied_by: row.denied_by.map(Arc::unwrap_or_clone),
                exempt: key.exempt,
            }
        });
        let answer = Answer {
            time: now,
            recorded: self.recorded.clone(),
            losses: self.losses.clone(),
            flows: flows.collect(),
            ..Answer::default()
        };
        answer.filtered(query)
    }

    pub fn rows(&self) -> usize {
        self.settled.len() + self.unsettled.len()
    }

    /// Returns the number of connections lost since the last call.
    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    fn extend_periods(&mut self, now: Timestamp) {
        let ongoing = self.recorded.values_mut().filter(|coverage| coverage.ongoing);
        for period in ongoing.filter_map(|coverage| coverage.periods.last_mut()) {
            period.until = period.until.max(now);
        }
    }

    fn split(&mut self, flow: Flow, listed: Option<Timestamp>) -> (Key, Row) {
        let ends = [flow.from, flow.to].map(|end| share(&mut self.ends, end));
        let key = Key {
            ends: ends.each_ref().map(|end| Identity::from(&**end)),
            port: flow.port,
            verdict: flow.verdict,
            seen_at: flow.seen_at,
            exempt: flow.exempt,
        };
        let row = Row {
            ends,
            count: flow.count,
            listed,
            first_seen: flow.first_seen,
            last_seen: flow.last_seen,
            denied_by: flow.denied_by.map(|cause| share(&mut self.causes, cause)),
        };
        (key, row)
    }

    /// Frees an eighth of the record, so that a scan costs a sort only once in many flows.
    ///
    /// The namespaces with the most flows give them up. Within one, the pairs of namespaces and then of workloads
    /// with the most do, and all that is no workload counts as one. Within a pair, the least used flows go first.
    fn evict(&mut self) {
        let rows: Vec<_> = self.settled.iter().chain(&self.unsettled).collect();
        let workloads = |index: usize| {
            rows[index].0.ends.each_ref().map(|end| match end {
                Identity::Workload(name, _) => Some(name),
                Identity::Node(_) | Identity::Address(..) => None,
            })
        };
        // A flow is charged to the namespace of this node's end.
        let namespace = |index: usize| {
            let [from, to] = workloads(index);
            let own = if rows[index].0.seen_at == SeenAt::Destination {
                to
            } else {
                from.or(to)
            };
            own.map(|name| &name.namespace)
        };
        let mut order: Vec<_> = (0..rows.len()).collect();
        order.sort_by_key(|index| Reverse((rows[*index].1.count, rows[*index].1.last_seen)));
        take_turns(&mut order, workloads);
        take_turns(&mut order, |index| {
            workloads(index).map(|end| end.map(|name| &name.namespace))
        });
        take_turns(&mut order, namespace);
        let mut is_kept = vec![false; rows.len()];
        for index in order.into_iter().take(MAX_FLOWS - MAX_FLOWS / 8) {
            is_kept[index] = true;
        }

        let mut is_kept = is_kept.into_iter();
        let mut evicted = Vec::new();
        for rows in [&mut self.settled, &mut self.unsettled] {
            evicted.extend(rows.extract_if(.., |_, _| is_kept.next() == Some(false)));
        }
        for (_, row) in evicted {
            self.lose(
                row.ends.each_ref().map(|end| end.namespace()),
                row.count,
                row.last_seen,
            );
        }
        self.drop_unused();
    }

    fn drop_unused(&mut self) {
        self.ends.retain(|end| Arc::strong_count(end) > 1);
        self.causes.retain(|cause| Arc::strong_count(cause) > 1);
    }
}

/// Reorders the items so that the first of each group comes before the second of any, and so on.
pub fn take_turns<T: Copy, G: Ord>(items: &mut Vec<T>, group_of: impl Fn(T) -> G) {
    let mut sizes = BTreeMap::<G, usize>::new();
    let turn = |item: &T| {
        let size = sizes.entry(group_of(*item)).or_default();
        *size += 1;
        (*size, *item)
    };
    let mut turns: Vec<_> = items.iter().map(turn).collect();
    turns.sort_by_key(|(turn, _)| *turn);
    *items = turns.into_iter().map(|(_, item)| item).collect();
}

fn share<T: Ord>(pool: &mut BTreeSet<Arc<T>>, value: T) -> Arc<T> {
    if let Some(known) = pool.get(&value) {
        return known.clone();
    }
    let value = Arc::new(value);
    pool.insert(value.clone());
    value
}

#[cfg(test)]
mod tests;
