//! Whole plans from a fixed input, for commands that print instead of enforce.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::labels::{Labels, Requirement, Selector};
use fairlead_model::plan::NodePlan;
use fairlead_model::pod::{Node, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta, Uid};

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
    node: Option<&Node>,
    more_node_addresses: &BTreeSet<IpAddr>,
) -> Option<NodePlan> {
    let (pods, policies) = policies
        .iter()
        .map(|policy| {
            let labels = Labels::from_iter([(PREVIEW_LABEL, &*policy.name.name)]);
            let pod = Pod::planned(Uid::new(&policy.name.to_string()), policy.name.clone(), labels);
            let pod_selector = Selector::from_iter([Requirement::equals(PREVIEW_LABEL, &policy.name.name)]);
            (
                pod,
                NetworkPolicy {
                    pod_selector,
                    ..policy.clone()
                },
            )
        })
        .unzip();
    let changes = [
        Change::Node(node.cloned()),
        Change::Namespaces(Delta::Replace(Vec::new())),
        Change::Policies(Delta::Replace(policies)),
        Change::LocalPods(Delta::Replace(pods)),
        Change::RemotePods(Delta::Replace(Vec::new())),
        Change::DnsPods(Delta::Replace(Vec::new())),
    ];
    compile(changes, more_node_addresses)
}
