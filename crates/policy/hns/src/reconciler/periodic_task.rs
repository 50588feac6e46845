//! The schedule of a job that concerns the whole node, such as listing its endpoints.

use std::time::{Duration, Instant};

use fairlead_runtime::backoff::Backoff;

use super::MIN_RETRY_DELAY;
use super::calls::{Access, Calls};
use crate::hcn::HcnError;

#[derive(Debug)]
pub(super) struct PeriodicTask {
    access: Access,
    due: Option<Instant>,
    pub calls: Calls,
    pub last_result: Option<Result<(), HcnError>>,
    backoff: Backoff,
}

impl PeriodicTask {
    pub fn new(access: Access, due: Instant, max_retry_delay: Duration) -> Self {
        Self {
            access,
            due: Some(due),
            calls: Calls::default(),
            last_result: None,
            backoff: Backoff::new(MIN_RETRY_DELAY.min(max_retry_delay), max_retry_delay),
        }
    }

    /// Makes the task run no later than `at`.
    pub fn run_by(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub fn due(&self) -> Option<Instant> {
        self.calls.next_start(self.due)
    }

    pub fn start_if_due(&mut self, now: Instant) -> bool {
        let starts = self.due().is_some_and(|due| due <= now);
        if starts {
            self.due = None;
            self.calls.start(self.access, now);
        }
        starts
    }

    /// Returns whether a result is to be used. One that is not may be the newer of two, so the task runs again.
    pub fn finish_call(&mut self, now: Instant) -> bool {
        let is_current = self.calls.finish(self.access, None, now);
        if !is_current {
            self.run_by(now);
        }
        is_current
    }

    /// `action` completes the word "cannot" in the log.
    pub fn record(&mut self, action: &str, result: Result<(), HcnError>, now: Instant) {
        match &result {
            Ok(()) => self.backoff.reset(),
            Err(error) => {
                if self.last_result.as_ref() != Some(&result) {
                    tracing::warn!(%error, "cannot {action}; will retry");
                }
                self.due = Some(now + self.backoff.next_delay());
            }
        }
        self.last_result = Some(result);
    }
}
