//! The lints about the order of cluster rules. They hold for every pod that could exist, whatever the input has.

use std::collections::BTreeSet;

use fairlead_model::cluster_policy::ClusterTier;
use fairlead_model::plan::Action;
use fairlead_model::policy::Direction;

use super::formulas::{End, Flow, Match, Rule, Search};
use super::{GuardrailLint, finding};
use crate::symbolic::Formula;
use crate::{ClusterView, Finding};

const ANY_ACTION: &[Action] = &[Action::Accept, Action::Deny, Action::Pass];
const FINAL_ACTIONS: &[Action] = &[Action::Accept, Action::Deny];

pub(super) fn findings<'a>(
    view: &ClusterView<'a>,
    search: &Search<'a>,
    direction: Direction,
    rules: &[Rule<'a>],
) -> Vec<Finding> {
    let flow = Flow {
        view,
        direction,
        subject: End::Unknown,
        peer: End::Unknown,
    };
    let matches: Vec<Match<'_>> = rules.iter().map(|rule| (rule, flow.matches(rule))).collect();
    let admin_end = rules.partition_point(|rule| rule.policy.tier == ClusterTier::Admin);

    let mut findings = Vec::new();
    let mut tied = BTreeSet::new();
    for (position, rule) in rules.iter().enumerate() {
        let name = &rule.policy.name;
        let own = &matches[position].1;
        let mut add = |rule, lint| findings.push(finding(name, rule, lint));
        let at = Some((direction, rule.source.index));
        if search.is_impossible(name, flow.has_subject(&rule.policy.subject)) {
            add(None, GuardrailLint::ContradictorySubject);
            continue;
        }
        for peer in rule.source.listed_peers() {
            if search.is_impossible(name, flow.has_peer(rule, peer)) {
                add(at, GuardrailLint::ContradictoryPeer);
            }
        }

        let (admin, earlier) = match rule.policy.tier {
            ClusterTier::Admin => (&[][..], &matches[..position]),
            ClusterTier::Baseline => matches[..position].split_at(admin_end),
        };
        // Each rule of a tied policy is compared with those of the policies that the name puts first.
        let level = earlier.partition_point(|(other, _)| other.policy.priority < rule.policy.priority);
        let mut is_tied = false;
        for (other, theirs) in &earlier[level..] {
            if other.policy.name == *name
                || other.source.action == rule.source.action
                || tied.contains(&(name, &other.policy.name))
            {
                continue;
            }
            // A rule that another of its own policy shadows cannot disagree.
            let mut contested = Formula::all([own.clone(), theirs.clone()]);
            while let Some(example) = search.example(name, contested.clone()) {
                let precedes = |first: &Rule<'_>| {
                    let is_before = |last: &Rule<'_>| {
                        first.policy.name == last.policy.name && first.source.index < last.source.index
                    };
                    first.policy.priority < rule.policy.priority || is_before(rule) || is_before(other)
                };
                let mut before = earlier.iter().filter(|(first, _)| precedes(first));
                let Some((_, taken)) = before.find(|(_, matches)| matches.holds(&example)) else {
                    tied.insert((name, &other.policy.name));
                    is_tied = true;
                    add(at, GuardrailLint::Tied(other.name(direction)));
                    break;
                };
                contested = Formula::all([contested, taken.clone().negated()]);
            }
        }

        let tiers = [(admin, FINAL_ACTIONS), (earlier, ANY_ACTION)];
        if !is_tied
            && let Some(shadowing) = search.deciding(name, own.clone(), &tiers)
            && !shadowing.is_empty()
        {
            let names = shadowing.iter().map(|rule| rule.name(direction));
            add(at, GuardrailLint::Shadowed(names.collect()));
        }
    }
    findings
}
