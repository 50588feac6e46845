//! Growing pauses between the attempts at something that keeps failing.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Counts a failure.
    pub fn next(&mut self, longest: Duration) -> Duration {
        let pause = FIRST.saturating_mul(2_u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        pause.min(longest)
    }
}
