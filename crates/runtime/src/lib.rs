//! What every role needs of its process: state files, readiness, metrics, HTTP and timers.

#[cfg(windows)]
pub mod administrators;
pub mod backoff;
pub mod connections;
pub mod http;
pub mod http_server;
pub mod lock;
pub mod metrics;
pub mod overview;
pub mod query_port;
mod role;
pub mod shutdown;
pub mod source_health;
mod source_status;
pub mod stale_marker;
pub mod state;
pub mod status;
pub mod status_file;
#[cfg(target_os = "linux")]
pub mod status_socket;
pub mod ticker;
pub mod uninstall;

use std::io;
use std::path::PathBuf;

pub use self::role::{Role, RoleContext};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the state directory {path}")]
    StateDir { path: PathBuf, source: io::Error },
    #[error("another fairlead agent is running: it holds the lock on {0}")]
    AlreadyRunning(PathBuf),
}

/// Unlike `spawn_blocking`, this does not delay the agent's exit. It returns `None` if the thread fails.
pub async fn run_on_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, result) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new()
        .name(name.into())
        .spawn(move || _ = done.send(work()));
    thread
        .inspect_err(|error| tracing::error!(name, %error, "cannot start a thread"))
        .ok()?;
    result.await.ok()
}
