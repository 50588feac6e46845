//! The agent's end of the socket.

#[cfg_attr(windows, path = "socket/windows.rs")]
#[cfg_attr(not(windows), path = "socket/unix.rs")]
mod os;

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::connections::{Activity, Connections};
use fairlead_runtime::state::create_private_dir;
use fairlead_runtime::status::ReadinessCheck;
use fairlead_runtime::ticker;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::sleep;

use self::os::{Listener, Stream, hang_up};
use super::router::{RequestError, RequestRouter};
use crate::wire::{self, MAX_MESSAGE, PLUGIN_TIMEOUT, Reply};

/// This is more than the pods that a node can hold. If all are busy, further callers wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 256;
const MIN_RETRY: Duration = Duration::from_millis(250);
const MAX_RETRY: Duration = Duration::from_secs(1);

/// Listens at `path` whenever it can. The socket stays on exit, which tells STATUS that an agent has run.
pub(super) async fn serve(
    path: PathBuf,
    router: Arc<RequestRouter>,
    serving: watch::Sender<bool>,
    status: Option<ReadinessCheck>,
) {
    let mut last_problem = None;
    let mut backoff = Backoff::new(MIN_RETRY, MAX_RETRY);
    loop {
        let listener = bind(&path).await;
        let problem = listener
            .as_ref()
            .err()
            .map(|error| format!("{}: {error}", path.display()));
        if problem.is_some() && problem != last_problem {
            tracing::warn!(
                error = problem,
                "cannot listen for the CNI plugin; enforcement goes on"
            );
        }
        router.metrics.serving.set(i64::from(problem.is_none()));
        serving.send_replace(problem.is_none());
        if let Some(status) = &status {
            status.set(problem.clone());
        }
        last_problem = problem;
        match listener {
            Ok((listener, _lock)) => {
                backoff.reset();
                let is_in_place = listener.path_check();
                tokio::select! {
                    () = accept(listener, &router) => {}
                    () = lost(is_in_place) => tracing::warn!("the CNI socket was removed or replaced"),
                }
            }
            Err(_) => sleep(backoff.next_delay()).await,
        }
    }
}

/// Also returns the lock, which keeps another agent from taking the path.
async fn bind(path: &Path) -> io::Result<(Listener, File)> {
    path.parent().map_or(Ok(()), create_private_dir)?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true).write(true).truncate(false);
    let lock = options.open(path.with_added_extension("lock"))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another agent is listening there"),
        TryLockError::Error(error) => error,
    })?;
    Ok((Listener::bind(path).await?, lock))
}

async fn lost(is_in_place: impl Fn() -> bool) {
    while is_in_place() {
        ticker::wait(ticker::IDLE_PERIOD).await;
    }
}

async fn accept(mut listener: Listener, router: &Arc<RequestRouter>) {
    let mut connections = Connections::new(MAX_CONNECTIONS, PLUGIN_TIMEOUT);
    loop {
        match listener.accept().await {
            Ok(stream) => {
                connections
                    .spawn(|activity| handle_connection(stream, router.clone(), activity))
                    .await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a call from the CNI plugin");
                sleep(MAX_RETRY).await;
            }
        }
    }
}

async fn handle_connection(mut stream: Stream, router: Arc<RequestRouter>, activity: Activity) {
    let mut reader = BufReader::new((&mut stream).take(MAX_MESSAGE));
    let mut line = Vec::new();
    let Ok(1..) = reader.read_until(b'\n', &mut line).await else {
        return;
    };
    activity.set_busy();
    let result = match wire::decode(&line) {
        Ok(request) => router.answer(request, hang_up(&mut stream)).await,
        Err(error) => {
            tracing::warn!(%error, "cannot read a request from the CNI plugin");
            router.metrics.requests("unreadable", false).inc();
            Err(RequestError::Unreadable(error))
        }
    };
    activity.set_idle();
    let reply = result.unwrap_or_else(|error| Reply::Refused {
        reason: error.to_string(),
    });
    if let Ok(line) = wire::encode(&reply) {
        _ = stream.write_all(&line).await;
    }
}
