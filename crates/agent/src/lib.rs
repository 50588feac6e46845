//! The agent's wiring: it connects one source to the roles, and starts each as a task of its own.
//!
//! No role removes anything when the agent stops: rules outlive the process.

mod config;
mod inputs;
pub mod uninstall;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

pub use fairlead_cni::{CniConfig, CniInstall};
pub use fairlead_ipam_controller::{IpamConfig, PoolSource};
use fairlead_k8s::cluster::ClusterError;
use fairlead_policy_controller::Controller;
pub use fairlead_policy_controller::PolicyConfig;
pub use fairlead_runtime::Role;
use fairlead_runtime::metrics::Metrics;
use fairlead_runtime::state::StateDir;
use fairlead_runtime::status::Status;
use fairlead_runtime::{RoleContext, http, http_server, lock, shutdown, status_file};
use fairlead_sandbox::policy::PolicyClient;
pub use fairlead_snat::controller::SnatConfig;
use tokio::task::JoinSet;

pub use self::config::{Config, Source};
use self::inputs::Inputs;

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
    #[error("a task that should run for ever ended: {0}")]
    TaskEnded(String),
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
        let server = fairlead_runtime::status_socket::serve(socket, config.node.clone(), status.clone());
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
        tasks.spawn(fairlead_snat::controller::run(
            config.snat.clone(),
            context(Role::Snat),
            inputs.for_snat(),
        ));
    }
    let (policy_client, policy) = (config.roles.contains(&Role::Policy))
        .then(|| {
            let controller = Controller::restore(&config.policy, context(Role::Policy));
            let (client, feed) = PolicyClient::new(
                inputs.local_pods(),
                inputs.late_cluster(),
                controller.state(),
                status.role(Role::Policy),
            );
            (client, (controller, feed))
        })
        .unzip();
    #[cfg_attr(
        not(target_os = "linux"),
        allow(unused_variables, reason = "the CNI plugin is for Linux")
    )]
    let ipam = config.roles.contains(&Role::Ipam).then(|| {
        let inputs = inputs.for_ipam(&config.ipam);
        fairlead_ipam_controller::spawn(
            &config.ipam,
            context(Role::Ipam),
            inputs,
            policy_client.clone(),
            &mut tasks,
        )
    });
    #[cfg(target_os = "linux")]
    if let Some(role) = [Role::Policy, Role::Ipam]
        .into_iter()
        .find(|role| config.roles.contains(role))
    {
        fairlead_cni::server::spawn(
            &config.cni,
            context(role),
            policy_client,
            ipam.map(|ipam| ipam as _),
            &mut tasks,
        );
    }
    if let Some((controller, sandboxes)) = policy {
        let npm = fairlead_npm_migration::Inputs {
            local_pods: inputs.local_pods(),
            policy: controller.state(),
        };
        let check_interval = config.policy.npm_grace.map(|_| config.policy.resync);
        let npm_evidence = fairlead_npm_migration::spawn(npm, check_interval, &metrics, &mut tasks);
        let (changes, remote_pods_wanted) = inputs.for_policy(controller.has_checkpoint());
        let cluster = inputs.late_cluster();
        let inputs = fairlead_policy_controller::Inputs {
            changes,
            remote_pods_wanted,
            cluster,
            sandboxes,
            npm_evidence,
        };
        let dataplane = controller.spawn(inputs, &mut tasks);
        match fairlead_hns::system() {
            Some(hcn) => tasks.spawn(fairlead_hns::backend::run(hcn, dataplane)),
            None => tasks.spawn(fairlead_nft::backend::run(dataplane)),
        };
    }
    tasks.spawn(status_file::publish(lock, config.node.clone(), status.clone()));
    inputs.spawn(status, &metrics, &mut tasks);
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
            Err(Error::TaskEnded(ended.err().map_or_else(|| "it returned".into(), |error| error.to_string())))
        }
    }
}
