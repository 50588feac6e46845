//! Decides when to check the rules. The caller passes in the time.

use std::time::{Duration, Instant};

use fairlead_runtime::backoff::Backoff;

/// Polling finds every change on legacy, which has no notifications. On nft it handles those outside our two
/// chains, such as a shadowing rule in another program's chain.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A poll is skipped while nothing has changed, but not for longer than this, so that a broken iptables shows.
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// This delay lets a burst of notifications, and the writer behind it, finish.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// Checks for drift are at least this far apart, however busy the table is. The back-off starts here too.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Schedule {
    /// The time of a check that has been requested ahead of the poll.
    requested: Option<Instant>,
    last_check: Instant,
    next_poll: Instant,
    backoff: Backoff,
}

impl Schedule {
    pub fn new(first_check: Instant) -> Self {
        Self {
            requested: Some(first_check),
            last_check: first_check,
            next_poll: first_check,
            backoff: Backoff::new(MIN_INTERVAL, POLL_INTERVAL),
        }
    }

    pub fn next_check(&self) -> Instant {
        self.requested.unwrap_or(self.next_poll)
    }

    pub fn desired_changed(&mut self, now: Instant) {
        self.requested = Some(now);
    }

    /// A notification never moves a check that is already requested, whether for drift or as a retry.
    pub fn drift_notified(&mut self, now: Instant) {
        self.requested
            .get_or_insert((now + DEBOUNCE).max(self.last_check + MIN_INTERVAL));
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_check()
    }

    /// Whether a check that is due must run even if nothing is known to have changed.
    pub fn is_required(&self, now: Instant) -> bool {
        self.requested.is_some() || now >= self.last_check + MAX_INTERVAL
    }

    pub fn skip_poll(&mut self, now: Instant) {
        self.next_poll = now + POLL_INTERVAL;
    }

    pub fn checked(&mut self, now: Instant, succeeded: bool) {
        self.last_check = now;
        self.next_poll = now + POLL_INTERVAL;
        if succeeded {
            self.backoff.reset();
            self.requested = None;
        } else {
            self.requested = Some(now + self.backoff.next_delay());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the milliseconds at which checks happen in the first `seconds`.
    fn checks(seconds: u64, succeeding: bool, drift_at: impl Fn(u64) -> bool) -> Vec<u64> {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let checks_at = |&millis: &u64| {
            let now = start + Duration::from_millis(millis);
            if drift_at(millis) {
                schedule.drift_notified(now);
            }
            // The back-off multiplies floats, so its delays can be a few nanoseconds too long.
            let due = schedule.is_due(now + Duration::from_millis(1));
            if due {
                schedule.checked(now, succeeding);
            }
            due
        };
        (0..=seconds * 1000).step_by(10).filter(checks_at).collect()
    }

    #[test]
    fn a_poll_is_due_every_five_seconds() {
        assert_eq!(checks(11, true, |_| false), [0, 5000, 10_000]);
    }

    #[test]
    fn only_a_poll_can_be_skipped_and_only_for_a_minute() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        assert!(schedule.is_required(start));
        schedule.checked(start, true);
        while !schedule.is_required(schedule.next_check()) {
            schedule.skip_poll(schedule.next_check());
        }
        assert_eq!(schedule.next_check() - start, Duration::from_secs(60));
        schedule.drift_notified(start);
        assert!(schedule.is_required(start));
    }

    #[test]
    fn a_burst_is_one_check_and_a_storm_neither_starves_nor_floods() {
        assert_eq!(
            checks(2, true, |millis| (1000..1040).contains(&millis)),
            [0, 1050]
        );
        assert_eq!(checks(1, true, |_| true), [0, 200, 400, 600, 800, 1000]);
    }

    #[test]
    fn failures_back_off_even_while_they_cause_notifications() {
        assert_eq!(
            checks(17, false, |_| true),
            [0, 200, 600, 1400, 3000, 6200, 11_200, 16_200]
        );
    }
}
