//! When a watcher tries again after a failure, and whether it must relist. It is handed the time.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use kube::runtime::watcher;

use super::list::{describe, is_refusal};

/// Jitter adds up to as much again.
pub(super) const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .without_max_times();
/// Failures further apart than this are unrelated.
const BACKOFF_RESET: Duration = Duration::from_secs(60);
/// A mistaken header must not leave a node without updates for good.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// In an outage this long, etcd may have been restored and have passed our version again.
const MAX_RESUMABLE_OUTAGE: Duration = Duration::from_secs(60);
/// All nodes relist at once, so each waits for a random part of a time that grows with the list.
const RELIST_SPREAD_PER_OBJECT: Duration = Duration::from_millis(1);
const MIN_RELIST_SPREAD: Duration = Duration::from_secs(1);
const MAX_RELIST_SPREAD: Duration = Duration::from_secs(15);

const UNREADABLE_EVENT: &str = "a watch event cannot be read, so all is listed again";

#[derive(Debug)]
pub(super) struct Retry {
    pub delay: Duration,
    pub relist: bool,
}

pub(super) struct RetryPolicy {
    backoff: ExponentialBackoff,
    last_failure: Option<Instant>,
    unreachable_since: Option<Instant>,
    /// The number of objects in the last whole list.
    pub list_size: u32,
}

impl RetryPolicy {
    pub fn new() -> Self {
        Self {
            backoff: BACKOFF.build(),
            last_failure: None,
            unreachable_since: None,
            list_size: 0,
        }
    }

    pub fn server_answered(&mut self) {
        self.unreachable_since = None;
    }

    pub fn after(&mut self, failure: &Failure, now: Instant) -> Retry {
        if !failure.is_outage {
            self.server_answered();
        } else if self.unreachable_since.is_none() {
            self.unreachable_since = Some(now);
        }
        if self
            .last_failure
            .replace(now)
            .is_some_and(|last| now - last > BACKOFF_RESET)
        {
            self.backoff = BACKOFF.build();
        }
        let is_long_outage = self
            .unreachable_since
            .is_some_and(|since| now - since > MAX_RESUMABLE_OUTAGE);
        let relist = failure.needs_relist || is_long_outage;
        let mut delay = self.backoff.next().unwrap_or_default();
        delay += failure.retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
        if relist {
            let spread =
                (RELIST_SPREAD_PER_OBJECT * self.list_size).clamp(MIN_RELIST_SPREAD, MAX_RELIST_SPREAD);
            delay += spread.mul_f64(fastrand::f64());
        }
        Retry { delay, relist }
    }
}

/// What an error of the watcher calls for.
#[derive(Default)]
pub(super) struct Failure {
    /// A routine call for a relist has none.
    pub message: Option<String>,
    /// The watcher would resume at a version that cannot be served, or past an event that was lost.
    needs_relist: bool,
    /// The server did not answer, or answered that it is broken.
    is_outage: bool,
    pub retry_after: Option<Duration>,
    pub refusal: Option<Refusal>,
}

/// The server answered 403 or 404.
pub(super) struct Refusal {
    pub is_not_found: bool,
    pub message: String,
}

impl From<watcher::Error> for Failure {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        let relist = |message: String| Self {
            message: Some(message),
            needs_relist: true,
            ..Self::default()
        };
        let is_watch = !matches!(error, InitialListFailed(_));
        let error = match error {
            NoResourceVersion => return relist(error.to_string()),
            // `kube` takes any object that it cannot read as an event for an empty status.
            WatchFailed(kube::Error::Api(status)) if status.code == 0 => {
                return relist(UNREADABLE_EVENT.into());
            }
            WatchFailed(kube::Error::SerdeError(error)) => {
                return relist(format!("{UNREADABLE_EVENT}: {error}"));
            }
            WatchError(status) => kube::Error::Api(status),
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error,
        };
        let message = Some(describe(&error));
        let is_refusal = is_refusal(&error);
        let kube::Error::Api(status) = error else {
            return Self {
                message,
                is_outage: true,
                ..Self::default()
            };
        };
        let is_expired = is_watch && status.code == 410;
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let is_too_new = causes.any(|cause| cause.reason == "ResourceVersionTooLarge");
        Self {
            refusal: message.clone().filter(|_| is_refusal).map(|message| Refusal {
                is_not_found: status.code == 404,
                message,
            }),
            message: message.filter(|_| !is_expired),
            needs_relist: is_expired || is_too_new,
            is_outage: status.code >= 500,
            retry_after: status
                .details
                .map(|details| Duration::from_secs(details.retry_after_seconds.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_must_relist_at_once_spread_out_by_the_size_of_the_list() {
        fastrand::seed(1);
        let expired = Failure {
            needs_relist: true,
            ..Failure::default()
        };
        for (list_size, spread) in [(30, 1), (5_000, 5), (150_000, 15)] {
            let delay = |_| {
                RetryPolicy {
                    list_size,
                    ..RetryPolicy::new()
                }
                .after(&expired, Instant::now())
                .delay
            };
            let mut delays: Vec<_> = (0..200).map(delay).collect();
            delays.sort();
            let spread = Duration::from_secs(spread);
            assert!(delays[150] - delays[50] > spread / 3, "{list_size}: {delays:?}");
            assert!(
                delays[199] <= spread + Duration::from_millis(500),
                "{list_size}: {delays:?}"
            );
        }
    }

    #[test]
    fn a_long_outage_ends_in_a_relist_and_long_throttling_does_not() {
        let start = Instant::now();
        for is_outage in [true, false] {
            let failure = Failure {
                is_outage,
                ..Failure::default()
            };
            let mut policy = RetryPolicy::new();
            for second in (0..=90).step_by(5) {
                let retry = policy.after(&failure, start + Duration::from_secs(second));
                assert_eq!(retry.relist, is_outage && second > 60, "{second}");
                assert!(retry.relist || retry.delay <= Duration::from_secs(8), "{retry:?}");
            }
            policy.server_answered();
            assert!(!policy.after(&failure, start + Duration::from_secs(95)).relist);
        }
    }
}
