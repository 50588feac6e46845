//! `kube-runtime`'s watcher, in the one loop that backs off, retries and relists.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::Resource;
use kube::runtime::watcher::{self, Event, watcher};
use tokio::time::{Instant, sleep, sleep_until};
use tower_http::timeout::TimeoutError;

use super::list::Selection;
use super::object::Object;
use super::requests::{NewestVersion, Requests};
use super::retry::{Failure, Refusal, RetryPolicy};
use super::transport::DEAD_CONNECTION_TIMEOUT;

/// A watch can open, and only then say that the server is not able to serve it.
const WATCH_SETTLE_TIME: Duration = Duration::from_secs(2);

#[allow(clippy::large_enum_variant, reason = "nearly every update is an event")]
pub(super) enum Update {
    Event(Event<Object>),
    /// Changes may have been missed from `since` on. A routine call for a relist has no `error`.
    Interrupted {
        since: Instant,
        error: Option<String>,
        refusal: Option<Refusal>,
    },
    /// The watch runs again, and has nothing new.
    Resumed,
}

pub(super) struct Watcher {
    requests: Arc<Requests>,
    events: BoxStream<'static, watcher::Result<Event<Object>>>,
    retry: RetryPolicy,
    retry_at: Option<Instant>,
    last_success: Instant,
    is_interrupted: bool,
    /// The number of objects so far in the list that is being read.
    listed: u32,
}

impl Watcher {
    pub fn new(selection: Selection, newest: NewestVersion) -> Self {
        let requests = Requests::new(selection, newest);
        Self {
            events: start(&requests),
            requests,
            retry: RetryPolicy::new(),
            retry_at: None,
            last_success: Instant::now(),
            is_interrupted: false,
            listed: 0,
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
                self.retry.server_answered();
            }
            Event::InitDone => {
                self.retry.list_size = self.listed;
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
        self.retry.server_answered();
    }

    async fn failed(&mut self, error: watcher::Error) -> Update {
        let now = Instant::now();
        let mut failure = Failure::from(error);
        let mut state = self.requests.state().await;
        state.has_failed = true;
        failure.retry_after = state.retry_after.take().or(failure.retry_after);
        let retry = self.retry.after(&failure, now.into_std());
        if retry.relist {
            state.unfinished_page = None;
            self.events = start(&self.requests);
        }
        self.retry_at = Some(now + retry.delay);
        self.is_interrupted = true;
        let since = now - (now - self.last_success).min(DEAD_CONNECTION_TIMEOUT);
        Update::Interrupted {
            since,
            error: failure.message,
            refusal: failure.refusal,
        }
    }
}

fn start(requests: &Arc<Requests>) -> BoxStream<'static, watcher::Result<Event<Object>>> {
    let selection = &requests.selection;
    let config = watcher::Config {
        field_selector: selection.field_selector(),
        label_selector: selection.labels.clone(),
        ..Default::default()
    };
    watcher(selection.api(&requests.client()), config).boxed()
}

/// A healthy server sends no bookmark while a list is unchanged and etcd reports no progress.
fn is_silence(error: &watcher::Error) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    matches!(error, watcher::Error::WatchFailed(_)) && causes.any(|cause| cause.is::<TimeoutError>())
}
