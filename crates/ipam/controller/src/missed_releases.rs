//! Applies the releases that plugins left as files while the agent was down.

use std::time::Duration;

use fairlead_cns::deletes::{AsyncDeletes, PendingDelete};

use super::Service;
use super::error::TaskError;
use super::metrics::{Operation, ReleaseReason};
use super::orphans::Orphans;

const LISTING_INTERVAL: Duration = Duration::from_secs(1);

/// Each file is removed only once its release is on disk.
pub(super) async fn replay(service: &Service, deletes: Option<&AsyncDeletes>) {
    let mut orphans = Orphans::default();
    loop {
        if let Some(deletes) = deletes {
            let outcome = release_deletes(service, deletes, &mut orphans).await;
            // A deletion under way has neither worked nor failed.
            if outcome.is_err() || orphans.is_idle() {
                service.metrics.outcome(Operation::AsyncDelete, outcome);
            }
        }
        #[cfg(target_os = "linux")]
        {
            let missed = fairlead_cni::missed::MissedDels::of_leases(&service.config.cni_socket);
            for attachment in missed.list() {
                if service
                    .release(super::plugin::sandbox_of(&attachment), ReleaseReason::Missed)
                    .await
                    .is_ok()
                {
                    missed.forget(&attachment);
                }
            }
        }
        fairlead_runtime::ticker::wait(LISTING_INTERVAL).await;
    }
}

/// A delete that fails holds up no other. The first error is returned.
async fn release_deletes(
    service: &Service,
    deletes: &AsyncDeletes,
    orphans: &mut Orphans,
) -> Result<(), TaskError> {
    let failed = |error| TaskError::AsyncDeletes {
        path: service.config.cns.async_delete_path.clone(),
        error,
    };
    let pending = deletes.list().map_err(failed)?;
    orphans.keep_only(&pending);
    let mut outcome = Ok(());
    for delete in &pending {
        outcome = outcome.and(match release_one(service, delete, orphans).await {
            Ok(true) => deletes.forget(delete).map_err(failed),
            other => other.map(drop),
        });
    }
    outcome
}

/// Returns whether it is done. The endpoint goes first, since the release drops the record that names it.
async fn release_one(
    service: &Service,
    delete: &PendingDelete,
    orphans: &mut Orphans,
) -> Result<bool, TaskError> {
    let container = &delete.sandbox.container;
    let record = service
        .store
        .state()
        .endpoints
        .as_ref()
        .and_then(|records| records.get(container));
    if !orphans.clear(container, record).await? {
        return Ok(false);
    }
    service
        .release(delete.sandbox.clone(), ReleaseReason::Missed)
        .await?;
    Ok(true)
}
