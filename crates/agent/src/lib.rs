//! The agent: loops, retries, saved state, status and metrics.
//!
//! One source feeds every role, and each role runs as a task of its own. No role removes anything
//! when the agent stops: rules outlive the process.

mod beat;
#[cfg(target_os = "linux")]
mod cni;
mod config;
mod connections;
mod http;
mod http_server;
mod inputs;
mod ipam;
mod lock;
mod metrics;
mod npm;
pub mod overview;
mod policy;
mod sandbox_pod;
mod shutdown;
mod snat;
mod source_status;
mod stale_marker;
mod state;
mod status;
mod status_file;
#[cfg(target_os = "linux")]
mod status_socket;
#[cfg(target_os = "linux")]
mod survey;
mod taint;
pub mod uninstall;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fairlead_source::cluster::ClusterError;
use tokio::task::JoinSet;

pub use self::config::{CniConfig, CniInstall, Config, Role, Source};
use self::inputs::Inputs;
pub use self::ipam::{IpamConfig, PoolSource, preflight as ipam_preflight};
use self::metrics::Metrics;
pub use self::policy::PolicyConfig;
pub use self::snat::SnatConfig;
use self::state::StateDir;
use self::status::{RoleStatus, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the {role} role {reason}")]
    Unsupported { role: Role, reason: &'static str },
    #[error("cannot use the state folder {path}")]
    StateDir { path: PathBuf, source: io::Error },
    #[error("another fairlead agent is running: it holds the lock on {0}")]
    AlreadyRunning(PathBuf),
    #[error("cannot listen on {address}")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("cannot listen on the status socket")]
    StatusSocket(#[source] io::Error),
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("a task that should run for ever ended: {0}")]
    TaskEnded(String),
}

/// What every role is given.
struct RoleContext {
    node: String,
    state: StateDir,
    status: RoleStatus,
    metrics: Arc<Metrics>,
}

/// Runs until a signal asks it to stop.
pub async fn run(config: Config) -> Result<(), Error> {
    config.roles.iter().try_for_each(|role| role.check_platform())?;
    let shutdown = shutdown::signal().map_err(Error::Signals)?;
    // The lock must outlast this function, since the roles save their state as they are dropped.
    let lock: &'static _ = Box::leak(Box::new(lock::acquire(&config.state_dir)?));
    status_file::expire(&config.state_dir);
    let metrics = Arc::new(Metrics::default());
    let status = Status::new(&config.roles, &metrics);
    let state = StateDir::new(&config.state_dir, &config.node, &config.cni.socket, status.clone(), &metrics);
    // At boot, the address to listen on or the kubeconfig may come later than we do, and saved rules
    // must not wait for them. With nothing saved, their absence is more likely a mistake.
    let patient = state.has_saved_state();
    let context = |role| RoleContext {
        node: config.node.clone(),
        state: state.clone(),
        status: status.role(role),
        metrics: metrics.clone(),
    };

    let mut tasks = JoinSet::new();
    #[cfg(target_os = "linux")]
    if let Some(socket) = &lock.socket {
        let server = status_socket::serve(socket, config.node.clone(), status.clone());
        tasks.spawn(server.map_err(Error::StatusSocket)?);
    }
    if let Some(address) = config.listen {
        let listener = match http_server::bind(address) {
            Err(source) if !patient => return Err(Error::Listen { address, source }),
            bound => bound,
        };
        tasks.spawn(http::serve(address, listener, status.clone(), metrics.clone()));
    }
    let mut inputs = Inputs::open(&config, patient).await?;
    if config.roles.contains(&Role::Snat) {
        tasks.spawn(snat::run(config.snat.clone(), context(Role::Snat), inputs.for_snat()));
    }
    let policy = (config.roles.contains(&Role::Policy))
        .then(|| policy::spawn(&config.policy, context(Role::Policy), &mut inputs, &mut tasks));
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables, reason = "the CNI plugin is for Linux"))]
    let ipam = config.roles.contains(&Role::Ipam).then(|| {
        ipam::spawn(
            &config.ipam,
            context(Role::Ipam),
            inputs.for_ipam(&config.ipam),
            policy.clone(),
            &mut tasks,
        )
    });
    #[cfg(target_os = "linux")]
    if let Some(role) = [Role::Policy, Role::Ipam].into_iter().find(|role| config.roles.contains(role)) {
        cni::spawn(&config.cni, context(role), policy.clone(), ipam, &mut tasks);
    }
    if let Some(policy) = policy {
        if cfg!(target_os = "linux") {
            npm::spawn(&config.policy, policy.clone(), &metrics, &mut tasks);
        }
        if let Some(key) = &config.policy.remove_taint {
            tasks.spawn(taint::run(key.clone(), context(Role::Policy), policy.clone()));
        }
    }
    tasks.spawn(status_file::publish(lock, config.node.clone(), status.clone()));
    inputs.spawn(status, &metrics, &mut tasks);
    let roles = config.roles.iter().map(Role::to_string).collect::<Vec<_>>().join(",");
    tracing::info!(node = config.node, roles, version = env!("CARGO_PKG_VERSION"), "started");

    tokio::select! {
        signal = shutdown => {
            tracing::info!(signal, "stopping; the rules stay in force");
            Ok(())
        }
        // Exiting gets us restarted; carrying on without a role would look healthy and do nothing.
        Some(ended) = tasks.join_next() => {
            Err(Error::TaskEnded(ended.err().map_or_else(|| "it returned".into(), |error| error.to_string())))
        }
    }
}

fn failed(verb: &str, path: &Path, error: io::Error) -> String {
    format!("cannot {verb} {}: {error}", path.display())
}

/// Not `spawn_blocking`, for which the agent's exit would wait. `None` if the work could not be done.
async fn on_own_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, result) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || _ = done.send(work()));
    thread.inspect_err(|error| tracing::error!(name, %error, "cannot start a thread")).ok()?;
    result.await.ok()
}
