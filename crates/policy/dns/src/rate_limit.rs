//! Limits the work that one pod's answers cause, since all pods' answers wait in one queue.

use std::time::{Duration, Instant};

/// Work is counted in elements written to the dataplane, each of which takes some 10 microseconds.
pub const MAX_ELEMENTS_PER_SECOND: u32 = 20_000;
/// Parsing this much counts as one element, so an ordinary answer that allows nothing is free.
pub const BYTES_PER_ELEMENT: usize = 128;
const BURST: Duration = Duration::from_secs(1);

/// A token bucket that can go into debt, because an answer's cost is known only once it is read.
#[derive(Debug, Default)]
pub struct RateLimit {
    full_at: Option<Instant>,
}

impl RateLimit {
    pub fn is_exceeded(&self, now: Instant) -> bool {
        self.full_at.is_some_and(|full_at| full_at > now + BURST)
    }

    pub fn charge(&mut self, elements: usize, now: Instant) {
        let cost = Duration::from_secs(elements as u64) / MAX_ELEMENTS_PER_SECOND;
        self.full_at = Some(self.full_at.map_or(now, |full_at| full_at.max(now)) + cost);
    }
}
