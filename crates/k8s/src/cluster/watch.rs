//! A watcher's events, as reports of changes.

use std::collections::BTreeMap;
use std::convert::identity;
use std::time::Instant;

use fairlead_model::Delta;
use kube::runtime::watcher::Event;
use tokio::sync::mpsc;

use super::list::List;
use super::object::Object;
use super::requests::NewestVersion;
use super::retry::Refusal;
use super::watcher::{Update, Watcher};
use crate::Report;

/// Why each unreadable object is so, by its name.
type Unreadable = BTreeMap<String, String>;

impl<K, T> List<K, T> {
    /// Runs until it is dropped or `reports` is closed.
    pub async fn follow(&self, reports: &mpsc::Sender<Report>) {
        self.follow_with(&NewestVersion::default(), identity, reports)
            .await;
    }

    /// `intern` may return an equal object that takes less memory.
    pub async fn follow_with(
        &self,
        newest: &NewestVersion,
        intern: impl FnMut(T) -> T,
        reports: &mpsc::Sender<Report>,
    ) {
        self.follow_filtered(newest, intern, |_| true, reports).await;
    }

    /// Passes on only the deltas that `keep` accepts. If the kind's definition can change, a refusal ends the
    /// watch, and is left to the caller to report.
    pub async fn follow_filtered(
        &self,
        newest: &NewestVersion,
        mut intern: impl FnMut(T) -> T,
        mut keep: impl FnMut(&Delta<K, T>) -> bool,
        reports: &mpsc::Sender<Report>,
    ) -> Option<Refusal> {
        let resource = self.name;
        let mut watcher = Watcher::new(self.selection.clone(), newest.clone());
        // A list is held back until it is whole, since a part of one would look like deletions.
        let mut listed = Vec::new();
        let mut unreadable = Unreadable::new();
        let mut reported = Unreadable::new();
        _ = reports
            .send(Report::Stale {
                resource,
                since: Instant::now(),
            })
            .await;
        while !reports.is_closed() {
            let delta = match watcher.next().await {
                Update::Interrupted {
                    since,
                    error,
                    refusal,
                } => {
                    _ = reports
                        .send(Report::Stale {
                            resource,
                            since: since.into_std(),
                        })
                        .await;
                    if refusal.is_some() && self.selection.has_changing_definition {
                        return refusal;
                    }
                    if let Some(message) = error {
                        _ = reports.send(Report::Failure { resource, message }).await;
                    }
                    continue;
                }
                Update::Event(Event::Init) => {
                    listed.clear();
                    unreadable.clear();
                    continue;
                }
                Update::Event(Event::InitApply(object)) => {
                    listed.extend(self.read(&object, &mut unreadable).map(&mut intern));
                    continue;
                }
                Update::Event(Event::InitDone) => Some(Delta::Replace(std::mem::take(&mut listed))),
                Update::Event(Event::Apply(object)) => {
                    unreadable.remove(&object.display_name());
                    let read = self.read(&object, &mut unreadable).map(&mut intern);
                    Some(read.map_or_else(|| Delta::Delete((self.key)(&object)), Delta::Put))
                }
                Update::Event(Event::Delete(object)) => {
                    unreadable.remove(&object.display_name());
                    Some(Delta::Delete((self.key)(&object)))
                }
                Update::Resumed => None,
            };
            if unreadable != reported {
                reported.clone_from(&unreadable);
                let objects = unreadable
                    .iter()
                    .map(|(name, cause)| format!("{name}: {cause}"))
                    .collect();
                _ = reports.send(Report::Unreadable { resource, objects }).await;
            }
            let changes = delta.into_iter().filter(&mut keep).map(self.change).collect();
            _ = reports.send(Report::Changes { resource, changes }).await;
        }
        None
    }

    fn read(&self, object: &Object, unreadable: &mut Unreadable) -> Option<T> {
        (self.decode)(object).map(Some).unwrap_or_else(|error| {
            unreadable.insert(object.display_name(), error.to_string());
            (self.fail_closed)(object, &error)
        })
    }
}
