//! Polling with a deadline.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The deadline for anything whose speed is not under test. It allows for a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `done`, and panics after `deadline`. `what` completes "timed out waiting for".
#[track_caller]
pub fn wait_until(what: &str, deadline: Duration, mut done: impl FnMut() -> bool) {
    wait_for(what, deadline, || done().then_some(()));
}

/// Polls until `probe` gives a value, and panics after `deadline`.
#[track_caller]
pub fn wait_for<T>(what: &str, deadline: Duration, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        // The clock is read first, so that the last probe starts after the deadline however long this
        // thread stalls.
        let waited = start.elapsed();
        if let Some(found) = probe() {
            return found;
        }
        assert!(
            waited < deadline,
            "timed out after {deadline:?} waiting for {what}"
        );
        pause(waited);
    }
}

/// Polls for the whole of `period`, and panics as soon as `holds` is false.
#[track_caller]
pub fn holds_for(what: &str, period: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        assert!(holds(), "no longer true after {waited:?}: {what}");
        if waited >= period {
            return;
        }
        pause(waited);
    }
}

/// Slows down as the wait grows: many probes start a process, and tests run side by side.
fn pause(waited: Duration) {
    sleep((waited / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)));
}
