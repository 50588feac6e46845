//! Lists a cluster's objects, and reads them as it would a file's.

use fairlead_k8s::cluster::{Cluster, ClusterError, ListError};

use crate::kinds::{KINDS, Kind};
use crate::parse::DepthLimited;
use crate::{Purpose, Reader, Snapshot};

/// Reads all that policy needs for `purpose`. A kind that only adds detail may be forbidden.
pub async fn read_policy_objects(
    cluster: &Cluster,
    purpose: Purpose,
    reader: &mut Reader,
) -> Result<(), ClusterError> {
    let is_about_policy = |kind: &&Kind| kind.is_needed_for(purpose) && kind.is_needed_for(Purpose::Analysis);
    let mut forbidden = Vec::new();
    for kind in KINDS.iter().filter(is_about_policy) {
        let read = |DepthLimited(object)| reader.read_live(*kind, object);
        match cluster
            .for_each_object(kind.api_version, kind.name, &kind.plural(), read)
            .await
        {
            Ok(()) => {}
            Err(ListError::Forbidden(_)) if !kind.affects_verdicts() => forbidden.push(kind.plural()),
            Err(ListError::Forbidden(error) | ListError::Failed(error)) => return Err(error),
        }
    }
    if !forbidden.is_empty() {
        reader.warn_live_skipped(format!(
            "you may not list {}, so they are left out",
            forbidden.join(", ")
        ));
    }
    Ok(())
}

/// Fetches the Node and NodeNetworkConfig of one node, or of all.
pub async fn network_snapshot(cluster: &Cluster, node: Option<&str>) -> Result<Snapshot, ClusterError> {
    Ok(Snapshot {
        network_configs: cluster.network_configs(node).await?,
        nodes: cluster.nodes(node).await?,
        ..Snapshot::default()
    })
}
