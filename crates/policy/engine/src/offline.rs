//! Whole plans from a fixed input, for commands that print instead of enforce.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::labels::{Labels, Requirement, Selector};
use fairlead_model::plan::NodePlan;
use fairlead_model::pod::{Node, PeerNode, Pod};
use fairlead_model::policy::{NetworkPolicy, PodQuery};
use fairlead_model::{Change, Delta, ObjectName, Uid};

use crate::Index;

/// This is not a valid label key, so no real selector can name it.
const PREVIEW_LABEL: &str = "previewed policy";

/// The plan that `changes` add up to, or `None` if they leave out a list that it depends on.
pub fn compile(
    changes: impl IntoIterator<Item = Change>,
    more_node_addresses: &BTreeSet<IpAddr>,
) -> Option<NodePlan> {
    let mut index = Index::new(more_node_addresses.clone());
    for change in changes {
        index.apply(change);
    }
    let mut plan = NodePlan::default();
    plan.apply(&index.flush()?);
    Some(plan)
}

/// The plan for an otherwise empty cluster in which each policy, and it alone, selects a pod of its name.
pub fn preview(
    policies: &[NetworkPolicy],
    cluster_policies: &[ClusterNetworkPolicy],
    node: Option<&Node>,
    nodes: &[PeerNode],
    more_node_addresses: &BTreeSet<IpAddr>,
) -> Option<NodePlan> {
    let mut pods = Vec::new();
    let mut add_pod = |name: &ObjectName| {
        let id = name.to_string();
        let labels = Labels::from_iter([(PREVIEW_LABEL, &*id)]);
        pods.push(Pod::planned(Uid::new(&id), name.clone(), labels));
        Selector::from_iter([Requirement::equals(PREVIEW_LABEL, &id)])
    };
    let policies = Vec::from_iter(policies.iter().map(|policy| NetworkPolicy {
        pod_selector: add_pod(&policy.name),
        ..policy.clone()
    }));
    let cluster_policies = Vec::from_iter(cluster_policies.iter().map(|policy| ClusterNetworkPolicy {
        subject: PodQuery {
            namespaces: Selector::default(),
            pods: add_pod(&policy.name),
        },
        ..policy.clone()
    }));
    let changes = [
        Change::Node(node.cloned()),
        Change::Nodes(Delta::Replace(nodes.into())),
        Change::Namespaces(Delta::Replace(Vec::new())),
        Change::Policies(Delta::Replace(policies)),
        Change::ClusterPolicies(Delta::Replace(cluster_policies)),
        Change::LocalPods(Delta::Replace(pods)),
        Change::RemotePods(Delta::Replace(Vec::new())),
        Change::DnsPods(Delta::Replace(Vec::new())),
    ];
    compile(changes, more_node_addresses)
}
