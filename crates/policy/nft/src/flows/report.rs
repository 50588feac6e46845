//! Reports each window of flows to the controller, and lists the connections that are already open.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use fairlead_dataplane::{Connection, Event, FlowBatch, Observation, Outcome};

use super::Shared;
use super::window::{Seen, Window};
use crate::Error;
use crate::conntrack::{Conntrack, Timeouts};
use crate::dns::Learned;
use crate::kernel::{Kernel, TableId};
use crate::ruleset::flow_chains::LOG_CHAIN;

const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// The controller takes one batch between its other inputs, so this bounds the delay of a plan.
const BATCH_SIZE: usize = 512;
/// A list walks the node's whole conntrack table. TCP entries outlast their connections by far longer than this.
const MIN_LIST_INTERVAL: Duration = Duration::from_secs(3);
/// A connection that stays open for weeks must not age out of the record.
const RELIST_INTERVAL: Duration = Duration::from_secs(60 * 60);
/// A flood logs something at least each time that its recent flows time out.
const FLOOD_LINGER: Duration = Duration::from_secs(15);

pub(super) fn run(shared: &Shared, learned: &Learned) {
    let in_flight = Arc::new(());
    let mut unlogged = Unlogged::new();
    let mut next_list = Instant::now();
    let mut next_relist = Instant::now() + RELIST_INTERVAL;
    let mut flood_ends = Instant::now();
    while !shared.events.is_closed() {
        let mut state = shared.state.lock();
        if state.window.is_empty() && state.unlisted.is_empty() && flood_ends <= Instant::now() {
            shared.has_work.wait_until(&mut state, next_relist);
        }
        drop(state);
        std::thread::sleep(REPORT_INTERVAL);
        // While the last report is unread, flows add up in the window, which is bounded.
        if Arc::strong_count(&in_flight) > 1 {
            continue;
        }

        let now = Instant::now();
        let mut state = shared.state.lock();
        let mut window = std::mem::take(&mut state.window);
        if next_relist <= now {
            next_relist = now + RELIST_INTERVAL;
            state.unlisted = state.recorded.clone();
        }
        let unlisted = (next_list <= now).then(|| std::mem::take(&mut state.unlisted));
        drop(state);
        if window.is_in_flood {
            flood_ends = now + FLOOD_LINGER;
        }
        if now < flood_ends {
            window.lose(unlogged.increase());
        }
        report(window, shared, learned, &in_flight);

        if let Some(addresses) = unlisted.filter(|addresses| !addresses.is_empty()) {
            match open_connections(&addresses) {
                Ok(window) => report(window, shared, learned, &in_flight),
                Err(error) => {
                    tracing::warn!(%error, "open connections are not recorded; will retry");
                    shared.state.lock().unlisted.extend(addresses);
                }
            }
            next_list = Instant::now() + MIN_LIST_INTERVAL;
        }
    }
}

fn report(window: Window, shared: &Shared, learned: &Learned, in_flight: &Arc<()>) {
    let time = SystemTime::now();
    let mut lost = Vec::from_iter(window.lost);
    let mut flows = window.flows.into_iter().peekable();
    while flows.peek().is_some() || !lost.is_empty() {
        let observe = |((connection, outcome), Seen { count, idle }): ((Connection, Outcome), Seen)| {
            let Connection {
                source, destination, ..
            } = connection;
            let learned_name = learned.name_of(source, destination);
            let learned_patterns = learned.patterns_of(source, destination);
            let state = shared.state.lock();
            Observation {
                connection,
                outcome,
                count,
                idle,
                is_from_node: state.node.contains(source),
                is_to_node: state.node.contains(destination),
                name: learned_name.or_else(|| state.lookups.name_of(source, destination).map(Into::into)),
                learned_patterns,
            }
        };
        _ = shared.events.send(Event::Flows(FlowBatch {
            time,
            observations: flows.by_ref().take(BATCH_SIZE).map(observe).collect(),
            lost: std::mem::take(&mut lost),
            in_flight: in_flight.clone(),
        }));
    }
}

fn open_connections(addresses: &BTreeSet<IpAddr>) -> Result<Window, Error> {
    let window = RefCell::new(Window::default());
    let timeouts = Timeouts::read();
    // The entries are added up as they come, since a busy node has hundreds of thousands.
    Conntrack::open()?.flows(None, |flow| {
        let tuple = flow.tuple;
        // A pod may have made and closed a connection before its address was known. A closed one from elsewhere
        // is from before the recording, and its client may have been a pod that is gone.
        let is_recorded =
            addresses.contains(&tuple.client) || (addresses.contains(&tuple.server) && !flow.is_closed());
        if is_recorded && !flow.related && !flow.is_terminated {
            let connection = Connection {
                source: tuple.client,
                destination: tuple.server,
                protocol: tuple.protocol,
                port: tuple.port,
            };
            let was_learned = tuple.was_learned;
            let idle = flow.idle_time(&timeouts);
            (window.borrow_mut()).add(connection, Outcome::Open { was_learned }, idle, addresses);
        }
        false
    })?;
    Ok(window.into_inner())
}

/// Reads each table's count of the flows that it did not log.
struct Unlogged {
    kernel: Option<Kernel>,
    counts: [(TableId, u64); 3],
}

impl Unlogged {
    /// What the counters hold already belongs to an earlier run.
    fn new() -> Self {
        let mut unlogged = Self {
            kernel: Kernel::open().ok(),
            counts: [TableId::MAIN, TableId::PORTS, TableId::FLOWS].map(|table| (table, 0)),
        };
        unlogged.increase();
        unlogged
    }

    fn increase(&mut self) -> u64 {
        let Some(kernel) = &mut self.kernel else {
            return 0;
        };
        let increases = self.counts.iter_mut().filter_map(|(table, last)| {
            let count = kernel
                .with_table(*table, |kernel| kernel.packets(LOG_CHAIN))
                .ok()?;
            // A counter restarts with its chain.
            Some(count.checked_sub(std::mem::replace(last, count)).unwrap_or(count))
        });
        increases.sum()
    }
}
