//! Turns what the source reports of its own health into status, metrics and log lines.

use std::collections::BTreeSet;
use std::time::Instant;

use fairlead_model::Change;
use fairlead_model::unsupported::UnsupportedPolicies;
use prometheus_client::metrics::counter::Counter;

use crate::metrics::{Labelled, Metrics};
use crate::status::Status;

pub struct SourceHealth {
    status: Status,
    errors: Labelled<Counter>,
    has_policy_role: bool,
}

impl SourceHealth {
    pub fn new(status: Status, metrics: &Metrics, has_policy_role: bool) -> Self {
        let errors = metrics.register(
            "source_errors",
            "Failures to read the API server or the manifests",
        );
        Self {
            status,
            errors,
            has_policy_role,
        }
    }

    pub fn received(&self, resource: &'static str, changes: &[Change]) {
        // A counter must be seen at zero for its first increase to show.
        _ = self.errors.get_or_create(&[("resource", resource)]);
        let before = self.status.edit_source(resource, |status| {
            status.stale_since = None;
            status.failure = None;
        });
        if before.failure.is_some() {
            tracing::info!(resource, "the source is readable again");
        }
        if changes.contains(&Change::Node(None)) {
            tracing::warn!("the cluster has no Node of the name given with --node");
        }
    }

    pub fn stale(&self, resource: &'static str, since: Instant) {
        self.status
            .edit_source(resource, |status| _ = status.stale_since.get_or_insert(since));
    }

    pub fn failed(&self, resource: &'static str, message: &str) {
        self.errors.get_or_create(&[("resource", resource)]).inc();
        let before = self.status.edit_source(resource, |status| {
            status.stale_since.get_or_insert_with(Instant::now);
            status.failure = Some(message.into());
        });
        if before.failure.as_deref() != Some(message) {
            tracing::error!(
                resource,
                error = message,
                "cannot read the source in full; no rule is removed"
            );
        }
    }

    pub fn unreadable(&self, resource: &'static str, objects: &[String]) {
        let before = self
            .status
            .edit_source(resource, |status| status.unreadable = objects.into());
        let known: BTreeSet<_> = before.unreadable.iter().collect();
        for object in objects.iter().filter(|object| !known.contains(object)) {
            self.errors.get_or_create(&[("resource", resource)]).inc();
            tracing::error!(resource, error = object, "cannot read an object; it fails closed");
        }
    }

    pub fn unsupported(&self, policies: &UnsupportedPolicies) {
        // Without the policy role, we promise nothing about any policy.
        if !self.has_policy_role || !self.status.show_unsupported(policies) {
            return;
        }
        for policy in policies.found.keys() {
            tracing::warn!(%policy, "policies of this kind are not enforced");
        }
        for message in policies.unlisted_messages() {
            tracing::info!("{message}");
        }
    }
}
