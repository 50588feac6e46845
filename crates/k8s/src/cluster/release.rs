//! The Helm release and its DaemonSets, for the chart's pre-delete hook.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::Value;

use super::{Cluster, ClusterError};

/// Under Helm's own name, a later `helm rollback` meets no conflict.
const FIELD_MANAGER: &str = "helm";

pub struct Release {
    name: String,
    records: Api<Secret>,
    daemon_sets: Api<DaemonSet>,
}

/// How many nodes run a ready pod of a DaemonSet's current template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rollout {
    /// The controller has yet to see the template.
    Unobserved,
    Observed {
        done: i32,
        nodes: i32,
    },
}

impl Cluster {
    pub fn release(&self, namespace: &str, name: &str) -> Release {
        Release {
            name: name.into(),
            records: Api::namespaced(self.client.clone(), namespace),
            daemon_sets: Api::namespaced(self.client.clone(), namespace),
        }
    }
}

impl Release {
    /// Returns the newest revision if Helm is uninstalling it. An older one keeps that status after a rollback.
    pub async fn revision_being_uninstalled(&self) -> Result<Option<u32>, ClusterError> {
        let selector = ListParams::default().labels(&format!("owner=helm,name={}", self.name));
        let records = self.records.list_metadata(&selector).await;
        let records = records.map_err(|error| ClusterError::new("cannot list Helm's records", &error))?;
        let revisions = records.iter().filter_map(|record| {
            let labels = record.labels();
            Some((labels.get("version")?.parse::<u32>().ok()?, labels.get("status")?))
        });
        let newest = revisions.max().filter(|(_, status)| *status == "uninstalling");
        Ok(newest.map(|(revision, _)| revision))
    }

    pub async fn apply_daemon_set(&self, name: &str, manifest: &Value) -> Result<(), ClusterError> {
        let params = PatchParams::apply(FIELD_MANAGER).force();
        match self
            .daemon_sets
            .patch(name, &params, &Patch::Apply(manifest))
            .await
        {
            Ok(_) => Ok(()),
            Err(error) => Err(ClusterError::new(
                format!("cannot change the DaemonSet {name}"),
                &error,
            )),
        }
    }

    pub async fn rollout(&self, name: &str) -> Result<Rollout, ClusterError> {
        let set = self.daemon_sets.get(name).await;
        let set =
            set.map_err(|error| ClusterError::new(format!("cannot read the DaemonSet {name}"), &error))?;
        let status = set.status.unwrap_or_default();
        if status.observed_generation < set.metadata.generation {
            return Ok(Rollout::Unobserved);
        }
        // A node may be updated and unready, or ready with its old pod.
        let nodes = status.desired_number_scheduled;
        let updated = status.updated_number_scheduled.unwrap_or_default();
        let done = (updated + status.number_ready - nodes).max(0);
        Ok(Rollout::Observed { done, nodes })
    }
}
