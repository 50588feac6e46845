//! Restores and starts the roles. The types fix the order: the sandbox record is built from IPAM's checkpoint, and
//! the policy controller needs the record's feed and the CNI installer's readiness check.

use std::sync::Arc;

use fairlead_cni::missed::MissedDels;
use fairlead_policy_controller::Controller;
use fairlead_runtime::metrics::Metrics;
use fairlead_runtime::state::StateDir;
use fairlead_runtime::status::{ReadinessCheck, Status};
use fairlead_runtime::{Role, RoleContext};
use fairlead_sandbox::feed::Feed;
use fairlead_sandbox::{PolicyClient, Sandboxes};
use tokio::task::JoinSet;

use crate::Config;
use crate::inputs::Inputs;

pub(crate) fn start(
    config: &Config,
    state: &StateDir,
    status: &Status,
    metrics: &Arc<Metrics>,
    inputs: &mut Inputs,
    tasks: &mut JoinSet<()>,
) {
    let context = |role| {
        config.roles.contains(&role).then(|| RoleContext {
            node: config.node.clone(),
            state: state.clone(),
            status: status.role(role),
            metrics: metrics.clone(),
        })
    };
    if let Some(context) = context(Role::Snat) {
        tasks.spawn(fairlead_snat::controller::run(
            config.snat.clone(),
            context,
            inputs.for_snat(),
        ));
    }

    let controller = context(Role::Policy).map(|context| Controller::restore(&config.policy, context));
    let ipam =
        context(Role::Ipam).map(|context| fairlead_ipam_controller::Restored::load(&config.ipam, context));
    let sandbox_inputs = fairlead_sandbox::Inputs {
        local_pods: inputs.local_pods(),
        allocated: ipam.as_ref().map(|ipam| ipam.sandboxes()).unwrap_or_default(),
        missed_dels: MissedDels::beside(&config.cni.socket).list(),
        last_bound: controller
            .as_ref()
            .map(Controller::bound_pods)
            .unwrap_or_default(),
    };
    let (sandboxes, feed) = Sandboxes::restore(state, metrics, sandbox_inputs, tasks);
    inputs.discover_links_for(&sandboxes);

    let policy = controller
        .as_ref()
        .zip(context(Role::Policy))
        .map(|(controller, context)| {
            PolicyClient::new(
                sandboxes.clone(),
                context,
                inputs.deferred_client(),
                controller.state(),
            )
        });
    #[cfg_attr(
        not(target_os = "linux"),
        allow(unused_variables, reason = "the IPAM plugin is for Linux")
    )]
    let ipam = ipam.map(|ipam| {
        ipam.spawn(
            inputs.for_ipam(&config.ipam),
            sandboxes.clone(),
            policy.clone(),
            tasks,
        )
    });
    #[cfg(any(windows, target_os = "linux"))]
    if let Some(dir) = config.cni.remove_from.clone() {
        tasks.spawn(fairlead_cni::server::remove_conflist(
            dir,
            status.role(Role::Policy),
        ));
    }
    #[cfg(any(windows, target_os = "linux"))]
    let cni_install = context(Role::Policy)
        .or_else(|| context(Role::Ipam))
        .and_then(|context| {
            let ipam = cfg_select! {
                target_os = "linux" => ipam.map(|ipam| ipam as _),
                _ => None,
            };
            fairlead_cni::server::spawn(&config.cni, context, sandboxes, policy, ipam, tasks)
        });
    #[cfg(not(any(windows, target_os = "linux")))]
    let cni_install = None;
    if let Some(address) = config.query_address {
        let record = controller.as_ref().map(Controller::flows);
        tasks.spawn(crate::query::serve_port(
            address,
            config.node.clone(),
            status.clone(),
            record,
        ));
    }
    if let Some(controller) = controller {
        start_policy(config, controller, feed, cni_install, metrics, inputs, tasks);
    }
}

fn start_policy(
    config: &Config,
    controller: Controller,
    sandboxes: Feed,
    cni_install: Option<ReadinessCheck>,
    metrics: &Metrics,
    inputs: &mut Inputs,
    tasks: &mut JoinSet<()>,
) {
    let npm = fairlead_npm_migration::Inputs {
        local_pods: inputs.local_pods(),
        policy: controller.state(),
    };
    let check_interval = config.policy.npm_grace.map(|_| config.policy.resync);
    let npm_rule_state = fairlead_npm_migration::spawn(npm, check_interval, metrics, tasks);
    let changes = inputs.for_policy(controller.subscription(), controller.has_checkpoint());
    let cluster = inputs.deferred_client();
    let inputs = fairlead_policy_controller::Inputs {
        changes,
        cluster,
        sandboxes,
        npm_rule_state,
        cni_install,
    };
    #[cfg(target_os = "linux")]
    tasks.spawn(crate::query::serve_socket(
        controller.flows(),
        config.state_dir.clone(),
    ));
    let dataplane = controller.spawn(inputs, tasks);
    match fairlead_hns::system() {
        Some(hcn) => tasks.spawn(fairlead_hns::backend::run(hcn, dataplane)),
        None => tasks.spawn(fairlead_nft::backend::run(dataplane)),
    };
}
