//! The ipam role: pod addresses, for Azure's plugins over CNS's API and for ours over its socket.
//!
//! Every change goes through the [`Keeper`], which has it on disk before anyone hears of it.

mod api;
mod books;
mod handover;
mod host;
mod keeper;
mod metrics;
mod orphans;
#[cfg(target_os = "linux")]
mod plugin;
pub mod preflight;
mod role;
mod saved;
mod service;
mod spec;
mod sweeper;
mod takeover;
mod view;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use self::books::Books;
use self::keeper::Keeper;
use self::metrics::{Ending, IpamMetrics};
pub use self::saved::FILE as STATE_FILE;
use self::saved::{SavedLeases, VERSION};
pub use self::service::Service;
use fairlead_runtime::RoleContext;
use fairlead_sandbox::policy::PolicyClient;

#[derive(Clone, Debug)]
pub struct IpamConfig {
    pub pool: PoolSource,
    /// For CNS's API.
    pub listen: Option<SocketAddr>,
    /// Without one, addresses are usable at once.
    pub wireserver: Option<String>,
    pub cns: fairlead_cns::config::Config,
    pub endpoints_file: PathBuf,
    pub vnet_file: PathBuf,
    /// How long a sandbox must show no sign of life before it loses its addresses.
    pub grace: Duration,
    /// Their pods get addresses even if they cannot be protected first.
    pub exempt_namespaces: BTreeSet<String>,
    pub cni_socket: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolSource {
    NetworkConfig,
    PodCidrs,
}

pub struct IpamInputs {
    pub changes: tokio::sync::mpsc::UnboundedReceiver<Vec<fairlead_model::Change>>,
    pub cluster: Option<fairlead_k8s::cluster::LateCluster>,
}

impl IpamConfig {
    pub fn is_from_azure(&self) -> bool {
        self.pool == PoolSource::NetworkConfig
    }
}

/// Call it before the source starts, so that no plan is ever drawn without the saved owners.
pub fn spawn(
    config: &IpamConfig,
    context: RoleContext,
    inputs: IpamInputs,
    policy: Option<PolicyClient>,
    tasks: &mut JoinSet<()>,
) -> Arc<Service> {
    let metrics = IpamMetrics::new(&context);
    let (file, saved) = context.state.open::<SavedLeases>(STATE_FILE, VERSION);
    let boot_id = fairlead_runtime::state::boot_id();
    let rebooted = saved
        .as_ref()
        .is_some_and(|saved| fairlead_runtime::state::is_another_boot(&saved.boot_id, &boot_id));
    let (allocations, nc_versions, notes) = saved.map(SavedLeases::into_parts).unwrap_or_default();
    let pool = fairlead_ipam_pool::Pool::new(allocations, nc_versions, config.wireserver.is_some());
    let mut books = Books::new(pool, notes, inputs.cluster.is_some());
    metrics.ended(Ending::Reboot, &books.release_where(|_, _| rebooted));

    let disk = keeper::Disk::new(file, boot_id, config.endpoints_file.clone());
    let keeper = Keeper::spawn(books, disk, policy.clone(), context.status.clone(), tasks);
    metrics::publish_pool(&context.metrics, keeper.clone(), config.is_from_azure());
    let view = view::spawn(config, inputs.changes, keeper.clone(), metrics.clone(), tasks);
    let service = Arc::new(Service::new(
        config.clone(),
        context.node,
        keeper,
        inputs.cluster,
        policy,
        metrics,
        context.status.clone(),
    ));
    tasks.spawn(role::run(service.clone(), view, context.status));
    service
}
