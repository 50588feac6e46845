//! Periodic checks share one ticker, because waking the process costs more than most of them do.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The period of the checks that go on while nothing changes.
pub const IDLE_PERIOD: Duration = Duration::from_secs(5);

static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Returns the first tick after `now`, which is at most `period` away.
pub fn after(now: Instant, period: Duration) -> Instant {
    let since_last = now
        .saturating_duration_since(*FIRST)
        .as_nanos()
        .checked_rem(period.as_nanos());
    now + (period - Duration::from_nanos_u128(since_last.unwrap_or_default()))
}

pub async fn wait(period: Duration) {
    tokio::time::sleep_until(after(Instant::now(), period).into()).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_that_start_apart_meet_on_the_same_tick() {
        let at = |millis| *FIRST + Duration::from_millis(millis);
        let next = |(now, period)| after(at(now), Duration::from_millis(period));
        assert_eq!(
            [(4000, 1000), (4999, 1000), (30, 5000), (5000, 0)].map(next),
            [at(5000); 4]
        );
    }
}
