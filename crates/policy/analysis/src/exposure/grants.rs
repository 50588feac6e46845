//! Lists the ways in which a change can let an end allow more.
//!
//! What an end newly allows is either accepted by a rule, or was denied by a Deny or by isolation that no longer
//! applies. Each of those is a *grant*. Most grants have not changed, and need asking only about pods that have.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::plan::{Action, TierKind};
use fairlead_model::policy::{ByDirection, Direction, PodQuery};

use super::question::Known;
use super::search::Search;
use crate::classes::{Member, Side};
use crate::tiers::{Policy, Rule};

/// One way for an end to allow a connection.
pub(super) struct Grant<'s, 'a> {
    pub direction: Direction,
    /// Without a rule, it is the policy that isolated the subject before, if any did.
    pub policy: Option<&'s Policy<'a>>,
    /// An Accept of the side that allows, or a Deny of the other.
    pub rule: Option<&'s Rule<'a>>,
    /// Its subjects in the input, as positions in [`Subjects::known`].
    pub subjects: &'s [usize],
    /// Otherwise it can allow something new only to an end that has itself changed.
    pub is_new: bool,
}

/// The pods of the input, and for each policy of each side those that it may select.
pub(super) struct Subjects<'a> {
    pub known: Vec<Known<'a>>,
    after: Vec<Vec<usize>>,
    before: Vec<Vec<usize>>,
    /// The changed pods that no policy isolated before.
    never_isolated: ByDirection<Vec<usize>>,
}

impl<'a> Subjects<'a> {
    pub fn of(search: &Search<'_, 'a>) -> Self {
        let after = search.after.side;
        let before = search.before.side;
        let mut subjects = Self {
            known: Vec::new(),
            after: vec![Vec::new(); after.policies.len()],
            before: vec![Vec::new(); before.policies.len()],
            never_isolated: ByDirection::default(),
        };
        let mut positions = BTreeMap::new();
        for (&name, members) in &after.workloads {
            for member in &members.pods {
                let earlier = before.counterparts(name, member.pod);
                let earlier_traits = Vec::from_iter(earlier.iter().map(|member| member.traits));
                let is_changed = member.pod.is_unreadable || !earlier_traits.contains(&member.traits);
                // Edited pods are paired with each other, and a lone pod must not be paired with itself.
                let alone =
                    (is_changed && !earlier.is_empty() && name.kind == WorkloadName::POD).then_some(name);
                let position = *positions
                    .entry((member.traits, earlier_traits, alone))
                    .or_insert_with(|| subjects.add(search, member, earlier, is_changed));
                subjects.known[position].workloads.insert(name);
            }
        }
        subjects
    }

    fn add(
        &mut self,
        search: &Search<'_, 'a>,
        member: &Member<'a>,
        earlier: &[Member<'a>],
        is_changed: bool,
    ) -> usize {
        let position = self.known.len();
        let namespace = &*member.pod.name.namespace;
        let selecting = |side: &Side<'a>, members: &[Member<'a>]| {
            let policies = members
                .iter()
                .flat_map(|member| &side.classes[member.class].policies);
            let mut selecting = BTreeSet::from_iter(policies.copied());
            // With a Namespace object that the input lacks, more cluster policies may select the pod.
            if is_changed && !search.namespaces.is_declared(namespace) {
                let may_select = |policy: &Policy<'_>| {
                    policy.is_cluster_wide() && policy.subject.may_match_namespace(namespace, None)
                };
                selecting
                    .extend((0..side.policies.len()).filter(|policy| may_select(&side.policies[*policy])));
            }
            selecting
        };
        for policy in selecting(search.after.side, &[*member]) {
            self.after[policy].push(position);
        }
        let before = search.before.side;
        let earlier_policies = selecting(before, earlier);
        for policy in &earlier_policies {
            self.before[*policy].push(position);
        }
        for direction in Direction::BOTH.into_iter().filter(|_| is_changed) {
            if !earlier_policies
                .iter()
                .any(|policy| before.policies[*policy].isolates(direction))
            {
                self.never_isolated[direction].push(position);
            }
        }
        self.known.push(Known {
            pod: member.pod,
            before: earlier.iter().map(|member| member.pod).collect(),
            workloads: BTreeSet::new(),
            is_changed,
        });
        position
    }

    pub fn grants<'s>(&'s self, search: &Search<'s, 'a>, direction: Direction) -> Vec<Grant<'s, 'a>> {
        let after = search.after.side;
        let before = search.before.side;
        let added = edited_rules(search, after, before, direction);
        let removed = edited_rules(search, before, after, direction);
        // An unchanged rule of a cluster policy comes to decide more only if one before it lets more through.
        let new_passes = Vec::from_iter(added.iter().flatten().filter(|rule| rule.action == Action::Pass));
        let lost_stops = Vec::from_iter(removed.iter().flatten().filter(|rule| !rule.is_accept()));
        let overlaps = |rule: &Rule<'_>, others: &[&&Rule<'_>]| {
            others.iter().any(|other| {
                rule.ports.overlaps(&other.ports)
                    || !rule.named_ports.is_empty()
                    || !other.named_ports.is_empty()
            })
        };
        let is_among =
            |rule: &Rule<'a>, edited: &[&Rule<'a>]| edited.iter().any(|other| std::ptr::eq(*other, rule));

        let isolating = after.policies.iter().filter(|policy| policy.isolates(direction));
        let isolated: BTreeSet<&PodQuery> = isolating.map(|policy| &policy.subject).collect();
        let is_lifted =
            |policy: &Policy<'_>| policy.isolates(direction) && !isolated.contains(&policy.subject);
        let has_lifted_isolation = before.policies.iter().any(is_lifted);

        let mut grants = Vec::new();
        let mut add = |policy, rule, subjects: &'s [usize], is_new| {
            grants.push(Grant {
                direction,
                policy,
                rule,
                subjects,
                is_new,
            });
        };
        for ((policy, subjects), added) in after.policies.iter().zip(&self.after).zip(&added) {
            for rule in policy.accepts(direction) {
                let is_uncovered = policy.is_cluster_wide()
                    && (overlaps(rule, &new_passes) || overlaps(rule, &lost_stops))
                    || policy.tier == TierKind::Baseline && has_lifted_isolation;
                add(
                    Some(policy),
                    Some(rule),
                    subjects,
                    is_uncovered || is_among(rule, added),
                );
            }
        }
        for ((policy, subjects), removed) in before.policies.iter().zip(&self.before).zip(&removed) {
            if policy.isolates(direction) {
                add(Some(policy), None, subjects, is_lifted(policy));
            }
            for rule in policy
                .rules(direction)
                .iter()
                .filter(|rule| rule.action == Action::Deny)
            {
                add(
                    Some(policy),
                    Some(rule),
                    subjects,
                    is_among(rule, removed) || overlaps(rule, &new_passes),
                );
            }
        }
        add(None, None, &self.never_isolated[direction], false);
        grants
    }
}

/// Returns, for each policy of `side`, the rules that `other` does not have in the same place.
fn edited_rules<'s, 'a>(
    search: &Search<'_, 'a>,
    side: &'s Side<'a>,
    other: &Side<'a>,
    direction: Direction,
) -> Vec<Vec<&'s Rule<'a>>> {
    let others = BTreeMap::from_iter(other.policies.iter().map(|policy| (policy.name, policy)));
    let edited = |policy: &'s Policy<'a>| {
        let ours = policy.rules(direction);
        let is_in_place = |other: &&&Policy<'a>| {
            (other.tier, other.priority, &other.subject) == (policy.tier, policy.priority, &policy.subject)
                && !search.is_relabelled(&policy.subject)
        };
        let theirs = others
            .get(policy.name)
            .filter(is_in_place)
            .map_or(&[][..], |other| other.rules(direction));
        if !policy.is_cluster_wide() {
            return ours
                .iter()
                .filter(|rule| !theirs.iter().any(|other| other.acts_as(rule)))
                .collect();
        }
        // Order matters, so only the rules at the start and at the end count as kept.
        let is_kept = |(ours, theirs): &(&Rule<'a>, &Rule<'a>)| {
            ours.acts_as(theirs) && !ours.queries().any(|query| search.is_relabelled(query))
        };
        let start = ours.iter().zip(theirs).take_while(is_kept).count();
        let from_end = ours[start..].iter().rev().zip(theirs[start..].iter().rev());
        Vec::from_iter(&ours[start..ours.len() - from_end.take_while(is_kept).count()])
    };
    side.policies.iter().map(edited).collect()
}
