//! The `fairlead_npm_*` metrics, and the log lines that go with them.

use fairlead_runtime::metrics::{Labelled, Metrics};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use super::remove::Report;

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

    pub(super) fn set_present(&self, present: bool) {
        let was_present = self.present.set(present.into()) == 1;
        if present && !was_present {
            self.clean.set(0);
            tracing::info!("Azure NPM is on this node; its rules stay");
        }
    }

    /// Returns whether the node is now clean.
    pub(super) fn record_pass(&self, report: &Report) -> bool {
        self.count_removed(report);
        let failures: Vec<_> = report.failures.iter().map(ToString::to_string).collect();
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

    fn count_removed(&self, report: &Report) {
        let &Report {
            jumps,
            chains,
            ipsets,
            ..
        } = report;
        for (kind, count) in [("jump", jumps), ("chain", chains), ("ipset", ipsets)] {
            self.removed.get_or_create(&[("kind", kind)]).inc_by(count as u64);
        }
        if jumps + chains + ipsets > 0 {
            tracing::info!(jumps, chains, ipsets, "removed Azure NPM's leftovers");
        }
    }
}
