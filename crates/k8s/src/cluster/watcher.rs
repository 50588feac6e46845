//! `kube-runtime`'s watcher, in the one loop that backs off, retries and relists.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::Resource;
use kube::runtime::watcher::{self, Event, watcher};
use tokio::time::{Instant, sleep, sleep_until};
use tower_http::timeout::TimeoutError;

use super::list::{Selection, describe};
use super::object::Object;
use super::requests::{Newest, Requests};
use super::transport::MAX_UNNOTICED;

/// Jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .without_max_times();
/// Failures further apart than this are unrelated.
const BACKOFF_RESET: Duration = Duration::from_secs(60);
/// A mistaken header must not leave a node without updates for good.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A watch can open, and only then say that the server is not able to serve it.
const WATCH_SETTLE_TIME: Duration = Duration::from_secs(2);
/// In an outage this long, etcd may have been restored and have passed our version again.
const MAX_RESUMABLE_OUTAGE: Duration = Duration::from_secs(60);
/// All nodes relist at once, so each waits for a random part of a time that grows with the list.
const RELIST_SPREAD_PER_OBJECT: Duration = Duration::from_millis(1);
const MIN_RELIST_SPREAD: Duration = Duration::from_secs(1);
const MAX_RELIST_SPREAD: Duration = Duration::from_secs(15);

const UNREADABLE_EVENT: &str = "a watch event cannot be read, so all is listed again";

pub(super) enum Update {
    Event(Event<Object>),
    /// Changes may have been missed from `since` on. A routine call for a relist has no `error`.
    Interrupted {
        since: Instant,
        error: Option<String>,
    },
    /// The watch runs again, and has nothing new.
    Resumed,
}

pub(super) struct Watcher {
    requests: Arc<Requests>,
    events: BoxStream<'static, watcher::Result<Event<Object>>>,
    backoff: ExponentialBackoff,
    retry_at: Option<Instant>,
    last_failure: Instant,
    last_success: Instant,
    is_interrupted: bool,
    unreachable_since: Option<Instant>,
    /// The number of objects so far in the list that is being read.
    listed: u32,
    last_list_size: u32,
}

impl Watcher {
    pub fn new(selection: Selection, newest: Newest) -> Self {
        let requests = Requests::new(selection, newest);
        Self {
            events: start(&requests),
            requests,
            backoff: BACKOFF.build(),
            retry_at: None,
            last_failure: Instant::now(),
            last_success: Instant::now(),
            is_interrupted: false,
            unreachable_since: None,
            listed: 0,
            last_list_size: 0,
        }
    }

    pub async fn next(&mut self) -> Update {
        if let Some(time) = self.retry_at.take() {
            sleep_until(time).await;
        }
        loop {
            let opened = self.requests.watch_opened.notified();
            let item = tokio::select! {
                Some(item) = self.events.next() => Some(item),
                () = async { opened.await; sleep(WATCH_SETTLE_TIME).await }, if self.is_interrupted => None,
            };
            match item {
                None => {
                    self.succeeded();
                    return Update::Resumed;
                }
                // The list goes on at the page that failed, so what it has brought so far stands.
                Some(Ok(Event::Init)) if self.requests.state().await.unfinished_page.is_some() => {}
                Some(Ok(event)) => {
                    self.note(&event).await;
                    return Update::Event(event);
                }
                // The watcher reconnects, and the failure of that is what gets reported.
                Some(Err(error)) if is_silence(&error) => {}
                Some(Err(error)) => return self.failed(error).await,
            }
        }
    }

    async fn note(&mut self, event: &Event<Object>) {
        match event {
            Event::Init => self.listed = 0,
            Event::InitApply(_) => {
                self.listed += 1;
                self.unreachable_since = None;
            }
            Event::InitDone => {
                self.last_list_size = self.listed;
                self.requests.state().await.unfinished_page = None;
                self.succeeded();
            }
            Event::Apply(object) | Event::Delete(object) => {
                self.requests
                    .newest
                    .advance(object.meta().resource_version.as_deref().unwrap_or_default());
                self.succeeded();
            }
        }
    }

    fn succeeded(&mut self) {
        self.last_success = Instant::now();
        self.is_interrupted = false;
        self.unreachable_since = None;
    }

    async fn failed(&mut self, error: watcher::Error) -> Update {
        let now = Instant::now();
        let failure = Failure::from(error);
        let outage = if failure.is_outage {
            now - *self.unreachable_since.get_or_insert(now)
        } else {
            self.unreachable_since = None;
            Duration::ZERO
        };
        if now - std::mem::replace(&mut self.last_failure, now) > BACKOFF_RESET {
            self.backoff = BACKOFF.build();
        }
        let mut delay = self.backoff.next().unwrap_or_default();

        let mut state = self.requests.state().await;
        state.has_failed = true;
        delay += state
            .retry_after
            .take()
            .or(failure.retry_after)
            .unwrap_or_default()
            .min(MAX_RETRY_AFTER);
        if failure.needs_relist || outage > MAX_RESUMABLE_OUTAGE {
            state.unfinished_page = None;
            self.events = start(&self.requests);
            let spread =
                (RELIST_SPREAD_PER_OBJECT * self.last_list_size).clamp(MIN_RELIST_SPREAD, MAX_RELIST_SPREAD);
            delay += spread.mul_f64(fastrand::f64());
        }
        self.retry_at = Some(now + delay);
        self.is_interrupted = true;
        let since = now - (now - self.last_success).min(MAX_UNNOTICED);
        Update::Interrupted {
            since,
            error: failure.message,
        }
    }
}

/// What an error of the watcher calls for.
#[derive(Default)]
struct Failure {
    message: Option<String>,
    /// The watcher would resume at a version that cannot be served, or past an event that was lost.
    needs_relist: bool,
    /// The server did not answer, or answered that it is broken.
    is_outage: bool,
    retry_after: Option<Duration>,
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
            message: message.filter(|_| !is_expired),
            needs_relist: is_expired || is_too_new,
            is_outage: status.code >= 500,
            retry_after: status
                .details
                .map(|details| Duration::from_secs(details.retry_after_seconds.into())),
        }
    }
}

fn start(requests: &Arc<Requests>) -> BoxStream<'static, watcher::Result<Event<Object>>> {
    let selection = &requests.selection;
    let config = watcher::Config {
        field_selector: selection.field_selector(),
        ..Default::default()
    };
    watcher(selection.api(&requests.client()), config).boxed()
}

/// A healthy server sends no bookmark while a list is unchanged and etcd reports no progress.
fn is_silence(error: &watcher::Error) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    matches!(error, watcher::Error::WatchFailed(_)) && causes.any(|cause| cause.is::<TimeoutError>())
}
