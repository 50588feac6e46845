//! Lays out one direction of a pod's ordered rules as chains.
//!
//! | Chain | Holds |
//! |---|---|
//! | `in_DIGEST`, `out_DIGEST` | The first stage: whatever comes before a cluster tier, or up to a Pass rule's tier |
//! | `*_adminN`, `*_baselineN` | A cluster tier, or a jump to the chains of a [long one](super::long_tiers) |
//! | `*_stageN` | What follows such a tier. A Pass is a `goto` to the next stage |
//! | `*_deny` | What a Deny rule does: it counts, logs and drops. In an audit it accepts |
//! | `*_partN` | A piece of a long run of Accept or of Deny rules; see [`super::port_tree`] |
//! | `*_reply` | A stage's rules with source and destination swapped; see [`super::reply_check`] |
//!
//! The last stage ends with the filter's default, so these chains always give a verdict. An `accept` ends
//! only our own base chain, which makes it the right verdict for "no opinion" too.

use std::collections::BTreeSet;

use fairlead_model::digest::Digest;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, DefaultAction, TierKind};
use fairlead_model::policy::Direction;

use super::flow_chains::{self, Flows, Reporting};
use super::long_tiers::is_denied;
use super::reply_check::{as_tcp_replies, reply_name};
use super::{Match, Rule, Ruleset, Statement, direction_prefix};
use crate::denials::DenialCounter;

/// Returns the pod's chain to which this chain belongs. Any other name is returned as it is.
pub(crate) fn parent_chain(name: &str) -> &str {
    let is_of_a_pod = name.starts_with("in_") || name.starts_with("out_");
    match name.match_indices('_').nth(1) {
        Some((end, _)) if is_of_a_pod => &name[..end],
        _ => name,
    }
}

/// Returns the cluster tier whose rules a chain holds.
pub(crate) fn tier_of_chain(name: &str) -> Option<TierKind> {
    let rest = &name[parent_chain(name).len()..];
    let mut kinds = [TierKind::Admin, TierKind::Baseline].into_iter();
    kinds.find(|kind| rest.starts_with(tier_suffix(*kind)))
}

pub(crate) fn is_deny_chain(name: &str) -> bool {
    name == deny_chain(parent_chain(name))
}

pub(super) fn deny_chain(parent: &str) -> String {
    format!("{parent}_deny")
}

pub(super) fn tier_suffix(kind: TierKind) -> &'static str {
    match kind {
        TierKind::Admin => "_admin",
        TierKind::NetworkPolicy => "_stage",
        TierKind::Baseline => "_baseline",
    }
}

/// Returns the names of the sets that the rules use.
pub(super) fn sets_of<'a>(groups: impl Iterator<Item = &'a MatchGroup>) -> BTreeSet<String> {
    let matches = groups.flat_map(|group| &group.entries).flatten();
    let sets = matches.filter_map(|condition| match condition {
        Match::Address(.., set)
        | Match::NotAddress(.., set)
        | Match::Learned(.., set)
        | Match::PortSet(_, set) => Some(set.clone()),
        _ => None,
    });
    sets.collect()
}

/// Neighbouring rules that share an action, and so may be written in any order.
pub(super) struct MatchGroup {
    pub action: Action,
    /// Each entry is the matches of one nftables rule.
    pub entries: Vec<Vec<Match>>,
}

impl MatchGroup {
    pub fn deny_all() -> Self {
        Self {
            action: Action::Deny,
            entries: vec![Vec::new()],
        }
    }

    /// Returns a text that differs whenever the rules do.
    pub fn text(&self) -> String {
        let statement = match self.action {
            Action::Accept => Statement::Accept,
            Action::Deny => Statement::Drop,
            Action::Pass => Statement::Return,
        };
        self.rules(&statement)
            .iter()
            .map(|rule| format!("{rule};"))
            .collect()
    }

    pub fn rules(&self, statement: &Statement) -> Vec<Rule> {
        self.entries
            .iter()
            .map(|matches| Rule::new(matches.clone(), statement.clone()))
            .collect()
    }
}

/// The rules of one chain.
#[derive(Default)]
struct Stage {
    /// A cluster tier has a stage to itself.
    cluster_tier: Option<TierKind>,
    groups: Vec<MatchGroup>,
    /// The stage jumps to this chain of a long tier, before its groups.
    long_tier: Option<String>,
}

/// A filter whose peers and ports have become nftables matches.
pub(super) struct FilterRules {
    /// There is always a last stage, and it has no Pass rule.
    stages: Vec<Stage>,
    otherwise: DefaultAction,
}

impl FilterRules {
    pub fn new(otherwise: DefaultAction) -> Self {
        Self {
            stages: vec![Stage::default()],
            otherwise,
        }
    }

    /// Adds rules that are of no cluster tier.
    pub fn push(&mut self, groups: Vec<MatchGroup>) {
        let has_pass = groups.iter().any(|group| group.action == Action::Pass);
        if let Some(stage) = self.stages.last_mut() {
            stage
                .groups
                .extend(groups.into_iter().filter(|group| !group.entries.is_empty()));
        }
        if has_pass {
            self.stages.push(Stage::default());
        }
    }

    pub fn push_tier(&mut self, kind: TierKind, groups: Vec<MatchGroup>) {
        if kind == TierKind::NetworkPolicy {
            return self.push(groups);
        }
        self.push_cluster_tier(kind, groups, None);
    }

    pub fn push_long_tier(&mut self, kind: TierKind, direction: Direction, chain: String) {
        let denied = MatchGroup {
            action: Action::Deny,
            entries: vec![vec![is_denied(direction)]],
        };
        self.push_cluster_tier(kind, vec![denied], Some(chain));
    }

    fn push_cluster_tier(&mut self, kind: TierKind, groups: Vec<MatchGroup>, long_tier: Option<String>) {
        // The first stage stays, since its name cannot tell a tier.
        if self.stages.len() > 1 {
            self.stages.pop_if(|last| last.groups.is_empty());
        }
        let tier = Stage {
            cluster_tier: Some(kind),
            groups,
            long_tier,
        };
        self.stages.extend([tier, Stage::default()]);
    }

    /// The digest covers all that decides the chains' content. Changing it renames installed chains.
    pub fn chain_name(&self, counter: &DenialCounter) -> String {
        let mut text = String::new();
        for (index, stage) in self.stages.iter().enumerate() {
            text += &self.stage_name("", index);
            text.extend(stage.groups.iter().map(MatchGroup::text));
            text.extend(stage.long_tier.as_deref());
        }
        if self.otherwise == DefaultAction::NoOpinion {
            text += "no opinion;";
        }
        text += &counter.chain();
        format!("{}_{}", direction_prefix(counter.direction), Digest::of(&text))
    }

    pub fn sets(&self) -> BTreeSet<String> {
        sets_of(self.groups())
    }

    fn groups(&self) -> impl Iterator<Item = &MatchGroup> {
        self.stages.iter().flat_map(|stage| &stage.groups)
    }

    fn stage_name(&self, chain: &str, index: usize) -> String {
        let tier = self.stages.get(index).and_then(|stage| stage.cluster_tier);
        match index {
            0 => chain.into(),
            _ => format!(
                "{chain}{}{index}",
                tier_suffix(tier.unwrap_or(TierKind::NetworkPolicy))
            ),
        }
    }

    /// Adds the chain `name` and all that it leads to, and returns their names.
    pub fn add_chains(
        &self,
        ruleset: &mut Ruleset,
        name: &str,
        counter: &DenialCounter,
        reporting: Reporting,
    ) -> Vec<String> {
        let is_audit = counter.mode == Mode::Audit;
        let mut chains = Vec::new();
        let denial = ruleset.recorded_denial(counter, reporting, Flows::Denied);
        let reply_denial = if is_audit {
            Statement::Return
        } else {
            Statement::Drop
        };
        let deny_chain = deny_chain(name);
        if self.groups().any(|group| group.action == Action::Deny) {
            chains.push((deny_chain.clone(), denial.clone()));
        }

        let mut parts = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            let stage_chain = self.stage_name(name, index);
            let next = self.stage_name(name, index + 1);
            let pass = Statement::Goto(next.clone());
            let reply_pass = Statement::Goto(reply_name(&next));
            let mut rules = Vec::new();
            let mut replies = Vec::new();
            if let Some(tier) = &stage.long_tier {
                rules.push(Rule::new([], Statement::Jump(tier.clone())));
                replies.extend((!is_audit).then(|| Rule::new([], Statement::Jump(reply_name(tier)))));
            }
            for group in &stage.groups {
                let (statement, reply_statement) = match group.action {
                    Action::Accept => (&Statement::Accept, &Statement::Return),
                    Action::Deny => (&Statement::Goto(deny_chain.clone()), &reply_denial),
                    Action::Pass => (&pass, &reply_pass),
                };
                replies.extend(group.rules(reply_statement).iter().flat_map(as_tcp_replies));
                // The kernel allows 16 levels of chains, and a part would put every later stage deeper.
                rules.extend(match group.action {
                    Action::Pass => group.rules(statement),
                    Action::Accept | Action::Deny => {
                        ruleset.divide_by_port(&stage_chain, group.rules(statement), &mut parts)
                    }
                });
            }
            if index + 1 < self.stages.len() {
                rules.push(Rule::new([], pass));
                replies.push(Rule::new([], reply_pass));
            } else if self.otherwise == DefaultAction::Deny {
                rules.extend(denial.clone());
                replies.push(Rule::new([], reply_denial.clone()));
            } else {
                rules.push(Rule::new([], Statement::Accept));
                replies.push(Rule::new([], Statement::Return));
            }
            chains.push((reply_name(&stage_chain), replies));
            chains.push((stage_chain, rules));
        }

        let mut names = parts;
        names.extend(flow_chains::needs_of(counter, reporting));
        for (name, rules) in chains {
            ruleset.add_chain(&name, rules);
            names.push(name);
        }
        names
    }
}

impl Ruleset {
    /// Returns the rules that deny a packet, and adds the chain in which they count and log it.
    pub(super) fn denial(&mut self, counter: &DenialCounter, can_count: bool) -> Vec<Rule> {
        let verdict = match counter.mode {
            Mode::Audit => Rule::new([], Statement::Accept),
            Mode::Enforce | Mode::Off => Rule::new([], Statement::Drop),
        };
        if !can_count {
            return vec![verdict];
        }
        let count_and_log = vec![
            Rule::new([Match::Counter], Statement::Continue),
            Rule::new([Match::LogLimit], Statement::Log(counter.chain())),
        ];
        self.add_chain(&counter.chain(), count_and_log);
        vec![Rule::new([], Statement::Jump(counter.chain())), verdict]
    }
}
