//! The flows since the last report, added up. It is bounded, and the sources with the most flows lose them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use fairlead_dataplane::{Connection, Outcome};
use fairlead_policy_flows::take_turns;

const MAX_PER_SOURCE: usize = 2048;
const MAX_FLOWS: usize = 16_384;
/// Losses are kept for this many pairs of addresses, and the rest are only counted.
const MAX_LOST_PAIRS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Window {
    pub flows: BTreeMap<(Connection, Outcome), Seen>,
    pub lost: BTreeMap<Option<[IpAddr; 2]>, u64>,
    /// The kernel has logged some flows by its rules for a flood, so it may have left others out.
    pub is_in_flood: bool,
    by_source: BTreeMap<IpAddr, usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Seen {
    pub count: u64,
    /// The time since the last packet of any of the connections.
    pub idle: Duration,
}

/// Groups of sources share the room equally, so that many clients with one flow each crowd out only their own group.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    LocalPod(IpAddr),
    /// The peers of this pod, from within its network or from outside it.
    Peers(IpAddr, bool),
}

impl Window {
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty() && self.lost.is_empty()
    }

    /// `local` has the addresses of the node's pods.
    pub fn add(
        &mut self,
        connection: Connection,
        outcome: Outcome,
        idle: Duration,
        local: &BTreeSet<IpAddr>,
    ) {
        if let Some(seen) = self.flows.get_mut(&(connection, outcome)) {
            seen.count += 1;
            seen.idle = seen.idle.min(idle);
            return;
        }
        let of_source = self.by_source.entry(connection.source).or_default();
        if *of_source >= MAX_PER_SOURCE {
            return self.lose_of(connection, 1);
        }
        *of_source += 1;
        self.flows.insert((connection, outcome), Seen { count: 1, idle });
        if self.flows.len() > MAX_FLOWS {
            self.shed(local);
        }
    }

    /// Counts flows of which nothing is known.
    pub fn lose(&mut self, count: u64) {
        if count > 0 {
            *self.lost.entry(None).or_default() += count;
        }
    }

    fn lose_of(&mut self, connection: Connection, count: u64) {
        let ends = Some([connection.source, connection.destination]);
        let has_room = self.lost.len() < MAX_LOST_PAIRS || self.lost.contains_key(&ends);
        *self.lost.entry(ends.filter(|_| has_room)).or_default() += count;
    }

    /// Frees half of the room. The groups take turns to keep a flow, as do the sources within each.
    fn shed(&mut self, local: &BTreeSet<IpAddr>) {
        let mut order = Vec::from_iter(self.flows.keys().copied());
        take_turns(&mut order, |(connection, _)| connection.source);
        take_turns(&mut order, |(connection, _)| {
            match local.contains(&connection.source) {
                true => Group::LocalPod(connection.source),
                false => Group::Peers(connection.destination, connection.is_within_network()),
            }
        });
        for flow in order.split_off(MAX_FLOWS / 2) {
            let count = self.flows.remove(&flow).map_or(0, |seen| seen.count);
            self.lose_of(flow.0, count);
        }
        self.by_source.clear();
        for (connection, _) in order {
            *self.by_source.entry(connection.source).or_default() += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn no_flood_crowds_out_another_source_and_every_flow_is_kept_or_counted() {
        const FLOOD: u32 = 20_000;
        let pod = |number: u32| IpAddr::from(Ipv4Addr::from(0x0a00_0000 + number));
        let outside = |number: u32| IpAddr::from(Ipv4Addr::from(0xc612_0000 + number));
        let local = BTreeSet::from_iter((1..=200).map(pod));
        let flow = |source, destination, port: u32| Connection {
            source,
            destination,
            protocol: 6,
            port: port as u16,
        };
        let floods: [&dyn Fn(u32) -> Connection; 4] = [
            &|number| flow(pod(100), pod(1), number),
            &|number| flow(pod(20 + number % 180), outside(number), 80),
            &|number| flow(pod(1000 + number % 150), pod(1), number),
            &|number| flow(outside(number), pod(1), 80),
        ];
        let rare = [(pod(2), pod(1)), (pod(5000), pod(1)), (outside(FLOOD), pod(2))];
        let rare = Vec::from_iter((0..60).map(|port| flow(rare[port % 3].0, rare[port % 3].1, port as u32)));
        for flood in floods {
            let mut window = Window::default();
            let (before, after) = rare.split_at(30);
            for each in before
                .iter()
                .copied()
                .chain((0..FLOOD).map(flood))
                .chain(after.iter().copied())
            {
                window.add(each, Outcome::Denied, Duration::ZERO, &local);
            }
            assert!(
                rare.iter()
                    .all(|each| window.flows.contains_key(&(*each, Outcome::Denied)))
            );
            assert!(window.flows.len() <= MAX_FLOWS);
            let kept: u64 = window.flows.values().map(|seen| seen.count).sum();
            assert_eq!(kept + window.lost.values().sum::<u64>(), u64::from(FLOOD) + 60);
        }
    }
}
