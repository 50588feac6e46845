//! Removes Azure NPM's rules from a Linux node, once ours are in force and NPM is gone.
//!
//! It has no say in readiness.

use std::time::Instant;

use crate::leftovers::{Report, remove_leftovers};
use fairlead_model::pod::Pod;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use crate::Inputs;
use crate::schedule::Schedule;
use fairlead_runtime::metrics::{Labelled, Metrics};

pub(crate) async fn run(mut inputs: Inputs, reporter: Reporter) {
    let mut schedule = Schedule::new(Instant::now());
    loop {
        // Read first, so that the pods are at least as new as the plan in force.
        let enforcing = inputs.policy.borrow_and_update().is_enforcing;
        let present = inputs
            .local_pods
            .borrow_and_update()
            .as_ref()
            .map(|pods| pods.iter().any(Pod::is_azure_npm));
        if present == Some(true) {
            schedule = Schedule::new(Instant::now());
        }
        reporter.presence(present == Some(true));

        let due = schedule.due().filter(|_| enforcing && present == Some(false));
        tokio::select! {
            // A change may withdraw the permission, so it comes first.
            biased;
            changed = inputs.policy.changed() => if changed.is_err() { return },
            changed = inputs.local_pods.changed() => if changed.is_err() { return },
            () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                let clean = reporter.pass(fairlead_runtime::on_own_thread("npm", remove_leftovers).await);
                schedule.passed(Instant::now(), clean);
            }
        }
    }
}

pub(crate) struct Reporter {
    present: Gauge,
    clean: Gauge,
    removed: Labelled<Counter>,
    failures: Counter,
}

impl Reporter {
    pub fn new(metrics: &Metrics) -> Self {
        let this = Self {
            present: metrics.register("npm_present", "Whether this node has a pod of Azure NPM"),
            clean: metrics.register(
                "npm_clean",
                "Whether the node is known to hold none of Azure NPM's rules",
            ),
            removed: metrics.register("npm_removed", "Leftovers of Azure NPM removed"),
            failures: metrics.register("npm_failures", "Attempts that left some of Azure NPM's leftovers"),
        };
        this.count_removed(&Report::default());
        this
    }

    fn presence(&self, present: bool) {
        let was_present = self.present.set(present.into()) == 1;
        if present && !was_present {
            self.clean.set(0);
            tracing::info!("Azure NPM is on this node; its rules stay");
        }
    }

    /// Returns whether the node is now clean.
    fn pass(&self, report: Option<Report>) -> bool {
        let failures = match report {
            Some(report) => {
                self.count_removed(&report);
                report.failures.iter().map(ToString::to_string).collect()
            }
            None => vec!["its thread failed".to_owned()],
        };
        let clean = failures.is_empty();
        if !clean {
            self.failures.inc();
            tracing::warn!(
                error = failures.join("; "),
                "cannot remove all of Azure NPM's leftovers; retrying"
            );
        }
        self.clean.set(clean.into());
        clean
    }

    fn count_removed(
        &self,
        &Report {
            jumps,
            chains,
            ipsets,
            ..
        }: &Report,
    ) {
        for (kind, count) in [("jump", jumps), ("chain", chains), ("ipset", ipsets)] {
            self.removed.get_or_create(&[("kind", kind)]).inc_by(count as u64);
        }
        if jumps + chains + ipsets > 0 {
            tracing::info!(jumps, chains, ipsets, "removed Azure NPM's leftovers");
        }
    }
}
