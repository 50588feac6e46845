//! Asks Azure for more addresses or fewer, through the NodeNetworkConfig's `spec`.

use std::time::Duration;

use fairlead_runtime::backoff::Backoff;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Service;
use super::error::TaskError;
use super::inputs::NodeView;
use super::metrics::Operation;
use super::state::IpamState;

/// A burst of pods costs few writes.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_RETRY: Duration = Duration::from_secs(15);
const API_TIMEOUT: Duration = Duration::from_secs(15);
/// A write that the watch has not shown by then is made again.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn keep_written(service: &Service, mut view: watch::Receiver<NodeView>) {
    let Some(cluster) = &service.cluster else {
        return std::future::pending().await;
    };
    let mut backoff = Backoff::new(WRITE_INTERVAL * 2, MAX_RETRY);
    loop {
        service.store.wait_for(is_behind).await;
        let Ok(uid) = view
            .wait_for(|view| view.config_uid.is_some())
            .await
            .map(|view| view.config_uid.clone())
        else {
            return;
        };
        let state = service.store.state();
        let Some(wanted) = state.wanted.as_ref().filter(|_| is_behind(&state)) else {
            sleep(WRITE_INTERVAL).await;
            continue;
        };
        let written = match timeout(
            API_TIMEOUT,
            cluster
                .wait()
                .await
                .apply_spec(&service.node, wanted, uid.as_deref()),
        )
        .await
        {
            Ok(written) => written.map_err(|error| TaskError::Cluster(error.into())),
            Err(_) => Err(TaskError::SpecTimeout),
        };
        service
            .metrics
            .outcome(Operation::Spec, written.as_ref().map(drop));
        if written.is_err() {
            sleep(backoff.next_delay()).await;
        } else {
            backoff.reset();
            sleep(WRITE_INTERVAL).await;
            tracing::info!(
                requested = wanted.requested,
                giving_back = wanted.not_in_use.len(),
                "asked Azure"
            );
            let moved_on = |now: &IpamState| {
                now.wanted != state.wanted || now.pool.pool_config() != state.pool.pool_config()
            };
            _ = timeout(WATCH_TIMEOUT, service.store.wait_for(moved_on)).await;
        }
    }
}

fn is_behind(state: &IpamState) -> bool {
    let stored = state
        .pool
        .pool_config()
        .and_then(|pool_config| pool_config.scaling.as_ref());
    state
        .wanted
        .as_ref()
        .zip(stored)
        .is_some_and(|(wanted, stored)| *wanted != stored.spec)
}
