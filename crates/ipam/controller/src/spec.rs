//! Asking Azure for more addresses or fewer, through the NodeNetworkConfig's `spec`.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Service;
use super::books::Books;
use super::metrics::Operation;
use super::view::View;

/// A burst of pods costs few writes.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_RETRY: Duration = Duration::from_secs(15);
const API_TIMEOUT: Duration = Duration::from_secs(15);
/// A write that the watch has not shown by then is made again.
const ECHO_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn keep_written(service: &Service, mut view: watch::Receiver<View>) {
    let Some(cluster) = &service.cluster else {
        return std::future::pending().await;
    };
    let mut pause = WRITE_INTERVAL;
    loop {
        service.keeper.wait_for(is_behind).await;
        let Ok(uid) = view
            .wait_for(|view| view.config_uid.is_some())
            .await
            .map(|view| view.config_uid.clone())
        else {
            return;
        };
        let books = service.keeper.books();
        let Some(wanted) = books.wanted.as_ref().filter(|_| is_behind(&books)) else {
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
            Ok(written) => written.map_err(|error| error.to_string()),
            Err(_) => Err("the API server did not take the NodeNetworkConfig's spec in time".into()),
        };
        service
            .metrics
            .outcome(Operation::Spec, written.as_ref().map(drop));
        pause = if written.is_ok() {
            WRITE_INTERVAL
        } else {
            (pause * 2).min(MAX_RETRY)
        };
        sleep(pause).await;
        if written.is_ok() {
            tracing::info!(
                requested = wanted.requested,
                giving_back = wanted.not_in_use.len(),
                "asked Azure"
            );
            let moved_on = |now: &Books| {
                now.wanted != books.wanted || now.pool.pool_config() != books.pool.pool_config()
            };
            _ = timeout(ECHO_TIMEOUT, service.keeper.wait_for(moved_on)).await;
        }
    }
}

fn is_behind(books: &Books) -> bool {
    let stored = books
        .pool
        .pool_config()
        .and_then(|supply| supply.scaling.as_ref());
    books
        .wanted
        .as_ref()
        .zip(stored)
        .is_some_and(|(wanted, stored)| *wanted != stored.spec)
}
