//! Deletes the HNS endpoints of sandboxes that ended while the API was down. The stateless plugin could not look
//! them up, and each would keep its address in use for ever. An endpoint is deleted only if it holds nothing but
//! its sandbox's addresses.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fairlead_cns::api::Endpoint;
use fairlead_cns::deletes::PendingDelete;
use fairlead_hns::DeleteOutcome;
use tokio::task::{JoinHandle, spawn_blocking};

use super::error::TaskError;

/// After this, a deletion is reported. It is still waited for, since no call can be cancelled.
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);

/// The deletions under way, by container. Each has a thread, so that none waits for another.
#[derive(Default)]
pub(super) struct Orphans(BTreeMap<String, Deletion>);

struct Deletion {
    since: Instant,
    task: JoinHandle<Result<(), TaskError>>,
}

impl Orphans {
    /// Returns whether the endpoints in the container's record are gone. If not, it starts their deletion and
    /// does not wait for it.
    pub async fn clear(&mut self, container: &str, record: Option<Endpoint>) -> Result<bool, TaskError> {
        let Some(record) = record.filter(|record| endpoint_ids(record).next().is_some()) else {
            return Ok(true);
        };
        let outcome = match self.0.get_mut(container) {
            None => Ok(false),
            Some(Deletion { task, .. }) if task.is_finished() => task
                .await
                .unwrap_or_else(|error| Err(error.into()))
                .map(|()| true),
            Some(Deletion { since, .. }) if since.elapsed() < DELETE_TIMEOUT => return Ok(false),
            Some(_) => return Err(TaskError::DeleteTimeout(container.into())),
        };
        self.0.remove(container);
        if !matches!(outcome, Ok(true)) {
            let sandbox = container.to_owned();
            let task = spawn_blocking(move || delete(&sandbox, &record));
            self.0.insert(
                container.into(),
                Deletion {
                    since: Instant::now(),
                    task,
                },
            );
        }
        outcome
    }

    /// Forgets the deletions that nobody will ask about again.
    pub fn keep_only(&mut self, pending: &[PendingDelete]) {
        self.0.retain(|container, _| {
            pending
                .iter()
                .any(|delete| delete.sandbox.container == *container)
        });
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }
}

fn endpoint_ids(record: &Endpoint) -> impl Iterator<Item = &str> {
    record
        .interfaces
        .values()
        .map(|interface| &*interface.hns_endpoint_id)
        .filter(|id| !id.is_empty())
}

fn delete(sandbox: &str, record: &Endpoint) -> Result<(), TaskError> {
    for endpoint in endpoint_ids(record) {
        match fairlead_hns::delete_orphan(endpoint, &record.addresses()) {
            Ok(DeleteOutcome::Deleted) => {
                tracing::info!(sandbox, endpoint, "deleted the endpoint of an ended sandbox")
            }
            Ok(DeleteOutcome::NotFound) => {}
            Ok(DeleteOutcome::NotOwned) => {
                tracing::warn!(
                    sandbox,
                    endpoint,
                    "the recorded endpoint is not this sandbox's, so it stays"
                );
            }
            Err(error) => {
                return Err(TaskError::DeleteEndpoint {
                    endpoint: endpoint.into(),
                    sandbox: sandbox.into(),
                    error: error.into(),
                });
            }
        }
    }
    Ok(())
}
