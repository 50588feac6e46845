//! The Prometheus registry. Each part of the agent registers its own metrics.

use std::sync::{Mutex, PoisonError};

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};

/// A metric with one label, whose values are a fixed few.
pub type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    own: Mutex<Registry>,
    unprefixed: Mutex<Registry>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("fairlead");
        registry.register(
            "build",
            "The running version",
            Info::new([("version", env!("CARGO_PKG_VERSION"))]),
        );
        Self {
            own: Mutex::new(registry),
            unprefixed: Mutex::default(),
        }
    }
}

impl Metrics {
    /// `name` gains the prefix `fairlead_`, and a counter's the suffix `_total`.
    pub fn register<M: Metric + Clone + Default>(&self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.add(name, help, metric.clone());
        metric
    }

    /// For a metric that has no default, such as a histogram.
    pub fn add(&self, name: &str, help: &str, metric: impl Metric) {
        self.own
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .register(name, help, metric);
    }

    /// For metrics that keep Azure CNS's names.
    pub fn unprefixed(&self, register: impl FnOnce(&mut Registry)) {
        register(&mut self.unprefixed.lock().unwrap_or_else(PoisonError::into_inner));
    }

    pub fn encode(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        for registry in [&self.own, &self.unprefixed] {
            encode_registry(
                &mut text,
                &registry.lock().unwrap_or_else(PoisonError::into_inner),
            )?;
        }
        encode_eof(&mut text)?;
        Ok(text)
    }
}

pub fn set(gauge: &Gauge, count: usize) {
    gauge.set(count.try_into().unwrap_or(i64::MAX));
}
