//! The latest Node and NodeNetworkConfig from the source, and whether they are enough to act on.

use std::collections::BTreeSet;

use fairlead_model::network::{NetworkConfig, NotInEffect, PodSubnet};
use fairlead_model::pod::Node;
use fairlead_model::{Change, FieldError, Uid};

/// Why the source gives no subnets now. The rules then stay as they were.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum NoConfig {
    #[error("not received yet")]
    NotReceived,
    #[error("its Node is not received yet")]
    NodeNotReceived,
    #[error("there is none")]
    Absent,
    #[error("it has an owner, but there is no Node of this name")]
    NoNode,
    #[error(transparent)]
    Invalid(FieldError),
    #[error(transparent)]
    NotInEffect(NotInEffect),
}

pub(super) struct SourceState {
    node: Result<Node, NoConfig>,
    config: Result<NetworkConfig, NoConfig>,
}

impl SourceState {
    pub fn new() -> Self {
        Self {
            node: Err(NoConfig::NodeNotReceived),
            config: Err(NoConfig::NotReceived),
        }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Node(node) => self.node = node.ok_or(NoConfig::NoNode),
            Change::NetworkConfig(None) => self.config = Err(NoConfig::Absent),
            Change::NetworkConfig(Some(config)) => self.config = config.map_err(NoConfig::Invalid),
            _ => {}
        }
    }

    pub fn subnets(&self) -> Result<BTreeSet<PodSubnet>, NoConfig> {
        let config = self.config.as_ref().map_err(NoConfig::clone)?;
        let node_uid = match &self.node {
            Ok(node) => node.uid.as_ref().map(Uid::as_str),
            Err(_) if config.owner_uid.is_none() => None,
            Err(no_config) => return Err(no_config.clone()),
        };
        config.pod_subnets(node_uid).map_err(NoConfig::NotInEffect)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(owner_uid: Option<&str>) -> Change {
        Change::NetworkConfig(Some(Ok(NetworkConfig {
            name: "n1".into(),
            namespace: "kube-system".into(),
            uid: None,
            owner_uid: owner_uid.map(Into::into),
            deleting: false,
            containers: Some(vec![]),
            status: Ok(Default::default()),
        })))
    }

    fn node(uid: &str) -> Change {
        Change::Node(Some(Node {
            name: "n1".into(),
            uid: Some(Uid::new(uid)),
            ..Node::default()
        }))
    }

    #[test]
    fn an_owned_config_counts_only_while_its_node_is_known() {
        let mut source = SourceState::new();
        let mut after = |change| {
            source.apply(change);
            source.subnets().err()
        };
        assert_eq!(after(config(Some("a"))), Some(NoConfig::NodeNotReceived));
        assert_eq!(after(node("a")), None);
        assert_eq!(after(Change::Node(None)), Some(NoConfig::NoNode));
        assert!(matches!(
            after(node("b")),
            Some(NoConfig::NotInEffect(NotInEffect::OtherOwner { .. }))
        ));
        assert_eq!(after(config(Some("b"))), None);
        assert_eq!(after(Change::NetworkConfig(None)), Some(NoConfig::Absent));
    }

    #[test]
    fn a_config_with_no_owner_needs_no_node() {
        let mut source = SourceState::new();
        source.apply(config(None));
        assert_eq!(source.subnets(), Ok(BTreeSet::new()));
    }
}
