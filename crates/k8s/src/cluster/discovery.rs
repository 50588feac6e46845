//! Whether the cluster serves ClusterNetworkPolicy, and in which version and release channel.

use std::time::Duration;

use fairlead_model::cluster_policy::{GROUP, RESOURCE, VERSIONS};
use hyper::Request;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::list::{describe, is_refusal};
use super::{Cluster, ClusterError};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Only the experimental channel's schema has this field.
const EXPERIMENTAL_FIELD: &str =
    "/properties/spec/properties/egress/items/properties/to/items/properties/nodes";

/// What the server serves of ClusterNetworkPolicy. The default is a cluster without the definition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Definition {
    /// The newest served version that we can read.
    pub version: Option<&'static str>,
    pub unknown_versions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Standard,
    /// It adds the peers `nodes` and `domainNames`.
    Experimental,
}

#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    /// Discovery failed and the list was refused, so waiting may not help.
    #[error("cannot tell whether ClusterNetworkPolicy is installed: {0}")]
    Inconclusive(String),
    #[error("{0}")]
    Unavailable(String),
}

impl Definition {
    pub fn is_absent(&self) -> bool {
        *self == Self::default()
    }

    /// Why no policy can be read, though the definition is installed.
    pub fn unreadable_reason(&self) -> Option<String> {
        (self.version.is_none() && !self.is_absent()).then(|| {
            format!(
                "ClusterNetworkPolicy is served only as {}, and this version of fairlead reads {}",
                self.unknown_versions.join(" and "),
                VERSIONS.join(" and ")
            )
        })
    }
}

impl Cluster {
    /// Without the right to list, a list fails with 403 even if the kind is not installed, so discovery decides.
    /// It can lag behind a server that is starting, so the definition is absent only if no list succeeds either.
    pub async fn cluster_policy_definition(&self) -> Result<Definition, DiscoveryError> {
        let discovered = match self.discover_cluster_policy().await {
            Ok(definition) if !definition.is_absent() => return Ok(definition),
            absent_or_failed => absent_or_failed,
        };
        for version in VERSIONS {
            let path = format!("/apis/{GROUP}/{version}/{RESOURCE}?limit=1");
            match self.get::<IgnoredAny>(&path).await {
                Ok(Some(_)) => {
                    return Ok(Definition {
                        version: Some(version),
                        ..Definition::default()
                    });
                }
                Err(error) if !is_refusal(&error) => {
                    return Err(DiscoveryError::Unavailable(describe(&error)));
                }
                Ok(None) | Err(_) => {}
            }
        }
        discovered.map_err(|error| DiscoveryError::Inconclusive(describe(&error)))
    }

    /// It reads the published schema, since the definition's own annotation would take another right.
    pub async fn cluster_policy_channel(&self, version: &str) -> Result<Channel, ClusterError> {
        let failed = |cause: &str| ClusterError(format!("cannot read the schema: {cause}"));
        let document = self
            .get::<Value>(&format!("/openapi/v3/apis/{GROUP}/{version}"))
            .await;
        let document = document.map_err(|error| failed(&describe(&error)))?;
        let name = format!("io.k8s.networking.policy.{version}.ClusterNetworkPolicy");
        let schema = document
            .as_ref()
            .and_then(|document| document["components"]["schemas"].get(&name))
            .ok_or_else(|| failed("the API server has not published it"))?;
        Ok(match schema.pointer(EXPERIMENTAL_FIELD) {
            Some(_) => Channel::Experimental,
            None => Channel::Standard,
        })
    }

    /// It takes one request if the API group is not installed.
    pub(super) async fn discover_cluster_policy(&self) -> kube::Result<Definition> {
        let group = self.get::<APIGroup>(&format!("/apis/{GROUP}")).await?;
        let mut served = Vec::new();
        // The group has other kinds, in other versions.
        for version in group.into_iter().flat_map(|group| group.versions) {
            let path = format!("/apis/{}", version.group_version);
            let list = self.get::<APIResourceList>(&path).await?.unwrap_or_default();
            if list.resources.iter().any(|resource| resource.name == RESOURCE) {
                served.push(version.version);
            }
        }
        let is_served = |known: &&str| served.iter().any(|version| version == known);
        let version = VERSIONS.iter().copied().find(is_served);
        served.retain(|version| !VERSIONS.contains(&version.as_str()));
        Ok(Definition {
            version,
            unknown_versions: served,
        })
    }

    /// Returns `None` for a 404.
    async fn get<T: DeserializeOwned>(&self, path: &str) -> kube::Result<Option<T>> {
        let request = Request::get(path)
            .body(Vec::new())
            .map_err(kube::Error::HttpError)?;
        match tokio::time::timeout(REQUEST_TIMEOUT, self.client.request(request)).await {
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(None),
            Ok(answer) => answer.map(Some),
            Err(elapsed) => Err(kube::Error::Service(elapsed.into())),
        }
    }
}
