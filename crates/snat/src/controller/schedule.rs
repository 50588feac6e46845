//! When to check the rules. Pure: it is handed the time.

use std::time::{Duration, Instant};

/// For changes that the kernel does not announce, and those that the monitor does not follow, such as a
/// shadowing rule in someone else's chain. On nft, a check that finds no change starts no process.
const POLL: Duration = Duration::from_secs(5);
/// Lets a burst of announcements, and the writer behind it, finish.
const SETTLE: Duration = Duration::from_millis(50);
/// The least rest between checks, however busy the table is. It doubles after each failure.
const REST: Duration = Duration::from_millis(200);

pub(super) struct Schedule {
    /// When a check has been asked for.
    asked: Option<Instant>,
    last_check: Instant,
    rest: Duration,
}

impl Schedule {
    pub fn new(first_check: Instant) -> Self {
        Self {
            asked: Some(first_check),
            last_check: first_check,
            rest: Duration::ZERO,
        }
    }

    pub fn next_check(&self) -> Instant {
        self.asked.unwrap_or(self.last_check + POLL)
    }

    pub fn wanted_changed(&mut self, now: Instant) {
        self.asked = Some(now);
    }

    /// Further announcements never put off a check that is already asked for.
    pub fn drift_announced(&mut self, now: Instant) {
        self.asked
            .get_or_insert((now + SETTLE).max(self.last_check + self.rest));
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_check()
    }

    pub fn checked(&mut self, now: Instant, succeeded: bool) {
        self.last_check = now;
        self.rest = if succeeded {
            REST
        } else {
            (self.rest * 2).clamp(REST, POLL)
        };
        self.asked = (!succeeded).then(|| now + self.rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which checks happen in the first `seconds`.
    fn checks(seconds: u64, succeeding: bool, drift_at: impl Fn(u64) -> bool) -> Vec<u64> {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let checks_at = |&millis: &u64| {
            let now = start + Duration::from_millis(millis);
            if drift_at(millis) {
                schedule.drift_announced(now);
            }
            let due = schedule.is_due(now);
            if due {
                schedule.checked(now, succeeding);
            }
            due
        };
        (0..=seconds * 1000).step_by(10).filter(checks_at).collect()
    }

    #[test]
    fn an_idle_node_is_checked_at_each_poll() {
        assert_eq!(checks(11, true, |_| false), [0, 5000, 10_000]);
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
    fn failures_back_off_even_while_they_cause_announcements() {
        assert_eq!(
            checks(17, false, |_| true),
            [0, 200, 600, 1400, 3000, 6200, 11_200, 16_200]
        );
    }
}
