//! A node's NodeNetworkConfig: the network containers from which Azure gives it pod addresses.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;

use crate::FieldError;
use crate::nnc_status::NncStatus;
use crate::pool_config::PoolConfig;

/// A validated NodeNetworkConfig. It is named after its node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkConfig {
    pub name: String,
    pub namespace: String,
    /// A manifest need not give one.
    pub uid: Option<String>,
    /// The UID in the controller owner reference.
    pub owner_uid: Option<String>,
    pub deleting: bool,
    /// `None` until the control plane has filled in the status, which differs from having no containers.
    pub containers: Option<Vec<NetworkContainer>>,
    /// Only IPAM reads this, so an error here does not stop SNAT.
    pub status: Result<Arc<NncStatus>, FieldError>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkContainer {
    pub id: String,
    /// Empty for an IPv6 container.
    pub pod_subnets: BTreeSet<PodSubnet>,
}

/// An IPv4 pod subnet, with the address under which its pods reach Azure's host services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodSubnet {
    pub cidr: Ipv4Net,

    pub node_ip: Ipv4Addr,
}

/// Why a NodeNetworkConfig does not describe this node's network.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotInEffect {
    #[error("metadata.deletionTimestamp: it is being deleted")]
    Deleting,
    #[error("metadata.ownerReferences: its owner has UID {owner}, but this Node has UID {node}")]
    OtherOwner { owner: String, node: String },
    #[error("status.networkContainers: not filled in yet")]
    NotFilledIn,
}

/// What decides a node's pool besides its NodeNetworkConfig.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolConfigRules {
    pub windows: bool,
    /// A larger IPv6 block in `ipAssignments` is cut to its first of this prefix length.
    pub ipv6_prefix_clamp: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PoolConfigError {
    #[error(transparent)]
    NotInEffect(#[from] NotInEffect),
    #[error(transparent)]
    Invalid(#[from] FieldError),
}

/// A ClusterSubnetState: whether Azure has run out of addresses in a pod subnet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubnetState {
    pub name: String,
    pub exhausted: bool,
}

impl NetworkConfig {
    /// The IPv4 pod subnets of all containers, for the Node with the given UID, if that is known.
    pub fn pod_subnets(&self, node_uid: Option<&str>) -> Result<BTreeSet<PodSubnet>, NotInEffect> {
        Ok(self
            .in_effect(node_uid)?
            .iter()
            .flat_map(|container| &container.pod_subnets)
            .copied()
            .collect())
    }

    /// The pod addresses of all containers, for the same Node.
    pub fn pool_config(
        &self,
        node_uid: Option<&str>,
        rules: PoolConfigRules,
    ) -> Result<PoolConfig, PoolConfigError> {
        self.in_effect(node_uid)?;
        Ok(self
            .status
            .as_ref()
            .map_err(FieldError::clone)?
            .pool_config(rules)?)
    }

    fn in_effect(&self, node_uid: Option<&str>) -> Result<&[NetworkContainer], NotInEffect> {
        if self.deleting {
            return Err(NotInEffect::Deleting);
        }
        // A node replaced under the same name can briefly see its predecessor's object.
        if let Some((owner, node)) = self.owner_uid.as_deref().zip(node_uid)
            && owner != node
        {
            return Err(NotInEffect::OtherOwner {
                owner: owner.into(),
                node: node.into(),
            });
        }
        self.containers.as_deref().ok_or(NotInEffect::NotFilledIn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(owner_uid: Option<&str>) -> NetworkConfig {
        let subnet = PodSubnet {
            cidr: "198.18.0.0/16".parse().unwrap(),
            node_ip: [192, 0, 2, 4].into(),
        };
        let container = |id: &str| NetworkContainer {
            id: id.into(),
            pod_subnets: [subnet].into(),
        };
        NetworkConfig {
            name: "n1".into(),
            namespace: "kube-system".into(),
            uid: None,
            owner_uid: owner_uid.map(Into::into),
            deleting: false,
            containers: Some(vec![container("a"), container("b")]),
            status: Ok(Arc::default()),
        }
    }

    #[test]
    fn containers_in_one_subnet_share_it() {
        assert_eq!(config(None).pod_subnets(None).unwrap().len(), 1);
    }

    #[test]
    fn only_a_known_different_owner_is_refused() {
        for (owner, node) in [(Some("a"), Some("a")), (Some("a"), None), (None, Some("a"))] {
            assert!(config(owner).pod_subnets(node).is_ok(), "{owner:?} {node:?}");
        }
        assert!(matches!(
            config(Some("a")).pod_subnets(Some("b")),
            Err(NotInEffect::OtherOwner { .. })
        ));
    }

    #[test]
    fn a_config_on_its_way_in_or_out_is_not_in_effect() {
        let deleting = NetworkConfig {
            deleting: true,
            ..config(None)
        };
        assert_eq!(deleting.pod_subnets(None), Err(NotInEffect::Deleting));
        let new = NetworkConfig {
            containers: None,
            ..config(None)
        };
        assert_eq!(new.pod_subnets(None), Err(NotInEffect::NotFilledIn));
    }
}
