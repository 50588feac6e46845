//! The requests of one watcher, amended with what `kube-runtime` has no setting for.
//!
//! - A list comes from the server's watch cache if that is at least as new as all that we have seen.
//!   Otherwise it is a consistent read, which the server itself serves from its cache where it can.
//! - A list that breaks off goes on at the page that failed.
//! - A watch that reconnects first checks that the server still knows its resource version. After an etcd
//!   restore, a watch from a version in the future would open and stay silent.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http_body_util::BodyExt;
use http_body_util::Either::{Left, Right};
use hyper::body::Bytes;
use hyper::header::RETRY_AFTER;
use hyper::{Request, Response, StatusCode};
use kube::api::{ListParams, VersionMatch};
use kube::client::Body;
use kube::core::Status;
use kube::{Client, Resource};
use serde::de::IgnoredAny;
use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{Instant, sleep_until, timeout};
use tower::service_fn;

use super::list::Selection;
use super::object::Object;

/// A proxy that ends every watch at once must not have us spin.
const MIN_WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Over HTTP/1.1, this request is what finds that the server is gone.
const VERSION_TIMEOUT: Duration = Duration::from_secs(12);
/// A list that outlasts its continue token would do so again, unless it had fewer pages.
const PAGE_GROWTH: u32 = 4;

/// The newest resource version that has been seen of one resource. No list may be older.
#[derive(Clone, Default)]
pub(super) struct NewestVersion(Arc<AtomicU64>);

impl NewestVersion {
    pub fn advance(&self, version: &str) {
        self.0
            .fetch_max(version.parse().unwrap_or_default(), Ordering::Relaxed);
    }

    fn get(&self) -> Option<u64> {
        Some(self.0.load(Ordering::Relaxed)).filter(|version| *version > 0)
    }
}

pub(super) struct Requests {
    pub selection: Selection,
    pub newest: NewestVersion,
    pub watch_opened: Notify,
    /// A watcher makes one request at a time, so nothing ever waits for this.
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The request for the page at which the list goes on, if it is not the first.
    pub unfinished_page: Option<hyper::Uri>,
    /// What the last response asked for.
    pub retry_after: Option<Duration>,
    /// Whether anything has failed since a watch last opened.
    pub has_failed: bool,
    /// How often the list in progress has outlasted its continue token.
    expired_tokens: u32,
    /// The version of the server's cache when the last list began.
    cache_when_listed: Option<u64>,
    /// `None` until a watch has been tried since the last list.
    last_watch: Option<Instant>,
}

impl Requests {
    pub fn new(selection: Selection, newest: NewestVersion) -> Arc<Self> {
        Arc::new(Self {
            selection,
            newest,
            watch_opened: Notify::new(),
            state: Mutex::default(),
        })
    }

    /// A client that sends its requests through here.
    pub fn client(self: &Arc<Self>) -> Client {
        let this = self.clone();
        let send = service_fn(move |request| {
            let this = this.clone();
            async move {
                let is_watch = parameter(&request, "watch").is_some();
                let response = this.send(request).await?;
                let is_events = is_watch && response.status().is_success();
                kube::Result::<_>::Ok(response.map(|body| {
                    if is_events {
                        Left(flag_truncated_events(body))
                    } else {
                        Right(body)
                    }
                }))
            }
        });
        Client::new(send, self.selection.client.default_namespace())
    }

    pub async fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().await
    }

    async fn send(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let state = &mut *self.state().await;
        if parameter(&request, "watch").is_some() {
            self.watch(request, state).await
        } else {
            self.page(request, state).await
        }
    }

    async fn page(&self, mut request: Request<Body>, state: &mut State) -> kube::Result<Response<Body>> {
        state.last_watch = None;
        if let Some(token) = parameter(&request, "continue") {
            // The token is already escaped, so it is appended as it is.
            let first = self.list_request(&self.page_params(state))?;
            let uri = format!("{}&continue={token}", first.uri()).parse();
            state.unfinished_page = Some(uri.map_err(|error| kube::Error::Service(Box::new(error)))?);
        }
        *request.uri_mut() = match state.unfinished_page.clone() {
            Some(uri) => uri,
            None => self.first_page(state).await?.uri().clone(),
        };
        let response = self.exchange(request, state).await?;
        // The token is of no further use if it has expired, or is from before a restore.
        let is_retriable = response.status() == StatusCode::TOO_MANY_REQUESTS
            || response.status() == StatusCode::SERVICE_UNAVAILABLE;
        if !response.status().is_success() && !is_retriable {
            state.unfinished_page = None;
        }
        if response.status() == StatusCode::GONE {
            state.expired_tokens += 1;
        }
        Ok(response)
    }

    async fn first_page(&self, state: &mut State) -> kube::Result<Request<Body>> {
        state.cache_when_listed = self.version(from_cache(ListParams::default(), 1), state).await?;
        let params = self.page_params(state);
        // A cache that is behind would keep us waiting for 3 s, and then fail.
        match self
            .newest
            .get()
            .filter(|newest| state.cache_when_listed >= Some(*newest))
        {
            Some(newest) => self.list_request(&from_cache(params, newest)),
            None => self.list_request(&params),
        }
    }

    fn page_params(&self, state: &State) -> ListParams {
        let growth = PAGE_GROWTH.saturating_pow(state.expired_tokens);
        ListParams::default().limit(self.selection.page_size.saturating_mul(growth))
    }

    async fn watch(&self, request: Request<Body>, state: &mut State) -> kube::Result<Response<Body>> {
        state.expired_tokens = 0;
        // A watch from no version would start at the present, and miss deletions.
        let version = parameter(&request, "resourceVersion").filter(|version| !version.is_empty());
        let version = version.ok_or_else(|| expired("the watch has no resource version to resume from"))?;
        self.newest.advance(version);
        if let Some(last) = state.last_watch {
            sleep_until(last + MIN_WATCH_INTERVAL).await;
        }
        let is_reconnect = state.last_watch.replace(Instant::now()).is_some();
        if is_reconnect && self.selection.has_changing_definition {
            return Err(expired("the definition may have been replaced"));
        }
        if is_reconnect
            && let Ok(version) = version.parse()
            && self.has_gone_back(version, state).await?
        {
            let resource = &self.selection.resource.plural;
            tracing::warn!(
                resource,
                version,
                "the API server is behind us, as after an etcd restore; relisting"
            );
            return Err(expired("the API server's resource version has gone back"));
        }
        let response = self.exchange(request, state).await?;
        if response.status().is_success() {
            state.has_failed = false;
            self.watch_opened.notify_waiters();
        }
        Ok(response)
    }

    /// The cache is asked first, since that costs etcd nothing.
    async fn has_gone_back(&self, ours: u64, state: &mut State) -> kube::Result<bool> {
        let is_behind = |version: Option<u64>| version.is_some_and(|version| version < ours);
        let cache = self.version(from_cache(ListParams::default(), 1), state).await?;
        if !is_behind(cache) {
            return Ok(false);
        }
        // After a restore, writes to other resources may already have taken etcd past our version.
        if state.has_failed && cache != state.cache_when_listed {
            return Ok(true);
        }
        // A cache can lag, and a consistent read cannot.
        Ok(is_behind(self.version(ListParams::default(), state).await?))
    }

    /// The resource version of a list of one. `None` if it is no number.
    async fn version(&self, params: ListParams, state: &mut State) -> kube::Result<Option<u64>> {
        let read = async {
            let response = self.exchange(self.list_request(&params.limit(1))?, state).await?;
            let code = response.status();
            let body = response.into_body().collect_bytes().await?;
            if !code.is_success() {
                let status = serde_json::from_slice(&body)
                    .unwrap_or_else(|_| Status::failure(&String::from_utf8_lossy(&body), ""));
                return Err(kube::Error::Api(status.with_code(code.as_u16()).boxed()));
            }
            serde_json::from_slice::<kube::core::ObjectList<Object>>(&body).map_err(kube::Error::SerdeError)
        };
        let list = timeout(VERSION_TIMEOUT, read)
            .await
            .map_err(|error| kube::Error::Service(error.into()))??;
        Ok(list
            .metadata
            .resource_version
            .and_then(|version| version.parse().ok()))
    }

    /// It always has the field selector, since RBAC and the Node authorizer may allow no wider list.
    fn list_request(&self, params: &ListParams) -> kube::Result<Request<Body>> {
        let Selection {
            resource, namespace, ..
        } = &self.selection;
        let params = ListParams {
            field_selector: self.selection.field_selector(),
            label_selector: self.selection.labels.clone(),
            ..params.clone()
        };
        let request =
            kube::core::Request::new(Object::url_path(resource, namespace.as_deref())).list(&params);
        Ok(request.map_err(kube::Error::BuildRequest)?.map(Body::from))
    }

    async fn exchange(&self, request: Request<Body>, state: &mut State) -> kube::Result<Response<Body>> {
        let response = self.selection.client.send(request).await?;
        let seconds = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        state.retry_after = seconds.map(Duration::from_secs);
        Ok(response)
    }
}

/// `kube` silently skips a line whose JSON is cut short, so that becomes a line which it reports.
fn flag_truncated_events(body: Body) -> impl hyper::body::Body<Data = Bytes, Error = kube::Error> {
    let mut unfinished = Vec::new();
    body.map_frame(move |frame| {
        frame.map_data(|bytes| {
            let mut lines = Vec::new();
            for part in bytes.split_inclusive(|byte| *byte == b'\n') {
                unfinished.extend_from_slice(part);
                if !part.ends_with(b"\n") {
                    break;
                }
                let line = std::mem::take(&mut unfinished);
                let is_truncated = !line.trim_ascii().is_empty()
                    && serde_json::from_slice::<IgnoredAny>(line.trim_ascii())
                        .is_err_and(|error| error.is_eof());
                lines.extend_from_slice(if is_truncated {
                    b"\"a truncated event\"\n"
                } else {
                    &line
                });
            }
            Bytes::from(lines)
        })
    })
}

/// With version 0, the cache would ignore the page size.
fn from_cache(params: ListParams, not_older_than: u64) -> ListParams {
    params
        .at(&not_older_than.to_string())
        .matching(VersionMatch::NotOlderThan)
}

fn parameter<'a>(request: &'a Request<Body>, name: &str) -> Option<&'a str> {
    request
        .uri()
        .query()?
        .split('&')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// The status with which the server itself calls for a relist.
fn expired(message: &str) -> kube::Error {
    kube::Error::Api(
        Status::failure(message, "Expired")
            .with_code(StatusCode::GONE.as_u16())
            .boxed(),
    )
}
