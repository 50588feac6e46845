//! The questions to the API server, none of which waits for long.

use fairlead_k8s::cluster::{Cluster, ClusterError, Connection, Right};
use fairlead_model::network::NetworkConfig;
use fairlead_model::pod::{Node, Pod};
use fairlead_model::unsupported::UnsupportedPolicies;

use super::{Roles, TIMEOUT};
use crate::commands::unsupported::LIST_LIMIT;
use crate::progress;

pub enum Answers {
    NoKubeconfig(String),
    NoAnswer(String),
    Given {
        asked: usize,
        missing: Vec<Right>,
        node: Option<Box<NodeAnswers>>,
        /// `None` without the policy role.
        unsupported: Option<Result<UnsupportedPolicies, String>>,
    },
}

pub struct NodeAnswers {
    pub name: String,
    pub found: Result<Option<Node>, String>,
    /// `None` too if it was not asked for.
    pub network_config: Result<Option<NetworkConfig>, String>,
    pub pods: Result<Vec<Pod>, String>,
}

impl Answers {
    /// The node's pods, or why they are not known.
    pub fn pods(&self) -> Result<&[Pod], &str> {
        self.node()?.pods.as_deref().map_err(String::as_str)
    }

    pub fn node(&self) -> Result<&NodeAnswers, &str> {
        match self {
            Self::Given { node, .. } => node.as_deref().ok_or("no --node was given"),
            _ => Err(self.excuse()),
        }
    }

    pub fn unsupported(&self) -> Option<&Result<UnsupportedPolicies, String>> {
        if let Self::Given { unsupported, .. } = self {
            unsupported.as_ref()
        } else {
            None
        }
    }

    pub fn excuse(&self) -> &'static str {
        if matches!(self, Self::NoKubeconfig(_)) {
            "no kubeconfig"
        } else {
            "the API server cannot be asked"
        }
    }
}

/// It is an error only if a cluster was named, and cannot be used as named.
pub fn ask(
    connection: &Connection,
    rights: &[Right],
    node: Option<&str>,
    roles: Roles,
) -> anyhow::Result<Answers> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let Connection {
        kubeconfig,
        context,
        server,
    } = connection;
    let answers = match runtime.block_on(Cluster::connect(connection)) {
        Ok(cluster) => progress::during("Asking the API server".into(), || {
            runtime.block_on(ask_cluster(&cluster, rights, node, roles))
        }),
        Err(error) if kubeconfig.is_some() || context.is_some() || server.is_some() => {
            return Err(error.into());
        }
        // In a pod, the agent would fail on the same service account.
        Err(error) if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
            Answers::NoAnswer(error.to_string())
        }
        Err(error) => Answers::NoKubeconfig(error.to_string()),
    };
    // Dropping it would wait for a name lookup that hangs.
    runtime.shutdown_background();
    Ok(answers)
}

async fn ask_cluster(cluster: &Cluster, rights: &[Right], node: Option<&str>, roles: Roles) -> Answers {
    let missing = match in_time(cluster.missing_rights(rights, node)).await {
        Ok(missing) => missing,
        Err(error) => return Answers::NoAnswer(error),
    };
    let node = match node {
        Some(name) => {
            let network_config = async {
                if !roles.replaces_cns {
                    return Ok(None);
                }
                Ok(fairlead_manifests::live::network_snapshot(cluster, node)
                    .await?
                    .network_configs
                    .pop())
            };
            let (found, network_config, pods) = tokio::join!(
                in_time(cluster.node(name)),
                in_time(network_config),
                in_time(cluster.local_pods(name))
            );
            Some(Box::new(NodeAnswers {
                name: name.into(),
                found,
                network_config,
                pods,
            }))
        }
        None => None,
    };
    let unsupported = if roles.policy {
        Some(in_time(async { Ok(cluster.unsupported_policies(LIST_LIMIT).await) }).await)
    } else {
        None
    };
    Answers::Given {
        asked: rights.len(),
        missing,
        node,
        unsupported,
    }
}

async fn in_time<T>(question: impl Future<Output = Result<T, ClusterError>>) -> Result<T, String> {
    match tokio::time::timeout(TIMEOUT, question).await {
        Ok(answer) => answer.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "the API server did not answer within {} s",
            TIMEOUT.as_secs()
        )),
    }
}
