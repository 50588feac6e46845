//! The agent's side of the CNI plugin. It reports each ADD and DEL to the sandbox record, and answers an ADD
//! once the binding is in `bindings.json` and the pod's rules are in the dataplane.

mod files;
mod handler;
mod install;
mod metrics;
mod missed_calls;
mod removal;
mod router;
mod socket;
mod uninstall;
mod verification;

use std::sync::Arc;

use fairlead_runtime::RoleContext;
use fairlead_runtime::status::ReadinessCheck;
use fairlead_sandbox::{PolicyClient, Sandboxes};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::handler::Handler;
use self::install::{Installer, Preconditions};
use self::metrics::CniMetrics;
pub use self::removal::remove_conflist;
use self::router::RequestRouter;
pub use self::router::{IpamError, IpamHandler, IpamRequest};
pub use self::uninstall::uninstall;
use crate::CniConfig;
use crate::missed::MissedDels;
use crate::missed_adds::MissedAdds;

/// Returns the installer's readiness check, if there is an installer.
pub fn spawn(
    config: &CniConfig,
    context: RoleContext,
    sandboxes: Sandboxes,
    policy: Option<PolicyClient>,
    ipam: Option<Arc<dyn IpamHandler>>,
    tasks: &mut JoinSet<()>,
) -> Option<ReadinessCheck> {
    let metrics = Arc::new(CniMetrics::new(&context.metrics));
    let serving = watch::Sender::new(false);
    let install_check = config.install.as_ref().map(|install| {
        let preconditions = Preconditions {
            serving: serving.subscribe(),
            policy: policy.clone(),
            role: context.status.clone(),
        };
        let status = ReadinessCheck::new(&context.status, "cni install");
        let installer = Installer::new(
            install,
            &config.socket,
            preconditions,
            sandboxes.clone(),
            status.clone(),
            &context.metrics,
        );
        tasks.spawn(installer.run());
        status
    });
    tasks.spawn(missed_calls::replay(
        MissedDels::beside(&config.socket),
        MissedAdds::beside(&config.socket),
        sandboxes.clone(),
        serving.subscribe(),
    ));
    let handler = policy.map(|policy| Handler {
        sandboxes,
        policy,
        missed_adds: MissedAdds::beside(&config.socket),
        metrics: metrics.clone(),
    });
    // The socket counts for readiness only if a plugin is expected to call it.
    let is_required = config.install.as_ref().is_some_and(|install| install.is_required);
    let is_called = is_required || ipam.as_ref().is_some_and(|ipam| !ipam.is_from_azure());
    let status = is_called.then(|| ReadinessCheck::new(&context.status, "cni socket"));
    let router = Arc::new(RequestRouter {
        policy: handler,
        ipam,
        metrics,
    });
    tasks.spawn(socket::serve(config.socket.clone(), router, serving, status));
    install_check
}
