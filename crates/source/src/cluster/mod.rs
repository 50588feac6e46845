//! The Kubernetes API server as a source.

mod access;
mod client;
mod events;
mod ipam;
mod list;
mod object;
mod proxy;
mod requests;
mod resources;
mod taint;
#[cfg(test)]
mod tests;
mod transport;
mod unsupported;
mod watch;
mod watcher;

use std::convert::identity;

use fairlead_model::pod::Pod;
use fairlead_model::sharing::Commons;
use fairlead_model::{Change, ObjectName};
use tokio::sync::{mpsc, watch::Receiver};

pub use self::access::Right;
pub use self::client::Connection;
pub use self::events::{Subject, Warning};
use self::object::Object;
use self::requests::Newest;
pub use self::taint::{Removal, TaintKey, TaintWatch};
use crate::manifests::{KINDS, Kind, Pruned, Purpose, Reader, Snapshot};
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
        // Both come from one watch cache, so the version of either tells whether that cache is recent enough.
        let newest_pods = Newest::default();
        tokio::join!(
            policies.follow(reports),
            namespaces.follow(reports),
            local_pods.follow_with(&newest_pods, identity, reports),
            self.watch_remote_pods(node, &newest_pods, remote_pods_wanted, reports),
            self.poll_unsupported_policies(reports),
        );
    }

    async fn watch_remote_pods(
        &self,
        node: &str,
        newest: &Newest,
        mut wanted: Receiver<bool>,
        reports: &mpsc::Sender<Report>,
    ) {
        let pods = resources::remote_pods(&self.client, node);
        while wanted.wait_for(|wanted| *wanted).await.is_ok() {
            let mut interner = Commons::default();
            tokio::select! {
                () = pods.follow_with(newest, |pod| interner.share(pod), reports) => return,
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
            let mut unreadable = None;
            let read = |object: Object| match object.parse() {
                Ok(Pruned(value)) => reader.read_live(*kind, value),
                Err(error) => unreadable = Some(format!("{} {}: {error}", kind.name, object.display_name())),
            };
            let outcome = resources::all(&self.client, *kind).each(read).await;
            if let Some(cause) = unreadable {
                return Err(ClusterError(format!("cannot read {cause}")));
            }
            match outcome {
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
