//! The SNAT role.
//!
//! Every iptables call blocks, for seconds if the xtables lock is held, so the [`worker`] has a thread
//! of its own. Changes from the source and the kernel's word of drift reach it as [`Event`]s.

mod journal;
mod metrics;
mod schedule;
mod view;
mod worker;

use std::io;
use std::pin::pin;
use std::sync::mpsc::{self, Sender};
use std::thread;

use crate::{CHAIN, POSTROUTING, Services, TABLE};
use fairlead_iptables::Backend;
use fairlead_iptables::monitor::Monitor;
use fairlead_model::Change;
use tokio::sync::mpsc::UnboundedReceiver;

use self::worker::Worker;
pub use self::worker::{BEHIND_FILE, STATE_FILE};
use fairlead_runtime::RoleContext;

#[derive(Clone, Debug)]
pub struct SnatConfig {
    /// `None` follows the node's kubelet and kube-proxy.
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
    if let Err(error) = announce_drift(events.clone()) {
        warn_of_lost_monitor(&error);
    }
    // The exit need not wait, since a transaction cut short commits nothing.
    let mut ended = pin!(fairlead_runtime::on_own_thread("snat", move || Worker::new(
        config, context
    )
    .run(&queue)));
    loop {
        tokio::select! {
            Some(change) = changes.recv() => drop(events.send(Event::Source(change.into()))),
            _ = &mut ended => return,
        }
    }
}

fn announce_drift(events: Sender<Event>) -> io::Result<()> {
    let mut monitor = Monitor::open(TABLE, &[POSTROUTING, CHAIN])?;
    let listen = move || {
        while monitor.wait().inspect_err(warn_of_lost_monitor).is_ok() && events.send(Event::Drift).is_ok() {}
    };
    thread::Builder::new()
        .name("snat-monitor".into())
        .spawn(listen)
        .map(drop)
}

fn warn_of_lost_monitor(error: &io::Error) {
    tracing::warn!(%error, "cannot follow nftables changes; polling for drift instead");
}
