//! The metrics of `domainNames`.

use fairlead_policy_dns::Stats;
use fairlead_runtime::metrics::{Labelled, Metrics, set};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

#[derive(Clone)]
pub(super) struct DnsMetrics {
    pub held: Counter,
    pub learned: Counter,
    pub queue_drops: Counter,
    pub write_failures: Counter,
    addresses: Gauge,
    evictions: Counter,
    parse_failures: Counter,
    throttled: Counter,
    pods: Labelled<Gauge>,
}

impl DnsMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            held: metrics.register(
                "dns_answers_held",
                "Packets from resolvers that were held and read",
            ),
            learned: metrics.register(
                "dns_addresses_learned",
                "Addresses that answers allowed or renewed",
            ),
            queue_drops: metrics.register(
                "dns_queue_drops",
                "Packets that passed a full queue unread, or were lost while held",
            ),
            write_failures: metrics.register(
                "dns_write_failures",
                "Learned addresses that could not be added to the kernel or deleted",
            ),
            addresses: metrics.register("dns_addresses", "Addresses that are remembered from DNS answers"),
            evictions: metrics.register(
                "dns_evictions",
                "Addresses that were forgotten early, to stay in budget",
            ),
            parse_failures: metrics.register(
                "dns_parse_failures",
                "Held packets or answers that could not be read",
            ),
            throttled: metrics.register(
                "dns_answers_throttled",
                "Answers that passed unread, because their pod was over its rate limit",
            ),
            pods: metrics.register("dns_pods", "Local pods with a domainNames rule"),
        }
    }

    pub fn show_cache(&self, stats: Stats) {
        set(&self.addresses, stats.addresses);
        for (counter, total) in [
            (&self.evictions, stats.evicted),
            (&self.throttled, stats.throttled),
            (&self.parse_failures, stats.malformed + stats.streams_dropped),
        ] {
            counter.inc_by(total.saturating_sub(counter.get()));
        }
    }

    pub fn show_pods(&self, count: usize, has_failed: bool) {
        for (state, is_current) in [("learning", !has_failed), ("failed", has_failed)] {
            let gauge = self.pods.get_or_create(&[("state", state)]);
            set(&gauge, if is_current { count } else { 0 });
        }
    }
}
