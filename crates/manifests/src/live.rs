//! Lists a cluster's objects, and reads them as it would a file's.

use fairlead_k8s::cluster::{Cluster, ClusterError, ListError};
use fairlead_model::cluster_policy::{GROUP, KIND, RESOURCE};
use fairlead_model::inventory::Hidden;

use crate::kinds::{Category, KINDS, Kind};
use crate::parse::DepthLimited;
use crate::reader::LiveScope;
use crate::{Purpose, Reader, Snapshot};

/// Reads all that policy needs for `purpose`. A kind that only adds detail may be forbidden. If another
/// is, analysis makes do with the reader's default namespace.
pub async fn read_policy_objects(
    cluster: &Cluster,
    purpose: Purpose,
    reader: &mut Reader,
) -> Result<(), ClusterError> {
    reader.start_live(LiveScope::Cluster);
    match read_kinds(cluster, purpose, None, reader).await {
        Ok(()) => Ok(()),
        Err(ListError::Forbidden(_)) if purpose == Purpose::Analysis => read_namespace(cluster, reader).await,
        Err(ListError::Forbidden(error) | ListError::Failed(error)) => Err(error),
    }
}

/// Nothing of other namespaces is kept, since pods without their policies would seem open.
async fn read_namespace(cluster: &Cluster, reader: &mut Reader) -> Result<(), ClusterError> {
    let name = reader.default_namespace().to_owned();
    reader.start_live(LiveScope::Namespace(name.as_str().into()));
    match read_kinds(cluster, Purpose::Analysis, Some(&name), reader).await {
        Ok(()) => {}
        Err(ListError::Forbidden(error)) => {
            return Err(error.with_advice("name a namespace that you may read with -n"));
        }
        Err(ListError::Failed(error)) => return Err(error),
    }
    let message = format!(
        "you may read only the namespace {name}. Other namespaces' pods count as outside addresses, and their \
         policies and the agents' settings are unknown"
    );
    let hides = Hidden::Outside(name.as_str().into());
    reader.add_gap(format!("every namespace but {name}"), hides, "", None, message);
    match cluster.namespace(&name).await? {
        Some(DepthLimited(object)) => reader.read_live(Kind::NAMESPACE, object),
        None => {
            let gap = format!("the labels of the namespace {name}");
            let message = format!("you may not read {gap}, so it counts as having none");
            reader.add_gap(gap, Hidden::Nothing, "", None, message);
        }
    }
    Ok(())
}

async fn read_kinds(
    cluster: &Cluster,
    purpose: Purpose,
    namespace: Option<&str>,
    reader: &mut Reader,
) -> Result<(), ListError> {
    // A cluster mirrors its Endpoints as EndpointSlices.
    let is_listed = |kind: &&Kind| {
        kind.is_needed_for(purpose)
            && kind.is_needed_for(Purpose::Analysis)
            && kind.category != Category::Endpoints
            // It may not be installed.
            && kind.category != Category::ClusterPolicy
            && (namespace.is_none() || kind.category != Category::Namespace)
    };
    let mut forbidden = Vec::new();
    for kind in KINDS.iter().filter(is_listed) {
        let read = |DepthLimited(object)| reader.read_live(*kind, object);
        let namespace = namespace.filter(|_| kind.is_namespaced());
        match cluster
            .for_each_object(kind.api_version, kind.name, &kind.plural(), namespace, read)
            .await
        {
            Err(ListError::Forbidden(_)) if !kind.affects_verdicts() => forbidden.push(kind.plural()),
            result => result?,
        }
    }
    if let Err(cause) = read_cluster_policies(cluster, reader).await {
        let message = format!("{cause}, so guardrails are left out");
        let gap = "the cluster's ClusterNetworkPolicies".into();
        reader.add_gap(gap, Hidden::Anywhere, "", None, message);
    }
    if !forbidden.is_empty() {
        let kinds = forbidden.join(", ");
        let message = format!("you may not list {kinds}, so they are left out");
        reader.add_gap(
            format!("the cluster's {kinds}"),
            Hidden::Nothing,
            "",
            None,
            message,
        );
    }
    Ok(())
}

/// A cluster without the definition has none. The error says why some may have been missed.
async fn read_cluster_policies(cluster: &Cluster, reader: &mut Reader) -> Result<(), String> {
    let definition = cluster.cluster_policy_definition().await;
    let definition = definition.map_err(|error| error.to_string())?;
    let Some(version) = definition.version else {
        return definition.unreadable_reason().map_or(Ok(()), Err);
    };
    let read = |DepthLimited(object)| reader.read_live(Kind::CLUSTER_POLICY, object);
    cluster
        .for_each_object(&format!("{GROUP}/{version}"), KIND, RESOURCE, None, read)
        .await
        .map_err(|(ListError::Forbidden(error) | ListError::Failed(error))| error.to_string())
}

/// Fetches the Node and NodeNetworkConfig of one node, or of all.
pub async fn network_snapshot(cluster: &Cluster, node: Option<&str>) -> Result<Snapshot, ClusterError> {
    Ok(Snapshot {
        network_configs: cluster.network_configs(node).await?,
        nodes: cluster.nodes(node).await?,
        ..Snapshot::default()
    })
}
