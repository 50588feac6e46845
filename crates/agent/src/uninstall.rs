//! Runs each role's share of `fairlead uninstall`, in order.

use std::net::SocketAddr;

use fairlead_policy_controller as policy;
use fairlead_runtime::uninstall::{self, Error};
pub use fairlead_runtime::uninstall::{Options, Outcome};
use fairlead_snat::controller as snat;

pub fn run(options: &Options) -> Outcome {
    let mut outcome = Outcome::default();
    outcome.error = remove_all(options, &mut outcome)
        .err()
        .map(|error| error.to_string());
    outcome
}

/// Repeats [`run`] until the node is clean, and then waits for a signal.
pub async fn stay(options: Options, listen: Option<SocketAddr>) -> Result<Outcome, Error> {
    uninstall::stay(run, options, listen).await
}

fn remove_all(options: &Options, outcome: &mut Outcome) -> Result<(), Error> {
    let lock = uninstall::lock_out_agents(options)?;
    // The plugin goes first, and even on a full disk, because no pod can start through it without an agent.
    #[cfg(any(windows, target_os = "linux"))]
    fairlead_cni::server::uninstall(options, outcome)?;
    let lock = lock?;
    match fairlead_hns::system() {
        Some(hcn) => fairlead_hns::uninstall(&*hcn, outcome)?,
        None => fairlead_nft::uninstall(options.state_dir.join(policy::STATE_FILE).exists(), outcome)?,
    }
    fairlead_snat::uninstall(options, outcome)?;
    fairlead_ipam_controller::uninstall(options, outcome);
    let files = [
        policy::STATE_FILE,
        policy::BEHIND_FILE,
        policy::CLUSTER_POLICIES_FILE,
        policy::FLOWS_FILE,
        policy::NAMESPACES_FILE,
        policy::NAMESPACES_BEHIND_FILE,
        fairlead_nft::DNS_STATE_FILE,
        snat::STATE_FILE,
        fairlead_ipam_controller::STATE_FILE,
        fairlead_sandbox::STATE_FILE,
    ];
    let stale_markers = [
        policy::BEHIND_FILE,
        policy::NAMESPACES_BEHIND_FILE,
        snat::STALE_MARKER_FILE,
    ];
    uninstall::remove_state(options, &files, &stale_markers, lock, outcome)
}
