//! Decides when to run the next cleanup pass. The caller passes in the time.

use std::time::{Duration, Instant};

use fairlead_runtime::backoff::Backoff;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);
/// A force-deleted pod leaves the API before its process ends, and may write rules until then.
const RECHECK_DELAY: Duration = Duration::from_secs(60);

pub(super) struct Schedule {
    due: Option<Instant>,
    backoff: Backoff,
    was_clean: bool,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            due: Some(now),
            backoff: Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY),
            was_clean: false,
        }
    }

    /// Returns `None` once there is nothing more to do.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn record_pass(&mut self, now: Instant, clean: bool) {
        if clean {
            self.due = if self.was_clean {
                None
            } else {
                Some(now + RECHECK_DELAY)
            };
            self.was_clean = true;
        } else {
            self.due = Some(now + self.backoff.next_delay());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds at which passes with these outcomes happen.
    fn passes(outcomes: &[bool]) -> Vec<u64> {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let pass = |&clean| {
            let now = schedule.due()?;
            schedule.record_pass(now, clean);
            Some((now - start).as_secs())
        };
        outcomes.iter().map_while(pass).collect()
    }

    #[test]
    fn a_clean_node_is_checked_exactly_once_more() {
        assert_eq!(passes(&[true; 5]), [0, 60]);
        assert_eq!(passes(&[false, true, false, true, true]), [0, 1, 61, 63]);
    }

    #[test]
    fn failures_are_retried_with_backoff_and_without_limit() {
        assert_eq!(
            passes(&[false; 12]),
            [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]
        );
    }
}
