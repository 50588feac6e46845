//! `uninstall --stay`, for a DaemonSet, whose pods may not exit and have no shell to wait in.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};

use super::{Error, Options, Outcome};
use crate::backoff::Backoff;
use crate::{http, http_server, shutdown};

const MIN_RETRY: Duration = Duration::from_millis(500);
const MAX_RETRY: Duration = Duration::from_secs(2);

type Uninstall = fn(&Options) -> Outcome;

/// Tries until the node is clean, and then only waits for a signal, so that what a later agent writes is safe.
/// Returns all that was removed, with the last attempt's error.
pub async fn stay(run: Uninstall, options: Options, listen: Option<SocketAddr>) -> Result<Outcome, Error> {
    let shutdown = shutdown::signal().map_err(Error::Signals)?;
    let unfinished = Outcome {
        error: Some("the first attempt has not ended".into()),
        ..Outcome::default()
    };
    let progress = watch::Sender::new(unfinished);
    let mut tasks = JoinSet::new();
    if let Some(address) = listen {
        // The agent that is being replaced may still have the port.
        let bound = http_server::bind(address);
        let progress = progress.subscribe();
        tasks.spawn(http::serve_routes(
            address,
            bound,
            http::probes(move || readiness(&progress.borrow())),
        ));
    }
    let work = async {
        let mut backoff = Backoff::new(MIN_RETRY, MAX_RETRY);
        while !attempt(run, options.clone(), &progress).await? {
            tokio::time::sleep(backoff.next_delay()).await;
        }
        tracing::info!("the node is clean; waiting to be stopped");
        std::future::pending::<Result<(), Error>>().await
    };
    tokio::select! {
        signal = shutdown => tracing::info!(signal, "stopping"),
        ended = work => ended?,
    }
    Ok(progress.send_replace(Outcome::default()))
}

/// Returns whether the node is now clean.
async fn attempt(run: Uninstall, options: Options, progress: &watch::Sender<Outcome>) -> Result<bool, Error> {
    let Outcome { removed, left, error } = spawn_blocking(move || run(&options)).await?;
    for what in &removed {
        tracing::info!(what, "removed");
    }
    match &error {
        None => {
            for what in &left {
                tracing::info!(what, "left");
            }
        }
        Some(_) if error == progress.borrow().error => {}
        Some(error) => tracing::warn!(error, "cannot uninstall yet; will retry"),
    }
    let is_clean = error.is_none();
    progress.send_modify(|total| {
        total.removed.extend(removed);
        total.left = left;
        total.error = error;
    });
    Ok(is_clean)
}

fn readiness(outcome: &Outcome) -> (bool, String) {
    let left: String = outcome.left.iter().map(|what| format!("left {what}\n")).collect();
    match &outcome.error {
        Some(error) => (false, format!("uninstall: {error}\n")),
        None => (true, format!("uninstall: the node is clean\n{left}")),
    }
}
