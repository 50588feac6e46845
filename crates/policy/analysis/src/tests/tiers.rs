//! Edits and rewrites of cluster policies, for the property tests.

use fairlead_model::ObjectName;
use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterRule};
use fairlead_model::policy::ByDirection;
use fairlead_testkit::arbitrary;
use proptest::prelude::*;

use super::Input;

/// A cluster before and after one small edit of its cluster policies or its nodes.
pub fn cluster_change() -> impl Strategy<Value = (Input, Input)> {
    let worlds = (arbitrary::tiers::world(), arbitrary::tiers::world());
    (worlds, 0..9, 0..3_usize, any::<bool>()).prop_map(|((old, other), edit, pods, is_undone)| {
        let mut old = Input::of(&old);
        old.pods.truncate(pods);
        let other = Input::of(&other);
        let spare = other.cluster_policies[0].clone();
        let mut new = old.clone();
        let policy = &mut new.cluster_policies[0];
        match edit {
            0 => policy
                .rules
                .ingress
                .extend(spare.rules.ingress.into_iter().take(1)),
            1 => drop(
                policy
                    .rules
                    .egress
                    .splice(..0, spare.rules.egress.into_iter().take(1)),
            ),
            2 => policy.rules.egress.reverse(),
            3 => policy.rules.ingress.reverse(),
            4 => policy.subject = spare.subject,
            5 => policy.priority = spare.priority,
            6 => policy.tier = spare.tier,
            7 => new.nodes = other.nodes,
            _ => drop(new.cluster_policies.remove(0)),
        }
        let rules = new
            .cluster_policies
            .iter_mut()
            .flat_map(|policy| [&mut policy.rules.ingress, &mut policy.rules.egress]);
        for (index, rule) in rules.flat_map(|rules| rules.iter_mut().enumerate()) {
            rule.index = index;
        }
        if is_undone { (new, old) } else { (old, new) }
    })
}

/// Says the same in other words: one policy for each peer of each rule, with priorities that keep the order.
pub fn rewritten(policies: &[ClusterNetworkPolicy]) -> Vec<ClusterNetworkPolicy> {
    let mut policies = Vec::from_iter(policies);
    policies.sort_by_key(|policy| policy.order());
    let mut parts = Vec::new();
    for policy in policies {
        for (direction, rule) in policy.all_rules() {
            let peers = rule.listed_peers().map(|peer| Some(vec![peer.clone()]));
            for peers in peers.chain(rule.peers.is_none().then_some(None)) {
                let mut rules = ByDirection::<Vec<_>>::default();
                rules[direction].push(ClusterRule {
                    index: 0,
                    peers,
                    ..rule.clone()
                });
                parts.push(ClusterNetworkPolicy {
                    name: ObjectName::cluster_scoped(&format!("part-{}", 1000 - parts.len())),
                    priority: parts.len().try_into().ok(),
                    rules,
                    ..policy.clone()
                });
            }
        }
    }
    parts
}
