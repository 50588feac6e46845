//! What the agent must be allowed to do, and asking the API server whether we are.

use fairlead_model::pod::{Node, Pod};
use fairlead_model::unsupported::UNSUPPORTED_KINDS;
use fairlead_model::{cluster_policy, dns};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::Api;
use kube::api::PostParams;

use super::{Cluster, ClusterError, NETWORK_CONFIG_NAMESPACE, resources};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    pub group: &'static str,
    pub resource: &'static str,
    /// `None` is the whole cluster.
    pub namespace: Option<&'static str>,
    pub verb: &'static str,
    /// The one object that the agent asks for, if its name is fixed.
    pub name: Option<&'static str>,
    /// The agent asks only for the object that has its node's name.
    of_own_node: bool,
}

impl Permission {
    /// The one permission without which a role still does its job.
    pub const CREATE_EVENTS: Self = Self {
        verb: "create",
        ..Self::list("", "events")
    };
    /// For `--remove-taint`.
    pub const PATCH_NODE: Self = Self {
        verb: "patch",
        ..Self::NODES
    };
    const NODES: Self = Self {
        of_own_node: true,
        ..Self::list("", "nodes")
    };

    pub fn of_policy_role() -> Vec<Self> {
        let policies = Self::list("networking.k8s.io", "networkpolicies");
        let lists = [
            Self::NODES,
            Self::list("", "namespaces"),
            Self::list("", "pods"),
            policies,
        ];
        lists
            .into_iter()
            .flat_map(Self::and_watch)
            .chain([Self::CREATE_EVENTS])
            .collect()
    }

    /// The policy role needs these only where the definition is installed.
    pub fn of_cluster_policies() -> Vec<Self> {
        Self::list(cluster_policy::GROUP, cluster_policy::RESOURCE)
            .and_watch()
            .into()
    }

    /// The policy role needs these only on Linux, while a cluster policy has `domainNames`.
    pub fn of_domain_names() -> Vec<Self> {
        let service = Self {
            namespace: Some(dns::NAMESPACE),
            name: Some(dns::SERVICE),
            ..Self::list("", "services")
        };
        service.and_watch().into()
    }

    /// To report the policies that the policy role does not enforce. Only installed kinds need theirs.
    pub fn of_unsupported_policies() -> Vec<Self> {
        UNSUPPORTED_KINDS
            .iter()
            .map(|kind| Self::list(kind.group, kind.resource))
            .collect()
    }

    pub fn of_snat_role() -> Vec<Self> {
        let configs = Self {
            namespace: Some(NETWORK_CONFIG_NAMESPACE),
            of_own_node: true,
            ..Self::list("acn.azure.com", "nodenetworkconfigs")
        };
        [Self::NODES, configs]
            .into_iter()
            .flat_map(Self::and_watch)
            .collect()
    }

    /// `from_azure`: the pool is a NodeNetworkConfig's. `scarcity`: it heeds ClusterSubnetStates.
    pub fn of_ipam_role(from_azure: bool, scarcity: bool) -> Vec<Self> {
        let azure = |resource| Self {
            namespace: Some(NETWORK_CONFIG_NAMESPACE),
            ..Self::list("acn.azure.com", resource)
        };
        let config = from_azure.then(|| Self {
            of_own_node: true,
            ..azure("nodenetworkconfigs")
        });
        let states = (from_azure && scarcity).then(|| azure("clustersubnetstates"));
        let lists = [Self::NODES, Self::list("", "pods")]
            .into_iter()
            .chain(config)
            .chain(states);
        lists
            .flat_map(Self::and_watch)
            .chain(config.map(|config| Self {
                verb: "patch",
                ..config
            }))
            .collect()
    }

    const fn list(group: &'static str, resource: &'static str) -> Self {
        Self {
            group,
            resource,
            namespace: None,
            verb: "list",
            name: None,
            of_own_node: false,
        }
    }

    fn and_watch(self) -> [Self; 2] {
        [
            self,
            Self {
                verb: "watch",
                ..self
            },
        ]
    }
}

impl Cluster {
    /// Those of `permissions` that our credentials lack. Anyone who is signed in may ask, and nothing is stored.
    pub async fn missing_permissions(
        &self,
        permissions: &[Permission],
        node: Option<&str>,
    ) -> Result<Vec<Permission>, ClusterError> {
        let answers =
            futures::future::try_join_all(permissions.iter().map(|permission| self.may(permission, node)))
                .await?;
        Ok(permissions
            .iter()
            .zip(answers)
            .filter(|(_, allowed)| !allowed)
            .map(|(permission, _)| *permission)
            .collect())
    }

    pub async fn node(&self, name: &str) -> Result<Option<Node>, ClusterError> {
        Ok(resources::node(&self.client, Some(name)).fetch().await?.pop())
    }

    pub async fn local_pods(&self, node: &str) -> Result<Vec<Pod>, ClusterError> {
        resources::local_pods(&self.client, node).fetch().await
    }

    async fn may(&self, permission: &Permission, node: Option<&str>) -> Result<bool, ClusterError> {
        let attributes = ResourceAttributes {
            group: Some(permission.group.into()),
            resource: Some(permission.resource.into()),
            namespace: permission.namespace.map(Into::into),
            verb: Some(permission.verb.into()),
            name: node
                .filter(|_| permission.of_own_node)
                .or(permission.name)
                .map(Into::into),
            ..ResourceAttributes::default()
        };
        let review = SelfSubjectAccessReview {
            spec: SelfSubjectAccessReviewSpec {
                resource_attributes: Some(attributes),
                ..Default::default()
            },
            ..SelfSubjectAccessReview::default()
        };
        match Api::all(self.client.clone())
            .create(&PostParams::default(), &review)
            .await
        {
            Ok(review) => Ok(review.status.is_some_and(|status| status.allowed)),
            Err(kube::Error::Api(status)) => Err(ClusterError(format!(
                "the API server answered {}: {}",
                status.code,
                status.message.trim()
            ))),
            Err(error) => Err(ClusterError::new("cannot reach the API server", &error)),
        }
    }
}
