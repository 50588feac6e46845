//! A job that concerns no one endpoint.

use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::calls::{Access, Calls};
use crate::hcn::HcnError;

#[derive(Debug)]
pub(super) struct Chore {
    access: Access,
    due: Option<Instant>,
    pub calls: Calls,
    pub outcome: Option<Result<(), HcnError>>,
    backoff: Backoff,
}

impl Chore {
    pub fn new(access: Access, due: Instant) -> Self {
        Self {
            access,
            due: Some(due),
            calls: Calls::default(),
            outcome: None,
            backoff: Backoff::default(),
        }
    }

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

    /// Whether an answer counts. If not, it may be the newer of two, so the job runs again.
    pub fn take_answer(&mut self, now: Instant) -> bool {
        let counts = self.calls.finish(self.access, None, now);
        if !counts {
            self.run_by(now);
        }
        counts
    }

    pub fn record(
        &mut self,
        what: &str,
        outcome: Result<(), HcnError>,
        longest_retry: Duration,
        now: Instant,
    ) {
        match &outcome {
            Ok(()) => self.backoff = Backoff::default(),
            Err(error) => {
                if self.outcome.as_ref() != Some(&outcome) {
                    tracing::warn!(%error, "cannot {what}; will retry");
                }
                self.due = Some(now + self.backoff.next(longest_retry));
            }
        }
        self.outcome = Some(outcome);
    }
}
