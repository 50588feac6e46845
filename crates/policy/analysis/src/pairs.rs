//! Finds the pairs of groups that may connect, without trying each pair.
//!
//! A selector is *narrow* if it matches few groups, and the pairs that such a selector relates are listed. Any other
//! pair depends only on the remaining rules of its two ends. Few groups differ in those, so one pair stands for many.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use fairlead_model::policy::{ByDirection, Direction};

use crate::classes::Side;
use crate::matrix::{Comparison, Group};
use crate::tiers::opposite;

pub(crate) struct Pairs {
    /// For each group, its peers by a narrow selector of either end, in order.
    pub related: ByDirection<Vec<Vec<usize>>>,
    /// The groups that can allow an unrelated peer. Those of one list treat every such peer alike.
    pub alike: ByDirection<Vec<Vec<usize>>>,
}

impl Pairs {
    pub fn of(comparison: &Comparison<'_, '_>, groups: &[Group]) -> Self {
        let mut matched = vec![Vec::new(); comparison.after.query_count()];
        for (position, group) in groups.iter().enumerate() {
            for (side, class) in comparison.classes(group) {
                for query in &side.classes[class].queries {
                    if matched[*query].last() != Some(&position) {
                        matched[*query].push(position);
                    }
                }
            }
        }
        let is_wide = Vec::from_iter(matched.iter().map(|found| found.len() > groups.len().isqrt()));
        let mut related = ByDirection::from_fn(|_| vec![Vec::new(); groups.len()]);
        for (subject, group) in groups.iter().enumerate() {
            for direction in Direction::BOTH {
                let classes = comparison.classes(group);
                let queries = classes.flat_map(|(side, class)| side.queries_of(class, direction));
                let narrow = BTreeSet::from_iter(queries.filter(|query| !is_wide[*query]));
                for &peer in narrow.into_iter().flat_map(|query| &matched[query]) {
                    if group.is_compared_with(&groups[peer]) {
                        related[direction][subject].push(peer);
                        related[opposite(direction)][peer].push(subject);
                    }
                }
            }
        }
        for peers in related.ingress.iter_mut().chain(&mut related.egress) {
            peers.sort_unstable();
            peers.dedup();
        }
        let alike = ByDirection::from_fn(|direction| alike(comparison, groups, direction, &is_wide));
        Self { related, alike }
    }

    /// Returns those of `peers` that no narrow selector relates to `subject`.
    pub fn unrelated<'p>(
        &'p self,
        direction: Direction,
        subject: usize,
        peers: &'p [usize],
    ) -> impl Iterator<Item = usize> + 'p {
        let mut related = &self.related[direction][subject][..];
        peers.iter().copied().filter(move |peer| {
            while let [first, rest @ ..] = related
                && first < peer
            {
                related = rest;
            }
            related.first() != Some(peer)
        })
    }
}

/// What a policy does to unrelated peers.
#[derive(Clone, Copy)]
struct Treatment {
    /// Policies with the same number do the same.
    number: usize,
    isolates: bool,
    accepts: bool,
}

fn alike(
    comparison: &Comparison<'_, '_>,
    groups: &[Group],
    direction: Direction,
    is_wide: &[bool],
) -> Vec<Vec<usize>> {
    let after = comparison.after;
    let mut numbers = HashMap::new();
    let mut treatments = Vec::new();
    for side in [after].into_iter().chain(comparison.before) {
        let mut of_side = Vec::new();
        for policy in &side.policies {
            let mut rules = Vec::new();
            let mut accepts = false;
            for rule in policy.rules(direction) {
                let mut queries = Vec::from_iter(side.positions(rule));
                queries.retain(|query| is_wide[*query]);
                if !queries.is_empty() || !rule.addresses.is_empty() {
                    accepts |= rule.is_accept();
                    let addresses = [&rule.networks, &rule.addresses];
                    rules.push((rule.action, queries, addresses, &rule.ports, &rule.named_ports));
                }
            }
            let isolates = policy.isolates(direction);
            of_side.push((isolates || !rules.is_empty()).then(|| Treatment {
                number: number(&mut numbers, (policy.tier, isolates, rules)),
                isolates,
                accepts,
            }));
        }
        treatments.push(of_side);
    }
    let treatments_of = |side: &Side<'_>, class: usize| {
        let of_side = &treatments[usize::from(!std::ptr::addr_eq(side, after))];
        let policies = side.classes[class].policies.iter();
        Vec::from_iter(policies.filter_map(|policy| of_side[*policy]))
    };

    let mut positions = HashMap::new();
    let mut alike = Vec::<Vec<_>>::new();
    for (position, group) in groups.iter().enumerate() {
        let is_open = group.parts.iter().any(|(class, _)| {
            let treatments = treatments_of(after, *class);
            treatments.iter().any(|found| found.accepts) || !treatments.iter().any(|found| found.isolates)
        });
        if !is_open {
            continue;
        }
        let shape = Vec::from_iter(group.parts.iter().map(|(_, earlier)| earlier.len()));
        let classes = comparison.classes(group).map(|(side, class)| {
            let mut policies = Vec::from_iter(treatments_of(side, class).iter().map(|found| found.number));
            policies.dedup();
            let class = &side.classes[class];
            let queries = Vec::from_iter(class.queries.iter().filter(|query| is_wide[**query]));
            (policies, queries, &class.network)
        });
        let key = (
            group.is_changed,
            group.is_in_scope,
            shape,
            Vec::from_iter(classes),
        );
        let list = number(&mut positions, key);
        alike.resize_with(positions.len(), Vec::new);
        alike[list].push(position);
    }
    alike
}

fn number<T: Hash + Eq>(numbers: &mut HashMap<T, usize>, value: T) -> usize {
    let next = numbers.len();
    *numbers.entry(value).or_insert(next)
}
