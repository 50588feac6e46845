//! The ipam role. It allocates pod IP addresses, to Azure's plugins over CNS's API and to ours over its socket.
//!
//! Every change goes through the [`Store`], which has it on disk before anyone hears of it. If the write fails,
//! a request is refused, while a release is acknowledged so that pods can end, and is reclaimed later.
//! The role keeps only allocations. Each owner's pod, links and liveness are in the record of sandboxes.

mod api;
mod azure_state;
mod checkpoint;
mod error;
mod gc;
mod handover;
mod host;
mod inputs;
mod metrics;
mod missed_releases;
mod nnc_spec;
mod orphans;
#[cfg(target_os = "linux")]
mod plugin;
pub mod preflight;
mod role;
mod service;
mod state;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fairlead_ipam_pool::Pool;
use fairlead_model::lease;
use fairlead_runtime::RoleContext;
use fairlead_runtime::state::{StateFile, boot_id, is_another_boot};
use fairlead_runtime::uninstall::{Options, Outcome};
use fairlead_sandbox::{PolicyClient, Sandbox, Sandboxes};
use tokio::task::JoinSet;

pub use self::checkpoint::FILE as STATE_FILE;
use self::checkpoint::{SavedAllocations, VERSION};
use self::metrics::{IpamMetrics, ReleaseReason};
pub use self::service::Service;
use self::state::IpamState;
use self::store::Store;

#[derive(Clone, Debug)]
pub struct IpamConfig {
    pub pool: PoolSource,
    /// CNS's API listens here.
    pub listen: Option<SocketAddr>,
    /// Without a wireserver, addresses are usable at once.
    pub wireserver: Option<String>,
    pub cns: fairlead_cns::config::Config,
    pub endpoints_file: PathBuf,
    pub vnet_file: PathBuf,
    /// A sandbox must be missing from the scans for this long before it loses its addresses.
    pub grace: Duration,
    /// Pods in these namespaces get addresses even if they cannot be protected first.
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
    pub cluster: Option<fairlead_k8s::cluster::DeferredClient>,
}

impl IpamConfig {
    pub fn is_from_azure(&self) -> bool {
        self.pool == PoolSource::NetworkConfig
    }
}

/// The role with its checkpoint loaded, before it starts.
pub struct Restored {
    config: IpamConfig,
    context: RoleContext,
    metrics: IpamMetrics,
    file: StateFile<SavedAllocations>,
    pool: Pool,
    sandboxes: BTreeMap<lease::Sandbox, Sandbox>,
}

impl Restored {
    pub fn load(config: &IpamConfig, context: RoleContext) -> Self {
        let metrics = IpamMetrics::new(&context);
        let (file, saved) = context.state.open::<SavedAllocations>(STATE_FILE, VERSION);
        let has_rebooted = saved
            .as_ref()
            .is_some_and(|saved| is_another_boot(&saved.boot_id, &boot_id()));
        let (allocations, nc_versions, mut sandboxes) =
            saved.map(SavedAllocations::into_parts).unwrap_or_default();
        let mut pool = Pool::new(allocations, nc_versions, config.wireserver.is_some());
        if has_rebooted {
            metrics.released(ReleaseReason::Reboot, &pool.release_where(|_| true));
            sandboxes.clear();
        }
        Self {
            config: config.clone(),
            context,
            metrics,
            file,
            pool,
            sandboxes,
        }
    }

    /// Returns the owners' sandboxes, from which the record of sandboxes is restored.
    pub fn sandboxes(&self) -> BTreeMap<lease::Sandbox, Sandbox> {
        self.sandboxes.clone()
    }

    pub fn spawn(
        self,
        inputs: IpamInputs,
        sandboxes: Sandboxes,
        policy: Option<PolicyClient>,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Service> {
        let Self {
            config,
            context,
            metrics,
            file,
            pool,
            ..
        } = self;
        let state = IpamState::new(pool, sandboxes.clone(), inputs.cluster.is_some());
        let disk = store::Disk::new(file, boot_id(), config.endpoints_file.clone());
        let store = Store::spawn(state, disk, context.status.clone(), tasks);
        metrics::publish_pool(&context.metrics, store.clone(), config.is_from_azure());
        let view = inputs::spawn(
            &config,
            inputs.changes,
            sandboxes.local_pods(),
            store.clone(),
            metrics.clone(),
            tasks,
        );
        let status = context.status;
        let service = Arc::new(Service::new(
            config,
            context.node,
            store,
            inputs.cluster,
            policy,
            metrics,
            status.clone(),
        ));
        tasks.spawn(role::run(service.clone(), view, status));
        service
    }
}

/// Reports what uninstalling leaves for Azure CNS, if this role has run on the node.
pub fn uninstall(options: &Options, outcome: &mut Outcome) {
    if options.state_dir.join(STATE_FILE).exists() {
        let left = "any azure-endpoints.json, pending deletes and generated conflist, for Azure CNS; until it runs \
                    here, Azure's plugins can start no new pod";
        outcome.left.push(left.into());
    }
}
