//! Policies of kinds that we do not enforce, as the API server has them.

use std::time::Duration;

use fairlead_model::digest::Digest;
use fairlead_model::unsupported::{
    PolicyKind, UNSUPPORTED_KINDS, Unlisted, UnsupportedPolicies, UnsupportedPolicy,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, ListMeta};
use kube::api::ListParams;
use kube::core::Request;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::Cluster;
use crate::{Report, with_causes};

/// An aggregated API server that is down, such as Calico's, must not hold up the answer for the others.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REPORTED_PER_KIND: u32 = 20;

/// kube's own type also decodes `managedFields`, which can nest deeper than `serde_json` allows.
#[derive(Deserialize)]
struct MetadataList {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    namespace: Option<String>,
    name: String,
    uid: String,
    generation: i64,
}

impl Cluster {
    /// Runs until `reports` is closed. It polls, since a watch for each kind would cost every cluster more
    /// than it is worth to the few that have any.
    pub(super) async fn poll_unsupported_policies(&self, reports: &mpsc::Sender<Report>) {
        let mut known = UnsupportedPolicies::default();
        while !reports.is_closed() {
            let mut policies = self.unsupported_policies(MAX_REPORTED_PER_KIND).await;
            let has_failed =
                |kind: &PolicyKind| matches!(policies.unlisted.get(kind), Some(Unlisted::Failed(_)));
            let interval = if policies.unlisted.keys().any(has_failed) {
                RETRY_INTERVAL
            } else {
                POLL_INTERVAL
            };
            // An outage must not look like their deletion.
            known.found.retain(|policy, _| has_failed(&policy.kind));
            policies.found.append(&mut known.found);
            known = policies;
            _ = reports.send(Report::Unsupported(known.clone())).await;
            tokio::time::sleep(interval.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Lists the metadata of up to `limit` policies of each unsupported kind. A kind that is not installed
    /// has none, and one that cannot be listed is reported as such.
    ///
    /// It takes one request for discovery, and a few more for each API group that is installed.
    pub async fn unsupported_policies(&self, limit: u32) -> UnsupportedPolicies {
        let mut result = UnsupportedPolicies::default();
        let groups = match with_timeout(self.client.list_api_groups()).await {
            Ok(list) => list.map(|list| list.groups).unwrap_or_default(),
            Err(reason) => {
                result
                    .unlisted
                    .extend(UNSUPPORTED_KINDS.iter().map(|kind| (*kind, reason.clone())));
                return result;
            }
        };
        let of_groups = groups
            .iter()
            .map(|group| self.unsupported_policies_in(group, limit));
        for of_group in futures::future::join_all(of_groups).await {
            result.found.extend(of_group.found);
            result.unlisted.extend(of_group.unlisted);
        }
        result
    }

    async fn unsupported_policies_in(&self, group: &APIGroup, limit: u32) -> UnsupportedPolicies {
        let mut result = UnsupportedPolicies::default();
        let mut pending: Vec<_> = UNSUPPORTED_KINDS
            .iter()
            .copied()
            .filter(|kind| kind.group == group.name)
            .collect();
        // The kinds of one group need not share a version. The server gives its preferred one first.
        for version in &group.versions {
            if pending.is_empty() {
                break;
            }
            let api_version = &version.group_version;
            let served = match with_timeout(self.client.list_api_group_resources(api_version)).await {
                Ok(list) => list.map(|list| list.resources).unwrap_or_default(),
                Err(reason) => {
                    result
                        .unlisted
                        .extend(pending.drain(..).map(|kind| (kind, reason.clone())));
                    break;
                }
            };
            let is_served = |kind: &mut PolicyKind| served.iter().any(|found| found.name == kind.resource);
            let kinds: Vec<_> = pending.extract_if(.., is_served).collect();
            for kind in kinds {
                match with_timeout(self.list_policy_metadata(api_version, kind, limit)).await {
                    Ok(Some(list)) => list.add_to(&mut result, kind, limit),
                    Ok(None) => {}
                    Err(reason) => result.unlisted.extend([(kind, reason)]),
                }
            }
        }
        result
    }

    async fn list_policy_metadata(
        &self,
        api_version: &str,
        kind: PolicyKind,
        limit: u32,
    ) -> kube::Result<MetadataList> {
        let request = Request::new(format!("/apis/{api_version}/{}", kind.resource))
            .list_metadata(&ListParams::default().limit(limit))
            .map_err(kube::Error::BuildRequest)?;
        self.client.request(request).await
    }
}

impl MetadataList {
    fn add_to(self, result: &mut UnsupportedPolicies, kind: PolicyKind, limit: u32) {
        if self.metadata.continue_.is_some_and(|token| !token.is_empty()) {
            result.unlisted.insert(kind, Unlisted::Truncated(limit));
        }
        for item in self.items.into_iter().flatten() {
            let Metadata {
                namespace,
                name,
                uid,
                generation,
            } = item.metadata;
            let digest = Digest::of(&format!("{uid}/{generation}"));
            result.found.insert(
                UnsupportedPolicy {
                    kind,
                    namespace,
                    name,
                },
                digest,
            );
        }
    }
}

/// `None` means that the server does not have it, as when a definition has just been deleted.
async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<Option<T>, Unlisted> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(Some(answer)),
        Ok(Err(kube::Error::Api(status))) => match status.code {
            404 => Ok(None),
            403 => Err(Unlisted::Forbidden),
            code => Err(Unlisted::Failed(format!(
                "the API server answered {code}: {}",
                status.message.trim()
            ))),
        },
        Ok(Err(error)) => Err(Unlisted::Failed(with_causes(&error))),
        Err(_) => {
            let seconds = REQUEST_TIMEOUT.as_secs();
            Err(Unlisted::Failed(format!(
                "the API server did not answer within {seconds} s"
            )))
        }
    }
}
