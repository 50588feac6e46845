//! Whole plans from a fixed input, for commands that print instead of enforce.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::labels::{Labels, Selector};
use fairlead_model::plan::NodePlan;
use fairlead_model::pod::{Lifecycle, Node, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta};

use crate::Index;

/// The plan that `changes` add up to, or `None` if they leave out a list that it depends on.
pub fn compile(
    changes: impl IntoIterator<Item = Change>,
    more_node_addresses: &BTreeSet<IpAddr>,
) -> Option<NodePlan> {
    let mut index = Index::new(more_node_addresses.clone());
    changes.into_iter().for_each(|change| index.apply(change));
    let mut plan = NodePlan::default();
    plan.apply(&index.flush()?);
    Some(plan)
}

/// The plan for one pod, named after `policy` and selected by it alone, in an otherwise empty cluster.
pub fn preview(
    policy: &NetworkPolicy,
    node: Option<&Node>,
    more_node_addresses: &BTreeSet<IpAddr>,
) -> Option<NodePlan> {
    let pod = Pod {
        uid: policy.uid.clone(),
        name: policy.name.clone(),
        labels: Labels::default(),
        node: None,
        addresses: Box::default(),
        host_addresses: Box::default(),
        named_ports: Box::default(),
        host_network: false,
        mirror_of: None,
        lifecycle: Lifecycle::Active,
        created: 0,
    };
    let selecting_it = NetworkPolicy { pod_selector: Selector::default(), ..policy.clone() };
    let changes = [
        Change::Node(node.cloned()),
        Change::Namespaces(Delta::Replace(Vec::new())),
        Change::Policies(Delta::Replace(vec![selecting_it])),
        Change::LocalPods(Delta::Replace(vec![pod])),
        Change::RemotePods(Delta::Replace(Vec::new())),
    ];
    compile(changes, more_node_addresses)
}
