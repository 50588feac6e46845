//! Migration from Azure Network Policy Manager (NPM).
//!
//! - `detector` polls NPM's iptables rules, and publishes a [`RuleState`].
//! - [`standby`] decides from that state and NPM's pod whether NPM or fairlead enforces.
//! - `cleanup` removes NPM's chains and ipsets once fairlead enforces and NPM is gone.

mod cleanup;
mod detector;
mod error;
mod netlink;
mod rules;
pub mod standby;

use std::sync::Arc;
use std::time::Duration;

use fairlead_model::mode::PolicyState;
use fairlead_model::pod::Pod;
use fairlead_runtime::metrics::Metrics;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::rules::{RuleState, Rules};

/// The iptables table that holds NPM's chains.
const TABLE: &str = "filter";

#[derive(Clone)]
pub struct Inputs {
    /// This node's pods, or `None` until they are listed.
    pub local_pods: watch::Receiver<Option<Arc<[Pod]>>>,
    pub policy: watch::Receiver<PolicyState>,
}

/// Starts the cleanup, and the detector if there is a `check_interval`. Returns the detector's output.
///
/// On Windows nothing runs here, because the HNS back end sees NPM's ACLs and removes them.
pub fn spawn(
    inputs: Inputs,
    check_interval: Option<Duration>,
    metrics: &Metrics,
    tasks: &mut JoinSet<()>,
) -> watch::Receiver<RuleState> {
    let (rule_state, receiver) = watch::channel(RuleState::default());
    if cfg!(target_os = "linux") {
        if let Some(interval) = check_interval {
            tasks.spawn(detector::run(inputs.clone(), rule_state, interval));
        }
        tasks.spawn(cleanup::run(inputs, cleanup::Reporter::new(metrics)));
    }
    receiver
}
