//! The Kubernetes API server as a source.

mod access;
mod agents;
mod client;
mod cluster_policies;
mod discovery;
mod events;
mod ipam;
mod list;
mod object;
mod policy_inputs;
mod port_forward;
mod proxy;
mod release;
mod requests;
mod resources;
mod retry;
mod taint;
#[cfg(test)]
mod tests;
mod transport;
mod unsupported;
mod watch;
mod watcher;

use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::network::NetworkConfig;
use fairlead_model::pod::{Node, Pod};
use serde::de::DeserializeOwned;
use tokio::sync::{SetOnce, mpsc};

pub use self::access::Permission;
pub use self::agents::{Agents, Target};
pub use self::client::Connection;
pub use self::cluster_policies::{ClusterPolicyObjects, LastKnown};
pub use self::discovery::{Channel, Definition, DiscoveryError};
pub use self::events::{Subject, Warning};
use self::object::Object;
pub use self::policy_inputs::{Demand, PolicySubscription};
pub use self::port_forward::{AgentClient, AgentError, QueryPort, Reply};
pub use self::release::{Release, Rollout};
pub use self::taint::{Removal, TaintKey, TaintWatch};
use crate::{Report, with_causes};

pub const NETWORK_CONFIG_NAMESPACE: &str = "kube-system";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClusterError(String);

impl ClusterError {
    fn new(attempt: impl std::fmt::Display, cause: &dyn std::error::Error) -> Self {
        Self(format!("{attempt}: {}", with_causes(cause)))
    }

    pub fn with_advice(self, advice: &str) -> Self {
        Self(format!("{}; {advice}", self.0))
    }
}

pub enum ListError {
    Forbidden(ClusterError),
    Failed(ClusterError),
}

/// The client, once its configuration could be read.
pub type DeferredClient = Arc<SetOnce<Cluster>>;

/// Each `watch_*` method runs until it is dropped or its channel is closed.
#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
}

impl Cluster {
    /// Reads the configuration; it sends nothing, so it works while the server is down.
    pub async fn connect(connection: &Connection) -> Result<Self, ClusterError> {
        Ok(Self {
            client: client::connect(connection).await?,
        })
    }

    pub async fn watch_node(&self, node: &str, reports: &mpsc::Sender<Report>) {
        resources::node(&self.client, Some(node)).follow(reports).await;
    }

    pub async fn watch_network_config(&self, node: &str, reports: &mpsc::Sender<Report>) {
        resources::network_config(&self.client, Some(node))
            .follow(reports)
            .await;
    }

    /// Reads a node's pod of that name. It uses a list, so that it needs no permission to `get`.
    pub async fn local_pod(&self, node: &str, name: &ObjectName) -> Result<Option<Pod>, ClusterError> {
        Ok(resources::local_pod(&self.client, node, name)
            .fetch()
            .await?
            .pop())
    }

    /// Returns the namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Passes on every object of a kind, in one namespace or in all, page by page.
    pub async fn for_each_object<T: DeserializeOwned>(
        &self,
        api_version: &str,
        kind: &str,
        plural: &str,
        namespace: Option<&str>,
        mut take: impl FnMut(T),
    ) -> Result<(), ListError> {
        let mut unreadable = None;
        let read = |object: Object| match object.parse() {
            Ok(parsed) => take(parsed),
            Err(error) => unreadable = Some(format!("cannot read {kind} {}: {error}", object.display_name())),
        };
        let mut selection = resources::all(&self.client, api_version, kind, plural);
        selection.namespace = namespace.map(Into::into);
        match selection.each(read).await {
            Ok(()) => unreadable.map_or(Ok(()), |message| Err(ListError::Failed(ClusterError(message)))),
            Err(kube::Error::Api(status)) if status.code != 401 => {
                let error = ClusterError(format!("cannot list {plural}: {}", status.message));
                Err(if status.is_forbidden() {
                    ListError::Forbidden(error)
                } else {
                    ListError::Failed(error)
                })
            }
            Err(error) => {
                let message = format!("cannot list {plural}: {}", list::describe(&error));
                Err(ListError::Failed(ClusterError(message)))
            }
        }
    }

    /// Reads one Namespace, which a role in it can allow. Returns `None` if that is forbidden.
    pub async fn namespace<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ClusterError> {
        let failed = |error: &dyn std::error::Error| {
            ClusterError::new(format!("cannot read the namespace {name}"), error)
        };
        let namespaces = resources::all(&self.client, "v1", "Namespace", "namespaces");
        match namespaces.api(&self.client).get(name).await {
            Ok(object) => object.parse().map(Some).map_err(|error| failed(&error)),
            Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(None),
            Err(error) => Err(failed(&error)),
        }
    }

    /// Whether the server says that there is no such Namespace. A refusal or a failure says nothing.
    pub async fn lacks_namespace(&self, name: &str) -> bool {
        let namespaces = resources::all(&self.client, "v1", "Namespace", "namespaces");
        let answer = namespaces.api(&self.client).get(name).await;
        matches!(answer, Err(kube::Error::Api(status)) if status.code == 404)
    }

    /// Lists the NodeNetworkConfigs of one node, or of all nodes.
    pub async fn network_configs(&self, node: Option<&str>) -> Result<Vec<NetworkConfig>, ClusterError> {
        resources::valid_network_configs(&self.client, node).fetch().await
    }

    /// Lists the Node of this name, or all Nodes.
    pub async fn nodes(&self, name: Option<&str>) -> Result<Vec<Node>, ClusterError> {
        resources::node(&self.client, name).fetch().await
    }
}
