//! Frees the addresses whose release never came. It scans the node, and asks the record of sandboxes whether
//! an owner that the scan does not show is gone.
//!
//! An owner is freed as `gone` after two such answers in a row. If the record cannot tell, the owner is freed as
//! `abandoned` once no scan has shown it for the grace period and a fresh list of Pods does not account for it.
//! A scan that fails, or takes half the grace period, restarts that period.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fairlead_ipam_pool::{IpsInUse, LivenessCheck};
use fairlead_model::lease::Sandbox;
use fairlead_model::pod::Liveness;
use fairlead_sandbox::Sandboxes;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Service;
use super::error::{ScanError, TaskError};
use super::metrics::{Operation, ReleaseReason};
use super::state::IpamState;

const SCAN_INTERVAL: Duration = Duration::from_secs(5);
/// However short the grace, an absence is seen several times before it counts.
const SCANS_IN_GRACE: u32 = 4;
const QUICK_SCAN_TIMEOUT: Duration = Duration::from_secs(1);

/// No scan is made meanwhile.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn run(service: &Service) {
    let grace = service.config.grace;
    loop {
        // While CNS serves, we hear of no release, and only a scan can end a binding.
        let is_wanted = |state: &IpamState| state.is_serving || state.sandboxes.has_bound_allocations();
        let was_serving = service.store.wait_for(is_wanted).await.is_serving;
        scan(service).await;
        if service.store.state().pool.has_abandoned(grace, Instant::now()) {
            service
                .metrics
                .outcome(Operation::Reclaim, reclaim(service).await);
        }
        tokio::select! {
            () = sleep(SCAN_INTERVAL.min(grace / SCANS_IN_GRACE)) => {}
            _ = service.store.wait_for(|state| state.is_serving), if !was_serving => {}
        }
    }
}

/// Scans for a request that would otherwise be refused. A scan that is already slow is not waited for.
pub(super) async fn scan_if_quick(service: &Service) {
    let since = service.scanning_since.borrow().unwrap_or_else(Instant::now);
    if let Some(time_left) = QUICK_SCAN_TIMEOUT.checked_sub(since.elapsed()) {
        _ = timeout(time_left, scan(service)).await;
    }
}

async fn scan(service: &Service) {
    let _one_at_a_time = service.scanning.lock().await;
    // An abandoned scan counts as running until another ends.
    service
        .scanning_since
        .send_modify(|since| _ = since.get_or_insert_with(Instant::now));
    let mut running = spawn_blocking(addresses_in_use);
    let ips_in_use = match timeout(service.config.grace / 2, &mut running).await {
        Ok(ips_in_use) => ips_in_use,
        Err(_) => {
            service.metrics.outcome(Operation::Scan, Err(ScanError::Slow));
            service.store.submit(|state| state.pool.forget_absences());
            // A call cannot be cancelled, so starting over would only pile up threads.
            running.await
        }
    };
    service.scanning_since.send_replace(None);
    let ips_in_use = ips_in_use.unwrap_or_else(|error| Err(error.into()));
    service
        .metrics
        .outcome(Operation::Scan, ips_in_use.as_ref().map(drop));
    let Ok(ips_in_use) = ips_in_use else {
        return service.store.submit(|state| state.pool.forget_absences());
    };
    let ended = service.store.change(|state| {
        state
            .sandboxes
            .record_links(state.pool.allocations().owners(), &ips_in_use);
        let ended = state
            .pool
            .observe(ips_in_use, &SandboxRecord(&state.sandboxes), Instant::now());
        state.clean_up(ended)
    });
    service
        .metrics
        .released(ReleaseReason::Gone, &ended.await.unwrap_or_default());
}

async fn reclaim(service: &Service) -> Result<(), TaskError> {
    // An owner that comes while the list is on its way is too new for that list to show it.
    let grace = service.config.grace;
    let now = Instant::now();
    let pods = match &service.cluster {
        Some(cluster) => {
            let listed = tokio::time::timeout(LIST_TIMEOUT, async {
                cluster.wait().await.local_pods(&service.node).await
            })
            .await;
            listed
                .map_err(|_| TaskError::ListTimeout)?
                .map_err(|error| TaskError::Cluster(error.into()))?
                .into()
        }
        None => service.store.state().pods.clone(),
    };
    let ended = service.store.change(move |state| {
        let ended = state.pool.reclaim_abandoned(&pods, grace, now);
        state.clean_up(ended)
    });
    service.metrics.released(ReleaseReason::Abandoned, &ended.await?);
    Ok(())
}

#[cfg(target_os = "linux")]
pub(super) fn addresses_in_use() -> Result<IpsInUse, ScanError> {
    Ok(fairlead_sandbox::scan::addresses_in_use()?)
}

/// HNS can lose an endpoint for a while and bring it back, so none is remembered as a link is.
#[cfg(not(target_os = "linux"))]
pub(super) fn addresses_in_use() -> Result<IpsInUse, ScanError> {
    let hcn = fairlead_hns::system().ok_or(ScanError::NoHns)?;
    let addresses = fairlead_hns::addresses_in_use(&*hcn).map_err(|error| ScanError::Hns(error.into()))?;
    Ok(addresses
        .into_iter()
        .map(|address| (address, Default::default()))
        .collect())
}

struct SandboxRecord<'a>(&'a Sandboxes);

impl LivenessCheck for SandboxRecord<'_> {
    fn liveness(&self, sandbox: &Sandbox) -> Liveness {
        self.0.liveness(sandbox)
    }

    fn links(&self, sandbox: &Sandbox) -> BTreeSet<u32> {
        self.0.allocated(sandbox).host.links
    }
}
