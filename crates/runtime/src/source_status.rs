//! How current and how complete the agent's view of its source is.
//!
//! None of it makes the agent unready: what the source last sent stays in force.

use std::collections::BTreeMap;
use std::time::Instant;

use fairlead_model::unsupported::UnsupportedPolicies;
use prometheus_client::metrics::gauge::Gauge;

use crate::metrics::{self, Labelled, Metrics};

#[derive(Default)]
pub struct SourceStatus {
    resources: BTreeMap<&'static str, ResourceStatus>,
    pub unsupported: UnsupportedPolicies,
}

#[derive(Clone, Default, PartialEq)]
pub struct ResourceStatus {
    /// `None` while changes arrive as they happen.
    pub stale_since: Option<Instant>,
    pub failure: Option<String>,
    /// Each with its name and the cause.
    pub unreadable: Vec<String>,
}

impl ResourceStatus {
    /// It is rounded up, so that 0 always means current.
    fn age_seconds(&self) -> u64 {
        self.stale_since.map_or(0, |since| since.elapsed().as_secs() + 1)
    }
}

impl SourceStatus {
    pub fn resource(&mut self, name: &'static str) -> &mut ResourceStatus {
        self.resources.entry(name).or_default()
    }

    /// That of the stalest resource.
    pub fn age_seconds(&self) -> u64 {
        self.resources
            .values()
            .map(ResourceStatus::age_seconds)
            .max()
            .unwrap_or_default()
    }

    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.resources
            .iter()
            .filter_map(|(name, status)| Some(format!("{name}: {}", status.failure.as_ref()?)))
    }

    pub fn unreadable_objects(&self) -> impl Iterator<Item = String> {
        let of_resource = |(name, status): (&&str, &ResourceStatus)| {
            status
                .unreadable
                .iter()
                .map(|object| format!("{name}: {object}"))
                .collect::<Vec<_>>()
        };
        self.resources.iter().flat_map(of_resource)
    }
}

#[derive(Clone)]
pub struct SourceMetrics {
    age: Labelled<Gauge>,
    unreadable: Labelled<Gauge>,
    unsupported: Gauge,
    unlisted: Gauge,
}

impl SourceMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            age: metrics.register(
                "source_age_seconds",
                "For how long the agent may have missed changes",
            ),
            unreadable: metrics.register("source_unreadable_objects", "Objects that cannot be read"),
            unsupported: metrics.register("policies_unsupported", "Policies of kinds that are not enforced"),
            unlisted: metrics.register(
                "policy_kinds_unlisted",
                "Kinds of unenforced policy that cannot be listed in full",
            ),
        }
    }

    pub fn update(&self, source: &SourceStatus) {
        for (name, status) in &source.resources {
            let label = [("resource", *name)];
            self.age
                .get_or_create(&label)
                .set(status.age_seconds().try_into().unwrap_or(i64::MAX));
            metrics::set(&self.unreadable.get_or_create(&label), status.unreadable.len());
        }
        metrics::set(&self.unsupported, source.unsupported.found.len());
        metrics::set(&self.unlisted, source.unsupported.unlisted.len());
    }
}
