//! Follows the kernel's nftables notifications on a thread of its own.
//!
//! A change to POSTROUTING or our chain asks for a check at once. Any other change to an IPv4 table only sets a
//! flag for the next poll, because kube-proxy makes many and few of them matter.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};

use fairlead_iptables::Monitor;

use super::Event;
use crate::{CHAIN, POSTROUTING, TABLE};

pub(super) struct DriftMonitor {
    has_changed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl DriftMonitor {
    pub fn spawn(events: Sender<Event>) -> Self {
        let has_changed = Arc::<AtomicBool>::default();
        let thread = spawn_thread(events, Arc::clone(&has_changed))
            .inspect_err(warn_of_lost_monitor)
            .ok();
        Self { has_changed, thread }
    }

    /// Whether nftables may have changed since the last call. Once the monitor has failed, it always may.
    pub fn take_change(&self) -> bool {
        self.has_changed.swap(false, Ordering::SeqCst)
            || self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

fn spawn_thread(events: Sender<Event>, has_changed: Arc<AtomicBool>) -> io::Result<JoinHandle<()>> {
    let mut monitor = Monitor::open(TABLE, &[POSTROUTING, CHAIN])?;
    thread::Builder::new().name("snat-monitor".into()).spawn(move || {
        loop {
            if let Err(error) = monitor.wait(|| has_changed.store(true, Ordering::SeqCst)) {
                return warn_of_lost_monitor(&error);
            }
            if events.send(Event::Drift).is_err() {
                return;
            }
        }
    })
}

fn warn_of_lost_monitor(error: &io::Error) {
    tracing::warn!(%error, "cannot follow nftables changes; polling for drift instead");
}
