//! The HNS endpoints of sandboxes that ended while the API was away. The stateless plugin could not look
//! them up, and each would withhold its address for ever.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fairlead_cns::api::Endpoint;
use fairlead_cns::deletes::PendingDelete;
use fairlead_hns::DeleteOutcome;
use tokio::task::{JoinHandle, spawn_blocking};

/// After this, a deletion is reported. It is still waited for, since no call can be cancelled.
const OVERDUE: Duration = Duration::from_secs(30);

/// The deletions under way, by container. Each has a thread, so that none waits for another.
#[derive(Default)]
pub(super) struct Orphans(BTreeMap<String, Deletion>);

struct Deletion {
    since: Instant,
    task: JoinHandle<Result<(), String>>,
}

impl Orphans {
    /// Whether the endpoints in the container's record are dealt with. If not, that is begun, and is never
    /// waited for here.
    pub async fn clear(&mut self, container: &str, record: Option<Endpoint>) -> Result<bool, String> {
        let Some(record) = record.filter(|record| endpoint_ids(record).next().is_some()) else {
            return Ok(true);
        };
        let outcome = match self.0.get_mut(container) {
            None => Ok(false),
            Some(Deletion { task, .. }) if task.is_finished() => task
                .await
                .unwrap_or_else(|error| Err(error.to_string()))
                .map(|()| true),
            Some(Deletion { since, .. }) if since.elapsed() < OVERDUE => return Ok(false),
            Some(_) => return Err(format!("HNS does not answer about the endpoint of {container}")),
        };
        self.0.remove(container);
        if outcome != Ok(true) {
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
        self.0
            .retain(|container, _| pending.iter().any(|note| note.sandbox.container == *container));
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

fn delete(sandbox: &str, record: &Endpoint) -> Result<(), String> {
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
                return Err(format!(
                    "cannot delete the endpoint {endpoint} of {sandbox}: {error}"
                ));
            }
        }
    }
    Ok(())
}
