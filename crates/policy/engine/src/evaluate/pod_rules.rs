//! The tiers of one pod in one direction.

use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterTier};
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, Origin, PolicyRule};

use super::matching::cluster_rule_matches;
use super::{Cluster, ClusterMatch, Connection, Lookup, Reason, has_peer, has_port};
use crate::certainty::Certainty;

pub(crate) struct PodRules<'a> {
    pub direction: Direction,
    /// The policies that select the pod, or may, in order of evaluation.
    pub cluster_policies: Vec<(&'a ClusterNetworkPolicy, Certainty)>,
    /// `None` if no NetworkPolicy isolates the pod.
    pub isolating: Option<Vec<(&'a ObjectName, &'a [PolicyRule])>>,
}

impl<'a> PodRules<'a> {
    pub(super) fn of(cluster: &Cluster<'a>, pod: &Pod, direction: Direction) -> Self {
        let cluster_policies = (cluster.cluster_policies().iter())
            .filter(|policy| !policy.rules[direction].is_empty())
            .map(|policy| (*policy, cluster.selects(&policy.subject, pod)))
            .filter(|(_, selects)| *selects != Certainty::No);
        let isolating = cluster.isolating(pod, direction);
        let isolating = Vec::from_iter(isolating.map(|(policy, rules)| (&policy.name, rules)));
        Self {
            direction,
            cluster_policies: cluster_policies.collect(),
            isolating: (!isolating.is_empty()).then_some(isolating),
        }
    }

    /// Returns the rules by which the tiers accept a connection. There are none if it passes only by default.
    pub fn accepting(&self, cluster: &Cluster<'_>, connection: &Connection<'_>) -> Vec<Origin> {
        let lookup = Lookup::default();
        let passes = &mut Vec::new();
        let by_admin = self.in_tier(ClusterTier::Admin, cluster, connection, lookup, passes);
        match by_admin.unwrap_or_else(|| self.after_admin(cluster, connection, lookup, passes)) {
            Reason::Allowed(origins) => origins,
            Reason::Cluster(rule) if rule.action == Action::Accept => vec![rule.origin],
            _ => Vec::new(),
        }
    }

    /// Returns the one of these rules that comes first in the Admin tier, if any is in it.
    pub fn first_in_admin(&self, rules: impl IntoIterator<Item = Origin>) -> Option<Origin> {
        let with_position = |origin: Origin| {
            let position = (self.cluster_policies.iter())
                .position(|(policy, _)| policy.tier == ClusterTier::Admin && policy.name == *origin.policy)?;
            Some((position, origin))
        };
        let first = rules.into_iter().filter_map(with_position).min();
        first.map(|(_, origin)| origin)
    }

    /// Returns what a tier decides, if anything. A Pass is added to `passes`.
    pub(super) fn in_tier(
        &self,
        tier: ClusterTier,
        cluster: &Cluster<'_>,
        connection: &Connection<'_>,
        lookup: Lookup<'_>,
        passes: &mut Vec<ClusterMatch>,
    ) -> Option<Reason> {
        for (policy, selects) in self
            .cluster_policies
            .iter()
            .filter(|(policy, _)| policy.tier == tier)
        {
            for rule in &policy.rules[self.direction] {
                let matches = cluster_rule_matches(cluster, rule, self.direction, connection, lookup);
                let action = match (matches.min(*selects), rule.action) {
                    (Certainty::No, _) | (Certainty::Maybe, Action::Accept) => continue,
                    (Certainty::Maybe, Action::Deny | Action::Pass) => Action::Deny,
                    (Certainty::Yes, action) => action,
                };
                let found = ClusterMatch {
                    tier,
                    origin: origin(&policy.name, rule.index),
                    rule_name: rule.name.clone(),
                    action,
                };
                if action != Action::Pass {
                    return Some(Reason::Cluster(found));
                }
                passes.push(found);
                return None;
            }
        }
        None
    }

    pub(super) fn after_admin(
        &self,
        cluster: &Cluster<'_>,
        connection: &Connection<'_>,
        lookup: Lookup<'_>,
        passes: &mut Vec<ClusterMatch>,
    ) -> Reason {
        let Some(isolating) = &self.isolating else {
            let by_baseline = self.in_tier(ClusterTier::Baseline, cluster, connection, lookup, passes);
            return by_baseline.unwrap_or(Reason::NotIsolated);
        };
        let (_, peer) = connection.ends(self.direction);
        let matching: Vec<_> = (isolating.iter())
            .flat_map(|(policy, rules)| rules.iter().map(move |rule| (*policy, rule)))
            .filter(|(_, rule)| has_port(rule, connection) && has_peer(cluster, rule, peer))
            .map(|(policy, rule)| origin(policy, rule.index))
            .collect();
        if matching.is_empty() {
            return Reason::Denied(isolating.iter().map(|(policy, _)| (*policy).clone()).collect());
        }
        Reason::Allowed(matching)
    }
}

fn origin(policy: &ObjectName, rule: usize) -> Origin {
    Origin {
        policy: Arc::new(policy.clone()),
        rule,
    }
}
