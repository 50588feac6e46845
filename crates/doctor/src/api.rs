//! Fetches what the checks need from the API server. Every request has a timeout.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_k8s::cluster::{
    Channel, Cluster, ClusterError, Connection, Definition, DiscoveryError, Permission,
};
use fairlead_model::network::NetworkConfig;
use fairlead_model::pod::{Node, Pod};
use fairlead_model::unsupported::{LIST_LIMIT, UnsupportedPolicies};

use crate::{IS_LINUX, Options, TIMEOUT};

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    NoKubeconfig(ClusterError),
    #[error(transparent)]
    Failed(ClusterError),
    #[error(transparent)]
    Discovery(DiscoveryError),
    #[error("the API server did not answer within {} s", TIMEOUT.as_secs())]
    Timeout,
}

/// Why a check lacks the data that it needs.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Unavailable<'a> {
    #[error("no kubeconfig")]
    NoKubeconfig,
    #[error("the API server cannot be asked")]
    Unreachable,
    #[error("no --node was given")]
    NoNodeName,
    #[error("{0}")]
    RequestFailed(&'a ApiError),
}

/// What the API server answered, or why it could not be asked.
pub struct ClusterState(Result<Responses, ApiError>);

pub(crate) struct Responses {
    pub needed_rights: usize,
    pub missing_permissions: Vec<Permission>,
    node: Option<NodeState>,
    /// `None` without the policy role.
    pub unsupported: Option<Result<UnsupportedPolicies, ApiError>>,
    /// `None` without the policy role.
    pub cluster_policy: Option<Result<ClusterPolicyApi, ApiError>>,
}

pub(crate) struct ClusterPolicyApi {
    pub definition: Definition,
    /// `None` if no version that we can read is served.
    pub channel: Option<Result<Channel, ApiError>>,
    pub missing_permissions: Vec<Permission>,
}

pub(crate) struct NodeState {
    pub name: String,
    pub found: Result<Option<Node>, ApiError>,
    /// This is also `None` if the roles need no NodeNetworkConfig.
    pub network_config: Result<Option<NetworkConfig>, ApiError>,
    pub pods: Result<Vec<Pod>, ApiError>,
}

/// The outer error means that the user named a cluster that cannot be used. The inner one is a finding.
pub async fn connect(connection: &Connection) -> Result<Result<Cluster, ApiError>, ClusterError> {
    let is_named =
        connection.kubeconfig.is_some() || connection.context.is_some() || connection.server.is_some();
    let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    match Cluster::connect(connection).await {
        Ok(cluster) => Ok(Ok(cluster)),
        Err(error) if is_named => Err(error),
        // The agent would fail on the same service account.
        Err(error) if is_in_pod => Ok(Err(ApiError::Failed(error))),
        Err(error) => Ok(Err(ApiError::NoKubeconfig(error))),
    }
}

impl ClusterState {
    pub async fn fetch(client: Result<Cluster, ApiError>, options: &Options) -> Self {
        match client {
            Ok(cluster) => Self(fetch_all(&cluster, options).await),
            Err(error) => Self(Err(error)),
        }
    }

    pub(crate) fn error(&self) -> Option<&ApiError> {
        self.0.as_ref().err()
    }

    pub(crate) fn responses(&self) -> Result<&Responses, Unavailable<'_>> {
        match &self.0 {
            Ok(responses) => Ok(responses),
            Err(ApiError::NoKubeconfig(_)) => Err(Unavailable::NoKubeconfig),
            Err(_) => Err(Unavailable::Unreachable),
        }
    }

    pub(crate) fn node(&self) -> Result<&NodeState, Unavailable<'_>> {
        self.responses()?.node.as_ref().ok_or(Unavailable::NoNodeName)
    }

    pub(crate) fn pods(&self) -> Result<&[Pod], Unavailable<'_>> {
        self.node()?.pods.as_deref().map_err(Unavailable::RequestFailed)
    }

    /// Returns the addresses that the Node reports, if it could be read.
    pub(crate) fn node_addresses(&self) -> BTreeSet<IpAddr> {
        let node = self
            .node()
            .ok()
            .and_then(|node| node.found.as_ref().ok()?.as_ref());
        node.map(|node| node.addresses.clone()).unwrap_or_default()
    }

    pub(crate) fn unsupported(&self) -> Option<&Result<UnsupportedPolicies, ApiError>> {
        self.responses().ok()?.unsupported.as_ref()
    }
}

async fn fetch_all(cluster: &Cluster, options: &Options) -> Result<Responses, ApiError> {
    let rights = options.rights();
    let mut responses = Responses {
        needed_rights: rights.len(),
        missing_permissions: with_timeout(cluster.missing_permissions(&rights, options.node.as_deref()))
            .await?,
        node: None,
        unsupported: None,
        cluster_policy: None,
    };
    if let Some(name) = &options.node {
        responses.node = Some(fetch_node(cluster, name, options.roles().replaces_cns).await);
    }
    if options.policy {
        let list = async { Ok(cluster.unsupported_policies(LIST_LIMIT).await) };
        responses.unsupported = Some(with_timeout(list).await);
        responses.cluster_policy = Some(fetch_cluster_policy_api(cluster).await);
    }
    Ok(responses)
}

async fn fetch_cluster_policy_api(cluster: &Cluster) -> Result<ClusterPolicyApi, ApiError> {
    let definition = with_timeout(async { Ok(cluster.cluster_policy_definition().await) })
        .await?
        .map_err(ApiError::Discovery)?;
    let channel = match definition.version {
        Some(version) => Some(with_timeout(cluster.cluster_policy_channel(version)).await),
        None => None,
    };
    let mut rights = Permission::of_cluster_policies();
    if IS_LINUX && matches!(channel, Some(Ok(Channel::Experimental))) {
        rights.extend(Permission::of_domain_names());
    }
    Ok(ClusterPolicyApi {
        definition,
        channel,
        missing_permissions: with_timeout(cluster.missing_permissions(&rights, None)).await?,
    })
}

async fn fetch_node(cluster: &Cluster, name: &str, needs_network_config: bool) -> NodeState {
    let network_config = async {
        if !needs_network_config {
            return Ok(None);
        }
        Ok(cluster.network_configs(Some(name)).await?.pop())
    };
    let (found, network_config, pods) = tokio::join!(
        with_timeout(cluster.node(name)),
        with_timeout(network_config),
        with_timeout(cluster.local_pods(name))
    );
    NodeState {
        name: name.into(),
        found,
        network_config,
        pods,
    }
}

async fn with_timeout<T>(request: impl Future<Output = Result<T, ClusterError>>) -> Result<T, ApiError> {
    match tokio::time::timeout(TIMEOUT, request).await {
        Ok(response) => response.map_err(ApiError::Failed),
        Err(_) => Err(ApiError::Timeout),
    }
}
