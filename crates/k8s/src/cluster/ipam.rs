//! What only the `ipam` role reads and writes.

use fairlead_model::pool_config::Spec;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Cluster, ClusterError, NETWORK_CONFIG_NAMESPACE, resources};
use crate::Report;

/// This is CNS's own field manager, so that either program can clear what the other wrote.
const FIELD_MANAGER: &str = "azure-cns";
const NOT_IN_USE: &str = "ipsNotInUse";

impl Cluster {
    pub async fn watch_subnet_states(&self, reports: &mpsc::Sender<Report>) {
        resources::subnet_states(&self.client).follow(reports).await;
    }

    /// For an agent without the policy role, whose inputs include these.
    pub async fn watch_local_pods(&self, node: &str, reports: &mpsc::Sender<Report>) {
        resources::local_pods(&self.client, node).follow(reports).await;
    }

    /// Writes to the NodeNetworkConfig that has this UID, or else to the present one. It never makes one.
    pub async fn apply_spec(&self, node: &str, spec: &Spec, uid: Option<&str>) -> Result<(), ClusterError> {
        let uid = match uid.filter(|uid| !uid.is_empty()) {
            Some(uid) => uid.to_owned(),
            None => (resources::valid_network_configs(&self.client, Some(node))
                .fetch()
                .await?
                .pop())
            .and_then(|config| config.uid)
            .ok_or_else(|| ClusterError(format!("{}: there is none", attempt(node))))?,
        };
        let mut fields = json!({"requestedIPCount": spec.requested});
        if !spec.not_in_use.is_empty() {
            fields[NOT_IN_USE] = json!(spec.not_in_use);
        }
        let stored = self.apply(node, &uid, &fields).await?;
        // Leaving a field out clears it only if no other manager has written it.
        if spec.not_in_use.is_empty() && stored["spec"][NOT_IN_USE].get(0).is_some() {
            fields[NOT_IN_USE] = json!([]);
            self.apply(node, &uid, &fields).await?;
        }
        Ok(())
    }

    /// An apply makes an object that is missing, unless it names a UID.
    async fn apply(&self, node: &str, uid: &str, spec: &Value) -> Result<Value, ClusterError> {
        let object = json!({
            "apiVersion": "acn.azure.com/v1alpha",
            "kind": "NodeNetworkConfig",
            "metadata": {"name": node, "namespace": NETWORK_CONFIG_NAMESPACE, "uid": uid},
            "spec": spec,
        });
        let api = resources::network_config(&self.client, Some(node))
            .selection
            .api(&self.client);
        match api
            .patch(
                node,
                &PatchParams::apply(FIELD_MANAGER).force(),
                &Patch::Apply(object),
            )
            .await
        {
            Ok(stored) => stored
                .trimmed()
                .map_err(|error| ClusterError::new(attempt(node), &error)),
            Err(kube::Error::Api(status)) => Err(ClusterError(format!(
                "{}: the API server answered {}: {}",
                attempt(node),
                status.code,
                status.message.trim()
            ))),
            Err(error) => Err(ClusterError::new(attempt(node), &error)),
        }
    }
}

fn attempt(node: &str) -> String {
    format!("cannot write the NodeNetworkConfig {NETWORK_CONFIG_NAMESPACE}/{node}")
}
