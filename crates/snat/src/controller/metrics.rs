//! The `fairlead_snat_*` metrics.

use fairlead_iptables::Backend;
use fairlead_runtime::metrics::{Labelled, Metrics};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use crate::Report;

pub(super) struct SnatMetrics {
    checks: Counter,
    failures: Labelled<Counter>,
    writes: Labelled<Counter>,
    backend: Labelled<Gauge>,
    rules: Gauge,
    shadowing_rules: Gauge,
    pub drift_repairs: Counter,
    pub config_usable: Gauge,
}

impl SnatMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let this = Self {
            checks: metrics.register(
                "snat_checks",
                "Comparisons of the nat table with the wanted rules",
            ),
            failures: metrics.register(
                "snat_failures",
                "Checks that failed in the active or the other back end",
            ),
            writes: metrics.register("snat_writes", "Transactions committed"),
            backend: metrics.register("snat_backend", "Whether the back end is the active one"),
            rules: metrics.register(
                "snat_rules",
                "Rules in SWIFT-POSTROUTING at the last successful check",
            ),
            shadowing_rules: metrics.register("snat_shadowing_rules", "Earlier rules that take our flows"),
            drift_repairs: metrics.register("snat_drift_repairs", "Checks that undid someone else's change"),
            config_usable: metrics.register(
                "snat_config_usable",
                "Whether the current NodeNetworkConfig is followed",
            ),
        };
        this.count_work(&Report::default());
        this
    }

    pub fn record(&self, report: &Report, desired_rules: usize) {
        self.checks.inc();
        self.count_work(report);
        let Some(choice) = report.choice.filter(|_| report.failure.is_none()) else {
            return;
        };
        for backend in Backend::ALL {
            self.backend
                .get_or_create(&[("backend", backend.name())])
                .set(i64::from(backend == choice.backend));
        }
        self.rules.set(desired_rules as i64);
        self.shadowing_rules.set(report.shadows.len() as i64);
    }

    /// Touches every series, since a counter must be seen at zero for its first increase to show.
    fn count_work(&self, report: &Report) {
        for (stage, failure) in [("active", &report.failure), ("other", &report.cleanup_failure)] {
            self.failures
                .get_or_create(&[("stage", stage)])
                .inc_by(u64::from(failure.is_some()));
        }
        for backend in Backend::ALL {
            let writes = report
                .transactions
                .iter()
                .filter(|transaction| transaction.backend == backend)
                .count();
            self.writes
                .get_or_create(&[("backend", backend.name())])
                .inc_by(writes as u64);
        }
    }
}
