//! Living beside Azure NPM: detecting it, standing by while it enforces, and removing its rules once it has gone.

mod cleanup;
mod detector;
pub mod leftovers;
mod schedule;
pub mod standby;

use std::sync::Arc;
use std::time::Duration;

use fairlead_model::mode::PolicyState;
use fairlead_model::pod::Pod;
use fairlead_runtime::metrics::Metrics;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::standby::Evidence;

#[derive(Clone)]
pub struct Inputs {
    /// `None` until they are listed.
    pub local_pods: watch::Receiver<Option<Arc<[Pod]>>>,
    pub policy: watch::Receiver<PolicyState>,
}

/// Returns what the node's iptables show of NPM. They are read at `check_interval`, and never without one.
/// On Windows, the back end sees NPM's ACLs and removes them, so nothing runs here.
pub fn spawn(
    inputs: Inputs,
    check_interval: Option<Duration>,
    metrics: &Metrics,
    tasks: &mut JoinSet<()>,
) -> watch::Receiver<Evidence> {
    let (evidence, receiver) = watch::channel(Evidence::default());
    if cfg!(target_os = "linux") {
        if let Some(interval) = check_interval {
            tasks.spawn(detector::run(inputs.clone(), evidence, interval));
        }
        tasks.spawn(cleanup::run(inputs, cleanup::Reporter::new(metrics)));
    }
    receiver
}
