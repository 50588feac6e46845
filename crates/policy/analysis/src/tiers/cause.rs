//! Finds the rules and policies that are responsible for a verdict.

use std::fmt;

use fairlead_model::plan::{Action, TierKind};
use fairlead_model::policy::Direction;
use fairlead_model::{ObjectName, cluster_policy};

use super::{Policy, Rule, Traffic};

/// What is responsible for a verdict at one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause<'a> {
    pub tier: TierKind,
    pub policy: &'a ObjectName,
    pub direction: Direction,
    /// The position of the rule. With `None`, the policy denies by isolating the pod.
    pub rule: Option<usize>,
    pub action: Action,
    /// It leads to a denial. In a diff, it is then on the other side than the rules that allow.
    pub is_denial: bool,
}

impl Cause<'_> {
    pub fn rule_path(&self) -> Option<String> {
        Some(format!("spec.{}[{}]", self.direction.name(), self.rule?))
    }
}

/// Names the policy and its rule.
impl fmt::Display for Cause<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tier != TierKind::NetworkPolicy {
            write!(f, "{} ", cluster_policy::KIND)?;
        }
        write!(f, "{}", self.policy)?;
        self.rule_path().map_or(Ok(()), |rule| write!(f, " {rule}"))
    }
}

/// Returns the rules that decide or pass on any of `traffic`, and the policies that deny any by isolation.
/// All of `policies` select the subject.
pub(crate) fn path<'p, 'a, T: Traffic>(
    policies: &[&'p Policy<'a>],
    direction: Direction,
    traffic: T,
    matched: impl Fn(&'p Rule<'a>) -> Option<T>,
) -> Vec<Cause<'a>> {
    let mut causes = Vec::new();
    let mut undecided = traffic;
    for tier in policies.chunk_by(|a, b| a.tier == b.tier) {
        let mut unmatched = undecided.clone();
        for policy in tier {
            for rule in policy.rules(direction) {
                // NetworkPolicy has no order, so each of its rules that matches counts.
                let arriving = if policy.is_cluster_wide() {
                    &unmatched
                } else {
                    &undecided
                };
                let hit =
                    matched(rule).map(|matched| arriving.clone().minus(arriving.clone().minus(matched)));
                let Some(hit) = hit.filter(|hit| !hit.is_nothing()) else {
                    continue;
                };
                causes.push(policy.cause(direction, Some(rule)));
                if policy.is_cluster_wide() && rule.action != Action::Pass {
                    undecided = undecided.minus(hit.clone());
                }
                unmatched = unmatched.minus(hit);
            }
        }
        let isolating = Vec::from_iter(tier.iter().filter(|policy| policy.isolates(direction)));
        if !isolating.is_empty() {
            let denying = isolating.into_iter().filter(|_| !unmatched.is_nothing());
            causes.extend(denying.map(|policy| policy.cause(direction, None)));
            break;
        }
    }
    causes
}

/// Compares the [`path`] on which something is allowed with that on which the other side denies it.
pub(crate) fn responsible<'a>(allowing: &[Cause<'a>], denying: &[Cause<'a>]) -> Vec<Cause<'a>> {
    let is_own_pass = |cause: &Cause<'_>, others: &[Cause<'_>]| {
        let is_same = |other: &Cause<'_>| other.action == Action::Pass && other.policy == cause.policy;
        cause.action == Action::Pass && !others.iter().any(is_same)
    };
    // A denial behind the rule that now accepts need not have changed at all.
    let is_overridden = |denial: &Cause<'_>| {
        let mut accepts = allowing.iter().filter(|cause| cause.action == Action::Accept);
        accepts.any(|accept| accept.tier < denial.tier || accept.tier == denial.tier && denial.rule.is_none())
    };
    let allows = allowing
        .iter()
        .filter(|cause| cause.action == Action::Accept || is_own_pass(cause, denying));
    let denies = denying.iter().filter(|cause| {
        (cause.action == Action::Deny || is_own_pass(cause, allowing)) && !is_overridden(cause)
    });
    let denies = denies.map(|cause| Cause {
        is_denial: true,
        ..*cause
    });
    allows.copied().chain(denies).collect()
}
