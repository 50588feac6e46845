//! Growing pauses between the attempts at something that keeps failing.

use std::time::Duration;

pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Counts a failure.
    pub fn next(&mut self, longest: Duration) -> Duration {
        let pause = doubled(FIRST_PAUSE, self.failures);
        self.failures = self.failures.saturating_add(1);
        pause.min(longest)
    }
}

pub(super) fn doubled(pause: Duration, times: u32) -> Duration {
    pause.saturating_mul(2_u32.saturating_pow(times))
}
