//! The agent's SNAT role.
//!
//! Every iptables call blocks, for seconds if the xtables lock is held, so the [`worker`] has a thread of its own.
//! Changes from the source and the kernel's nftables notifications reach it as [`Event`]s.

mod checkpoint;
mod drift;
mod logger;
mod metrics;
mod schedule;
mod source;
mod worker;

use std::pin::pin;
use std::sync::mpsc;

use fairlead_iptables::Backend;
use fairlead_model::Change;
use fairlead_runtime::RoleContext;
use tokio::sync::mpsc::UnboundedReceiver;

pub use self::checkpoint::{STALE_MARKER_FILE, STATE_FILE};
use self::drift::DriftMonitor;
use self::worker::Worker;
use crate::Services;

#[derive(Clone, Debug)]
pub struct SnatConfig {
    /// With `None`, the role uses the back end of the node's kubelet and kube-proxy.
    pub backend: Option<Backend>,
    pub services: Services,
}

enum Event {
    Source(Box<Change>),
    /// The rules may have changed.
    Drift,
}

pub async fn run(config: SnatConfig, context: RoleContext, mut changes: UnboundedReceiver<Change>) {
    let (events, queue) = mpsc::channel();
    let monitor = DriftMonitor::spawn(events.clone());
    // The agent's exit need not wait for this thread, because an interrupted transaction commits nothing.
    let work = move || Worker::new(config, context).run(&queue, &monitor);
    let mut ended = pin!(fairlead_runtime::run_on_thread("snat", work));
    loop {
        tokio::select! {
            Some(change) = changes.recv() => drop(events.send(Event::Source(change.into()))),
            _ = &mut ended => return,
        }
    }
}
