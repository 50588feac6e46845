//! The metrics of the CNI socket.

use std::time::Duration;

use fairlead_runtime::metrics::Metrics;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

const ADD_SECONDS: [f64; 9] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5];

pub(super) struct CniMetrics {
    requests: Family<[(&'static str, &'static str); 2], Counter>,
    add_duration: Histogram,

    pub serving: Gauge,
}

impl CniMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let add_duration = Histogram::new(ADD_SECONDS);
        metrics.add(
            "cni_add_duration_seconds",
            "How long new pods were held",
            add_duration.clone(),
        );
        let this = Self {
            requests: metrics.register("cni_requests", "Requests from the plugin"),
            add_duration,
            serving: metrics.register("cni_serving", "Whether the agent listens for the plugin"),
        };
        // A counter must be seen at zero for its first increase to show.
        for command in ["add", "del", "check", "gc"] {
            for done in [true, false] {
                _ = this.requests(command, done);
            }
        }
        this
    }

    pub fn requests(&self, command: &'static str, done: bool) -> Counter {
        let result = if done { "ok" } else { "refused" };
        self.requests
            .get_or_create(&[("command", command), ("result", result)])
            .clone()
    }

    pub fn observe_add(&self, duration: Duration) {
        self.add_duration.observe(duration.as_secs_f64());
    }
}
