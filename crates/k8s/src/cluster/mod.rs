//! The Kubernetes API server as a source.

mod access;
mod client;
mod events;
mod ipam;
mod list;
mod object;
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

use std::convert::identity;
use std::sync::Arc;

use fairlead_model::interner::Interner;
use fairlead_model::network::NetworkConfig;
use fairlead_model::pod::{Node, Pod};
use fairlead_model::{Change, ObjectName};
use serde::de::DeserializeOwned;
use tokio::sync::watch::Receiver;
use tokio::sync::{SetOnce, mpsc};

pub use self::access::Permission;
pub use self::client::Connection;
pub use self::events::{Subject, Warning};
use self::object::Object;
pub use self::release::{Release, Rollout};
use self::requests::NewestVersion;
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

    /// Watches policies, namespaces, the node's pods and the DNS pods. Other pods are watched only while
    /// `remote_pods_wanted`.
    pub async fn watch_policy_inputs(
        &self,
        node: &str,
        remote_pods_wanted: Receiver<bool>,
        reports: &mpsc::Sender<Report>,
    ) {
        let client = &self.client;
        let no_cluster_policies = Report::Changes {
            resource: "networkpolicies",
            changes: vec![Change::ClusterPolicies(
                fairlead_model::Delta::Replace(Vec::new()),
            )],
        };
        _ = reports.send(no_cluster_policies).await;
        let policies = resources::policies(client);
        let namespaces = resources::namespaces(client);
        let local_pods = resources::local_pods(client, node);
        let dns_pods = resources::dns_pods(client);
        // All pods come from one watch cache, so the version of any list tells whether that cache is recent enough.
        let newest_pods = NewestVersion::default();
        tokio::join!(
            policies.follow(reports),
            namespaces.follow(reports),
            local_pods.follow_with(&newest_pods, identity, reports),
            dns_pods.follow_with(&newest_pods, identity, reports),
            self.watch_remote_pods(node, &newest_pods, remote_pods_wanted, reports),
            self.poll_unsupported_policies(reports),
        );
    }

    async fn watch_remote_pods(
        &self,
        node: &str,
        newest: &NewestVersion,
        mut wanted: Receiver<bool>,
        reports: &mpsc::Sender<Report>,
    ) {
        let pods = resources::remote_pods(&self.client, node);
        while wanted.wait_for(|wanted| *wanted).await.is_ok() {
            let mut interner = Interner::default();
            tokio::select! {
                () = pods.follow_with(newest, |pod| interner.share(pod), reports) => return,
                _ = wanted.wait_for(|wanted| !wanted) => {}
            }
            _ = reports
                .send(Report::Unreadable {
                    resource: pods.name,
                    objects: Vec::new(),
                })
                .await;
            _ = reports
                .send(Report::Changes {
                    resource: pods.name,
                    changes: vec![Change::RemotePodsUnwatched],
                })
                .await;
        }
    }

    /// Reads this node's pod of that name. It uses a list, so that it needs no permission to `get`.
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
            Err(kube::Error::Api(status)) => {
                let error = ClusterError(format!("cannot list {plural}: {}", status.message));
                Err(if status.is_forbidden() {
                    ListError::Forbidden(error)
                } else {
                    ListError::Failed(error)
                })
            }
            Err(error) => Err(ListError::Failed(ClusterError::new(
                format!("cannot list {plural}"),
                &error,
            ))),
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

    /// Lists the NodeNetworkConfigs of one node, or of all nodes.
    pub async fn network_configs(&self, node: Option<&str>) -> Result<Vec<NetworkConfig>, ClusterError> {
        resources::valid_network_configs(&self.client, node).fetch().await
    }

    /// Lists the Node of this name, or all Nodes.
    pub async fn nodes(&self, name: Option<&str>) -> Result<Vec<Node>, ClusterError> {
        resources::node(&self.client, name).fetch().await
    }
}
