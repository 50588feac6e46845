//! When to look for NPM's leftovers. Pure: it is handed the time.

use std::time::{Duration, Instant};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(300);
/// A pod deleted by force leaves the API before its process ends, and may write until then.
const SECOND_LOOK: Duration = Duration::from_secs(60);

pub(super) struct Schedule {
    due: Option<Instant>,
    retry: Duration,
    was_clean: bool,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            due: Some(now),
            retry: FIRST_RETRY,
            was_clean: false,
        }
    }

    /// `None` once there is nothing more to do.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn passed(&mut self, now: Instant, clean: bool) {
        if clean {
            self.due = (!self.was_clean).then(|| now + SECOND_LOOK);
            self.was_clean = true;
        } else {
            self.due = Some(now + self.retry);
            self.retry = (self.retry * 2).min(MAX_RETRY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which passes with these outcomes happen.
    fn passes(outcomes: &[bool]) -> Vec<u64> {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let pass = |&clean| {
            let now = schedule.due()?;
            schedule.passed(now, clean);
            Some((now - start).as_secs())
        };
        outcomes.iter().map_while(pass).collect()
    }

    #[test]
    fn a_clean_node_gets_a_second_look_and_no_third() {
        assert_eq!(passes(&[true; 5]), [0, 60]);
        assert_eq!(passes(&[false, true, false, true, true]), [0, 1, 61, 63]);
    }

    #[test]
    fn failures_are_retried_for_ever_and_ever_more_slowly() {
        assert_eq!(
            passes(&[false; 12]),
            [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]
        );
    }
}
