//! Tracks the calls in flight for one endpoint or one task.
//!
//! A call to HNS cannot be cancelled. A read that hangs is replaced by another. A write never is, because it
//! could take effect after its successor.

use std::time::{Duration, Instant};

/// A call older than this no longer counts as load, so that hung calls cannot starve other endpoints.
pub(super) const SLOW_AFTER: Duration = Duration::from_secs(1);
/// A call that has taken this long is reported, and no longer holds up readiness.
const STUCK_AFTER: Duration = Duration::from_secs(10);
/// Each hung read holds a thread.
const MAX_READS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Debug, Default)]
pub(super) struct Calls {
    reads: usize,
    pending: Option<PendingCall>,
    last_result_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct PendingCall {
    access: Access,
    since: Instant,
    last_start: Instant,
}

impl Calls {
    /// Returns when to start a call that is wanted at `due`, or to replace one.
    pub fn next_start(&self, due: Option<Instant>) -> Option<Instant> {
        let Some(pending) = self.pending else { return due };
        (pending.access == Access::Read && self.reads < MAX_READS).then(|| pending.last_start + STUCK_AFTER)
    }

    pub fn start(&mut self, access: Access, now: Instant) {
        self.reads += usize::from(access == Access::Read);
        let since = self.pending.map_or(now, |pending| pending.since);
        self.pending = Some(PendingCall {
            access,
            since,
            last_start: now,
        });
    }

    /// Returns whether the result is to be used. That of a call which another has overtaken is out of date.
    pub fn finish(&mut self, access: Access, took: Option<Duration>, now: Instant) -> bool {
        self.reads = self.reads.saturating_sub(usize::from(access == Access::Read));
        let was_overtaken = took
            .zip(self.last_result_at)
            .is_some_and(|(took, at)| took >= STUCK_AFTER && now < at + took);
        let is_current = self
            .pending
            .take_if(|pending| pending.access == access && !was_overtaken)
            .is_some();
        if is_current {
            self.last_result_at = Some(now);
        }
        is_current
    }

    pub fn is_busy(&self) -> bool {
        self.pending.is_some()
    }

    pub fn is_recent(&self, now: Instant) -> bool {
        self.pending
            .is_some_and(|pending| now < pending.last_start + SLOW_AFTER)
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.pending
            .is_some_and(|pending| now >= pending.since + STUCK_AFTER)
    }
}
