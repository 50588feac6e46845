//! The calls in flight about one thing. None can be cancelled, so a read that hangs is replaced. A
//! write never is: it could land after its successor.

use std::time::{Duration, Instant};

/// A call older than this no longer counts as load, so that hung calls cannot starve other endpoints.
pub(super) const SLOW: Duration = Duration::from_secs(1);
/// A call that has taken this long is reported, and no longer holds up readiness.
const STUCK: Duration = Duration::from_secs(10);
/// Each holds a thread.
const MAX_READS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Debug, Default)]
pub(super) struct Calls {
    reads: usize,
    awaited: Option<Awaited>,
    last_answer: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Awaited {
    access: Access,
    since: Instant,
    last_start: Instant,
}

impl Calls {
    /// When to start a call that is wanted at `due`, or to replace one.
    pub fn next_start(&self, due: Option<Instant>) -> Option<Instant> {
        let Some(awaited) = self.awaited else { return due };
        (awaited.access == Access::Read && self.reads < MAX_READS).then(|| awaited.last_start + STUCK)
    }

    pub fn start(&mut self, access: Access, now: Instant) {
        self.reads += usize::from(access == Access::Read);
        let since = self.awaited.map_or(now, |awaited| awaited.since);
        self.awaited = Some(Awaited {
            access,
            since,
            last_start: now,
        });
    }

    /// Whether the answer counts. That of a call which another has overtaken is out of date.
    pub fn finish(&mut self, access: Access, took: Option<Duration>, now: Instant) -> bool {
        self.reads = self.reads.saturating_sub(usize::from(access == Access::Read));
        let was_overtaken = took
            .zip(self.last_answer)
            .is_some_and(|(took, at)| took >= STUCK && now < at + took);
        let counts = self
            .awaited
            .take_if(|awaited| awaited.access == access && !was_overtaken)
            .is_some();
        self.last_answer = counts.then_some(now).or(self.last_answer);
        counts
    }

    pub fn is_busy(&self) -> bool {
        self.awaited.is_some()
    }

    pub fn is_young(&self, now: Instant) -> bool {
        self.awaited
            .is_some_and(|awaited| now < awaited.last_start + SLOW)
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.awaited.is_some_and(|awaited| now >= awaited.since + STUCK)
    }
}
