//! The agent's side of the CNI plugin: it binds each new sandbox's addresses to its pod, and answers
//! once the rules for them are in force.

mod bindings;
mod folders;
mod handler;
mod host;
mod install;
mod metrics;
mod saved;
mod socket;
mod store;
mod uninstall;

use std::sync::Arc;

use fairlead_cni::missed::MissedDels;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::handler::Handler;
use self::install::{Gates, Installer};
use self::metrics::CniMetrics;
pub(crate) use self::saved::FILE as STATE_FILE;
use self::store::Store;
pub(crate) use self::uninstall::uninstall;
use crate::policy::PolicyHandle;
use crate::status::PartStatus;
use crate::{CniConfig, RoleContext};

/// Call it before the source starts, so that no plan is ever drawn without the saved bindings.
pub(crate) fn spawn(config: &CniConfig, context: RoleContext, policy: PolicyHandle, tasks: &mut JoinSet<()>) {
    let metrics = Arc::new(CniMetrics::new(&context.metrics));
    let missed = MissedDels::beside(&config.socket);
    let store = Arc::new(Store::open(&context.state, policy.clone(), missed, metrics.clone()));
    tasks.spawn(store.clone().keep_saved());
    tasks.spawn(store.clone().keep_pods_current());
    let serving = watch::Sender::new(false);
    tasks.spawn(store.clone().keep_swept(serving.subscribe()));

    if let Some(install) = &config.install {
        let gates = Gates { serving: serving.subscribe(), in_force: policy.in_force.clone() };
        let status = PartStatus::new(&context.status, "cni install");
        tasks.spawn(Installer::new(install, &config.socket, gates, status, &context.metrics).run());
    }
    // Unless we install the plugin, nothing says that anyone calls.
    let status = config.install.as_ref().map(|_| PartStatus::new(&context.status, "cni socket"));
    let handler = Arc::new(Handler { node: context.node, store, policy, metrics });
    tasks.spawn(socket::serve(config.socket.clone(), handler, serving, status));
}
