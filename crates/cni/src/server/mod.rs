//! The agent's side of the CNI plugin: it binds each new sandbox's addresses to its pod, and answers
//! once the rules for them are in force.

mod bindings;
mod desk;
mod folders;
mod handler;
mod host;
mod install;
mod metrics;
mod saved;
mod socket;
mod store;
mod uninstall;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::missed::MissedDels;
use crate::wire::NetnsFile;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::desk::Desk;
pub use self::desk::IpamHandler;
use self::handler::Handler;
use self::install::{Gates, Installer};
use self::metrics::CniMetrics;
pub use self::saved::FILE as STATE_FILE;
use self::store::Store;
pub use self::uninstall::uninstall;
use crate::CniConfig;
use fairlead_runtime::RoleContext;
use fairlead_runtime::status::PartStatus;
use fairlead_sandbox::policy::PolicyClient;

/// Call it before the source starts, so that no plan is ever drawn without the saved bindings.
pub fn spawn(
    config: &CniConfig,
    context: RoleContext,
    policy: Option<PolicyClient>,
    ipam: Option<Arc<dyn IpamHandler>>,
    tasks: &mut JoinSet<()>,
) {
    let (metrics, serving) = (
        Arc::new(CniMetrics::new(&context.metrics)),
        watch::Sender::new(false),
    );
    if let Some(install) = &config.install {
        let gates = Gates {
            serving: serving.subscribe(),
            policy: policy.clone(),
        };
        let status = PartStatus::new(&context.status, "cni install");
        tasks.spawn(Installer::new(install, &config.socket, gates, status, &context.metrics).run());
    }
    let policy = policy.map(|policy| {
        let missed = MissedDels::beside(&config.socket);
        let store = Arc::new(Store::open(
            &context.state,
            policy.clone(),
            missed,
            metrics.clone(),
        ));
        tasks.spawn(store.clone().keep_saved());
        tasks.spawn(store.clone().keep_pods_current());
        tasks.spawn(store.clone().keep_swept(serving.subscribe()));
        Handler {
            node: context.node,
            store,
            policy,
            metrics: metrics.clone(),
        }
    });
    // Otherwise nothing says that anyone calls.
    let is_called = config.install.is_some() || ipam.as_ref().is_some_and(|ipam| !ipam.is_from_azure());
    let status = is_called.then(|| PartStatus::new(&context.status, "cni socket"));
    tasks.spawn(socket::serve(
        config.socket.clone(),
        Arc::new(Desk {
            policy,
            ipam,
            metrics,
        }),
        serving,
        status,
    ));
}

/// Whether the node proves that the sandbox which had these is gone.
pub fn is_gone(links: BTreeSet<u32>, netns: Option<NetnsFile>) -> bool {
    bindings::Traces { links, netns }.prove_gone(&host::Host::new())
}
