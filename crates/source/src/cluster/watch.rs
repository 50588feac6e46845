//! Listing and following one list, through outages.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use fairlead_model::Delta;
use futures::{Stream, StreamExt};
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::ClusterError;
use super::resources::{List, Wire};
use crate::{Report, with_causes};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// Longer than an attempt to connect may take.
const RECOVERED: Duration = Duration::from_secs(15);
/// Failures further apart than this are unrelated.
const CALM: Duration = Duration::from_secs(60);

impl<W: Wire, K, T> List<W, K, T> {
    /// Runs until it is dropped or `reports` is closed.
    pub async fn follow(&self, reports: &mpsc::Sender<Report>) {
        let mut events = self.events();
        let mut listed = Vec::new();
        let (mut pause, mut last_failure) = (FIRST_RETRY, Instant::now());
        let mut failing = false;
        while !reports.is_closed() {
            // A watch that resumes says nothing, so silence after a failure is the sign of recovery.
            let event = tokio::select! {
                Some(event) = events.next() => event,
                () = tokio::time::sleep(RECOVERED), if failing => {
                    failing = false;
                    _ = reports.send(Report::Changes { resource: self.name, changes: Vec::new() }).await;
                    continue;
                }
                else => return,
            };
            let error = match event.map(|event| self.delta(event, &mut listed)) {
                Ok(Ok(None)) => continue,
                Ok(Ok(Some(delta))) => {
                    let changes = vec![(self.change)(delta)];
                    _ = reports.send(Report::Changes { resource: self.name, changes }).await;
                    continue;
                }
                Ok(Err(message)) => {
                    _ = reports.send(Report::Failure { resource: self.name, message }).await;
                    continue;
                }
                Err(error) => error,
            };
            let (code, message) = describe(&error);
            // 410 is the routine call for a fresh list, which the watcher answers by itself.
            if code != Some(410) {
                _ = reports.send(Report::Failure { resource: self.name, message }).await;
            }
            // After a restore of etcd, the version to resume from is one that the server never reaches.
            if matches!(code, Some(410 | 504)) {
                events = self.events();
            }
            pause = if last_failure.elapsed() > CALM { FIRST_RETRY } else { pause };
            (failing, last_failure) = (true, Instant::now());
            tokio::time::sleep(with_jitter(pause)).await;
            pause = (pause * 2).min(LONGEST_RETRY);
        }
    }

    /// One complete list, fetched in pages.
    pub async fn fetch(&self) -> Result<Vec<T>, ClusterError> {
        let failed = |cause| ClusterError(format!("cannot list {}: {cause}", self.name));
        let (mut events, mut listed) = (self.events(), Vec::new());
        while let Some(event) = events.next().await {
            let event = event.map_err(|error| failed(describe(&error).1))?;
            if let Some(Delta::Replace(objects)) = self.delta(event, &mut listed).map_err(failed)? {
                return Ok(objects);
            }
        }
        Err(failed("the list ended early".into()))
    }

    fn events(&self) -> std::pin::Pin<Box<dyn Stream<Item = watcher::Result<Event<W>>> + Send>> {
        let fields = Some(self.fields.clone()).filter(|fields| !fields.is_empty());
        watcher::watcher(self.api.clone(), watcher::Config { field_selector: fields, ..Default::default() })
            .boxed()
    }

    /// A list is held back in `listed` until it is whole.
    fn delta(&self, event: Event<W>, listed: &mut Vec<T>) -> Result<Option<Delta<K, T>>, String> {
        let decode = |object: W| {
            let name =
                object.namespace().into_iter().chain([object.name_any()]).collect::<Vec<_>>().join("/");
            (self.decode)(object).map_err(|error| format!("{name}: {error}"))
        };
        Ok(match event {
            Event::Init => {
                listed.clear();
                None
            }
            Event::InitApply(object) => {
                listed.push(decode(object)?);
                None
            }
            Event::InitDone => Some(Delta::Replace(std::mem::take(listed))),
            Event::Apply(object) => Some(Delta::Put(decode(object)?)),
            Event::Delete(object) => Some(Delta::Delete((self.key)(decode(object)?))),
        })
    }
}

/// The server's status code, if it answered, and what to tell the operator.
fn describe(error: &watcher::Error) -> (Option<u16>, String) {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    let status = match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => match error {
            kube::Error::Api(status) => status,
            other => return (None, with_causes(other)),
        },
        WatchError(status) => status,
        NoResourceVersion => return (None, error.to_string()),
    };
    let hint = if status.code == 404 { "; is its CustomResourceDefinition installed?" } else { "" };
    (Some(status.code), format!("the API server answered {}: {}{hint}", status.code, status.message.trim()))
}

/// Every node loses the API server at the same moment, and they must not all return at one.
fn with_jitter(pause: Duration) -> Duration {
    let percent = 50 + (RandomState::new().hash_one(pause) % 51) as u32;
    pause * percent / 100
}
