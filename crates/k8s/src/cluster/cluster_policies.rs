//! The watch of ClusterNetworkPolicy, whose definition may be installed, replaced or deleted at any time.

use std::collections::BTreeMap;
use std::convert::identity;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use fairlead_model::cluster_policy::RESOURCE;
use fairlead_model::{Change, Delta, ObjectName};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::discovery::{Definition, DiscoveryError};
use super::requests::NewestVersion;
use super::{Cluster, resources, retry};
use crate::Report;

/// Jitter adds up to as much again, so a new definition is found within 30 s.
const POLL: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(12))
    .with_jitter()
    .without_max_times();
/// A watch that lasted this long has worked, so polling starts again at its shortest interval.
const POLL_RESET: Duration = Duration::from_secs(5);

/// The cluster's policies by name, as the API server sent them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterPolicyObjects(BTreeMap<String, Value>);

/// The policies as they were last read, in this run or an earlier one. They stay in force while the API server
/// refuses the list. With `None` they are unknown, and there is no plan until a list succeeds.
pub type LastKnown = watch::Sender<Option<ClusterPolicyObjects>>;

impl ClusterPolicyObjects {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn apply(&mut self, delta: &Delta<ObjectName, Value>) {
        let entry = |object: &Value| {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            (name.to_owned(), object.clone())
        };
        match delta {
            Delta::Put(object) => self.0.extend([entry(object)]),
            Delta::Delete(name) => _ = self.0.remove(&*name.name),
            Delta::Replace(objects) => self.0 = objects.iter().map(entry).collect(),
        }
    }

    fn as_change(&self) -> Change {
        resources::cluster_policy_change(Delta::Replace(self.0.values().cloned().collect()))
    }
}

impl Cluster {
    pub(super) async fn watch_cluster_policies(
        &self,
        last_known: &LastKnown,
        reports: &mpsc::Sender<Report>,
    ) {
        let mut watch = Watch {
            cluster: self,
            last_known,
            reports,
            definition: None,
            was_not_found: false,
        };
        let mut polls = POLL.build();
        let mut retries = retry::BACKOFF.build();
        let stale = Report::Stale {
            resource: RESOURCE,
            since: Instant::now(),
        };
        _ = reports.send(stale).await;
        while !reports.is_closed() {
            let start = Instant::now();
            let previous = watch.definition.clone();
            let delay = match watch.step().await {
                Ok(()) => {
                    retries = retry::BACKOFF.build();
                    // More tends to follow a change of the definition, such as the right to read it.
                    let has_changed =
                        (previous.zip(watch.definition.as_ref())).is_some_and(|(old, new)| old != *new);
                    if has_changed || start.elapsed() > POLL_RESET {
                        polls = POLL.build();
                    }
                    polls.next()
                }
                Err(message) => {
                    watch.fail(message).await;
                    retries.next()
                }
            };
            sleep(delay.unwrap_or_default()).await;
        }
    }
}

struct Watch<'a> {
    cluster: &'a Cluster,
    last_known: &'a LastKnown,
    reports: &'a mpsc::Sender<Report>,
    /// What the last step found, if it found out.
    definition: Option<Definition>,
    /// The last step's list was answered with 404.
    was_not_found: bool,
}

impl Watch<'_> {
    /// Looks for the definition, and follows its objects for as long as they are served. An error is an outage.
    async fn step(&mut self) -> Result<(), String> {
        let previous = self.definition.take();
        let was_not_found = std::mem::take(&mut self.was_not_found);
        // Most clusters never have the definition, so there each poll is a single request.
        if previous.as_ref().is_some_and(Definition::is_absent)
            && self.cluster.discover_cluster_policy().await.ok() == previous
        {
            self.definition = previous;
            return Ok(());
        }
        let definition = match self.cluster.cluster_policy_definition().await {
            Ok(definition) => definition,
            Err(DiscoveryError::Unavailable(message)) => return Err(message),
            Err(error @ DiscoveryError::Inconclusive(_)) => {
                self.keep_last_known(error.to_string()).await;
                return Ok(());
            }
        };
        if previous.as_ref() != Some(&definition) {
            log(&definition);
        }
        if let Some(version) = definition.version {
            self.follow(version, was_not_found).await;
        } else if let Some(reason) = definition.unreadable_reason() {
            self.keep_last_known(reason).await;
        } else {
            self.remember(&Delta::Replace(Vec::new()));
            let report = Report::Changes {
                resource: RESOURCE,
                changes: vec![Change::ClusterPolicies(Delta::Replace(Vec::new()))],
            };
            _ = self.reports.send(report).await;
        }
        self.definition = Some(definition);
        Ok(())
    }

    async fn follow(&mut self, version: &str, was_not_found: bool) {
        let remember = |delta: &Delta<ObjectName, Value>| {
            self.remember(delta);
            true
        };
        let refusal = resources::cluster_policies(&self.cluster.client, version)
            .follow_filtered(&NewestVersion::default(), identity, remember, self.reports)
            .await;
        let Some(refusal) = refusal else { return };
        // One 404 is how a definition's deletion looks, and the next step's discovery confirms that.
        self.was_not_found = refusal.is_not_found;
        if !refusal.is_not_found || was_not_found {
            self.keep_last_known(refusal.message).await;
        }
    }

    fn remember(&self, delta: &Delta<ObjectName, Value>) {
        self.last_known.send_if_modified(|known| {
            let before = known.clone();
            known.get_or_insert_default().apply(delta);
            *known != before
        });
    }

    /// The failure goes first, so that a plan from these policies never shows as healthy.
    async fn keep_last_known(&self, reason: String) {
        self.fail(reason).await;
        let change = self
            .last_known
            .borrow()
            .as_ref()
            .map(ClusterPolicyObjects::as_change);
        if let Some(change) = change {
            _ = self.reports.send(Report::LastKnown(Box::new(change))).await;
        }
    }

    async fn fail(&self, message: String) {
        let report = Report::Failure {
            resource: RESOURCE,
            message,
        };
        _ = self.reports.send(report).await;
    }
}

fn log(definition: &Definition) {
    if definition.is_absent() {
        return tracing::info!("ClusterNetworkPolicy is not installed");
    }
    tracing::info!(
        version = definition.version,
        unknown_versions = definition.unknown_versions.join(","),
        "ClusterNetworkPolicy is installed"
    );
}
