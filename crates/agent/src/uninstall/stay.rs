//! `uninstall --stay`, for a DaemonSet, whose pods may not exit and have no shell to wait in.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};

use super::{Options, Outcome, run};
use crate::Error;
use fairlead_runtime::{http, http_server, shutdown};

const RETRY: Duration = Duration::from_secs(2);

/// Tries until the node is clean, and then only waits for a signal: what a later agent writes is safe.
/// Returns all that was removed, with the last attempt's error.
pub async fn stay(options: Options, listen: Option<SocketAddr>) -> Result<Outcome, Error> {
    let shutdown = shutdown::signal().map_err(Error::Signals)?;
    let unfinished = Outcome {
        error: Some("the first attempt has not ended".into()),
        ..Outcome::default()
    };
    let (progress, mut tasks) = (watch::Sender::new(unfinished), JoinSet::new());
    if let Some(address) = listen {
        // The agent that is being replaced may still have the port.
        let (bound, progress) = (http_server::bind(address), progress.subscribe());
        tasks.spawn(http::serve_routes(
            address,
            bound,
            http::probes(move || readiness(&progress.borrow())),
        ));
    }
    let work = async {
        while !attempt(options.clone(), &progress).await? {
            tokio::time::sleep(RETRY).await;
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
async fn attempt(options: Options, progress: &watch::Sender<Outcome>) -> Result<bool, Error> {
    let Outcome { removed, left, error } = spawn_blocking(move || run(&options))
        .await
        .map_err(|error| Error::TaskEnded(error.to_string()))?;
    removed.iter().for_each(|what| tracing::info!(what, "removed"));
    match &error {
        None => left.iter().for_each(|what| tracing::info!(what, "left")),
        Some(_) if error == progress.borrow().error => {}
        Some(error) => tracing::warn!(error, "cannot uninstall yet; will retry"),
    }
    let is_clean = error.is_none();
    progress.send_modify(|total| {
        total.removed.extend(removed);
        (total.left, total.error) = (left, error);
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
