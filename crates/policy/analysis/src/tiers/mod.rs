//! Policies as the analysis sees them: a direction is an ordered list of tiers, and then a default that allows.
//!
//! [`allowed`] defines that meaning once, for sets of ports, for sets of addresses and for formulas.

mod cause;
mod policy;

use fairlead_model::plan::Action;
use fairlead_model::policy::Direction;

pub use self::cause::Cause;
pub(crate) use self::cause::{path, responsible};
pub(crate) use self::policy::{Policy, Rule, is_internal, policies};

/// A set of connections, in any representation.
pub(crate) trait Traffic: Clone {
    fn everything() -> Self;
    fn union(parts: impl Iterator<Item = Self>) -> Self;
    fn minus(self, other: Self) -> Self;
    fn is_nothing(&self) -> bool;
}

/// Returns what `policies`, which are in order, allow in one direction. `selected` gives the traffic whose subject
/// a policy selects, and `matched` the part of it that one of its rules matches, if any.
pub(crate) fn allowed<'p, 'a, T: Traffic>(
    policies: &[&'p Policy<'a>],
    direction: Direction,
    selected: impl Fn(&'p Policy<'a>) -> T,
    matched: impl Fn(&'p Policy<'a>, &'p Rule<'a>) -> Option<T>,
) -> T {
    decided_by(policies, direction, selected, matched, |rule| {
        rule.is_none_or(Rule::is_accept)
    })
}

/// As [`allowed`], for what is decided by an Accept or a Deny that `is_wanted`. `None` is the default.
pub(crate) fn decided_by<'p, 'a, T: Traffic>(
    policies: &[&'p Policy<'a>],
    direction: Direction,
    selected: impl Fn(&'p Policy<'a>) -> T,
    matched: impl Fn(&'p Policy<'a>, &'p Rule<'a>) -> Option<T>,
    is_wanted: impl Fn(Option<&Rule<'a>>) -> bool,
) -> T {
    // The first match wins, so each step back wraps what comes after it.
    let mut wanted = if is_wanted(None) {
        T::everything()
    } else {
        T::union([].into_iter())
    };
    for tier in policies.chunk_by(|a, b| a.tier == b.tier).rev() {
        let next_tier = wanted.clone();
        let isolating = tier.iter().filter(|policy| policy.isolates(direction));
        wanted = wanted.minus(T::union(isolating.map(|policy| selected(policy))));
        let mut rules = Vec::new();
        for policy in tier {
            for rule in policy.rules(direction) {
                let outcome = (rule.action != Action::Pass).then(|| is_wanted(Some(rule)));
                rules.push((outcome, *policy, rule));
            }
        }
        for run in rules.chunk_by(|a, b| a.0 == b.0).rev() {
            let hit = T::union(run.iter().filter_map(|(_, policy, rule)| matched(policy, rule)));
            wanted = match run[0].0 {
                _ if hit.is_nothing() => wanted,
                Some(true) => T::union([hit, wanted].into_iter()),
                Some(false) => wanted.minus(hit),
                None => {
                    let passed = next_tier.clone().minus(T::everything().minus(hit.clone()));
                    T::union([passed, wanted.minus(hit)].into_iter())
                }
            };
        }
    }
    wanted
}

pub(crate) fn opposite(direction: Direction) -> Direction {
    match direction {
        Direction::Ingress => Direction::Egress,
        Direction::Egress => Direction::Ingress,
    }
}

/// Turns a subject and its peer into a source and a destination, and back.
pub(crate) fn oriented<T>(direction: Direction, subject: T, peer: T) -> (T, T) {
    match direction {
        Direction::Ingress => (peer, subject),
        Direction::Egress => (subject, peer),
    }
}
