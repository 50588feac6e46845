//! The flows since the last report, added up. Its bounds keep a scan from crowding out other sources.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_dataplane::{Connection, Outcome};

const MAX_PER_SOURCE: usize = 2048;
/// From this size on, a source that has [`FAIR_SHARE`] flows gets no more.
const CROWDED: usize = 8192;
const FAIR_SHARE: usize = 64;
const MAX_FLOWS: usize = 2 * CROWDED;
/// Losses are kept for this many pairs of addresses, and the rest are only counted.
const MAX_LOST_PAIRS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Window {
    pub flows: BTreeMap<(Connection, Outcome), u64>,
    pub lost: BTreeMap<Option<[IpAddr; 2]>, u64>,
    /// The kernel has logged some flows by its rules for a flood, so it may have left others out.
    pub is_in_flood: bool,
    by_source: BTreeMap<IpAddr, usize>,
}

impl Window {
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty() && self.lost.is_empty()
    }

    pub fn add(&mut self, connection: Connection, outcome: Outcome) {
        if let Some(count) = self.flows.get_mut(&(connection, outcome)) {
            *count += 1;
            return;
        }
        let share = match self.flows.len() {
            ..CROWDED => MAX_PER_SOURCE,
            CROWDED..MAX_FLOWS => FAIR_SHARE,
            _ => 0,
        };
        if self.by_source.get(&connection.source).copied().unwrap_or(0) >= share {
            let ends = Some([connection.source, connection.destination]);
            let has_room = self.lost.len() < MAX_LOST_PAIRS || self.lost.contains_key(&ends);
            *self.lost.entry(ends.filter(|_| has_room)).or_default() += 1;
            return;
        }
        *self.by_source.entry(connection.source).or_default() += 1;
        self.flows.insert((connection, outcome), 1);
    }

    /// Counts flows of which nothing is known.
    pub fn lose(&mut self, count: u64) {
        if count > 0 {
            *self.lost.entry(None).or_default() += count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scans_leave_room_for_another_source_and_every_flow_is_kept_or_counted() {
        let connection = |host, port| Connection {
            source: [192, 0, 2, host].into(),
            destination: [192, 0, 2, 200].into(),
            protocol: 6,
            port,
        };
        let mut window = Window::default();
        for host in 0..10 {
            (0..3000).for_each(|port| window.add(connection(host, port), Outcome::Denied));
        }
        (0..40).for_each(|port| window.add(connection(99, port), Outcome::Denied));
        assert!((0..40).all(|port| {
            window
                .flows
                .contains_key(&(connection(99, port), Outcome::Denied))
        }));
        assert!(window.flows.len() <= MAX_FLOWS);
        assert_eq!(
            window.flows.values().chain(window.lost.values()).sum::<u64>(),
            30_040
        );
    }
}
