//! The metrics of the sandboxes that are known from CNI ADD.

use fairlead_runtime::metrics::{Labelled, Metrics};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

#[derive(Clone, Copy)]
pub(crate) enum EndReason {
    Del,
    Gc,
    Superseded,
    Gone,
    Reboot,
}

pub(crate) struct SandboxMetrics {
    ended: Labelled<Counter>,
    pub attached: Gauge,
}

impl SandboxMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let this = Self {
            ended: metrics.register("cni_bindings_ended", "Bindings that have ended"),
            attached: metrics.register("cni_bindings", "Interfaces of sandboxes that are bound to a pod"),
        };
        // A counter must be seen at zero for its first increase to show.
        for reason in [
            EndReason::Del,
            EndReason::Gc,
            EndReason::Superseded,
            EndReason::Gone,
            EndReason::Reboot,
        ] {
            this.ended(reason, 0);
        }
        this
    }

    pub fn ended(&self, reason: EndReason, count: usize) {
        let reason = match reason {
            EndReason::Del => "del",
            EndReason::Gc => "gc",
            EndReason::Superseded => "superseded",
            EndReason::Gone => "gone",
            EndReason::Reboot => "reboot",
        };
        self.ended
            .get_or_create(&[("reason", reason)])
            .inc_by(count as u64);
    }
}
