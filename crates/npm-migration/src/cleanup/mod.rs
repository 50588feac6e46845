//! Removes Azure NPM's rules from a Linux node, once ours are in force and NPM's pod is gone.
//!
//! NPM leaves its chains and ipsets behind. They keep filtering by sets that nothing updates, so they end up
//! cutting off new pods. A failed cleanup is retried, and does not affect readiness.

mod metrics;
mod plan;
mod remove;
mod schedule;

use std::time::Instant;

use fairlead_model::pod::Pod;

pub(crate) use self::metrics::Reporter;
use self::remove::{Report, remove_leftovers};
use self::schedule::Schedule;
use crate::Inputs;
use crate::error::Error;

pub(crate) async fn run(mut inputs: Inputs, reporter: Reporter) {
    let mut schedule = Schedule::new(Instant::now());
    loop {
        // The policy state is read first, so that the pods are at least as new as the plan in force.
        let enforcing = inputs.policy.borrow_and_update().is_enforcing;
        let present = inputs
            .local_pods
            .borrow_and_update()
            .as_ref()
            .map(|pods| pods.iter().any(Pod::is_azure_npm));
        if present == Some(true) {
            schedule = Schedule::new(Instant::now());
        }
        reporter.set_present(present == Some(true));

        let due = schedule.due().filter(|_| enforcing && present == Some(false));
        tokio::select! {
            // A change may mean that NPM is back, so it is handled before a pass that is due.
            biased;
            changed = inputs.policy.changed() => if changed.is_err() { return },
            changed = inputs.local_pods.changed() => if changed.is_err() { return },
            () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                let clean = reporter.record_pass(&remove_on_own_thread().await);
                schedule.record_pass(Instant::now(), clean);
            }
        }
    }
}

async fn remove_on_own_thread() -> Report {
    let report = fairlead_runtime::run_on_thread("npm", remove_leftovers).await;
    report.unwrap_or_else(|| Report {
        failures: vec![Error::ThreadFailed],
        ..Report::default()
    })
}
