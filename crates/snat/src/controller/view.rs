//! What the source has said so far, and whether that is enough to act on.

use std::collections::BTreeSet;

use fairlead_model::network::{NetworkConfig, NotInEffect, PodSubnet};
use fairlead_model::pod::Node;
use fairlead_model::{Change, FieldError, Uid};

/// Why the source gives no subnets now. Whatever was wanted before is still wanted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Lack {
    #[error("not received yet")]
    Unheard,
    #[error("its Node is not received yet")]
    NodeUnheard,
    #[error("there is none")]
    Absent,
    #[error("it has an owner, but there is no Node of this name")]
    NoNode,
    #[error(transparent)]
    Invalid(FieldError),
    #[error(transparent)]
    NotInEffect(NotInEffect),
}

pub(super) struct View {
    node: Result<Node, Lack>,
    config: Result<NetworkConfig, Lack>,
}

impl View {
    pub fn new() -> Self {
        Self {
            node: Err(Lack::NodeUnheard),
            config: Err(Lack::Unheard),
        }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Node(node) => self.node = node.ok_or(Lack::NoNode),
            Change::NetworkConfig(None) => self.config = Err(Lack::Absent),
            Change::NetworkConfig(Some(config)) => self.config = config.map_err(Lack::Invalid),
            _ => {}
        }
    }

    pub fn subnets(&self) -> Result<BTreeSet<PodSubnet>, Lack> {
        let config = self.config.as_ref().map_err(Lack::clone)?;
        let node_uid = match &self.node {
            Ok(node) => node.uid.as_ref().map(Uid::as_str),
            Err(_) if config.owner_uid.is_none() => None,
            Err(lack) => return Err(lack.clone()),
        };
        config.pod_subnets(node_uid).map_err(Lack::NotInEffect)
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
        let mut view = View::new();
        let mut after = |change| {
            view.apply(change);
            view.subnets().err()
        };
        assert_eq!(after(config(Some("a"))), Some(Lack::NodeUnheard));
        assert_eq!(after(node("a")), None);
        assert_eq!(after(Change::Node(None)), Some(Lack::NoNode));
        assert!(matches!(
            after(node("b")),
            Some(Lack::NotInEffect(NotInEffect::OtherOwner { .. }))
        ));
        assert_eq!(after(config(Some("b"))), None);
        assert_eq!(after(Change::NetworkConfig(None)), Some(Lack::Absent));
    }

    #[test]
    fn a_config_with_no_owner_needs_no_node() {
        let mut view = View::new();
        view.apply(config(None));
        assert_eq!(view.subnets(), Ok(BTreeSet::new()));
    }
}
