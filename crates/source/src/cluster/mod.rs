//! The Kubernetes API server as a source.

mod access;
mod client;
mod events;
mod ipam;
mod list;
mod listing;
mod page;
mod resources;
mod taint;
#[cfg(test)]
mod tests;
mod unsupported;
mod watch;

use fairlead_model::pod::Pod;
use fairlead_model::{Change, ObjectName};
use tokio::sync::{mpsc, watch::Receiver};

pub use self::access::Right;
pub use self::client::Connection;
pub use self::events::{Subject, Warning};
use self::listing::News;
pub use self::taint::{TaintKey, TaintWatch};
use crate::manifests::{KINDS, Kind, Purpose, Reader, Snapshot};
use crate::{Report, with_causes};

pub(crate) const NETWORK_CONFIG_NAMESPACE: &str = "kube-system";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClusterError(String);

impl ClusterError {
    fn new(attempt: impl std::fmt::Display, cause: &dyn std::error::Error) -> Self {
        Self(format!("{attempt}: {}", with_causes(cause)))
    }
}

/// Each `watch_*` method runs until it is dropped or its channel is closed.
#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
}

impl Cluster {
    /// Reads the configuration; it sends nothing, so it works while the server is down.
    pub async fn connect(connection: &Connection) -> Result<Self, ClusterError> {
        Ok(Self { client: client::connect(connection).await? })
    }

    pub async fn watch_node(&self, node: &str, reports: &mpsc::Sender<Report>) {
        resources::node(&self.client, Some(node)).follow(reports).await;
    }

    pub async fn watch_network_config(&self, node: &str, reports: &mpsc::Sender<Report>) {
        resources::network_config(&self.client, Some(node)).follow(reports).await;
    }

    /// Policies, namespaces and the node's pods; other pods only while `remote_pods_wanted`.
    pub async fn watch_policy_inputs(
        &self,
        node: &str,
        remote_pods_wanted: Receiver<bool>,
        reports: &mpsc::Sender<Report>,
    ) {
        let client = &self.client;
        let (policies, namespaces) = (resources::policies(client), resources::namespaces(client));
        let local_pods = resources::local_pods(client, node);
        tokio::join!(
            policies.follow_with(News::default(), reports),
            namespaces.follow(reports),
            local_pods.follow(reports),
            self.watch_remote_pods(node, remote_pods_wanted, reports),
        );
    }

    async fn watch_remote_pods(
        &self,
        node: &str,
        mut wanted: Receiver<bool>,
        reports: &mpsc::Sender<Report>,
    ) {
        let pods = resources::remote_pods(&self.client, node);
        while wanted.wait_for(|wanted| *wanted).await.is_ok() {
            tokio::select! {
                () = pods.follow_with(News::default(), reports) => return,
                _ = wanted.wait_for(|wanted| !wanted) => {}
            }
            _ = reports
                .send(Report::Changes { resource: pods.name, changes: vec![Change::RemotePodsUnwatched] })
                .await;
        }
    }

    /// The node's pod of this name as it is now. A list of one, so that it needs no right to `get`.
    pub async fn local_pod(&self, node: &str, name: &ObjectName) -> Result<Option<Pod>, ClusterError> {
        Ok(resources::local_pod(&self.client, node, name).fetch().await?.pop())
    }

    /// Reads, page by page, all that policy needs for `purpose`. A kind that only adds detail may be forbidden.
    pub async fn read_policy_objects(
        &self,
        purpose: Purpose,
        reader: &mut Reader,
    ) -> Result<(), ClusterError> {
        let is_about_policy = |kind: &&Kind| kind.serves(purpose) && kind.serves(Purpose::Questions);
        let mut forbidden = Vec::new();
        for kind in KINDS.iter().filter(is_about_policy) {
            match resources::all(&self.client, *kind)
                .each(|object| reader.read_live(*kind, object))
                .await
                .map(drop)
            {
                Err(kube::Error::Api(status)) if status.is_forbidden() && !kind.decides_verdicts() => {
                    forbidden.push(kind.plural());
                }
                Err(kube::Error::Api(status)) => {
                    return Err(ClusterError(format!("cannot list {}: {}", kind.plural(), status.message)));
                }
                result => result
                    .map_err(|error| ClusterError::new(format!("cannot list {}", kind.plural()), &error))?,
            }
        }
        if !forbidden.is_empty() {
            reader.skip_live(format!("you may not list {}, so they are left out", forbidden.join(", ")));
        }
        Ok(())
    }

    /// That of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The Node and NodeNetworkConfig of one node, or of all.
    pub async fn network_snapshot(&self, node: Option<&str>) -> Result<Snapshot, ClusterError> {
        Ok(Snapshot {
            network_configs: resources::valid_network_configs(&self.client, node).fetch().await?,
            nodes: resources::node(&self.client, node).fetch().await?,
            ..Snapshot::default()
        })
    }
}
