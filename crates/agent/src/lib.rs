//! The agent's wiring: it connects one source to the roles, and starts each as a task of its own.
//!
//! No role removes anything when the agent stops: rules outlive the process.

mod config;
mod dispatcher;
mod inputs;
mod query;
mod roles;
pub mod uninstall;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

pub use fairlead_cni::{CniConfig, CniInstall};
pub use fairlead_ipam_controller::{IpamConfig, PoolSource};
use fairlead_k8s::cluster::ClusterError;
pub use fairlead_policy_controller::PolicyConfig;
pub use fairlead_runtime::Role;
use fairlead_runtime::metrics::Metrics;
use fairlead_runtime::state::StateDir;
use fairlead_runtime::status::Status;
use fairlead_runtime::{http, http_server, lock, shutdown, status_file};
pub use fairlead_snat::controller::SnatConfig;
use tokio::task::JoinSet;

pub use self::config::{Config, Source};
use self::inputs::Inputs;
pub use self::query::read_flows;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the {role} role {reason}")]
    Unsupported { role: Role, reason: &'static str },
    #[error("cannot listen on {address}")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("cannot listen on the status socket")]
    StatusSocket(#[source] io::Error),
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
    #[error(transparent)]
    Lock(#[from] fairlead_runtime::Error),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("a task that should run for ever ended: it returned")]
    TaskReturned,
    #[error("a task that should run for ever ended: {0}")]
    TaskFailed(tokio::task::JoinError),
}

/// Runs until a signal asks it to stop.
pub async fn run(config: Config) -> Result<(), Error> {
    config.check_platform()?;
    let shutdown = shutdown::signal().map_err(Error::Signals)?;
    // The lock must outlast this function, since the roles save their state as they are dropped.
    let lock: &'static _ = Box::leak(Box::new(lock::acquire(&config.state_dir)?));
    status_file::expire(&config.state_dir);
    let metrics = Arc::new(Metrics::default());
    let status = Status::new(&config.roles, &metrics);
    let state = StateDir::new(
        &config.state_dir,
        &config.node,
        &config.cni.socket,
        status.clone(),
        &metrics,
    );
    // At boot, the address to listen on or the kubeconfig may come later than we do, and saved rules
    // must not wait for them. With nothing saved, their absence is more likely a mistake.
    let retry = state.has_saved_state();

    let mut tasks = JoinSet::new();
    #[cfg(target_os = "linux")]
    if let Some(socket) = &lock.socket {
        let server = fairlead_runtime::status_socket::serve(socket, config.node.clone(), status.clone());
        tasks.spawn(server.map_err(Error::StatusSocket)?);
    }
    if let Some(address) = config.listen {
        let listener = match http_server::bind(address) {
            Err(source) if !retry => return Err(Error::Listen { address, source }),
            bound => bound,
        };
        tasks.spawn(http::serve(address, listener, status.clone(), metrics.clone()));
    }
    let mut inputs = Inputs::open(&config, retry).await?;
    roles::start(&config, &state, &status, &metrics, &mut inputs, &mut tasks);
    tasks.spawn(status_file::publish(lock, config.node.clone(), status.clone()));
    inputs.start_source(status, &metrics, &mut tasks);
    let roles = config
        .roles
        .iter()
        .map(Role::to_string)
        .collect::<Vec<_>>()
        .join(",");
    tracing::info!(
        node = config.node,
        roles,
        version = env!("CARGO_PKG_VERSION"),
        "started"
    );

    tokio::select! {
        signal = shutdown => {
            tracing::info!(signal, "stopping; the rules stay in force");
            Ok(())
        }
        // Exiting gets us restarted; carrying on without a role would look healthy and do nothing.
        Some(ended) = tasks.join_next() => {
            Err(ended.err().map_or(Error::TaskReturned, Error::TaskFailed))
        }
    }
}
