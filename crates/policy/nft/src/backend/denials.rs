//! Passes the kernel's log of denied packets to the controller, at a bounded rate.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use fairlead_dataplane::Event;
use tokio::sync::mpsc;

use crate::dns::Learned;
use crate::{DenialCounter, DenialLog};

/// This limit is for the whole node. The kernel has another for each namespace.
const LINES_PER_SECOND: usize = 50;
const REOPEN_INTERVAL: Duration = Duration::from_secs(10);

/// The counters that the log has named, and that are therefore worth reading.
#[derive(Clone, Default)]
pub(super) struct LoggedCounters(Arc<Mutex<BTreeSet<DenialCounter>>>);

impl LoggedCounters {
    pub fn take(&self) -> BTreeSet<DenialCounter> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn add(&self, counter: DenialCounter) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(counter);
    }
}

/// Enforcement does not depend on the log, so a failure is only reported.
pub(super) fn listen(logged: LoggedCounters, learned: Learned, sender: mpsc::UnboundedSender<Event>) {
    let listener = move || {
        let mut last_error = None;
        while !sender.is_closed() {
            let error = DenialLog::open().map_or_else(
                |error| error.to_string(),
                |log| relay(log, &sender, &logged, &learned).to_string(),
            );
            if last_error.replace(error.clone()) != Some(error.clone()) {
                tracing::warn!(error, "denied packets are not logged; will retry");
            }
            std::thread::sleep(REOPEN_INTERVAL);
        }
    };
    if cfg!(target_os = "linux")
        && let Err(error) = std::thread::Builder::new().name("denials".into()).spawn(listener)
    {
        tracing::warn!(%error, "denied packets are not logged");
    }
}

fn relay(
    mut log: DenialLog,
    sender: &mpsc::UnboundedSender<Event>,
    logged: &LoggedCounters,
    learned: &Learned,
) -> std::io::Error {
    let mut second = Instant::now();
    let mut seen = Vec::new();
    loop {
        let denials = match log.wait() {
            Ok(denials) => denials,
            Err(error) => return error,
        };
        if second.elapsed() >= Duration::from_secs(1) {
            second = Instant::now();
            seen = Vec::new();
        }
        for denial in denials {
            logged.add(denial.counter.clone());
            if seen.len() < LINES_PER_SECOND && !seen.contains(&denial) {
                seen.push(denial.clone());
                let event = if denial.counter.is_spoofed {
                    Event::Spoofed
                } else {
                    Event::Denied
                };
                _ = sender.send(event(fairlead_dataplane::Denial {
                    direction: denial.counter.direction,
                    mode: denial.counter.mode,
                    source: denial.source,
                    destination: denial.destination,
                    destination_name: learned.name_of(denial.source, denial.destination),
                    port: denial.service,
                    link: denial.link,
                }));
            }
        }
    }
}
